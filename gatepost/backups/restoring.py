"""Restores a backup. All of it is checked before anything changes, and what it replaces is kept."""

import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from agent.clock import system_clock
from agent.errors import FolderBusy
from agent.retention.state import restart_ages
from agent.store.database import DATABASE_NAME, Database, postgres_at
from agent.store.lock import FolderLock
from agent.store.media import media_folder
from agent.store.sqlite import BACKUP_FOLDER, SIDE_FILES
from camera.recording.disk import mount_fault
from common.drafts import draft_folder
from common.files import atomic_write
from gatepost.backups import archive
from gatepost.backups.archive import SETUP_NAMES
from gatepost.backups.staging import (
    keep_database_setting,
    keep_longer_retention,
    names_pictures,
    require_room,
    stage,
)
from gatepost.errors import FAILED, CommandError
from gatepost.serving.locks import only_serve
from gatepost.settings import Settings
from gatepost.settings.file import FILE_NAME as SETTINGS_NAME
from gatepost.settings.file import SettingsFile

STAGING_PREFIX = ".restoring-"
"""Of the folders that an earlier version left when it was killed."""
REPLACED_PREFIX = "replaced-"
SQLITE_MAGIC = b"SQLite format 3\0"
STORE_NAMES = (DATABASE_NAME, *(DATABASE_NAME + side for side in SIDE_FILES))


@dataclass(frozen=True, slots=True)
class Restored:
    parts: list[str]
    event_files: int
    replaced: str | None
    """The folder that holds what was there before."""
    lacks_pictures: bool
    """The store names pictures, and the data folder has none."""


def restore(settings: Settings, file: Path, *, replace: bool) -> Restored:
    """`file` is a backup, or a bare database such as the nightly one."""
    data, is_bare = settings.data, _is_database(file)
    try:
        with ExitStack() as stack:
            backup = None if is_bare else stack.enter_context(archive.opened(file))
            stack.enter_context(only_serve(data, "stop it first, with gatepost service stop or Ctrl-C"))
            for interrupted in data.glob(f"{STAGING_PREFIX}*"):
                shutil.rmtree(interrupted)
            staging = stack.enter_context(draft_folder(data))
            parts = stage(file, backup, staging)
            if DATABASE_NAME in parts:
                _restart_ages(staging)
            outgoing = _outgoing(settings, parts, is_bare=is_bare)
            if outgoing and not replace:
                names = ", ".join(name for name in outgoing if not name.endswith(SIDE_FILES))
                raise CommandError(f"{data} already has {names}; --replace moves them to {BACKUP_FOLDER}/")
            if backup:
                keep_database_setting(SettingsFile(data), SettingsFile(staging))
            # A killed restore may have set aside all that there was, and this one must keep the same limits.
            if backup and (outgoing or any((data / BACKUP_FOLDER).glob(f"{REPLACED_PREFIX}*"))):
                keep_longer_retention(SettingsFile(data), SettingsFile(staging))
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
) -> Restored:
    """The store goes last. Until then, an interrupted restore can be run again, even to PostgreSQL."""
    data, url = settings.data, settings.database if DATABASE_NAME in parts else None
    if url:
        _refuse_other_store(url, data)
    with _locked(data):
        num_files = _add_event_files(backup, data) if backup else 0
    lacks_pictures = not any(media_folder(data).glob("events/*")) and names_pictures(staging)
    if url:
        _move_to_postgres(staging / DATABASE_NAME, url, data)
    with _locked(data):
        return Restored(parts, num_files, _swap(data, outgoing, staging), lacks_pictures)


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
    with closing(postgres_at(url, data)) as server:
        if server.revision() is not None:
            raise CommandError(f"{server.name} is not empty; name an empty database in database_url")


def _move_to_postgres(file: Path, url: str, data: Path) -> None:
    with closing(postgres_at(url, data)) as server:
        from agent.store.postgres.copying import copy_to_postgres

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
    return archive.is_event_file(name) and (data / name).is_file() and (data / name).stat().st_size > 0


def _add_event_files(backup: zipfile.ZipFile, data: Path) -> int:
    names = [name for name in backup.namelist() if archive.is_event_file(name) and not _is_there(data, name)]
    if not names:
        return 0
    if os.path.lexists(media := media_folder(data)) and (fault := mount_fault(data)):
        raise CommandError(fault)
    media.mkdir(mode=0o700, exist_ok=True)
    require_room(media, sum(backup.getinfo(name).file_size for name in names))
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
