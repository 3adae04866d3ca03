"""Reads when a digest is sent, and what period it covers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import time, timedelta

from agent.language.times.clauses import as_each_week
from agent.language.times.grammar import parse_phrases
from agent.language.times.hours import nearest, options_of, took
from agent.language.times.lexicon import NIGHT, OVERNIGHT, split_time_words
from agent.language.times.past import read_past, read_terms
from agent.language.times.terms import (
    HOUR,
    Bound,
    ClockTime,
    DayPart,
    Days,
    EachWeek,
    Every,
    Said,
    Step,
    Stretch,
    wall_clock,
)
from agent.query.calendar import TimeError
from agent.query.filter import Filter
from agent.query.reading import ParseContext
from agent.query.rule import Schedule
from common.text import format_time

_USUAL_TIMES = {
    "morning": 8 * HOUR,
    "breakfast": 8 * HOUR,
    "lunch": 12 * HOUR,
    "afternoon": 15 * HOUR,
    "end of day": 18 * HOUR,
    "dinner": 18 * HOUR,
    "evening": 20 * HOUR,
    "night": 21 * HOUR,
    "bedtime": 22 * HOUR,
}
_MIDDLE_OF_WAKING_DAY = 11.5 * HOUR
"""A bare hour is the one nearer to this, so 6 is in the morning and 5 is in the afternoon."""
_COVERING_WORDS = ("of ", "for ", "from ", "during ", "over ", "through", "the ", "all ", "weekend")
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
    return read_terms(parse_phrases([split_time_words(text)]), context).times


def read_digest(phrases: Sequence[Sequence[str]], context: ParseContext) -> DigestTimes:
    """Reads the time phrases of a digest. Raises `TimeError` if it cannot."""
    parsed = [parse_phrases([words]) for words in phrases]
    sending = _Sending(has_clock=any(_is_clock(each) for phrase in parsed for each in phrase))
    covered = list[Said]()
    for phrase in parsed:
        has_days = bool(sending.weekdays) or "day" in sending.every
        is_covered = False
        for said in phrase:
            is_listed = said.is_joined and is_covered
            if is_covered := is_listed or not sending.take(said, phrase, has_days=has_days):
                covered.append(said)
    times = sending.times()
    return _with_period(times, covered, context) if covered else times


def _is_clock(said: Said) -> bool:
    return isinstance(said.term, Bound) and (said.term.how in ("at", "around") or said.text.startswith("by "))


@dataclass(slots=True)
class _Sending:
    """Collects the terms that say when a digest is sent."""

    has_clock: bool
    every: set[str] = field(default_factory=set)
    weekdays: set[int] = field(default_factory=set)
    clock: ClockTime | None = None
    part: DayPart | None = None

    def take(self, said: Said, phrase: list[Said], *, has_days: bool) -> bool:
        """Keeps a term, unless it says what the digest covers. `has_days` is from the earlier phrases."""
        term = said.term
        is_covered = said.text.startswith(_COVERING_WORDS) and not isinstance(term, Stretch)
        is_range = isinstance(term, Stretch) and not self.weekdays  # As in "daily, Monday to Friday".
        if isinstance(term, Every):
            self.every.add(term.unit)
        elif isinstance(term, EachWeek):
            self.weekdays.update(term.weekdays)
        elif (named := as_each_week(term)) and not is_covered and (not has_days or is_range):
            self.weekdays.update(named.weekdays)
        elif isinstance(term, Bound) and _is_clock(said):
            self._require_first(self.clock)
            self.clock = term.clock
        elif isinstance(term, DayPart) and (term.is_repeated or not is_covered):
            is_apart = self.has_clock and not any(map(_is_clock, phrase)) and " " in said.text
            return (term.is_repeated or not is_apart) and self._take_part(said, term)
        else:
            return False
        return True

    def _take_part(self, said: Said, part: DayPart) -> bool:
        if part.name in ("sunrise", "sunset"):
            raise TimeError(f'A digest is sent at a fixed time, such as "7am", and not "{said.text}".')
        if part.name not in _USUAL_TIMES or (part.name == "night" and said.text.startswith("in ")):
            return False
        if self.part and self.part.name != part.name:
            self._require_first(self.part if said.is_joined else None)
            return False
        self.part = self.part or part
        return True

    @staticmethod
    def _require_first(earlier: object) -> None:
        if earlier:
            raise TimeError("A digest has one time of day, so add a second digest for the other.")

    def times(self) -> DigestTimes:
        notes, at = list[str](), _USUAL_TIMES[self.part.name] if self.part else 8 * HOUR
        if self.clock:
            options = options_of(self.clock)
            at = nearest(options, self.part.hours) if self.part else min(options, key=_from_middle_of_day)
            if len(options) > 1 and not self.part:
                notes.append(took(self.clock.text, format_time(wall_clock(at))))
        weekdays = self.weekdays or ({0} if "week" in self.every else set())
        days = tuple(sorted(weekdays)) if len(weekdays) < 7 else ()
        return DigestTimes(
            wall_clock(at), days, "last 7 days" if len(days) == 1 else "last 24 hours", tuple(notes)
        )


def _from_middle_of_day(at: timedelta) -> timedelta:
    return abs(at - _MIDDLE_OF_WAKING_DAY)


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
