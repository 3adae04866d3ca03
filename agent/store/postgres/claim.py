"""Being a PostgreSQL store's one writer.

Every write goes through a single connection, which takes an advisory lock as it opens. So writes take turns,
and none can be made without the lock. A restart of the server drops the lock, so the writer also leaves its
name in a table: a newcomer that finds another's name there stands back until that one has had time to return.
"""

import logging
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Connection, text

from agent.errors import StoreError
from agent.limits import storable
from agent.store import schema
from agent.store.postgres.address import Address, Link
from agent.store.postgres.engines import pooled, transaction

log = logging.getLogger(__name__)

RETURN_EVERY_S = 1.0
STAND_BACK_S = 5.0
DYING_S = 0.5
"""How long the server may take to notice that a writer was killed."""
_LOCK = "1734440037, hashtext(coalesce(current_schema(), ''))"


class Claim:
    """The caller holds the lock of `folder`, so an earlier writer of the same name is known to be gone."""

    def __init__(self, address: Address, folder: Path) -> None:
        self._address = address
        self._name = storable(f"{socket.gethostname()}:{folder.absolute()}")
        self._engine = pooled(self._connect, kept=1, most=1)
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
            self._keeper.join(RETURN_EVERY_S)
        try:
            if self._is_signed and self._engine.pool.checkedin():  # type: ignore[attr-defined]
                with self.writing() as connection:
                    connection.execute(text("DELETE FROM gatepost_writer"))
        except StoreError as error:
            log.info("The next writer from another folder will wait a moment: %s", error)
        finally:
            self._engine.pool.dispose()

    def _keep(self) -> None:
        while not self._closed.wait(RETURN_EVERY_S):
            try:
                with self.writing():
                    pass  # Taking the connection from its pool tests it, and replaces it if it is lost.
            except StoreError as error:
                log.debug("The store's lock is not held: %s", error)

    def _connect(self) -> Link:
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
                time.sleep(STAND_BACK_S)
                self._lock(link)
            link.autocommit = False
        except BaseException:
            link.close()
            raise
        return link

    def _lock(self, link: Link) -> None:
        deadline = time.monotonic() + DYING_S
        while link.execute(f"SELECT pg_try_advisory_lock({_LOCK})").fetchone() != (True,):
            if time.monotonic() > deadline:
                where = f" from {name}" if (name := _signed_by(link)) else ""
                raise StoreError(f"another Gatepost is writing to {self._address.name}{where}")
            time.sleep(DYING_S / 10)

    def _resume(self, link: Link) -> None:
        """Another writer may have come and gone meanwhile, and may have been a newer Gatepost."""
        if link.execute("SELECT version_num FROM alembic_version").fetchone() != (
            schema.known_revisions()[-1],
        ):
            raise StoreError(f"the format of {self._address.name} has changed: start Gatepost again")
        with link.transaction():
            link.execute("DELETE FROM gatepost_writer")
            link.execute("INSERT INTO gatepost_writer VALUES (%s)", [self._name])


def _signed_by(link: Link) -> str | None:
    if link.execute("SELECT to_regclass('gatepost_writer')").fetchone() == (None,):
        return None
    row = link.execute("SELECT name FROM gatepost_writer").fetchone()
    return str(row[0]) if row else None
