"""The page that shows each camera's picture and health."""

from dataclasses import dataclass
from typing import Literal

from fastapi import Response

from agent.results import CameraStatus
from web.context import Context
from web.guards.access import page_routes
from web.pages.rendering import render

routes = page_routes()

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


@routes.get("/live")
def live(context: Context, camera: str | None = None) -> Response:
    cameras = [context.agent.setup.get(camera)] if camera else context.agent.setup.all()
    return render(context, "live.html", {"cameras": cameras, "badges": badges, "is_alone": bool(camera)})
