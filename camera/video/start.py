"""Works out when a recording began."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from pathlib import Path
from typing import Literal

from camera.video.container import open_source
from camera.video.survey import survey

# Devices whose clock was never set count from 1904, 1970, 1980 or 2000.
_EARLIEST = datetime(2001, 1, 2, tzinfo=UTC)
_LATEST = datetime(2100, 1, 1, tzinfo=UTC)
# Apple's own tag survives an export, which overwrites the common one.
_TAGS = ("com.apple.quicktime.creationdate", "creation_time")
_DATE_AND_TIME = re.compile(
    r"""
    (?<!\d) (?P<year>20\d\d) [-_.]? (?P<month>\d\d) [-_.]? (?P<day>\d\d)
    (?: \s+at\s+ | [-_T\s.]{0,3} )
    (?P<hour> \d\d | (?<!\d) \d (?=[-_.:h]) ) [-_.:h]? (?P<minute>\d\d)
    (?: [-_.:m]? (?P<second>\d\d) (?: [.,]\d{1,6} | \d{3} )? )? (?!\d)
    (?: \s? (?P<half>[AP]M) (?![a-z])
      | (?P<utc> Z | [-_\s]?UTC ) (?![a-z+])
      # Only ISO 8601 has offsets. In other spellings, a dash and four digits are the time of ending.
      | (?P<offset> \+[01]\d:?[0-5]\d | (?: (?<=T\d{6}) | (?<=T\d\d:\d\d:\d\d) ) -[01]\d:?[03]0 ) (?!\d)
    )?""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)


@dataclass(frozen=True, slots=True)
class Start:
    at: datetime
    """In UTC."""
    source: Literal["metadata", "name", "modified"]


def find_start(path: Path, zone: tzinfo) -> Start:
    """Tries the file's metadata, then its name, then its modification time. `zone` is the site's."""
    with open_source(path) as source:
        tags = {**source.stream.metadata, **source.container.metadata}
        modified = datetime.fromtimestamp(path.stat().st_mtime, UTC)
    for name in _TAGS:
        if at := _from_tag(tags.get(name, ""), zone):
            return Start(at, "metadata")
    if at := start_in_name(path.stem, zone):
        return Start(at, "name")
    return Start(modified - timedelta(seconds=survey(path).seconds), "modified")


def start_in_name(name: str, zone: tzinfo) -> datetime | None:
    """The first date and time in a name. The year must lead: day and month cannot be told apart otherwise."""
    for match in _DATE_AND_TIME.finditer(name.replace("\N{NARROW NO-BREAK SPACE}", " ")):
        if at := _from_match(match, zone):
            return at
    return None


def _from_match(match: re.Match[str], zone: tzinfo) -> datetime | None:
    if not match["second"] and match["hour"] == "00" and match.end("hour") == match.start("minute"):
        return None  # "0001" is far more often a counter than a minute past midnight.
    hour = int(match["hour"])
    if match["half"] and hour <= 12:
        hour = hour % 12 + (12 if match["half"].upper() == "PM" else 0)
    if match["utc"]:
        zone = UTC
    elif offset := match["offset"]:
        sign = -1 if offset[0] == "-" else 1
        zone = timezone(sign * timedelta(hours=int(offset[1:3]), minutes=int(offset[-2:])))
    year, month, day, minute = (int(match[part]) for part in ("year", "month", "day", "minute"))
    try:
        return _if_plausible(datetime(year, month, day, hour, minute, int(match["second"] or 0), tzinfo=zone))
    except ValueError:
        return None  # Digits that only look like a date, such as a serial number.


def _from_tag(text: str, zone: tzinfo) -> datetime | None:
    try:
        at = datetime.fromisoformat(text.strip())
    except ValueError:
        return None
    # AVI's tag has no zone, and holds the camera's local time.
    return _if_plausible(at if at.tzinfo else at.replace(tzinfo=zone))


def _if_plausible(at: datetime) -> datetime | None:
    return at.astimezone(UTC) if _EARLIEST <= at < _LATEST else None
