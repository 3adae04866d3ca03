"""What each camera's state means for the owner. It is policy only."""

import sys
from collections.abc import Iterator

from agent.health.problem import Component, Level, Problem, sentence
from agent.results import CameraStatus

CHECK_THE_CAMERA = "Check its power, its cable or Wi-Fi, and that its address and password have not changed."
ALLOW_LOCAL_NETWORK = "On a Mac, also allow Python under System Settings, Privacy & Security, Local Network."
_STATES = {
    "offline": ("is offline", CHECK_THE_CAMERA),
    "frozen": ("has frozen", "Switch the camera off and on."),
    "covered": ("is covered", "Look at its picture on the Live page, and clear what blocks its view."),
    "not_analysed": ("is not being analysed", "If it lasts, run gatepost doctor."),
    "down": ("is not being recorded or watched", "If it lasts, restart Gatepost."),
}


def camera_problems(camera: CameraStatus, *, is_folder: bool) -> Iterator[Problem]:
    """A watched folder is never recorded, and that is no fault."""
    causes = " ".join(map(sentence, camera.faults))

    def problem(component: Component, kind: str, level: Level, what: str, remedy: str = "") -> Problem:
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
