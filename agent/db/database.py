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

from agent.db import alert_tables  # noqa: F401 - `Row.metadata` needs every table.
from agent.db.backend import DatabaseBackend, FolderLock, latest_revision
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
from common.text import MB, format_size

if TYPE_CHECKING:
    from agent.db.postgres.backend import PostgresBackend


log = logging.getLogger(__name__)

DATABASE_NAME = "gatepost.db"
POSTGRES_SCHEMES = ("postgresql://", "postgres://", "postgresql+psycopg://")

SPARE_BYTES = 200 * MB
"""The free space that a backup must leave on its disk."""

STORE_ID = "store_id"
RETENTION_STATE = "retention_state"
RETENTION_REPORT = "retention_report"
RETENTION_APPROVAL = "retention_approval"


class OlderFormat(StoreError):
    """The database is intact, but an earlier version wrote it and it has not been migrated yet."""


class Database:
    """The data folder's SQLite file, or the PostgreSQL database that `url` names.

    A writer holds the data folder's lock until it is closed. A reader takes no lock.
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
            elif self.backend.revision() not in (None, latest_revision()):
                # An older database must be migrated before it can be read, which needs the lock.
                self._become_writer()
                self.close()
            on_failure.pop_all()

    def close(self) -> None:
        self._writable = False
        self._held.close()
        self.backend.close()

    def exists(self) -> bool:
        """Returns whether a writer has created the database yet."""
        self._exists = self._exists or self.backend.revision() is not None
        return self._exists

    def require_writer(self) -> None:
        if not self._writable:
            raise StoreError(f"{self.backend.name} is not open for writing")

    @contextmanager
    def read(self) -> Iterator[Session]:
        """Yields a session that sees one consistent state, whatever is written meanwhile."""
        transaction = self.backend.reading() if self.exists() else _empty_database()
        with transaction as connection, Session(connection) as session:
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """Yields a session, and commits it if the block succeeds. Its rows stay readable afterwards."""
        self.require_writer()
        with self.backend.writing() as connection, Session(connection) as session:
            yield session
            session.flush()

    def truncate_wal(self) -> None:
        """Erases deleted rows from SQLite's write-ahead log. PostgreSQL does the same when it vacuums."""
        self.require_writer()
        if isinstance(self.backend, SqliteBackend):
            self.backend.truncate_wal()

    def _become_writer(self) -> None:
        self._held.callback(FolderLock(self._folder).release)
        self.backend.become_writer(self._held, self._back_up_format)
        self._writable = True

    def _back_up_format(self, revision: str) -> None:
        """Makes a copy that the version which wrote the database can still open."""
        target = self._folder / BACKUP_FOLDER / f"format-{revision}.db"
        try:
            back_up_database(self.backend, target)
        except StoreError as error:
            raise StoreError(f"{self.backend.name} is not migrated until it is backed up; {error}") from error
        log.warning("Migrating the database. A copy from before the migration is in %s", target)


def check_store(folder: Path, url: str | None) -> None:
    """Checks that the database can be read as it is, without migrating it or creating any file.

    Raises `OlderFormat` if opening a `Database` would migrate it, and another `StoreError` if it is damaged,
    unreachable, from a newer version or not Gatepost's. It is no error if it does not exist yet.
    """
    with closing(open_backend(folder, url)) as opened:
        revision = opened.inspect() if isinstance(opened, SqliteBackend) else opened.revision()
    if revision not in (None, current := latest_revision()):
        raise OlderFormat(
            f"{opened.name} is from an earlier Gatepost (format {revision}). The next gatepost command "
            f"that uses it will back it up and migrate it to format {current}"
        )


def open_backend(folder: Path, url: str | None) -> DatabaseBackend:
    """Returns the backend for the folder or the URL. Unlike `Database`, it does not migrate anything."""
    return open_postgres(url, folder) if url else SqliteBackend(folder / DATABASE_NAME)


def open_postgres(url: str, folder: Path) -> PostgresBackend:
    """Returns a backend that has not connected yet. Errors never quote the URL, which may hold a password."""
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
def _empty_database() -> Iterator[Connection]:
    """Yields an empty in-memory database, which readers see until a writer has created the real one."""
    with create_engine("sqlite://", poolclass=NullPool).begin() as connection:
        Row.metadata.create_all(connection)
        yield connection


def back_up_database(source: DatabaseBackend, target: Path, spare_bytes: int = SPARE_BYTES) -> None:
    """Copies a consistent state of either kind of database to a SQLite file, while writing continues.

    The copy is checked before it replaces `target`, so a damaged database never replaces a good backup.
    """
    try:
        target.parent.mkdir(mode=0o700, exist_ok=True)
        old_draft = target.with_suffix(".part")  # Earlier releases used this name, and a kill left it.
        old_draft.unlink(missing_ok=True)
        _remove_side_files(old_draft)
        if (missing_bytes := source.size_bytes() + spare_bytes - shutil.disk_usage(target.parent).free) > 0:
            raise StoreError(
                f"there is no room for a backup in {target.parent}: free {format_size(missing_bytes)}"
            )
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
    with closing(connect_reader(source.file)) as opened, closing(connect_writer(draft)) as copy:
        opened.backup(copy)
        copy.execute("PRAGMA journal_mode=DELETE")  # So that reading it leaves no side files.
        if (verdict := copy.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            cause = verdict.splitlines()[-1]
            raise StoreError(f"no backup was written or replaced, since the store is damaged ({cause})")


def _remove_side_files(file: Path) -> None:
    for suffix in SIDE_FILES:
        side_file(file, suffix).unlink(missing_ok=True)


def read_meta(session: Session, name: str) -> str | None:
    return session.exec(select(MetaRow.value).where(MetaRow.name == name)).first()


def write_meta(session: Session, name: str, value: str | None) -> None:
    """Sets a key's value. None deletes the key."""
    session.exec(delete(MetaRow).where(col(MetaRow.name) == name))
    if value is not None:
        session.add(MetaRow(name=name, value=value))
