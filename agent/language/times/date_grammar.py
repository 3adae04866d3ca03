"""The grammar of dates and months, such as "4 March", "3/4" or "in May"."""

import re

from agent.language.times.cursor import Cursor, backtracks
from agent.language.times.lexicon import (
    HOLIDAYS,
    MONTHS,
    POSSESSIVE_MONTHS,
    TO,
    UNITS,
    WEEKDAYS,
    is_at_phrase_end,
)
from agent.language.times.numbers import day_of_month
from agent.language.times.terms import (
    NamedDate,
    NamedMonths,
)

_ISO_DATE = re.compile(r"([0-9]{4})([./-])([0-9]{1,2})\2([0-9]{1,2})")
_FULL_DATE = re.compile(r"([0-9]{1,2})([./-])([0-9]{1,2})\2([0-9]{4}|[0-9]{2})")
_SHORT_DATE = re.compile(r"([0-9]{1,2})(/)([0-9]{1,2})()")
_DOTTED_DATE = re.compile(r"([0-3]?[0-9])\.(0?[1-9]|1[0-2])")
_YEAR = re.compile(r"19[7-9][0-9]|20[0-9]{2}")
_NOT_AFTER_MONTH = "have|be|not|i|we|you|also|well|past|by"
"""Before these, "may" and "march" are verbs."""


@backtracks
def named_date(cursor: Cursor, *, is_expected: bool) -> NamedDate | None:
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
    return (
        _dotted_date(cursor)
        or _month_and_day(cursor)
        or _day_and_month(cursor)
        or _day_alone(cursor, has_weekday, is_expected)
    )


@backtracks
def _dotted_date(cursor: Cursor) -> NamedDate | None:
    """Reads "on 17.04" or "31.12", in which the day is first. "At 17.04" is a time of day."""
    is_after_on = cursor.peek(-1) == "on"
    if (
        not (found := cursor.match(_DOTTED_DATE))
        or cursor.sees("am|pm|oclock")
        or cursor.peek() in UNITS.words
    ):
        return None
    day, month = int(found[1]), int(found[2])
    return NamedDate(((month, day),)) if is_after_on or day > 24 else None


@backtracks
def _month_name(cursor: Cursor) -> int | None:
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
    if not (month := _month_name(cursor)) or cursor.foresees(_is_own_day):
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
def named_months(cursor: Cursor, *, is_expected: bool) -> NamedMonths | None:
    if cursor.peek(-1) in ("in", "during") and (whole_year := cursor.match(_YEAR)):
        return NamedMonths(1, int(whole_year[0]), 12) if not cursor.sees(TO) else None
    is_expected |= cursor.peek(-1) in ("than", "vs", "versus", "against")
    which = cursor.take("last|this|the month of")
    if cursor.peek() not in ("mays", "junes", "aprils") and (month := cursor.pick(POSSESSIVE_MONTHS)):
        return NamedMonths(month, None, is_last=which == "last")
    is_plain = len(cursor.peek()) > 5  # The short ones are also verbs and people's names.
    if not (month := _month_name(cursor)):
        return None
    year = _year(cursor)
    is_month = year or ((which or is_expected or is_plain) and is_at_phrase_end(cursor))
    return NamedMonths(month, year, is_last=which == "last") if is_month else None
