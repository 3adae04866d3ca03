"""A parsed time (some days, and optionally some hours of each), and the words for times."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo

from agent.times import Span, subtract_spans
from common.text import format_datetime, format_time

DAY = timedelta(days=1)
MAX_DAYS = 731
"""The most days over which the same hours of each day can be selected."""
_TICK = timedelta(microseconds=1)


class TimeParseError(Exception):
    """A time cannot be understood or used. The message is a sentence for the owner."""


@dataclass(frozen=True, slots=True)
class TimeRange:
    start: datetime | None
    """None for the start of the footage."""
    end: datetime | None
    """None for the present."""
    is_whole_days: bool = False
    """If true, the night of its last day continues past its end."""


@dataclass(frozen=True, slots=True)
class HourRange:
    """Wall-clock hours after a day's midnight. The early hours of the following night are 24 to 30."""

    start: timedelta
    end: timedelta

    @classmethod
    def of(cls, start: float, end: float) -> "HourRange":
        return cls(timedelta(hours=start), timedelta(hours=end))


@dataclass(frozen=True, slots=True)
class TimeFilter:
    """Time ranges, optionally limited to some hours and weekdays."""

    stretches: tuple[TimeRange, ...] = ()
    """If empty, all the footage."""
    hours: HourRange | None = None
    weekdays: tuple[int, ...] = ()

    def spans(self, footage: Span | None, now: datetime, zone: tzinfo) -> list[Span]:
        """Returns sorted spans that do not overlap. None goes past `now`, unless all footage is selected."""
        found: list[Span] = []
        for stretch in self.stretches or (TimeRange(None, footage.end if footage else None),):
            if start := stretch.start or (footage and footage.start):
                end = min(stretch.end or now, now) if self.stretches else stretch.end or now
                last = now if stretch.is_whole_days else end
                parts = self._daily(Span(start, end), stretch.is_whole_days, zone)
                found += subtract_spans(Span(start, last), parts, ())
        return subtract_spans(Span(min(found).start, max(s.end for s in found)), found, ()) if found else []

    def _daily(self, span: Span, is_whole: bool, zone: tzinfo) -> Iterator[Span]:
        if not (self.hours or self.weekdays):
            yield span
            return
        hours = self.hours or HourRange.of(0, 24)
        first, last = span.start.astimezone(zone).date(), (span.end - _TICK).astimezone(zone).date()
        if (last - first).days >= MAX_DAYS:
            raise TimeParseError("I can look at the same hours of each day for up to two years.")
        for day in (first + n * DAY for n in range(0 if is_whole else -1, (last - first).days + 1)):
            if not self.weekdays or day.weekday() in self.weekdays:
                yield Span(
                    local_to_utc(day, hours.start, zone), local_to_utc(day, hours.end, zone, is_end=True)
                )


def local_to_utc(day: date, clock: timedelta, zone: tzinfo, *, is_end: bool = False) -> datetime:
    """Converts a wall-clock time on a day to UTC.

    A time that daylight saving skips becomes the moment of the change. A repeated time is its first
    occurrence, or its second if it ends a range.
    """
    wall = datetime.combine(day, time()) + clock
    while wall.replace(tzinfo=zone).astimezone(UTC).astimezone(zone).replace(tzinfo=None) != wall:
        wall += timedelta(minutes=1)
    first = wall.replace(tzinfo=zone).astimezone(UTC)
    return (
        max(first, (wall - _TICK).replace(tzinfo=zone, fold=1).astimezone(UTC) + _TICK) if is_end else first
    )


def whole_days(first: date, count: int, zone: tzinfo) -> TimeRange:
    return TimeRange(
        local_to_utc(first, 0 * DAY, zone), local_to_utc(first, count * DAY, zone), is_whole_days=True
    )


def _numbered(*spellings: str, first: int) -> dict[str, int]:
    return {name: number for number, names in enumerate(spellings, first) for name in names.split()}


