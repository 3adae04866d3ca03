"""The stored queue of messages to send."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo

from sqlalchemy import ColumnElement
from sqlmodel import Session, col, func, select

from agent.context import AppContext
from agent.db.alert_tables import DestinationRow, MessageRow
from agent.db.database import read_meta, write_meta
from agent.language.rule import Severity, is_within
from agent.notifications.schemas import Preferences

_NOTE = "preferences"

DESCRIPTION_WAIT = timedelta(seconds=2)
RETRY_AFTER_S = (2, 5, 10, 15, 15, 15, 30, 60, 120, *[300] * 70)
MAX_ATTEMPTS = len(RETRY_AFTER_S) + 1

MAX_IN_BURST = 5
BURST_WINDOW = timedelta(minutes=1)
MAX_SUMMARY_LINES = 10
MAX_SUMMARY_IMAGES = 2
HELD, SUMMARISED = "held", "summarised"
"""States of a message: waiting for its summary, and replaced by it."""

# MERGED
# The owner's choices that hold for every rule.


def read_preferences(session: Session) -> Preferences:
    return Preferences.model_validate_json(read_meta(session, _NOTE) or "{}")


def change_preferences(session: Session, **changes: object) -> Preferences:
    changed = Preferences.model_validate(read_preferences(session).model_dump() | changes)
    write_meta(session, _NOTE, changed.model_dump_json())
    return changed


# MERGED
# The durable record of what is still to be sent, and to whom.


@dataclass(frozen=True, slots=True)
class Notification:
    title: str
    body: str
    severity: Severity
    event_ids: Sequence[int] = ()
    """Their snapshots go with it."""
    image: bytes | None = None
    wants_description: bool = False
    is_digest: bool = False


def is_muted(preferences: Preferences, severity: Severity, local: datetime) -> bool:
    """A snooze is asked for just then, so it holds for everything. Quiet hours let the critical through."""
    if preferences.snoozed_until and local < preferences.snoozed_until:
        return True
    is_quiet = preferences.quiet_hours is not None and is_within(local, preferences.quiet_hours)
    return is_quiet and severity is not Severity.CRITICAL


def enqueue(ctx: AppContext, session: Session, notice: Notification) -> bool:
    """In the transaction that raises the alert, so that neither exists alone. False if it is hushed."""
    now = ctx.clock()
    if not notice.is_digest and is_muted(
        read_preferences(session), notice.severity, now.astimezone(ctx.zone)
    ):
        return False
    for destination in session.exec(select(DestinationRow).order_by(col(DestinationRow.id))).all():
        is_grave_enough = notice.severity.rank >= Severity(destination.least_severity).rank
        if destination.wants_digests if notice.is_digest else is_grave_enough:
            message = new_message(destination.id, notice, now)
            may_wait = not notice.is_digest and notice.severity is not Severity.CRITICAL
            if may_wait and is_in_burst(session, destination.id, now):
                message.state = HELD
            session.add(message)
    return True


def new_message(destination_id: int, notice: Notification, now: datetime) -> MessageRow:
    return MessageRow(
        destination_id=destination_id,
        title=notice.title,
        body=notice.body,
        describes=notice.wants_description,
        severity=notice.severity,
        event_ids=list(notice.event_ids),
        picture=notice.image,
        made_at=now,
        due_at=now + DESCRIPTION_WAIT if notice.wants_description else now,
    )


def is_due(now: datetime) -> ColumnElement[bool]:
    """A message that is due later than any retry was timed by a clock that has since been set back."""
    return ~col(MessageRow.due_at).between(
        now + timedelta.resolution, now + timedelta(seconds=max(RETRY_AFTER_S))
    )


def record_attempt(message: MessageRow, error: str | None, now: datetime, *, is_sent: bool = False) -> None:
    """With `is_sent`, the error cost the message only its pictures."""
    message.attempts, message.last_error = message.attempts + 1, error
    has_failed = error and not is_sent
    if has_failed and message.attempts < MAX_ATTEMPTS:
        message.due_at = now + timedelta(seconds=RETRY_AFTER_S[message.attempts - 1])
    else:
        message.state, message.picture, message.due_at = "failed" if has_failed else "sent", None, now


# MERGED
# Keeps a burst of alerts from flooding a phone: the first few go at once, and the rest as one summary.


def is_in_burst(session: Session, destination_id: int, now: datetime) -> bool:
    """Messages that wait for a destination that is down count too, since they will arrive together."""
    is_recent = col(MessageRow.made_at).between(now - BURST_WINDOW, now)
    states = session.exec(
        select(MessageRow.state, func.count())
        .where(MessageRow.destination_id == destination_id, MessageRow.severity != Severity.CRITICAL)
        .where(is_recent | col(MessageRow.state).in_(("pending", HELD)))
        .group_by(MessageRow.state)
    )
    counts = dict(states.all())
    return HELD in counts or sum(counts.values()) >= MAX_IN_BURST


def due_summaries(session: Session, now: datetime) -> list[int]:
    """The destinations whose first held message has waited a minute, and that have no other to send."""
    first_held = select(MessageRow.destination_id, func.min(MessageRow.made_at)).where(
        MessageRow.state == HELD
    )
    found = session.exec(first_held.group_by(col(MessageRow.destination_id))).all()
    due = [key for key, made_at in found if not now - BURST_WINDOW < made_at <= now]
    retrying = select(MessageRow.destination_id).where(MessageRow.state == "pending", MessageRow.attempts > 0)
    return sorted(set(due) - set(session.exec(retrying))) if due else []


def summarise_held(session: Session, destination_id: int, now: datetime, zone: tzinfo) -> None:
    """Replaces the held messages with one. A message that was held alone goes as it is."""
    held = session.exec(
        select(MessageRow)
        .where(MessageRow.destination_id == destination_id, MessageRow.state == HELD)
        .order_by(col(MessageRow.id))
    ).all()
    if len(held) < 2:
        for message in held:
            message.state, message.due_at = "pending", now
        return
    counts = Counter(message.title for message in held).most_common()
    lines = [f"{title} ({count})" for title, count in counts[:MAX_SUMMARY_LINES]]
    if num_others := sum(count for _, count in counts[MAX_SUMMARY_LINES:]):
        lines.append(f"Others ({num_others})")
    first, last = (message.made_at.astimezone(zone) for message in (held[0], held[-1]))
    latest = {message.title: message.event_ids[0] for message in held if message.event_ids}
    # The rarest kinds get the pictures, since one person among fifty cats is what matters.
    pictured = [latest[title] for title, _ in reversed(counts) if title in latest]
    session.add(
        MessageRow(
            destination_id=destination_id,
            title=f"{len(held)} more alerts",
            body="\n".join([f"From {first:%a %H:%M:%S} to {last:%a %H:%M:%S}:", *lines]),
            severity=max((Severity(message.severity) for message in held), key=lambda each: each.rank),
            event_ids=pictured[:MAX_SUMMARY_IMAGES],
            made_at=now,
            due_at=now,
        )
    )
    for message in held:
        message.state, message.picture = SUMMARISED, None
