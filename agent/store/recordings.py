"""Imported recordings: finding them by content, and correcting their camera or start."""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import BigInteger, type_coerce
from sqlmodel import Session, col, delete, select, update

from agent.store.tables import (
    MICROSECOND,
    CameraRow,
    CrossingRow,
    EventRow,
    FolderFileRow,
    LiveCameraRow,
    PictureRow,
    RecordingRow,
    SegmentRow,
    SpanRow,
    StayRow,
    TrackRow,
)


def with_content(session: Session, sha256: str) -> Sequence[RecordingRow]:
    return session.exec(
        select(RecordingRow).where(RecordingRow.sha256 == sha256).order_by(col(RecordingRow.id))
    ).all()


def from_same_path(session: Session, recording: RecordingRow) -> Sequence[int]:
    same = select(RecordingRow.id).where(
        RecordingRow.camera_id == recording.camera_id, RecordingRow.source_path == recording.source_path
    )
    return session.exec(same).all()


def move_to_camera(session: Session, recording: RecordingRow, camera_id: int) -> None:
    """A camera that is left with nothing goes too: its name was only a guess."""
    former_id, recording.camera_id = recording.camera_id, camera_id
    session.exec(
        update(EventRow).where(col(EventRow.recording_id) == recording.id).values(camera_id=camera_id)
    )
    unused = (
        ~select(table).where(col(table.camera_id) == former_id).exists()
        for table in (RecordingRow, EventRow, LiveCameraRow, SegmentRow, SpanRow, FolderFileRow)
    )
    session.exec(delete(CameraRow).where(col(CameraRow.id) == former_id, *unused))


def move_to_start(session: Session, recording: RecordingRow, start: datetime) -> None:
    """Shifts every time that was counted from the recording's start. Files keep their names."""
    shift = (start - recording.start_at) // MICROSECOND
    events = select(EventRow.id).where(EventRow.recording_id == recording.id)
    tracks = select(TrackRow.id).where(col(TrackRow.event_id).in_(events))
    for table, belongs, names in (
        (RecordingRow, col(RecordingRow.id) == recording.id, ("start_at", "end_at", "analysed_until")),
        (EventRow, col(EventRow.id).in_(events), ("start_at", "end_at", "clip_start_at", "clip_end_at")),
        (TrackRow, col(TrackRow.event_id).in_(events), ("start_at", "end_at")),
        (StayRow, col(StayRow.track_id).in_(tracks), ("start_at", "end_at")),
        (CrossingRow, col(CrossingRow.track_id).in_(tracks), ("crossed_at",)),
        (PictureRow, col(PictureRow.event_id).in_(events), ("taken_at",)),
    ):
        shifted = {name: type_coerce(getattr(table, name), BigInteger) + shift for name in names}
        session.exec(
            update(table).where(belongs).values(shifted).execution_options(synchronize_session=False)
        )
    session.refresh(recording)
