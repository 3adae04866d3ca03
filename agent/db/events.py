"""Reads, stores and removes events: their rows, their images and their sidecars."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from datetime import datetime, timedelta, tzinfo
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from pydantic import AwareDatetime, BaseModel
from sqlalchemy import ColumnElement
from sqlalchemy.orm import defer
from sqlmodel import Session, col, delete, func, select, update

from agent.db.cameras import camera_names
from agent.db.filters import index_event, unindex_event
from agent.db.media_folder import MediaFolder
from agent.db.tables import (
    MAX_ID,
    CameraRow,
    CrossingRow,
    EventRow,
    ImageKind,
    ImageRow,
    JobKind,
    JobRow,
    JobState,
    PendingDeleteRow,
    RecordingRow,
    RetentionClass,
    SegmentRow,
    TrackRow,
    ZoneVisitRow,
)
from agent.db.vectors import mark_stale
from agent.errors import NotFound
from agent.schemas import START_NOTES, CrossingInfo, Event, JobBacklog, Track, Window, ZoneVisitInfo
from camera.types import (
    Box,
    DetectedEvent,
    Label,
    LineCrossing,
    Snapshot,
    TrackedObject,
    TrackPoint,
    ZoneVisit,
)
from common.drafts import remove_dead_drafts
from common.files import write_private

log = logging.getLogger(__name__)

SIDECAR_NAME = "event.json"
CLIP_NAME = "clip.mp4"

CLIP_PADDING = timedelta(seconds=5)
_PICTURE_NAME = re.compile(r"(frame|crop)-[0-9a-f]{12}\.jpg")


def backlog(
    session: Session, kinds: Sequence[JobKind] = tuple(JobKind), recording_id: int | None = None
) -> JobBacklog:
    owed = [col(JobRow.state).in_((JobState.PENDING, JobState.FAILED)), col(JobRow.kind).in_(kinds)]
    if recording_id is not None:
        owed.append(
            col(JobRow.event_id).in_(select(EventRow.id).where(EventRow.recording_id == recording_id))
        )
    counts = dict(session.exec(select(JobRow.state, func.count()).where(*owed).group_by(JobRow.state)).all())
    errors = select(JobRow.last_error).where(*owed, col(JobRow.last_error).is_not(None))
    return JobBacklog(
        pending=counts.get(JobState.PENDING, 0),
        failed=counts.get(JobState.FAILED, 0),
        last_error=session.exec(errors.order_by(col(JobRow.due_at).desc()).limit(1)).first(),
    )


# MERGED
# Reading events, in the shape in which they are shown.


def event_row(session: Session, event_id: int) -> EventRow:
    row = session.get(EventRow, event_id) if 0 < event_id <= MAX_ID else None
    if row is None:
        raise NotFound(f"there is no event {event_id}")
    return row


def older_than(event: EventRow) -> ColumnElement[bool]:
    """What follows `event` in a list that is newest first."""
    start = col(EventRow.start_at)
    return (start <= event.start_at) & ((start < event.start_at) | (col(EventRow.id) < event.id))


def snapshot_row(session: Session, event_id: int) -> ImageRow | None:
    frames = select(ImageRow).where(ImageRow.event_id == event_id, ImageRow.kind == ImageKind.FRAME)
    return session.exec(frames.order_by(col(ImageRow.rank)).limit(1)).first()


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
    stays, crossings = zone_visits_by_track(session, chosen), crossings_by_track(session, chosen)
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


def zone_visits_by_track(session: Session, tracks: ColumnElement[bool]) -> dict[int, list[ZoneVisitRow]]:
    found = defaultdict(list)
    for row in session.exec(select(ZoneVisitRow).join(TrackRow).where(tracks).order_by(col(ZoneVisitRow.id))):
        found[row.track_id].append(row)
    return found


def crossings_by_track(session: Session, tracks: ColumnElement[bool]) -> dict[int, list[CrossingRow]]:
    found = defaultdict(list)
    for row in session.exec(select(CrossingRow).join(TrackRow).where(tracks).order_by(col(CrossingRow.id))):
        found[row.track_id].append(row)
    return found


def _stay(row: ZoneVisitRow, zone: tzinfo) -> ZoneVisitInfo:
    return ZoneVisitInfo(
        zone=row.zone,
        start=row.start_at.astimezone(zone),
        end=row.end_at.astimezone(zone),
        dwell_seconds=(row.end_at - row.start_at).total_seconds(),
    )


def _crossing(row: CrossingRow, zone: tzinfo) -> CrossingInfo:
    direction: Literal["in", "out"] = "in" if row.direction == "in" else "out"
    return CrossingInfo(line=row.line, at=row.crossed_at.astimezone(zone), direction=direction)


def _window(start: datetime | None, end: datetime | None, zone: tzinfo) -> Window | None:
    return Window(start=start.astimezone(zone), end=end.astimezone(zone)) if start and end else None


# MERGED
# An `Activity` into files and rows, and back again.


@dataclass(frozen=True, slots=True)
class ImageFile:
    """A picture's file, and its place in the event."""

    name: str
    at_s: float
    track: int | None
    """The index of the track that it is a crop of; None for a whole frame."""
    rank: int


