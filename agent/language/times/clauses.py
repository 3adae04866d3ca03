"""Groups terms into clauses, each of which is some hours on some days."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn

from agent.language.times.dates import is_bare_weekday
from agent.language.times.grammar import weekdays_between
from agent.language.times.hours import Hints, HoursSaid, nearest, options_of, range_hours, resolve_hours
from agent.language.times.lexicon import NIGHT, WEEKEND
from agent.language.times.terms import (
    HOUR,
    AllDay,
    Bound,
    CalendarPeriod,
    ClockRange,
    DatedTerm,
    DayHours,
    DayPart,
    Days,
    EachWeek,
    Every,
    NamedWeekday,
    Opening,
    Outside,
    Point,
    Said,
    Stretch,
    Term,
)
from agent.query.calendar import DAY, TimeError, WeeklyHours

_MIDDLE_OF_NIGHT = 3 * HOUR
_SHORTEST_OPENING = 3 * HOUR


@dataclass(slots=True)
class Clause:
    """Some hours on some days, such as "after 10pm on weekdays"."""

    dated: list[Said] = field(default_factory=list)
    weekdays: set[int] = field(default_factory=set)
    hours: list[HoursSaid] = field(default_factory=list)
    all_day: AllDay | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.dated or self.weekdays or self.hours or self.all_day)


@dataclass(slots=True)
class Clauses:
    """All that some phrases say. A time matches if it is in any clause of `inside`, and none of `outside`."""

    text: str
    inside: list[Clause]
    outside: list[Clause]
    every: set[str]
    opening: Opening | None = None
    opening_text: str = ""
    is_opening_joined: bool = False
    """Whether the opening hours are one of several choices, as in "after hours or on Sundays"."""

    @property
    def is_daily(self) -> bool:
        return "day" in self.every


def as_each_week(term: Term) -> EachWeek | None:
    """Returns the weekdays of "Friday", "mon to fri" or "the weekend", which can repeat each week."""
    if isinstance(term, Days) and not term.part and term.reference == CalendarPeriod("weekend", None):
        return EachWeek(WEEKEND)
    if isinstance(term, Days) and not term.part and (day := bare_weekday(Point(term))) is not None:
        return EachWeek((day,))
    if isinstance(term, Stretch) and term.start and term.end:
        first, last = bare_weekday(term.start), bare_weekday(term.end)
        has_time = any(each.part or each.clock for each in (term.start, term.end))
        if first is not None and last is not None and not has_time:
            return EachWeek(weekdays_between(first, last))
    return None


def bare_weekday(point: Point) -> int | None:
    named = point.days and point.days.reference
    return named.number if isinstance(named, NamedWeekday) and is_bare_weekday(point.days) else None


def with_weekly_days(said: Iterable[Said]) -> list[Said]:
    """Reads each "Friday" as every Friday."""
    return [replace(each, term=as_each_week(each.term) or each.term) for each in said]


def arrange(said: Sequence[Said]) -> Clauses:
    found = Clauses(" ".join(dict.fromkeys(each.text for each in said)), [Clause()], [Clause()], set())
    said = _with_opening_hours_given(_with_ends_paired(said))
    clauses, last = found.inside, None
    for index, each in enumerate(said):
        match each.term:
            case Every(unit):
                found.every.add(unit)
            case Opening(how) if found.opening and found.opening.how != how:
                if not each.is_joined or "open" in (found.opening.how, how):
                    _refuse_both(found.opening_text, each.text)
                found.opening, found.is_opening_joined = Opening("closed"), False
            case Opening():
                found.opening, found.opening_text = each.term, each.text
                found.is_opening_joined = any(other.is_joined for other in said[index : index + 2])
            case Outside():
                clauses, last = found.outside, None
            case term:
                if clauses is found.outside and (weekly := as_each_week(term)):
                    each = replace(each, term=weekly)
                if isinstance(each.term, DatedTerm):
                    clauses = found.inside
                _add(clauses, each, last)
                last = each
    found.inside = [each for each in found.inside if not each.is_empty] or [Clause()]
    found.outside = [each for each in found.outside if not each.is_empty]
    return found


def _refuse_both(first: str, second: str) -> NoReturn:
    raise TimeError(f'"{first}" and "{second}" are two different times. Put "or" between them, or give one.')


def _with_ends_paired(said: Sequence[Said]) -> list[Said]:
    """Joins "after Monday" and "before Friday" into one stretch."""
    paired: list[Said] = []
    for each in said:
        first, second = paired[-1].term if paired else None, each.term
        if isinstance(first, Stretch) and isinstance(second, Stretch) and not (first.end or second.start):
            start = first.start and replace(first.start, side="end" if first.how == "after" else None)
            end = second.end and replace(second.end, side="start" if second.how == "before" else None)
            paired[-1] = Said(Stretch("between", start, end), f"{paired[-1].text} {each.text}")
        else:
            paired.append(each)
    return paired


def _with_opening_hours_given(said: list[Said]) -> list[Said]:
    """Uses the hours that the sentence gives, as in "outside opening hours (9-6 mon to sat)"."""
    at = next((index for index, each in enumerate(said) if isinstance(each.term, Opening)), None)
    if at is None or not isinstance(opening := said[at].term, Opening):
        return said
    before, rest = said[:at], said[at + 1 :]
    hours = next((each for each in rest[:2] if isinstance(each.term, ClockRange | Bound)), None)
    if hours is None or rest[0].is_joined:
        return said
    if isinstance(hours.term, Bound):  # As in "after closing at 6".
        is_moment = opening.how in ("after", "before") and "hours" not in said[at].text
        if hours.term.how != "at" or not is_moment or hours is not rest[0]:
            return said
        bound = Bound("after" if opening.how == "after" else "before", hours.term.clock)
        return [*before, Said(bound, f"{said[at].text} {hours.text}"), *rest[1:]]
    assert isinstance(hours.term, ClockRange)
    found = range_hours(hours.term, None, Hints())
    is_at_night = (_MIDDLE_OF_NIGHT - found.start) % DAY < found.end - found.start
    if opening.how == "open" or is_at_night:
        return [*before, *rest]
    is_long = found.end - found.start >= _SHORTEST_OPENING and found.start < 17 * HOUR
    return [*before, Said(Outside(), said[at].text), *rest] if is_long or len(rest) > 1 else said


def _add(clauses: list[Clause], said: Said, last: Said | None) -> None:
    term = said.term
    if last and _begins_clause(clauses[-1], said, last):
        clauses.append(Clause())
    clause = clauses[-1]
    match term:
        case EachWeek(weekdays):
            clause.weekdays.update(weekdays)
        case AllDay():
            clause.all_day = term
        case DayPart() | Bound() | ClockRange():
            if said.is_joined and not clause.hours and clause.dated:
                _move_part_to_hours(clause, said)
            _add_hours(clause, said, term)
        case _:
            if clause.dated and not said.is_joined:
                _refuse_both(clause.dated[-1].text, said.text)
            clause.dated.append(said)


def _begins_clause(clause: Clause, said: Said, last: Said) -> bool:
    """Whether a term is an alternative to the clause so far, and not one more part of it."""
    term, is_days = said.term, isinstance(said.term, DatedTerm | EachWeek)
    if is_days == isinstance(last.term, DatedTerm | EachWeek):
        if is_days and said.is_joined and isinstance(term, EachWeek) != isinstance(last.term, EachWeek):
            raise TimeError(f'Of "{last.text}" and "{said.text}", only one repeats each week. Give one.')
        return said.is_joined and not is_days and (clause.all_day is not None or isinstance(term, AllDay))
    if said.is_joined:  # "Yesterday and after 6" is one time, and "weekends and after 6" is two.
        return is_days or bool(clause.hours) or not clause.dated or isinstance(term, AllDay)
    if is_days:
        return isinstance(term, EachWeek) and bool(clause.weekdays)
    return not isinstance(term, AllDay) and not _fits_last_hours(clause, term)


def _move_part_to_hours(clause: Clause, said: Said) -> None:
    """Makes "this morning and afternoon" into two parts of today."""
    last = clause.dated[-1]
    if isinstance(last.term, Days) and (part := last.term.part):
        if part.hours.end > DAY or len(clause.dated) > 1:
            raise TimeError(f'Say which day "{said.text}" is on.')
        clause.dated[-1] = replace(last, term=replace(last.term, part=None))
        clause.hours.append(HoursSaid(last.text, part))


def _fits_last_hours(clause: Clause, term: Term) -> bool:
    if not clause.hours:
        return True
    return not (clause.hours[-1].part if isinstance(term, DayPart) else clause.hours[-1].clocks)


def _add_hours(clause: Clause, said: Said, term: DayPart | Bound | ClockRange) -> None:
    new = HoursSaid(said.text, part=term) if isinstance(term, DayPart) else HoursSaid(said.text, clocks=term)
    if _runs_into_night(term) and (said.is_joined or not clause.hours):
        new = replace(new, part=replace(NIGHT, is_daily=True))
    if not clause.hours or said.is_joined:
        clause.hours.append(new)
        return
    last = clause.hours[-1]
    if _fits_last_hours(clause, term):
        clause.hours[-1] = HoursSaid(
            f"{last.text} {new.text}", last.part or new.part, last.clocks or new.clocks
        )
    elif isinstance(last.clocks, ClockRange) and isinstance(term, ClockRange):  # As in "9-12, 1-5".
        clause.hours.append(new)
    elif last.part and new.part and not last.clocks and _is_inside(last.part.hours, new.part.hours):
        pass  # The second adds nothing, as in "in the early hours in the morning".
    elif last.part and new.part and not last.clocks and _is_inside(new.part.hours, last.part.hours):
        clause.hours[-1] = new
    else:
        _refuse_both(last.text, new.text)


def _runs_into_night(term: Term) -> bool:
    """Whether it is like "after 11 at night" or "between 2 and 4 at night"."""
    if isinstance(term, ClockRange):
        return term.end.is_at_night and len(term.start.options) > 1
    return isinstance(term, Bound) and term.how in ("after", "from") and term.clock.is_at_night


def _is_inside(inner: DayHours, outer: DayHours) -> bool:
    return inner != outer and outer.start <= inner.start and inner.end <= outer.end


def hours_of(clause: Clause, within: DayHours | None, hints: Hints, notes: list[str]) -> list[DayHours]:
    """Returns each stretch of the day that a clause names, and adds a note for each doubtful one."""
    found = []
    for each in clause.hours:
        hours, note = resolve_hours(each, within, _hints_from_others(each, clause.hours) or hints)
        found.append(hours)
        notes += [note] if note else []
    return found or ([within] if within else [])


def _hints_from_others(said: HoursSaid, everything: list[HoursSaid]) -> Hints | None:
    """Chooses between am and pm in "before 6 or after 9" and in "at 3 or 4 in the morning"."""
    if not isinstance(said.clocks, Bound) or len(everything) < 2:
        return None
    options, last = options_of(said.clocks.clock), everything[-1]
    if {"before", "after"} <= {each.how for each in everything}:
        chosen = min(options) if said.how == "before" else max(options)
    elif last is not said and last.how == said.how:
        chosen = nearest(options, resolve_hours(last, None, Hints())[0]) % DAY
    else:
        return None
    return Hints(prefers=lambda at: at == chosen)


def or_all_day(hours: Sequence[DayHours]) -> Sequence[DayHours | None]:
    return hours or (None,)


def weekly_hours(hours: DayHours | None, weekdays: Iterable[int]) -> WeeklyHours:
    """Makes weekly hours. "2am on Friday nights" becomes Saturday's."""
    later = hours.days_later if hours else 0
    days = {(day + later) % 7 for day in weekdays}
    return WeeklyHours(hours=hours.hours if hours else None, weekdays=tuple(days) if len(days) < 7 else ())


def weekly_times(clauses: Iterable[Clause], hints: Hints, notes: list[str]) -> list[WeeklyHours]:
    """Returns the hours of the week that some clauses name, leaving their dates aside."""
    return [
        weekly_hours(hours, clause.weekdays)
        for clause in clauses
        for hours in or_all_day(hours_of(clause, None, hints, notes))
    ]
