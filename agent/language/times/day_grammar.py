"""The grammar of days, such as "yesterday", "last Friday" or "the last two weeks"."""

from dataclasses import replace
from typing import Literal

from agent.language.times.clock_grammar import bound, clock_time, day_part, narrowed
from agent.language.times.cursor import Cursor, Phrases, backtracks
from agent.language.times.date_grammar import named_date, named_months
from agent.language.times.lexicon import (
    CALENDAR_UNITS,
    EVENING,
    HEDGES,
    NIGHT,
    PLURAL_PARTS,
    PLURAL_WEEKDAYS,
    TO,
    UNITS,
    WEEKDAYS,
    is_at_phrase_end,
)
from agent.language.times.numbers import MAX_LENGTH, day_of_month, duration, number
from agent.language.times.terms import (
    HOUR,
    MINUTE,
    WEEK,
    CalendarPeriod,
    CalendarUnit,
    DayPart,
    DayReference,
    Days,
    DaysFromToday,
    Derived,
    DerivedKind,
    Elapsed,
    NamedDate,
    NamedMonths,
    NamedWeekday,
    Step,
    Tonight,
)
from agent.query.calendar import DAY

_Meaning = tuple[DayReference, DayPart | None]
_NEAR_DAYS = Phrases[_Meaning](
    {
        "today|todays|earlier today|earlier on today|later today": (DaysFromToday(0), None),
        "yesterday|yesterdays": (DaysFromToday(-1), None),
        "tomorrow|tomorrows": (DaysFromToday(1), None),
        "tonight|tonights|later tonight|this night": (Tonight(), NIGHT),
        "this evening|this evenings": (Tonight(), EVENING),
        "last night|last nights|the last night|the past night|this past night": (DaysFromToday(-1), NIGHT),
        "last evening": (DaysFromToday(-1), EVENING),
        "the night before last|night before last|last to last night": (DaysFromToday(-2), NIGHT),
        "week to date": (CalendarPeriod("week", 0), None),
        "month to date": (CalendarPeriod("month", 0), None),
        "year to date": (CalendarPeriod("year", 0), None),
        "recently|lately": (Elapsed("last", DAY, HOUR, is_loose=True), None),
        "just now|a moment ago|moments ago|a second ago|a sec ago|a minute ago": (
            Elapsed("last", 10 * MINUTE, MINUTE, is_loose=True),
            None,
        ),
        "a little while ago|a short while ago": (Elapsed("last", 2 * HOUR, HOUR, is_loose=True), None),
        "until then|till then|til then|from then": (Step("day", 0, None), None),
        "within the hour": (Elapsed("last", HOUR, HOUR), None),
        "the other day": (Elapsed("last", WEEK, DAY, is_loose=True), None),
        "the other night": (Elapsed("last", WEEK, DAY, is_loose=True), NIGHT),
    }
)
_WHICH = Phrases(
    {
        "this|the current|current|all|all this|the whole|the entire": 0,
        "last|all last": -1,
        "last to last": -2,
        "next|all next": 1,
    }
)
_WHICH_WEEKDAY = Phrases[Literal["this", "last", "next"]](
    {
        "this|this coming|the coming|coming": "this",
        "last|this past|the past|this last": "last",
        "next": "next",
    }
)
_DERIVED = Phrases[DerivedKind](
    {
        "week of|week commencing|week beginning|week starting": "week of",
        "weekend of": "weekend of",
        "first week of|first week in|1st week of": "first week",
        "last week of|last week in": "last week",
        "day before|night before": "day before",
        "day after|night after": "day after",
        "early|early in|start of|beginning of": "early",
        "mid|middle of": "middle",
        "late|late in|end of": "late",
    }
)
_WITHIN_SEVERAL_DAYS = ("first week", "last week", "early", "middle", "late")
_NOT_BEFORE_SAT = frozenset(
    """who that he she they i we it has have had was were is the a of been being anyone someone anybody
    somebody nobody people person man woman cat dog car van just _ in""".split()  # noqa: SIM905
)
"""After these, "sat" is a verb and "sun" is in the sky."""


