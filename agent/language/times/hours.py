"""Turns clock times and parts of the day into hours, and chooses between am and pm."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta

from agent.language.times.terms import (
    HOUR,
    MIDNIGHT,
    MINUTE,
    NIGHT_END,
    Bound,
    ClockRange,
    ClockTime,
    DayHours,
    DayPart,
)
from agent.query.calendar import DAY, TimeError

AT_SLACK, AROUND_SLACK = 15 * MINUTE, 30 * MINUTE
EVENING_START, EARLY_HOURS_END = 17 * HOUR, 5 * HOUR
WHOLE_DAY = DayHours(MIDNIGHT, DAY)


@dataclass(frozen=True, slots=True)
class HoursSaid:
    """One stretch of each day, as it was said: "in the evening", "after 9", or both."""

    text: str
    part: DayPart | None = None
    clocks: Bound | ClockRange | None = None

    @property
    def how(self) -> str:
        """The kind of bound, or "" if there is none."""
        return self.clocks.how if isinstance(self.clocks, Bound) else ""


@dataclass(frozen=True, slots=True)
class Hints:
    """What helps to choose between am and pm."""

    previous: DayHours | None = None
    """The hours of the previous question."""
    narrows_previous: bool = False
    """Whether "after 10" ends where the previous hours did."""
    prefers: Callable[[timedelta], bool] = lambda _: True
    """Whether a time after midnight is a likely one, such as one that has already come today."""
    runs_overnight: bool = False
    """Whether "after 11pm" goes on until the morning, as it does in a rule."""


def took(text: str, meaning: object) -> str:
    """Returns the note that says how some words were read."""
    return f'I took "{text}" to mean {meaning}.'


def options_of(clock: ClockTime) -> tuple[timedelta, ...]:
    if not clock.options:
        raise TimeError(f'I know of no such time as "{clock.text}".')
    return clock.options


def nearest(options: tuple[timedelta, ...], hours: DayHours) -> timedelta:
    """Returns the option that is in the hours or nearest to them, even on the day before or after."""
    candidates = [each % DAY + days * DAY for days in (0, 1, -1) for each in options]
    return min(candidates, key=lambda each: max(hours.start - each, each - hours.end, MIDNIGHT))


def likeliest(options: tuple[timedelta, ...], within: DayHours | None, hints: Hints) -> timedelta:
    if within:
        return nearest(options, within)
    if (hours := hints.previous) and hours.start <= (at := nearest(options, hours)) <= hours.end:
        return at
    return next(filter(hints.prefers, options), options[0])


def resolve_hours(said: HoursSaid, within: DayHours | None, hints: Hints) -> tuple[DayHours, str | None]:
    """Returns the hours, and a note if they were in doubt. `within` is a part of the day named elsewhere."""
    if said.clocks is None:
        assert said.part
        hours = said.part.hours
        night = within or (hints.previous if hints.narrows_previous else None)
        if night and night.end > DAY and hours.end <= DAY / 2:  # As in "last night in the early hours".
            hours = replace(hours, start=hours.start + DAY, end=hours.end + DAY)
        if within:
            hours = replace(hours, start=max(hours.start, within.start), end=min(hours.end, within.end))
        if hours.start >= hours.end:
            raise TimeError(f'"{said.text}" is not in the part of the day that was named.')
        return hours, took(said.text, hours) if said.part.is_loose else None
    within = said.part.hours if said.part else within
    if isinstance(said.clocks, ClockRange):
        clocks = [said.clocks.start, said.clocks.end]
        hours = range_hours(said.clocks, within, hints)
    else:
        clocks = [said.clocks.clock]
        hours = _bound_hours(said.clocks, within, hints)
    is_doubtful = all(len(each.options) > 1 for each in clocks) or any(each.is_rough for each in clocks)
    is_doubtful |= said.how in ("at", "around", "just after", "just before") or (
        said.how == "after" and hours.end == NIGHT_END
    )
    return hours, took(said.text, hours) if is_doubtful else None


def range_hours(clocks: ClockRange, within: DayHours | None, hints: Hints) -> DayHours:
    def length(start: timedelta, end: timedelta) -> timedelta:
        return (end - start) % DAY or DAY

    starts, ends = options_of(clocks.start), options_of(clocks.end)
    if len(starts) > 1 and clocks.end.is_24_hour and (min(starts) >= 6 * HOUR or ":" in clocks.start.text):
        # The 8 of "8-22:00" is on the 24-hour clock too.
        starts = (min(starts) if min(starts) >= HOUR else max(starts),)
    elif len(starts) > 1 and len(ends) == 1:
        starts = (min(starts, key=lambda start: length(start, ends[0])),)
    start = likeliest(starts, within, hints)
    end = start + min(length(start, end) for end in ends)
    return DayHours(start, end, clocks.start.sun, clocks.end.sun)


def is_overnight_range(said: HoursSaid) -> bool:
    return isinstance(said.clocks, ClockRange) and range_hours(said.clocks, None, Hints()).end > DAY


def _bound_hours(bound: Bound, within: DayHours | None, hints: Hints) -> DayHours:
    options = options_of(bound.clock)
    if bound.how == "before" and hints.runs_overnight and min(options) >= NIGHT_END:
        options = tuple(sorted(options))  # "Before 6" is the morning, to someone who watches at night.
    moment = likeliest(
        tuple(sorted(options, reverse=True)) if bound.how == "after" else options, within, hints
    )
    if not within and hints.narrows_previous and hints.previous:
        within = hints.previous if hints.previous.start < moment < hints.previous.end else None
    if bound.how in ("after", "from"):
        return _after(moment, bound.clock, within, hints)
    if bound.how in ("before", "until"):
        end, day = moment or DAY, within if within and within.start < (moment or DAY) else WHOLE_DAY
        return DayHours(max(day.start, end - DAY), end, day.start_sun, bound.clock.sun)
    slack = AT_SLACK if bound.how == "at" and not bound.clock.is_rough else AROUND_SLACK
    if moment == MIDNIGHT and not within:  # A day's midnight is at its end.
        moment = DAY
    start = moment if bound.how == "just after" else moment - slack
    return DayHours(start, moment if bound.how == "just before" else moment + slack)


def _after(start: timedelta, clock: ClockTime, within: DayHours | None, hints: Hints) -> DayHours:
    midnight, at = start // DAY * DAY, start % DAY
    if within and within.end > start:
        return DayHours(start, within.end, clock.sun, within.end_sun)
    if clock.sun == "sunset":
        return DayHours(start, midnight + DAY + NIGHT_END, "sunset", "sunrise")
    if not at or (hints.runs_overnight and at < EARLY_HOURS_END):  # "After midnight" is not the whole day.
        return DayHours(start, midnight + NIGHT_END)
    is_all_night = (hints.runs_overnight or clock.is_rough) and at >= EVENING_START
    return DayHours(start, midnight + DAY + (NIGHT_END if is_all_night else MIDNIGHT), clock.sun)
