"""Opening the database, and the transactions that read and write it."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Connection, NullPool, create_engine
from sqlmodel import Session

from agent.errors import StoreError
from agent.store import access_tables, alert_tables, schema  # noqa: F401 - `Row.metadata` needs every table.
from agent.store.backend import Backend
from agent.store.lock import FolderLock
from agent.store.snapshots import take_snapshot
from agent.store.sqlite import BACKUP_FOLDER, SqliteFile
from agent.store.tables import Row

if TYPE_CHECKING:
    from agent.store.postgres.server import PostgresServer

DATABASE_NAME = "gatepost.db"
POSTGRES_SCHEMES = ("postgresql://", "postgres://", "postgresql+psycopg://")

log = logging.getLogger(__name__)


class OlderFormat(StoreError):
    """The store is sound, but an earlier version wrote it and it has not been migrated yet."""


class Database:
    """A writer holds the folder's lock until it is closed. A reader holds nothing.

    The store is the folder's SQLite file, unless `url` names a PostgreSQL database.
    """

    def __init__(self, folder: Path, *, write: bool, url: str | None = None) -> None:
        self._folder = folder.absolute()
        self.backend = backend_at(folder, url)
        self._held = ExitStack()
        self._writable = False
        self._exists = False
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            if write:
                self._become_writer()
            elif folder.exists() and not folder.is_dir():
                raise StoreError(f"cannot use {folder} as the data folder: it is not a folder")
            elif self.backend.revision() not in (None, schema.known_revisions()[-1]):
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

    def empty_log(self) -> None:
        """Drops the earlier states of deleted rows. PostgreSQL does that itself, when it vacuums."""
        self.require_writer()
        if isinstance(self.backend, SqliteFile):
            self.backend.empty_log()

    def _become_writer(self) -> None:
        self._held.callback(FolderLock(self._folder).release)
        self.backend.become_writer(self._held, self._back_up_format)
        self._writable = True

    def _back_up_format(self, revision: str) -> None:
        """The version that wrote the store can still open this copy."""
        target = self._folder / BACKUP_FOLDER / f"format-{revision}.db"
        try:
            take_snapshot(self.backend, target)
        except StoreError as error:
            raise StoreError(f"{self.backend.name} is not migrated until it is backed up; {error}") from error
        log.warning("Bringing the store up to date. It is kept as it was in %s", target)


def check_store(folder: Path, url: str | None) -> None:
    """Checks that the store can be read as it is, without migrating it or creating any file.

    Raises `OlderFormat` if opening a `Database` would migrate it, and another `StoreError` if it is
    damaged, out of reach, from a newer version or not Gatepost's. A store that is not made yet passes.
    """
    with closing(backend_at(folder, url)) as store:
        revision = store.inspect() if isinstance(store, SqliteFile) else store.revision()
    if revision not in (None, current := schema.known_revisions()[-1]):
        raise OlderFormat(
            f"{store.name} is from an earlier Gatepost (format {revision}). The next gatepost command "
            f"that uses it will back it up and migrate it to format {current}"
        )


def backend_at(folder: Path, url: str | None) -> Backend:
    """The store as it is. Unlike a `Database`, this does not migrate it."""
    return postgres_at(url, folder) if url else SqliteFile(folder / DATABASE_NAME)


def postgres_at(url: str, folder: Path) -> PostgresServer:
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
    from agent.store.postgres.address import Address
    from agent.store.postgres.server import PostgresServer

    return PostgresServer(Address(url), folder)


@contextmanager
def _empty_store() -> Iterator[Connection]:
    """What a reader sees until a writer has made the database."""
    with create_engine("sqlite://", poolclass=NullPool).begin() as connection:
        Row.metadata.create_all(connection)
        yield connection
