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

# MERGED
# What `Database` needs of the engine that holds the store.


class DatabaseBackend(Protocol):
    """Whatever goes wrong in it is raised as a `StoreError`."""

    name: str
    """Fit for a message: it never holds a password."""

    def revision(self) -> str | None:
        """None until a writer has made the store. Refuses a database that this version must not touch."""

    def become_writer(self, held: ExitStack, before_migrating: Callable[[str], None]) -> None:
        """Makes or migrates the store. The caller has the folder's lock, and closes `held` to stop.

        `before_migrating` is given the revision of an older store, while nobody else can write to that.
        """

    def reading(self) -> AbstractContextManager[Connection]:
        """A transaction that sees one state throughout."""

    def writing(self) -> AbstractContextManager[Connection]:
        """A transaction that begins only when the one before it has ended."""

    def version(self) -> str:
        """The engine's name and release."""

    def size_bytes(self) -> int: ...

    def close(self) -> None: ...


def without_nul(text: str) -> str:
    """As PostgreSQL stores it."""
    return text.replace("\0", "\N{REPLACEMENT CHARACTER}")


def is_postgres(link: Session | Connection) -> bool:
    return (link.get_bind() if isinstance(link, Session) else link).dialect.name == "postgresql"


# MERGED
# Which version of the format a database has, and bringing it up to date.


def known_revisions() -> list[str]:
    """Oldest first. They are read from the file names, so that opening a current store needs no Alembic."""
    return sorted(file.name[1:].partition("_")[0] for file in (MIGRATIONS / "versions").glob("v*.py"))


def read_revision(connection: Connection, name: str) -> str | None:
    """None for a database with no tables. Refuses one that this version must not touch."""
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
    """Runs the missing migrations in the caller's transaction, so all of them land or none."""
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(config, revision)


# MERGED
# The data folder's lock: whoever holds it is the only writer.


class FolderLock:
    """Held from construction until `release`. The kernel lets go of it when the holder dies."""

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
