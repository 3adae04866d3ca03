"""Clocks, and spans of time. Code that needs the time is given a `Clock`, so that tests can set it."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo

Clock = Callable[[], datetime]
ZoneSource = Callable[[], tzinfo]
"""Returns the site's time zone, which the owner may change at any time."""

# Recorders name their files to the second, so those that follow one another seldom meet exactly.
JOIN_TOLERANCE = timedelta(seconds=1)

# MERGED
# The clock that is handed to everything that needs the time.


def system_clock() -> datetime:
    return datetime.now(UTC)


def steady_seconds() -> float:
    """Read a clock that nobody can set, and that goes on while the host sleeps.

    That is CLOCK_BOOTTIME on Linux and CLOCK_MONOTONIC on macOS. `time.monotonic` stops during sleep on both.
    """
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def from_unix(seconds: float) -> datetime:
    """To the millisecond, like every time that is taken from video."""
    return datetime.fromtimestamp(round(seconds, 3), UTC)


# MERGED
# Stretches of time, and what is left of some when others are taken away.


@dataclass(frozen=True, slots=True, order=True)
class Span:
    """From `start` up to `end`, both in UTC."""

    start: datetime
    end: datetime

    def touches(self, other: "Span", tolerance: timedelta = JOIN_TOLERANCE) -> bool:
        return self.start <= other.end + tolerance and other.start <= self.end + tolerance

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


def subtract_spans(window: Span, spans: Iterable[Span], others: Iterable[Span]) -> list[Span]:
    """The parts of the window that are in `spans` and not in `others`."""
    return uncovered(window, [*uncovered(window, spans), *others])
