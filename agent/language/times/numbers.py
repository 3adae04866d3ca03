"""The grammar of numbers and durations."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta

from agent.language.times.cursor import Cursor, Phrases, backtracks
from agent.language.times.lexicon import ORDINALS, ROUGH_NUMBERS, SMALL_NUMBERS, TENS, UNITS
from agent.query.calendar import DAY

MAX_LENGTH = 100 * 365 * DAY
"""Longer durations are cut to this, so that no date overflows."""
_MAX_WORDS = 16
"""No number or duration has more words."""
_FIGURES = re.compile(r"[0-9]{1,12}(?:\.[0-9]{1,6})?")
_DAY_FIGURES = re.compile(r"([0-9]{1,2})(st|nd|rd|th)?")
_TWO_FIGURES = re.compile(r"[0-5][0-9]")
_FRACTIONS = Phrases(
    {
        "half|a half|1/2": 0.5,
        "quarter|a quarter|1/4": 0.25,
        "three quarters|3/4": 0.75,
    }
)


@dataclass(frozen=True, slots=True)
class Duration:
    length: timedelta
    unit: timedelta
    """The smallest unit that was named."""


def read_number(words: Sequence[str], at: int) -> tuple[float, int] | None:
    """Reads a number such as "12", "twenty five" or "a couple of". Returns it and the next word's index."""
    return _read_words(words, at, number)


def read_duration(words: Sequence[str], at: int) -> tuple[float, int] | None:
    """Reads a duration such as "10 min" or "half an hour". Returns its seconds and the next word's index."""
    return _read_words(words, at, _seconds)


def _seconds(cursor: Cursor) -> float | None:
    return found.length.total_seconds() if (found := duration(cursor)) else None


def _read_words(
    words: Sequence[str], at: int, read: Callable[[Cursor], float | None]
) -> tuple[float, int] | None:
    cursor = Cursor(words[at : at + _MAX_WORDS])
    value = read(cursor)
    return None if value is None or cursor.is_inside_word else (value, at + cursor.word_index)


def number_in_words(cursor: Cursor) -> int | None:
    """Reads a number below a hundred, such as "twenty five"."""
    if (tens := cursor.pick(TENS)) is None:
        return cursor.pick(SMALL_NUMBERS)
    return tens + (_digit_in_words(cursor) or 0)


@backtracks
def _digit_in_words(cursor: Cursor) -> int | None:
    value = cursor.pick(SMALL_NUMBERS)
    return value if value and value < 10 else None


def number(cursor: Cursor) -> float | None:
    if figures := cursor.match(_FIGURES):
        return float(figures[0])
    if (value := cursor.pick(ROUGH_NUMBERS) or number_in_words(cursor)) is None:
        return None
    value *= {"hundred": 100, "thousand": 1000, "dozen": 12, "": 1}[cursor.take("hundred|thousand|dozen")]
    return float(value + ((_after_hundreds(cursor) or 0) if value >= 100 else 0))


@backtracks
def _after_hundreds(cursor: Cursor) -> int | None:
    cursor.take("and")
    return number_in_words(cursor)


@backtracks
def day_of_month(cursor: Cursor, *, needs_ordinal: bool = False) -> int | None:
    """Reads "4", "4th" or "twenty first"."""
    if figures := cursor.match(_DAY_FIGURES):
        return int(figures[1]) if figures[2] or not needs_ordinal else None
    if cursor.take("thirtieth"):
        return 30
    start, tens = cursor.at, cursor.pick(TENS) or 0
    if ordinal := cursor.pick(ORDINALS):
        return tens + ordinal
    cursor.at = start
    return None if needs_ordinal else number_in_words(cursor)


def duration(cursor: Cursor) -> Duration | None:
    """Reads a duration, which may have several units, as "1 hour and 20 minutes" has."""
    if (total := _amount_of_unit(cursor)) is None:
        return None
    while smaller := _smaller_amount(cursor, total.unit):
        total = Duration(min(total.length + smaller.length, MAX_LENGTH), smaller.unit)
    return total


@backtracks
def _amount_of_unit(cursor: Cursor) -> Duration | None:
    amount: float | None
    if amount := cursor.pick(_FRACTIONS):
        cursor.take("of an|of a|an|a")
    elif (amount := number(cursor)) is not None:
        amount += _and_a_fraction(cursor) or 0
        cursor.take("full|whole")
    elif cursor.take("an|a|a full|a whole"):
        amount = 1 if len(cursor.peek()) > 1 else None
    name = cursor.peek()
    if (unit := cursor.pick(UNITS)) is None or (amount is None and (len(name) == 1 or name.endswith("s"))):
        return None
    amount = (1 if amount is None else amount) + (_and_a_fraction(cursor, is_last=True) or 0)
    return Duration(unit * min(amount, MAX_LENGTH / unit), unit)


@backtracks
def _and_a_fraction(cursor: Cursor, *, is_last: bool = False) -> float | None:
    fraction = cursor.pick(_FRACTIONS) if cursor.take("and") else None
    return None if is_last and cursor.sees("past|to|an|of") else fraction


@backtracks
def _smaller_amount(cursor: Cursor, larger: timedelta) -> Duration | None:
    is_glued_to_hours = cursor.is_inside_word and cursor.peek(-1) in ("h", "hr")
    cursor.take("and")
    if cursor.foresees(number) and (found := _amount_of_unit(cursor)):
        return found if found.unit < larger else None
    if is_glued_to_hours and (minutes := cursor.match(_TWO_FIGURES)):
        return Duration(timedelta(minutes=int(minutes[0])), timedelta(minutes=1))
    return None
