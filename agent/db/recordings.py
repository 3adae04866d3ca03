"""The rows of imported files: finds them by content or time, and corrects their camera or start."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from sqlalchemy import BigInteger, ColumnElement, exists, type_coerce
from sqlmodel import Session, col, delete, select, update

from agent.db.alert_tables import AlertRow, RuleMatchRow
from agent.db.cameras import camera_id_columns, rename_in_title
from agent.db.tables import (
    MICROSECOND,
    CameraRow,
    CrossingRow,
    EventRow,
    ImageRow,
    RecordingRow,
    ReferenceImageRow,
    TrackRow,
    ZoneVisitRow,
)

MAX_BREAK = timedelta(seconds=3)
"""Files with a longer break between them are not treated as consecutive."""
MAX_OVERLAP = timedelta(seconds=6)
"""Many cameras begin a file with a few seconds from before it was triggered."""
MAX_JOINED = timedelta(minutes=10)
"""An event is not joined across files beyond this length, which bounds the cost of each join."""
_MAX_NEIGHBOURS = 8


def recordings_with_hash(session: Session, sha256: str) -> Sequence[RecordingRow]:
    return session.exec(
        select(RecordingRow).where(RecordingRow.sha256 == sha256).order_by(col(RecordingRow.id))
    ).all()


def recording_ids_with_same_path(session: Session, recording: RecordingRow) -> Sequence[int]:
    same = select(RecordingRow.id).where(
        RecordingRow.camera_id == recording.camera_id, RecordingRow.source_path == recording.source_path
    )
    return session.exec(same).all()


def recording_before(session: Session, recording: RecordingRow) -> RecordingRow | None:
    """Returns the camera's file that ends where this one begins."""
    earlier = select(RecordingRow).where(
        RecordingRow.camera_id == recording.camera_id, RecordingRow.start_at < recording.start_at
    )
    found = session.exec(earlier.order_by(col(RecordingRow.start_at).desc()).limit(_MAX_NEIGHBOURS)).all()
    return _of_same_stream(recording, [row for row in found if _is_next(row.start_at, row.end_at, recording)])


def recording_after(session: Session, recording: RecordingRow, end: datetime) -> RecordingRow | None:
    """Returns the camera's file that begins at `end`, the measured end of this one."""
    later = select(RecordingRow).where(
        RecordingRow.camera_id == recording.camera_id,
        RecordingRow.start_at > recording.start_at,
        col(RecordingRow.start_at).between(end - MAX_OVERLAP, end + MAX_BREAK),
    )
    found = session.exec(later.order_by(col(RecordingRow.id).desc()).limit(_MAX_NEIGHBOURS)).all()
    return _of_same_stream(recording, [row for row in found if _is_next(recording.start_at, end, row)])


def _of_same_stream(recording: RecordingRow, neighbours: Sequence[RecordingRow]) -> RecordingRow | None:
    """Returns the first neighbour with the recording's frame size, or else the first of all."""
    size = (recording.width, recording.height)
    return min(neighbours, key=lambda row: (row.width, row.height) != size, default=None)


def _is_next(start: datetime, end: datetime, later: RecordingRow) -> bool:
    shorter = min(end - start, later.end_at - later.start_at)
    return -min(MAX_OVERLAP, shorter / 2) <= later.start_at - end <= MAX_BREAK


def events_in(session: Session, recording: RecordingRow) -> ColumnElement[bool]:
    """Selects the recording's own events, and its neighbours' events that extend into it."""
    near = (
        select(EventRow, RecordingRow)
        .join(RecordingRow, col(RecordingRow.id) == EventRow.recording_id)
        .where(
            EventRow.camera_id == recording.camera_id,
            EventRow.recording_id != recording.id,
            col(EventRow.start_at).between(recording.start_at - MAX_JOINED, recording.end_at),
            EventRow.end_at > recording.start_at,
        )
    )
    shared = [event.id for event, owner in session.exec(near) if _extends_into(event, owner, recording)]
    return (col(EventRow.recording_id) == recording.id) | col(EventRow.id).in_(shared)


