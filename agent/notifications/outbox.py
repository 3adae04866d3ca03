"""The stored queue of messages to send, and the rules and preferences that decide what is sent.

In a burst of alerts, the first few are sent at once. The rest are held, and sent as one summary.
"""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo

from pydantic import ValidationError
from sqlalchemy import ColumnElement
from sqlmodel import Session, col, func, select

from agent.context import AppContext
from agent.db.alert_tables import DestinationRow, MessageRow, RuleRow
from agent.db.database import read_meta, write_meta
from agent.errors import BadInput
from agent.notifications.channels import SendResult
from agent.notifications.schemas import Preferences
from agent.query.calendar import Calendar, WeeklyHours
from agent.query.rule import Rule, Severity
from common.text import format_weekday_time

log = logging.getLogger(__name__)

_META_KEY = "preferences"

DESCRIPTION_WAIT = timedelta(seconds=2)
"""How long a message waits for the model's description of its event."""
RETRY_AFTER_S = (2, 5, 10, 15, 15, 15, 30, 60, 120, *[300] * 70)
MAX_ATTEMPTS = len(RETRY_AFTER_S) + 1

MAX_IN_BURST = 5
BURST_WINDOW = timedelta(minutes=1)
MAX_SUMMARY_LINES = 10
MAX_SUMMARY_IMAGES = 2
HELD, SUMMARISED = "held", "summarised"
"""Message states: waiting for a burst summary, and replaced by one."""


def read_preferences(session: Session) -> Preferences:
    return Preferences.model_validate_json(read_meta(session, _META_KEY) or "{}")


def change_preferences(session: Session, **changes: object) -> Preferences:
    changed = Preferences.model_validate(read_preferences(session).model_dump() | changes)
    if "quiet_hours" in changes and changed.quiet_hours and len(set(changed.quiet_hours)) == 1:
        raise BadInput("quiet hours must end at a different time than they begin")
    write_meta(session, _META_KEY, changed.model_dump_json())
    return changed


def enabled_rules(session: Session) -> list[tuple[RuleRow, Rule]]:
    """Returns the enabled rules, most severe first, so that one message covers them all."""
    rows = session.exec(select(RuleRow).where(col(RuleRow.is_enabled)).order_by(col(RuleRow.id)))
    rules = []
    for row in rows:
        try:
            rules.append((row, Rule.model_validate(row.spec)))
        except ValidationError as error:  # The health check for rules reports it.
            log.debug("Rule %d is damaged, and is skipped: %s", row.id, error)
    return sorted(rules, key=lambda pair: -pair[1].severity.rank)


@dataclass(frozen=True, slots=True)
class Notification:
    """What to send. `enqueue` makes one message of it for each destination."""

    title: str
    body: str
    severity: Severity
    event_ids: Sequence[int] = ()
    """The events whose snapshots are attached."""
    image: bytes | None = None
    wants_description: bool = False
    is_digest: bool = False
    destinations: Collection[int] = ()
    """The ids of the destinations that its rule chose. If empty, all of them."""


def is_snoozed(preferences: Preferences, now: datetime) -> bool:
    return preferences.snoozed_until is not None and now < preferences.snoozed_until


def is_silenced(preferences: Preferences, severity: Severity, local: datetime) -> bool:
    """Whether an alert is held back. A snooze holds all, and quiet hours all but critical ones."""
    if is_snoozed(preferences, local):
        return True
    if preferences.quiet_hours is None or severity is Severity.CRITICAL:
        return False
    quiet = WeeklyHours(hours=preferences.quiet_hours)
    return Calendar(local.tzinfo or UTC).contains([quiet], local.astimezone(UTC))


def choose_destinations(chosen: Collection[int], existing: Collection[int]) -> set[int]:
    """Returns the chosen destinations. If none is left it returns all, so that no rule goes silent."""
    return set(chosen).intersection(existing) or set(existing)


