"""Events and their alerts: listing, marking, protecting and deleting."""

from datetime import timedelta
from urllib.parse import urlencode

from fastapi import Response
from fastapi.responses import RedirectResponse
from pydantic import Field

from agent.alerts.inbox import Mark
from agent.alerts.results import Alert, AlertState
from agent.browsing.results import AlertPage, Deletion, EventPage, Trail
from agent.browsing.timeline import UNSETTLED
from agent.footage.library import LONGEST_PLAYED
from agent.results import Event, Result
from web.api.media import gives, send_file
from web.api.shapes import Body, Cursor, Filter, Id, Ids, Limit
from web.context import Context
from web.guards.access import api_routes

routes = api_routes("Events")


class Selection(Body):
    ids: Ids


class Protection(Selection):
    protected: bool = True


class Deleting(Selection):
    erase_recording: bool = Field(
        False,
        description="Also erase the recording files that show them, but none that a protected event needs.",
    )
    erase_names: bool = Field(
        False, description="Also erase their pictures from names. A name with no other picture is forgotten."
    )
    dry_run: bool = Field(False, description="Change nothing, and say what would be deleted.")


class Marking(Selection):
    state: Mark


class Events(Result):
    events: list[Event]


class Alerts(Result):
    alerts: list[Alert]


class Trails(Result):
    trails: list[Trail]


@routes.get("/events")
def list_events(context: Context, wanted: Filter, limit: Limit = 50, cursor: Cursor = None) -> EventPage:
    """Newest first. `start` and `end` bound when an event began."""
    return context.agent.browser.events(wanted, limit, cursor)


@routes.get("/events/{event_id}")
def get_event(context: Context, event_id: Id) -> Event:
    return context.agent.event(event_id)


@routes.get("/events/{event_id}/trails")
def get_trails(context: Context, event_id: Id) -> Trails:
    """The boxes of each of the event's tracks, over time."""
    return Trails(trails=context.agent.browser.trails(event_id))


@routes.get("/events/{event_id}/snapshot", response_class=Response, responses=gives("image/jpeg"))
def get_snapshot(context: Context, event_id: Id) -> Response:
    return send_file(context, context.agent.snapshot_path(event_id), "image/jpeg")


@routes.get("/events/{event_id}/clip", response_class=Response, responses=gives("video/mp4"))
def get_clip(context: Context, event_id: Id) -> Response:
    """It takes ranges. A clip that is still growing redirects to as much of it as there is."""
    event, settled = context.agent.event(event_id), context.dashboard.clock() - UNSETTLED
    if (clip := event.clip) and (event.ongoing or clip.start < settled < clip.end):
        # A video that grew between two of a browser's requests for its ranges would not play.
        end = max(min(clip.end, settled, clip.start + LONGEST_PLAYED), clip.start + timedelta(seconds=0.1))
        span = {"camera": event.camera, "start": clip.start.isoformat(), "end": end.isoformat()}
        return RedirectResponse(f"/api/footage?{urlencode(span)}")
    return send_file(context, context.agent.clip_path(event_id), "video/mp4")


@routes.post("/events/protect")
def protect_events(context: Context, body: Protection) -> Events:
    """Retention never removes a protected event. If one of them is unknown, none is changed."""
    for key in set(body.ids) - context.agent.browser.events_by_id(body.ids).keys():
        context.agent.event(key)
    return Events(events=[context.agent.protect(key, body.protected) for key in body.ids])


@routes.post("/events/delete")
def delete_events(context: Context, body: Deleting) -> Deletion:
    """Deletes events, with their pictures, exports and descriptions. Protected and ongoing ones stay."""
    return context.agent.browser.delete(
        body.ids, erase_recording=body.erase_recording, erase_names=body.erase_names, dry_run=body.dry_run
    )


@routes.get("/alerts")
def list_alerts(
    context: Context,
    wanted: Filter,
    state: AlertState | None = None,
    limit: Limit = 50,
    cursor: Cursor = None,
) -> AlertPage:
    """Newest first."""
    return context.agent.browser.alerts(wanted, state, limit, cursor)


@routes.post("/alerts/mark")
def mark_alerts(context: Context, body: Marking) -> Alerts:
    """Marking one wrong quiets close look-alikes at that spot, but never a confident person."""
    return Alerts(alerts=context.agent.alerts.mark(body.ids, body.state))