@backtracks
def days(cursor: Cursor, *, is_expected: bool = False) -> Days | None:
    """Reads one stretch of the calendar, without its preposition.

    `is_expected` says that a word such as "since" came first, so that "sat" and "may" are dates.
    """
    start, is_expected = cursor.at, is_expected or cursor.is_time
    cursor.take("earlier on|earlier in|earlier|all of|the whole of")
    meaning = _night_between(cursor) or _derived(cursor) or _day_of_named_month(cursor)
    degree = "" if meaning else cursor.take("early|late|early on|late on")
    meaning = meaning or _days_with_part(cursor) or _step(cursor)
    if meaning is None:
        reference = (
            _counted_weekday(cursor)
            or named_date(cursor, is_expected=is_expected)
            or _calendar_period(cursor)
            or weekday(cursor, is_expected=is_expected)
            or _elapsed(cursor)
            or _number_before_last(cursor)
            or named_months(cursor, is_expected=is_expected)
        )
        if reference is None:
            return None
        meaning = reference, None
    reference, part = meaning
    if degree:  # As in "late last night" or "early on Monday morning".
        part = part or day_part(cursor)
        if not (part := part and narrowed(part, degree)):
            return None
    return Days(cursor.text_from(start), reference, part)


@backtracks
def _days_with_part(cursor: Cursor) -> _Meaning | None:
    if meaning := cursor.pick(_NEAR_DAYS):
        return meaning
    if cursor.take("this"):
        part = cursor.pick(PLURAL_PARTS) or day_part(cursor, is_expected=True)
        return (DaysFromToday(0), part) if part else None
    lead = cursor.take("the last|last|the past|past|the previous|the next|next")
    if (amount := number(cursor)) is None or not (part := cursor.pick(PLURAL_PARTS) or _one_night(cursor)):
        return None
    count = min(max(round(amount), 1), MAX_LENGTH.days)
    if cursor.take("ago|back"):
        return None if lead else (DaysFromToday(-count), part)
    return (DaysFromToday(0 if "next" in lead else -count, count), part) if lead else None


def _one_night(cursor: Cursor) -> DayPart | None:
    return NIGHT if cursor.take("night") else None


@backtracks
def _night_between(cursor: Cursor) -> _Meaning | None:
    """Reads "the night from Sunday to Monday", which is one night."""
    if not cursor.take("the night from|the night of|the night between") or not (first := weekday(cursor)):
        return None
    second = cursor.pick(WEEKDAYS) if cursor.take(f"and|{TO}") else None
    return (first, NIGHT) if second == (first.number + 1) % 7 else None


@backtracks
def _derived(cursor: Cursor) -> _Meaning | None:
    if cursor.take("the rest of|rest of"):
        if cursor.take("the day"):
            return Derived("rest", DaysFromToday(0)), None
        if part := day_part(cursor):
            return Derived("rest", Tonight() if part in (NIGHT, EVENING) else DaysFromToday(0)), part
        base = whole_unit(cursor) or _simple_days(cursor)
        return (Derived("rest", base.reference), base.part) if base else None
    cursor.take("the")
    part = NIGHT if cursor.peek() == "night" else None
    if cursor.take("night of"):
        return (base.reference, part) if (base := _simple_days(cursor)) else None
    how = cursor.pick(_DERIVED)
    base = _simple_days(cursor) if how else None
    if not how or not base or base.part:
        return None
    if how in _WITHIN_SEVERAL_DAYS and not isinstance(base.reference, NamedMonths | CalendarPeriod):
        return None
    return Derived(how, base.reference), part


