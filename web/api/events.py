"""Routes for events and alerts: listing, searching, asking, exporting and following them."""

import codecs
import csv
import io
import re
import threading
import unicodedata
from collections.abc import Iterable
from datetime import timedelta
from itertools import count
from typing import Annotated
from urllib.parse import urlencode

from fastapi import Query, Response
from fastapi.responses import RedirectResponse
from pydantic import Field

from agent.alerts.schemas import Alert, AlertMark, AlertState
from agent.browsing.listing import Listing
from agent.browsing.schemas import AlertPage, Deletion, EventPage, TrackPath
from agent.browsing.service import WRITE_DELAY, BrowsingService
from agent.media.service import MAX_PLAYBACK
from agent.schemas import Event, Matches, NamedObject, Result
from web.api.common import (
    MAX_ITEMS,
    AnyId,
    BoundedStream,
    Chunks,
    Cursor,
    EventFilterParams,
    Id,
    Ids,
    Limit,
    OkResponse,
    RequestBody,
    response_types,
    send_file,
)
from web.context import Context
from web.middleware.auth import api_router

router = api_router("Events")
ask_router = api_router("Asking")

CSV_COLUMNS = ("id", "camera", "start", "end", "seconds", "labels", "zones", "description", "protected")
_FORMULA_SIGNS = "=+-@"

NUM_FOLLOWED = 50
POLL_INTERVAL_S = 1.0
POLLS_PER_KEEPALIVE = 15

ItemKey = tuple[str, int]
NumResults = Annotated[int, Query(ge=1, le=100)]


class IdsBody(RequestBody):
    ids: Ids


class ProtectBody(IdsBody):
    protected: bool = True


class DeleteBody(IdsBody):
    erase_recording: bool = Field(
        False,
        description="Also erase the recording files that show them, but none that a protected event needs.",
    )
    erase_names: bool = Field(
        False, description="Also erase their pictures from names. A name with no other picture is forgotten."
    )
    dry_run: bool = Field(False, description="Change nothing, and say what would be deleted.")


class MarkBody(IdsBody):
    state: AlertMark


class EventsResponse(Result):
    events: list[Event]


class AlertsResponse(Result):
    alerts: list[Alert]


class TrailsResponse(Result):
    trails: list[TrackPath]


@router.get("/events")
def list_events(
    context: Context, filters: EventFilterParams, limit: Limit = 50, cursor: Cursor = None
) -> EventPage:
    """Lists events, newest first. `start` and `end` limit when an event began."""
    return context.agent.browsing.events(filters, limit, cursor)


@router.get("/events/{event_id}")
def get_event(context: Context, event_id: Id) -> Event:
    return context.agent.event(event_id)


@router.get("/events/{event_id}/trails")
def get_trails(context: Context, event_id: Id) -> TrailsResponse:
    """Returns the boxes of each of the event's tracks, over time."""
    return TrailsResponse(trails=context.agent.browsing.track_paths(event_id))


@router.get("/events/{event_id}/snapshot", response_class=Response, responses=response_types("image/jpeg"))
def get_snapshot(context: Context, event_id: Id) -> Response:
    return send_file(context, context.agent.snapshot_path(event_id), "image/jpeg")


@router.get("/events/{event_id}/clip", response_class=Response, responses=response_types("video/mp4"))
def get_clip(context: Context, event_id: Id) -> Response:
    """Sends the event's clip, with ranges. While the clip grows, it redirects to the part that exists."""
    event, settled = context.agent.event(event_id), context.dashboard.clock() - WRITE_DELAY
    if (clip := event.clip) and (event.ongoing or clip.start < settled < clip.end):
        # A video that grew between two of a browser's requests for its ranges would not play.
        end = max(min(clip.end, settled, clip.start + MAX_PLAYBACK), clip.start + timedelta(seconds=0.1))
        span = {"camera": event.camera, "start": clip.start.isoformat(), "end": end.isoformat()}
        return RedirectResponse(f"/api/footage?{urlencode(span)}")
    return send_file(context, context.agent.clip_path(event_id), "video/mp4")


@router.post("/events/protect")
def protect_events(context: Context, body: ProtectBody) -> EventsResponse:
    """Protects events from retention, or ends that. If one id is unknown, no event is changed."""
    for key in set(body.ids) - context.agent.browsing.events_by_id(body.ids).keys():
        context.agent.event(key)  # It raises `NotFound`.
    return EventsResponse(events=[context.agent.protect(key, body.protected) for key in body.ids])


@router.post("/events/delete")
def delete_events(context: Context, body: DeleteBody) -> Deletion:
    """Deletes events, with their pictures, exports and descriptions. Protected and ongoing ones stay."""
    return context.agent.browsing.delete(
        body.ids, erase_recording=body.erase_recording, erase_names=body.erase_names, dry_run=body.dry_run
    )


@router.get("/alerts")
def list_alerts(
    context: Context,
    filters: EventFilterParams,
    state: AlertState | None = None,
    limit: Limit = 50,
    cursor: Cursor = None,
) -> AlertPage:
    """Lists alerts, newest first."""
    return context.agent.browsing.alerts(filters, state, limit, cursor)


@router.post("/alerts/mark")
def mark_alerts(context: Context, body: MarkBody) -> AlertsResponse:
    """Marks alerts. "wrong" also mutes similar detections at that spot, but never a confident person."""
    return AlertsResponse(alerts=context.agent.alerts.mark(body.ids, body.state))


