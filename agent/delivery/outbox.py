"""The durable record of what is still to be sent, and to whom."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement
from sqlmodel import Session, col, select

from agent.alerts.preferences import read_preferences
from agent.alerts.results import Preferences
from agent.alerts.rule import Severity, is_within
from agent.delivery.bursts import HELD, is_in_burst
from agent.site import Site
from agent.store.alert_tables import DestinationRow, MessageRow

DESCRIPTION_WAIT = timedelta(seconds=2)
RETRY_AFTER_S = (2, 5, 10, 15, 15, 15, 30, 60, 120, *[300] * 70)
MAX_ATTEMPTS = len(RETRY_AFTER_S) + 1


@dataclass(frozen=True, slots=True)
class Notice:
    title: str
    body: str
    severity: Severity
    event_ids: Sequence[int] = ()
    """Their snapshots go with it."""
    picture: bytes | None = None
    describes: bool = False
    is_digest: bool = False


def is_hushed(preferences: Preferences, severity: Severity, local: datetime) -> bool:
    """A snooze is asked for just then, so it holds for everything. Quiet hours let the critical through."""
    if preferences.snoozed_until and local < preferences.snoozed_until:
        return True
    is_quiet = preferences.quiet_hours is not None and is_within(local, preferences.quiet_hours)
    return is_quiet and severity is not Severity.CRITICAL


def post(site: Site, session: Session, notice: Notice) -> bool:
    """In the transaction that raises the alert, so that neither exists alone. False if it is hushed."""
    now = site.clock()
    if not notice.is_digest and is_hushed(
        read_preferences(session), notice.severity, now.astimezone(site.zone)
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


def new_message(destination_id: int, notice: Notice, now: datetime) -> MessageRow:
    return MessageRow(
        destination_id=destination_id,
        title=notice.title,
        body=notice.body,
        describes=notice.describes,
        severity=notice.severity,
        event_ids=list(notice.event_ids),
        picture=notice.picture,
        made_at=now,
        due_at=now + DESCRIPTION_WAIT if notice.describes else now,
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
