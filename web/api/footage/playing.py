"""A day of footage, any span of it, and exports."""

from datetime import date, datetime
from typing import Annotated, Self

from fastapi import Query, Response
from pydantic import Field, model_validator

from agent.browsing.results import DayActivity, Playable, Timeline
from agent.footage.parcels import Parcel
from agent.results import Result
from web.api.media import gives, send_file
from web.api.shapes import Body, Filter, Ids
from web.context import Context
from web.guards.access import Access, allow, api_routes
from web.guards.crowds import bounded

routes = api_routes("Footage")


class Activity(Result):
    days: list[DayActivity]


class Exporting(Body):
    """Either `ids`, or `camera` with `start` and `end`."""

    ids: Ids | None = None
    camera: str | None = None
    start: datetime | None = None
    end: datetime | None = None
    records: bool = Field(False, description="Pack each video with a record of its SHA-256 and times.")

    @model_validator(mode="after")
    def _is_one_or_the_other(self) -> Self:
        if {bool(part) for part in (self.camera, self.start, self.end)} != {self.ids is None}:
            raise ValueError("give either ids, or a camera with a start and an end")
        return self


@routes.get("/timeline")
def get_timeline(context: Context, day: date | None = None) -> Timeline:
    """Each camera's footage, events and gaps on one of the site's days; today, unless it is given."""
    return context.agent.browser.timeline(day or context.now().date())


@routes.get("/activity")
def get_activity(
    context: Context,
    wanted: Filter,
    last_day: date | None = None,
    days: Annotated[int, Query(ge=1, le=92)] = 7,
) -> Activity:
    """Events by day and hour."""
    return Activity(days=context.agent.browser.activity(wanted, last_day or context.now().date(), days))


@routes.get(
    "/footage", dependencies=bounded("cuts of footage"), response_class=Response, responses=gives("video/mp4")
)
def get_footage(context: Context, camera: str, start: datetime, end: datetime) -> Response:
    """Up to an hour of a live camera's recording, from the keyframe before `start`. It takes ranges."""
    return send_file(context, context.agent.span_path(camera, start, end), "video/mp4")


@routes.get("/footage/next")
def find_footage(context: Context, camera: str, at: datetime) -> Playable:
    """What there is to play at that moment, or else next after it."""
    return context.agent.browser.playable(camera, at)


@routes.post("/exports", dependencies=bounded("exports"))
@allow(Access.VIEWER)
def make_export(context: Context, body: Exporting) -> Parcel:
    """Up to 50 events, or an hour of one camera. Fetch it soon: it waits in a cache."""
    if body.camera and body.start and body.end:
        return context.agent.parcels.of_span(body.camera, body.start, body.end, records=body.records)
    return context.agent.parcels.of_events(body.ids or [], records=body.records)


@routes.get("/exports/{parcel_id}", response_class=Response, responses=gives("video/mp4", "application/zip"))
def get_export(
    context: Context, parcel_id: str, name: Annotated[str, Query(max_length=200)] = ""
) -> Response:
    """`name` is for the downloaded file."""
    path = context.agent.parcels.path(parcel_id)
    media_type = "application/zip" if path.suffix == ".zip" else "video/mp4"
    return send_file(context, path, media_type, (name.removesuffix(path.suffix) or "export") + path.suffix)
