"""Renders the templates, and builds the cards and badges that they show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import urlencode

from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import BeforeValidator

from agent.alerts.schemas import Alert
from agent.ask.gaps import GAP_LABELS
from agent.query.calendar import DAY_NAMES
from agent.schemas import CameraStatus, Event, Evidence, Match
from agent.service import Agent
from camera.names import camera_key
from common import text
from web import formatting
from web.context import RequestContext
from web.middleware.auth import csrf_token
from web.versions import Versions

T = TypeVar("T")
Blank = Annotated[T | None, BeforeValidator(lambda value: value or None)]
"""An optional query parameter. A form sends an empty field as an empty string, which becomes None."""

_templates = Environment(
    loader=PackageLoader("web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= {"figure_size": formatting.figure_size, "format_figure": formatting.format_figure}
_templates.globals |= {
    "as_sentence": text.as_sentence,
    "format_count": text.format_count,
    "format_relative_date": text.format_relative_date,
    "format_size": text.format_size,
    "format_time": text.format_time,
    "camera_key": camera_key,
    "day_names": DAY_NAMES,
    "gap_labels": GAP_LABELS,
}

STATE_LABELS = {
    "watching": "Watching",
    "offline": "Offline",
    "frozen": "Frozen",
    "covered": "Covered",
    "not_analysed": "Not analysed",
    "down": "Not connected",
}


def render(
    context: RequestContext, template: str, values: Mapping[str, object], status: int = 200
) -> HTMLResponse:
    """Renders a whole page. Templates escape every value."""
    shared = {
        "path": context.request.url.path,
        "has_ca": context.dashboard.ca_pem is not None,
        "csrf": csrf_token(context.secret) if context.secret else "",
        "num_new": context.agent.browsing.count_new_alerts() if context.known_caller else 0,
        "preferences": context.agent.alerts.preferences() if context.known_caller else None,
        "health_status": context.agent.health.last_status if context.known_caller else "ok",
        "outflows": context.agent.engines.external_hosts() if context.known_caller else [],
    }
    return HTMLResponse(fragment(context, template, {**shared, **values}), status)


def fragment(context: RequestContext, template: str, values: Mapping[str, object]) -> str:
    """Renders a template without the values that the navigation needs."""
    now, caller, query = context.now(), context.known_caller, dict(context.request.query_params)

    def url_with(path: str = "", **changes: Any) -> str:
        """Returns this page's URL with some query parameters changed. None removes one."""
        kept = {name: value for name, value in (query | changes).items() if value not in (None, "")}
        return (path or context.request.url.path) + (f"?{urlencode(kept)}" if kept else "")

    return _templates.get_template(template).render(
        now=now,
        zone=str(context.agent.zone),
        user=caller,
        is_admin=bool(caller and caller.is_admin),
        url_with=url_with,
        badges=badges,
        versions=Versions(context),
        format_moment=lambda at: text.format_relative_datetime(at.astimezone(now.tzinfo), now.date()),
        **values,
    )


@dataclass(frozen=True, slots=True)
class EventCard:
    """What a list shows of one event."""

    event: Event
    alert: Alert | None
    at: datetime
    """The time from which its clip plays."""
    status: str | None = None

    @property
    def offset_s(self) -> float:
        return max(self.at.timestamp() - self.event.clip.start.timestamp(), 0) if self.event.clip else 0

    @property
    def url(self) -> str:
        return f"/events/{self.event.id}" + (f"#t={self.offset_s:.1f}" if self.at != self.event.start else "")

    @property
    def snapshot_url(self) -> str:
        """The snapshot's URL. It changes when the event ends, so that a page loads the final snapshot."""
        url = f"/api/events/{self.event.id}/snapshot"
        return f"{url}?ongoing" if self.event.ongoing else url

    @property
    def length(self) -> str:
        return formatting.format_length(self.event.end.timestamp() - self.event.start.timestamp())

    @property
    def labels(self) -> list[str]:
        return formatting.count_labels(track.label for track in self.event.tracks)

    @property
    def places(self) -> list[str]:
        return formatting.describe_places(self.event.tracks)


def cards_of(agent: Agent, events: Sequence[Event]) -> list[EventCard]:
    alerts = agent.browsing.alerts_of([event.id for event in events])
    return [EventCard(event, alerts.get(event.id), event.start) for event in events]


def cards_by_id(agent: Agent, ids: Sequence[int]) -> dict[int, EventCard]:
    """Returns the cards of those events that still exist."""
    return {card.event.id: card for card in cards_of(agent, [*agent.browsing.events_by_id(ids).values()])}


def cards_of_matches(agent: Agent, matches: Sequence[Match]) -> list[EventCard]:
    cards = cards_by_id(agent, [match.event_id for match in matches])
    return [
        EventCard(card.event, card.alert, match.at, match.status if isinstance(match, Evidence) else None)
        for match in matches
        if (card := cards.get(match.event_id))
    ]


@dataclass(frozen=True, slots=True)
class Badge:
    text: str
    tone: Literal["good", "plain", "bad"]


def badges(camera: CameraStatus) -> list[Badge]:
    """Describes a camera's state in a few short labels."""
    if camera.state == "watching" and camera.decoding is None:  # Only a folder is watched with no decoding.
        return [Badge("Watching a folder", "good")]
    found = [Badge(STATE_LABELS[camera.state], "good" if camera.state == "watching" else "bad")]
    if not camera.recording:
        found.append(Badge("Not recording", "bad"))
    if camera.decoding == "keyframes" and camera.state == "watching":
        found.append(Badge("Keyframes only", "plain"))
    return found
