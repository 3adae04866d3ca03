"""What a time phrase says, before it is placed on the calendar."""

from dataclasses import dataclass
from datetime import time, timedelta
from typing import Literal

from agent.query.calendar import DAY, Hours, TimeError, format_hours, since_midnight

HOUR, MINUTE, MIDNIGHT = timedelta(hours=1), timedelta(minutes=1), timedelta()
WEEK = 7 * DAY
NIGHT_END = 6 * HOUR

SunEvent = Literal["sunrise", "sunset"]
SUN_OFFSETS: dict[SunEvent, timedelta] = {"sunrise": 6 * HOUR, "sunset": 18 * HOUR}
BoundKind = Literal["at", "around", "after", "from", "just after", "before", "until", "just before"]
DerivedKind = Literal[
    "week of",
    "weekend of",
    "first week",
    "last week",
    "day before",
    "day after",
    "day of",
    "early",
    "middle",
    "late",
    "rest",
]
CalendarUnit = Literal["day", "weekend", "week", "month", "year"]


class OpeningHoursUnknown(TimeError):
    """A rule depends on the opening hours, and none are set."""


def wall_clock(offset: timedelta) -> time:
    return time(*divmod(offset % DAY // MINUTE, 60))


@dataclass(frozen=True, slots=True)
class DayHours:
    """Wall-clock hours after a day's midnight. The early hours of the following night are 24 to 30."""

    start: timedelta
    end: timedelta
    start_sun: SunEvent | None = None
    """If set, the hours follow the sun, and `start` is only its usual time."""
    end_sun: SunEvent | None = None

    @classmethod
    def of(cls, start_h: float, end_h: float) -> "DayHours":
        return cls(start_h * HOUR, end_h * HOUR)

    @classmethod
    def from_hours(cls, hours: Hours) -> "DayHours":
        start, end = (SUN_OFFSETS[at] if isinstance(at, str) else since_midnight(at) for at in hours)
        start_sun, end_sun = (at if isinstance(at, str) else None for at in hours)
        return cls(start, end if end > start else end + DAY, start_sun, end_sun)

    @property
    def hours(self) -> Hours:
        return self.start_sun or wall_clock(self.start), self.end_sun or wall_clock(self.end)

    @property
    def days_later(self) -> int:
        """How many days after the named day they begin. It is 1 for "2am on Friday night"."""
        return self.start // DAY

    def __str__(self) -> str:
        return format_hours(self.hours)


@dataclass(frozen=True, slots=True)
class ClockTime:
    """A time of day."""

    text: str
    options: tuple[timedelta, ...]
    """What it could mean, likeliest first. It is empty for a time such as "25:00"."""
    is_explicit: bool = True
    """Whether it can only be a time of day, unlike "5"."""
    is_24_hour: bool = False
    is_rough: bool = False
    """Whether it is a time such as "3ish" or "lunch"."""
    sun: SunEvent | None = None
    is_at_night: bool = False
    """Whether "at night" came after it."""


@dataclass(frozen=True, slots=True)
class DayPart:
    """A part of the day, such as the evening."""

    name: str
    hours: DayHours
    is_loose: bool = False
    """Whether people differ on its hours, so that a note says how it was read."""
    is_daily: bool = False
    """Whether it means each day, as "at night" does, when no day is named."""
    is_repeated: bool = False
    """Whether it is plural or follows "every"."""


@dataclass(frozen=True, slots=True)
class Bound:
    """Hours that are given by one time of day."""

    how: BoundKind
    clock: ClockTime


@dataclass(frozen=True, slots=True)
class ClockRange:
    start: ClockTime
    end: ClockTime


@dataclass(frozen=True, slots=True)
class AllDay:
    means_today: bool


@dataclass(frozen=True, slots=True)
class DaysFromToday:
    offset: int
    count: int = 1


@dataclass(frozen=True, slots=True)
class Tonight:
    """Today, or yesterday until the night is over."""


@dataclass(frozen=True, slots=True)
class NamedWeekday:
    number: int
    which: Literal["", "this", "last", "next"] = ""
    weeks_later: int = 0
    week: int | None = None
    """The calendar week that it is in. This week is 0, and last week is -1."""


@dataclass(frozen=True, slots=True)
class CalendarPeriod:
    unit: CalendarUnit
    offset: int | None
    """0 for "this", -1 for "last", and None for "the"."""


@dataclass(frozen=True, slots=True)
class NamedDate:
    choices: tuple[tuple[int, int], ...]
    """Each month and day that it could mean."""
    year: int | None = None


@dataclass(frozen=True, slots=True)
class NamedMonths:
    first: int
    year: int | None = None
    count: int = 1
    is_last: bool = False


@dataclass(frozen=True, slots=True)
class Elapsed:
    """A length of time that is measured from now."""

    how: Literal["last", "next", "ago", "for"]
    length: timedelta
    unit: timedelta
    is_loose: bool = False
    shortest: timedelta | None = None
    """The first length of "2 or 3 days ago"."""


@dataclass(frozen=True, slots=True)
class Step:
    """Days that are counted from those of the previous question, as in "the day before"."""

    unit: CalendarUnit
    offset: int
    otherwise: "DayReference | None" = None
    """What it means if there was no such question."""


@dataclass(frozen=True, slots=True)
class Derived:
    """Days that are found from other days, as in "the week of 4 March" or "the day after Christmas"."""

    how: DerivedKind
    base: "DayReference"
    day: int = 1
    """The 3 of "the 3rd of last month"."""


DayReference = (
    DaysFromToday
    | Tonight
    | NamedWeekday
    | CalendarPeriod
    | NamedDate
    | NamedMonths
    | Elapsed
    | Step
    | Derived
)


@dataclass(frozen=True, slots=True)
class Days:
    """One stretch of the calendar."""

    text: str
    reference: DayReference
    part: DayPart | None = None
    """The part of the day that its words include, as those of "tonight" do."""
    preposition: str = ""


@dataclass(frozen=True, slots=True)
class Point:
    """One end of a stretch, such as "Tuesday", "Tuesday evening" or "3pm on Tuesday"."""

    days: Days | None = None
    part: DayPart | None = None
    clock: ClockTime | None = None
    side: Literal["start", "end"] | None = None
    """Set by "the start of" and "the end of"."""

    @property
    def hours(self) -> DayHours | None:
        part = self.part or (self.days.part if self.days else None)
        return part.hours if part else None


@dataclass(frozen=True, slots=True)
class Stretch:
    """One continuous period, which may be open at either end."""

    how: Literal["between", "since", "after", "before", "until", "through"]
    start: Point | None = None
    end: Point | None = None


@dataclass(frozen=True, slots=True)
class SameTime:
    """The time of the previous question, or else the present time, on other days."""

    days: Days
    is_now: bool
    is_whole_day: bool = False


@dataclass(frozen=True, slots=True)
class EachWeek:
    weekdays: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Every:
    unit: Literal["day", "week", "ever"]


@dataclass(frozen=True, slots=True)
class Opening:
    how: Literal["open", "closed", "before", "after"]


@dataclass(frozen=True, slots=True)
class Outside:
    """Says that the hours and weekdays after it are the ones to leave out."""


DatedTerm = Days | Stretch | SameTime
Term = DatedTerm | DayPart | Bound | ClockRange | AllDay | EachWeek | Every | Opening | Outside


@dataclass(frozen=True, slots=True)
class Said:
    """A term, and the words that it came from."""

    term: Term
    text: str
    is_joined: bool = False
    """Whether "and" or "or" came before it."""
