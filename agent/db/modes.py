"""The record of when the mode was home or away."""

from datetime import datetime

from sqlmodel import Session, col, delete, func, select

from agent.db.alert_tables import ModeChangeRow
from agent.query.filter import Mode
from agent.times import Span

MAX_MODE_CHANGES = 10_000


def record_mode(session: Session, mode: Mode, now: datetime) -> None:
    """Records the current mode, if it is not the one that was recorded last."""
    last = session.exec(select(ModeChangeRow).order_by(col(ModeChangeRow.id).desc()).limit(1)).first()
    if last is None or last.mode != mode:
        session.add(change := ModeChangeRow(changed_at=now, mode=mode))
        session.flush()
        session.exec(delete(ModeChangeRow).where(col(ModeChangeRow.id) <= change.id - MAX_MODE_CHANGES))


def mode_spans(session: Session, mode: Mode | None, window: Span) -> list[Span]:
    """Returns the parts of the window that were in a mode, in order. None is the time before any record.

    If the clock was set back, a change overrides the ones before it that have later times.
    """
    in_force = select(func.max(ModeChangeRow.id)).where(ModeChangeRow.changed_at <= window.start)
    changes = select(ModeChangeRow.changed_at, ModeChangeRow.mode).where(
        col(ModeChangeRow.id) >= func.coalesce(in_force.scalar_subquery(), 0)
    )
    spans, end = [], window.end
    for at, changed_to in [
        *session.exec(changes.order_by(col(ModeChangeRow.id).desc())),
        (window.start, None),
    ]:
        if (start := max(at, window.start)) < end:
            if changed_to == mode:
                spans.append(Span(start, end))
            end = start
    return spans[::-1]
