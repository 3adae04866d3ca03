"""Reads, stores and removes events: their rows, their images and their sidecars."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from datetime import datetime, timedelta, tzinfo
from pathlib import Path, PurePosixPath
from typing import Any, Literal, TypeVar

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
"""How much video before and after an event belongs to its clip."""
_IMAGE_NAME = re.compile(r"(frame|crop)-[0-9a-f]{12}\.jpg")

_OfTrack = TypeVar("_OfTrack", ZoneVisitRow, CrossingRow)


def backlog(
    session: Session, kinds: Sequence[JobKind] = tuple(JobKind), recording_id: int | None = None
) -> JobBacklog:
    """Counts the unfinished jobs of these kinds, for one imported file or for all events."""
    unfinished = [col(JobRow.state).in_((JobState.PENDING, JobState.FAILED)), col(JobRow.kind).in_(kinds)]
    if recording_id is not None:
        unfinished.append(
            col(JobRow.event_id).in_(select(EventRow.id).where(EventRow.recording_id == recording_id))
        )
    counts = dict(
        session.exec(select(JobRow.state, func.count()).where(*unfinished).group_by(JobRow.state)).all()
    )
    errors = select(JobRow.last_error).where(*unfinished, col(JobRow.last_error).is_not(None))
    return JobBacklog(
        pending=counts.get(JobState.PENDING, 0),
        failed=counts.get(JobState.FAILED, 0),
        last_error=session.exec(errors.order_by(col(JobRow.due_at).desc()).limit(1)).first(),
    )


def event_row(session: Session, event_id: int) -> EventRow:
    """Returns an event's row, or raises `NotFound`."""
    row = session.get(EventRow, event_id) if 0 < event_id <= MAX_ID else None
    if row is None:
        raise NotFound(f"there is no event {event_id}")
    return row


def older_than(event: EventRow) -> ColumnElement[bool]:
    """Selects the events that follow `event` in a list that is newest first."""
    start = col(EventRow.start_at)
    return (start <= event.start_at) & ((start < event.start_at) | (col(EventRow.id) < event.id))


def snapshot_row(session: Session, event_id: int) -> ImageRow | None:
    """Returns an event's best whole frame."""
    frames = select(ImageRow).where(ImageRow.event_id == event_id, ImageRow.kind == ImageKind.FRAME)
    return session.exec(frames.order_by(col(ImageRow.rank)).limit(1)).first()


def newest_events(
    session: Session, zone: tzinfo, *conditions: ColumnElement[bool], limit: int | None = None
) -> list[Event]:
    """Returns the events that meet the conditions, newest first, with their times in `zone`."""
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
    """Returns the chosen tracks, by event id."""
    visits, crossings = _by_track(session, ZoneVisitRow, chosen), _by_track(session, CrossingRow, chosen)
    tracks: dict[int, list[Track]] = defaultdict(list)
    rows = select(TrackRow).options(defer(TrackRow.path)).where(chosen)  # type: ignore[arg-type]
    for row in session.exec(rows.order_by(col(TrackRow.start_at), col(TrackRow.id))):
        tracks[row.event_id].append(
            Track(
                label=Label(row.label),
                start=row.start_at.astimezone(zone),
                end=row.end_at.astimezone(zone),
                zones=[_zone_visit(visit, zone) for visit in visits[row.id]],
                crossings=[_crossing(crossing, zone) for crossing in crossings[row.id]],
            )
        )
    return tracks


def _by_track(
    session: Session, table: type[_OfTrack], tracks: ColumnElement[bool]
) -> dict[int, list[_OfTrack]]:
    """Returns the zone visits or the crossings of these tracks, by track id."""
    found = defaultdict(list)
    for row in session.exec(select(table).join(TrackRow).where(tracks).order_by(col(table.id))):
        found[row.track_id].append(row)
    return found


def _zone_visit(row: ZoneVisitRow, zone: tzinfo) -> ZoneVisitInfo:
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


@dataclass(frozen=True, slots=True)
class ImageFile:
    """An image's file name, and its place in the event. Sidecars store these fields."""

    name: str
    at_s: float
    track: int | None
    """The index of the track that it is a crop of, or None for a whole frame."""
    rank: int


@dataclass(frozen=True, slots=True)
class EventContents:
    """An event's tracks and images, with times in seconds after `origin`. Sidecars store these fields.

    `shots` lists every image, and the tracks' own `crops` are ignored.
    """

    origin: datetime
    tracks: tuple[TrackedObject, ...]
    shots: tuple[ImageFile, ...]


def add_seconds(origin: datetime, seconds: float) -> datetime:
    """Adds seconds, rounded to milliseconds. `origin` must be in UTC, or Python adds wall-clock time."""
    return origin + timedelta(milliseconds=round(seconds * 1000))


