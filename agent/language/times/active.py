"""Reads when a rule is active: its hours of the week, and when it starts and expires."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, time, timedelta

from agent.language.times.clauses import (
    Clause,
    Clauses,
    arrange,
    as_each_week,
    bare_weekday,
    hours_of,
    or_all_day,
    weekly_hours,
    weekly_times,
    with_weekly_days,
)
from agent.language.times.dates import Dates
from agent.language.times.grammar import parse_phrases, weekdays_between
from agent.language.times.hours import Hints, HoursSaid, is_overnight_range, likeliest, options_of, took
from agent.language.times.lexicon import WEEKEND
from agent.language.times.reading import (
    TimeReading,
    changed,
    closed_hours,
    time_filter,
    unique_notes,
    with_opening,
)
from agent.language.times.terms import (
    HOUR,
    MIDNIGHT,
    MINUTE,
    NIGHT_END,
    WEEK,
    Bound,
    CalendarPeriod,
    ClockRange,
    DatedTerm,
    DayHours,
    DayPart,
    Days,
    DaysFromToday,
    EachWeek,
    Elapsed,
    Every,
    NamedMonths,
    NamedWeekday,
    Opening,
    OpeningHoursUnknown,
    Point,
    Said,
    Stretch,
    Term,
    Tonight,
)
from agent.query.calendar import DAY, Period, TimeError, WeeklyHours
from agent.query.filter import Filter
from agent.query.reading import ParseContext
from agent.query.rule import RuleKind
from agent.times import Span
from common.text import format_datetime

_RULE_HINTS = Hints(runs_overnight=True)
_ABSENCE_GRACE = HOUR
"""An absence alerts when its hours end, so the rule must outlive them."""


def read_active(
    phrases: Sequence[Sequence[str]], excepted: Sequence[Sequence[str]], context: ParseContext, kind: RuleKind
) -> TimeReading:
    """Reads the time phrases of a rule. Raises `TimeError` if it cannot, or if they are in the past."""
    dates = Dates(context, [], is_future=True)
    said, weekly = _split_weekly_stretches(_with_limits_found(parse_phrases(phrases), kind), dates.notes)
    said = _with_length_from_start(said, dates)
    limits = [each for each in said if _is_limit(each)]
    clauses = arrange(with_weekly_days(each for each in said if each not in limits))
    reader = _ActiveReader(clauses, dates, kind)
    times, periods = reader.read(weekly)
    for words in excepted:
        times = _without(times, with_weekly_days(parse_phrases([words])), dates)
    starts, expires = reader.lifetime(times, periods) if periods else (None, None)
    for limit in limits:
        assert isinstance(limit.term, Stretch)
        if limit.term.start:
            starts = max(filter(None, (starts, dates.stretch(limit.term, limit.text).start)))
        else:
            expires = min(filter(None, (expires, reader.expiry(limit.term, limit.text))))
    starts = starts if starts and starts > context.now else None
    if expires and expires <= (starts or context.now):
        raise TimeError(f'"{" ".join(each.text for each in said)}" is over before it begins.')
    return TimeReading(
        times,
        starts,
        expires,
        unique_notes(times, context.calendar, dates.notes),
        is_daily=clauses.is_daily,
        is_weekly="week" in clauses.every,
    )


def _is_limit(said: Said) -> bool:
    """Whether a term only says when the rule starts, or when it expires."""
    return isinstance(said.term, Stretch) and not (said.term.start and said.term.end)


def _with_limits_found(said: list[Said], kind: RuleKind) -> list[Said]:
    """Finds the terms that in a rule mean a start, an expiry or one occasion."""
    said = _with_deadline_part(said)
    terms, found, used = [each.term for each in said], list[Said](), None
    repeats = any(
        isinstance(term, Every | EachWeek) or (isinstance(term, DayPart) and term.is_daily) for term in terms
    )
    for each, following in zip(said, [*terms[1:], None], strict=False):
        term = each.term
        if term is used:
            continue
        if isinstance(term, Days):
            term = _days_in_rule(term, found[-1] if found else None, kind)
        elif isinstance(term, DayPart) and each.text.startswith("for the ") and not repeats:
            term = Days(each.text, Tonight() if term.hours.end > DAY else DaysFromToday(0), term)
        elif isinstance(term, Stretch) and term.start and term.start.clock and not term.start.days:
            term = Bound("from", term.start.clock)  # "Since 9am" is each day's.
        elif isinstance(term, Bound) and not repeats and kind != "absence":
            days = following if isinstance(following, Days) else None
            has_other_days = any(isinstance(other, DatedTerm) and other is not days for other in terms)
            if not has_other_days and (limit := _limit_at(term, days)):
                term, used = limit, days
        found.append(replace(each, term=term))
    return found


def _with_deadline_part(said: list[Said]) -> list[Said]:
    """Makes the last word of "until 7 tomorrow morning" or "through Sunday night" part of the expiry."""
    for at in range(len(said) - 1):
        before, days, part = said[at - 1].term if at else None, said[at].term, said[at + 1].term
        if (
            not (isinstance(days, Days) and isinstance(part, DayPart))
            or part.is_daily
            or said[at + 1].is_joined
        ):
            continue
        if days.preposition == "through" or (isinstance(before, Bound) and before.how == "until"):
            return [*said[:at], replace(said[at], term=replace(days, part=part)), *said[at + 2 :]]
    return said


def _days_in_rule(days: Days, before: Said | None, kind: RuleKind) -> Term:
    if days.preposition == "from":
        return Stretch("since", Point(days, days.part))
    if days.preposition in ("by", "through") and (not days.part or isinstance(days.reference, NamedWeekday)):
        return Stretch("until" if days.preposition == "by" else "through", end=Point(days, days.part))
    is_once = days.preposition == "for" or (days.preposition == "over" and kind == "mute")
    if is_once and days.reference == CalendarPeriod("weekend", None):
        return replace(days, reference=CalendarPeriod("weekend", 0))
    hours = HoursSaid("", clocks=before.term) if before and isinstance(before.term, ClockRange) else None
    if hours and is_overnight_range(hours) and days.reference == DaysFromToday(1) and not days.part:
        return replace(days, reference=DaysFromToday(0))  # "From 10pm to 6am tomorrow" begins today.
    return days


def _limit_at(bound: Bound, days: Days | None) -> Stretch | None:
    """Reads "until 5" and "until 5 on Friday" as an expiry, and "from 9 tomorrow" as a start."""
    if days and isinstance(days.reference, CalendarPeriod | NamedMonths | Elapsed):
        return None
    point = Point(days, days.part if days else None, bound.clock)
    if bound.how == "from" and days and not days.part and not as_each_week(days):
        return Stretch("since", point)
    return Stretch("until", end=point) if bound.how == "until" else None


def _with_length_from_start(said: list[Said], dates: Dates) -> list[Said]:
    """Counts the two weeks of "for two weeks starting Monday" from Monday."""
    lengths = [each for each in said if _length(each.term)]
    for each in said if lengths else ():
        term = each.term
        if isinstance(term, Bound) and term.how == "from":
            term = Stretch("since", Point(clock=term.clock))
        if isinstance(term, Stretch) and term.start and not term.end:
            start = replace(dates, notes=[]).stretch(term, each.text).start
            wait = max(start - dates.context.now, MIDNIGHT) if start else MIDNIGHT
            length = Elapsed("for", wait + _length(lengths[0].term), MINUTE)
            longer = replace(lengths[0], term=Days(lengths[0].text, length))
            return [replace(each, term=term), longer, *(x for x in said if x not in (each, lengths[0]))]
    return said


def _length(term: Term) -> timedelta:
    named = term.reference if isinstance(term, Days) else None
    return named.length if isinstance(named, Elapsed) and named.how == "for" else MIDNIGHT


def _split_weekly_stretches(said: list[Said], notes: list[str]) -> tuple[list[Said], list[WeeklyHours]]:
    """Takes out each stretch such as "from Friday 6pm to Monday 8am", which repeats each week."""
    rest, weekly = [], list[WeeklyHours]()
    for each in said:
        term = each.term
        if not (isinstance(term, Stretch) and term.start and term.end) or as_each_week(term):
            rest.append(each)
            continue
        first, last = bare_weekday(term.start), bare_weekday(term.end)
        if first is None or last is None:
            rest.append(each)
            continue
        start, end = _time_of_day(term.start, is_end=False), _time_of_day(term.end, is_end=True)
        length = ((last - first) * DAY + end - start) % WEEK or WEEK
        found = _each_day_of(first * DAY + start, first * DAY + start + length)
        notes.append(took(each.text, "; ".join(map(str, found))))
        weekly += found
    return rest, weekly


def _time_of_day(point: Point, *, is_end: bool) -> timedelta:
    hours = point.hours
    if point.clock:
        return likeliest(options_of(point.clock), hours, Hints())
    if hours:
        return hours.end if is_end else hours.start
    return DAY if is_end else MIDNIGHT


def _each_day_of(start: timedelta, end: timedelta) -> list[WeeklyHours]:
    """Cuts a stretch of the week, which is measured from the start of Monday, at each midnight."""
    by_hours = dict[DayHours, list[int]]()
    for day in range(start // DAY, -(-end // DAY)):
        hours = DayHours(max(start - day * DAY, MIDNIGHT), min(end - day * DAY, DAY))
        by_hours.setdefault(hours, []).append(day)
    return [
        weekly_hours(None if each.end - each.start == DAY else each, days) for each, days in by_hours.items()
    ]


def _require_opening_hours(text: str, context: ParseContext) -> None:
    if not context.calendar.opening_hours:
        raise OpeningHoursUnknown(
            f'"{text}" needs the opening hours, and none are set. Set them in Settings, or give them, as in '
            '"outside 9-6 mon to sat".'
        )


def _without(times: Filter, said: list[Said], dates: Dates) -> Filter:
    """Leaves out one excepted phrase."""
    clauses = arrange(said)
    if len(said) == 1 and clauses.opening:
        _require_opening_hours(clauses.text, dates.context)
        return changed(times, opening="closed" if clauses.opening.how == "open" else "open")
    if any(each.dated for each in clauses.inside):
        raise TimeError(f'A rule can leave out only times that repeat each week, and not "{clauses.text}".')
    left_out = weekly_times(clauses.inside, _RULE_HINTS, dates.notes)
    if clauses.outside or clauses.opening or WeeklyHours() in left_out:
        raise TimeError(f'I cannot leave out "{clauses.text}". Say when the rule is on.')
    return changed(times, except_times=(*times.except_times, *left_out))


def _joined_at_midnight(hours: list[DayHours]) -> list[DayHours]:
    """Makes one stretch of "before 7am or after 9pm"."""
    if len(hours) == 2:
        early, late = sorted(hours, key=lambda each: each.start)
        if not early.start and early.end < late.start and late.end >= DAY:
            return [DayHours(late.start, max(late.end, early.end + DAY), late.start_sun, early.end_sun)]
    return hours


@dataclass(frozen=True, slots=True)
class _ActiveReader:
    clauses: Clauses
    dates: Dates
    kind: RuleKind

    def read(self, weekly: list[WeeklyHours]) -> tuple[Filter, list[Period]]:
        """Returns the hours of the week, and the periods that the rule is limited to."""
        clauses, context, notes = self.clauses, self.dates.context, self.dates.notes
        periods, found = list[Period](), list(weekly)
        if weekly and any(each.hours and not each.weekdays for each in clauses.inside):
            raise TimeError(f'Say on which days "{clauses.text}" applies.')
        is_listed = sum(len(each.dated) for each in clauses.inside) > 1
        for clause in clauses.inside:
            if weekly and not (clause.hours or clause.weekdays):
                periods += [self._period(said) for said in clause.dated]
                continue
            for said in clause.dated:
                periods.append(self._period(said))
                found += self._weekly(clause, said, periods[-1] if is_listed else None)
            if not clause.dated:
                found += self._weekly(clause, None, None)
        if is_listed:
            self._require_one_week(periods)
        left_out = weekly_times(clauses.outside, Hints(), notes)
        times = time_filter(found, except_times=left_out)
        if not times.weekly_times and len(left_out) == 1 and (hours := left_out[0].hours):
            times = times if left_out[0].weekdays else time_filter([WeeklyHours(hours=(hours[1], hours[0]))])
        if clauses.opening:
            _require_opening_hours(clauses.opening_text, context)
        return with_opening(times, clauses, context.calendar, notes), periods

    def _period(self, said: Said) -> Period:
        term, dates = said.term, self.dates
        if isinstance(term, Days):
            period = dates.period(term)
        elif isinstance(term, Stretch):
            period = dates.stretch(term, said.text)
        else:
            raise TimeError(f'A rule cannot use "{said.text}". Give its hours or days.')
        if not period.end or (period.end <= dates.context.now and not (isinstance(term, Days) and term.part)):
            raise TimeError(f'"{said.text}" is in the past, and a rule watches only from now on.')
        return period

    def _weekly(self, clause: Clause, said: Said | None, listed: Period | None) -> list[WeeklyHours]:
        """Returns a clause's hours. Days that are `listed` with others are kept apart by their weekdays."""
        days = said.term if said and isinstance(said.term, Days) else None
        within, weekdays = days.part.hours if days and days.part else None, set(clause.weekdays)
        if days and isinstance(days.reference, CalendarPeriod) and days.reference.unit == "weekend":
            weekdays = weekdays or set(WEEKEND)
        elif listed and not weekdays:
            first = self.dates.first_day(listed).weekday()
            weekdays = set(weekdays_between(first, first + min(self.dates.count_days(listed) or 7, 7) - 1))
        hours = hours_of(clause, within, self._hints(clause), self.dates.notes)
        if not hours and self.clauses.opening == Opening("before") and not self.clauses.is_opening_joined:
            early = closed_hours("before", self.dates.context.calendar.opening_hours)
            hours = [early] if early else []
        joined = hours if weekdays else _joined_at_midnight(hours)
        return [weekly_hours(each, weekdays) for each in or_all_day(joined)]

    def _hints(self, clause: Clause) -> Hints:
        """A deadline such as "by 6" is in the waking day."""
        is_deadline = self.kind == "absence" and any(each.how == "before" for each in clause.hours)
        return Hints() if is_deadline else _RULE_HINTS

    def _require_one_week(self, periods: list[Period]) -> None:
        edges = [edge for each in periods for edge in (each.start, each.end) if edge]
        if max(edges) - min(edges) > WEEK + HOUR:
            raise TimeError(
                f'A rule has one start and one end, so make a rule for each of "{self.clauses.text}".'
            )

    def lifetime(self, times: Filter, periods: list[Period]) -> tuple[datetime | None, datetime]:
        """Returns when a rule that is limited to some periods starts and expires."""
        context, now = self.dates.context, self.dates.context.now
        spans = [
            span
            for period in self._shifted_for_night(periods)
            if period.start and period.end
            for span in times.weekly_spans(
                Span(period.start, period.end), context.calendar, whole_days=period.whole_days
            )
            if span.end > now
        ]
        if not spans:
            raise TimeError(f'"{self.clauses.text}" is in the past, and a rule watches only from now on.')
        start, end = min(each.start for each in spans), max(each.end for each in spans)
        if len(periods) == 1 and not periods[0].whole_days:  # As "for the next two weeks, overnight".
            end = periods[0].end or end
        is_early = start > now and (
            start - now > WEEK or times.weekly_spans(Span(now, start), context.calendar)
        )
        return start if is_early else None, end + _ABSENCE_GRACE if self.kind == "absence" else end

    def _shifted_for_night(self, periods: list[Period]) -> list[Period]:
        """Moves "tonight" on by a day if its hours all come after midnight."""
        later = {
            hours.days_later
            for clause in self.clauses.inside
            for said in clause.dated
            for within in [said.term.part.hours if isinstance(said.term, Days) and said.term.part else None]
            for hours in hours_of(clause, within, self._hints(clause), [])
        }
        return [self.dates.shifted(each, days) if days else each for each in periods for days in later or {0}]

    def expiry(self, limit: Stretch, text: str) -> datetime:
        """Returns the moment of "until tomorrow" or "until 5".

        "Until Friday" ends on Friday morning for a mute, and at the end of Friday for an alert, since a
        missed alert is worse than an unwanted one.
        """
        point, dates = limit.end, self.dates
        assert point
        if self.kind == "absence" and text.startswith(("by ", "before ")):
            raise TimeError(
                f'An absence needs a time of day, as in "by 10am", or a length, and not "{text}".'
            )
        if point.clock or point.side or not point.days or limit.how == "through":
            return dates.edge(point, is_end=True)
        named = point.days.reference
        is_inclusive = limit.how == "until" and self.kind != "mute" and named != DaysFromToday(1)
        if is_inclusive and not point.part and not isinstance(named, CalendarPeriod):
            moment = dates.edge(point, is_end=True)
        else:
            moment = self._beginning(point, dates)
            if moment <= dates.context.now:  # "Until Friday", said on a Friday.
                later = self._beginning(point, replace(dates, anchor=dates.today + DAY))
                moment = later if later > dates.context.now else dates.edge(point, is_end=True)
        dates.notes.append(
            took(text, f"until {format_datetime(moment.astimezone(dates.context.zone), year=False)}")
        )
        return moment

    def _beginning(self, point: Point, dates: Dates) -> datetime:
        """Returns when a point begins. A day begins when the night before it is over."""
        moment = dates.edge(point, is_end=False)
        is_midnight = moment.astimezone(dates.context.zone).time() == time()
        return dates.moment(dates.day_of(moment), NIGHT_END) if is_midnight else moment
