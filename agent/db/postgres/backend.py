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

# Both ends give up on a silent peer within half a minute, which also frees a vanished writer's lock.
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
    # Compiling a question about many spans takes far longer than answering it.
    "jit": "off",
}
_MALFORMED = (
    "GATEPOST_DATABASE_URL is not of the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE?OPTION=VALUE, "
    "with any @ / ? % or space in a part percent-encoded"
)

RECONNECT_INTERVAL_S = 1.0
TAKEOVER_DELAY_S = 5.0
LOCK_TIMEOUT_S = 0.5
"""How long the server may take to notice that a writer was killed."""
_LOCK = "1734440037, hashtext(coalesce(current_schema(), ''))"

READER_POOL_SIZE, MAX_READERS = 6, 40

# MERGED
# Where the database is, and how to connect to it without ever showing its password.


class Dsn:
    def __init__(self, url: str) -> None:
        self._parts: dict[str, Any] = _CLIENT_DEFAULTS | _parse(url) | {"client_encoding": "UTF8"}
        host, port, name = (self._parts.get(key) for key in ("host", "port", "dbname"))
        place = f" at {host}{f':{port}' if port else ''}" if host else ""
        self.name = f"the PostgreSQL database{f' {name}' if name else ''}{place}"

    def connect(self) -> PgConnection:
        # Without prepared statements, each plan is made for its own window and filters.
        link = psycopg.connect(**self._parts, prepare_threshold=None)
        try:
            link.adapters.register_dumper(str, _WithoutNul)
            settings = _SERVER_SETTINGS | {"lock_timeout": round(1000 * backend.BUSY_TIMEOUT_S)}
            link.execute("; ".join(f"SET {name} = {value}" for name, value in settings.items()).encode())
            link.commit()
        except BaseException:
            link.close()
            raise
        return link

    def explain(self, error: BaseException) -> StoreError:
        """Only the first line is kept: the others may quote a row."""
        cause = " ".join(str(error).strip().partition("\n")[0].split())
        return StoreError(f"cannot use {self.name}: {cause.rpartition('failed: ')[2]}")


class _WithoutNul(StrDumperUnknown):
    """PostgreSQL's text cannot hold NUL, and one such character must not make a write fail for ever."""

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


# MERGED
# Pools of connections, and transactions whose failures are one line.


class _AnyInteger(Integer):
    """Sent without the dialect's cast to 32 bits, which a large limit would overflow."""


def pooled_engine(connect: Callable[[], PgConnection], *, kept: int, most: int) -> Engine:
    """A connection is tested as it leaves the pool, so one that a restart has broken is replaced."""
    engine = create_engine(
        "postgresql+psycopg://",
        creator=connect,
        pool_size=kept,
        max_overflow=most - kept,
        pool_timeout=backend.BUSY_TIMEOUT_S,
        pool_pre_ping=True,
        hide_parameters=True,
        use_native_hstore=False,
    )
    engine.dialect.colspecs = {**engine.dialect.colspecs, Integer: _AnyInteger}
    return engine


@contextmanager
def transaction(engine: Engine, address: Dsn) -> Iterator[Connection]:
    try:
        with engine.begin() as connection:
            yield connection
    except exc.DBAPIError as error:
        if not isinstance(error.orig, psycopg.Error):
            raise  # During a copy, it is the other database's to explain.
        raise address.explain(error.orig) from error
    except psycopg.Error as error:
        raise address.explain(error) from error
    except exc.TimeoutError as error:
        raise StoreError(f"cannot use {address.name}: it is busy") from error


# MERGED
# Being a PostgreSQL store's one writer.
#
# Every write goes through a single connection, which takes an advisory lock as it opens. So writes take turns,
# and none can be made without the lock. A restart of the server drops the lock, so the writer also leaves its
# name in a table: a newcomer that finds another's name there stands back until that one has had time to return.


