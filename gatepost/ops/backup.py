"""Backs up a data folder to one zip file, and restores it."""

import logging
import math
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from pydantic import AwareDatetime, BaseModel, ValidationError
from sqlmodel import Session, select

from agent.db import backend
from agent.db.backend import FolderLock
from agent.db.database import DATABASE_NAME, Database, back_up_database, open_backend, open_postgres
from agent.db.media_folder import MediaFolder, media_folder
from agent.db.media_marker import MediaState, check_media
from agent.db.sqlite import BACKUP_FOLDER, SIDE_FILES, SqliteBackend
from agent.db.tables import ImageRow
from agent.errors import FolderBusy, StoreError
from agent.inference.engines import FILE_NAME as ENGINES_NAME
from agent.retention.state import restart_ages
from agent.times import system_clock
from camera.config import FILE_NAME as CAMERAS_NAME
from camera.recording.segments import mount_error
from camera.sources.certificates import FILE_NAME as PINS_NAME
from common.drafts import draft_folder
from common.files import atomic_write
from gatepost.errors import FAILED, CommandError
from gatepost.instance import serve_lock
from gatepost.server.tls import FILE_NAME as CERTIFICATE_NAME
from gatepost.settings import Settings
from gatepost.settings.fields import ambiguous_readings
from gatepost.settings.file import FILE_NAME as SETTINGS_NAME
from gatepost.settings.file import OLD_MODEL_FILES, SettingsFile
from gatepost.settings.store import from_file, validation_error

# MERGED
# Backs up a data folder to one file, and restores it.


log = logging.getLogger(__name__)

FORMAT = 1
MANIFEST_NAME = "gatepost-backup.json"
MAX_MANIFEST_BYTES = 10_000
SETUP_NAMES = (
    SETTINGS_NAME,
    CAMERAS_NAME,
    PINS_NAME,
    ENGINES_NAME,
    *OLD_MODEL_FILES.values(),
    CERTIFICATE_NAME,
)
_EVENT_FILE = re.compile(r"media/events(/\w[\w.-]{0,200}){3}", re.ASCII)

STAGING_PREFIX = ".restoring-"
"""Of the folders that an earlier version left when it was killed."""
REPLACED_PREFIX = "replaced-"
SQLITE_MAGIC = b"SQLite format 3\0"
STORE_NAMES = (DATABASE_NAME, *(DATABASE_NAME + side for side in SIDE_FILES))

# MERGED
# The backup's format: a zip file that holds the database, the set-up and the events' files.


class BackupManifest(BaseModel):
    format: int = FORMAT
    version: str
    made_at: AwareDatetime


def is_event_file(name: str) -> bool:
    """No name that passes can lead out of its folder."""
    return bool(_EVENT_FILE.fullmatch(name))


@contextmanager
def open_backup(file: Path) -> Iterator[zipfile.ZipFile]:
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
        manifest = BackupManifest.model_validate_json(text.read(MAX_MANIFEST_BYTES))
    if manifest.format > FORMAT:
        raise CommandError(f"{file} is from a newer Gatepost ({manifest.version}): upgrade Gatepost")
    others = names - {MANIFEST_NAME, DATABASE_NAME, *SETUP_NAMES}
    if stray := next((name for name in others if not (is_event_file(name) or name.endswith("/"))), None):
        raise CommandError(f"{file} holds {stray}, which is no part of a Gatepost backup")


# MERGED
# Writes a backup. It only reads the data folder, so `serve` can go on meanwhile.


@dataclass(frozen=True, slots=True)
class BackupResult:
    file: str
    bytes: int
    parts: list[str]
    event_files: int