@dataclass(frozen=True, slots=True)
class EventContents:
    """What an event holds, with times that count from `origin`. The tracks' own crops are not looked at."""

    origin: datetime
    tracks: tuple[TrackedObject, ...]
    shots: tuple[ImageFile, ...]


def add_seconds(origin: datetime, seconds: float) -> datetime:
    """`origin` must be in UTC: in a zone, Python adds to the wall clock."""
    return origin + timedelta(milliseconds=round(seconds * 1000))


def image_files(activity: DetectedEvent) -> Iterator[tuple[ImageFile, bytes]]:
    """Files are named by content, so an event can be updated without touching one that a row names."""
    groups = [(None, activity.frames), *enumerate(track.crops for track in activity.tracks)]
    for track, pictures in groups:
        for rank, picture in enumerate(pictures):
            name = f"{_kind(track)}-{hashlib.sha256(picture.jpeg).hexdigest()[:12]}.jpg"
            yield ImageFile(name, picture.at_s, track, rank), picture.jpeg


def file_equals(path: Path, jpeg: bytes) -> bool:
    return path.is_file() and path.read_bytes() == jpeg


def write_images(folder: Path, activity: DetectedEvent) -> tuple[ImageFile, ...]:
    shots = dict(image_files(activity))
    for shot, jpeg in shots.items():
        if not file_equals(folder / shot.name, jpeg):
            (folder / shot.name).write_bytes(jpeg)
    return tuple(shots)


def put_contents(session: Session, event: EventRow, contents: EventContents) -> None:
    """Stores `event` with these tracks and pictures, in place of any that it had."""
    session.add(event)
    session.flush()
    session.exec(delete(ImageRow).where(col(ImageRow.event_id) == event.id))
    session.exec(delete(TrackRow).where(col(TrackRow.event_id) == event.id))
    track_ids = [_add_track(session, event.id, track, contents.origin) for track in contents.tracks]
    session.add_all(
        ImageRow(
            event_id=event.id,
            track_id=None if shot.track is None else track_ids[shot.track],
            kind=_kind(shot.track),
            rank=shot.rank,
            taken_at=add_seconds(contents.origin, shot.at_s),
            file=f"{event.folder}/{shot.name}",
        )
        for shot in contents.shots
    )
    index_event(session, event.id, event.description, (track.label.value for track in contents.tracks))


def set_description(session: Session, event_id: int, description: str, described_by: str) -> None:
    event = session.get_one(EventRow, event_id)
    event.description, event.described_by = description, described_by
    index_event(
        session,
        event_id,
        description,
        session.exec(select(TrackRow.label).where(TrackRow.event_id == event_id)).all(),
    )


def image_rows(session: Session, event_id: int) -> Sequence[ImageRow]:
    """The best of each kind first."""
    query = select(ImageRow).where(ImageRow.event_id == event_id)
    return session.exec(query.order_by(col(ImageRow.rank), col(ImageRow.id))).all()


