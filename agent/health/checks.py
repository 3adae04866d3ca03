"""Health checks of the disk, the clock and the cameras."""

import sys
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

from agent.context import AppContext
from agent.db.media_marker import MediaState, check_media
from agent.health.report import HealthComponent, Problem, ProblemLevel, sentence
from agent.schemas import CameraStatus
from camera.recording.segments import disk_error, mount_error

CLOCK_SLACK = timedelta(minutes=5)

CHECK_THE_CAMERA = "Check its power, its cable or Wi-Fi, and that its address and password have not changed."
ALLOW_LOCAL_NETWORK = "On a Mac, also allow Python under System Settings, Privacy & Security, Local Network."
_STATES = {
    "offline": ("is offline", CHECK_THE_CAMERA),
    "frozen": ("has frozen", "Switch the camera off and on."),
    "covered": ("is covered", "Look at its picture on the Live page, and clear what blocks its view."),
    "not_analysed": ("is not being analysed", "If it lasts, run gatepost doctor."),
    "down": ("is not being recorded or watched", "If it lasts, restart Gatepost."),
}

# MERGED
# Checks of the disk, the clock, scheduled work and other engines.


def disk_problems(data: Path) -> Iterator[Problem]:
    """Asks what the recorder asks before it writes, so the two agree. It marks a new media folder."""
    if fault := mount_error(data):
        yield _disk_missing(fault, "Connect and mount the disk. Recording then resumes by itself.")
    elif fault := disk_error(data):
        yield Problem(
            component="disk",
            kind="disk_full",
            level="error",
            summary="The disk is full",
            detail=f"Nothing is being recorded. {sentence(fault)}",
            remedy="Delete or move other files on that disk. Recording then resumes by itself.",
        )


def media_problems(ctx: AppContext) -> Iterator[Problem]:
    """Whether the media folder is the one that the database describes."""
    with ctx.database.read() as session:
        pairing = check_media(session, ctx.media)
    cause, _, remedy = pairing.explain(ctx.media).rpartition(": ")
    if pairing is MediaState.MISSING:
        yield _disk_missing(cause, sentence(remedy))
    elif pairing is MediaState.FOREIGN:
        yield Problem(
            component="disk",
            kind="unknown_footage",
            level="warning",
            summary="Some footage is missing from the database",
            detail=sentence(cause),
            remedy=sentence(remedy),
        )


def _disk_missing(cause: str, remedy: str) -> Problem:
    return Problem(
        component="disk",
        kind="disk_missing",
        level="error",
        summary="The recordings' disk is missing",
        detail=f"Nothing is being recorded. {sentence(cause)}",
        remedy=remedy,
    )


def clock_problems(data: Path, now: datetime) -> Iterator[Problem]:
    """Asks no time server. A clock that a power cut has reset is earlier than files that are here."""
    for file in (Path(__file__), data / "gatepost.db", data / "logs" / "gatepost.log"):
        if file.exists() and (at := datetime.fromtimestamp(file.stat().st_mtime, UTC)) > now + CLOCK_SLACK:
            yield Problem(
                component="clock",
                kind="clock_behind",
                level="error",
                summary="This machine's clock is behind, so footage and rules have the wrong time",
                detail=f"It says {now:%Y-%m-%d %H:%M}, but {file} was written at "
                f"{at.astimezone(now.tzinfo):%Y-%m-%d %H:%M}.",
                remedy="Have the system set its time automatically (Linux: sudo timedatectl set-ntp true).",
            )
            return


# MERGED
# What each camera's state means for the owner. It is policy only.


def camera_problems(camera: CameraStatus, *, is_folder: bool) -> Iterator[Problem]:
    """A watched folder is never recorded, and that is no fault."""
    causes = " ".join(map(sentence, camera.faults))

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
    if camera.state in _STATES:
        what, remedy = _STATES[camera.state]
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
