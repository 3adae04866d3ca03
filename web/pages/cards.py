"""Gathers what an event's card shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from agent.alerts.results import Alert
from agent.results import Event, Evidence, Match
from agent.service import Agent
from web import wording


@dataclass(frozen=True, slots=True)
class Card:
    event: Event
    alert: Alert | None
    at: datetime
    """The moment that it plays from."""
    status: str | None = None

    @property
    def offset_s(self) -> float:
        return max(self.at.timestamp() - self.event.clip.start.timestamp(), 0) if self.event.clip else 0

    @property
    def url(self) -> str:
        return f"/events/{self.event.id}" + (f"#t={self.offset_s:.1f}" if self.at != self.event.start else "")

    @property
    def snapshot_url(self) -> str:
        """An event's picture may be replaced until it ends."""
        return f"/api/events/{self.event.id}/snapshot" + "?ongoing" * self.event.ongoing

    @property
    def length(self) -> str:
        return wording.length(self.event.end.timestamp() - self.event.start.timestamp())

    @property
    def labels(self) -> list[str]:
        return wording.count_labels(track.label for track in self.event.tracks)

    @property
    def places(self) -> list[str]:
        return wording.name_places(self.event.tracks)


def cards_of(agent: Agent, events: Sequence[Event]) -> list[Card]:
    alerts = agent.browser.alerts_of([event.id for event in events])
    return [Card(event, alerts.get(event.id), event.start) for event in events]


def cards_by_id(agent: Agent, ids: Sequence[int]) -> dict[int, Card]:
    """Without any that have gone."""
    return {card.event.id: card for card in cards_of(agent, [*agent.browser.events_by_id(ids).values()])}


def cards_of_matches(agent: Agent, matches: Sequence[Match]) -> list[Card]:
    cards = cards_by_id(agent, [match.event_id for match in matches])
    return [
        Card(card.event, card.alert, match.at, match.status if isinstance(match, Evidence) else None)
        for match in matches
        if (card := cards.get(match.event_id))
    ]
