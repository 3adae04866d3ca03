"""The page that shows each camera's picture and health."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import tzinfo
from typing import Literal

from fastapi import APIRouter, Response

from agent.errors import NotFound
from agent.results import CameraStatus
from agent.service import Agent
from web.pages import Pages

Preview = Callable[[str], bytes | None]
"""From a camera's name to its newest picture, as a JPEG with the privacy masks applied."""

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


@dataclass(frozen=True, slots=True)
class Tile:
    name: str
    badges: list[Badge]
    faults: list[str]
    is_stale: bool = False
    is_folder: bool = False


def tile(camera: CameraStatus, zone: tzinfo) -> Tile:
    if camera.state == "watching" and camera.decoding is None:  # Only a folder is watched with no decoding.
        return Tile(camera.name, [Badge("Watching a folder", "good")], camera.faults, is_folder=True)
    badges = [Badge(STATES[camera.state], "good" if camera.state == "watching" else "bad")]
    faults = list(camera.faults)
    is_stale = camera.state in ("offline", "down")
    if not camera.recording:
        badges.append(Badge("Not recording", "bad"))
    if camera.decoding == "keyframes" and camera.state == "watching":
        badges.append(Badge("Keyframes only", "plain"))
    if is_stale and camera.last_seen:
        faults.append(f"Last seen {camera.last_seen.astimezone(zone):%a %d %b, %H:%M:%S}")
    return Tile(camera.name, badges, faults, is_stale)


def live_routes(agent: Agent, pages: Pages, zone: tzinfo, preview: Preview) -> APIRouter:
    routes = APIRouter(prefix="/live")

    @routes.get("")
    def live() -> Response:
        return pages.render("live.html", {"tiles": [tile(camera, zone) for camera in agent.camera_status()]})

    @routes.get("/picture")
    def picture(camera: str) -> Response:
        if (jpeg := preview(camera)) is None:
            raise NotFound("That camera has no picture at the moment.")
        return Response(jpeg, media_type="image/jpeg")

    return routes
