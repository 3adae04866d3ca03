"""Opening the SQLite database, and the transactions that read and write it."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from sqlalchemy import Connection, Engine, NullPool, create_engine
from sqlalchemy.exc import DBAPIError
from sqlmodel import Session

from agent.errors import StoreError
from agent.store import access_tables, alert_tables, schema  # noqa: F401 - `Row.metadata` needs every table.
from agent.store.lock import FolderLock
from agent.store.tables import Row

DATABASE_NAME = "gatepost.db"
BUSY_TIMEOUT_S = 60


class Database:
    """A writer holds the folder's lock until it is closed. A reader holds nothing."""

    def __init__(self, folder: Path, *, write: bool) -> None:
        self.file = folder.absolute() / DATABASE_NAME
        self._reader = _engine(self.file, "ro")
        self._writer = _engine(self.file, "rw")
        self._held = ExitStack()
        self._writable = False
        self._exists = False
        if write:
            self._become_writer()
        elif folder.exists() and not folder.is_dir():
            raise StoreError(f"cannot use {folder} as the data folder: it is not a folder")
        elif self._revision() not in (None, schema.known_revisions()[-1]):
            # An older store has to be migrated before it can be read, and that takes the lock.
            self._become_writer()
            self.close()

    def close(self) -> None:
        self._writable = False
        self._held.close()

    def require_writer(self) -> None:
        if not self._writable:
            raise StoreError(f"{self.file} is not open for writing")

    @contextmanager
    def read(self) -> Iterator[Session]:
        """One consistent view, whatever is written meanwhile."""
        self._exists = self._exists or self._revision() is not None
        opened = self._transaction(self._reader, "BEGIN") if self._exists else _empty_store()
        with opened as connection, Session(connection) as session:
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """Commits when the block ends without an error. The rows stay readable afterwards."""
        self.require_writer()
        with (
            self._transaction(self._writer, "PRAGMA foreign_keys=ON", "BEGIN IMMEDIATE") as connection,
            Session(connection) as session,
        ):
            yield session
            session.flush()

    def _become_writer(self) -> None:
        with ExitStack() as held, self._explained():
            held.callback(FolderLock(self.file.parent).release)
            revision = self._revision()
            if revision is not None:
                self._refuse_damage()
            elif not self.file.exists():
                # SQLite gives its side files the mode of this one.
                os.close(os.open(self.file, os.O_CREAT | os.O_WRONLY, 0o600))
            keeper = held.enter_context(closing(_connect(self.file, "rw")))
            if self.file.stat().st_size == 0:
                # A kill during the switch to WAL would leave a journal that no reader can roll back.
                keeper.execute("PRAGMA journal_mode=MEMORY")
            keeper.execute("PRAGMA journal_mode=WAL")
            if revision != schema.known_revisions()[-1]:
                # Foreign keys stay off here: rebuilding a table must not cascade into its children.
                with self._transaction(self._writer, "BEGIN IMMEDIATE") as connection:
                    schema.upgrade(connection)
            # One connection stays attached, or SQLite would fold its log away after every transaction.
            keeper.execute("SELECT count(*) FROM sqlite_master").fetchall()
            self._held = held.pop_all()
        self._writable = True

    def _revision(self) -> str | None:
        with self._explained():
            if not self.file.exists():
                return None
        with self._transaction(self._reader, "BEGIN") as connection:
            return schema.read_revision(connection, self.file)

    def _refuse_damage(self) -> None:
        with self._transaction(self._reader, "BEGIN") as connection:
            verdict = str(connection.exec_driver_sql("PRAGMA quick_check(1)").scalar())
        if verdict != "ok":
            raise self._damaged(verdict.splitlines()[-1])

    @contextmanager
    def _transaction(self, engine: Engine, *opening: str) -> Iterator[Connection]:
        try:
            with engine.begin() as connection:
                for statement in opening:
                    connection.exec_driver_sql(statement)
                yield connection
        except DBAPIError as error:
            raise self._explain(error.orig or error) from error

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise self._explain(error) from error

    def _explain(self, error: BaseException) -> StoreError:
        if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            return self._damaged(str(error))
        return StoreError(f"cannot use {self.file}: {error}")

    def _damaged(self, cause: str) -> StoreError:
        return StoreError(
            f"{self.file} is damaged ({cause}), and was left untouched: restore it or move it aside"
        )


def _connect(file: Path, mode: str) -> sqlite3.Connection:
    # Transactions are begun by hand, because sqlite3 would leave reads and DDL outside them.
    return sqlite3.connect(
        f"{file.as_uri()}?mode={mode}",
        uri=True,
        timeout=BUSY_TIMEOUT_S,
        isolation_level=None,
        check_same_thread=False,
    )


def _engine(file: Path, mode: str) -> Engine:
    return create_engine("sqlite://", creator=lambda: _connect(file, mode), poolclass=NullPool)


@contextmanager
def _empty_store() -> Iterator[Connection]:
    """What a reader sees until a writer has made the database."""
    with create_engine("sqlite://", poolclass=NullPool).begin() as connection:
        Row.metadata.create_all(connection)
        yield connection
