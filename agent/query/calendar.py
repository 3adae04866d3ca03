"""Hours of the week, and the site's calendar that turns them into spans of time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from typing import Annotated, Literal

from astral import Observer, sun
from pydantic import AfterValidator, ConfigDict, Field, field_validator

from agent.errors import BadInput
from agent.schemas import Result, Timestamp
from agent.times import Span, subtract_spans
from common.text import format_time

DAY = timedelta(days=1)
MAX_DAYS = 731
"""The most days over which the same hours of each day can be selected."""
DAY_NAMES = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
NOON = time(12)
SUN_WITHOUT_LOCATION = {"sunrise": time(6), "sunset": time(18)}
_TICK = timedelta(microseconds=1)


class TimeError(BadInput):
    """A time cannot be understood or used. The message is a sentence for the owner."""


def _require_wall_clock(at: time) -> time:
    if at.tzinfo is not None:
        raise ValueError("a time of day is in the site's time zone, so it takes no offset")
    return at


WallClock = Annotated[time, AfterValidator(_require_wall_clock)]
TimeOfDay = WallClock | Literal["sunrise", "sunset"]
Hours = tuple[TimeOfDay, TimeOfDay]
"""A start and an end. Hours that pass midnight belong to the day on which they start."""
Weekday = Annotated[int, Field(ge=0, le=6)]
Weekdays = Annotated[
    tuple[Weekday, ...], Field(max_length=7), AfterValidator(lambda days: tuple(sorted(set(days))))
]


class WeeklyHours(Result):
    """Some hours on some days of the week. No hours means all day, and no weekdays means every day."""

    model_config = ConfigDict(extra="forbid")

    hours: Hours | None = None
    weekdays: Weekdays = ()

    def __str__(self) -> str:
        return f"{format_hours(self.hours)}, {format_weekdays(self.weekdays)}"


class Period(Result):
    """One continuous stretch of time."""

    model_config = ConfigDict(extra="forbid")

    start: Timestamp | None = None
    """None for the start of the footage."""
    end: Timestamp | None = None
    """None for the present."""
    whole_days: bool = False
    """If true, hours that pass midnight begin on its first day, and run on past the end of its last day."""

    @field_validator("start", "end")
    @classmethod
    def _check_year(cls, at: datetime | None) -> datetime | None:
        # Adding days to a date at either end of Python's range would overflow.
        if at and not 100 <= at.year <= 9000:
            raise ValueError(f"the year {at.year} is out of range")
        return at


@dataclass(frozen=True, slots=True)
class Location:
    latitude: float
    longitude: float


@dataclass(frozen=True, slots=True)
class Calendar:
    """What the site's times depend on: its time zone, its location and its opening hours."""

    zone: tzinfo
    location: Location | None = None
    opening_hours: tuple[WeeklyHours, ...] = ()

    def spans(self, weekly: Iterable[WeeklyHours], window: Span, *, whole_days: bool = False) -> list[Span]:
        """Returns the parts of the window that are in any of the weekly hours, sorted and joined.

        `whole_days` is as in `Period`, so the last span can then end after the window.
        """
        first, last = (at.astimezone(self.zone).date() for at in (window.start, window.end - _TICK))
        if (last - first).days >= MAX_DAYS:
            raise TimeError("I can look at the same hours of each day for up to two years.")
        days = [first + n * DAY for n in range(0 if whole_days else -1, (last - first).days + 1)]
        found = [span for each in weekly for span in self._on_days(each, days)]
        return subtract_spans(Span(window.start, window.end + 2 * DAY) if whole_days else window, found, ())

    def contains(self, weekly: Iterable[WeeklyHours], moment: datetime) -> bool:
        return bool(self.spans(weekly, Span(moment, moment + _TICK)))

    def moment(self, day: date, at: TimeOfDay, *, is_end: bool = False) -> datetime:
        """Returns the moment of a time of day, in UTC."""
        if isinstance(at, str):
            if self.location:
                return _sun_event(at, self.location, local_to_utc(day, DAY / 2, self.zone))
            at = SUN_WITHOUT_LOCATION[at]
        return local_to_utc(day, since_midnight(at), self.zone, is_end=is_end)

    def _on_days(self, weekly: WeeklyHours, days: Iterable[date]) -> Iterator[Span]:
        start, end = weekly.hours or (time(), time())
        days_later = DAY if passes_midnight((start, end)) else 0 * DAY
        for day in days:
            if not weekly.weekdays or day.weekday() in weekly.weekdays:
                yield Span(self.moment(day, start), self.moment(day + days_later, end, is_end=True))


def passes_midnight(hours: Hours) -> bool:
    """Whether the hours end on the next day.

    This must not change with the season: "sunset to 22:00" is empty when the sun sets later than 22:00.
    """
    match hours:
        case (time() as start, time() as end):
            return end <= start
        case ("sunset", time() as end):
            return end < NOON
        case ("sunrise", time() as end):
            return end < time(4)
        case (time() as start, "sunrise"):
            return start >= NOON
        case (time(), "sunset") | ("sunrise", "sunset"):
            return False
    return True


def _sun_event(event: Literal["sunrise", "sunset"], location: Location, noon: datetime) -> datetime:
    # In solar time the sun sets before midnight, even where the clocks say that it sets after.
    solar_zone = timezone(timedelta(minutes=round(4 * location.longitude)))
    observer, day = Observer(location.latitude, location.longitude), noon.astimezone(solar_zone).date()
    try:
        at = (sun.sunrise if event == "sunrise" else sun.sunset)(observer, day, solar_zone)
    except ValueError:  # The sun stays up all day, or stays down.
        at = datetime.combine(day, NOON, solar_zone)
        if sun.elevation(observer, at - DAY / 2) > -sun.elevation(observer, at):
            at += DAY / 2 if event == "sunset" else -DAY / 2
    return at.astimezone(UTC).replace(second=0, microsecond=0)


def since_midnight(at: time) -> timedelta:
    return timedelta(hours=at.hour, minutes=at.minute, seconds=at.second)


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


def period_of_days(first: date, count: int, zone: tzinfo) -> Period:
    start, end = (local_to_utc(first, n * DAY, zone).astimezone(UTC) for n in (0, count))
    return Period(start=start, end=end, whole_days=True)


def format_hours(hours: Hours | None) -> str:
    if hours is None:
        return "all day"
    return " to ".join(at if isinstance(at, str) else format_time(at) for at in hours)


def format_weekdays(weekdays: Iterable[int]) -> str:
    names = [DAY_NAMES[day] for day in weekdays]
    return f"on {', '.join(names)}" if names else "every day"
