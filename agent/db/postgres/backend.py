"""The PostgreSQL backend: its connections, and the advisory lock that gives it a single writer."""

import logging
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from ipaddress import ip_address
from pathlib import Path
from typing import Any, cast

import psycopg
from psycopg import IsolationLevel
from psycopg.abc import Buffer
from psycopg.conninfo import conninfo_to_dict
from psycopg.errors import InsufficientPrivilege
from psycopg.types.string import StrDumperUnknown
from sqlalchemy import Connection, Engine, Integer, create_engine, exc, inspect, text
from sqlalchemy.exc import DBAPIError

from agent.db import backend
from agent.errors import StoreError
from agent.validation import sanitize_text

log = logging.getLogger(__name__)

PgConnection = psycopg.Connection[tuple[Any, ...]]

# Both ends drop a silent peer within half a minute, which also releases a vanished writer's lock.
_CLIENT_DEFAULTS: dict[str, Any] = {
    "application_name": "gatepost",
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 25_000,
}
_SERVER_SETTINGS = {
    "tcp_keepalives_idle": 10,
    "tcp_keepalives_interval": 5,
    "tcp_keepalives_count": 3,
    "tcp_user_timeout": 25_000,
    # JIT-compiling a query about many spans takes far longer than running it.
    "jit": "off",
}
_MALFORMED = (
    "GATEPOST_DATABASE_URL is not of the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE?OPTION=VALUE, "
    "with any @ / ? % or space in a part percent-encoded"
)

RECONNECT_INTERVAL_S = 1.0
TAKEOVER_DELAY_S = 5.0
LOCK_TIMEOUT_S = 0.5
"""How long to wait for the lock. The server may take this long to notice that a writer was killed."""
_LOCK = "1734440037, hashtext(coalesce(current_schema(), ''))"

READER_POOL_SIZE, MAX_READERS = 6, 40


class Dsn:
    """A parsed database URL. `name` is safe to show."""

    def __init__(self, url: str) -> None:
        self._parts: dict[str, Any] = _CLIENT_DEFAULTS | _parse(url) | {"client_encoding": "UTF8"}
        host, port, name = (self._parts.get(key) for key in ("host", "port", "dbname"))
        place = f" at {host}{f':{port}' if port else ''}" if host else ""
        self.name = f"the PostgreSQL database{f' {name}' if name else ''}{place}"

    def connect(self) -> PgConnection:
        # Without prepared statements, each plan is made for its own window and filters.
        pg = psycopg.connect(**self._parts, prepare_threshold=None)
        try:
            pg.adapters.register_dumper(str, _WithoutNul)
            settings = _SERVER_SETTINGS | {"lock_timeout": round(1000 * backend.BUSY_TIMEOUT_S)}
            pg.execute("; ".join(f"SET {name} = {value}" for name, value in settings.items()).encode())
            pg.commit()
        except BaseException:
            pg.close()
            raise
        return pg

    def explain(self, error: BaseException) -> StoreError:
        """Converts an error to a `StoreError`. Only its first line is kept, as the others may quote a row."""
        cause = " ".join(str(error).strip().partition("\n")[0].split())
        return StoreError(f"cannot use {self.name}: {cause.rpartition('failed: ')[2]}")


class _WithoutNul(StrDumperUnknown):
    """Replaces NUL, which PostgreSQL's text cannot hold, so that it cannot make a write fail for ever."""

    def dump(self, obj: str) -> Buffer | None:
        return super().dump(backend.without_nul(obj))


def _parse(url: str) -> dict[str, Any]:
    rest = url.partition("://")[2]
    # libpq would take the tail of such a password for the host or the database, and quote it in errors.
    if re.search(r"[@/?].*@", rest, re.DOTALL):
        raise StoreError(_MALFORMED)
    try:
        parts = conninfo_to_dict(f"postgresql://{rest}")
    except (psycopg.Error, UnicodeError):
        raise StoreError(_MALFORMED) from None  # The cause quotes the URL.
    if not re.fullmatch(r"[0-9,]*", str(parts.get("port", ""))):
        raise StoreError(_MALFORMED)
    return parts


class _AnyInteger(Integer):
    """An integer that is sent without the dialect's cast to 32 bits, which a large limit would overflow."""


