"""Retention of alerts and messages, and the database's backup."""

import logging
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from sqlmodel import Session, col, delete

from agent.errors import StoreError
from agent.schedules.outcome import Outcome
from agent.site import Site
from agent.store.alert_tables import AlertRow, MessageRow
from agent.store.database import DATABASE_NAME
from agent.store.notes import STORE_ID, read_note
from agent.store.snapshots import take_snapshot
from agent.store.sqlite import BACKUP_FOLDER, SqliteFile

ALERTS_KEPT, MESSAGES_KEPT = timedelta(days=30), timedelta(days=7)
SPARE_BYTES = 10**9

log = logging.getLogger(__name__)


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
    target = site.media.data / BACKUP_FOLDER / DATABASE_NAME
    if target.exists() and not _is_copy_of(site, target):
        _set_aside(target)
    take_snapshot(site.database.backend, target, SPARE_BYTES)
    return Outcome(f"{target.stat().st_size / 1e6:,.1f} MB were copied to {BACKUP_FOLDER}/{target.name}.")


def _is_copy_of(site: Site, file: Path) -> bool:
    with site.database.read() as session:
        store_id = read_note(session, STORE_ID)
    try:
        with SqliteFile(file).reading() as connection, Session(connection) as session:
            return read_note(session, STORE_ID) == store_id
    except StoreError as error:
        log.warning("The last backup cannot be read: %s", error)
        return False


def _set_aside(file: Path) -> None:
    """When a store was lost and a new one begun, this is all that is left of the old."""
    try:
        made_at = datetime.fromtimestamp(file.stat().st_mtime, UTC)
        kept = file.rename(file.with_stem(f"{file.stem}-{made_at:%Y%m%dT%H%M%SZ}"))
    except OSError as error:
        raise StoreError(f"cannot set {file} aside: {error.strerror}") from error
    log.warning("The last backup is not of this store, so it is kept as %s", kept)
