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

from agent.errors import FolderBusy, StoreError
from agent.store.database import DATABASE_NAME, Database, postgres_at
from agent.store.lock import FolderLock
from agent.store.media import media_folder
from agent.store.snapshots import BACKUP_FOLDER
from agent.store.sqlite import SIDE_FILES, SqliteFile
from camera.recording.disk import mount_fault
from gatepost.backups import archive
from gatepost.backups.archive import SETUP_NAMES
from gatepost.errors import FAILED, CommandError
from gatepost.serving.locks import only_serve
from gatepost.settings import Settings
from gatepost.settings.file import SettingsFile
from gatepost.settings.loading import from_file

SQLITE_MAGIC = b"SQLite format 3\0"
STORE_NAMES = (DATABASE_NAME, *(DATABASE_NAME + side for side in SIDE_FILES))


@dataclass(frozen=True, slots=True)
class Restored:
    parts: list[str]
    event_files: int
    replaced: str | None
    """The folder that holds what was there before."""


def restore(settings: Settings, file: Path, *, replace: bool) -> Restored:
    """`file` is a backup, or a bare database such as the nightly one."""
    data, is_bare = settings.data, _is_database(file)
    try:
        with ExitStack() as stack:
            backup = None if is_bare else stack.enter_context(archive.opened(file))
            stack.enter_context(only_serve(data, "stop it first, with gatepost service stop or Ctrl-C"))
            staging = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".restoring-", dir=data)))
            parts = _stage(file, backup, staging)
            outgoing = _outgoing(settings, parts, is_bare=is_bare)
            if outgoing and not replace:
                names = ", ".join(name for name in outgoing if not name.endswith(SIDE_FILES))
                raise CommandError(f"{data} already has {names}; --replace moves them to {BACKUP_FOLDER}/")
            if backup:
                _keep_database_setting(data, staging)
            if any(map(archive.is_event_file, backup.namelist() if backup else ())):
                _refuse_unmounted(data)
            if settings.database and DATABASE_NAME in parts:
                _move_to_postgres(staging / DATABASE_NAME, settings.database, data)
            with _locked(data):
                num_files = _add_event_files(backup, data) if backup else 0
                return Restored(parts, num_files, _swap(data, outgoing, staging))
    except OSError as error:
        raise CommandError(f"cannot restore to {data}: {error}", FAILED) from error
    except FolderBusy as error:
        raise CommandError(f"{error}: stop that first") from error


def _is_database(file: Path) -> bool:
    try:
        with file.open("rb") as start:
            return start.read(len(SQLITE_MAGIC)) == SQLITE_MAGIC
    except OSError as error:
        raise CommandError(f"cannot read {file}: {error.strerror}") from error


def _stage(file: Path, backup: zipfile.ZipFile | None, staging: Path) -> list[str]:
    size = sum(each.file_size for each in backup.infolist()) if backup else file.stat().st_size
    if backup:
        size -= sum(each.file_size for each in backup.infolist() if _is_there(staging.parent, each.filename))
    if size > shutil.disk_usage(staging).free:
        raise CommandError(f"{staging.parent} has no room for the {size / 1e6:,.0f} MB of {file}", FAILED)
    if backup is None:
        parts = [shutil.copyfile(file, staging / DATABASE_NAME).name]
    elif backup.testzip():
        raise zipfile.BadZipFile
    else:
        parts = [name for name in (DATABASE_NAME, *SETUP_NAMES) if name in backup.namelist()]
        backup.extractall(staging, parts)
    for name in parts:
        (staging / name).chmod(0o600)
    try:
        from_file(SettingsFile(staging))
        if DATABASE_NAME in parts:
            if SqliteFile(staging / DATABASE_NAME).revision() is None:
                raise StoreError(f"{staging / DATABASE_NAME} is empty")
            Database(staging, write=True).close()  # Checks it, and brings an older one up to date.
    except (StoreError, CommandError) as error:
        cause = str(error).replace(f"{staging}/", "").partition(", and was left untouched")[0]
        advice = ": upgrade Gatepost" if "newer Gatepost" in cause else ""
        raise CommandError(f"{file} cannot be restored: {cause}{advice}") from error
    return parts


def _outgoing(settings: Settings, parts: list[str], *, is_bare: bool) -> list[str]:
    """A database goes before its log, which must never meet another database."""
    names = [*(STORE_NAMES if DATABASE_NAME in parts else ()), *(() if is_bare else SETUP_NAMES)]
    file = SettingsFile(settings.data)
    if not is_bare and file.entries().keys() <= {"database_url"}:
        names.remove(file.path.name)
    return [name for name in names if os.path.lexists(settings.data / name)]


def _keep_database_setting(data: Path, staging: Path) -> None:
    """Where the store lies is this machine's choice. A trial restore must not lead to the real database."""
    ours, theirs = SettingsFile(data).entries().get("database_url"), SettingsFile(staging)
    if ours or "database_url" in theirs.entries():
        theirs.change({"database_url": ours.value if ours else None})


def _refuse_unmounted(data: Path) -> None:
    if os.path.lexists(media_folder(data)) and (fault := mount_fault(data)):
        raise CommandError(fault)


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
    for name in names:
        media_folder(data).mkdir(mode=0o700, exist_ok=True)
        (target := data / name).parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.part")
        with backup.open(name) as source, draft.open("wb") as copy:
            shutil.copyfileobj(source, copy)
        draft.replace(target)
    return len(names)


def _swap(data: Path, outgoing: list[str], staging: Path) -> str | None:
    os.sync()  # Once, for what may be a hundred thousand files.
    aside = None
    if outgoing:
        (data / BACKUP_FOLDER).mkdir(mode=0o700, exist_ok=True)
        prefix = f"replaced-{datetime.now(UTC):%Y%m%dT%H%M%SZ}-"
        aside = tempfile.mkdtemp(prefix=prefix, dir=data / BACKUP_FOLDER)
        for name in outgoing:
            shutil.move(data / name, aside)
    for name in (*SETUP_NAMES, DATABASE_NAME):
        if (staging / name).exists():
            (staging / name).replace(data / name)
    os.sync()
    return aside