@backtracks
def _day_of_named_month(cursor: Cursor) -> _Meaning | None:
    """Reads "the 3rd of last month"."""
    cursor.take("the")
    if (day := day_of_month(cursor, needs_ordinal=True)) is None:
        return None
    cursor.take("of")
    month = CalendarPeriod("month", 0) if cursor.take("the month") else _calendar_period(cursor)
    return (Derived("day of", month, day), None) if month and month.unit == "month" else None


@backtracks
def _simple_days(cursor: Cursor) -> Days | None:
    """Reads days that are not themselves found from other days."""
    start = cursor.at
    if meaning := cursor.pick(_NEAR_DAYS):
        return Days(cursor.text_from(start), *meaning)
    reference = (
        named_date(cursor, is_expected=True)
        or _calendar_period(cursor)
        or weekday(cursor, is_expected=True)
        or named_months(cursor, is_expected=True)
    )
    return Days(cursor.text_from(start), reference) if reference else None


@backtracks
def whole_unit(cursor: Cursor) -> Days | None:
    """Reads "the day", "the week" or "the month", which mean the present one after "the end of"."""
    start = cursor.at
    cursor.take("the")
    unit = "day" if cursor.take("day") else cursor.pick(CALENDAR_UNITS)
    if unit is None or cursor.sees("before|after|of"):
        return None
    return Days(cursor.text_from(start), DaysFromToday(0) if unit == "day" else CalendarPeriod(unit, 0))


@backtracks
def _step(cursor: Cursor) -> _Meaning | None:
    has_article = cursor.take("the")
    lead = cursor.take("previous|prior|preceding|following|next|that|those|same|that same")
    unit: CalendarUnit | None = "day"
    part = None
    if not cursor.take("day|days" if lead else "day") and not (part := day_part(cursor)):
        unit = cursor.pick(CALENDAR_UNITS)
    if unit is None or (lead == "next" and not has_article):
        return None
    way = lead or cursor.take("before that|after that|before|after|prior")
    if not way or (not lead and (cursor.sees("last|next") or not _ends_step(cursor))):
        return None
    offset = (
        0
        if "same" in way or way in ("that", "those")
        else 1
        if way in ("following", "next") or "after" in way
        else -1
    )
    otherwise: DayReference | None = None
    if part and offset == -1 and lead:
        otherwise = DaysFromToday(-1)
    elif lead in ("previous", "next") and not part:
        length = {"day": DAY, "weekend": WEEK, "week": WEEK, "month": 30 * DAY, "year": 365 * DAY}[unit]
        elapsed = Elapsed("next" if lead == "next" else "last", length, length)
        otherwise = CalendarPeriod(unit, offset) if unit == "weekend" else elapsed
    return Step(unit, offset, otherwise), part


def _ends_step(cursor: Cursor) -> bool:
    """Whether "before" has no object, unlike in "the morning before 9" or "the night after closing"."""
    if cursor.foresees(clock_time) or cursor.foresees(lambda each: day_part(each, is_expected=True)):
        return cursor.peek(-1) == "that"
    return not cursor.sees("dark|closing|opening|hours|work|school|we|i|about|around|the|yesterday|today")


@backtracks
def _calendar_period(cursor: Cursor) -> CalendarPeriod | None:
    if cursor.take("this past weekend|the past weekend|the last weekend|past weekend"):
        return CalendarPeriod("weekend", -1)
    if cursor.take("this coming weekend|the coming weekend|coming weekend"):
        return CalendarPeriod("weekend", 0)
    if cursor.take("this coming week|the coming week"):
        return CalendarPeriod("week", 1)
    offset = cursor.pick(_WHICH)
    if offset is None:
        cursor.take("the")
    is_plural = cursor.peek().endswith("s")
    if not (unit := cursor.pick(CALENDAR_UNITS)) or (is_plural and cursor.peek(-2) == "all"):
        return None
    if offset is not None:
        cursor.take("long")
        return None if cursor.sees("and a half") else CalendarPeriod(unit, offset)
    if far := cursor.take("before last|after next"):
        return CalendarPeriod(unit, -2 if "last" in far else 2)
    return CalendarPeriod(unit, None) if unit == "weekend" and not is_plural else None