def image_files(detected: DetectedEvent) -> Iterator[tuple[ImageFile, bytes]]:
    """Yields each image's file and JPEG. Names are content hashes, so an update never overwrites a file."""
    groups = [(None, detected.frames), *enumerate(track.crops for track in detected.tracks)]
    for track, images in groups:
        for rank, image in enumerate(images):
            name = f"{_kind(track)}-{hashlib.sha256(image.jpeg).hexdigest()[:12]}.jpg"
            yield ImageFile(name, image.at_s, track, rank), image.jpeg


def file_equals(path: Path, jpeg: bytes) -> bool:
    """Returns whether the file exists and has exactly this content."""
    return path.is_file() and path.read_bytes() == jpeg


def write_images(folder: Path, detected: DetectedEvent) -> tuple[ImageFile, ...]:
    """Writes the images that are not in the folder yet.

    They are written in place, so the caller must sync them to the disk before a row or sidecar names them.
    """
    files = dict(image_files(detected))
    for image_file, jpeg in files.items():
        if not file_equals(folder / image_file.name, jpeg):
            (folder / image_file.name).write_bytes(jpeg)
    return tuple(files)


def put_contents(session: Session, event: EventRow, contents: EventContents) -> None:
    """Stores `event` with these tracks and images, replacing any that it had."""
    session.add(event)
    session.flush()
    session.exec(delete(ImageRow).where(col(ImageRow.event_id) == event.id))
    session.exec(delete(TrackRow).where(col(TrackRow.event_id) == event.id))
    track_ids = [_add_track(session, event.id, track, contents.origin) for track in contents.tracks]
    session.add_all(
        ImageRow(
            event_id=event.id,
            track_id=None if image_file.track is None else track_ids[image_file.track],
            kind=_kind(image_file.track),
            rank=image_file.rank,
            taken_at=add_seconds(contents.origin, image_file.at_s),
            file=f"{event.folder}/{image_file.name}",
        )
        for image_file in contents.shots
    )
    index_event(session, event.id, event.description, (track.label.value for track in contents.tracks))


def set_description(session: Session, event_id: int, description: str, described_by: str) -> None:
    """Changes an event's description, also in the full-text index."""
    event = session.get_one(EventRow, event_id)
    event.description, event.described_by = description, described_by
    labels = session.exec(select(TrackRow.label).where(TrackRow.event_id == event_id)).all()
    index_event(session, event_id, description, labels)


def image_rows(session: Session, event_id: int) -> Sequence[ImageRow]:
    """Returns an event's images, the best of each kind first."""
    query = select(ImageRow).where(ImageRow.event_id == event_id)
    return session.exec(query.order_by(col(ImageRow.rank), col(ImageRow.id))).all()


def load_contents(session: Session, event: EventRow) -> EventContents:
    """Reads an event's tracks and image names, with times in seconds after the event's start."""
    ours = col(TrackRow.event_id) == event.id
    rows = session.exec(select(TrackRow).where(ours).order_by(col(TrackRow.id))).all()
    visits, crossings = _by_track(session, ZoneVisitRow, ours), _by_track(session, CrossingRow, ours)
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
            stays=tuple(
                ZoneVisit(visit.zone, seconds(visit.start_at), seconds(visit.end_at))
                for visit in visits[row.id]
            ),
            crossings=tuple(
                LineCrossing(c.line, seconds(c.crossed_at), "in" if c.direction == "in" else "out")
                for c in crossings[row.id]
            ),
        )
        for row in rows
    )
    files = tuple(
        ImageFile(PurePosixPath(row.file).name, seconds(row.taken_at), index_of.get(row.track_id), row.rank)
        for row in image_rows(session, event.id)
    )
    return EventContents(event.start_at, tracks, files)


def load_event(session: Session, media: MediaFolder, event_id: int) -> DetectedEvent:
    """Reads an event with its images, with times in seconds after the event's start."""
    event = session.get_one(EventRow, event_id)
    contents = load_contents(session, event)

    def images(track: int | None) -> tuple[Snapshot, ...]:
        files = (image_file for image_file in contents.shots if image_file.track == track)
        return tuple(
            Snapshot(image_file.at_s, media.read(f"{event.folder}/{image_file.name}")) for image_file in files
        )

    tracks = tuple(replace(track, crops=images(index)) for index, track in enumerate(contents.tracks))
    return DetectedEvent(0.0, (event.end_at - event.start_at).total_seconds(), tracks, images(None))


def _kind(track: int | None) -> ImageKind:
    return ImageKind.FRAME if track is None else ImageKind.CROP


