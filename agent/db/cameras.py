"""The rows of cameras: their names, their latest status, and when each was watched."""

import math
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import Column
from sqlmodel import Session, col, select

from agent.db.alert_tables import AlertRow
from agent.db.tables import CameraRow, LiveCameraRow, RecordingRow, Row, SpanRow, SpanState
from agent.errors import NotFound
from agent.times import JOIN_TOLERANCE, Span, subtract_spans
from camera.config import CameraRegistry
from camera.names import camera_key, fold

STALE_AFTER = timedelta(seconds=15)
"""A camera's status is out of date if there has been no heartbeat for this long."""
REMOVED_STATES = (SpanState.EXPIRED, SpanState.DELETED)
UNWATCHED_STATES = (
    *REMOVED_STATES,
    SpanState.OFFLINE,
    SpanState.FROZEN,
    SpanState.COVERED,
    SpanState.UNANALYSED,
)
"""Time in one of these states is not watched, even if it was also reported as watched."""

Spans = dict[SpanState, list[Span]]


def find_camera(session: Session, name: str) -> CameraRow | None:
    """Finds a camera by its name, ignoring letter case and spacing."""
    return session.exec(select(CameraRow).where(CameraRow.folded_name == fold(name))).first()


def require_camera(session: Session, name: str) -> CameraRow:
    """Like `find_camera`, but raises `NotFound`."""
    if camera := find_camera(session, name):
        return camera
    names = ", ".join(camera_names(session).values())
    raise NotFound(
        f"nothing is stored for a camera named {name}" + (f"; there are: {names}" if names else "")
    )


def ensure_camera(session: Session, name: str) -> CameraRow:
    """Finds a camera, or adds it."""
    camera = find_camera(session, name) or CameraRow(name=name, folded_name=fold(name))
    session.add(camera)
    session.flush()
    return camera


def ensure_current_camera(
    session: Session, registry: CameraRegistry, name: str, at_s: float = math.inf
) -> CameraRow:
    """Like `ensure_camera`, for a name that was read before this transaction and may have been renamed."""
    return ensure_camera(session, registry.history().current_name(name, at_s))


def cameras_in_folder(session: Session, registry: CameraRegistry, key: str) -> list[int]:
    """Returns the ids of the cameras whose recordings may lie in the folder `key`."""
    history = registry.history()
    return [
        camera_id
        for camera_id, name in camera_names(session).items()
        if any(folder.key == key for folder in history.folders(camera_key(name)))
    ]


def camera_id_columns() -> Iterator[Column[Any]]:
    """Yields every column that holds a camera's id, so that a new table cannot be forgotten."""
    for table in Row.metadata.sorted_tables:
        yield from (key.parent for key in table.foreign_keys if key.target_fullname == "cameras.id")


def rename_in_title(alert: AlertRow, old: str, new: str) -> None:
    """Replaces the camera's name at the start of an alert's title."""
    if alert.title.startswith((f"{old}:", f"{old} ")):
        alert.title = new + alert.title.removeprefix(old)


def mark_removed(session: Session, camera_id: int, now: datetime) -> None:
    """Records that a camera has been removed, so that it is no longer expected to watch."""
    row = session.exec(select(LiveCameraRow).where(LiveCameraRow.camera_id == camera_id)).first()
    row = row or LiveCameraRow(camera_id=camera_id, heard_at=now)
    row.state, row.is_recording, row.heard_at, row.removed_at = "down", False, now, now
    session.add(row)


def removed_cameras(session: Session) -> set[int]:
    """Returns the ids of removed cameras. Importing a new file for one makes it current again."""
    imported_since = select(RecordingRow).where(
        RecordingRow.camera_id == LiveCameraRow.camera_id,
        col(RecordingRow.imported_at) > LiveCameraRow.removed_at,
    )
    removed = select(LiveCameraRow.camera_id).where(col(LiveCameraRow.removed_at).is_not(None))
    return set(session.exec(removed.where(~imported_since.exists())))


def camera_names(session: Session) -> dict[int, str]:
    """Returns the names by id, in alphabetical order whatever the database's locale."""
    rows = session.exec(select(CameraRow.folded_name, CameraRow.id, CameraRow.name))
    return {key: name for _, key, name in sorted(rows)}


def add_span(
    session: Session, camera_id: int, state: SpanState, span: Span, tolerance: timedelta = JOIN_TOLERANCE
) -> None:
    """Stores a span, by extending an adjacent span of the same state if there is one."""
    touching = select(SpanRow).where(
        SpanRow.camera_id == camera_id,
        SpanRow.state == state,
        SpanRow.end_at >= span.start - tolerance,
        SpanRow.start_at <= span.end + tolerance,
    )
    if row := session.exec(touching.order_by(col(SpanRow.end_at)).limit(1)).first():
        row.start_at, row.end_at = min(row.start_at, span.start), max(row.end_at, span.end)
    else:
        session.add(SpanRow(camera_id=camera_id, state=state, start_at=span.start, end_at=span.end))


def spans_in(session: Session, camera_id: int, window: Span) -> Spans:
    """Returns a camera's spans that overlap the window, by state."""
    found: Spans = defaultdict(list)
    for state, start, end in session.exec(
        select(SpanRow.state, SpanRow.start_at, SpanRow.end_at).where(
            SpanRow.camera_id == camera_id, SpanRow.end_at > window.start, SpanRow.start_at < window.end
        )
    ):
        found[SpanState(state)].append(Span(start, end))
    return found


def watched_spans(window: Span, spans: Spans) -> list[Span]:
    """Returns the parts of the window in which the camera was analysed and had a usable image."""
    return subtract_spans(
        window, spans[SpanState.WATCHED], (span for state in UNWATCHED_STATES for span in spans[state])
    )


def streaming_camera_ids(session: Session) -> set[int]:
    """Returns the ids of the cameras that the recorder has reported on. Watched folders are not included."""
    reported = select(SpanRow).where(
        SpanRow.camera_id == CameraRow.id, col(SpanRow.state).not_in(REMOVED_STATES)
    )
    return set(session.exec(select(CameraRow.id).where(reported.exists())))


def live_cameras(session: Session) -> dict[int, LiveCameraRow]:
    """Returns each camera's latest status, by camera id."""
    return {row.camera_id: row for row in session.exec(select(LiveCameraRow))}
