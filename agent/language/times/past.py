"""Reads the times of a question or a search, which are in the past."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, timedelta

from agent.language.times.clauses import (
    Clause,
    Clauses,
    arrange,
    as_each_week,
    hours_of,
    or_all_day,
    weekly_hours,
    weekly_times,
    with_weekly_days,
)
from agent.language.times.dates import Dates, is_bare_weekday
from agent.language.times.grammar import parse_phrases
from agent.language.times.hours import AROUND_SLACK, Hints, HoursSaid, is_overnight_range, took
from agent.language.times.lexicon import DAYTIME, NIGHT, OVERNIGHT
from agent.language.times.reading import (
    TIME_FIELDS,
    USUAL_OPENING_HOURS,
    TimeReading,
    changed,
    closed_hours,
    time_filter,
    unique_notes,
    with_opening,
)
from agent.language.times.terms import (
    HOUR,
    WEEK,
    Bound,
    CalendarPeriod,
    ClockRange,
    ClockTime,
    DayHours,
    DayPart,
    Days,
    DaysFromToday,
    Derived,
    EachWeek,
    Elapsed,
    Every,
    NamedMonths,
    Opening,
    Point,
    Said,
    SameTime,
    Step,
    Stretch,
    Term,
)
from agent.query.calendar import DAY, Period, TimeError, WeeklyHours, since_midnight
from agent.query.filter import Filter
from agent.query.reading import ParseContext
from agent.times import Span

Phrases = Sequence[Sequence[str]]


def read_past(
    phrases: Phrases,
    excepted: Phrases,
    context: ParseContext,
    previous: Filter | None = None,
    *,
    is_follow_up: bool = False,
) -> TimeReading:
    """Reads the time phrases of a question. Raises `TimeError` if it cannot, or if they are in the future.

    `excepted` are the phrases that followed "except". If no days are named, those of the `previous` question
    are used. In a follow-up, so are its hours.
    """
    said = parse_phrases(phrases)
    reading = read_terms(said, context, previous, is_follow_up=is_follow_up)
    times, notes = reading.times, list(reading.notes)
    if said and _is_in_future(times, context):
        raise TimeError(f'"{" ".join(word for words in phrases for word in words)}" is in the future.')
    for words in excepted:
        times = _without(times, parse_phrases([words]), context, notes)
    return replace(reading, times=times, notes=unique_notes(times, context.calendar, notes))


def read_terms(
    said: Sequence[Said], context: ParseContext, previous: Filter | None = None, *, is_follow_up: bool = False
) -> TimeReading:
    before = previous and Filter(**{name: getattr(previous, name) for name in TIME_FIELDS})
    if not said:
        return TimeReading(before or Filter())
    clauses, notes = arrange(_with_repeats_found(_as_of_the_past(said, context))), list[str]()
    dates = Dates(context, notes, previous=before.periods if before else ())
    times = _PastReader(clauses, dates, before, is_follow_up).read()
    return TimeReading(
        times,
        notes=unique_notes(times, context.calendar, notes),
        is_daily=clauses.is_daily,
        is_weekly="week" in clauses.every,
    )


def _as_of_the_past(said: Sequence[Said], context: ParseContext) -> list[Said]:
    """Settles "today since 10", "just now, in the last 10 minutes", and "this night" asked by day."""
    days = [each for each in said if isinstance(each.term, Days)]
    is_daytime = (
        DAYTIME.hours.start <= since_midnight(context.now.astimezone(context.zone).time()) < DAYTIME.hours.end
    )
    found = []
    for each in said:
        match each.term:
            case Stretch("since", Point(None, None, ClockTime() as clock), None) if days:
                found.append(replace(each, term=Bound("from", clock)))
            case Days(reference=Elapsed(is_loose=True)) if each is not days[-1] and not days[-1].is_joined:
                continue
            case Days(reference=named) if (
                named == DaysFromToday(0) and not each.is_joined and _is_night_since_yesterday(found)
            ):
                continue
            case Days() as term if is_daytime and each.text.endswith("this night"):
                found.append(replace(each, term=replace(term, reference=DaysFromToday(-1))))
            case _:
                found.append(each)
    return found


def _is_night_since_yesterday(said: Sequence[Said]) -> bool:
    """Whether it is the start of "yesterday from 8pm until 6 this morning", whose end adds nothing."""
    match [each.term for each in said]:
        case [Days(reference=named), ClockRange() as clocks] if named == DaysFromToday(-1):
            return is_overnight_range(HoursSaid("", clocks=clocks))
    return False


def _with_repeats_found(said: Sequence[Said]) -> list[Said]:
    """Reads "Monday" as each Monday in "Monday mornings", "Monday and weekends" or "Monday last month"."""
    has_stretch = any(isinstance(each.term, Stretch) for each in said)
    for each, following in zip(said, [*said[1:], None], strict=True):
        term = each.term
        is_listed = each.is_joined or (following is not None and following.is_joined)
        if (
            isinstance(term, EachWeek)
            or (isinstance(term, Every) and term.unit != "ever" and not has_stretch)
            or (isinstance(term, DayPart) and term.is_repeated)
            or (_is_several_days(term) and not as_each_week(term) and not is_listed)
        ):
            return with_weekly_days(said)
    return list(said)


def _is_several_days(term: Term) -> bool:
    if not isinstance(term, Days):
        return isinstance(term, Stretch)
    match term.reference:
        case Elapsed(length=length):
            return length > DAY
        case DaysFromToday(count=count):
            return count > 1
        case Step(unit=unit):
            return unit != "day"
        case Derived(how=how):
            return "day" not in how
    return isinstance(term.reference, CalendarPeriod | NamedMonths)


def _is_in_future(times: Filter, context: ParseContext) -> bool:
    starts, now = [each.start for each in times.periods], context.now
    if not starts or not all(start and start > now - 8 * DAY for start in starts):
        return False
    if all(start and start > now for start in starts):
        return True
    positive = time_filter(times.weekly_times, times.periods)
    has_begun, will_begin = (
        positive.spans(None, at, context.calendar) for at in (now + timedelta(seconds=1), now + WEEK)
    )
    return bool(will_begin) and not has_begun


def _without(times: Filter, said: list[Said], context: ParseContext, notes: list[str]) -> Filter:
    """Leaves out one excepted phrase."""
    said = with_weekly_days(said)
    if len(said) == 1 and isinstance(opening := said[0].term, Opening):
        clauses = arrange([replace(said[0], term=Opening("closed" if opening.how == "open" else "open"))])
        return with_opening(times, clauses, context.calendar, notes)
    clauses = arrange(said)
    if not any(each.dated for each in clauses.inside):
        left_out = weekly_times(clauses.inside, Hints(), notes)
        if clauses.outside or clauses.opening or WeeklyHours() in left_out:
            raise TimeError(f'I cannot leave out "{clauses.text}". Say which times to look at.')
        return changed(times, except_times=(*times.except_times, *left_out))
    reading = read_terms(said, context)
    notes += reading.notes
    periods = _plain_periods(reading.times, context) if reading.times.is_weekly else reading.times.periods
    return changed(times, except_periods=(*times.except_periods, *periods))


def _plain_periods(times: Filter, context: ParseContext) -> list[Period]:
    if not times.periods or not all(each.start for each in times.periods):
        raise TimeError('Say from which day to look, as in "since 1 March".')
    return [
        Period(start=each.start, end=each.end) for each in times.spans(None, context.now, context.calendar)
    ]


def _ends_this_morning(clause: Clause, days: Days) -> bool:
    """Whether it is like "from 10pm to 6am today", which began yesterday unless it is now past 10pm."""
    return days.reference == DaysFromToday(0) and not days.part and any(map(is_overnight_range, clause.hours))


def _is_each_day(hours: HoursSaid) -> bool:
    """Whether it is like "at night". "Between 1 and 5 at night" is the latest such hours."""
    part = hours.part
    return (
        part is not None and part.is_daily and (part.is_repeated or not isinstance(hours.clocks, ClockRange))
    )


@dataclass(frozen=True, slots=True)
class _Piece:
    """Some hours on some weekdays of one period. With no period, it is all the footage."""

    period: Period | None
    hours: DayHours | None
    weekdays: frozenset[int]


@dataclass(frozen=True, slots=True)
class _PastReader:
    clauses: Clauses
    dates: Dates
    previous: Filter | None
    is_follow_up: bool

    def read(self) -> Filter:
        clauses, context, notes = self.clauses, self.dates.context, self.dates.notes
        dated = [each.dated for each in clauses.inside if each.dated]
        shared = dated[0] if len(dated) == 1 else []
        has_hours = any(each.hours or each.weekdays for each in clauses.inside)
        if len(shared) == 1 and isinstance(term := shared[0].term, SameTime) and not has_hours:
            return self._same_time(term, shared[0].text)
        pieces = [piece for each in clauses.inside for piece in self._pieces(each, each.dated or shared)]
        times = self._joined(pieces)
        if clauses.outside:
            times = changed(times, except_times=weekly_times(clauses.outside, Hints(), notes))
        times = with_opening(times, clauses, context.calendar, notes)
        return self._with_previous_hours(times, shared) if self.previous else times

    def _pieces(self, clause: Clause, dated: list[Said]) -> list[_Piece]:
        pieces = []
        for said in dated:
            term = said.term
            if isinstance(term, Stretch):
                pieces += self._on_period(clause, self.dates.stretch(term, said.text), None, None)
            elif isinstance(term, Days):
                step = WEEK if len(dated) == 1 and is_bare_weekday(term) else None
                step = DAY if _ends_this_morning(clause, term) else step
                pieces += self._on_period(clause, self.dates.period(term), term, step)
            elif isinstance(term, SameTime) and term.is_whole_day:
                pieces += self._on_period(clause, self._same_time(term, said.text).periods[0], None, None)
            else:
                raise TimeError(f'"{said.text}" is already a time, so it cannot be joined with another.')
        if dated:
            return pieces
        periods, step = self._unnamed_periods(clause)
        return [piece for period in periods for piece in self._on_period(clause, period, None, step)]

    def _unnamed_periods(self, clause: Clause) -> tuple[Sequence[Period | None], timedelta | None]:
        """Returns the periods of a clause that names no days, and how far back to go if it has not begun."""
        clauses, today = self.clauses, self.dates.whole_days(self.dates.today)
        parts = [each.part for each in clause.hours if each.part]
        is_plain = not any(each.hours or each.weekdays for each in clauses.inside) and not (
            clauses.outside or clauses.opening
        )
        if "ever" in clauses.every or (clauses.every and not self.is_follow_up):
            return [Period() if is_plain else None], None
        has_weekdays = any(each.weekdays for each in clauses.inside)
        if self.previous and (self.is_follow_up or OVERNIGHT not in parts):
            periods = self.previous.periods
            is_one_day = len(periods) == 1 and self.dates.count_days(periods[0]) == 1
            if periods and not (is_one_day and (has_weekdays or any(each.is_repeated for each in parts))):
                return periods, DAY if periods == (today,) and not self.is_follow_up else None
            if self.is_follow_up:
                return [None], None
        is_repeated = has_weekdays or any(map(_is_each_day, clause.hours))
        if clause.all_day and clause.all_day.means_today and not is_repeated:
            return [today], None
        if clauses.opening == Opening("open") and not (is_repeated or clauses.every):
            return [self._last_open_day()], None
        if is_repeated or clauses.every or not clause.hours:
            return [Period() if is_plain else None], None
        has_clocks = any(each.clocks for each in clause.hours) and OVERNIGHT not in parts
        if not has_clocks and any(each.hours.start < DAY < each.hours.end for each in parts):
            return [self.dates.shifted(today, -1)], None  # In the evening, "overnight" is still last night.
        return [today], DAY

    def _last_open_day(self) -> Period:
        dates, context = self.dates, self.dates.context
        week = Span(context.now - WEEK, context.now)
        spans = context.calendar.spans(context.calendar.opening_hours or USUAL_OPENING_HOURS, week)
        return dates.whole_days(dates.day_of(spans[-1].end - timedelta(seconds=1)) if spans else dates.today)

    def _on_period(
        self, clause: Clause, period: Period | None, days: Days | None, step_back: timedelta | None
    ) -> list[_Piece]:
        dates = self.dates
        part = self._with_real_sun(days.part if days else None, period)
        if days and part and part.is_loose and not clause.hours:
            dates.notes.append(took(days.text, part.hours))
        said = [replace(each, part=self._with_real_sun(each.part, period)) for each in clause.hours]
        within, hints = part.hours if part else None, self._hints(period, days)
        hours = hours_of(replace(clause, hours=said), within, hints, dates.notes) or self._closed_hours(
            period
        )
        pieces = [_Piece(period, each, frozenset(clause.weekdays)) for each in or_all_day(hours)]
        if period and step_back and hours and not any(self._has_begun(period, each) for each in hours):
            earlier = dates.shifted(period, -step_back.days)
            if not any(
                self._has_begun(earlier, each) for each in hours
            ):  # As for "1 to 5 at night" at 00:30.
                earlier = dates.shifted(earlier, -step_back.days)
            return [replace(each, period=earlier) for each in pieces]
        return pieces

    def _has_begun(self, period: Period, hours: DayHours) -> bool:
        day, context = self.dates.first_day(period) + hours.days_later * DAY, self.dates.context
        return context.calendar.moment(day, hours.hours[0]) < context.now

    def _with_real_sun(self, part: DayPart | None, period: Period | None) -> DayPart | None:
        """Puts "at dawn" and "at dusk" around the real sunrise and sunset, if the location is known."""
        calendar = self.dates.context.calendar
        if not part or part.name not in ("sunrise", "sunset") or not calendar.location:
            return part
        day = self.dates.first_day(period) if period else self.dates.today
        moment = calendar.moment(day, "sunrise" if part.name == "sunrise" else "sunset")
        local = moment.astimezone(calendar.zone)
        at = since_midnight(local.time()) + (local.date() - day)
        return replace(part, hours=DayHours(at - HOUR, at + HOUR))

    def _closed_hours(self, period: Period | None) -> list[DayHours]:
        """Keeps "after closing yesterday" from taking in that morning."""
        opening, calendar = self.clauses.opening, self.dates.context.calendar
        if not opening or self.clauses.is_opening_joined or (opening.how == "after" and not period):
            return []
        hours = closed_hours(opening.how, calendar.opening_hours or USUAL_OPENING_HOURS)
        return [hours] if hours else []

    def _hints(self, period: Period | None, days: Days | None) -> Hints:
        dates, previous = self.dates, self.previous
        if previous and (self.is_follow_up or not days) and (hours := self._previous_hours(previous)):
            is_same_days = not days or isinstance(days.reference, Step)
            return Hints(hours, narrows_previous=self.is_follow_up and is_same_days and bool(previous.hours))
        if (days or previous) and period == dates.whole_days(dates.today):
            return Hints(prefers=lambda at: dates.moment(dates.today, at) < dates.context.now)
        return Hints()

    def _previous_hours(self, previous: Filter) -> DayHours | None:
        """Returns the hours that the previous question covered, if it was less than a day."""
        if previous.hours:
            return DayHours.from_hours(previous.hours)
        if len(previous.periods) != 1 or previous.periods[0].whole_days or not previous.periods[0].start:
            return None
        start, context = previous.periods[0].start, self.dates.context
        length = (previous.periods[0].end or context.now) - start
        at = since_midnight(start.astimezone(context.zone).time())
        return DayHours(at, at + length) if length < DAY else None

    def _joined(self, pieces: list[_Piece]) -> Filter:
        """Makes one filter. If the periods do not share their hours, it lists each stretch as a period."""
        dates, by_period = self.dates, dict[Period | None, list[WeeklyHours]]()
        for piece in pieces:
            period, later = piece.period, piece.hours.days_later if piece.hours else 0
            if period and later and period.whole_days:
                period = dates.shifted(period, later)
            by_period.setdefault(period, []).append(weekly_hours(piece.hours, piece.weekdays))
        first = next(iter(by_period.values()))
        if all(weekly == first for weekly in by_period.values()):
            return time_filter(first, [each or Period() for each in by_period] if any(by_period) else ())
        parts = (time_filter(weekly, [period or Period()]) for period, weekly in by_period.items())
        periods = [period for each in parts for period in _plain_periods(each, dates.context)]
        if not periods:
            raise TimeError(f'"{self.clauses.text}" is in the future.')
        return time_filter((), periods)

    def _with_previous_hours(self, times: Filter, dated: list[Said]) -> Filter:
        """Keeps what a follow-up did not replace, but not last night's hours for "today" or the like."""
        previous, dates = self.previous, self.dates
        assert previous
        is_step = any(isinstance(each.term, Days) and isinstance(each.term.reference, Step) for each in dated)
        if not (self.is_follow_up or is_step) or any(each.all_day for each in self.clauses.inside):
            return times
        has_days = any(each.dated for each in self.clauses.inside) or "ever" in self.clauses.every
        is_one_day = bool(times.periods) and all(dates.count_days(each) == 1 for each in times.periods)
        fields: dict[str, object] = {} if has_days else {"except_periods": previous.except_periods}
        if not (times.weekdays or times.also_times or previous.also_times or (has_days and is_one_day)):
            fields["weekdays"] = previous.weekdays
        if times.hours or times.opening or times.except_times:
            days_left_out = [each for each in previous.except_times if not each.hours and not has_days]
            return changed(times, except_times=(*times.except_times, *days_left_out), **fields)
        fields |= {name: getattr(previous, name) for name in ("hours", "except_times", "opening")}
        if previous.also_times and not times.weekdays:
            fields |= {"also_times": previous.also_times, "weekdays": previous.weekdays}
        kept = changed(times, **fields)
        if is_step or not has_days:
            return kept
        was_one_night = previous.hours == NIGHT.hours.hours and all(
            dates.count_days(each) == 1 for each in previous.periods or [Period()]
        )
        fits = all(each.whole_days or not each.start for each in times.periods)
        return kept if fits and not was_one_night and not _is_in_future(kept, dates.context) else times

    def _same_time(self, term: SameTime, text: str) -> Filter:
        """Reads "the same time last week" or "this time yesterday"."""
        dates, now = self.dates, self.dates.context.now.astimezone(UTC)
        times = self.previous if self.previous and not term.is_now else Filter()
        if not times.periods or not all(each.start for each in times.periods):
            around = Period(start=now - AROUND_SLACK, end=now + AROUND_SLACK)
            is_whole = term.is_whole_day or times.is_weekly
            times = changed(times, periods=[dates.whole_days(dates.today) if is_whole else around])
            first = dates.today
            if not is_whole:
                dates.notes.append(f'I looked a little to either side of "{text}".')
        else:
            first = dates.first_day(times.periods[0])
            if not (times.is_weekly or term.is_whole_day):
                spans = times.spans(None, now, dates.context.calendar) or [Span(now, now)]
                times = changed(times, periods=[Period(start=each.start, end=each.end) for each in spans])
        days = self._days_to(first, dates.period(term.days))
        return changed(
            times, periods=[dates.shifted(each, days) for each in times.periods], except_periods=()
        )

    def _days_to(self, day: date, period: Period) -> int:
        """Returns how many days it is from a day to the day that matches it in a period."""
        first, count = self.dates.first_day(period), self.dates.count_days(period)
        if count <= 1:
            return (first - day).days
        if count <= 7:
            return (first + (day.weekday() - first.weekday()) % 7 * DAY - day).days
        since_start = day.timetuple().tm_yday if count > 31 else day.day
        return (first + (min(since_start, count) - 1) * DAY - day).days
