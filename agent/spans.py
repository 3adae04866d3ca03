"""Stretches of time, and what is left of some when others are taken away."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

# Recorders name their files to the second, so those that follow one another seldom meet exactly.
SEAM = timedelta(seconds=1)


@dataclass(frozen=True, slots=True, order=True)
class Span:
    """From `start` up to `end`, both in UTC."""

    start: datetime
    end: datetime

    def touches(self, other: "Span", seam: timedelta = SEAM) -> bool:
        return self.start <= other.end + seam and other.start <= self.end + seam

    def joined(self, other: "Span") -> "Span":
        return Span(min(self.start, other.start), max(self.end, other.end))


def uncovered(window: Span, spans: Iterable[Span]) -> list[Span]:
    left, reached = [], window.start
    for span in sorted(spans):
        if span.start < min(span.end, window.end):
            if span.start > reached:
                left.append(Span(reached, span.start))
            reached = max(reached, span.end)
    if reached < window.end:
        left.append(Span(reached, window.end))
    return left


def without(window: Span, spans: Iterable[Span], others: Iterable[Span]) -> list[Span]:
    """The parts of the window that are in `spans` and not in `others`."""
    return uncovered(window, [*uncovered(window, spans), *others])
