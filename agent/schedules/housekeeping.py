"""Retention of alerts and messages, and the database's backup."""

from collections.abc import Callable
from datetime import timedelta

from sqlmodel import col, delete

from agent.schedules.outcome import Outcome
from agent.site import Site
from agent.store.alert_tables import AlertRow, MessageRow
from agent.store.database import DATABASE_NAME
from agent.store.snapshots import BACKUP_FOLDER, take_snapshot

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
    target = site.media.data / BACKUP_FOLDER / DATABASE_NAME
    take_snapshot(site.database.backend, target, SPARE_BYTES)
    return Outcome(f"{target.stat().st_size / 1e6:,.1f} MB were copied to {BACKUP_FOLDER}/{target.name}.")
