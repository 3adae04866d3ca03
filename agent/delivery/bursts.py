"""Keeps a burst of alerts from flooding a phone: the first few go at once, and the rest as one summary."""

from collections import Counter
from datetime import datetime, timedelta, tzinfo

from sqlmodel import Session, col, func, select

from agent.alerts.rule import Severity
from agent.store.alert_tables import MessageRow

MAX_IN_BURST = 5
BURST_WINDOW = timedelta(minutes=1)
MAX_SUMMARY_LINES = 10
MAX_SUMMARY_PICTURES = 2
HELD, SUMMARISED = "held", "summarised"
"""States of a message: waiting for its summary, and replaced by it."""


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


def summarise(session: Session, destination_id: int, now: datetime, zone: tzinfo) -> None:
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
            event_ids=pictured[:MAX_SUMMARY_PICTURES],
            made_at=now,
            due_at=now,
        )
    )
    for message in held:
        message.state, message.picture = SUMMARISED, None
