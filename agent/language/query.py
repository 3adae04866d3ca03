"""A parsed question, and the conversation state that a follow-up question needs."""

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
    """Look at stored pictures again."""
    SIMILAR = auto()


@dataclass(frozen=True, slots=True)
class QuerySubject:
    kinds: tuple[ObjectKind, ...] = ()
    """With none, the question is about events."""
    description: str = ""
    """What only a look at the pictures can tell, such as "white van"."""
    name: str | None = None
    """Of something that the owner has named."""
    role: str | None = None
    """Such as "the cleaner", whom nothing here can tell from anyone else."""
    ignored: str = ""
    """Words that neither the tracks nor a look could check."""
    needs_all: bool = False
    """As in "a dog and a cat"."""

    @property
    def labels(self) -> frozenset[Label]:
        return frozenset(label for kind in self.kinds for label in kind.labels)


@dataclass(frozen=True, slots=True)
class PlaceFilter:
    cameras: tuple[str, ...] = ()
    """With none, every camera. It includes those of the zones and lines."""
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
    """The very events that it is about, as in "the second one"."""
    question: str = ""
    """For a look at a picture."""
    versus: Query | None = None
    per: Literal["hour", "day", "camera"] = "hour"
    least: int = 0
    """How many it takes for a yes."""
    how_few: int = 1
    """Of the first, or of the last."""
    wants_least: bool = False
    counts_events: bool = False
    wants_export: bool = False
    notes: tuple[str, ...] = ()
    """Sentences on how doubtful words were taken."""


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
    """What "he" or "it" would mean."""
    is_cut: bool = False
    """Whether the answer had more events than it showed."""
