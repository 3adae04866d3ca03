"""A question: a filter, and what to compute from the events that it selects."""

from datetime import datetime
from enum import StrEnum, auto
from typing import Annotated, Literal

from pydantic import Field

from agent.query.filter import MAX_ITEMS, Filter, Text
from agent.schemas import Result

Grouping = Literal["hour", "day", "weekday", "week", "month", "camera", "zone", "label"]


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
    AVERAGE = auto()
    """The mean count for each watched `per`."""
    TYPICAL_TIME = auto()
    """The usual time of day."""
    ABSENT = auto()
    """When nothing matched: the stretches of time, or with `per` the days or cameras."""
    SUMMARISE = auto()
    NOW = auto()
    HEALTH = auto()
    INSPECT = auto()
    """A question that needs the model to look at an event's images."""
    SIMILAR = auto()


class Question(Filter):
    """A filter, and what to compute. Its JSON is public."""

    intent: Intent = Intent.LIST
    per: Grouping | None = None
    """How `count`, `busiest`, `average`, `absent` and a trend are grouped."""
    measure: Literal["objects", "events", "at_once"] = "objects"
    """What is counted. With no labels, objects are counted as events. `at_once` is the most seen together."""
    pick: Literal["most", "least", "mean", "first", "last"] | None = None
    """Which one is wanted.

    `busiest` takes `most` (the default) or `least`. `how_long` and `absent` take `most`, `least` or `mean`,
    and otherwise give the total. `typical_time` takes `first` or `last` of each day, and otherwise uses all.
    """
    versus: Filter | Literal["usual", "trend"] | None = None
    """What `compare` compares with: other events, the same hours of earlier weeks, or each earlier `per`."""
    min_total: Annotated[int, Field(ge=0, le=10**9)] = 0
    """The smallest count that makes `whether` a yes."""
    limit: Annotated[int, Field(ge=1, le=1000)] = 1
    """How many of the `first` or `last` events to show."""
    topic: Literal["cameras", "outages", "storage", "status", "mode", "rules"] = "cameras"
    """What `health` is about. Only `outages` is about the past."""
    alerts_only: bool = False
    """Whether to keep only the events that caused an alert."""
    event_ids: Annotated[tuple[Annotated[int, Field(ge=0, lt=2**63)], ...], Field(max_length=MAX_ITEMS)] = ()
    """The particular events asked about, as in "the second one"."""
    prompt: Text = ""
    """What `inspect` or `now` asks the model about an image."""
    export: bool = False
    """Whether the owner asked to keep the clip."""


class EventRef(Result):
    event_id: int
    camera: str
    start: datetime


class ConversationState(Result):
    """What a follow-up question can refer to. It is stored as JSON."""

    question: Question
    listed: tuple[EventRef, ...] = ()
    """The last list, in the order in which it was shown."""
    focus: tuple[EventRef, ...] = ()
    """The events that "he" or "it" would refer to."""
    is_cut: bool = False
    """Whether the answer had more events than it showed."""
