"""Reading events, in the shape in which they are shown."""

from collections import defaultdict
from datetime import datetime, tzinfo

from sqlalchemy import ColumnElement
from sqlmodel import Session, col, select

from agent.errors import NotFound
from agent.results import Event, Track, Window
from agent.store.cameras import camera_names
from agent.store.tables import MAX_ID, EventRow, PictureKind, PictureRow, TrackRow
from camera.labels import Label


def event_row(session: Session, event_id: int) -> EventRow:
    row = session.get(EventRow, event_id) if 0 < event_id <= MAX_ID else None
    if row is None:
        raise NotFound(f"there is no event {event_id}")
    return row


def older_than(event: EventRow) -> ColumnElement[bool]:
    """What follows `event` in a list that is newest first."""
    start = col(EventRow.start_at)
    return (start <= event.start_at) & ((start < event.start_at) | (col(EventRow.id) < event.id))


def snapshot(session: Session, event_id: int) -> PictureRow | None:
    frames = select(PictureRow).where(PictureRow.event_id == event_id, PictureRow.kind == PictureKind.FRAME)
    return session.exec(frames.order_by(col(PictureRow.rank)).limit(1)).first()


def newest_events(
    session: Session, zone: tzinfo, *conditions: ColumnElement[bool], limit: int | None = None
) -> list[Event]:
    chosen = (
        select(EventRow)
        .where(*conditions)
        .order_by(col(EventRow.start_at).desc(), col(EventRow.id).desc())
        .limit(None if limit is None else min(limit, MAX_ID))
    )
    tracks: dict[int, list[Track]] = defaultdict(list)
    for event_id, label, start, end in session.exec(
        select(TrackRow.event_id, TrackRow.label, TrackRow.start_at, TrackRow.end_at)
        .where(col(TrackRow.event_id).in_(chosen.with_only_columns(col(EventRow.id))))
        .order_by(col(TrackRow.start_at), col(TrackRow.id))
    ):
        tracks[event_id].append(
            Track(label=Label(label), start=start.astimezone(zone), end=end.astimezone(zone))
        )
    names = camera_names(session)
    return [
        Event(
            id=row.id,
            camera=names[row.camera_id],
            start=row.start_at.astimezone(zone),
            end=row.end_at.astimezone(zone),
            description=row.description,
            tracks=tracks[row.id],
            described_by="model" if row.described_by == "model" else "tracks",
            clip=_window(row.clip_start_at, row.clip_end_at, zone),
        )
        for row in session.exec(chosen)
    ]


def _window(start: datetime | None, end: datetime | None, zone: tzinfo) -> Window | None:
    return Window(start=start.astimezone(zone), end=end.astimezone(zone)) if start and end else None
