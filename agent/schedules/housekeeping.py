"""Retention of alerts and messages, and the database's backup."""

import os
import shutil
import sqlite3
from collections.abc import Callable
from contextlib import closing
from datetime import timedelta
from pathlib import Path

from sqlmodel import col, delete

from agent.errors import StoreError
from agent.schedules.outcome import Outcome
from agent.site import Site
from agent.store.alert_tables import AlertRow, MessageRow
from agent.store.database import DATABASE_NAME
from agent.store.media import sync
from agent.store.sqlite import SqliteFile

ALERTS_KEPT, MESSAGES_KEPT = timedelta(days=30), timedelta(days=7)
SPARE_BYTES = 10**9


def retain(site: Site, free_space: Callable[[], None] | None) -> Outcome:
    """An alert lasts as long as its event. One that is marked wrong stays, since it quiets others."""
    if free_space:
        free_space()
    now = site.clock()
    with site.database.write() as session:
        is_spent = (
            col(AlertRow.event_id).is_(None) & ~col(AlertRow.is_open) & (col(AlertRow.state) != "wrong")
        )
        alerts = session.exec(delete(AlertRow).where(is_spent, col(AlertRow.start_at) < now - ALERTS_KEPT))
        is_over = (col(MessageRow.state) != "pending") & (col(MessageRow.made_at) < now - MESSAGES_KEPT)
        messages = session.exec(delete(MessageRow).where(is_over))
    footage = "Footage is within its limits" if free_space else "Only serve removes footage"
    return Outcome(
        f"{footage}. {alerts.rowcount} old alerts and {messages.rowcount} old messages were removed."
    )


def back_up(site: Site) -> Outcome:
    """The copy is checked before it replaces the last, so a damaged store never costs a sound backup.

    It is a SQLite file whichever database holds the store, so restoring it needs no other program.
    """
    source = site.database.backend
    target = site.media.data / "backup" / DATABASE_NAME
    draft = target.with_suffix(".part")
    target.parent.mkdir(mode=0o700, exist_ok=True)
    _remove(draft)
    if shutil.disk_usage(target.parent).free < source.size_bytes() + SPARE_BYTES:
        raise StoreError(f"there is no room for a backup in {target.parent}")
    try:
        if isinstance(source, SqliteFile):
            _copy_pages(source.file, draft)
        else:
            from agent.store.postgres.copying import copy_to_sqlite

            copy_to_sqlite(source, draft)
        sync(draft)
        draft.replace(target)
    except sqlite3.Error as error:
        raise StoreError(f"cannot back up to {target}: {error}") from error
    finally:
        _remove(draft)
    return Outcome(f"{target.stat().st_size / 1e6:,.1f} MB were copied to backup/{target.name}.")


def _copy_pages(source: Path, draft: Path) -> None:
    os.close(os.open(draft, os.O_CREAT | os.O_WRONLY, 0o600))
    with (
        closing(sqlite3.connect(f"{source.as_uri()}?mode=ro", uri=True)) as store,
        closing(sqlite3.connect(draft)) as copy,
    ):
        store.backup(copy)
        if (verdict := copy.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise StoreError(f"the last backup is kept, since the store is damaged: {verdict}")


def _remove(draft: Path) -> None:
    for side in ("", "-wal", "-shm", "-journal"):
        draft.with_name(draft.name + side).unlink(missing_ok=True)
