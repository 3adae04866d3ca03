"""What `Database` needs of the engine that holds the store."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Protocol

from sqlalchemy import Connection
from sqlmodel import Session

BUSY_TIMEOUT_S = 60


class Backend(Protocol):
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
