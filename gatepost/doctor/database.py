"""Examines the PostgreSQL server, if the store is on one."""

from collections.abc import Iterator
from contextlib import closing

from gatepost.doctor.check import Check
from gatepost.settings import Settings


def database(settings: Settings) -> Iterator[Check]:
    if not settings.database:
        return
    from agent.store.database import DATABASE_NAME, postgres_at

    with closing(postgres_at(settings.database, settings.data)) as server:
        detail, is_made = f"{server.name}: {server.version()}", server.revision() is not None
        is_exposed = server.is_exposed()
    yield Check("database", "ok", detail if is_made else f"{detail}; empty so far")
    if is_exposed:
        remedy = "Give the server a certificate, and add ?sslmode=verify-full to GATEPOST_DATABASE_URL."
        yield Check("database", "note", "its connection crosses the network unencrypted", remedy)
    if (file := settings.data / DATABASE_NAME).exists():
        remedy = (
            "Move it away, so that a command run without GATEPOST_DATABASE_URL cannot act on its old rows."
            if is_made
            else "Before anything writes to the new database, run: gatepost copy-store"
        )
        yield Check("database", "note", f"{file} is not in use", remedy)