@router.get("/events.csv", response_class=Response, responses=response_types("text/csv"))
def export_csv(context: Context, filters: EventFilterParams) -> Response:
    """Exports events, newest first. Text that a spreadsheet would run as a formula gets an apostrophe."""
    headers = {"Content-Disposition": 'attachment; filename="gatepost-events.csv"'}
    return BoundedStream(
        context, "CSV exports", _csv_chunks(context.agent.browsing, filters), "text/csv", headers
    )


def escape_formulas(text: str) -> str:
    """Puts an apostrophe before each possible formula.

    Where semicolons separate the columns, a spreadsheet starts a new cell after each one.
    """
    parts = re.split(r"(?<=[;\t\r\n])", text)
    return "".join(f"'{part}" if _is_formula(part) else part for part in parts)


def _is_formula(text: str) -> bool:
    return unicodedata.normalize("NFKC", text).lstrip().lstrip('"').startswith(tuple(_FORMULA_SIGNS))


def _csv_chunks(browsing: BrowsingService, filters: Listing) -> Chunks:
    page = browsing.events(filters, MAX_ITEMS)
    # Without a byte-order mark, Excel reads UTF-8 as the machine's old code page.
    yield codecs.BOM_UTF8 + _as_csv([CSV_COLUMNS, *map(_csv_row, page.events)])
    while page.next_cursor:
        page = browsing.events(filters, MAX_ITEMS, page.next_cursor)
        yield _as_csv(map(_csv_row, page.events))


def _csv_row(event: Event) -> Iterable[object]:
    zones = dict.fromkeys(visit.zone for track in event.tracks for visit in track.zones)
    return (
        event.id,
        escape_formulas(event.camera),
        event.start.isoformat(),
        event.end.isoformat(),
        round(event.end.timestamp() - event.start.timestamp(), 1),
        " ".join(track.label for track in event.tracks),
        escape_formulas(", ".join(zones)),
        escape_formulas(event.description),
        "yes" if event.protected else "no",
    )


def _as_csv(rows: Iterable[Iterable[object]]) -> bytes:
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return text.getvalue().encode()


@router.get("/updates", response_class=Response, responses=response_types("text/event-stream"))
def follow_updates(context: Context) -> Response:
    """Sends changes to the newest 50 events and alerts, as server-sent `event`, `alert` and `removed`.

    Nothing is replayed, so list what you need after each `ready`.
    """
    changes = _poll_changes(context.agent.browsing, context.dashboard.stopping)
    return BoundedStream(context, "update feeds", changes, "text/event-stream")


def _poll_changes(browsing: BrowsingService, stopping: threading.Event) -> Chunks:
    known = _latest_items(browsing)
    yield _sse_message("ready", "{}")
    for number in count(1):
        stopping.wait(POLL_INTERVAL_S)
        before, known = known, _latest_items(browsing)
        messages = [
            _sse_message(key[0], data) for key, data in sorted(known.items()) if before.get(key) != data
        ]
        messages += [
            _sse_message("removed", f'{{"kind": "{kind}", "id": {key}}}')
            for kind, key in sorted(before.keys() - known.keys())
            if _was_deleted(known, kind, key)
        ]
        yield b"".join(messages) or (b": keep-alive\n\n" if number % POLLS_PER_KEEPALIVE == 0 else b"")


def _latest_items(browsing: BrowsingService) -> dict[ItemKey, str]:
    events, alerts = browsing.latest(NUM_FOLLOWED)
    return {("event", each.id): each.model_dump_json() for each in events} | {
        ("alert", each.id): each.model_dump_json() for each in alerts
    }


def _was_deleted(known: dict[ItemKey, str], kind: str, key: int) -> bool:
    """Returns whether an item that left the newest ones was deleted, and not just displaced."""
    ids = [each for its_kind, each in known if its_kind == kind]
    return len(ids) < NUM_FOLLOWED or key > min(ids)


def _sse_message(name: str, data: str) -> bytes:
    return f"event: {name}\ndata: {data}\n\n".encode()


class NameBody(RequestBody):
    name: str
    event_id: AnyId
    track: int | None = Field(None, description="From 1, in the order of the event's tracks.")


class NamesResponse(Result):
    names: list[NamedObject]


@ask_router.get("/search")
def search(context: Context, q: str, filters: EventFilterParams, limit: NumResults = 10) -> Matches:
    """Searches events, best match first. Cameras, zones and days in the text are filters too."""
    return context.agent.search(q, limit=limit, filters=filters.filter, protected=filters.protected)


@ask_router.get("/events/{event_id}/similar")
def find_similar(
    context: Context, event_id: Id, filters: EventFilterParams, limit: NumResults = 10
) -> Matches:
    return context.agent.similar(event_id, limit=limit, filters=filters.filter, protected=filters.protected)


@ask_router.get("/names")
def list_names(context: Context) -> NamesResponse:
    return NamesResponse(names=context.agent.names())


@ask_router.post("/names")
def give_name(context: Context, body: NameBody) -> NamedObject:
    """Names an object in an event, for questions such as "when did our car leave"."""
    return context.agent.add_name(body.name, body.event_id, body.track)


@ask_router.delete("/names")
def forget_name(context: Context, name: str) -> OkResponse:
    context.agent.remove_name(name)
    return OkResponse()