WEEKDAYS = _numbered(
    *("monday mon", "tuesday tues tue", "wednesday weds wed", "thursday thurs thur thu", "friday fri"),
    *("saturday", "sunday"),
    first=0,
)
DAYS_OF_WORD = {"weekday": (0, 1, 2, 3, 4), "weekend": (5, 6)} | {name: (n,) for name, n in WEEKDAYS.items()}
MONTHS = _numbered(
    *("january jan", "february feb", "march mar", "april apr", "may", "june jun", "july jul", "august aug"),
    *("september sept sep", "october oct", "november nov", "december dec"),
    first=1,
)
NUMBERS = _numbered(
    *("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    first=1,
)
AMOUNTS = NUMBERS | {"a": 1, "an": 1, "couple": 2, "few": 3, "several": 5, "fourteen": 14, "fifteen": 15}
AMOUNTS |= {"twenty": 20, "twenty four": 24, "thirty": 30, "forty": 40, "forty five": 45, "forty eight": 48}
AMOUNTS |= {"fifty": 50, "sixty": 60, "ninety": 90}
UNITS = {
    **dict.fromkeys(("second", "sec"), timedelta(seconds=1)),
    **dict.fromkeys(("minute", "min", "m"), timedelta(minutes=1)),
    **dict.fromkeys(("hour", "hr", "h"), timedelta(hours=1)),
    **dict.fromkeys(("day", "d"), timedelta(days=1)),
    **dict.fromkeys(("week", "wk"), timedelta(weeks=1)),
    "fortnight": timedelta(weeks=2),
    "month": timedelta(days=30),
    "year": timedelta(days=365),
}
NIGHT = HourRange.of(18, 30)
DAY_PARTS = {
    "morning": HourRange.of(0, 12),
    "early morning": HourRange.of(0, 8),
    "late morning": HourRange.of(10, 12),
    "afternoon": HourRange.of(12, 18),
    "early afternoon": HourRange.of(12, 15),
    "late afternoon": HourRange.of(15, 18),
    "evening": HourRange.of(18, 24),
    "early evening": HourRange.of(17, 20),
    "late evening": HourRange.of(21, 24),
    "night": NIGHT,
    "late night": HourRange.of(22, 30),
    "middle of the night": HourRange.of(24, 29),
}
LOOSE_DAY_PARTS = {
    **dict.fromkeys(("lunchtime", "lunch time", "lunch"), HourRange.of(11.5, 14)),
    **dict.fromkeys(("dinnertime", "dinner time", "dinner"), HourRange.of(18, 20.5)),
    **dict.fromkeys(("breakfast time", "breakfast"), HourRange.of(6.5, 9)),
    **dict.fromkeys(("dawn", "sunrise"), HourRange.of(5, 8)),
    **dict.fromkeys(("dusk", "sunset"), HourRange.of(17, 21)),
    **dict.fromkeys(("daytime", "daylight", "during the day"), HourRange.of(6, 18)),
    **dict.fromkeys(("after dark", "after hours", "out of hours", "nighttime", "night time"), NIGHT),
    **dict.fromkeys(("early hours", "small hours"), HourRange.of(0, 5)),
    **dict.fromkeys(
        ("business hours", "office hours", "working hours", "opening hours"), HourRange.of(9, 17)
    ),
}
"""People differ on these, so an answer says how it took them."""


def format_local(at: datetime, zone: tzinfo) -> str:
    """Formats a date and time in a zone, with seconds only if they are not zero."""
    return format_datetime(at.astimezone(zone), seconds=bool(at.second))


def format_span(span: Span, zone: tzinfo) -> str:
    """Formats a span, such as "from Tue 3 Mar 2026 14:05 to 15:00 CET"."""
    start, end = span.start.astimezone(zone), span.end.astimezone(zone)
    first = format_datetime(start, seconds=bool(start.second), zone=start.utcoffset() != end.utcoffset())
    last = (
        format_time(end, seconds=bool(end.second)) if start.date() == end.date() else format_local(end, zone)
    )
    return f"from {first} to {last} {end.tzname()}"
