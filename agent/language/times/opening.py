"""Reads the opening hours that the owner sets."""

from dataclasses import replace

from agent.language.times.clauses import arrange, weekly_hours, with_weekly_days
from agent.language.times.grammar import parse_phrases
from agent.language.times.hours import Hints, range_hours
from agent.language.times.lexicon import split_time_words
from agent.language.times.terms import HOUR, AllDay, ClockRange, DayHours, EachWeek, Every
from agent.query.calendar import DAY, TimeError, WeeklyHours
from agent.query.filter import MAX_TEXT_CHARS

MAX_STRETCHES = 14
"""Two for each day, which allows for a lunch break."""
_SHORTEST_DAY = 2 * HOUR
_EXAMPLE = 'Write them like "mon-fri 9-17:30, sat 10am-2pm".'


def read_opening_hours(text: str) -> tuple[WeeklyHours, ...]:
    """Reads opening hours such as "mon-fri 9-17:30, sat 10am-2pm, sun closed". Raises `TimeError`."""
    if len(text) > MAX_TEXT_CHARS:
        raise TimeError(f"Opening hours can have up to {MAX_TEXT_CHARS:,} characters.")
    words, closed = _without_closed_days([word for word in split_time_words(text) if word != "open"])
    said, found = with_weekly_days(parse_phrases([words] if set(words) - {","} else [])), []
    if not said and not closed:
        return ()
    if not all(isinstance(each.term, ClockRange | EachWeek | AllDay | Every) for each in said):
        raise TimeError(f'"{text}" is not a list of days and hours. {_EXAMPLE}')
    for clause in arrange(said).inside:
        if not (clause.hours or clause.all_day):
            raise TimeError(f'"{text}" does not give the hours of each day that it names. {_EXAMPLE}')
        ranges = [each.clocks for each in clause.hours if isinstance(each.clocks, ClockRange)]
        if weekdays := (clause.weekdays or set(range(7))) - closed:
            found += [weekly_hours(hours, weekdays) for hours in map(_open_hours, ranges)] or [
                weekly_hours(None, weekdays)
            ]
    if len(found) > MAX_STRETCHES:
        raise TimeError(f"Opening hours can have up to {MAX_STRETCHES} parts.")
    return tuple(found)


def _without_closed_days(words: list[str]) -> tuple[list[str], set[int]]:
    """Takes out each part such as "sun closed", and returns the weekdays that those name."""
    kept, closed = list[str](), set[int]()
    for part in (each.split() for each in " ".join(words).split(",")):
        if "closed" not in part:
            kept += [*part, ","]
            continue
        said = with_weekly_days(parse_phrases([[word for word in part if word != "closed"] or part]))
        for each in said:
            if not isinstance(each.term, EachWeek):
                raise TimeError(f'"{" ".join(part)}" must name only whole days. {_EXAMPLE}')
            closed.update(each.term.weekdays)
    return kept, closed


def _open_hours(clocks: ClockRange) -> DayHours:
    """A shop that is open "6-10" opens in the morning, and stays open until the evening."""
    starts = clocks.start.options
    if len(starts) > 1 and min(starts) >= 6 * HOUR:
        clocks = replace(clocks, start=replace(clocks.start, options=(min(starts),)))
    hours = range_hours(clocks, None, Hints())
    is_too_short = len(clocks.end.options) > 1 and hours.end - hours.start <= _SHORTEST_DAY
    return replace(hours, end=hours.end + DAY / 2) if is_too_short and hours.end < 12 * HOUR else hours