def load_contents(session: Session, event: EventRow) -> EventContents:
    """Its times count from the start of the event."""
    ours = col(TrackRow.event_id) == event.id
    rows = session.exec(select(TrackRow).where(ours).order_by(col(TrackRow.id))).all()
    stays, crossings = zone_visits_by_track(session, ours), crossings_by_track(session, ours)
    index_of: dict[int | None, int] = {row.id: index for index, row in enumerate(rows)}

    def seconds(moment: datetime) -> float:
        return (moment - event.start_at).total_seconds()

    tracks = tuple(
        TrackedObject(
            label=Label(row.label),
            confidence=row.confidence,
            start_s=seconds(row.start_at),
            end_s=seconds(row.end_at),
            path=tuple(
                TrackPoint(seconds(row.start_at) + offset_s, Box(*box)) for offset_s, *box in row.path
            ),
            crops=(),
            stays=tuple(ZoneVisit(s.zone, seconds(s.start_at), seconds(s.end_at)) for s in stays[row.id]),
            crossings=tuple(
                LineCrossing(c.line, seconds(c.crossed_at), "in" if c.direction == "in" else "out")
                for c in crossings[row.id]
            ),
        )
        for row in rows
    )
    shots = tuple(
        ImageFile(PurePosixPath(row.file).name, seconds(row.taken_at), index_of.get(row.track_id), row.rank)
        for row in image_rows(session, event.id)
    )
    return EventContents(event.start_at, tracks, shots)


def load_event(session: Session, media: MediaFolder, event_id: int) -> DetectedEvent:
    """Its times count from the start of the event."""
    event = session.get_one(EventRow, event_id)
    contents = load_contents(session, event)

    def pictures(track: int | None) -> tuple[Snapshot, ...]:
        shots = (shot for shot in contents.shots if shot.track == track)
        return tuple(Snapshot(shot.at_s, media.read(f"{event.folder}/{shot.name}")) for shot in shots)

    tracks = tuple(replace(track, crops=pictures(index)) for index, track in enumerate(contents.tracks))
    return DetectedEvent(0.0, (event.end_at - event.start_at).total_seconds(), tracks, pictures(None))


def _kind(track: int | None) -> ImageKind:
    return ImageKind.FRAME if track is None else ImageKind.CROP


def _add_track(session: Session, event_id: int, track: TrackedObject, origin: datetime) -> int:
    points = ((seen.at_s - track.start_s, *astuple(seen.box)) for seen in track.path)
    row = TrackRow(
        event_id=event_id,
        label=track.label.value,
        confidence=float(track.confidence),
        start_at=add_seconds(origin, track.start_s),
        end_at=add_seconds(origin, track.end_s),
        path=[[round(float(value), 4) for value in point] for point in points],
    )
    session.add(row)
    session.flush()
    for stay in track.stays:
        start, end = add_seconds(origin, stay.start_s), add_seconds(origin, stay.end_s)
        session.add(ZoneVisitRow(track_id=row.id, zone=stay.zone, start_at=start, end_at=end))
    for crossing in track.crossings:
        at = add_seconds(origin, crossing.at_s)
        session.add(
            CrossingRow(track_id=row.id, line=crossing.line, direction=crossing.direction, crossed_at=at)
        )
    return row.id


# MERGED
# The file beside an event's pictures from which its rows can be made again.


class Sidecar(BaseModel):
    version: Literal[1] = 1
    camera: str
    protected: bool
    start: AwareDatetime
    end: AwareDatetime
    description: str
    described_by: str
    clip_start: AwareDatetime | None
    clip_end: AwareDatetime | None
    clip_masks: str | None
    recording: dict[str, Any] | None
    """The row of the file that it was imported from."""
    contents: EventContents


