"""The store in a PostgreSQL database."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from ipaddress import ip_address
from pathlib import Path
from typing import cast

from psycopg import IsolationLevel
from psycopg.errors import InsufficientPrivilege
from sqlalchemy import Connection, inspect
from sqlalchemy.exc import DBAPIError

from agent.errors import StoreError
from agent.store import schema
from agent.store.postgres.address import Address, Link
from agent.store.postgres.claim import Claim
from agent.store.postgres.engines import pooled, transaction

READERS_KEPT, MOST_READERS = 6, 40


class PostgresServer:
    def __init__(self, address: Address, folder: Path) -> None:
        self.name = address.name
        self._address = address
        self.folder = folder
        self._readers = pooled(self._connect_reader, kept=READERS_KEPT, most=MOST_READERS)
        self._claim: Claim | None = None

    def revision(self) -> str | None:
        with self.reading() as connection:
            return schema.read_revision(connection, self.name)

    def become_writer(self, held: ExitStack, before_migrating: Callable[[str], None]) -> None:
        claim = held.enter_context(closing(Claim(self._address, self.folder)))
        with claim.writing() as connection:
            if (revision := schema.read_revision(connection, self.name)) != schema.known_revisions()[-1]:
                if revision is not None:
                    before_migrating(revision)
                self._upgrade(connection)
        claim.sign()
        self._claim = claim

    @contextmanager
    def founding(self) -> Iterator[Connection]:
        """Makes a store in an empty database. It stays empty unless the block ends without an error."""
        with closing(Claim(self._address, self.folder)) as claim, claim.writing() as connection:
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
            link = cast(Link, connection.connection.driver_connection)
            is_local = not link.info.hostaddr or ip_address(link.info.hostaddr).is_loopback
            return not (is_local or link.pgconn.ssl_in_use)

    def size_bytes(self) -> int:
        with self.reading() as connection:
            return int(connection.exec_driver_sql("SELECT pg_database_size(current_database())").scalar_one())

    def close(self) -> None:
        self._readers.dispose()

    def _connect_reader(self) -> Link:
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
        schema.upgrade(connection)
