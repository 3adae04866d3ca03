"""The result of reading time phrases, and the parts of it that questions and rules share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, time

from pydantic import ValidationError

from agent.language.times.clauses import Clauses
from agent.language.times.hours import took
from agent.language.times.terms import DayHours
from agent.query.calendar import DAY, Calendar, Hours, Period, TimeError, WeeklyHours
from agent.query.filter import Filter

TIME_FIELDS = ("periods", "except_periods", "hours", "weekdays", "also_times", "except_times", "opening")
NO_LOCATION = "No location is set, so sunrise is taken as 06:00 and sunset as 18:00."
USUAL_OPENING_HOURS = (WeeklyHours(hours=(time(9), time(17))),)


@dataclass(frozen=True, slots=True)
class TimeReading:
    """What the time phrases of a sentence mean."""

    times: Filter
    """Only the fields in `TIME_FIELDS` are set."""
    starts: datetime | None = None
    expires: datetime | None = None
    notes: tuple[str, ...] = ()
    """Sentences that say how ambiguous words were read."""
    is_daily: bool = False
    """Whether the sentence said "every day" or "daily"."""
    is_weekly: bool = False
    """Whether it said "every week" or "weekly"."""


def time_filter(
    weekly: Sequence[WeeklyHours] = (), periods: Iterable[Period] = (), **fields: object
) -> Filter:
    """Makes a filter that matches any of the weekly hours."""
    by_hours = dict[Hours | None, set[int]]()
    for each in weekly:
        by_hours.setdefault(each.hours, set()).update(each.weekdays or range(7))
    joined = [
        WeeklyHours(hours=hours, weekdays=tuple(days) if len(days) < 7 else ())
        for hours, days in by_hours.items()
    ]
    first, *others = [WeeklyHours()] if WeeklyHours() in joined or not joined else joined
    fields |= {"hours": first.hours, "weekdays": first.weekdays, "also_times": others}
    return changed(Filter(), periods=tuple(periods), **fields)


def changed(times: Filter, **fields: object) -> Filter:
    try:
        return times.changed(**fields)
    except ValidationError as error:
        raise TimeError("That names too many separate times.") from error


def unique_notes(times: Filter, calendar: Calendar, notes: Iterable[str]) -> tuple[str, ...]:
    """Returns the notes without repeats, and with one more if the times need a location that is not set."""
    weekly = (*times.weekly_times, *times.except_times)
    needs_sun = any(isinstance(at, str) for each in weekly for at in each.hours or ())
    return tuple(dict.fromkeys([*notes, *([NO_LOCATION] if needs_sun and not calendar.location else [])]))


def closed_hours(how: str, opening_hours: Sequence[WeeklyHours]) -> DayHours | None:
    """Returns the hours of a day that can be before opening, or after closing."""
    days = [DayHours.from_hours(each.hours) for each in opening_hours if each.hours]
    if not days or how not in ("before", "after"):
        return None
    # A lunch break is neither a closing nor an opening.
    opens = max(each.start for each in days if not any(other.end <= each.start for other in days))
    closes = min(each.end for each in days if not any(each.end <= other.start for other in days))
    if how == "after":
        return DayHours(closes, opens + DAY) if opens < closes < opens + DAY else None
    return DayHours(0 * DAY, opens) if opens else None


def with_opening(times: Filter, clauses: Clauses, calendar: Calendar, notes: list[str]) -> Filter:
    """Limits the times to when the site is open or closed. With no opening hours, it assumes the usual."""
    if clauses.opening is None:
        return times
    is_open, hours = clauses.opening.how == "open", calendar.opening_hours or USUAL_OPENING_HOURS
    if not calendar.opening_hours:
        notes.append("No opening hours are set, so I took them to be 09:00 to 17:00. Set them in Settings.")
    if clauses.is_opening_joined and times.weekly_times:
        return _opening_or_days(times, clauses, hours, notes)
    if calendar.opening_hours:
        return changed(times, opening="open" if is_open else "closed")
    if is_open and not times.hours and not times.also_times:
        return changed(times, hours=hours[0].hours)
    left_out = WeeklyHours(hours=(time(17), time(9))) if is_open else hours[0]
    return changed(times, except_times=(*times.except_times, left_out))


def _opening_or_days(
    times: Filter, clauses: Clauses, hours: Sequence[WeeklyHours], notes: list[str]
) -> Filter:
    """Reads "after hours or at weekends", which no one field can hold."""
    assert clauses.opening
    if clauses.opening.how == "open":
        return time_filter([*hours, *times.weekly_times], times.periods, except_times=times.except_times)
    if any(each.hours for each in times.weekly_times):
        raise TimeError(
            f'I cannot join "{clauses.opening_text}" with other hours. Give all the hours in figures.'
        )
    whole_days = {day for each in times.weekly_times for day in each.weekdays}
    left_out = [
        WeeklyHours(hours=each.hours, weekdays=days)
        for each in hours
        if (days := tuple(set(each.weekdays or range(7)) - whole_days))
    ]
    if left_out:
        notes.append(took(clauses.text, f"any time but {'; '.join(map(str, left_out))}"))
    return time_filter((), times.periods, except_times=(*times.except_times, *left_out))
