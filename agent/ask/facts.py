"""Looks up what the store knows about a query."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import ColumnElement
from sqlmodel import Session, col, func, select

from agent.ask.query import Query
from agent.coverage import Hole, all_footage, find_coverage
from agent.spans import Span
from agent.store.cameras import camera_names
from agent.store.tables import EventRow, TrackRow
from camera.labels import Label

MAX_CITED = 1000


@dataclass(frozen=True, slots=True)
class Citation:
    event_id: int
    camera: str
    start: datetime
    description: str


@dataclass(frozen=True, slots=True)
class Facts:
    window: Span
    any_analysed: bool
    holes: Sequence[Hole]
    tracks: Mapping[Label, int]
    """Every label in the window, whether or not it was asked about."""
    num_events: int
    cited: Sequence[Citation]
    """The events that match, oldest first; the latest `MAX_CITED` if there are more."""


def find_facts(session: Session, query: Query, now: datetime) -> Facts | None:
    """None if there is no footage to ask about."""
    cameras = {
        key: name for key, name in camera_names(session).items() if not query.cameras or name in query.cameras
    }
    window = query.window or all_footage(session, cameras, now)
    if window is None:
        return None
    coverage = find_coverage(session, cameras, window, now)
    events = [
        col(EventRow.camera_id).in_(cameras),
        col(EventRow.start_at) < window.end,
        col(EventRow.end_at) > window.start,
    ]
    tracks = [col(TrackRow.start_at) < window.end, col(TrackRow.end_at) >= window.start]
    by_label = (
        select(TrackRow.label, func.count()).join(EventRow).where(*events, *tracks).group_by(TrackRow.label)
    )
    counts = {Label(label): count for label, count in session.exec(by_label)}
    if query.kinds:
        events.append(
            col(EventRow.id).in_(
                select(TrackRow.event_id).where(*tracks, col(TrackRow.label).in_(query.labels))
            )
        )
    num_events = session.exec(select(func.count()).select_from(EventRow).where(*events)).one()
    any_analysed = coverage.any_analysed or bool(counts)
    return Facts(window, any_analysed, coverage.holes, counts, num_events, _cite(session, cameras, events))


def _cite(
    session: Session, cameras: Mapping[int, str], conditions: Sequence[ColumnElement[bool]]
) -> list[Citation]:
    latest = session.exec(
        select(EventRow.id, EventRow.camera_id, EventRow.start_at, EventRow.description)
        .where(*conditions)
        .order_by(col(EventRow.start_at).desc(), col(EventRow.id).desc())
        .limit(MAX_CITED)
    ).all()
    return [
        Citation(event_id, cameras[camera_id], start, text)
        for event_id, camera_id, start, text in reversed(latest)
    ]
