"""The store in a SQLite file."""

import os
import shlex
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path

from sqlalchemy import Connection, Engine, NullPool, create_engine
from sqlalchemy.exc import DBAPIError

from agent.errors import StoreError
from agent.store import backend, schema

BACKUP_FOLDER = "backup"
SIDE_FILES = ("-wal", "-shm", "-journal")


class SqliteFile:
    def __init__(self, file: Path) -> None:
        self.file = file.absolute()
        self.name = str(self.file)
        self._reader = _engine(self.file, "ro")
        self._writer = _engine(self.file, "rw")
        self._turn = threading.Lock()

    def revision(self) -> str | None:
        with self._explained():
            if not self.file.exists():
                return None
        with self.reading() as connection:
            return schema.read_revision(connection, self.name)

    def inspect(self) -> str | None:
        """Returns the revision and checks for damage, and leaves every file as it is."""
        if (revision := self.revision()) is not None:
            self.refuse_damage()
        return revision

    def become_writer(self, held: ExitStack, before_migrating: Callable[[str], None]) -> None:
        with self._explained():
            revision = self.revision()
            if revision is not None:
                self.refuse_damage()
                if revision != schema.known_revisions()[-1]:
                    before_migrating(revision)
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

    @contextmanager
    def founding(self, revision: str) -> Iterator[Connection]:
        """Makes a store in a new file. It is not in WAL mode yet, which would write each row twice."""
        with self._explained():
            os.close(os.open(self.file, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        with self._transaction(self._writer, "BEGIN IMMEDIATE") as connection:
            schema.upgrade(connection, revision)
            yield connection

    def reading(self) -> AbstractContextManager[Connection]:
        return self._transaction(self._reader, "BEGIN")

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """Threads wait their turn unconnected, since SQLite keeps the descriptor of each that ever waited."""
        deadline_s = time.monotonic() + backend.BUSY_TIMEOUT_S
        if not self._turn.acquire(timeout=backend.BUSY_TIMEOUT_S):
            raise StoreError(f"cannot use {self.file}: database is locked")
        try:
            patience = f"PRAGMA busy_timeout={max(0, round(1000 * (deadline_s - time.monotonic())))}"
            opening = (patience, "PRAGMA foreign_keys=ON", "BEGIN IMMEDIATE")
            with self._transaction(self._writer, *opening) as connection:
                yield connection
        finally:
            self._turn.release()

    def version(self) -> str:
        return f"SQLite {sqlite3.sqlite_version}"

    def size_bytes(self) -> int:
        with self._explained():
            return self.file.stat().st_size

    def close(self) -> None:
        """No connection outlasts its transaction."""

    def refuse_damage(self) -> None:
        with self.reading() as connection:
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
            if not isinstance(error.orig, sqlite3.Error):
                raise  # During a copy, it is the other database's to explain.
            raise self._explain(error.orig) from error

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
        advice = "put a backup in its place with gatepost restore FILE --replace, or move it aside"
        if (nightly := self.file.parent / BACKUP_FOLDER / self.file.name).exists():
            advice = f"run gatepost restore {shlex.quote(str(nightly))} --replace"
        return StoreError(f"{self.file} is damaged ({cause}), and was left untouched: {advice}")


def _connect(file: Path, mode: str) -> sqlite3.Connection:
    # Transactions are begun by hand, because sqlite3 would leave reads and DDL outside them.
    return sqlite3.connect(
        f"{file.as_uri()}?mode={mode}",
        uri=True,
        timeout=backend.BUSY_TIMEOUT_S,
        isolation_level=None,
        check_same_thread=False,
    )


def _engine(file: Path, mode: str) -> Engine:
    return create_engine("sqlite://", creator=lambda: _connect(file, mode), poolclass=NullPool)