def create_backup(settings: Settings, target: Path, *, with_pictures: bool) -> BackupResult:
    """`target` appears whole or not at all."""
    data = settings.data
    try:
        with atomic_write(target, linked_from=data) as draft:
            parts = _gather(settings, draft.parent, with_pictures)
            with zipfile.ZipFile(draft, "w", strict_timestamps=False) as archive:
                manifest = BackupManifest(version=version("gatepost"), made_at=datetime.now(UTC))
                archive.writestr(MANIFEST_NAME, manifest.model_dump_json())
                for part in parts:
                    archive.write(part, part.name, zipfile.ZIP_DEFLATED, compresslevel=1)
                # After the database, so that each file that it names has been written.
                files = sorted(data.glob("media/events/*/*/*")) if with_pictures else []
                num_files = sum(_add_event_file(archive, data, file) for file in files)
            draft.chmod(0o600)
    except OSError as error:
        raise CommandError(f"cannot back up to {target}: {error}", FAILED) from error
    return BackupResult(str(target), target.stat().st_size, [part.name for part in parts], num_files)


def _gather(settings: Settings, scratch: Path, with_pictures: bool) -> list[Path]:
    parts = [settings.data / name for name in SETUP_NAMES if (settings.data / name).exists()]
    with closing(open_backend(settings.data, settings.database)) as store:
        if revision := store.revision():
            back_up_database(store, scratch / DATABASE_NAME)
            parts.insert(0, scratch / DATABASE_NAME)
        if with_pictures and revision == backend.known_revisions()[-1]:
            with store.reading() as connection, Session(connection) as session:
                if check_media(session, media := MediaFolder(settings.data)) is MediaState.MISSING:
                    log.warning("The backup may lack pictures. %s", MediaState.MISSING.explain(media))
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


# MERGED
# Restores a backup. All of it is checked before anything changes, and what it replaces is kept.


@dataclass(frozen=True, slots=True)
class RestoreResult:
    parts: list[str]
    event_files: int
    replaced: str | None
    """The folder that holds what was there before."""
    lacks_pictures: bool
    """The store names pictures, and the data folder has none."""


def restore_backup(settings: Settings, file: Path, *, replace: bool) -> RestoreResult:
    """`file` is a backup, or a bare database such as the nightly one."""
    data, is_bare = settings.data, _is_database(file)
    try:
        with ExitStack() as stack:
            backup = None if is_bare else stack.enter_context(open_backup(file))
            stack.enter_context(serve_lock(data, "stop it first, with gatepost service stop or Ctrl-C"))
            for interrupted in data.glob(f"{STAGING_PREFIX}*"):
                shutil.rmtree(interrupted)
            staging = stack.enter_context(draft_folder(data))
            parts = _stage(file, backup, staging)
            if DATABASE_NAME in parts:
                _restart_ages(staging)
            outgoing = _outgoing(settings, parts, is_bare=is_bare)
            if outgoing and not replace:
                names = ", ".join(name for name in outgoing if not name.endswith(SIDE_FILES))
                raise CommandError(f"{data} already has {names}; --replace moves them to {BACKUP_FOLDER}/")
            if backup:
                _keep_database_setting(SettingsFile(data), SettingsFile(staging))
            # A killed restore may have set aside all that there was, and this one must keep the same limits.
            if backup and (outgoing or any((data / BACKUP_FOLDER).glob(f"{REPLACED_PREFIX}*"))):
                _keep_longer_retention(SettingsFile(data), SettingsFile(staging))
            return _put_in_place(settings, backup, staging, parts, outgoing)
    except OSError as error:
        raise CommandError(f"cannot restore to {data}: {error}", FAILED) from error
    except FolderBusy as error:
        raise CommandError(f"{error}: stop that first") from error


def _restart_ages(staging: Path) -> None:
    """Before the store is in place, so that no `serve` can meet it with its old ages."""
    with closing(Database(staging, write=True)) as database, database.write() as session:
        restart_ages(session, system_clock())