@backtracks
def weekday_name(cursor: Cursor, *, is_expected: bool = False) -> int | None:
    word, before = cursor.peek(), cursor.peek(-1)
    if (found := cursor.pick(WEEKDAYS)) is None or word not in ("sat", "sun", "wed") or cursor.is_time:
        return found
    if before in ("to", "-", "and", "or") and cursor.peek(-3) in WEEKDAYS.words:
        return found
    if not is_at_phrase_end(cursor) and not cursor.foresees(clock_time):
        return None
    if is_expected or cursor.foresees(_another_weekday):
        return found
    is_verb = word == "sat" and cursor.sees("on|in|at|by|near|there|outside|with|for|around|_|the|a")
    is_dated = cursor.sees("morning|afternoon|evening|night") and before not in ("the", "a")
    is_after_noun = before in _NOT_BEFORE_SAT and (word == "sat" or before in ("the", "a", "of", "in"))
    is_in_sky = word == "sun" and before in ("morning", "afternoon", "evening", "low", "bright", "any")
    is_verb &= not cursor.foresees(bound)
    return found if is_dated or not (is_verb or is_after_noun or is_in_sky) else None


def _another_weekday(cursor: Cursor) -> bool:
    cursor.take(f"and|or|,|{TO}")
    return cursor.pick(WEEKDAYS) is not None


@backtracks
def weekday(cursor: Cursor, *, is_expected: bool = False) -> NamedWeekday | None:
    if cursor.take("last to last"):
        return None if (day := cursor.pick(WEEKDAYS)) is None else NamedWeekday(day, "last", -1)
    which = cursor.pick(_WHICH_WEEKDAY)
    has_article = not which and cursor.peek(1) not in ("sun", "sat") and cursor.take("the")
    if (day := weekday_name(cursor, is_expected=is_expected or bool(which))) is None:
        return None
    if far := cursor.take("before last|after next"):
        return NamedWeekday(day, "last", -1) if "last" in far else NamedWeekday(day, "this", 1)
    if cursor.take("just gone|gone"):
        return NamedWeekday(day, "last")
    if (week := _week_after_weekday(cursor)) is not None:
        return NamedWeekday(day, week=week)
    return None if has_article and cursor.sees("before|after") else NamedWeekday(day, which or "")