def write_sidecar(session: Session, media: MediaFolder, event: EventRow) -> None:
    """Called inside the transaction that changes the event, so that two writers cannot cross.

    The rows matter more, so a failure is only a warning. `reindex` makes up for it.
    """
    if event.folder is None:
        return
    recording = None if event.recording_id is None else session.get_one(RecordingRow, event.recording_id)
    sidecar = Sidecar(
        camera=session.get_one(CameraRow, event.camera_id).name,
        protected=event.is_protected,
        start=event.start_at,
        end=event.end_at,
        description=event.description,
        described_by=event.described_by,
        clip_start=event.clip_start_at,
        clip_end=event.clip_end_at,
        clip_masks=event.clip_masks,
        recording=recording.model_dump(exclude={"id", "camera_id"}) if recording else None,
        contents=load_contents(session, event),
    )
    path, text = media.path(event.folder) / SIDECAR_NAME, sidecar.model_dump_json()
    try:
        if not path.is_file() or path.read_bytes() != text.encode():
            write_private(path, text.encode())
    except OSError as error:
        log.warning("Event %d would not survive losing the database: %s: %s", event.id, path, error.strerror)


# MERGED
# The steps that store and remove an event, whether it is imported, live or restored.


def store_event(session: Session, media: MediaFolder, event: EventRow, contents: EventContents) -> None:
    """Adds or updates an event whose files are on disk already."""
    put_contents(session, event, contents)
    write_sidecar(session, media, event)
    event.size_bytes = size_on_disk(session, media, event)
    if event.recording_id is None:
        footage = update(SegmentRow).where(
            col(SegmentRow.camera_id) == event.camera_id,
            col(SegmentRow.end_at) > event.start_at - CLIP_PADDING,
            col(SegmentRow.start_at) < event.end_at + CLIP_PADDING,
        )
        session.exec(footage.values(worth=RetentionClass.EVENT))


def event_files(session: Session, event: EventRow) -> set[str]:
    files = {picture.file for picture in image_rows(session, event.id)}
    return files | set(filter(None, (event.clip_file, event.folder and f"{event.folder}/{SIDECAR_NAME}")))


def size_on_disk(session: Session, media: MediaFolder, event: EventRow) -> int:
    paths = map(media.path, event_files(session, event))
    return sum(path.stat().st_size for path in paths if path.is_file())


def delete_unused_images(folder: Path, keep: Iterable[str]) -> None:
    """Deletes the pictures that earlier states of an event left in its folder."""
    names = {Path(file).name for file in keep}
    try:
        for path in folder.glob("*.jpg"):
            if path.name not in names and _PICTURE_NAME.fullmatch(path.name):
                path.unlink(missing_ok=True)
    except OSError as error:
        log.warning("Could not tidy %s: %s", folder, error.strerror)


def remove_event(session: Session, event: EventRow) -> None:
    """Its files are only noted here, for `delete_discards` to delete once this has been committed."""
    session.add_all(PendingDeleteRow(file=file) for file in event_files(session, event))
    unindex_event(session, event.id)
    mark_stale(session, event.id)
    session.exec(delete(EventRow).where(col(EventRow.id) == event.id))


def delete_pending_files(session: Session, media: MediaFolder) -> None:
    for discard in session.exec(select(PendingDeleteRow)).all():
        try:
            remove_dead_drafts(media.path(discard.file).parent)
            delete_file(media.path(discard.file), num_folders=2)
        except OSError as error:
            log.warning("Leaving %s of a removed event: %s", media.path(discard.file), error.strerror)
        session.delete(discard)


def delete_file(path: Path, num_folders: int) -> None:
    """Also removes up to `num_folders` of the folders around it, as far as that leaves them empty."""
    path.unlink(missing_ok=True)
    for folder in path.parents[:num_folders]:
        if folder.is_dir():
            if any(folder.iterdir()):
                return
            folder.rmdir()


def live_events_near(session: Session, camera_id: int, start: datetime, end: datetime) -> list[EventRow]:
    """Those whose padded span overlaps the given one."""
    near = select(EventRow).where(
        EventRow.camera_id == camera_id,
        # No live event lasts this long, and the bound keeps the search off the camera's whole past.
        EventRow.start_at > start - timedelta(hours=6),
        EventRow.start_at < end + CLIP_PADDING,
        EventRow.end_at > start - CLIP_PADDING,
    )
    return [event for event in session.exec(near) if event.recording_id is None]