def _add_track(session: Session, event_id: int, track: TrackedObject, origin: datetime) -> int:
    points = ((point.at_s - track.start_s, *astuple(point.box)) for point in track.path)
    row = TrackRow(
        event_id=event_id,
        label=track.label.value,
        confidence=float(track.confidence),
        start_at=add_seconds(origin, track.start_s),
        end_at=add_seconds(origin, track.end_s),
        path=[[round(float(value), 4) for value in values] for values in points],
    )
    session.add(row)
    session.flush()
    for visit in track.stays:
        start, end = add_seconds(origin, visit.start_s), add_seconds(origin, visit.end_s)
        session.add(ZoneVisitRow(track_id=row.id, zone=visit.zone, start_at=start, end_at=end))
    for crossing in track.crossings:
        at = add_seconds(origin, crossing.at_s)
        session.add(
            CrossingRow(track_id=row.id, line=crossing.line, direction=crossing.direction, crossed_at=at)
        )
    return row.id


class Sidecar(BaseModel):
    """The JSON file beside an event's images, from which `reindex` can rebuild the event's rows."""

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
    """The `RecordingRow` of the file that the event was imported from."""
    contents: EventContents


def write_sidecar(session: Session, media: MediaFolder, event: EventRow) -> None:
    """Writes an event's sidecar. Call it in the transaction that changes the event, to keep writes in order.

    A failure is only logged, because the rows matter more and `reindex` writes the sidecar again.
    """
    if event.folder is None:
        return
    recording = None
    if event.recording_id is not None:
        fields = session.get_one(RecordingRow, event.recording_id).model_dump(exclude={"id", "camera_id"})
        recording = dict(sorted(fields.items()))  # A loaded row's fields come in no fixed order.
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
        recording=recording,
        contents=load_contents(session, event),
    )
    path, text = media.path(event.folder) / SIDECAR_NAME, sidecar.model_dump_json()
    try:
        if not path.is_file() or path.read_bytes() != text.encode():
            write_private(path, text.encode())
    except OSError as error:
        log.warning(
            "Cannot write %s, so event %d cannot be rebuilt without the database: %s",
            path,
            event.id,
            error.strerror,
        )


def store_event(session: Session, media: MediaFolder, event: EventRow, contents: EventContents) -> None:
    """Adds or updates an event whose files are already on the disk."""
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
    """Returns the names of an event's images, clip and sidecar, relative to the media folder."""
    files = {image.file for image in image_rows(session, event.id)}
    return files | set(filter(None, (event.clip_file, event.folder and f"{event.folder}/{SIDECAR_NAME}")))


def size_on_disk(session: Session, media: MediaFolder, event: EventRow) -> int:
    paths = map(media.path, event_files(session, event))
    return sum(path.stat().st_size for path in paths if path.is_file())


def delete_unused_images(folder: Path, keep: Iterable[str]) -> None:
    """Deletes the images that earlier updates of an event left in its folder."""
    names = {Path(file).name for file in keep}
    try:
        for path in folder.glob("*.jpg"):
            if path.name not in names and _IMAGE_NAME.fullmatch(path.name):
                path.unlink(missing_ok=True)
    except OSError as error:
        log.warning("Cannot delete the unused images in %s: %s", folder, error.strerror)


def remove_event(session: Session, event: EventRow) -> None:
    """Deletes an event's rows. After the commit, `delete_pending_files` deletes its files."""
    session.add_all(PendingDeleteRow(file=file) for file in event_files(session, event))
    unindex_event(session, event.id)
    mark_stale(session, event.id)
    session.exec(delete(EventRow).where(col(EventRow.id) == event.id))


def delete_pending_files(session: Session, media: MediaFolder) -> list[str]:
    """Deletes the files of removed events. Returns an error for each one that cannot be deleted."""
    errors = []
    for pending in session.exec(select(PendingDeleteRow)).all():
        path = media.path(pending.file)
        try:
            remove_dead_drafts(path.parent)
            delete_file(path, num_folders=2)
        except OSError as error:
            errors.append(f"cannot delete {path}: {error.strerror}")
            log.warning("Cannot delete %s, a file of a removed event: %s", path, error.strerror)
        session.delete(pending)
    return errors


def delete_file(path: Path, num_folders: int) -> None:
    """Deletes a file, and up to `num_folders` of its parent folders if they are then empty."""
    path.unlink(missing_ok=True)
    for folder in path.parents[:num_folders]:
        if folder.is_dir():
            if any(folder.iterdir()):
                return
            folder.rmdir()


def live_events_near(session: Session, camera_id: int, start: datetime, end: datetime) -> list[EventRow]:
    """Returns a camera's live events whose clips overlap the span."""
    near = select(EventRow).where(
        EventRow.camera_id == camera_id,
        # No live event lasts this long. The bound keeps the query from scanning all earlier events.
        EventRow.start_at > start - timedelta(hours=6),
        EventRow.start_at < end + CLIP_PADDING,
        EventRow.end_at > start - CLIP_PADDING,
    )
    return [event for event in session.exec(near) if event.recording_id is None]
