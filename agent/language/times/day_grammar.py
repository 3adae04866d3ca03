"""The grammar of days, such as "yesterday", "4 March" or "the last two weeks"."""

import re
from dataclasses import replace
from typing import Literal

from agent.language.times.clock_grammar import clock_time, day_part, narrowed
from agent.language.times.cursor import Cursor, Phrases, backtracks
from agent.language.times.lexicon import (
    CALENDAR_UNITS,
    EVENING,
    HEDGES,
    HOLIDAYS,
    MONTHS,
    NIGHT,
    PLURAL_PARTS,
    TO,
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
    Elapsed,
    NamedDate,
    NamedMonths,
    NamedWeekday,
    Step,
    Tonight,
)
from agent.query.calendar import DAY

_ISO_DATE = re.compile(r"([0-9]{4})([./-])([0-9]{1,2})\2([0-9]{1,2})")
_FULL_DATE = re.compile(r"([0-9]{1,2})([./-])([0-9]{1,2})\2([0-9]{4}|[0-9]{2})")
_SHORT_DATE = re.compile(r"([0-9]{1,2})(/)([0-9]{1,2})()")
_YEAR = re.compile(r"19[7-9][0-9]|20[0-9]{2}")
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
        "recently|lately": (Elapsed("last", DAY, HOUR, is_loose=True), None),
        "just now|a moment ago|moments ago|a second ago|a sec ago|a minute ago": (
            Elapsed("last", 10 * MINUTE, MINUTE, is_loose=True),
            None,
        ),
        "a little while ago|a short while ago": (Elapsed("last", 2 * HOUR, HOUR, is_loose=True), None),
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
_DERIVED = Phrases[Literal["week of", "weekend of", "first week", "last week", "day before", "day after"]](
    {
        "week of|week commencing|week beginning|week starting": "week of",
        "weekend of": "weekend of",
        "first week of|first week in|1st week of": "first week",
        "last week of|last week in": "last week",
        "day before|night before": "day before",
        "day after|night after": "day after",
    }
)
_NOT_BEFORE_SAT = frozenset(
    """who that he she they i we it has have had was were is the a of been being anyone someone anybody
    somebody nobody people person man woman cat dog car van just _ in""".split()  # noqa: SIM905
)
"""After these, "sat" is a verb and "sun" is in the sky."""
_NOT_AFTER_MONTH = "have|be|not|i|we|you|also|well|past|by"
"""Before these, "may" and "march" are verbs."""


