"""A parsed question, and the conversation state that a follow-up question needs.

`ConversationState` and everything in it is stored as JSON, so the field names must not change.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum, auto
from typing import Literal

from agent.language.time_filter import TimeFilter
from agent.language.vocabulary import ObjectKind
from camera.names import fold
from camera.types import Label


class Intent(StrEnum):
    """The kind of a question. Each has a handler in `agent.ask.handlers`."""

    LIST = auto()
    COUNT = auto()
    WHETHER = auto()
    FIRST = auto()
    LAST = auto()
    HOW_LONG = auto()
    COMPARE = auto()
    BUSIEST = auto()
    SUMMARISE = auto()
    NOW = auto()
    HEALTH = auto()
    INSPECT = auto()
    """A question that needs the model to look at an event's images."""
    SIMILAR = auto()


@dataclass(frozen=True, slots=True)
class QuerySubject:
    """Who or what a question is about."""

    kinds: tuple[ObjectKind, ...] = ()
    """If empty, the question is about events."""
    description: str = ""
    """What only the images can show, such as "white van"."""
    name: str | None = None
    """The name that the owner gave an object, such as "our car"."""
    role: str | None = None
    """A role such as "the cleaner", which cannot be recognised."""
    ignored: str = ""
    """Words that neither tracks nor images can check."""
    needs_all: bool = False
    """Whether every kind must be seen, as in "a dog and a cat"."""

    @property
    def labels(self) -> frozenset[Label]:
        return frozenset(label for kind in self.kinds for label in kind.labels)


@dataclass(frozen=True, slots=True)
class PlaceFilter:
    cameras: tuple[str, ...] = ()
    """If empty, every camera. It includes the cameras of the zones and lines."""
    zones: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()
    direction: Literal["in", "out"] | None = None

    def has(self, camera: str) -> bool:
        return not self.cameras or fold(camera) in map(fold, self.cameras)


@dataclass(frozen=True, slots=True)
class Query:
    intent: Intent
    subject: QuerySubject = QuerySubject()
    where: PlaceFilter = PlaceFilter()
    when: TimeFilter = field(default_factory=TimeFilter)
    event_ids: tuple[int, ...] = ()
    """The specific events asked about, as in "the second one"."""
    question: str = ""
    """The question to ask the model about an image."""
    versus: Query | None = None
    per: Literal["hour", "day", "camera"] = "hour"
    least: int = 0
    """The smallest count that makes the answer yes."""
    how_few: int = 1
    """How many of the first or last events to show."""
    wants_least: bool = False
    counts_events: bool = False
    wants_export: bool = False
    notes: tuple[str, ...] = ()
    """Sentences that say how ambiguous words were read."""


@dataclass(frozen=True, slots=True)
class Unanswerable:
    reason: str
    may_be_reworded: bool = False


NOT_UNDERSTOOD = Unanswerable("I did not understand that question.", may_be_reworded=True)


@dataclass(frozen=True, slots=True)
class EventRef:
    event_id: int
    camera: str
    start: datetime


@dataclass(frozen=True, slots=True)
class ConversationState:
    query: Query
    listed: tuple[EventRef, ...] = ()
    """The last list, in the order in which it was shown."""
    focus: tuple[EventRef, ...] = ()
    """The events that "he" or "it" would refer to."""
    is_cut: bool = False
    """Whether the answer had more events than it showed."""
