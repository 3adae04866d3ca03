"""Reading events, in the shape in which they are shown."""

from collections import defaultdict
from datetime import datetime, tzinfo
from typing import Literal

from sqlalchemy import ColumnElement
from sqlalchemy.orm import defer
from sqlmodel import Session, col, select

from agent.errors import NotFound
from agent.results import START_NOTES, Crossing, Event, Stay, Track, Window
from agent.store.cameras import camera_names
from agent.store.tables import (
    MAX_ID,
    CrossingRow,
    EventRow,
    PictureKind,
    PictureRow,
    RecordingRow,
    StayRow,
    TrackRow,
)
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
    tracks = _tracks(session, zone, col(TrackRow.event_id).in_(chosen.with_only_columns(col(EventRow.id))))
    names = camera_names(session)
    guessed = select(RecordingRow.id, RecordingRow.start_source).where(
        col(RecordingRow.id).in_(chosen.with_only_columns(col(EventRow.recording_id))),
        col(RecordingRow.start_source).in_(START_NOTES),
    )
    notes: dict[int | None, str] = {key: START_NOTES[source] for key, source in session.exec(guessed)}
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
            ongoing=row.is_ongoing,
            protected=row.is_protected,
            start_note=notes.get(row.recording_id),
        )
        for row in session.exec(chosen)
    ]


def _tracks(session: Session, zone: tzinfo, chosen: ColumnElement[bool]) -> dict[int, list[Track]]:
    """By event."""
    stays, crossings = stays_by_track(session, chosen), crossings_by_track(session, chosen)
    tracks: dict[int, list[Track]] = defaultdict(list)
    rows = select(TrackRow).options(defer(TrackRow.path)).where(chosen)  # type: ignore[arg-type]
    for row in session.exec(rows.order_by(col(TrackRow.start_at), col(TrackRow.id))):
        tracks[row.event_id].append(
            Track(
                label=Label(row.label),
                start=row.start_at.astimezone(zone),
                end=row.end_at.astimezone(zone),
                zones=[_stay(stay, zone) for stay in stays[row.id]],
                crossings=[_crossing(crossing, zone) for crossing in crossings[row.id]],
            )
        )
    return tracks


def stays_by_track(session: Session, tracks: ColumnElement[bool]) -> dict[int, list[StayRow]]:
    found = defaultdict(list)
    for row in session.exec(select(StayRow).join(TrackRow).where(tracks).order_by(col(StayRow.id))):
        found[row.track_id].append(row)
    return found


def crossings_by_track(session: Session, tracks: ColumnElement[bool]) -> dict[int, list[CrossingRow]]:
    found = defaultdict(list)
    for row in session.exec(select(CrossingRow).join(TrackRow).where(tracks).order_by(col(CrossingRow.id))):
        found[row.track_id].append(row)
    return found


def _stay(row: StayRow, zone: tzinfo) -> Stay:
    return Stay(
        zone=row.zone,
        start=row.start_at.astimezone(zone),
        end=row.end_at.astimezone(zone),
        dwell_seconds=(row.end_at - row.start_at).total_seconds(),
    )


def _crossing(row: CrossingRow, zone: tzinfo) -> Crossing:
    direction: Literal["in", "out"] = "in" if row.direction == "in" else "out"
    return Crossing(line=row.line, at=row.crossed_at.astimezone(zone), direction=direction)


def _window(start: datetime | None, end: datetime | None, zone: tzinfo) -> Window | None:
    return Window(start=start.astimezone(zone), end=end.astimezone(zone)) if start and end else None
