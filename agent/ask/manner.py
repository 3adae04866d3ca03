"""How a question is to be taken, and what its asker hears while waiting."""

from collections.abc import Callable
from dataclasses import dataclass

from agent.results import Result, Window


class Step(Result):
    """How far an answer has come."""

    window: Window | None = None
    looks: int = 0
    """How many times the model has been shown a picture."""


@dataclass(frozen=True, slots=True)
class Manner:
    about: int | None = None
    """The event that the question is about, if it names none."""
    may_order: bool = True
    """Whether the asker may add a rule or a schedule."""
    wants_chart: bool = False
    """Whether a count also comes with figures, by hour or by day."""
    on_step: Callable[[Step], None] = lambda _: None
    """An exception that it raises cancels the question."""
