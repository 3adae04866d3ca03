"""The Review, Live, Timeline, Digests and Ask pages."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from functools import partial
from itertools import groupby
from typing import Annotated
from urllib.parse import urlencode

from fastapi import Depends, Query, Response
from fastapi.responses import HTMLResponse
from pydantic import Field

from agent.alerts.schemas import Alert, AlertState
from agent.ask.answerer import AskProgress
from agent.ask.schemas import Answer
from agent.browsing.schemas import Timeline
from agent.browsing.service import ListFilter
from agent.errors import AgentError
from agent.schemas import Figure, Gap, Window
from agent.search.service import SearchFilters
from agent.service import Agent
from agent.validation import validate_span, validate_time
from camera.types import Label
from vlm_engine.errors import ModelError
from web.api.ask import AskBody, stream_answer
from web.api.common import NDJSON, BoundedStream, Id, json_line, with_error_line
from web.context import Context, RequestContext
from web.middleware.auth import Access, allow, page_router
from web.pages.rendering import Blank, EventCard, cards_by_id, cards_of, cards_of_matches, fragment, render

router = page_router()

PAGE_SIZE = 48
NUM_IN_INBOX = 4
NUM_RESULTS = 24
NUM_SIMILAR = 4
NUM_DIGESTS = 10


@dataclass
class ReviewFilters:
    """The values of Review's filter form."""

    q: str = ""
    camera: Blank[str] = None
    label: Blank[Label] = None
    day: Blank[date] = None
    hour: Blank[Annotated[int, Field(ge=0, le=23)]] = None
    protected: Blank[bool] = None
    state: Blank[AlertState] = None
    cursor: Blank[str] = None

    def list_filter(self, context: RequestContext) -> ListFilter:
        start = end = None
        if self.day:
            validate_time(start := datetime.combine(self.day, time(self.hour or 0)), context.agent.zone)
            end = start + timedelta(hours=24 if self.hour is None else 1)
        return ListFilter(self.camera, self.label, start, end, self.protected or None)


ReviewFilterParams = Annotated[ReviewFilters, Depends()]


@router.get("/")
def review(context: Context, form: ReviewFilterParams) -> Response:
    agent, list_filter = context.agent, form.list_filter(context)
    if form.q.strip():
        return _search(context, form, list_filter)
    page = agent.browsing.events(list_filter, PAGE_SIZE, form.cursor)
    inbox = None if form.cursor else agent.browsing.alerts(list_filter, "new", NUM_IN_INBOX)
    values = {
        "days": [
            (day, [*same]) for day, same in groupby(cards_of(agent, page.events), lambda c: c.at.date())
        ],
        "next_cursor": page.next_cursor,
        "rows": _alert_rows(agent, inbox.alerts) if inbox else [],
        "has_more_alerts": bool(inbox and inbox.next_cursor),
    }
    return render(context, "review/events.html", values | _filter_bar(agent, form, list_filter))


@router.get("/alerts")
def alerts(context: Context, form: ReviewFilterParams) -> Response:
    agent, list_filter = context.agent, form.list_filter(context)
    page = agent.browsing.alerts(list_filter, form.state, PAGE_SIZE, form.cursor)
    values = {"rows": _alert_rows(agent, page.alerts), "next_cursor": page.next_cursor}
    return render(context, "review/alerts.html", values | _filter_bar(agent, form, list_filter))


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


def _search(context: RequestContext, form: ReviewFilters, list_filter: ListFilter) -> Response:
    agent, start, end = context.agent, list_filter.start, list_filter.end
    span = validate_span(start, end, context.agent.zone) if start and end else None
    filters = SearchFilters([form.camera] if form.camera else [], span, [form.label] if form.label else [])
    matches = agent.search(form.q, limit=NUM_RESULTS, filters=filters)
    cards = [c for c in cards_of_matches(agent, matches.results) if c.event.protected or not form.protected]
    values = {"cards": cards, "warnings": matches.warnings}
    return render(context, "review/search.html", values | _filter_bar(agent, form, list_filter))


def _alert_rows(agent: Agent, alerts: list[Alert]) -> list[tuple[Alert, EventCard | None]]:
    cards = cards_by_id(agent, [alert.event_ids[0] for alert in alerts if alert.event_ids])
    return [(alert, cards.get(alert.event_ids[0]) if alert.event_ids else None) for alert in alerts]


def _filter_bar(agent: Agent, form: ReviewFilters, list_filter: ListFilter) -> dict[str, object]:
    given = {
        name: value for name in ListFilter.__slots__ if (value := getattr(list_filter, name)) is not None
    }
    return {
        "chosen": form,
        "is_filtered": bool(given or form.state or form.q),
        "cameras": agent.camera_names(),
        "labels": list(Label),
        "csv_url": f"/api/events.csv?{urlencode(given)}",
    }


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
    activity = agent.browsing.activity(ListFilter(camera, label), context.now().date(), days)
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


@router.get("/ask")
def ask_page(context: Context) -> Response:
    return render(context, "ask.html", {})


@router.post("/ask")
@allow(Access.VIEWER)
def ask_for_page(context: Context, question: AskBody) -> Response:
    """Answers a question in lines of `{"html"}`, each of which replaces the previous one."""

    def encode(update: AskProgress | Answer) -> bytes:
        if isinstance(update, AskProgress):
            return json_line({"html": fragment(context, "parts/step.html", {"step": update})})
        shown = [each for each in update.evidence if each.event_id != question.about]
        values = {
            "answer": update,
            "lines": [update.headline, *update.details, update.gap_summary],
            "cards": cards_of_matches(context.agent, shown),
        }
        return json_line({"html": fragment(context, "parts/answer.html", values), "is_last": True})

    return BoundedStream(
        context, "questions", with_error_line(stream_answer(context, question, encode)), NDJSON
    )
