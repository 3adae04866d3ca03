"""Reads the opening hours that the owner sets."""

from dataclasses import replace

from agent.language.times.clauses import Clause, arrange, or_all_day, weekly_hours, with_weekly_days
from agent.language.times.grammar import parse_phrases
from agent.language.times.hours import Hints, range_hours
from agent.language.times.lexicon import split_time_words
from agent.language.times.terms import (
    HOUR,
    MINUTE,
    AllDay,
    ClockRange,
    DayHours,
    Days,
    EachWeek,
    Elapsed,
    Every,
    Said,
)
from agent.query.calendar import DAY, TimeError, WeeklyHours
from agent.query.filter import MAX_TEXT_CHARS

MAX_STRETCHES = 14
"""Two for each day, which allows for a lunch break."""
_EARLIEST_OPENING = 6 * HOUR
_EXAMPLE = 'Write them like "mon-fri 9-17:30, sat 10am-2pm".'


def read_opening_hours(text: str) -> tuple[WeeklyHours, ...]:
    """Reads opening hours such as "mon-fri 9-17:30, sat 10am-2pm, sun closed". Raises `TimeError`."""
    if len(text) > MAX_TEXT_CHARS:
        raise TimeError(f"Opening hours can have up to {MAX_TEXT_CHARS:,} characters.")
    parts, closed = _without_closed_days([word for word in split_time_words(text) if word != "open"])
    clauses = [clause for group in _grouped(parts) for clause in _clauses(group, text)]
    if closed and not clauses:
        raise TimeError(f'"{text}" gives no hours. {_EXAMPLE}')
    other_days = set(range(7)).difference(*(each.weekdays for each in clauses))
    found = [
        weekly_hours(hours, weekdays)
        for clause in clauses
        if (weekdays := (clause.weekdays or other_days) - closed)
        for hours in or_all_day(_open_hours(clause))
    ]
    if len(found) > MAX_STRETCHES:
        raise TimeError(f"Opening hours can have up to {MAX_STRETCHES} parts.")
    return tuple(found)


def _grouped(parts: list[list[str]]) -> list[list[Said]]:
    """Joins the parts between commas that belong together, as those of "mon, wed 9-12, 1-5" do."""
    groups = list[list[Said]]()
    for said in (with_weekly_days(map(_with_all_day, parse_phrases([part]))) for part in parts):
        is_complete = any(map(_is_hours, said)) and not all(map(_is_hours, said))
        if not groups or (is_complete and any(map(_is_hours, groups[-1]))):
            groups.append([])
        groups[-1] += said
    return groups


def _with_all_day(said: Said) -> Said:
    """Reads "24 hours" as all day."""
    named = said.term.reference if isinstance(said.term, Days) else None
    return replace(said, term=AllDay(means_today=False)) if named == Elapsed("for", DAY, HOUR) else said


def _is_hours(said: Said) -> bool:
    return isinstance(said.term, ClockRange | AllDay)


def _clauses(said: list[Said], text: str) -> list[Clause]:
    if not all(_is_hours(each) or isinstance(each.term, EachWeek | Every) for each in said):
        raise TimeError(f'"{text}" is not a list of days and hours. {_EXAMPLE}')
    clauses = arrange(said).inside
    if not all(bool(each.hours) != bool(each.all_day) for each in clauses):
        raise TimeError(f'"{text}" does not give the hours of each day that it names. {_EXAMPLE}')
    return clauses


def _without_closed_days(words: list[str]) -> tuple[list[list[str]], set[int]]:
    """Splits the words at commas. Returns the parts, and the weekdays of those such as "sun closed"."""
    kept, closed = list[list[str]](), set[int]()
    for part in (each.split() for each in " ".join(words).split(",")):
        if "closed" not in part:
            kept += [part] if part else []
            continue
        said = with_weekly_days(parse_phrases([[word for word in part if word != "closed"] or part]))
        for each in said:
            if not isinstance(each.term, EachWeek):
                raise TimeError(f'"{" ".join(part)}" must name only whole days. {_EXAMPLE}')
            closed.update(each.term.weekdays)
    return kept, closed


def _open_hours(clause: Clause) -> list[DayHours]:
    """A shop that is open "6-10" opens in the morning and closes in the evening, unless it opens twice."""
    ranges = [each.clocks for each in clause.hours if isinstance(each.clocks, ClockRange)]
    found = list[DayHours]()
    for clocks in ranges:
        earliest = found[-1].end if found else _EARLIEST_OPENING
        hours = range_hours(clocks, None, Hints(previous=DayHours(earliest, earliest + DAY / 2 - MINUTE)))
        is_short = len(ranges) == 1 and len(clocks.end.options) > 1 and hours.end < DAY / 2
        found.append(replace(hours, end=hours.end + DAY / 2) if is_short else hours)
    return found
