"""Cameras by name."""

from sqlmodel import Session, select

from agent.errors import NotFound
from agent.store.tables import CameraRow
from camera.names import fold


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


def camera_names(session: Session) -> dict[int, str]:
    """By id, in alphabetical order, whatever the database's locale."""
    rows = session.exec(select(CameraRow.folded_name, CameraRow.id, CameraRow.name))
    return {key: name for _, key, name in sorted(rows)}