def _pooled_engine(connect: Callable[[], PgConnection], *, pool_size: int, max_size: int) -> Engine:
    """Creates a pool that tests each connection before use, and replaces one that a restart has broken."""
    engine = create_engine(
        "postgresql+psycopg://",
        creator=connect,
        pool_size=pool_size,
        max_overflow=max_size - pool_size,
        pool_timeout=backend.BUSY_TIMEOUT_S,
        pool_pre_ping=True,
        hide_parameters=True,
        use_native_hstore=False,
    )
    engine.dialect.colspecs = {**engine.dialect.colspecs, Integer: _AnyInteger}
    return engine


@contextmanager
def _transaction(engine: Engine, dsn: Dsn) -> Iterator[Connection]:
    """Runs a transaction, and raises its failures as one-line `StoreError`s."""
    try:
        with engine.begin() as connection:
            yield connection
    except exc.DBAPIError as error:
        if not isinstance(error.orig, psycopg.Error):
            raise  # During a copy, this error came from the other database.
        raise dsn.explain(error.orig) from error
    except psycopg.Error as error:
        raise dsn.explain(error) from error
    except exc.TimeoutError as error:
        raise StoreError(f"cannot use {dsn.name}: it is busy") from error


class WriterConnection:
    """The one connection that may write. It takes an advisory lock when it connects.

    A restart of the server drops the lock, so the writer also stores its name in a table. A new writer that
    finds another name there waits `TAKEOVER_DELAY_S`, to let that one reconnect first. The caller holds the
    lock of `folder`, so an earlier writer with the same name is known to be gone.
    """

    def __init__(self, dsn: Dsn, folder: Path) -> None:
        self._dsn = dsn
        self._name = sanitize_text(f"{socket.gethostname()}:{folder.absolute()}")
        self._engine = _pooled_engine(self._connect, pool_size=1, max_size=1)
        self._is_registered = False
        self._closed = threading.Event()
        self._keepalive = threading.Thread(target=self._keep_lock, name="postgres writer lock", daemon=True)

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        try:
            with _transaction(self._engine, self._dsn) as connection:
                yield connection
        finally:
            if self._closed.is_set():
                self._engine.pool.dispose()

    def register(self) -> None:
        """Stores the writer's name, and retakes a lost lock until `close`. The schema must be current."""
        with self.writing() as connection:
            connection.execute(text("DELETE FROM gatepost_writer"))
            connection.execute(text("INSERT INTO gatepost_writer VALUES (:name)"), {"name": self._name})
        self._is_registered = True
        self._keepalive.start()

    def close(self) -> None:
        """Releases the lock, once any write in progress has ended."""
        self._closed.set()
        if self._keepalive.is_alive():
            self._keepalive.join(RECONNECT_INTERVAL_S)
        try:
            if self._is_registered and self._engine.pool.checkedin():  # type: ignore[attr-defined]
                with self.writing() as connection:
                    connection.execute(text("DELETE FROM gatepost_writer"))
        except StoreError as error:
            log.info("The next writer from another folder will wait a moment: %s", error)
        finally:
            self._engine.pool.dispose()

    def _keep_lock(self) -> None:
        while not self._closed.wait(RECONNECT_INTERVAL_S):
            try:
                with self.writing():
                    pass  # Taking the connection from its pool tests it, and replaces it if it is lost.
            except StoreError as error:
                log.debug("The database's writer lock is not held: %s", error)

    def _connect(self) -> PgConnection:
        if self._closed.is_set():
            raise StoreError(f"{self._dsn.name} is not open for writing")
        pg = self._dsn.connect()
        try:
            pg.autocommit = True
            self._lock(pg)
            if self._is_registered:
                self._resume(pg)
            elif _registered_writer(pg) not in (None, self._name):
                pg.execute(f"SELECT pg_advisory_unlock({_LOCK})")
                time.sleep(TAKEOVER_DELAY_S)
                self._lock(pg)
            pg.autocommit = False
        except BaseException:
            pg.close()
            raise
        return pg

    def _lock(self, pg: PgConnection) -> None:
        deadline = time.monotonic() + LOCK_TIMEOUT_S
        while pg.execute(f"SELECT pg_try_advisory_lock({_LOCK})").fetchone() != (True,):
            if time.monotonic() > deadline:
                where = f" from {name}" if (name := _registered_writer(pg)) else ""
                raise StoreError(f"another Gatepost is writing to {self._dsn.name}{where}")
            time.sleep(LOCK_TIMEOUT_S / 10)

    def _resume(self, pg: PgConnection) -> None:
        """Registers again after a reconnect. A newer Gatepost may have migrated the database meanwhile."""
        if pg.execute("SELECT version_num FROM alembic_version").fetchone() != (backend.latest_revision(),):
            raise StoreError(f"the format of {self._dsn.name} has changed: start Gatepost again")
        with pg.transaction():
            pg.execute("DELETE FROM gatepost_writer")
            pg.execute("INSERT INTO gatepost_writer VALUES (%s)", [self._name])


