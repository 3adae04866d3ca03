"""A camera's health, in a word or two."""

from dataclasses import dataclass
from typing import Literal

from agent.results import CameraStatus

STATES = {
    "watching": "Watching",
    "offline": "Offline",
    "frozen": "Frozen",
    "covered": "Covered",
    "not_analysed": "Not analysed",
    "down": "Not connected",
}


@dataclass(frozen=True, slots=True)
class Badge:
    text: str
    tone: Literal["good", "plain", "bad"]


def badges(camera: CameraStatus) -> list[Badge]:
    if camera.state == "watching" and camera.decoding is None:  # Only a folder is watched with no decoding.
        return [Badge("Watching a folder", "good")]
    found = [Badge(STATES[camera.state], "good" if camera.state == "watching" else "bad")]
    if not camera.recording:
        found.append(Badge("Not recording", "bad"))
    if camera.decoding == "keyframes" and camera.state == "watching":
        found.append(Badge("Keyframes only", "plain"))
    return found
