"""An `Activity` into files and rows, and back again."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path, PurePosixPath

from sqlmodel import Session, col, delete, select

from agent.store.events import crossings_by_track, stays_by_track
from agent.store.media import Media
from agent.store.tables import CrossingRow, EventRow, PictureKind, PictureRow, StayRow, TrackRow
from agent.store.text_index import index_event
from camera.activity import Activity, Crossing, Picture, Sighting, Stay, Track
from camera.box import Box
from camera.labels import Label


@dataclass(frozen=True, slots=True)
class Shot:
    """A picture's file, and its place in the event."""

    name: str
    at_s: float
    track: int | None
    """The index of the track that it is a crop of; None for a whole frame."""
    rank: int


@dataclass(frozen=True, slots=True)
class Contents:
    """What an event holds, with times that count from `origin`. The tracks' own crops are not looked at."""

    origin: datetime
    tracks: tuple[Track, ...]
    shots: tuple[Shot, ...]


def after(origin: datetime, seconds: float) -> datetime:
    """`origin` must be in UTC: in a zone, Python adds to the wall clock."""
    return origin + timedelta(milliseconds=round(seconds * 1000))


def shots_of(activity: Activity) -> Iterator[tuple[Shot, bytes]]:
    """Files are named by content, so an event can be updated without touching one that a row names."""
    groups = [(None, activity.frames), *enumerate(track.crops for track in activity.tracks)]
    for track, pictures in groups:
        for rank, picture in enumerate(pictures):
            name = f"{_kind(track)}-{hashlib.sha256(picture.jpeg).hexdigest()[:12]}.jpg"
            yield Shot(name, picture.at_s, track, rank), picture.jpeg


def holds(path: Path, jpeg: bytes) -> bool:
    return path.is_file() and path.read_bytes() == jpeg


def write_pictures(folder: Path, activity: Activity) -> tuple[Shot, ...]:
    shots = dict(shots_of(activity))
    for shot, jpeg in shots.items():
        if not holds(folder / shot.name, jpeg):
            (folder / shot.name).write_bytes(jpeg)
    return tuple(shots)


def put_contents(session: Session, event: EventRow, contents: Contents) -> None:
    """Stores `event` with these tracks and pictures, in place of any that it had."""
    session.add(event)
    session.flush()
    session.exec(delete(PictureRow).where(col(PictureRow.event_id) == event.id))
    session.exec(delete(TrackRow).where(col(TrackRow.event_id) == event.id))
    track_ids = [_add_track(session, event.id, track, contents.origin) for track in contents.tracks]
    session.add_all(
        PictureRow(
            event_id=event.id,
            track_id=None if shot.track is None else track_ids[shot.track],
            kind=_kind(shot.track),
            rank=shot.rank,
            taken_at=after(contents.origin, shot.at_s),
            file=f"{event.folder}/{shot.name}",
        )
        for shot in contents.shots
    )
    index_event(session, event.id, event.description, (track.label.value for track in contents.tracks))


def redescribe(session: Session, event_id: int, description: str, described_by: str) -> None:
    event = session.get_one(EventRow, event_id)
    event.description, event.described_by = description, described_by
    index_event(
        session,
        event_id,
        description,
        session.exec(select(TrackRow.label).where(TrackRow.event_id == event_id)).all(),
    )


def picture_rows(session: Session, event_id: int) -> Sequence[PictureRow]:
    """The best of each kind first."""
    query = select(PictureRow).where(PictureRow.event_id == event_id)
    return session.exec(query.order_by(col(PictureRow.rank), col(PictureRow.id))).all()


def load_contents(session: Session, event: EventRow) -> Contents:
    """Its times count from the start of the event."""
    ours = col(TrackRow.event_id) == event.id
    rows = session.exec(select(TrackRow).where(ours).order_by(col(TrackRow.id))).all()
    stays, crossings = stays_by_track(session, ours), crossings_by_track(session, ours)
    index_of: dict[int | None, int] = {row.id: index for index, row in enumerate(rows)}

    def seconds(moment: datetime) -> float:
        return (moment - event.start_at).total_seconds()

    tracks = tuple(
        Track(
            label=Label(row.label),
            confidence=row.confidence,
            start_s=seconds(row.start_at),
            end_s=seconds(row.end_at),
            path=tuple(Sighting(seconds(row.start_at) + offset_s, Box(*box)) for offset_s, *box in row.path),
            crops=(),
            stays=tuple(Stay(s.zone, seconds(s.start_at), seconds(s.end_at)) for s in stays[row.id]),
            crossings=tuple(
                Crossing(c.line, seconds(c.crossed_at), "in" if c.direction == "in" else "out")
                for c in crossings[row.id]
            ),
        )
        for row in rows
    )
    shots = tuple(
        Shot(PurePosixPath(row.file).name, seconds(row.taken_at), index_of.get(row.track_id), row.rank)
        for row in picture_rows(session, event.id)
    )
    return Contents(event.start_at, tracks, shots)


def load_activity(session: Session, media: Media, event_id: int) -> Activity:
    """Its times count from the start of the event."""
    event = session.get_one(EventRow, event_id)
    contents = load_contents(session, event)

    def pictures(track: int | None) -> tuple[Picture, ...]:
        shots = (shot for shot in contents.shots if shot.track == track)
        return tuple(Picture(shot.at_s, media.read(f"{event.folder}/{shot.name}")) for shot in shots)

    tracks = tuple(replace(track, crops=pictures(index)) for index, track in enumerate(contents.tracks))
    return Activity(0.0, (event.end_at - event.start_at).total_seconds(), tracks, pictures(None))


def _kind(track: int | None) -> PictureKind:
    return PictureKind.FRAME if track is None else PictureKind.CROP


def _add_track(session: Session, event_id: int, track: Track, origin: datetime) -> int:
    points = ((seen.at_s - track.start_s, *astuple(seen.box)) for seen in track.path)
    row = TrackRow(
        event_id=event_id,
        label=track.label.value,
        confidence=float(track.confidence),
        start_at=after(origin, track.start_s),
        end_at=after(origin, track.end_s),
        path=[[round(float(value), 4) for value in point] for point in points],
    )
    session.add(row)
    session.flush()
    for stay in track.stays:
        start, end = after(origin, stay.start_s), after(origin, stay.end_s)
        session.add(StayRow(track_id=row.id, zone=stay.zone, start_at=start, end_at=end))
    for crossing in track.crossings:
        at = after(origin, crossing.at_s)
        session.add(
            CrossingRow(track_id=row.id, line=crossing.line, direction=crossing.direction, crossed_at=at)
        )
    return row.id