def _registered_writer(pg: PgConnection) -> str | None:
    if pg.execute("SELECT to_regclass('gatepost_writer')").fetchone() == (None,):
        return None
    row = pg.execute("SELECT name FROM gatepost_writer").fetchone()
    return str(row[0]) if row else None


class PostgresBackend:
    """A `DatabaseBackend` with a pool of readers and one writer."""

    def __init__(self, dsn: Dsn, folder: Path) -> None:
        self.name = dsn.name
        self._dsn = dsn
        self.folder = folder
        self._readers = _pooled_engine(self._connect_reader, pool_size=READER_POOL_SIZE, max_size=MAX_READERS)
        self._writer: WriterConnection | None = None

    def revision(self) -> str | None:
        with self.reading() as connection:
            return backend.read_revision(connection, self.name)

    def become_writer(self, held: ExitStack, before_migrating: Callable[[str], None]) -> None:
        writer = held.enter_context(closing(WriterConnection(self._dsn, self.folder)))
        with writer.writing() as connection:
            if (revision := backend.read_revision(connection, self.name)) != backend.latest_revision():
                if revision is not None:
                    before_migrating(revision)
                self._upgrade(connection)
        writer.register()
        self._writer = writer

    @contextmanager
    def creating(self) -> Iterator[Connection]:
        """Creates the schema in an empty database, for a bulk copy. It stays empty if the block fails."""
        with closing(WriterConnection(self._dsn, self.folder)) as writer, writer.writing() as connection:
            if inspect(connection).get_table_names():
                raise StoreError(f"{self.name} is not empty, and was left untouched: name a new database")
            self._upgrade(connection)
            yield connection

    def reading(self) -> AbstractContextManager[Connection]:
        return _transaction(self._readers, self._dsn)

    def writing(self) -> AbstractContextManager[Connection]:
        if self._writer is None:
            raise StoreError(f"{self.name} is not open for writing")
        return self._writer.writing()

    def version(self) -> str:
        """Returns the versions of PostgreSQL and pgvector.

        Raises `StoreError` if the server is unsuitable.
        """
        with self.reading() as connection:
            server = connection.exec_driver_sql("SHOW server_version").scalar_one().split()[0]
            return f"PostgreSQL {server} with pgvector {self._check_server(connection)}"

    def is_exposed(self) -> bool:
        """Returns whether the connection leaves this machine without encryption."""
        with self.reading() as connection:
            pg = cast(PgConnection, connection.connection.driver_connection)
            is_local = not pg.info.hostaddr or ip_address(pg.info.hostaddr).is_loopback
            return not (is_local or pg.pgconn.ssl_in_use)

    def size_bytes(self) -> int:
        with self.reading() as connection:
            return int(connection.exec_driver_sql("SELECT pg_database_size(current_database())").scalar_one())

    def close(self) -> None:
        self._readers.dispose()

    def _connect_reader(self) -> PgConnection:
        pg = self._dsn.connect()
        pg.isolation_level, pg.read_only = IsolationLevel.REPEATABLE_READ, True
        return pg

    def _check_server(self, connection: Connection) -> str:
        """Checks the encoding and that pgvector is available. Returns pgvector's version."""
        if (encoding := connection.exec_driver_sql("SHOW server_encoding").scalar()) != "UTF8":
            raise StoreError(f"{self.name} is in {encoding}: make it again with ENCODING 'UTF8'")
        version = connection.exec_driver_sql(
            "SELECT coalesce(installed_version, default_version) FROM pg_available_extensions "
            "WHERE name = 'vector'"
        ).scalar()
        if version is None:
            raise StoreError(f"{self.name} needs pgvector: install that on its server")
        return str(version)

    def _upgrade(self, connection: Connection) -> None:
        self._check_server(connection)
        try:
            connection.exec_driver_sql("CREATE EXTENSION IF NOT EXISTS vector")
        except DBAPIError as error:
            if not isinstance(error.orig, InsufficientPrivilege):
                raise
            raise StoreError(
                f"{self.name} needs pgvector: as a superuser, run CREATE EXTENSION vector in it"
            ) from error
        backend.upgrade(connection)