def _put_in_place(
    settings: Settings, backup: zipfile.ZipFile | None, staging: Path, parts: list[str], outgoing: list[str]
) -> RestoreResult:
    """The store goes last. Until then, an interrupted restore can be run again, even to PostgreSQL."""
    data, url = settings.data, settings.database if DATABASE_NAME in parts else None
    if url:
        _refuse_other_store(url, data)
    with _locked(data):
        num_files = _add_event_files(backup, data) if backup else 0
    lacks_pictures = not any(media_folder(data).glob("events/*")) and _has_image_rows(staging)
    if url:
        _move_to_postgres(staging / DATABASE_NAME, url, data)
    with _locked(data):
        return RestoreResult(parts, num_files, _swap(data, outgoing, staging), lacks_pictures)


def _is_database(file: Path) -> bool:
    try:
        with file.open("rb") as start:
            return start.read(len(SQLITE_MAGIC)) == SQLITE_MAGIC
    except OSError as error:
        raise CommandError(f"cannot read {file}: {error.strerror}") from error


def _outgoing(settings: Settings, parts: list[str], *, is_bare: bool) -> list[str]:
    """A database goes before its log, which must never meet another database."""
    names = [*(STORE_NAMES if DATABASE_NAME in parts else ()), *(() if is_bare else SETUP_NAMES)]
    file = SettingsFile(settings.data)
    if not is_bare and file.entries().keys() <= {"database_url"}:
        names.remove(file.path.name)
    return [name for name in names if os.path.lexists(settings.data / name)]


def _refuse_other_store(url: str, data: Path) -> None:
    with closing(open_postgres(url, data)) as server:
        if server.revision() is not None:
            raise CommandError(f"{server.name} is not empty; name an empty database in database_url")


def _move_to_postgres(file: Path, url: str, data: Path) -> None:
    with closing(open_postgres(url, data)) as server:
        from agent.db.postgres.transfer import copy_to_postgres

        copy_to_postgres(file, server, lambda _: None)
    file.unlink()


@contextmanager
def _locked(data: Path) -> Iterator[None]:
    lock = FolderLock(data)
    try:
        yield
    finally:
        lock.release()


def _is_there(data: Path, name: str) -> bool:
    """A picture is named by its content, and an `event.json` that is there is the newer."""
    return is_event_file(name) and (data / name).is_file() and (data / name).stat().st_size > 0


def _add_event_files(backup: zipfile.ZipFile, data: Path) -> int:
    names = [name for name in backup.namelist() if is_event_file(name) and not _is_there(data, name)]
    if not names:
        return 0
    if os.path.lexists(media := media_folder(data)) and (fault := mount_error(data)):
        raise CommandError(fault)
    media.mkdir(mode=0o700, exist_ok=True)
    _require_space(media, sum(backup.getinfo(name).file_size for name in names))
    for name in names:
        (target := data / name).parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(target, sync=False) as draft, backup.open(name) as source, draft.open("wb") as copy:
            shutil.copyfileobj(source, copy)
    return len(names)


def _swap(data: Path, outgoing: list[str], staging: Path) -> str | None:
    os.sync()  # Once, for what may be a hundred thousand files.
    aside = None
    if outgoing:
        (data / BACKUP_FOLDER).mkdir(mode=0o700, exist_ok=True)
        prefix = f"{REPLACED_PREFIX}{datetime.now(UTC):%Y%m%dT%H%M%SZ}-"
        aside = tempfile.mkdtemp(prefix=prefix, dir=data / BACKUP_FOLDER)
        for name in outgoing:
            if name == SETTINGS_NAME and (staging / name).exists():
                # It is replaced in one step. With no settings for a moment, a kill would lose the limits.
                shutil.copy2(data / name, aside, follow_symlinks=False)
            else:
                shutil.move(data / name, aside)
    for name in (*SETUP_NAMES, DATABASE_NAME):
        if (staging / name).exists():
            (staging / name).replace(data / name)
    os.sync()
    return aside


# MERGED
# Unpacks a backup beside the data folder's own files, checks it, and suits it to this machine.


