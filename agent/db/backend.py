"""What SQLite and PostgreSQL share: the backend interface, migrations and the writer's lock."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Protocol

from sqlalchemy import Connection, inspect
from sqlmodel import Session

from agent.errors import FolderBusy, StoreError
from common.files import make_private_folder
from common.locks import file_lock

BUSY_TIMEOUT_S = 60

MIGRATIONS = Path(__file__).with_name("migrations")

LOCK_NAME = "gatepost.lock"


class DatabaseBackend(Protocol):
    """The interface that `Database` uses for SQLite and PostgreSQL. Every failure is a `StoreError`."""

    name: str
    """Names the database in messages. It never contains a password."""

    def revision(self) -> str | None:
        """Returns the schema's revision, or None if there is no schema yet. See `read_revision`."""

    def become_writer(self, held: ExitStack, before_migrating: Callable[[str], None]) -> None:
        """Creates or migrates the schema, and allows writing until the caller closes `held`.

        The caller must hold the data folder's lock. `before_migrating` is called with the revision of an
        older schema, while no other process can write.
        """

    def reading(self) -> AbstractContextManager[Connection]:
        """Begins a read transaction that sees one consistent state."""

    def writing(self) -> AbstractContextManager[Connection]:
        """Begins a write transaction, once the previous one has ended."""

    def version(self) -> str:
        """Returns the name and version of the database software."""

    def size_bytes(self) -> int: ...

    def close(self) -> None: ...


def without_nul(text: str) -> str:
    """Replaces NUL characters, which PostgreSQL cannot store in text."""
    return text.replace("\0", "\N{REPLACEMENT CHARACTER}")


def is_postgres(connection: Session | Connection) -> bool:
    return (
        connection.get_bind() if isinstance(connection, Session) else connection
    ).dialect.name == "postgresql"


def known_revisions() -> list[str]:
    """Lists the revisions, oldest first. They come from the file names, so Alembic need not be imported."""
    return sorted(file.name[1:].partition("_")[0] for file in (MIGRATIONS / "versions").glob("v*.py"))


def latest_revision() -> str:
    return known_revisions()[-1]


def read_revision(connection: Connection, name: str) -> str | None:
    """Returns the schema's revision, or None if the database has no tables.

    Raises `StoreError` if the database belongs to another program or to a newer Gatepost.
    """
    tables = inspect(connection).get_table_names()
    if not tables:
        return None
    revision = None
    if "alembic_version" in tables and "event_text" in tables:  # Other programs use Alembic too.
        revision = connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()
    if revision is None:
        raise StoreError(f"{name} is not a Gatepost database, and was left untouched")
    if revision not in known_revisions():
        raise StoreError(
            f"{name} is from a newer Gatepost (format {revision}), and was left untouched: upgrade Gatepost"
        )
    return str(revision)


def upgrade(connection: Connection, revision: str = "head") -> None:
    """Runs the missing migrations in the caller's transaction, so that all are applied or none."""
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(config, revision)


class FolderLock:
    """The data folder's lock, held from construction until `release`. Its holder is the only writer."""

    def __init__(self, folder: Path) -> None:
        self._lock = file_lock(folder / LOCK_NAME)
        try:
            make_private_folder(folder)
            self._lock.acquire(blocking=False)
        except TimeoutError:
            raise FolderBusy(f"another Gatepost process is writing to {folder}") from None
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise StoreError(f"cannot use {folder} as the data folder: {cause}") from error

    def release(self) -> None:
        self._lock.release()
