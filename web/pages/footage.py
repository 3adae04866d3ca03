"""The Review, Live, Timeline and Digests pages."""

from collections.abc import Iterable
from datetime import date, datetime, timedelta
from functools import partial
from itertools import groupby
from typing import Annotated

from fastapi import Query, Response
from fastapi.responses import HTMLResponse

from agent.alerts.schemas import Alert
from agent.browsing.listing import Listing
from agent.browsing.schemas import Timeline
from agent.errors import AgentError
from agent.query.filter import Filter
from agent.query.options import with_options
from agent.schemas import Figure, Gap, Window
from agent.service import Agent
from agent.validation import validate_time
from camera.types import Label
from vlm_engine.errors import ModelError
from web.api.common import Id
from web.context import Context, RequestContext
from web.middleware.auth import page_router
from web.pages.rendering import Blank, EventCard, cards_by_id, cards_of, cards_of_matches, fragment, render
from web.pages.review_filters import FilterBar, FilterBarParams

router = page_router()

PAGE_SIZE = 48
NUM_IN_INBOX = 4
NUM_RESULTS = 24
NUM_SIMILAR = 4
NUM_DIGESTS = 10


@router.get("/")
def review(context: Context, bar: FilterBarParams) -> Response:
    agent, form, listing = context.agent, bar.chosen, bar.listing
    if form.q.strip():
        return _search(context, bar)
    page = agent.browsing.events(listing, PAGE_SIZE, form.cursor)
    inbox = None if form.cursor else agent.browsing.alerts(listing, "new", NUM_IN_INBOX)
    values = {
        "days": [
            (day, [*same]) for day, same in groupby(cards_of(agent, page.events), lambda c: c.at.date())
        ],
        "next_cursor": page.next_cursor,
        "rows": _alert_rows(agent, inbox.alerts) if inbox else [],
        "has_more_alerts": bool(inbox and inbox.next_cursor),
    }
    return render(context, "review/events.html", values | bar.values(agent))


@router.get("/alerts")
def alerts(context: Context, bar: FilterBarParams) -> Response:
    agent, form, listing = context.agent, bar.chosen, bar.listing
    page = agent.browsing.alerts(listing, form.state, PAGE_SIZE, form.cursor)
    values = {"rows": _alert_rows(agent, page.alerts), "next_cursor": page.next_cursor}
    return render(context, "review/alerts.html", values | bar.values(agent))


@router.get("/events/{event_id}")
def event(context: Context, event_id: Id) -> Response:
    [card] = cards_of(context.agent, [context.agent.event(event_id)])
    older, newer = context.agent.browsing.adjacent_event_ids(card.event)
    names = [each for each in context.agent.names() if event_id in each.event_ids]
    return render(
        context, "review/event.html", {"card": card, "older": older, "newer": newer, "names": names}
    )


@router.get("/events/{event_id}/similar")
def similar(context: Context, event_id: Id) -> Response:
    """Renders similar events. It is loaded after the event's page, since it waits for a model."""
    try:
        matches, problem = context.agent.similar(event_id, limit=NUM_SIMILAR).results, None
    except (AgentError, ModelError) as error:
        matches, problem = [], str(error)
    values = {"cards": cards_of_matches(context.agent, matches), "error": problem}
    return HTMLResponse(fragment(context, "review/similar.html", values))


def _search(context: RequestContext, bar: FilterBar) -> Response:
    agent, listing = context.agent, bar.listing
    matches = agent.search(
        bar.chosen.q, limit=NUM_RESULTS, filters=listing.filter, protected=listing.protected
    )
    values = {
        "cards": cards_of_matches(agent, matches.results),
        "warnings": matches.warnings,
        "understood": matches.understood,
    }
    return render(context, "review/search.html", values | bar.values(agent))


def _alert_rows(agent: Agent, alerts: list[Alert]) -> list[tuple[Alert, EventCard | None]]:
    cards = cards_by_id(agent, [alert.event_ids[0] for alert in alerts if alert.event_ids])
    return [(alert, cards.get(alert.event_ids[0]) if alert.event_ids else None) for alert in alerts]


@router.get("/live")
def live(context: Context, camera: str | None = None) -> Response:
    cameras = [context.agent.cameras.get(camera)] if camera else context.agent.cameras.all()
    return render(context, "live.html", {"cameras": cameras, "is_alone": bool(camera)})


@router.get("/timeline")
def timeline(
    context: Context, day: Blank[date] = None, camera: str = "", at: Blank[datetime] = None
) -> Response:
    zone = context.agent.zone
    at = at and validate_time(at, zone).astimezone(zone)
    found = context.agent.browsing.timeline(day or (at or context.now()).date())
    start_s, end_s = found.start.timestamp(), found.end.timestamp()
    values = {
        "timeline": found,
        "seconds": round(end_s - start_s),
        "hours": [
            (s - start_s, datetime.fromtimestamp(s, zone)) for s in range(int(start_s), int(end_s), 3600)
        ],
        "outline": partial(svg_path, found),
        "before": found.day - timedelta(days=1),
        "after": found.day + timedelta(days=1),
        "camera": camera,
        "at": at,
    }
    return render(context, "timeline.html", values)


def svg_path(day: Timeline, spans: Iterable[Window | Gap], top: int, height: int) -> str:
    """Returns one SVG path for all the spans, in seconds of the day. A busy day has thousands."""
    start_s = day.start.timestamp()
    edges = ((span.start.timestamp() - start_s, span.end.timestamp() - start_s) for span in spans)
    return "".join(
        f"M{left:.0f} {top}H{max(right, left + 1):.0f}v{height}H{left:.0f}z" for left, right in edges
    )


@router.get("/digests")
def digests(
    context: Context,
    camera: Blank[str] = None,
    label: Blank[Label] = None,
    days: Annotated[int, Query(ge=1, le=31)] = 7,
) -> Response:
    agent = context.agent
    form = with_options(Filter(), [camera] if camera else [], [label] if label else [])
    activity = agent.browsing.activity(Listing(form), context.now().date(), days)
    schedules = [each for each in agent.schedules.all(NUM_DIGESTS) if each.schedule.job == "digest"]
    runs = sorted(
        ((s, run) for s in schedules for run in s.runs), key=lambda each: each[1].start, reverse=True
    )
    values = {
        "activity": activity[::-1],
        "most": max(count for day in activity for count in day.hours),
        "by_hour": [
            Figure(label=f"{h:02}:00", count=sum(day.hours[h] for day in activity)) for h in range(24)
        ],
        "by_day": [Figure(label=f"{each.day:%a} {each.day.day}", count=sum(each.hours)) for each in activity],
        "schedules": schedules,
        "runs": runs[:NUM_DIGESTS],
        "cameras": agent.camera_names(),
        "labels": list(Label),
        "chosen": {"camera": camera, "label": label, "days": days},
    }
    return render(context, "digests.html", values)
