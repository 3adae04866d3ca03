"""Cameras by name."""

import math
from datetime import datetime

from sqlmodel import Session, col, select

from agent.errors import NotFound
from agent.store.tables import CameraRow, LiveCameraRow, RecordingRow
from camera.live.roster import Roster
from camera.names import camera_key, fold


def find_camera(session: Session, name: str) -> CameraRow | None:
    return session.exec(select(CameraRow).where(CameraRow.folded_name == fold(name))).first()


def named_camera(session: Session, name: str) -> CameraRow:
    if camera := find_camera(session, name):
        return camera
    names = ", ".join(camera_names(session).values())
    raise NotFound(
        f"nothing is stored for a camera named {name}" + (f"; there are: {names}" if names else "")
    )


def ensure_camera(session: Session, name: str) -> CameraRow:
    camera = find_camera(session, name) or CameraRow(name=name, folded_name=fold(name))
    session.add(camera)
    session.flush()
    return camera


def ensure_current_camera(session: Session, roster: Roster, name: str, at_s: float = math.inf) -> CameraRow:
    """Like `ensure_camera`, for a name that was read before this transaction and may have been changed."""
    return ensure_camera(session, roster.history().current_name(name, at_s))


def cameras_in_folder(session: Session, roster: Roster, key: str) -> list[int]:
    """Returns the ids of the cameras whose recordings may lie in the folder `key`."""
    history = roster.history()
    return [
        camera_id
        for camera_id, name in camera_names(session).items()
        if any(folder.key == key for folder in history.folders(camera_key(name)))
    ]


def mark_removed(session: Session, camera_id: int, now: datetime) -> None:
    row = session.exec(select(LiveCameraRow).where(LiveCameraRow.camera_id == camera_id)).first()
    row = row or LiveCameraRow(camera_id=camera_id, heard_at=now)
    row.state, row.is_recording, row.heard_at, row.removed_at = "down", False, now, now
    session.add(row)


def removed_cameras(session: Session) -> set[int]:
    """Returns their ids. Importing a new file for a removed camera brings it back."""
    imported_since = select(RecordingRow).where(
        RecordingRow.camera_id == LiveCameraRow.camera_id,
        col(RecordingRow.imported_at) > LiveCameraRow.removed_at,
    )
    removed = select(LiveCameraRow.camera_id).where(col(LiveCameraRow.removed_at).is_not(None))
    return set(session.exec(removed.where(~imported_since.exists())))


def camera_names(session: Session) -> dict[int, str]:
    """By id, in alphabetical order, whatever the database's locale."""
    rows = session.exec(select(CameraRow.folded_name, CameraRow.id, CameraRow.name))
    return {key: name for _, key, name in sorted(rows)}