def _stage(file: Path, backup: zipfile.ZipFile | None, staging: Path) -> list[str]:
    """With no `backup`, `file` is a bare database. Returns the names of the parts."""
    parts = _unpack(backup, staging) if backup else _copy_database(file, staging)
    for name in parts:
        (staging / name).chmod(0o600)
    try:
        _settle_ambiguous_numbers(SettingsFile(staging))
        from_file(SettingsFile(staging))
        if DATABASE_NAME in parts:
            if SqliteBackend(staging / DATABASE_NAME).revision() is None:
                raise StoreError(f"{staging / DATABASE_NAME} is empty")
            # This checks it, brings an older one up to date, and folds its log in.
            Database(staging, write=True).close()
    except (StoreError, CommandError) as error:
        cause = str(error).replace(f"{staging}/", "").partition(", and was left untouched")[0]
        advice = ": upgrade Gatepost" if "newer Gatepost" in cause else ""
        raise CommandError(f"{file} cannot be restored: {cause}{advice}") from error
    return parts


def _require_space(folder: Path, num_bytes: int) -> None:
    if num_bytes > shutil.disk_usage(folder).free:
        raise CommandError(f"{folder} has no room for {num_bytes / 1e6:,.0f} MB of the backup", FAILED)


def _has_image_rows(staging: Path) -> bool:
    with closing(Database(staging, write=False)) as database, database.read() as session:
        return session.exec(select(ImageRow.id).limit(1)).first() is not None


def _keep_database_setting(ours: SettingsFile, theirs: SettingsFile) -> None:
    """Where the store lies is this machine's choice. A trial restore must not lead to the real database."""
    if (entry := ours.entries().get("database_url")) or "database_url" in theirs.entries():
        theirs.change({"database_url": entry.value if entry else None})


def _keep_longer_retention(ours: SettingsFile, theirs: SettingsFile) -> None:
    """Or the next start would remove footage that the owner has since chosen to keep."""
    now, then, entries = _retention_limits(ours), _retention_limits(theirs), ours.entries()
    if kept := [name for name in now if now[name] > then[name]]:
        theirs.change({name: entries[name].value if name in entries else None for name in kept})
        log.warning("%s stayed as here, since the backup's would remove footage.", " and ".join(kept))


def _settle_ambiguous_numbers(file: SettingsFile) -> None:
    """Rewrites a value such as `1.500 GB` as the decimal that it meant when the backup was made."""
    for name, entry in file.entries().items():
        if (readings := ambiguous_readings(entry.value)) and validation_error(name, entry.value):
            file.change({name: readings[0]})
            log.warning(
                "The backup's %s = %s is ambiguous. It is read as %s, as it was then. "
                "If you meant %s, run: gatepost settings set %s %s",
                *(name, entry.value, *readings, name, readings[1]),
            )


def _retention_limits(file: SettingsFile) -> dict[str, float]:
    settings = Settings(**{"timezone": "UTC", **from_file(file)})
    return {
        "keep_days": settings.keep_days,
        "keep_event_days": settings.keep_event_days,
        "max_storage": settings.max_storage or math.inf,
        "min_free": -settings.min_free,
    }


def _unpack(backup: zipfile.ZipFile, staging: Path) -> list[str]:
    parts = [name for name in (DATABASE_NAME, *SETUP_NAMES) if name in backup.namelist()]
    _require_space(staging.parent, sum(backup.getinfo(name).file_size for name in parts))
    if backup.testzip():
        raise zipfile.BadZipFile
    backup.extractall(staging, parts)
    return parts


def _copy_database(file: Path, staging: Path) -> list[str]:
    """A store that was not closed cleanly has its newest rows in its log, or needs its journal."""
    sources = {side: path for side in ("", "-wal", "-journal") if (path := Path(f"{file}{side}")).exists()}
    _require_space(staging.parent, sum(path.stat().st_size for path in sources.values()))
    for side, path in sources.items():
        shutil.copyfile(path, staging / f"{DATABASE_NAME}{side}")
    return [DATABASE_NAME]
