"""Keeps retention's clock and its policy's memory in the store, and dates new rows by that clock."""

import logging
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from pydantic import TypeAdapter, ValidationError
from sqlalchemy import ColumnElement
from sqlmodel import Session, col, delete, func, select, update

from agent.retention.ages import AgeClock
from agent.retention.policy import IdMark, PolicyState, expired_id, with_mark
from agent.store.alert_tables import AlertRow, MessageRow
from agent.store.notes import RETENTION_APPROVAL, RETENTION_REPORT, RETENTION_STATE, read_note, write_note
from agent.store.tables import EPOCH, EventRow, Row, SegmentRow, TurnRow, Worth

log = logging.getLogger(__name__)

_RECORDS: dict[str, tuple[type[Row], tuple[ColumnElement[bool], ...]]] = {
    "turns": (TurnRow, ()),
    # An alert lasts as long as its event. One that is marked wrong stays, since it quiets others.
    "alerts": (
        AlertRow,
        (col(AlertRow.event_id).is_(None), ~col(AlertRow.is_open), col(AlertRow.state) != "wrong"),
    ),
    "messages": (MessageRow, (col(MessageRow.state) != "pending",)),
}


@dataclass(frozen=True, slots=True)
class RetentionState:
    clock: AgeClock
    policy: PolicyState = field(default_factory=PolicyState)
    last_segment_id: int = 0
    last_event_id: int = 0
    """A row with a greater id, or an open event, has a wall time in `kept_since`. It is never removed."""
    open_event_ids: tuple[int, ...] = ()
    marks: tuple[IdMark, ...] = ()


_JSON = TypeAdapter(RetentionState)


def as_stamp(running_s: float) -> datetime:
    """Return a running time in the form that `kept_since` holds."""
    return EPOCH + timedelta(seconds=running_s)


def load_state(session: Session, now: datetime) -> RetentionState:
    """Read the state. A store that has none is taken to have stopped when it stored its newest row."""
    if (text := read_note(session, RETENTION_STATE)) is None:
        return _first_state(session, now)
    try:
        return _JSON.validate_json(text)
    except ValidationError:
        log.warning("Retention's record of running time is damaged, so every age counts from now.")
        state = _first_state(session, now)
        return replace(state, clock=state.clock.restored(now.timestamp()))


def save_state(session: Session, state: RetentionState) -> None:
    write_note(session, RETENTION_STATE, _JSON.dump_json(state).decode())


def date_new_rows(session: Session, state: RetentionState) -> RetentionState:
    """Set `kept_since` to the present running time in the rows that were stored since the last call."""
    now, stored_bytes = as_stamp(state.clock.running_s), 0
    for table, last_id in ((SegmentRow, state.last_segment_id), (EventRow, state.last_event_id)):
        is_new = col(table.id) > last_id
        stored_bytes += int(session.exec(select(func.sum(table.size_bytes)).where(is_new)).one() or 0)
        session.exec(update(table).where(is_new).values(kept_since=now))
    # Each update of an open event writes a wall time again. An older store may hold times in the future.
    for is_misdated in (col(EventRow.id).in_(state.open_event_ids), col(EventRow.kept_since) > now):
        session.exec(update(EventRow).where(is_misdated).values(kept_since=now))
    ahead = update(SegmentRow).where(col(SegmentRow.worth).in_(list(Worth)), col(SegmentRow.kept_since) > now)
    session.exec(ahead.values(kept_since=now))
    return _with_ids(session, replace(state, policy=state.policy.after_storing(stored_bytes)))


def restart_ages(session: Session, now: datetime) -> None:
    """Give everything in a restored store its full time, counted from now."""
    state = load_state(session, now)
    state = replace(state, clock=state.clock.restored(now.timestamp()), policy=PolicyState())
    save_state(session, date_new_rows(session, state))
    for name in (RETENTION_REPORT, RETENTION_APPROVAL):
        write_note(session, name, None)


def remove_old_records(session: Session, state: RetentionState, table: str) -> int:
    """Delete the rows of a table of `RECORD_DAYS` that are too old, and count them."""
    if not (last_id := expired_id(table, state.marks, state.clock)):
        return 0
    row, conditions = _RECORDS[table]
    return session.exec(delete(row).where(col(row.id) <= last_id, *conditions)).rowcount


def _first_state(session: Session, now: datetime) -> RetentionState:
    stamps = (session.exec(select(func.max(table.kept_since))).one() for table in (SegmentRow, EventRow))
    stopped_s = min(max(filter(None, stamps), default=now), now).timestamp()
    return _with_ids(session, RetentionState(AgeClock(stopped_s, stopped_s)))


def _with_ids(session: Session, state: RetentionState) -> RetentionState:
    def last_id(table: type[Row]) -> int:
        return session.exec(select(func.max(table.id))).one() or 0

    return replace(
        state,
        last_segment_id=last_id(SegmentRow),
        last_event_id=last_id(EventRow),
        open_event_ids=tuple(session.exec(select(EventRow.id).where(col(EventRow.is_ongoing).is_(True)))),
        marks=with_mark(
            state.marks, {name: last_id(row) for name, (row, _) in _RECORDS.items()}, state.clock
        ),
    )
