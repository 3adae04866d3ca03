"""Reads when a digest is sent, and what period it covers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import time, timedelta

from agent.language.times.clauses import as_each_week
from agent.language.times.grammar import parse_phrases
from agent.language.times.hours import nearest, options_of, took
from agent.language.times.lexicon import NIGHT, OVERNIGHT, split_time_words
from agent.language.times.past import read_past, read_terms
from agent.language.times.terms import (
    HOUR,
    Bound,
    DayPart,
    Days,
    EachWeek,
    Every,
    Said,
    Step,
    wall_clock,
)
from agent.query.calendar import TimeError
from agent.query.filter import MAX_TEXT_CHARS, Filter
from agent.query.reading import ParseContext
from agent.query.rule import Schedule
from common.text import format_time

_USUAL_TIMES = {
    "morning": 8 * HOUR,
    "breakfast": 8 * HOUR,
    "lunch": 12 * HOUR,
    "afternoon": 15 * HOUR,
    "dinner": 18 * HOUR,
    "evening": 20 * HOUR,
    "night": 21 * HOUR,
    "bedtime": 22 * HOUR,
}
_MIDDLE_OF_WAKING_DAY = 11.5 * HOUR
"""A bare hour is the one nearer to this, so 6 is in the morning and 5 is in the afternoon."""
_STEPS_BACK = {"day": "yesterday", "week": "last week", "weekend": "last weekend", "month": "last month"}


@dataclass(frozen=True, slots=True)
class DigestTimes:
    at: time
    weekdays: tuple[int, ...]
    period: str
    """A time phrase, which `read_period` reads each time that the digest is made."""
    notes: tuple[str, ...] = ()


def read_period(text: str, context: ParseContext) -> Filter:
    """Reads the period that a digest covers, such as "last 24 hours". Raises `TimeError` if it cannot."""
    words = split_time_words(text[: MAX_TEXT_CHARS + 1])
    if not (said := parse_phrases([words])):
        raise TimeError(f'I could not read the time in "{text}".')
    return read_terms(said, context).times


def read_digest(phrases: Sequence[Sequence[str]], context: ParseContext) -> DigestTimes:
    """Reads the time phrases of a digest. Raises `TimeError` if it cannot."""
    weekdays, clock, part, covered, is_weekly = set[int](), None, None, list[Said](), False
    for said in [each for words in phrases for each in _sending_first(parse_phrases([words]))]:
        term = said.term
        is_for_period = bool(covered) and said.is_joined
        if isinstance(term, Every):
            is_weekly |= term.unit == "week"
        elif isinstance(term, EachWeek) and (not weekdays or said.is_joined or part is None):
            weekdays.update(term.weekdays)
        elif isinstance(term, Bound) and term.how in ("at", "around"):
            if clock:
                raise TimeError("A digest has one time of day, so add a second digest for the other.")
            clock = term.clock
        elif isinstance(term, DayPart) and term.name in _USUAL_TIMES and not is_for_period:
            if part and said.is_joined:
                raise TimeError("A digest has one time of day, so add a second digest for the other.")
            if part is None and _is_sending_time(said, term):
                part = term
            else:
                covered.append(said)
        else:
            covered.append(said)
    notes, at = list[str](), _USUAL_TIMES[part.name] if part else 8 * HOUR
    if clock:
        options = options_of(clock)
        at = nearest(options, part.hours) if part else min(options, key=_from_middle_of_day)
        notes += [took(clock.text, format_time(wall_clock(at)))] if len(options) > 1 and not part else []
    days = tuple(sorted(weekdays or ({0} if is_weekly else ()))) if len(weekdays) < 7 else ()
    times = DigestTimes(
        wall_clock(at), days, "last 7 days" if len(days) == 1 else "last 24 hours", tuple(notes)
    )
    return _with_period(times, covered, context) if covered else times


def _from_middle_of_day(at: timedelta) -> timedelta:
    return abs(at - _MIDDLE_OF_WAKING_DAY)


def _sending_first(said: list[Said]) -> list[Said]:
    """Reads the "on Monday" of a digest as each Monday."""
    return [replace(each, term=_sending_days(each) or each.term) for each in said]


def _sending_days(said: Said) -> EachWeek | None:
    is_covered = said.text.startswith(("of ", "for ", "over ", "during ", "the weekend", "weekend"))
    return None if is_covered else as_each_week(said.term)


def _is_sending_time(said: Said, part: DayPart) -> bool:
    """Whether a part of the day says when to send, unlike that of "a summary of the night"."""
    if part.is_repeated:
        return True
    is_covered = said.text.startswith(("of ", "for ", "from ", "during ", "over ", "through", "the ", "all "))
    return not is_covered and not (part.name == "night" and said.text.startswith("in "))


def _with_period(times: DigestTimes, covered: list[Said], context: ParseContext) -> DigestTimes:
    """Sets the period, after checking that it can be read when the digest is first made."""
    period = " ".join(dict.fromkeys(_period_words(each, is_first=each is covered[0]) for each in covered))
    first_run = Schedule(job="digest", at=times.at, weekdays=times.weekdays).next_after(
        context.now, context.zone
    )
    reading = read_past([split_time_words(period)], [], replace(context, now=first_run))
    if not reading.times.periods:  # As for "after hours", which would take in all the footage.
        period = f"{period} in the {times.period}"
    elif not all(each.start for each in reading.times.periods):
        raise TimeError(f'A digest covers a recent period, such as "yesterday", and not "{period}".')
    return replace(times, period=period, notes=(*times.notes, *reading.notes))


def _period_words(said: Said, *, is_first: bool) -> str:
    term = said.term
    if isinstance(term, Days) and isinstance(step := term.reference, Step):
        is_plain = step.offset == -1 and term.part in (None, NIGHT)
        if is_plain and step.unit in _STEPS_BACK:
            return "last night" if term.part else _STEPS_BACK[step.unit]
    if isinstance(term, DayPart) and term.hours == OVERNIGHT.hours:
        return "overnight"
    words = said.text.split()
    words = words[1:] if words[0] in ("of", "for") and is_first else words
    return " ".join(["and", *words] if said.is_joined and not is_first else words)