@backtracks
def _week_after_weekday(cursor: Cursor) -> int | None:
    if cursor.foresees(number) or cursor.sees("a"):
        length = duration(cursor)
        is_weeks = length is not None and length.unit >= WEEK and not length.length % WEEK
        return -(length.length // WEEK) if length and is_weeks and cursor.take("ago|back") else None
    cursor.take("of")
    period = _calendar_period(cursor)
    return period.offset if period and period.unit == "week" else None


@backtracks
def _counted_weekday(cursor: Cursor) -> DayReference | None:
    """Reads "last week on Monday", "a week ago today", "a week last Friday" or "today last week"."""
    if day := cursor.take("today last week|yesterday last week|this day last week"):
        return DaysFromToday(-8 if "yesterday" in day else -7)
    if (period := _calendar_period(cursor)) and period.unit == "week" and period.offset is not None:
        cursor.take("on")
        found = weekday_name(cursor, is_expected=True)
        is_alone = found is not None and not cursor.foresees(_another_weekday)
        return NamedWeekday(found, week=period.offset) if found is not None and is_alone else None
    if not period and (named := _weekdays_ago(cursor)):
        return named
    if period or not (length := duration(cursor)) or length.unit < WEEK or length.length % WEEK:
        return None
    weeks = length.length // WEEK
    if not (way := cursor.take("ago|ago on|ago last|last")):
        return None
    if day := cursor.take("today|yesterday"):
        return DaysFromToday(-7 * weeks - (1 if day == "yesterday" else 0))
    found = weekday_name(cursor, is_expected=True)
    return None if found is None else NamedWeekday(found, "last" if "last" in way else "", -weeks)


@backtracks
def _weekdays_ago(cursor: Cursor) -> NamedWeekday | None:
    """Reads "two Fridays ago"."""
    count, day = number(cursor), cursor.pick(PLURAL_WEEKDAYS)
    if not count or day is None or not cursor.take("ago|back"):
        return None
    return NamedWeekday(day, "last", 1 - min(max(round(count), 1), MAX_LENGTH // WEEK))


@backtracks
def _elapsed(cursor: Cursor) -> Elapsed | None:
    """Reads "the last 2 hours", "the next week", "3 days ago" or "2 or 3 hours ago"."""
    before = cursor.peek(-2 if cursor.peek(-1) == "the" else -1)
    if before in ("was", "is") and cursor.sees("the last day|last day"):  # "When was the last day that ..."
        return None
    lead = cursor.take(
        "the last|last|the past|past|this past|this last|the previous|previous|the recent|the next|next"
        "|the coming|the following"
    )
    cursor.take(HEDGES)
    is_bare = cursor.peek() in ("second", "minute", "day", "sec") and lead == "last"
    least = _first_of_two_amounts(cursor)
    if not (found := duration(cursor)) or (is_bare and not is_at_phrase_end(cursor)):
        return None
    if least is not None and least >= found.length / found.unit:
        return None
    cursor.take("or so")
    if lead:
        is_future = lead.split()[-1] in ("next", "coming", "following")
        return (
            None if cursor.sees("ago") else Elapsed("next" if is_future else "last", found.length, found.unit)
        )
    if cursor.take("ago|back"):
        return Elapsed(
            "ago", found.length, found.unit, shortest=None if least is None else least * found.unit
        )
    return Elapsed("for", found.length, found.unit) if cursor.is_time else None


@backtracks
def _number_before_last(cursor: Cursor) -> Elapsed | None:
    """Reads "the 3 last days"."""
    amount = number(cursor) if cursor.take("the") else None
    unit = cursor.pick(UNITS) if amount and cursor.take("last|past") else None
    return Elapsed("last", min(amount, MAX_LENGTH / unit) * unit, unit) if amount and unit else None


@backtracks
def _first_of_two_amounts(cursor: Cursor) -> float | None:
    """Reads the start of "2 or 3 days" or "between 2 and 3 hours"."""
    link = "and" if cursor.take("between") else "or|to|-"
    amount = number(cursor)
    return amount if amount is not None and cursor.take(link) and cursor.foresees(number) else None


@backtracks
def days_with_preposition(cursor: Cursor) -> Days | None:
    """Reads days and their preposition. The "in" of "came in yesterday" is not theirs."""
    if found := days(cursor):
        return found
    lead = cursor.take(
        "on|in|during|over|within|for|from|of|at|by|through|throughout|sometime|back in|back on"
    )
    if not lead:
        return None
    first = cursor.peek()
    found = days(cursor, is_expected=lead != "of") or (whole_unit(cursor) if lead == "for" else None)
    if not found:
        return None
    reference = found.reference
    match lead.split()[-1]:
        case "on":
            is_own = first in ("the", "that", "those", "weekend") or isinstance(
                reference, NamedWeekday | NamedDate
            )
        case "in" | "over":
            is_own = first == "the" or isinstance(reference, NamedMonths | Elapsed)
            is_own &= not (isinstance(reference, Elapsed) and (reference.how == "ago" or reference.is_loose))
            is_own |= lead == "over" and isinstance(reference, NamedDate)
        case "at":
            is_own = first in ("the", "weekend") or isinstance(reference, NamedDate)
        case "by" | "through":  # It is the verb's in "came by yesterday".
            is_own = first in ("the", "next", "tomorrow") or isinstance(reference, NamedWeekday | NamedDate)
        case _:
            is_own = True
    return replace(found, preposition=lead) if is_own or cursor.is_time else None
