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
from common.text import format_list, format_size
from gatepost.errors import FAILED, CommandError
from gatepost.instance import serve_lock
from gatepost.server.tls import FILE_NAME as CERTIFICATE_NAME
from gatepost.settings import Settings
from gatepost.settings.fields import ambiguous_readings
from gatepost.settings.file import FILE_NAME as SETTINGS_NAME
from gatepost.settings.file import OLD_MODEL_FILES, SettingsFile
from gatepost.settings.store import from_file, validation_error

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
"""The configuration files in a backup."""
_EVENT_FILE = re.compile(r"media/events(/\w[\w.-]{0,200}){3}", re.ASCII)

OLD_STAGING_PREFIX = ".restoring-"
"""An earlier version left folders with this prefix if it was killed during a restore."""
REPLACED_PREFIX = "replaced-"
SQLITE_MAGIC = b"SQLite format 3\0"
STORE_NAMES = (DATABASE_NAME, *(DATABASE_NAME + suffix for suffix in SIDE_FILES))


class BackupManifest(BaseModel):
    format: int = FORMAT
    version: str
    made_at: AwareDatetime


def is_event_file(name: str) -> bool:
    """Returns whether a name is that of an event's file. Such a name cannot lead out of its folder."""
    return bool(_EVENT_FILE.fullmatch(name))


@contextmanager
def open_backup(file: Path) -> Iterator[zipfile.ZipFile]:
    """Opens a backup. It refuses a damaged one, and one that this version could restore only in part."""
    try:
        with zipfile.ZipFile(file) as archive:
            _check_contents(archive, file)
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValidationError) as error:
        raise CommandError(f"{file} is damaged, or is not a Gatepost backup") from error


def _check_contents(archive: zipfile.ZipFile, file: Path) -> None:
    names = set(archive.namelist())
    is_encrypted = any(each.flag_bits & 1 for each in archive.infolist())
    if MANIFEST_NAME not in names or is_encrypted:
        raise zipfile.BadZipFile
    with archive.open(MANIFEST_NAME) as text:
        manifest = BackupManifest.model_validate_json(text.read(MAX_MANIFEST_BYTES))
    if manifest.format > FORMAT:
        raise CommandError(f"{file} is from a newer Gatepost ({manifest.version}): upgrade Gatepost")
    others = names - {MANIFEST_NAME, DATABASE_NAME, *SETUP_NAMES}
    if unknown := next((name for name in others if not (is_event_file(name) or name.endswith("/"))), None):
        raise CommandError(f"{file} holds {unknown}, which is not part of a Gatepost backup")


@dataclass(frozen=True, slots=True)
class BackupResult:
    file: str
    bytes: int
    parts: list[str]
    event_files: int


def create_backup(settings: Settings, target: Path, *, with_images: bool) -> BackupResult:
    """Writes a zip file with the database, the configuration and the events' files.

    `target` is written atomically. The data folder is only read, so `serve` can keep running.
    """
    data = settings.data
    try:
        with atomic_write(target, linked_from=data) as draft:
            parts = _collect_parts(settings, draft.parent, with_images)
            with zipfile.ZipFile(draft, "w", strict_timestamps=False) as archive:
                manifest = BackupManifest(version=version("gatepost"), made_at=datetime.now(UTC))
                archive.writestr(MANIFEST_NAME, manifest.model_dump_json())
                for part in parts:
                    archive.write(part, part.name, zipfile.ZIP_DEFLATED, compresslevel=1)
                # Listed after the database was copied, so that every file that it refers to exists.
                files = sorted(data.glob("media/events/*/*/*")) if with_images else []
                num_files = sum(_add_event_file(archive, data, file) for file in files)
            draft.chmod(0o600)
    except OSError as error:
        raise CommandError(f"cannot back up to {target}: {error}", FAILED) from error
    return BackupResult(str(target), target.stat().st_size, [part.name for part in parts], num_files)


def _collect_parts(settings: Settings, scratch: Path, with_images: bool) -> list[Path]:
    parts = [settings.data / name for name in SETUP_NAMES if (settings.data / name).exists()]
    with closing(open_backend(settings.data, settings.database)) as store:
        if revision := store.revision():
            back_up_database(store, scratch / DATABASE_NAME)
            parts.insert(0, scratch / DATABASE_NAME)
        if with_images and revision == backend.known_revisions()[-1]:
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


