"""Review, with its search and its list of alerts, and the page of one event."""

from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from itertools import groupby
from typing import Annotated
from urllib.parse import urlencode

from fastapi import Depends, Response
from fastapi.responses import HTMLResponse
from pydantic import Field

from agent.alerts.results import Alert, AlertState
from agent.ask.searching import Filters
from agent.browsing.wanted import Wanted
from agent.errors import AgentError
from agent.limits import checked_moment, checked_span
from agent.service import Agent
from camera.labels import Label
from vlm_engine.errors import ModelError
from web.api.shapes import Id
from web.context import Context, RequestContext
from web.guards.access import page_routes
from web.pages.cards import Card, cards_by_id, cards_of, cards_of_matches
from web.pages.rendering import Blank, fragment, render

routes = page_routes()

PAGE_SIZE = 48
NUM_IN_INBOX = 4
NUM_RESULTS = 24
NUM_SIMILAR = 4


@dataclass
class Choices:
    """As the filters' form sends them."""

    q: str = ""
    camera: Blank[str] = None
    label: Blank[Label] = None
    day: Blank[date] = None
    hour: Blank[Annotated[int, Field(ge=0, le=23)]] = None
    protected: Blank[bool] = None
    state: Blank[AlertState] = None
    cursor: Blank[str] = None

    def wanted(self, context: RequestContext) -> Wanted:
        start = end = None
        if self.day:
            checked_moment(start := datetime.combine(self.day, time(self.hour or 0)), context.dashboard.zone)
            end = start + timedelta(hours=24 if self.hour is None else 1)
        return Wanted(self.camera, self.label, start, end, self.protected or None)


Chosen = Annotated[Choices, Depends()]


@routes.get("/")
def review(context: Context, chosen: Chosen) -> Response:
    agent, wanted = context.agent, chosen.wanted(context)
    if chosen.q.strip():
        return _search(context, chosen, wanted)
    page = agent.browser.events(wanted, PAGE_SIZE, chosen.cursor)
    inbox = None if chosen.cursor else agent.browser.alerts(wanted, "new", NUM_IN_INBOX)
    values = {
        "days": [
            (day, [*same]) for day, same in groupby(cards_of(agent, page.events), lambda c: c.at.date())
        ],
        "next_cursor": page.next_cursor,
        "rows": _rows(agent, inbox.alerts) if inbox else [],
        "has_more_alerts": bool(inbox and inbox.next_cursor),
    }
    return render(context, "review/events.html", values | _filters(agent, chosen, wanted))


@routes.get("/alerts")
def alerts(context: Context, chosen: Chosen) -> Response:
    agent, wanted = context.agent, chosen.wanted(context)
    page = agent.browser.alerts(wanted, chosen.state, PAGE_SIZE, chosen.cursor)
    values = {"rows": _rows(agent, page.alerts), "next_cursor": page.next_cursor}
    return render(context, "review/alerts.html", values | _filters(agent, chosen, wanted))


@routes.get("/events/{event_id}")
def event(context: Context, event_id: Id) -> Response:
    [card] = cards_of(context.agent, [context.agent.event(event_id)])
    older, newer = context.agent.browser.beside(card.event)
    names = [each for each in context.agent.names() if event_id in each.event_ids]
    return render(
        context, "review/event.html", {"card": card, "older": older, "newer": newer, "names": names}
    )


@routes.get("/events/{event_id}/similar")
def similar(context: Context, event_id: Id) -> Response:
    """Apart from the page, since it waits for a model."""
    try:
        matches, fault = context.agent.similar(event_id, limit=NUM_SIMILAR).results, None
    except (AgentError, ModelError) as error:
        matches, fault = [], str(error)
    values = {"cards": cards_of_matches(context.agent, matches), "fault": fault}
    return HTMLResponse(fragment(context, "review/similar.html", values))


def _search(context: RequestContext, chosen: Choices, wanted: Wanted) -> Response:
    agent, start, end = context.agent, wanted.start, wanted.end
    span = checked_span(start, end, context.dashboard.zone) if start and end else None
    filters = Filters([chosen.camera] if chosen.camera else [], span, [chosen.label] if chosen.label else [])
    matches = agent.search(chosen.q, limit=NUM_RESULTS, filters=filters)
    cards = [c for c in cards_of_matches(agent, matches.results) if c.event.protected or not chosen.protected]
    values = {"cards": cards, "warnings": matches.warnings}
    return render(context, "review/search.html", values | _filters(agent, chosen, wanted))


def _rows(agent: Agent, alerts: list[Alert]) -> list[tuple[Alert, Card | None]]:
    cards = cards_by_id(agent, [alert.event_ids[0] for alert in alerts if alert.event_ids])
    return [(alert, cards.get(alert.event_ids[0]) if alert.event_ids else None) for alert in alerts]


def _filters(agent: Agent, chosen: Choices, wanted: Wanted) -> dict[str, object]:
    given = {name: value for name in Wanted.__slots__ if (value := getattr(wanted, name)) is not None}
    return {
        "chosen": chosen,
        "is_filtered": bool(given or chosen.state or chosen.q),
        "cameras": agent.cameras(),
        "labels": list(Label),
        "csv_url": f"/api/events.csv?{urlencode(given)}",
    }
