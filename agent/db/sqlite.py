"""The SQLite backend."""

import logging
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

from agent.db import backend
from agent.errors import StoreError

BACKUP_FOLDER = "backup"
SIDE_FILES = ("-wal", "-shm", "-journal")
CHECKPOINT_WAIT_MS = 2000
_WRITER_PRAGMAS = (
    # On a Mac, a plain fsync stops at the drive's cache. Other systems ignore these two.
    "PRAGMA fullfsync=ON",
    "PRAGMA checkpoint_fullfsync=ON",
    "PRAGMA secure_delete=ON",  # Otherwise deleted rows stay readable in the file's free pages.
)

log = logging.getLogger(__name__)


class SqliteBackend:
    """A `DatabaseBackend` for one SQLite file. Each transaction opens its own connection."""

    def __init__(self, file: Path) -> None:
        self.file = file.absolute()
        self.name = str(self.file)
        self._reader = _engine(lambda: connect_reader(self.file))
        self._writer = _engine(lambda: connect_writer(self.file))
        self._write_lock = threading.Lock()

    def revision(self) -> str | None:
        with self._as_store_errors():
            if not self.file.exists():
                return None
        with self.reading() as connection:
            return backend.read_revision(connection, self.name)

    def inspect(self) -> str | None:
        """Returns the revision and checks for damage, without creating or changing any file."""
        with self._as_store_errors():
            if not self.file.exists():
                return None
            changed_at_ns = self.file.stat().st_mtime_ns
        try:
            return self._inspect(_engine(lambda: _connect_without_side_files(self.file)))
        except StoreError:
            with self._as_store_errors():
                if self.file.stat().st_mtime_ns == changed_at_ns:
                    raise
        # A writer started meanwhile, and its changes looked like damage to a reader that takes no lock.
        return self._inspect(self._reader)

    def become_writer(self, held: ExitStack, before_migrating: Callable[[str], None]) -> None:
        with self._as_store_errors():
            revision = self.revision()
            if revision is not None:
                self.check_integrity()
                if revision != backend.latest_revision():
                    before_migrating(revision)
            elif not self.file.exists():
                # SQLite gives its side files the mode of this one.
                os.close(os.open(self.file, os.O_CREAT | os.O_WRONLY, 0o600))
            kept_open = held.enter_context(closing(connect_writer(self.file)))
            kept_open.execute("PRAGMA journal_mode=WAL")
            if revision != backend.latest_revision():
                # Foreign keys stay off here: rebuilding a table must not cascade into its children.
                with self._transaction(self._writer, "BEGIN IMMEDIATE") as connection:
                    backend.upgrade(connection)
            # One connection stays open, or SQLite would checkpoint and delete its log after every
            # transaction.
            kept_open.execute("SELECT count(*) FROM sqlite_master").fetchall()

    @contextmanager
    def creating(self, revision: str) -> Iterator[Connection]:
        """Creates the schema in a new file, for a bulk copy.

        WAL mode is off, as it would write rows twice.
        """
        with self._as_store_errors():
            os.close(os.open(self.file, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        with self._transaction(self._writer, "BEGIN IMMEDIATE") as connection:
            backend.upgrade(connection, revision)
            yield connection

    def reading(self) -> AbstractContextManager[Connection]:
        return self._transaction(self._reader, "BEGIN")

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """Begins a write transaction, once the previous one has ended.

        Threads wait on a lock before they connect, because SQLite keeps the file descriptor of every
        connection that has waited.
        """
        deadline_s = time.monotonic() + backend.BUSY_TIMEOUT_S
        if not self._write_lock.acquire(timeout=backend.BUSY_TIMEOUT_S):
            raise StoreError(f"cannot use {self.file}: database is locked")
        try:
            busy_timeout = f"PRAGMA busy_timeout={max(0, round(1000 * (deadline_s - time.monotonic())))}"
            first_statements = (busy_timeout, "PRAGMA foreign_keys=ON", "BEGIN IMMEDIATE")
            with self._transaction(self._writer, *first_statements) as connection:
                yield connection
        finally:
            self._write_lock.release()

    def version(self) -> str:
        return f"SQLite {sqlite3.sqlite_version}"

    def size_bytes(self) -> int:
        with self._as_store_errors():
            return self.file.stat().st_size

    def close(self) -> None:
        """Does nothing, because no connection outlasts its transaction."""

    def check_integrity(self) -> None:
        with self.reading() as connection:
            self._check(connection)

    def truncate_wal(self) -> None:
        """Empties the write-ahead log, which holds earlier states of rows that have been deleted."""
        with self._as_store_errors(), closing(connect_writer(self.file)) as connection:
            connection.execute(f"PRAGMA busy_timeout={CHECKPOINT_WAIT_MS}")
            if connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                log.info("%s is in use, so later writes will overwrite its log", self.file)

    def _inspect(self, engine: Engine) -> str | None:
        with self._transaction(engine, "BEGIN") as connection:
            if (revision := backend.read_revision(connection, self.name)) is not None:
                self._check(connection)
        return revision

    def _check(self, connection: Connection) -> None:
        verdict = str(connection.exec_driver_sql("PRAGMA quick_check(1)").scalar())
        if verdict != "ok":
            raise self._damage_error(verdict.splitlines()[-1])

    @contextmanager
    def _transaction(self, engine: Engine, *first_statements: str) -> Iterator[Connection]:
        try:
            with engine.begin() as connection:
                for statement in first_statements:
                    connection.exec_driver_sql(statement)
                yield connection
        except DBAPIError as error:
            if not isinstance(error.orig, sqlite3.Error):
                raise  # During a copy, this error came from the other database.
            raise self._store_error(error.orig) from error

    @contextmanager
    def _as_store_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise self._store_error(error) from error

    def _store_error(self, error: BaseException) -> StoreError:
        if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            return self._damage_error(str(error))
        return StoreError(f"cannot use {self.file}: {error}")

    def _damage_error(self, cause: str) -> StoreError:
        advice = "put a backup in its place with gatepost restore FILE --replace, or move it aside"
        if (nightly := self.file.parent / BACKUP_FOLDER / self.file.name).exists():
            advice = f"run gatepost restore {shlex.quote(str(nightly))} --replace"
        return StoreError(f"{self.file} is damaged ({cause}), and was left untouched: {advice}")


def side_file(file: Path, suffix: str) -> Path:
    """Returns the path of a database's `-wal`, `-shm` or `-journal` file."""
    return file.with_name(file.name + suffix)


def connect_writer(file: Path) -> sqlite3.Connection:
    """Opens an existing file for writing. Every connection that writes comes from here."""
    return _connect(file, "mode=rw", *_WRITER_PRAGMAS)


def connect_reader(file: Path) -> sqlite3.Connection:
    """Opens a file for reading, after rolling back any transaction that a killed writer left in a journal.

    A read-only connection cannot roll one back, and fails for as long as it is there. A database has a
    journal only while it is not in WAL mode: as a backup, and while its first writer switches it over.
    """
    if side_file(file, "-journal").exists():
        with closing(connect_writer(file)) as connection:
            connection.execute("SELECT count(*) FROM sqlite_master").fetchall()
    return _connect(file, "mode=ro")


def _connect_without_side_files(file: Path) -> sqlite3.Connection:
    """Opens a file for reading without creating `-wal` and `-shm`, or rewriting those that exist."""
    if side_file(file, "-journal").exists():
        return connect_reader(file)
    if not (wal := side_file(file, "-wal")).exists() or wal.stat().st_size == 0:
        return _connect(file, "mode=ro&immutable=1")
    if side_file(file, "-shm").exists():
        return _connect(file, "mode=ro&readonly_shm=1")
    # With no `-shm` nobody has the file open. In exclusive mode, SQLite indexes the log in memory.
    return _connect(file, "mode=ro&vfs=unix-none", "PRAGMA locking_mode=EXCLUSIVE")


def _connect(file: Path, options: str, *pragmas: str) -> sqlite3.Connection:
    # Transactions are begun by hand, because sqlite3 would leave reads and DDL outside them.
    connection = sqlite3.connect(
        f"{file.absolute().as_uri()}?{options}",
        uri=True,
        timeout=backend.BUSY_TIMEOUT_S,
        isolation_level=None,
        check_same_thread=False,
    )
    try:
        for pragma in pragmas:
            connection.execute(pragma)
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def _engine(connect: Callable[[], sqlite3.Connection]) -> Engine:
    return create_engine("sqlite://", creator=connect, poolclass=NullPool)
