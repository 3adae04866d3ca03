"""Places the days that a phrase names on the calendar."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta

from agent.language.times.hours import Hints, likeliest, nearest, options_of, took
from agent.language.times.terms import (
    MINUTE,
    NIGHT_END,
    WEEK,
    CalendarPeriod,
    CalendarUnit,
    ClockTime,
    DayReference,
    Days,
    DaysFromToday,
    Derived,
    Elapsed,
    NamedDate,
    NamedMonths,
    NamedWeekday,
    Point,
    Step,
    Stretch,
    Tonight,
    wall_clock,
)
from agent.query.calendar import DAY, Period, TimeError, local_to_utc, period_of_days
from agent.query.reading import ParseContext
from common.text import format_date, format_time

_LEAP_YEARS_APART = 8
_YEARS = range(1970, 3000)


def is_bare_weekday(days: Days | None) -> bool:
    """Whether the days are a weekday's name alone, which can also mean that day of each week."""
    found = days and days.reference
    return isinstance(found, NamedWeekday) and found == NamedWeekday(found.number)


@dataclass(frozen=True, slots=True)
class Dates:
    """Finds the dates of phrases, and adds to `notes` how the doubtful ones were read."""

    context: ParseContext
    notes: list[str]
    is_future: bool = False
    """Whether "Friday" is the next one, and not the most recent."""
    previous: tuple[Period, ...] = ()
    anchor: date | None = None
    """The day from which "Friday" or "the 4th" is found, if not today."""

    @property
    def today(self) -> date:
        return self.day_of(self.context.now)

    def day_of(self, moment: datetime) -> date:
        return moment.astimezone(self.context.zone).date()

    def first_day(self, period: Period) -> date:
        return self.day_of(period.start or self.context.now)

    def count_days(self, period: Period) -> int:
        """Returns the number of whole days in a period, or 0 if it is not made of whole days."""
        is_whole = period.whole_days
        return round((period.end - period.start) / DAY) if is_whole and period.start and period.end else 0

    def whole_days(self, first: date, count: int = 1) -> Period:
        return period_of_days(first, count, self.context.zone)

    def shifted(self, period: Period, days: int) -> Period:
        """Returns the same wall-clock period some days later."""
        if count := self.count_days(period):
            return self.whole_days(self.first_day(period) + days * DAY, count)
        start, end = (
            at and self._later(at, days * DAY) for at in (period.start, period.end or self.context.now)
        )
        return Period(start=start, end=end)

    def moment(self, day: date, at: timedelta, *, is_end: bool = False) -> datetime:
        return local_to_utc(day, at, self.context.zone, is_end=is_end)

    def period(self, days: Days) -> Period:
        is_evening = days.part is not None and days.part.hours.end <= DAY
        if self.is_future and days.reference == Tonight() and is_evening:
            return self.whole_days(self.today)
        return self._period(days.reference, days.text)

    def _period(self, reference: DayReference, text: str) -> Period:
        match reference:
            case DaysFromToday(offset, count):
                return self.whole_days(self.today + offset * DAY, count)
            case Tonight():
                is_still_night = self.context.now < self.moment(self.today, NIGHT_END)
                return self.whole_days(self.today - DAY if is_still_night else self.today)
            case NamedWeekday():
                return self.whole_days(self._weekday(reference, text))
            case CalendarPeriod(unit, weeks):
                is_over = unit == "weekend" and not weeks and self.today.weekday() < 5 and not self.is_future
                return self._calendar_period(unit, -1 if is_over else weeks or 0, self.today)
            case NamedDate():
                return self.whole_days(self._date(reference, text))
            case NamedMonths():
                return self._named_months(reference)
            case Elapsed():
                return self._elapsed(reference, text)
            case Step():
                return self._step(reference, text)
            case Derived():
                return self._derived(reference, text)

    def _weekday(self, named: NamedWeekday, text: str) -> date:
        today = self.anchor or self.today
        in_this_week = today + (named.number - today.weekday()) * DAY
        back, ahead = (today.weekday() - named.number) % 7, (named.number - today.weekday()) % 7
        if named.week is not None:
            return in_this_week + named.week * WEEK
        if named.which == "next":
            day = in_this_week + WEEK
        elif named.which == "last":
            day = today - (back or 7) * DAY
        else:
            day = today + ahead * DAY if self.is_future and named.weeks_later >= 0 else today - back * DAY
        day += named.weeks_later * WEEK
        if named.which in ("last", "next"):
            self.notes.append(took(text, format_date(day, year=False, long=True)))
        return day

    def _calendar_period(self, unit: CalendarUnit, offset: int, day: date) -> Period:
        """Returns the week, weekend, month or year that is `offset` after the one of a day."""
        monday = day - day.weekday() * DAY
        if unit == "weekend":
            return self.whole_days(monday + 5 * DAY + offset * WEEK, 2)
        if unit == "week":
            return self.whole_days(monday + offset * WEEK, 7)
        if unit == "year":
            return self._months(day.year + offset, 1, 12)
        return self._months(day.year, day.month + offset, 1)

    def _date(self, named: NamedDate, text: str) -> date:
        """Of 3 April and 4 March, the one that is nearer to today is likelier to be meant."""
        today, dates = self.anchor or self.today, []
        for year in self._years(named, today):
            for month, day in named.choices:
                with suppress(ValueError):  # No such day, which is reported below if that goes for all.
                    dates.append(date(year, month, day))
            if len(dates) > 2 * len(named.choices):
                break
        if not dates or dates[0].year not in _YEARS:
            raise TimeError(f'I know of no such date as "{text}".')
        found = min(
            dates, key=lambda each: (each != today and (each > today) != self.is_future, abs(each - today))
        )
        if len(named.choices) == 2 and max(named.choices[0]) <= 12:
            self.notes.append(took(text, format_date(found, year=False, long=True)))
        return found

    def _years(self, named: NamedDate, today: date) -> Iterator[int]:
        if named.year is not None:
            return iter([named.year])
        return (today.year + (n if self.is_future else -n) for n in range(_LEAP_YEARS_APART + 1))

    def _named_months(self, named: NamedMonths) -> Period:
        today = self.anchor or self.today
        year = today.year
        if self.is_future and not named.is_last:
            year += 1 if named.first < today.month else 0
        elif named.first > today.month or (named.first == today.month and named.is_last):
            year -= 1
        return self._months(named.year or year, named.first, named.count)

    def _months(self, year: int, month: int, count: int) -> Period:
        first, after = (date(year + (m - 1) // 12, (m - 1) % 12 + 1, 1) for m in (month, month + count))
        return self.whole_days(first, (after - first).days)

    def _later(self, moment: datetime, by: timedelta) -> datetime:
        return (moment.astimezone(self.context.zone) + by).astimezone(UTC)

    def _elapsed(self, named: Elapsed, text: str) -> Period:
        """Hours are time elapsed. Days go to the same time on the wall clock."""
        now, length = self.context.now.astimezone(UTC), named.length
        if named.how == "for" and not self.is_future:
            raise TimeError(f'"{text}" is a length of time. Say when, as in "the last 2 hours".')
        if named.how == "ago" and named.shortest is not None:
            if named.unit == DAY:
                return self.whole_days(self.today - length, (length - named.shortest).days + 1)
            return Period(start=now - length, end=now - named.shortest)
        if named.how == "ago":
            if named.unit == DAY:
                return self.whole_days(self.today - length)
            slack = min(length / 4, max(named.unit, 15 * MINUTE) / 2)
            self.notes.append(f'I looked a little to either side of "{text}".')
            return Period(start=now - length - slack, end=now - length + slack)
        by = -length if named.how == "last" else length
        other = now + by if named.unit < DAY else self._later(now, by)
        if named.is_loose:
            unit = {MINUTE: "minutes", DAY: "days"}.get(named.unit, "hours")
            self.notes.append(took(text, f"the last {length // named.unit} {unit}"))
        return Period(start=other) if named.how == "last" else Period(start=now, end=other)

    def _step(self, step: Step, text: str) -> Period:
        if len(self.previous) != 1 or not (before := self.previous[0]).start:
            if step.otherwise:
                return self._period(step.otherwise, text)
            raise TimeError(f'I do not know which day "{text}" is counted from. Name the day.')
        first, count = self.first_day(before), self.count_days(before)
        if step.unit == "day" and count > 1 and step.offset:
            return self.whole_days(first + (count if step.offset > 0 else -1) * DAY)
        if step.unit == "day" and not step.offset and not count:
            return self.whole_days(first)
        if step.unit == "day" or (step.unit == "week" and step.offset and count <= 7):
            return self.shifted(before, step.offset * (1 if step.unit == "day" else 7))
        is_same_week = step.unit == "weekend" and step.offset > 0 and first.weekday() < 5
        return self._calendar_period(step.unit, 0 if is_same_week else step.offset, first)

    def _derived(self, named: Derived, text: str) -> Period:
        base = self._period(named.base, text)
        first, count = self.first_day(base), self.count_days(base)
        monday = first - first.weekday() * DAY
        match named.how:
            case "week of":
                return self.whole_days(monday, 7)
            case "weekend of":
                return self.whole_days(monday + 5 * DAY, 2)
            case "first week":
                return self.whole_days(first, 7)
            case "last week":
                return self.whole_days(first + count * DAY - WEEK, 7)
            case "day before":
                return self.whole_days(first - DAY)
            case "day after":
                return self.whole_days(first + count * DAY)
            case "day of":
                if not 1 <= named.day <= count:
                    raise TimeError(f'I know of no such date as "{text}".')
                return self.whole_days(first + (named.day - 1) * DAY)
            case "early" | "middle" | "late":
                length = -(-count // 3)
                first += {"early": 0, "middle": (count - length) // 2, "late": count - length}[
                    named.how
                ] * DAY
                days = (format_date(day, year=False) for day in (first, first + (length - 1) * DAY))
                self.notes.append(took(text, " to ".join(days)))
                return self.whole_days(first, length)
        if not self.is_future:
            raise TimeError(f'I do not know when "{text}" begins. Name a time, as in "after 3pm".')
        return base

    def stretch(self, stretch: Stretch, text: str) -> Period:
        """Returns the period from one point to another. Either may be missing."""
        first, last = stretch.start, stretch.end
        if first and last:
            return self._between(first, last, text)
        if first:
            is_past_days = stretch.how == "after"
            return Period(start=self.edge(first, is_end=is_past_days and not first.clock))
        assert last
        return Period(end=self.edge(last, is_end=stretch.how != "before"))

    def _between(self, first: Point, last: Point, text: str) -> Period:
        quiet = replace(self, notes=[])
        start, end = quiet.edge(first, is_end=False), quiet.edge(last, is_end=True)
        first_from, last_from = self, self
        if is_bare_weekday(first.days) and last.days and not self.is_future:
            first_from = replace(self, anchor=quiet.first_day(quiet.period(last.days)))
            if replace(first_from, notes=[]).edge(first, is_end=False) >= end:
                first_from = replace(self, anchor=first_from.anchor and first_from.anchor - DAY)
        elif start >= end or not last.days or is_bare_weekday(last.days):
            last_from = replace(self, is_future=True, anchor=self.day_of(start))
        start = first_from.edge(first, is_end=False)
        end = last_from.edge(last, is_end=True, after=start)
        is_typo = last_from is not self and last.days and end - start > 300 * DAY
        if start >= end or is_typo:
            raise TimeError(f'"{text}" ends before it begins.')
        is_whole = all(
            each.days and not (each.part or each.clock) and quiet.period(each.days).whole_days
            for each in (first, last)
        )
        return Period(start=start, end=end, whole_days=is_whole)

    def edge(self, point: Point, *, is_end: bool, after: datetime | None = None) -> datetime:
        """Returns where a point begins or ends. With no days, it is the one nearest to `after` or now."""
        is_end = point.side == "end" if point.side else is_end
        if point.days is None:
            return self._nearest_time(point, after, is_end=is_end)
        named, hours, now = point.days.reference, point.hours, self.context.now.astimezone(UTC)
        if (
            isinstance(named, Elapsed)
            and named.how == "ago"
            and named.unit != DAY
            and not (hours or point.clock)
        ):
            return now - named.length
        period = self.period(point.days)
        day = self.first_day(period)
        if point.clock:
            hints = Hints(prefers=lambda at: (self.moment(day, at) <= now) != self.is_future)
            at = likeliest(options_of(point.clock), hours, hints)
            return self._noted(point.clock, day, at, is_end=is_end)
        if hours:
            return self.moment(day, hours.end if is_end else hours.start, is_end=is_end)
        return (period.end if is_end else period.start) or now

    def _nearest_time(self, point: Point, after: datetime | None, *, is_end: bool) -> datetime:
        clock, hours = point.clock, point.hours
        if clock is None:
            assert point.part and hours
            at, sun = (hours.end, hours.end_sun) if is_end else (hours.start, hours.start_sun)
            clock = ClockTime(point.part.name, (at,), is_rough=point.part.is_loose, sun=sun)
        options = (nearest(options_of(clock), hours),) if hours else options_of(clock)
        is_forward, origin = self.is_future or after is not None, after or self.context.now
        candidates = [(self.day_of(origin) + n * DAY, at % DAY) for n in range(-2, 3) for at in options]
        moments = {each: self._clock_moment(clock, *each) for each in candidates}
        day, at = min(
            (
                each
                for each, moment in moments.items()
                if (moment > origin if is_forward else moment < origin)
            ),
            key=lambda each: abs(moments[each] - origin),
        )
        return self._noted(clock, day, at, is_end=False)

    def _clock_moment(self, clock: ClockTime, day: date, at: timedelta, *, is_end: bool = False) -> datetime:
        if clock.sun:
            return self.context.calendar.moment(day + at // DAY * DAY, clock.sun)
        return self.moment(day, at, is_end=is_end)

    def _noted(self, clock: ClockTime, day: date, at: timedelta, *, is_end: bool) -> datetime:
        moment = self._clock_moment(clock, day, at, is_end=is_end)
        if len(clock.options) > 1 or clock.is_rough or clock.sun:
            shown = moment.astimezone(self.context.zone) if clock.sun else wall_clock(at)
            self.notes.append(took(clock.text, format_time(shown)))
        return moment
