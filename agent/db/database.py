"""Opens the database, runs its transactions, backs it up, and holds its metadata."""

from __future__ import annotations

import importlib
import logging
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Connection, NullPool, create_engine
from sqlmodel import Session, col, delete, select

from agent.db import (
    alert_tables,  # noqa: F401 - `Row.metadata` needs every table.
    backend,
    tables,  # noqa: F401 - `Row.metadata` needs every table.
)
from agent.db.backend import DatabaseBackend, FolderLock
from agent.db.sqlite import (
    BACKUP_FOLDER,
    SIDE_FILES,
    SqliteBackend,
    connect_reader,
    connect_writer,
    side_file,
)
from agent.db.tables import MetaRow, Row
from agent.errors import StoreError
from common.files import atomic_write

if TYPE_CHECKING:
    from agent.db.postgres.backend import PostgresBackend


log = logging.getLogger(__name__)

DATABASE_NAME = "gatepost.db"
POSTGRES_SCHEMES = ("postgresql://", "postgres://", "postgresql+psycopg://")

SPARE_BYTES = 2 * 10**8

STORE_ID = "store_id"
RETENTION_STATE = "retention_state"
RETENTION_REPORT = "retention_report"
RETENTION_APPROVAL = "retention_approval"

# MERGED
# Opening the database, and the transactions that read and write it.


class OlderFormat(StoreError):
    """The store is sound, but an earlier version wrote it and it has not been migrated yet."""


class Database:
    """A writer holds the folder's lock until it is closed. A reader holds nothing.

    The store is the folder's SQLite file, unless `url` names a PostgreSQL database.
    """

    def __init__(self, folder: Path, *, write: bool, url: str | None = None) -> None:
        self._folder = folder.absolute()
        self.backend = open_backend(folder, url)
        self._held = ExitStack()
        self._writable = False
        self._exists = False
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            if write:
                self._become_writer()
            elif folder.exists() and not folder.is_dir():
                raise StoreError(f"cannot use {folder} as the data folder: it is not a folder")
            elif self.backend.revision() not in (None, backend.known_revisions()[-1]):
                # An older store has to be migrated before it can be read, and that takes the lock.
                self._become_writer()
                self.close()
            on_failure.pop_all()

    def close(self) -> None:
        self._writable = False
        self._held.close()
        self.backend.close()

    def exists(self) -> bool:
        """Whether a writer has made the store yet."""
        self._exists = self._exists or self.backend.revision() is not None
        return self._exists

    def require_writer(self) -> None:
        if not self._writable:
            raise StoreError(f"{self.backend.name} is not open for writing")

    @contextmanager
    def read(self) -> Iterator[Session]:
        """One consistent view, whatever is written meanwhile."""
        opened = self.backend.reading() if self.exists() else _empty_store()
        with opened as connection, Session(connection) as session:
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """Commits when the block ends without an error. The rows stay readable afterwards."""
        self.require_writer()
        with self.backend.writing() as connection, Session(connection) as session:
            yield session
            session.flush()

    def truncate_wal(self) -> None:
        """Drops the earlier states of deleted rows. PostgreSQL does that itself, when it vacuums."""
        self.require_writer()
        if isinstance(self.backend, SqliteBackend):
            self.backend.truncate_wal()

    def _become_writer(self) -> None:
        self._held.callback(FolderLock(self._folder).release)
        self.backend.become_writer(self._held, self._back_up_format)
        self._writable = True

    def _back_up_format(self, revision: str) -> None:
        """The version that wrote the store can still open this copy."""
        target = self._folder / BACKUP_FOLDER / f"format-{revision}.db"
        try:
            back_up_database(self.backend, target)
        except StoreError as error:
            raise StoreError(f"{self.backend.name} is not migrated until it is backed up; {error}") from error
        log.warning("Bringing the store up to date. It is kept as it was in %s", target)


def check_store(folder: Path, url: str | None) -> None:
    """Checks that the store can be read as it is, without migrating it or creating any file.

    Raises `OlderFormat` if opening a `Database` would migrate it, and another `StoreError` if it is
    damaged, out of reach, from a newer version or not Gatepost's. A store that is not made yet passes.
    """
    with closing(open_backend(folder, url)) as store:
        revision = store.inspect() if isinstance(store, SqliteBackend) else store.revision()
    if revision not in (None, current := backend.known_revisions()[-1]):
        raise OlderFormat(
            f"{store.name} is from an earlier Gatepost (format {revision}). The next gatepost command "
            f"that uses it will back it up and migrate it to format {current}"
        )


def open_backend(folder: Path, url: str | None) -> DatabaseBackend:
    """The store as it is. Unlike a `Database`, this does not migrate it."""
    return open_postgres(url, folder) if url else SqliteBackend(folder / DATABASE_NAME)


def open_postgres(url: str, folder: Path) -> PostgresBackend:
    """Connects to nothing yet. A message never repeats the URL, which may hold a password."""
    if not url.startswith(POSTGRES_SCHEMES):
        raise StoreError("GATEPOST_DATABASE_URL must begin with postgresql://; unset it to use SQLite")
    try:
        importlib.import_module("psycopg")
    except ImportError as error:
        raise StoreError(
            "GATEPOST_DATABASE_URL needs the PostgreSQL driver, psycopg: "
            "in Gatepost's source folder, run pip install '.[cluster]'"
        ) from error
    from agent.db.postgres.backend import Dsn, PostgresBackend

    return PostgresBackend(Dsn(url), folder)


@contextmanager
def _empty_store() -> Iterator[Connection]:
    """What a reader sees until a writer has made the database."""
    with create_engine("sqlite://", poolclass=NullPool).begin() as connection:
        Row.metadata.create_all(connection)
        yield connection


# MERGED
# Copies one moment of the store to a SQLite file, whichever database holds it, while writing goes on.


def back_up_database(source: DatabaseBackend, target: Path, spare_bytes: int = SPARE_BYTES) -> None:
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


def _copy(source: DatabaseBackend, draft: Path) -> None:
    if not isinstance(source, SqliteBackend):
        from agent.db.postgres.transfer import copy_to_sqlite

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


# MERGED
# Single facts about the whole store.


def read_meta(session: Session, name: str) -> str | None:
    return session.exec(select(MetaRow.value).where(MetaRow.name == name)).first()


def write_meta(session: Session, name: str, value: str | None) -> None:
    session.exec(delete(MetaRow).where(col(MetaRow.name) == name))
    if value is not None:
        session.add(MetaRow(name=name, value=value))
