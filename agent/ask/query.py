"""A question once it is understood."""

from dataclasses import dataclass
from enum import Enum, auto

from agent.spans import Span
from agent.vocabulary import Kind
from camera.labels import Label


class Intent(Enum):
    LIST = auto()
    COUNT = auto()
    WHETHER = auto()


@dataclass(frozen=True, slots=True)
class Query:
    intent: Intent
    kinds: tuple[Kind, ...] = ()
    """With none, the question is about events."""
    cameras: tuple[str, ...] = ()
    """With none, it is about every camera."""
    window: Span | None = None
    """With none, it is about all the footage."""

    @property
    def labels(self) -> frozenset[Label]:
        return frozenset(label for kind in self.kinds for label in kind.labels)


@dataclass(frozen=True, slots=True)
class Unanswerable:
    reason: str