def find_recipients(session: Session, notification: Notification) -> list[int]:
    """Returns the ids of the destinations that get a notification.

    A digest that names its destinations goes to them even if they take no other digests.
    """
    rows = {row.id: row for row in session.exec(select(DestinationRow))}

    def is_wanted(row: DestinationRow) -> bool:
        if notification.is_digest:
            return row.wants_digests or row.id in notification.destinations
        return notification.severity.rank >= Severity(row.least_severity).rank

    return sorted(key for key in choose_destinations(notification.destinations, rows) if is_wanted(rows[key]))


def enqueue(ctx: AppContext, session: Session, notification: Notification) -> bool:
    """Queues a notification for each destination that wants it. Returns False if alerts are held back.

    Call it in the transaction that creates the alert, so that neither is stored without the other.
    """
    now = ctx.clock()
    if not notification.is_digest and is_silenced(
        read_preferences(session), notification.severity, now.astimezone(ctx.zone)
    ):
        return False
    may_wait = not notification.is_digest and notification.severity is not Severity.CRITICAL
    for destination_id in find_recipients(session, notification):
        message = new_message(destination_id, notification, now)
        if may_wait and _is_in_burst(session, destination_id, now):
            message.state = HELD
        session.add(message)
    return True


def new_message(destination_id: int, notification: Notification, now: datetime) -> MessageRow:
    return MessageRow(
        destination_id=destination_id,
        title=notification.title,
        body=notification.body,
        describes=notification.wants_description,
        severity=notification.severity,
        event_ids=list(notification.event_ids),
        picture=notification.image,
        made_at=now,
        due_at=now + DESCRIPTION_WAIT if notification.wants_description else now,
    )


def is_due(now: datetime) -> ColumnElement[bool]:
    """The SQL condition for a message that is due.

    A due time beyond the longest retry delay also counts, because the clock must have been set back.
    """
    return ~col(MessageRow.due_at).between(
        now + timedelta.resolution, now + timedelta(seconds=max(RETRY_AFTER_S))
    )


def record_attempt(message: MessageRow, result: SendResult, now: datetime) -> None:
    """Records an attempt to send a message, and schedules any retry."""
    message.attempts, message.last_error = message.attempts + 1, result.error
    if not result.is_sent and message.attempts < MAX_ATTEMPTS:
        message.due_at = now + timedelta(seconds=RETRY_AFTER_S[message.attempts - 1])
    else:
        message.state, message.picture, message.due_at = "sent" if result.is_sent else "failed", None, now


def _is_in_burst(session: Session, destination_id: int, now: datetime) -> bool:
    """Whether a new message must be held. Unsent messages count too, since they will arrive together."""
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
    """Returns the destinations whose oldest held message has waited a minute, and that await no retry."""
    first_held = select(MessageRow.destination_id, func.min(MessageRow.made_at)).where(
        MessageRow.state == HELD
    )
    found = session.exec(first_held.group_by(col(MessageRow.destination_id))).all()
    due = [key for key, made_at in found if not now - BURST_WINDOW < made_at <= now]
    retrying = select(MessageRow.destination_id).where(MessageRow.state == "pending", MessageRow.attempts > 0)
    return sorted(set(due) - set(session.exec(retrying))) if due else []


def summarise_held(session: Session, destination_id: int, now: datetime, zone: tzinfo) -> None:
    """Replaces the held messages with one summary. A single held message is sent unchanged."""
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
    first, last = (
        format_weekday_time(each.made_at.astimezone(zone), seconds=True) for each in (held[0], held[-1])
    )
    latest = {message.title: message.event_ids[0] for message in held if message.event_ids}
    # The rarest titles get the images, because one person matters more than fifty cats.
    event_ids = [latest[title] for title, _ in reversed(counts) if title in latest]
    body = "\n".join([f"From {first} to {last}:", *lines])
    severity = max((Severity(message.severity) for message in held), key=lambda each: each.rank)
    summary = Notification(f"{len(held)} more alerts", body, severity, event_ids[:MAX_SUMMARY_IMAGES])
    session.add(new_message(destination_id, summary, now))
    for message in held:
        message.state, message.picture = SUMMARISED, None
