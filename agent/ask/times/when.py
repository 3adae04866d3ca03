"""A time once it is understood: some days, and perhaps only some hours of each."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo

from agent.spans import Span, without

DAY = timedelta(days=1)
MOST_DAYS = 731
"""For a daily window."""
_TICK = timedelta(microseconds=1)


class BadTime(Exception):
    """The message is a sentence for whoever asked."""


@dataclass(frozen=True, slots=True)
class Stretch:
    start: datetime | None
    """None for the start of the footage."""
    end: datetime | None
    """None for the present."""
    is_whole_days: bool = False
    """Then its last night runs on past its end."""


@dataclass(frozen=True, slots=True)
class Hours:
    """On the wall clock, after a day's midnight. The small hours of its night are 24 to 30."""

    start: timedelta
    end: timedelta

    @classmethod
    def of(cls, start: float, end: float) -> "Hours":
        return cls(timedelta(hours=start), timedelta(hours=end))


@dataclass(frozen=True, slots=True)
class When:
    stretches: tuple[Stretch, ...] = ()
    """With none, all the footage."""
    hours: Hours | None = None
    weekdays: tuple[int, ...] = ()

    def spans(self, footage: Span | None, now: datetime, zone: tzinfo) -> list[Span]:
        """In order, apart from each other, and none past `now` unless it is all the footage."""
        found: list[Span] = []
        for stretch in self.stretches or (Stretch(None, footage.end if footage else None),):
            if start := stretch.start or (footage and footage.start):
                end = min(stretch.end or now, now) if self.stretches else stretch.end or now
                last = now if stretch.is_whole_days else end
                parts = self._daily(Span(start, end), stretch.is_whole_days, zone)
                found += without(Span(start, last), parts, ())
        return without(Span(min(found).start, max(s.end for s in found)), found, ()) if found else []

    def _daily(self, span: Span, is_whole: bool, zone: tzinfo) -> Iterator[Span]:
        if not (self.hours or self.weekdays):
            yield span
            return
        hours = self.hours or Hours.of(0, 24)
        first, last = span.start.astimezone(zone).date(), (span.end - _TICK).astimezone(zone).date()
        if (last - first).days >= MOST_DAYS:
            raise BadTime("I can look at the same hours of each day for up to two years.")
        for day in (first + n * DAY for n in range(0 if is_whole else -1, (last - first).days + 1)):
            if not self.weekdays or day.weekday() in self.weekdays:
                yield Span(instant(day, hours.start, zone), instant(day, hours.end, zone, is_end=True))


def instant(day: date, clock: timedelta, zone: tzinfo, *, is_end: bool = False) -> datetime:
    """In UTC. A time that the clocks skip is the moment of the change. A repeated one covers both."""
    wall = datetime.combine(day, time()) + clock
    while wall.replace(tzinfo=zone).astimezone(UTC).astimezone(zone).replace(tzinfo=None) != wall:
        wall += timedelta(minutes=1)
    first = wall.replace(tzinfo=zone).astimezone(UTC)
    return (
        max(first, (wall - _TICK).replace(tzinfo=zone, fold=1).astimezone(UTC) + _TICK) if is_end else first
    )


def whole_days(first: date, count: int, zone: tzinfo) -> Stretch:
    return Stretch(instant(first, 0 * DAY, zone), instant(first, count * DAY, zone), is_whole_days=True)
