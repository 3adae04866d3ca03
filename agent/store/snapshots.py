"""Copies one moment of the store to a SQLite file, whichever database holds it, while writing goes on."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from agent.errors import StoreError
from agent.store.backend import Backend
from agent.store.sqlite import SIDE_FILES, SqliteFile, connect_reader, connect_writer, side_file
from common.files import atomic_write

SPARE_BYTES = 2 * 10**8


def take_snapshot(source: Backend, target: Path, spare_bytes: int = SPARE_BYTES) -> None:
    """The copy is checked before it replaces `target`, so a damaged store never costs a sound backup."""
    try:
        target.parent.mkdir(mode=0o700, exist_ok=True)
        _remove(target.with_suffix(".part"))  # As format 5 named a draft, which a kill may have left.
        if (lack := source.size_bytes() + spare_bytes - shutil.disk_usage(target.parent).free) > 0:
            raise StoreError(f"there is no room for a backup in {target.parent}: free {lack / 1e6:,.0f} MB")
        with atomic_write(target) as draft:
            _copy(source, draft)
            _remove_side_files(target)  # SQLite would apply the old copy's journal to the new one.
    except (OSError, sqlite3.Error) as error:
        raise StoreError(f"cannot back up to {target}: {getattr(error, 'strerror', error)}") from error


def _copy(source: Backend, draft: Path) -> None:
    if not isinstance(source, SqliteFile):
        from agent.store.postgres.copying import copy_to_sqlite

        copy_to_sqlite(source, draft)
        return
    os.close(os.open(draft, os.O_CREAT | os.O_WRONLY, 0o600))
    with closing(connect_reader(source.file)) as store, closing(connect_writer(draft)) as copy:
        store.backup(copy)
        copy.execute("PRAGMA journal_mode=DELETE")  # So that reading it leaves no side files.
        if (verdict := copy.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            cause = verdict.splitlines()[-1]
            raise StoreError(f"no backup was written or replaced, since the store is damaged ({cause})")


def _remove(draft: Path) -> None:
    draft.unlink(missing_ok=True)
    _remove_side_files(draft)


def _remove_side_files(file: Path) -> None:
    for suffix in SIDE_FILES:
        side_file(file, suffix).unlink(missing_ok=True)