@dataclass(frozen=True, slots=True)
class RestoreResult:
    parts: list[str]
    event_files: int
    replaced: str | None
    """The folder that now holds the replaced files."""
    lacks_pictures: bool
    """Whether the database refers to images although the data folder has none."""


def restore_backup(settings: Settings, file: Path, *, replace: bool) -> RestoreResult:
    """Restores a backup, or a bare database such as the nightly copy.

    All of it is checked before anything changes, and the files that it replaces are kept.
    """
    data, is_bare = settings.data, _is_database(file)
    try:
        with ExitStack() as stack:
            backup = None if is_bare else stack.enter_context(open_backup(file))
            stack.enter_context(serve_lock(data, "stop it first, with gatepost service stop or Ctrl-C"))
            for interrupted in data.glob(f"{OLD_STAGING_PREFIX}*"):
                shutil.rmtree(interrupted)
            staging = stack.enter_context(draft_folder(data))
            parts = _stage(file, backup, staging)
            if DATABASE_NAME in parts:  # Its retention periods restart before any server can see them.
                with closing(Database(staging, write=True)) as database, database.write() as session:
                    restart_ages(session, system_clock())
            to_replace = _files_to_replace(settings, parts, is_bare=is_bare)
            if to_replace and not replace:
                names = ", ".join(name for name in to_replace if not name.endswith(SIDE_FILES))
                raise CommandError(f"{data} already has {names}; --replace moves them to {BACKUP_FOLDER}/")
            if backup:
                _keep_database_setting(SettingsFile(data), SettingsFile(staging))
            # A killed restore may already have moved the old files away. Their limits still apply.
            if backup and (to_replace or any((data / BACKUP_FOLDER).glob(f"{REPLACED_PREFIX}*"))):
                _keep_longer_retention(SettingsFile(data), SettingsFile(staging))
            return _install(settings, backup, staging, parts, to_replace)
    except OSError as error:
        raise CommandError(f"cannot restore to {data}: {error}", FAILED) from error
    except FolderBusy as error:
        raise CommandError(f"{error}: stop that first") from error


def _install(
    settings: Settings, backup: zipfile.ZipFile | None, staging: Path, parts: list[str], to_replace: list[str]
) -> RestoreResult:
    """Moves the staged backup into place. The database goes last, so an interrupted restore can be rerun."""
    data, url = settings.data, settings.database if DATABASE_NAME in parts else None
    if url:
        _require_empty_postgres(url, data)
    with _locked(data):
        num_files = _add_event_files(backup, data) if backup else 0
    lacks_pictures = not any(media_folder(data).glob("events/*")) and _has_image_rows(staging)
    if url:
        _move_to_postgres(staging / DATABASE_NAME, url, data)
    with _locked(data):
        return RestoreResult(parts, num_files, _swap(data, to_replace, staging), lacks_pictures)


def _is_database(file: Path) -> bool:
    try:
        with file.open("rb") as start:
            return start.read(len(SQLITE_MAGIC)) == SQLITE_MAGIC
    except OSError as error:
        raise CommandError(f"cannot read {file}: {error.strerror}") from error


def _files_to_replace(settings: Settings, parts: list[str], *, is_bare: bool) -> list[str]:
    """Lists the existing files that a restore replaces.

    The database's side files are among them, since its log must never be opened with another database.
    """
    names = [*(STORE_NAMES if DATABASE_NAME in parts else ()), *(() if is_bare else SETUP_NAMES)]
    file = SettingsFile(settings.data)
    if not is_bare and file.entries().keys() <= {"database_url"}:
        names.remove(file.path.name)
    return [name for name in names if os.path.lexists(settings.data / name)]


def _require_empty_postgres(url: str, data: Path) -> None:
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


def _has_event_file(data: Path, name: str) -> bool:
    """Returns whether the file exists. An image is named by its content, and an existing sidecar is newer."""
    return is_event_file(name) and (data / name).is_file() and (data / name).stat().st_size > 0


def _add_event_files(backup: zipfile.ZipFile, data: Path) -> int:
    names = [name for name in backup.namelist() if is_event_file(name) and not _has_event_file(data, name)]
    if not names:
        return 0
    if os.path.lexists(media := media_folder(data)) and (error := mount_error(data)):
        raise CommandError(error)
    media.mkdir(mode=0o700, exist_ok=True)
    _require_space(media, sum(backup.getinfo(name).file_size for name in names))
    for name in names:
        (target := data / name).parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(target, sync=False) as draft, backup.open(name) as source, draft.open("wb") as copy:
            shutil.copyfileobj(source, copy)
    return len(names)


