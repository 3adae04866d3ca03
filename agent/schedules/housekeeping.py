"""Retention of alerts and messages, and the database's backup."""

import logging
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from sqlmodel import Session

from agent.errors import StoreError
from agent.retention.messages import log_old_records
from agent.retention.report import read_round
from agent.retention.state import load_state, remove_old_records
from agent.schedules.outcome import Outcome
from agent.site import Site
from agent.store.database import DATABASE_NAME
from agent.store.notes import STORE_ID, read_note
from agent.store.snapshots import take_snapshot
from agent.store.sqlite import BACKUP_FOLDER, SqliteFile

SPARE_BYTES = 10**9

log = logging.getLogger(__name__)


def retain(site: Site, free_space: Callable[[], None] | None) -> Outcome:
    """Removes the alerts and messages that are too old, by the running time that retention has stored."""
    if free_space:
        free_space()
    with site.database.write() as session:
        state = load_state(session, site.clock())
        counts = {table: remove_old_records(session, state, table) for table in ("alerts", "messages")}
        problems = [problem for problem in read_round(session).problems if problem.level != "notice"]
    for table, count in counts.items():
        log_old_records(table, count)
    footage = problems[0].summary if problems else "Footage is within its limits"
    return Outcome(
        f"{footage if free_space else 'Only serve removes footage'}. "
        f"{counts['alerts']} old alerts and {counts['messages']} old messages were removed."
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
