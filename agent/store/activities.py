"""An `Activity` into files and rows, and back again."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple
from datetime import datetime, timedelta
from pathlib import PurePosixPath

from sqlmodel import Session, col, select

from agent.store.media import Media
from agent.store.tables import EventRow, PictureKind, PictureRow, TrackRow
from agent.store.text_index import index_event
from camera.activity import Activity, Picture, Sighting, Track
from camera.box import Box
from camera.labels import Label


def after(origin: datetime, seconds: float) -> datetime:
    """`origin` must be in UTC: in a zone, Python adds to the wall clock."""
    return origin + timedelta(milliseconds=round(seconds * 1000))


def write_pictures(media: Media, folder: PurePosixPath, activity: Activity) -> None:
    for name, _, _, picture in _pictures(activity):
        media.path(folder / name).write_bytes(picture.jpeg)


def add_activity(
    session: Session, event: EventRow, activity: Activity, origin: datetime, folder: PurePosixPath
) -> None:
    """Adds `event` with the tracks and pictures of `activity`, whose times count from `origin`."""
    session.add(event)
    session.flush()
    tracks = [_track_row(event.id, track, origin) for track in activity.tracks]
    session.add_all(tracks)
    session.flush()
    session.add_all(
        PictureRow(
            event_id=event.id,
            track_id=None if track is None else tracks[track].id,
            kind=PictureKind.FRAME if track is None else PictureKind.CROP,
            rank=rank,
            taken_at=after(origin, picture.at_s),
            file=str(folder / name),
        )
        for name, track, rank, picture in _pictures(activity)
    )
    index_event(session, event.id, event.description, (track.label for track in tracks))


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


def load_activity(session: Session, media: Media, event_id: int) -> Activity:
    """Its times count from the start of the event."""
    event = session.get_one(EventRow, event_id)
    rows = picture_rows(session, event_id)

    def seconds(moment: datetime) -> float:
        return (moment - event.start_at).total_seconds()

    def pictures(track_id: int | None) -> tuple[Picture, ...]:
        return tuple(
            Picture(seconds(row.taken_at), media.read(row.file)) for row in rows if row.track_id == track_id
        )

    tracks = tuple(
        Track(
            label=Label(row.label),
            confidence=row.confidence,
            start_s=seconds(row.start_at),
            end_s=seconds(row.end_at),
            path=tuple(Sighting(seconds(row.start_at) + offset_s, Box(*box)) for offset_s, *box in row.path),
            crops=pictures(row.id),
        )
        for row in session.exec(
            select(TrackRow).where(TrackRow.event_id == event_id).order_by(col(TrackRow.id))
        )
    )
    return Activity(0.0, seconds(event.end_at), tracks, pictures(None))


def _pictures(activity: Activity) -> Iterator[tuple[str, int | None, int, Picture]]:
    """Each picture with its file name, the index of its track (None for a frame) and its rank."""
    for rank, frame in enumerate(activity.frames):
        yield f"frame-{rank}.jpg", None, rank, frame
    for index, track in enumerate(activity.tracks):
        for rank, crop in enumerate(track.crops):
            yield f"crop-{index}-{rank}.jpg", index, rank, crop


def _track_row(event_id: int, track: Track, origin: datetime) -> TrackRow:
    points = ((seen.at_s - track.start_s, *astuple(seen.box)) for seen in track.path)
    return TrackRow(
        event_id=event_id,
        label=track.label.value,
        confidence=float(track.confidence),
        start_at=after(origin, track.start_s),
        end_at=after(origin, track.end_s),
        path=[[round(float(value), 4) for value in point] for point in points],
    )
