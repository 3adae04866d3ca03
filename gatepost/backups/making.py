"""Writes a backup. It only reads the data folder, so `serve` can go on meanwhile."""

import logging
import zipfile
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from sqlmodel import Session

from agent.store import schema
from agent.store.database import DATABASE_NAME, backend_at
from agent.store.media import Media
from agent.store.pairing import Pairing, check_pairing
from agent.store.snapshots import take_snapshot
from common.files import atomic_write
from gatepost.backups.archive import MANIFEST_NAME, SETUP_NAMES, Manifest, is_event_file
from gatepost.errors import FAILED, CommandError
from gatepost.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Backup:
    file: str
    bytes: int
    parts: list[str]
    event_files: int


def back_up(settings: Settings, target: Path, *, with_pictures: bool) -> Backup:
    """`target` appears whole or not at all."""
    data = settings.data
    try:
        with atomic_write(target, linked_from=data) as draft:
            parts = _gather(settings, draft.parent, with_pictures)
            with zipfile.ZipFile(draft, "w", strict_timestamps=False) as archive:
                manifest = Manifest(version=version("gatepost"), made_at=datetime.now(UTC))
                archive.writestr(MANIFEST_NAME, manifest.model_dump_json())
                for part in parts:
                    archive.write(part, part.name, zipfile.ZIP_DEFLATED, compresslevel=1)
                # After the database, so that each file that it names has been written.
                files = sorted(data.glob("media/events/*/*/*")) if with_pictures else []
                num_files = sum(_add_event_file(archive, data, file) for file in files)
            draft.chmod(0o600)
    except OSError as error:
        raise CommandError(f"cannot back up to {target}: {error}", FAILED) from error
    return Backup(str(target), target.stat().st_size, [part.name for part in parts], num_files)


def _gather(settings: Settings, scratch: Path, with_pictures: bool) -> list[Path]:
    parts = [settings.data / name for name in SETUP_NAMES if (settings.data / name).exists()]
    with closing(backend_at(settings.data, settings.database)) as store:
        if revision := store.revision():
            take_snapshot(store, scratch / DATABASE_NAME)
            parts.insert(0, scratch / DATABASE_NAME)
        if with_pictures and revision == schema.known_revisions()[-1]:
            with store.reading() as connection, Session(connection) as session:
                if check_pairing(session, media := Media(settings.data)) is Pairing.MISSING:
                    log.warning("The backup may lack pictures. %s", Pairing.MISSING.explain(media))
    if not parts:
        raise CommandError(f"there is nothing to back up in {settings.data}")
    return parts


def _add_event_file(archive: zipfile.ZipFile, data: Path, file: Path) -> bool:
    if not is_event_file(name := str(file.relative_to(data))):
        return False
    try:
        archive.write(file, name)
    except FileNotFoundError:
        log.debug("%s was removed during the backup", name)
        return False
    return True