@backtracks
def days(cursor: Cursor, *, is_expected: bool = False) -> Days | None:
    """Reads one stretch of the calendar, without its preposition.

    `is_expected` says that a word such as "since" came first, so that "sat" and "may" are dates.
    """
    start, is_expected = cursor.at, is_expected or cursor.is_time
    cursor.take("earlier on|earlier in|earlier|all of|the whole of")
    degree = cursor.take("early|late")
    meaning = _derived(cursor) or _days_with_part(cursor) or _step(cursor)
    if meaning is None:
        reference = (
            _counted_weekday(cursor)
            or _date(cursor, is_expected=is_expected)
            or _calendar_period(cursor)
            or weekday(cursor, is_expected=is_expected)
            or _elapsed(cursor)
            or _months(cursor, is_expected=is_expected)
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
        return part and (DaysFromToday(0), part)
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
def _derived(cursor: Cursor) -> _Meaning | None:
    if cursor.take("the rest of|rest of"):
        if cursor.take("the day"):
            return Derived("rest", DaysFromToday(0)), None
        if part := day_part(cursor):
            return Derived("rest", Tonight() if part in (NIGHT, EVENING) else DaysFromToday(0)), part
        base = whole_unit(cursor) or _simple_days(cursor)
        return base and (Derived("rest", base.reference), base.part)
    cursor.take("the")
    part = NIGHT if cursor.peek() == "night" else None
    if cursor.take("night of"):
        return (base := _simple_days(cursor)) and (base.reference, part)
    how = cursor.pick(_DERIVED)
    base = _simple_days(cursor) if how else None
    if not how or not base or base.part:
        return None
    if how in ("first week", "last week") and not isinstance(base.reference, NamedMonths | CalendarPeriod):
        return None
    return Derived(how, base.reference), part


@backtracks
def _simple_days(cursor: Cursor) -> Days | None:
    """Reads days that are not themselves found from other days."""
    start = cursor.at
    if meaning := cursor.pick(_NEAR_DAYS):
        return Days(cursor.text_from(start), *meaning)
    reference = (
        _date(cursor, is_expected=True)
        or _calendar_period(cursor)
        or weekday(cursor, is_expected=True)
        or _months(cursor, is_expected=True)
    )
    return reference and Days(cursor.text_from(start), reference)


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
    lead = cursor.take("previous|prior|preceding|following|next|that|same|that same")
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
        0 if "same" in way or way == "that" else 1 if way in ("following", "next") or "after" in way else -1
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
    if not is_at_phrase_end(cursor) and not cursor.foresees(clock_time):
        return None
    if is_expected or cursor.foresees(_another_weekday):
        return found
    is_verb = word == "sat" and cursor.sees("on|in|at|by|near|there|outside|with|for|around|_|the|a")
    is_dated = cursor.sees("morning|afternoon|evening|night") and before not in ("the", "a")
    is_after_noun = before in _NOT_BEFORE_SAT and (word == "sat" or before in ("the", "a", "of", "in"))
    is_in_sky = word == "sun" and before in ("morning", "afternoon", "evening", "low", "bright", "any")
    if is_verb and cursor.take("at|around"):
        is_verb, cursor.at = not cursor.foresees(clock_time), cursor.at - 1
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
def _date(cursor: Cursor, *, is_expected: bool) -> NamedDate | None:
    if holiday := cursor.pick(HOLIDAYS):
        is_day = is_at_phrase_end(cursor) or cursor.peek(-1) in ("day", "eve")
        return NamedDate((holiday,), _year(cursor)) if is_day else None
    has_weekday = cursor.pick(WEEKDAYS) is not None
    if has_weekday:
        cursor.take(",")
    if iso := cursor.match(_ISO_DATE):
        return NamedDate(((int(iso[3]), int(iso[4])),), int(iso[1]))
    if cursor.peek() != "24/7" and (found := cursor.match(_FULL_DATE) or cursor.match(_SHORT_DATE)):
        first, second = int(found[1]), int(found[3])
        year = int(found[4]) + (2000 if len(found[4]) == 2 else 0) if found[4] else None
        is_fraction = cursor.sees("of|an|hour|hr|full|empty|open")
        return None if is_fraction else NamedDate(tuple({(first, second): 0, (second, first): 0}), year)
    return _month_and_day(cursor) or _day_and_month(cursor) or _day_alone(cursor, has_weekday, is_expected)


@backtracks
def month_name(cursor: Cursor) -> int | None:
    is_also_verb = cursor.peek() in ("may", "march")
    month = cursor.pick(MONTHS)
    return None if is_also_verb and cursor.sees(_NOT_AFTER_MONTH) else month


@backtracks
def day_number(cursor: Cursor) -> int | None:
    """Reads a day of the month that is not the start of a time of day, or a count."""
    cursor.take("the")
    is_in_words = cursor.peek().isalpha()
    day = day_of_month(cursor)
    is_other = cursor.sees("am|pm|oclock|ish|people|cars|times|days|hours|minutes|weeks")
    return None if is_other or (is_in_words and not is_at_phrase_end(cursor)) else day


@backtracks
def _month_and_day(cursor: Cursor) -> NamedDate | None:
    if not (month := cursor.pick(MONTHS)) or (day := day_number(cursor)) is None:
        return None
    return NamedDate(((month, day),), _year(cursor))


@backtracks
def _day_and_month(cursor: Cursor) -> NamedDate | None:
    cursor.take("the")
    if (day := day_of_month(cursor)) is None:
        return None
    cursor.take("of")
    if not (month := month_name(cursor)) or cursor.foresees(_is_own_day):
        return None
    return NamedDate(((month, day),), _year(cursor))


def _is_own_day(cursor: Cursor) -> bool:
    """Whether a month has its day after it, so that the 5 of "9 to 5 March 4" is an hour."""
    return day_number(cursor) is not None and not cursor.sees(TO) and cursor.peek(-1)[0].isdigit()


@backtracks
def _day_alone(cursor: Cursor, has_weekday: bool, is_expected: bool) -> NamedDate | None:
    """Reads "the 4th". In words it needs more, since "the second" is usually an event."""
    has_article, is_in_words = cursor.take("the"), cursor.peek().isalpha()
    if (day := day_of_month(cursor, needs_ordinal=True)) is None or not is_at_phrase_end(cursor):
        return None
    if is_in_words and not (has_weekday or cursor.is_time or (is_expected and has_article and day > 3)):
        return None
    is_date = has_article or has_weekday or is_expected
    return NamedDate(tuple((month, day) for month in range(1, 13))) if is_date else None


@backtracks
def _year(cursor: Cursor) -> int | None:
    cursor.take(",")
    year = cursor.match(_YEAR)
    return int(year[0]) if year and not cursor.sees("hours|hrs|-") else None


@backtracks
def _months(cursor: Cursor, *, is_expected: bool) -> NamedMonths | None:
    if cursor.peek(-1) in ("in", "during") and (whole_year := cursor.match(_YEAR)):
        return NamedMonths(1, int(whole_year[0]), 12) if not cursor.sees(TO) else None
    which = cursor.take("last|this|the month of")
    is_plain = len(cursor.peek()) > 5  # The short ones are also verbs and people's names.
    if not (month := month_name(cursor)):
        return None
    year = _year(cursor)
    is_month = year or ((which or is_expected or is_plain) and is_at_phrase_end(cursor))
    return NamedMonths(month, year, is_last=which == "last") if is_month else None


@backtracks
def _elapsed(cursor: Cursor) -> Elapsed | None:
    lead = cursor.take(
        "the last|last|the past|past|this past|this last|the previous|previous|the recent|the next|next"
        "|the coming|the following"
    )
    cursor.take(HEDGES)
    is_bare = cursor.peek() in ("second", "minute", "day", "sec") and lead == "last"
    if not (found := duration(cursor)) or (is_bare and not is_at_phrase_end(cursor)):
        return None
    cursor.take("or so")
    if cursor.take("ago|back") if not lead else cursor.sees("ago"):
        return None if lead else Elapsed("ago", found.length, found.unit)
    if not lead:
        return Elapsed("for", found.length, found.unit) if cursor.is_time else None
    is_future = lead.split()[-1] in ("next", "coming", "following")
    return Elapsed("next" if is_future else "last", found.length, found.unit)


@backtracks
def days_with_preposition(cursor: Cursor) -> Days | None:
    """Reads days and their preposition. The "in" of "came in yesterday" is not theirs."""
    if found := days(cursor):
        return found
    lead = cursor.take("on|in|during|over|within|for|from|of|at|throughout|sometime|back in|back on")
    if not lead:
        return None
    first = cursor.peek()
    if not (found := days(cursor, is_expected=lead != "of")):
        return None
    reference = found.reference
    match lead.split()[-1]:
        case "on":
            is_own = first == "the" or isinstance(reference, NamedWeekday | NamedDate)
        case "in" | "over":
            is_own = first == "the" or isinstance(reference, NamedMonths | Elapsed)
            is_own &= not (isinstance(reference, Elapsed) and (reference.how == "ago" or reference.is_loose))
            is_own |= lead == "over" and isinstance(reference, NamedDate)
        case "at":
            is_own = first == "the" or isinstance(reference, NamedDate)
        case _:
            is_own = True
    return replace(found, follows_from=lead == "from") if is_own or cursor.is_time else None