def owning_recording_ids(session: Session, recording: RecordingRow) -> list[int]:
    """Returns the ids of the recordings under which the events in this one are stored."""
    owners = session.exec(select(EventRow.recording_id).where(events_in(session, recording)).distinct())
    return sorted(filter(None, owners))


def _extends_into(event: EventRow, owner: RecordingRow, other: RecordingRow) -> bool:
    if owner.start_at < other.start_at:
        return event.end_at > max(owner.end_at, other.start_at) and owner.end_at < other.end_at
    return event.start_at < min(owner.start_at, other.end_at) and owner.start_at > other.start_at


def mark_neighbours_unanalysed(session: Session, event: EventRow) -> None:
    """Marks the other files that an event extends into as not analysed, before it is removed or moved."""
    if event.recording_id is None:
        return
    owner = session.get_one(RecordingRow, event.recording_id)
    if owner.start_at <= event.start_at and event.end_at <= owner.end_at:
        return
    near = select(RecordingRow).where(
        RecordingRow.camera_id == event.camera_id,
        RecordingRow.id != owner.id,
        RecordingRow.start_at < event.end_at,
        RecordingRow.end_at > event.start_at,
    )
    for other in session.exec(near).all():
        if _extends_into(event, owner, other):
            other.analysed_until, other.finished_at = other.start_at, None


def detach_from_neighbours(session: Session, recording: RecordingRow) -> None:
    """Prepares to move a recording, by marking the files that will lose a shared event as not analysed.

    An event that spans several files stays with the file that it is stored under.
    """
    for event in session.exec(select(EventRow).where(events_in(session, recording))).all():
        if event.recording_id == recording.id:
            mark_neighbours_unanalysed(session, event)
        else:
            recording.analysed_until, recording.finished_at = recording.start_at, None
    session.flush()


def move_to_camera(session: Session, recording: RecordingRow, camera: CameraRow) -> None:
    """Moves a recording, with its events and their alerts and reference images.

    Its old camera was only a guess, and is deleted if nothing else uses it.
    """
    former, recording.camera_id = session.get_one(CameraRow, recording.camera_id), camera.id
    events = select(EventRow.id).where(EventRow.recording_id == recording.id)
    for alert in session.exec(select(AlertRow).where(col(AlertRow.event_id).in_(events))).all():
        alert.camera_id = camera.id
        rename_in_title(alert, former.name, camera.name)
    for table, event_id in ((ReferenceImageRow, ReferenceImageRow.event_id), (EventRow, EventRow.id)):
        session.exec(update(table).where(col(event_id).in_(events)).values(camera_id=camera.id))
    unused = (~exists().where(column == former.id) for column in camera_id_columns())
    session.exec(delete(CameraRow).where(col(CameraRow.id) == former.id, *unused))


def move_to_start(session: Session, recording: RecordingRow, start: datetime) -> None:
    """Shifts a recording, its events and their alerts to a new start time. Files keep their names."""
    shift = (start - recording.start_at) // MICROSECOND
    events = select(EventRow.id).where(EventRow.recording_id == recording.id)
    tracks = select(TrackRow.id).where(col(TrackRow.event_id).in_(events))
    for table, belongs, names in (
        (RecordingRow, col(RecordingRow.id) == recording.id, ("start_at", "end_at", "analysed_until")),
        (EventRow, col(EventRow.id).in_(events), ("start_at", "end_at", "clip_start_at", "clip_end_at")),
        (TrackRow, col(TrackRow.event_id).in_(events), ("start_at", "end_at")),
        (ZoneVisitRow, col(ZoneVisitRow.track_id).in_(tracks), ("start_at", "end_at")),
        (CrossingRow, col(CrossingRow.track_id).in_(tracks), ("crossed_at",)),
        (ImageRow, col(ImageRow.event_id).in_(events), ("taken_at",)),
        (AlertRow, col(AlertRow.event_id).in_(events), ("start_at",)),
        (RuleMatchRow, col(RuleMatchRow.event_id).in_(events), ("start_at",)),
    ):
        shifted = {name: type_coerce(getattr(table, name), BigInteger) + shift for name in names}
        session.exec(
            update(table).where(belongs).values(shifted).execution_options(synchronize_session=False)
        )
    session.refresh(recording)
