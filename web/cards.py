"""Turns events into what a card shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime, tzinfo
from itertools import groupby

from agent.results import Event
from web.wording import count_labels, length, name_places


@dataclass(frozen=True, slots=True)
class Card:
    at: datetime
    time: str
    camera: str
    description: str
    labels: list[str]
    places: list[str]
    ongoing: bool
    protected: bool
    length: str
    snapshot_url: str
    clip_url: str | None


@dataclass(frozen=True, slots=True)
class Day:
    title: str
    cards: list[Card]


def cards_by_day(events: Sequence[Event], zone: tzinfo, now: datetime) -> list[Day]:
    cards = [_card(event, event.start.astimezone(zone), "%H:%M:%S") for event in events]
    today = now.astimezone(zone).date()
    return [Day(_title(day, today), list(same)) for day, same in groupby(cards, lambda card: card.at.date())]


def card_at_moment(event: Event, moment: datetime, zone: tzinfo) -> Card:
    """For a search result, which has no day above it and starts playing where it matches."""
    return _card(event, moment.astimezone(zone), "%a %d %b %Y, %H:%M:%S")


def _card(event: Event, at: datetime, time_format: str) -> Card:
    clip_url = None
    if event.clip:
        offset_s = max(at.timestamp() - event.clip.start.timestamp(), 0)
        clip_url = f"/events/{event.id}/clip#t={offset_s:.1f}"
    return Card(
        at=at,
        time=at.strftime(time_format),
        camera=event.camera,
        description=event.description,
        labels=count_labels(track.label for track in event.tracks),
        places=name_places(event.tracks),
        ongoing=event.ongoing,
        protected=event.protected,
        length=length(event.end.timestamp() - event.start.timestamp()),
        snapshot_url=f"/events/{event.id}/snapshot",
        clip_url=clip_url,
    )


def _title(day: date, today: date) -> str:
    return {0: "Today", 1: "Yesterday"}.get((today - day).days, f"{day:%A} {day.day} {day:%B %Y}")