class WriterConnection:
    """The caller holds the lock of `folder`, so an earlier writer of the same name is known to be gone."""

    def __init__(self, address: Dsn, folder: Path) -> None:
        self._address = address
        self._name = sanitize_text(f"{socket.gethostname()}:{folder.absolute()}")
        self._engine = pooled_engine(self._connect, kept=1, most=1)
        self._is_signed = False
        self._closed = threading.Event()
        self._keeper = threading.Thread(target=self._keep, name="keeping the store's lock", daemon=True)

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        try:
            with transaction(self._engine, self._address) as connection:
                yield connection
        finally:
            if self._closed.is_set():
                self._engine.pool.dispose()

    def sign(self) -> None:
        """From now until `close`, a lost lock is taken again. The store must be up to date."""
        with self.writing() as connection:
            connection.execute(text("DELETE FROM gatepost_writer"))
            connection.execute(text("INSERT INTO gatepost_writer VALUES (:name)"), {"name": self._name})
        self._is_signed = True
        self._keeper.start()

    def close(self) -> None:
        """A write that is under way keeps the lock until it ends."""
        self._closed.set()
        if self._keeper.is_alive():
            self._keeper.join(RECONNECT_INTERVAL_S)
        try:
            if self._is_signed and self._engine.pool.checkedin():  # type: ignore[attr-defined]
                with self.writing() as connection:
                    connection.execute(text("DELETE FROM gatepost_writer"))
        except StoreError as error:
            log.info("The next writer from another folder will wait a moment: %s", error)
        finally:
            self._engine.pool.dispose()

    def _keep(self) -> None:
        while not self._closed.wait(RECONNECT_INTERVAL_S):
            try:
                with self.writing():
                    pass  # Taking the connection from its pool tests it, and replaces it if it is lost.
            except StoreError as error:
                log.debug("The store's lock is not held: %s", error)

    def _connect(self) -> PgConnection:
        if self._closed.is_set():
            raise StoreError(f"{self._address.name} is not open for writing")
        link = self._address.connect()
        try:
            link.autocommit = True
            self._lock(link)
            if self._is_signed:
                self._resume(link)
            elif _signed_by(link) not in (None, self._name):
                link.execute(f"SELECT pg_advisory_unlock({_LOCK})")
                time.sleep(TAKEOVER_DELAY_S)
                self._lock(link)
            link.autocommit = False
        except BaseException:
            link.close()
            raise
        return link

    def _lock(self, link: PgConnection) -> None:
        deadline = time.monotonic() + LOCK_TIMEOUT_S
        while link.execute(f"SELECT pg_try_advisory_lock({_LOCK})").fetchone() != (True,):
            if time.monotonic() > deadline:
                where = f" from {name}" if (name := _signed_by(link)) else ""
                raise StoreError(f"another Gatepost is writing to {self._address.name}{where}")
            time.sleep(LOCK_TIMEOUT_S / 10)

    def _resume(self, link: PgConnection) -> None:
        """Another writer may have come and gone meanwhile, and may have been a newer Gatepost."""
        if link.execute("SELECT version_num FROM alembic_version").fetchone() != (
            backend.known_revisions()[-1],
        ):
            raise StoreError(f"the format of {self._address.name} has changed: start Gatepost again")
        with link.transaction():
            link.execute("DELETE FROM gatepost_writer")
            link.execute("INSERT INTO gatepost_writer VALUES (%s)", [self._name])


def _signed_by(link: PgConnection) -> str | None:
    if link.execute("SELECT to_regclass('gatepost_writer')").fetchone() == (None,):
        return None
    row = link.execute("SELECT name FROM gatepost_writer").fetchone()
    return str(row[0]) if row else None


# MERGED
# The store in a PostgreSQL database.


class PostgresBackend:
    def __init__(self, address: Dsn, folder: Path) -> None:
        self.name = address.name
        self._address = address
        self.folder = folder
        self._readers = pooled_engine(self._connect_reader, kept=READER_POOL_SIZE, most=MAX_READERS)
        self._claim: WriterConnection | None = None

    def revision(self) -> str | None:
        with self.reading() as connection:
            return backend.read_revision(connection, self.name)

    def become_writer(self, held: ExitStack, before_migrating: Callable[[str], None]) -> None:
        claim = held.enter_context(closing(WriterConnection(self._address, self.folder)))
        with claim.writing() as connection:
            if (revision := backend.read_revision(connection, self.name)) != backend.known_revisions()[-1]:
                if revision is not None:
                    before_migrating(revision)
                self._upgrade(connection)
        claim.sign()
        self._claim = claim

    @contextmanager
    def creating(self) -> Iterator[Connection]:
        """Makes a store in an empty database. It stays empty unless the block ends without an error."""
        with closing(WriterConnection(self._address, self.folder)) as claim, claim.writing() as connection:
            if inspect(connection).get_table_names():
                raise StoreError(f"{self.name} is not empty, and was left untouched: name a new database")
            self._upgrade(connection)
            yield connection

    def reading(self) -> AbstractContextManager[Connection]:
        return transaction(self._readers, self._address)

    def writing(self) -> AbstractContextManager[Connection]:
        if self._claim is None:
            raise StoreError(f"{self.name} is not open for writing")
        return self._claim.writing()

    def version(self) -> str:
        """Refuses a database in which a writer could not make the store."""
        with self.reading() as connection:
            server = connection.exec_driver_sql("SHOW server_version").scalar_one().split()[0]
            return f"PostgreSQL {server} with pgvector {self._check_fitness(connection)}"

    def is_exposed(self) -> bool:
        """Whether the connection leaves this machine without encryption."""
        with self.reading() as connection:
            link = cast(PgConnection, connection.connection.driver_connection)
            is_local = not link.info.hostaddr or ip_address(link.info.hostaddr).is_loopback
            return not (is_local or link.pgconn.ssl_in_use)

    def size_bytes(self) -> int:
        with self.reading() as connection:
            return int(connection.exec_driver_sql("SELECT pg_database_size(current_database())").scalar_one())

    def close(self) -> None:
        self._readers.dispose()

    def _connect_reader(self) -> PgConnection:
        link = self._address.connect()
        link.isolation_level, link.read_only = IsolationLevel.REPEATABLE_READ, True
        return link

    def _check_fitness(self, connection: Connection) -> str:
        """Returns the version of pgvector."""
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
        self._check_fitness(connection)
        try:
            connection.exec_driver_sql("CREATE EXTENSION IF NOT EXISTS vector")
        except DBAPIError as error:
            if not isinstance(error.orig, InsufficientPrivilege):
                raise
            raise StoreError(
                f"{self.name} needs pgvector: as a superuser, run CREATE EXTENSION vector in it"
            ) from error
        backend.upgrade(connection)
