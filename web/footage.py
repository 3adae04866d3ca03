"""The page that plays any span of a camera's recording."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, Query, Response
from fastapi.responses import FileResponse

from agent.clock import Clock
from agent.limits import checked_moment
from agent.results import Event
from agent.service import Agent
from camera.names import camera_key
from web.pages import Pages

USUAL_MINUTES = 1.0
MOST_MINUTES = 60
UNSETTLED = timedelta(seconds=2)
"""Footage newer than this may not be on the disk yet."""
GAP_WORDS = {
    "offline": "the camera was offline",
    "frozen": "the picture was frozen",
    "covered": "the camera was covered",
    "down": "Gatepost was not running",
    "not_analysed": "not analysed",
    "not_watched": "not watched",
    "not_recorded": "not recorded",
    "expired": "removed, as too old or for space",
}

Minutes = Annotated[float, Query(gt=0, le=MOST_MINUTES)]


@dataclass(frozen=True, slots=True)
class Span:
    camera: str
    start: datetime
    """In UTC, so that adding to it is right across a change of the clocks."""
    minutes: float

    @property
    def end(self) -> datetime:
        return self.start + timedelta(minutes=self.minutes)

    def before(self, limit: datetime) -> "Span":
        """A video that grew between two of a browser's requests for its ranges would not play."""
        return (
            replace(self, minutes=(limit - self.start) / timedelta(minutes=1))
            if self.start < limit < self.end
            else self
        )

    def query(self, steps: int = 0) -> str:
        """For this span, or for the one so many lengths later."""
        start = self.start + timedelta(minutes=steps * self.minutes)
        return urlencode({"camera": self.camera, "start": start.isoformat(), "minutes": self.minutes})


def unfinished_clip_url(event: Event, now: datetime) -> str | None:
    """For an event whose clip is still growing: a fixed address for as much of it as there is."""
    if event.clip is None or not (event.ongoing or event.clip.start < now - UNSETTLED < event.clip.end):
        return None
    span = Span(event.camera, event.clip.start.astimezone(UTC), MOST_MINUTES)
    return f"/footage/video?{span.before(min(event.clip.end, now - UNSETTLED)).query()}"


def footage_routes(agent: Agent, pages: Pages, zone: tzinfo, clock: Clock) -> APIRouter:
    routes = APIRouter(prefix="/footage")

    def span_of(camera: str, start: datetime | None, minutes: float) -> Span:
        start = start or (clock() - UNSETTLED - timedelta(minutes=minutes)).replace(microsecond=0)
        return Span(camera, checked_moment(start, zone).astimezone(UTC), minutes)

    @routes.get("")
    def page(camera: str = "", start: datetime | None = None, minutes: Minutes = USUAL_MINUTES) -> Response:
        # A camera that was removed is no longer in the roster, but its footage may still be kept.
        cameras = list(dict.fromkeys([status.name for status in agent.camera_status()] + agent.cameras()))
        span = span_of(camera, start, minutes)
        values = {"cameras": cameras, "span": span, "site": zone, "most_minutes": MOST_MINUTES}
        return pages.render(
            "footage.html", values | (_findings(agent, span.before(clock() - UNSETTLED)) if camera else {})
        )

    @routes.get("/video")
    def video(camera: str, start: datetime, minutes: Minutes = USUAL_MINUTES) -> Response:
        span = span_of(camera, start, minutes)
        return FileResponse(
            agent.span_path(span.camera, span.start, span.end),
            media_type="video/mp4",
            filename=f"{camera} {span.start.astimezone(zone):%Y-%m-%d %H.%M.%S}.mp4",
            content_disposition_type="inline",
        )

    return routes


def _findings(agent: Agent, span: Span) -> dict[str, object]:
    playable = span if agent.is_recorded(span.camera, span.start, span.end) else None
    is_stored = camera_key(span.camera) in map(camera_key, agent.cameras())
    gaps = agent.gaps(camera=span.camera, start=span.start, end=span.end) if is_stored else []
    return {"playable": playable, "gaps": [(gap, GAP_WORDS[gap.reason]) for gap in gaps]}
