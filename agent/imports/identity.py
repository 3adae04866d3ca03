"""Which stored recording a file is, given its content and what its owner says of it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import datetime, tzinfo

from sqlmodel import Session

from agent.store.cameras import ensure_camera, find_camera
from agent.store.recordings import leave_neighbours, move_to_camera, move_to_start, with_content
from agent.store.tables import CameraRow, RecordingRow
from camera.names import fold

GIVEN = "given"


@dataclass(frozen=True, slots=True)
class Claim:
    """A file's content, with its camera and start where the owner gave them."""

    sha256: str
    camera: str | None
    start: datetime | None


@dataclass(frozen=True, slots=True)
class Identity:
    recording: RecordingRow | None
    notice: str | None = None


def identify(
    session: Session, claim: Claim, zone: tzinfo, former_names: Callable[[str], Iterable[str]]
) -> Identity:
    """What an owner says corrects what was guessed. Where it contradicts what was said before, both stand."""
    twins = with_content(session, claim.sha256)
    camera = None if claim.camera is None else find_camera(session, claim.camera)
    if claim.camera is not None and camera is None:
        # The same command, run again after its camera was renamed, must not bring the old name back.
        names = (session.get_one(CameraRow, twin.camera_id).name for twin in twins)
        renamed = (name for name in names if fold(claim.camera) in map(fold, former_names(name)))
        if name := next(renamed, None):
            claim, camera = replace(claim, camera=name), find_camera(session, name)

    def same_camera(twin: RecordingRow) -> bool:
        return claim.camera is None or (camera is not None and camera.id == twin.camera_id)

    def same_start(twin: RecordingRow) -> bool:
        return claim.start in (None, twin.start_at)

    def place(twin: RecordingRow) -> str:
        name = session.get_one(CameraRow, twin.camera_id).name
        return f'camera "{name}" at {twin.start_at.astimezone(zone).isoformat(timespec="seconds")}'

    for twin in twins:
        if same_camera(twin) and same_start(twin):
            _adopt(session, twin, claim)
            return Identity(twin)
    for twin in twins:
        if (same_camera(twin) or not twin.camera_given) and (same_start(twin) or twin.start_source != GIVEN):
            former = place(twin)
            leave_neighbours(session, twin)
            _adopt(session, twin, claim)
            return Identity(
                twin, f"this footage was stored under {former}; its events have moved to {place(twin)}"
            )
    if twins:
        return Identity(
            None, f"the same footage is also stored under {place(twins[0])}, and both copies are counted"
        )
    return Identity(None)


def _adopt(session: Session, recording: RecordingRow, claim: Claim) -> None:
    if claim.camera is not None:
        move_to_camera(session, recording, ensure_camera(session, claim.camera).id)
        recording.camera_given = True
    if claim.start is not None:
        if claim.start != recording.start_at:
            move_to_start(session, recording, claim.start)
        recording.start_source = GIVEN
