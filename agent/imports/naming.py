"""The camera that a file belongs to when its owner names none."""

import re
import unicodedata
from pathlib import Path

from agent.limits import MAX_CAMERA_NAME_CHARS
from camera.names import is_plain_text

FALLBACK_NAME = "imported"
_STAMP = re.compile(
    r"""(?<!\d) (?: \d\d[-_.]\d\d[-_.]\d{4} | \d{4,} )  # a date, or a serial number
        (?: (?:[-_.:T\ ]|\ at\ ) \d+ )* (?: Z | \ ?[AP]M | [-_\ ]?UTC )? (?![a-z\d])  # and the time after it
      | \(\d+\)  # the mark of a copy""",
    re.IGNORECASE | re.VERBOSE,
)
# What devices call every file or folder that they make.
_GENERIC = re.compile(
    r"(?:img|vid|mov|mvi|dsc|pxl|dcim|video|clip|rec|record|recording)s?[-_ ]?\d*", re.IGNORECASE
)


def default_camera_name(path: Path) -> str:
    """The file's name without its date, time or serial number; failing that, the nearest such folder name."""
    path = path.absolute()
    for text in (path.stem, *(folder.name for folder in list(path.parents)[:3])):
        printable = "".join(each if is_plain_text(each) else " " for each in text)
        name = " ".join(filter(None, (part.strip("-_.+ ") for part in _STAMP.split(printable))))
        says_something = any(each.isalpha() or unicodedata.category(each) == "So" for each in name)
        if says_something and not _GENERIC.fullmatch(name):
            return name[:MAX_CAMERA_NAME_CHARS].strip()
    return FALLBACK_NAME
