"""Clocks, and spans of time. Code that needs the time is given a `Clock`, so that tests can set it."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo

Clock = Callable[[], datetime]
ZoneSource = Callable[[], tzinfo]
"""Returns the site's time zone, which the owner may change at any time."""

# Recorders name their files to the second, so consecutive files seldom meet exactly.
JOIN_TOLERANCE = timedelta(seconds=1)
SLOT = timedelta(minutes=15)
"""The hours of every time zone begin on a multiple of this."""


def system_clock() -> datetime:
    return datetime.now(UTC)


def steady_seconds() -> float:
    """Reads a clock that cannot be set, and that keeps running while the host sleeps.

    That is CLOCK_BOOTTIME on Linux and CLOCK_MONOTONIC on macOS. `time.monotonic` stops during sleep on both.
    """
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def from_unix(seconds: float) -> datetime:
    """Converts a Unix time to UTC, rounded to milliseconds like every time that comes from video."""
    return datetime.fromtimestamp(round(seconds, 3), UTC)


@dataclass(frozen=True, slots=True, order=True)
class Span:
    """The time from `start` up to `end`, both in UTC."""

    start: datetime
    end: datetime

    def touches(self, other: "Span", tolerance: timedelta = JOIN_TOLERANCE) -> bool:
        return self.start <= other.end + tolerance and other.start <= self.end + tolerance

    def joined(self, other: "Span") -> "Span":
        return Span(min(self.start, other.start), max(self.end, other.end))


def uncovered(window: Span, spans: Iterable[Span]) -> list[Span]:
    """Returns the parts of the window that are in none of the spans, in order."""
    parts, reached = [], window.start
    for span in sorted(spans):
        if span.start < min(span.end, window.end):
            if span.start > reached:
                parts.append(Span(reached, span.start))
            reached = max(reached, span.end)
    if reached < window.end:
        parts.append(Span(reached, window.end))
    return parts


def subtract_spans(window: Span, spans: Iterable[Span], others: Iterable[Span]) -> list[Span]:
    """Returns the parts of the window that are in `spans` and not in `others`, in order."""
    return uncovered(window, [*uncovered(window, spans), *others])


def intersect_spans(spans: Sequence[Span], others: Iterable[Span]) -> list[Span]:
    """Returns the parts of the sorted `spans` that are also in `others`, in order."""
    if not spans:
        return []
    window = Span(spans[0].start, spans[-1].end)
    return subtract_spans(window, spans, uncovered(window, others))


def total_seconds(spans: Iterable[Span]) -> float:
    return sum((span.end - span.start for span in spans), timedelta()).total_seconds()
