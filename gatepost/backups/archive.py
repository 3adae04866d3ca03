"""The backup's format: a zip file that holds the database, the set-up and the events' files."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import AwareDatetime, BaseModel, ValidationError

from agent.engines.book import FILE_NAME as ENGINES_NAME
from agent.store.database import DATABASE_NAME
from camera.live.roster import FILE_NAME as CAMERAS_NAME
from camera.sources.certificates import FILE_NAME as PINS_NAME
from gatepost.errors import CommandError
from gatepost.serving.tls import FILE_NAME as CERTIFICATE_NAME
from gatepost.settings.file import FILE_NAME as SETTINGS_NAME
from gatepost.sizing.choice import FILE_NAME as MODEL_NAME
from gatepost.sizing.choice import LARGE_FILE_NAME as LARGE_MODEL_NAME

FORMAT = 1
MANIFEST_NAME = "gatepost-backup.json"
MOST_MANIFEST_BYTES = 10_000
SETUP_NAMES = (
    SETTINGS_NAME,
    CAMERAS_NAME,
    PINS_NAME,
    ENGINES_NAME,
    MODEL_NAME,
    LARGE_MODEL_NAME,
    CERTIFICATE_NAME,
)
_EVENT_FILE = re.compile(r"media/events(/\w[\w.-]{0,200}){3}", re.ASCII)


class Manifest(BaseModel):
    format: int = FORMAT
    version: str
    made_at: AwareDatetime


def is_event_file(name: str) -> bool:
    """No name that passes can lead out of its folder."""
    return bool(_EVENT_FILE.fullmatch(name))


@contextmanager
def opened(file: Path) -> Iterator[zipfile.ZipFile]:
    """Refuses a file that is not a whole backup, or that this version could restore only in part."""
    try:
        with zipfile.ZipFile(file) as archive:
            _check_contents(archive, file)
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValidationError) as error:
        raise CommandError(f"{file} is damaged, or is not a Gatepost backup") from error


def _check_contents(archive: zipfile.ZipFile, file: Path) -> None:
    names = set(archive.namelist())
    if MANIFEST_NAME not in names or any(
        each.flag_bits & 1 for each in archive.infolist()
    ):  # 1 is encryption.
        raise zipfile.BadZipFile
    with archive.open(MANIFEST_NAME) as text:
        manifest = Manifest.model_validate_json(text.read(MOST_MANIFEST_BYTES))
    if manifest.format > FORMAT:
        raise CommandError(f"{file} is from a newer Gatepost ({manifest.version}): upgrade Gatepost")
    others = names - {MANIFEST_NAME, DATABASE_NAME, *SETUP_NAMES}
    if stray := next((name for name in others if not (is_event_file(name) or name.endswith("/"))), None):
        raise CommandError(f"{file} holds {stray}, which is no part of a Gatepost backup")
