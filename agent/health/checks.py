"""Health checks of the disk, the clock and the cameras."""

import sys
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

from agent.context import AppContext
from agent.db.media_marker import MediaState, check_media
from agent.health.report import HealthComponent, Problem, ProblemLevel
from agent.schemas import CameraStatus
from camera.recording.segments import disk_error, mount_error
from common.text import as_sentence, format_datetime

CLOCK_TOLERANCE = timedelta(minutes=5)

CHECK_THE_CAMERA = "Check its power, its cable or Wi-Fi, and that its address and password have not changed."
ALLOW_LOCAL_NETWORK = "On a Mac, also allow Python under System Settings, Privacy & Security, Local Network."
_CAMERA_STATES = {
    "offline": ("is offline", CHECK_THE_CAMERA),
    "frozen": ("has frozen", "Switch the camera off and on."),
    "covered": ("is covered", "Look at its picture on the Live page, and clear what blocks its view."),
    "not_analysed": ("is not being analysed", "If it lasts, run gatepost doctor."),
    "down": ("is not being recorded or watched", "If it lasts, restart Gatepost."),
}


def disk_problems(data: Path) -> Iterator[Problem]:
    """Runs the recorder's own disk checks, so that the two agree. This also marks a new media folder."""
    if error := mount_error(data):
        yield Problem(
            component="disk",
            kind="disk_missing",
            level="error",
            summary="The recordings' disk is missing",
            detail=f"Nothing is being recorded. {as_sentence(error)}",
            remedy="Connect and mount the disk. Recording then resumes by itself.",
        )
    elif error := disk_error(data):
        yield Problem(
            component="disk",
            kind="disk_full",
            level="error",
            summary="The disk is full",
            detail=f"Nothing is being recorded. {as_sentence(error)}",
            remedy="Delete or move other files on that disk. Recording then resumes by itself.",
        )


def media_problems(ctx: AppContext) -> Iterator[Problem]:
    """Checks that the media folder is the one that the database describes."""
    with ctx.database.read() as session:
        state = check_media(session, ctx.media)
    cause, _, remedy = state.explain(ctx.media).rpartition(": ")
    if state is MediaState.MISSING:
        # Recording may be working, as after a backup is restored on a new machine.
        yield Problem(
            component="disk",
            kind="files_missing",
            level="error",
            summary="Stored footage is missing from the disk",
            detail=as_sentence(cause),
            remedy=as_sentence(remedy),
        )
    elif state is MediaState.FOREIGN:
        yield Problem(
            component="disk",
            kind="unknown_footage",
            level="warning",
            summary="Some footage is missing from the database",
            detail=as_sentence(cause),
            remedy=as_sentence(remedy),
        )


def clock_problems(data: Path, now: datetime) -> Iterator[Problem]:
    """Reports a clock that is earlier than files on this machine, as after a power cut.

    It contacts no time server.
    """
    for file in (Path(__file__), data / "gatepost.db", data / "logs" / "gatepost.log"):
        if (
            file.exists()
            and (at := datetime.fromtimestamp(file.stat().st_mtime, UTC)) > now + CLOCK_TOLERANCE
        ):
            yield Problem(
                component="clock",
                kind="clock_behind",
                level="error",
                summary="This machine's clock is behind, so footage and rules have the wrong time",
                detail=f"It says {format_datetime(now)}, but {file} was written at "
                f"{format_datetime(at.astimezone(now.tzinfo))}.",
                remedy="Have the system set its time automatically (Linux: sudo timedatectl set-ntp true).",
            )
            return


def camera_problems(camera: CameraStatus, *, is_folder: bool) -> Iterator[Problem]:
    """Turns a camera's status into problems. A watched folder is never recorded, which is normal."""
    causes = " ".join(map(as_sentence, camera.faults))

    def problem(
        component: HealthComponent, kind: str, level: ProblemLevel, what: str, remedy: str = ""
    ) -> Problem:
        return Problem(
            component=component,
            kind=kind,
            level=level,
            summary=f"{camera.name} {what}",
            detail=causes,
            remedy=remedy,
            camera=camera.name,
        )

    is_unrecorded = camera.online and not camera.recording and not is_folder
    if camera.state in _CAMERA_STATES:
        what, remedy = _CAMERA_STATES[camera.state]
        if camera.state == "offline" and is_folder:
            remedy = "Check that its folder is there and can be read."
        elif camera.state == "offline" and sys.platform == "darwin":
            remedy = f"{remedy} {ALLOW_LOCAL_NETWORK}"
        yield problem("cameras", camera.state, "error", what, remedy)
    elif camera.faults and not is_unrecorded:
        what = "has files that could not be imported" if is_folder else "is working, with a fallback"
        yield problem("cameras", "fallback", "notice", what)
    elif camera.decoding == "keyframes" and not is_unrecorded:
        what = "is analysed on keyframes only while nothing moves"
        remedy = "To notice things sooner, give it a substream or raise the decode_share setting."
        yield problem("cameras", "keyframes_only", "notice", what, remedy)
    if is_unrecorded:
        remedy = "Check that the recordings' disk is connected, has room and can be written to."
        yield problem("recording", "not_recording", "error", "is not being recorded", remedy)
