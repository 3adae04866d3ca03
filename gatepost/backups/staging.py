"""Unpacks a backup beside the data folder's own files, checks it, and suits it to this machine."""

import logging
import math
import shutil
import zipfile
from contextlib import closing
from pathlib import Path

from sqlmodel import select

from agent.errors import StoreError
from agent.store.database import DATABASE_NAME, Database
from agent.store.sqlite import SqliteFile
from agent.store.tables import PictureRow
from gatepost.backups.archive import SETUP_NAMES
from gatepost.errors import FAILED, CommandError
from gatepost.settings import Settings
from gatepost.settings.file import SettingsFile
from gatepost.settings.loading import fault_in, from_file
from gatepost.settings.values import two_readings

log = logging.getLogger(__name__)


def stage(file: Path, backup: zipfile.ZipFile | None, staging: Path) -> list[str]:
    """With no `backup`, `file` is a bare database. Returns the names of the parts."""
    parts = _unpack(backup, staging) if backup else _copy_database(file, staging)
    for name in parts:
        (staging / name).chmod(0o600)
    try:
        _settle_ambiguous_numbers(SettingsFile(staging))
        from_file(SettingsFile(staging))
        if DATABASE_NAME in parts:
            if SqliteFile(staging / DATABASE_NAME).revision() is None:
                raise StoreError(f"{staging / DATABASE_NAME} is empty")
            # This checks it, brings an older one up to date, and folds its log in.
            Database(staging, write=True).close()
    except (StoreError, CommandError) as error:
        cause = str(error).replace(f"{staging}/", "").partition(", and was left untouched")[0]
        advice = ": upgrade Gatepost" if "newer Gatepost" in cause else ""
        raise CommandError(f"{file} cannot be restored: {cause}{advice}") from error
    return parts


def require_room(folder: Path, num_bytes: int) -> None:
    if num_bytes > shutil.disk_usage(folder).free:
        raise CommandError(f"{folder} has no room for {num_bytes / 1e6:,.0f} MB of the backup", FAILED)


def names_pictures(staging: Path) -> bool:
    with closing(Database(staging, write=False)) as database, database.read() as session:
        return session.exec(select(PictureRow.id).limit(1)).first() is not None


def keep_database_setting(ours: SettingsFile, theirs: SettingsFile) -> None:
    """Where the store lies is this machine's choice. A trial restore must not lead to the real database."""
    if (entry := ours.entries().get("database_url")) or "database_url" in theirs.entries():
        theirs.change({"database_url": entry.value if entry else None})


def keep_longer_retention(ours: SettingsFile, theirs: SettingsFile) -> None:
    """Or the next start would remove footage that the owner has since chosen to keep."""
    now, then, entries = _generosity(ours), _generosity(theirs), ours.entries()
    if kept := [name for name in now if now[name] > then[name]]:
        theirs.change({name: entries[name].value if name in entries else None for name in kept})
        log.warning("%s stayed as here, since the backup's would remove footage.", " and ".join(kept))


def _settle_ambiguous_numbers(file: SettingsFile) -> None:
    """Rewrites a value such as `1.500 GB` as the decimal that it meant when the backup was made."""
    for name, entry in file.entries().items():
        if (readings := two_readings(entry.value)) and fault_in(name, entry.value):
            file.change({name: readings[0]})
            log.warning(
                "The backup's %s = %s is ambiguous. It is read as %s, as it was then. "
                "If you meant %s, run: gatepost settings set %s %s",
                *(name, entry.value, *readings, name, readings[1]),
            )


def _generosity(file: SettingsFile) -> dict[str, float]:
    settings = Settings(**{"timezone": "UTC", **from_file(file)})
    return {
        "keep_days": settings.keep_days,
        "keep_event_days": settings.keep_event_days,
        "max_storage": settings.max_storage or math.inf,
        "min_free": -settings.min_free,
    }


def _unpack(backup: zipfile.ZipFile, staging: Path) -> list[str]:
    parts = [name for name in (DATABASE_NAME, *SETUP_NAMES) if name in backup.namelist()]
    require_room(staging.parent, sum(backup.getinfo(name).file_size for name in parts))
    if backup.testzip():
        raise zipfile.BadZipFile
    backup.extractall(staging, parts)
    return parts


def _copy_database(file: Path, staging: Path) -> list[str]:
    """A store that was not closed cleanly has its newest rows in its log, or needs its journal."""
    sources = {side: path for side in ("", "-wal", "-journal") if (path := Path(f"{file}{side}")).exists()}
    require_room(staging.parent, sum(path.stat().st_size for path in sources.values()))
    for side, path in sources.items():
        shutil.copyfile(path, staging / f"{DATABASE_NAME}{side}")
    return [DATABASE_NAME]