def _swap(data: Path, to_replace: list[str], staging: Path) -> str | None:
    """Moves the old files into a new folder, which it returns, and the staged files into place."""
    os.sync()  # Once, for what may be a hundred thousand files.
    replaced_folder = None
    if to_replace:
        (data / BACKUP_FOLDER).mkdir(mode=0o700, exist_ok=True)
        prefix = f"{REPLACED_PREFIX}{datetime.now(UTC):%Y%m%dT%H%M%SZ}-"
        replaced_folder = tempfile.mkdtemp(prefix=prefix, dir=data / BACKUP_FOLDER)
        for name in to_replace:
            if name == SETTINGS_NAME and (staging / name).exists():
                # Copied and later replaced in one step, so that a kill cannot lose the retention limits.
                shutil.copy2(data / name, replaced_folder, follow_symlinks=False)
            else:
                shutil.move(data / name, replaced_folder)
    for name in (*SETUP_NAMES, DATABASE_NAME):
        if (staging / name).exists():
            (staging / name).replace(data / name)
    os.sync()
    return replaced_folder


def _stage(file: Path, backup: zipfile.ZipFile | None, staging: Path) -> list[str]:
    """Unpacks and checks a backup in `staging`, and returns the names of its parts.

    If `backup` is None, `file` is a bare database.
    """
    parts = _unpack(backup, staging) if backup else _copy_database(file, staging)
    for name in parts:
        (staging / name).chmod(0o600)
    try:
        _rewrite_ambiguous_numbers(SettingsFile(staging))
        from_file(SettingsFile(staging))
        if DATABASE_NAME in parts:
            if SqliteBackend(staging / DATABASE_NAME).revision() is None:
                raise StoreError(f"{staging / DATABASE_NAME} is empty")
            # Opening it checks it, migrates it, and merges its log.
            Database(staging, write=True).close()
    except (StoreError, CommandError) as error:
        cause = str(error).replace(f"{staging}/", "").partition(", and was left untouched")[0]
        advice = ": upgrade Gatepost" if "newer Gatepost" in cause else ""
        raise CommandError(f"{file} cannot be restored: {cause}{advice}") from error
    return parts


def _require_space(folder: Path, num_bytes: int) -> None:
    if num_bytes > shutil.disk_usage(folder).free:
        raise CommandError(f"{folder} does not have {format_size(num_bytes)} free for the backup", FAILED)


def _has_image_rows(staging: Path) -> bool:
    with closing(Database(staging, write=False)) as database, database.read() as session:
        return session.exec(select(ImageRow.id).limit(1)).first() is not None


def _keep_database_setting(current: SettingsFile, restored: SettingsFile) -> None:
    """Keeps this machine's `database_url`, so that a trial restore cannot reach the real database."""
    if (entry := current.entries().get("database_url")) or "database_url" in restored.entries():
        restored.change({"database_url": entry.value if entry else None})


def _keep_longer_retention(current: SettingsFile, restored: SettingsFile) -> None:
    """Keeps any retention setting that is now longer, so that the next start deletes no wanted footage."""
    current_limits, restored_limits = _retention_limits(current), _retention_limits(restored)
    entries = current.entries()
    if kept := [name for name in current_limits if current_limits[name] > restored_limits[name]]:
        restored.change({name: entries[name].value if name in entries else None for name in kept})
        log.warning("Kept the current %s, because the backup's would delete footage.", format_list(kept))


def _rewrite_ambiguous_numbers(file: SettingsFile) -> None:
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
    """Returns the retention settings as numbers for which a larger one keeps more footage."""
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
    """Copies a database with its log and journal, which it needs if it was not closed cleanly."""
    sources = {
        suffix: path for suffix in ("", "-wal", "-journal") if (path := Path(f"{file}{suffix}")).exists()
    }
    _require_space(staging.parent, sum(path.stat().st_size for path in sources.values()))
    for suffix, path in sources.items():
        shutil.copyfile(path, staging / f"{DATABASE_NAME}{suffix}")
    return [DATABASE_NAME]
