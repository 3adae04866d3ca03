"""Finds the time phrases in a sentence, and parses each into terms."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

from agent.language.times.clock_grammar import (
    asks_am_i,
    bound,
    clock_range,
    clock_time,
    day_part,
    owner_did_at,
    part_with_preposition,
    sun_time,
)
from agent.language.times.cursor import Cursor, Phrases, backtracks
from agent.language.times.date_grammar import day_number
from agent.language.times.day_grammar import (
    days,
    days_with_preposition,
    weekday_name,
    whole_unit,
)
from agent.language.times.lexicon import (
    AFTER_NOON,
    FIXED_PHRASES,
    HEDGES,
    MORNING,
    NIGHT,
    NIGHT_GROUPS,
    OPENING_HOURS,
    PLURAL_WEEKDAYS,
    SMALL_WORDS,
    TIME_WORDS,
    TO,
    WEEKDAY_GROUPS,
    WEEKDAYS,
    WEEKEND,
    is_at_phrase_end,
    take_onwards,
)
from agent.language.times.numbers import MAX_LENGTH, duration, number
from agent.language.times.references import without_references
from agent.language.times.terms import (
    WEEK,
    Bound,
    ClockTime,
    DayPart,
    Days,
    DaysFromToday,
    EachWeek,
    Elapsed,
    Every,
    NamedDate,
    NamedWeekday,
    Opening,
    Outside,
    Point,
    Said,
    SameTime,
    Stretch,
    Term,
)
from agent.query.calendar import TimeError

MAX_TERMS = 40
"""The most terms that are read together. A week of opening hours with lunch breaks has 21."""
MAX_TRIES = 60
"""After this many tries to read a term, the other words are left unclaimed, so the owner is asked back."""
_MAX_SMALL_WORDS = 5
_OPEN_ENDS = Phrases[Literal["since", "after", "before", "until"]](
    {
        "since|ever since|starting|starting from|starting on|beginning|as of|as from|effective": "since",
        "after": "after",
        "before|prior to|earlier than": "before",
        "until|till|til|untill|up to|upto|up until|up till": "until",
    }
)
_SIDES = Phrases[Literal["start", "end"]](
    {"the start of|the beginning of|start of|beginning of": "start", "the end of|end of": "end"}
)
_GROUPING_WORDS = frozenset(("per", "which", "what", "busiest", "quietest", "good"))
_GROUPED = frozenset(("morning", "afternoon", "evening", "night", "weekday", "weekend", "weekdays"))


def find_time_phrases(words: Sequence[str]) -> list[range]:
    """Returns the word indexes of each time phrase, with its own prepositions and connectors."""
    cursor, found, tries = Cursor(words), [], 0
    while not cursor.is_done and tries < MAX_TRIES:
        start = cursor.word_index
        if not cursor.is_inside_word and _could_begin(cursor) and not _is_other_phrase(cursor):
            said = _phrase(cursor)
            tries += len(said) + 1
            if said:
                found.append(range(start, cursor.word_index))
                continue
        cursor.at += 1
    return found


def _could_begin(cursor: Cursor) -> bool:
    """Whether a time could begin here. It spares the grammar most of the words of a sentence."""
    for ahead in range(_MAX_SMALL_WORDS + 1):
        word = cursor.peek(ahead)
        if word not in SMALL_WORDS:
            return word in TIME_WORDS or word[:1].isdigit()
    return False


def _is_other_phrase(cursor: Cursor) -> bool:
    """Whether the next word ends a phrase such as "per night", "which weekday" or "what about"."""
    word, before = cursor.peek(), cursor.peek(-1)
    is_fixed = f"{before} {word}" in ("a night", "by weekday", "by weekend", "what about", "how about")
    return is_fixed or (word in _GROUPED and before in _GROUPING_WORDS)


def parse_phrases(phrases: Iterable[Sequence[str]]) -> list[Said]:
    """Parses phrases that are known to be times. Raises `TimeError` if a word is left over."""
    said: list[Said] = []
    for words in phrases:
        said += _parse_whole(words, is_time=False) or _parse_whole(words, is_time=True) or _refuse(words)
        if len(said) > MAX_TERMS:
            raise TimeError("That names too many times.")
    return without_references(said)


def _parse_whole(words: Sequence[str], *, is_time: bool) -> list[Said]:
    cursor, said = Cursor(words, is_time=is_time), []
    while not cursor.is_done:
        if found := _phrase(cursor):
            said += found
        elif not cursor.take(",|about|during|the" if is_time else ","):
            return []
    return said


def _refuse(words: Sequence[str]) -> list[Said]:
    raise TimeError(f'I could not read the time in "{" ".join(words)}".')


def _phrase(cursor: Cursor) -> list[Said]:
    said: list[Said] = []
    while len(said) <= MAX_TERMS and (following := _next_terms(cursor, said[-1].term if said else None)):
        said += following
    return _with_week_shared(said)


def _with_week_shared(said: list[Said]) -> list[Said]:
    """Puts Tuesday in last week too, in "Tuesday or Thursday last week"."""
    for index in range(len(said) - 1, 0, -1):
        first, second = said[index - 1].term, said[index].term
        if said[index].is_joined and isinstance(first, Days) and isinstance(second, Days):
            day, other = first.reference, second.reference
            if (
                isinstance(day, NamedWeekday)
                and isinstance(other, NamedWeekday)
                and day == NamedWeekday(day.number)
            ):
                shared = replace(first, reference=replace(day, week=other.week))
                said[index - 1] = replace(said[index - 1], term=shared)
    return said


@backtracks
def _next_terms(cursor: Cursor, previous: Term | None) -> list[Said] | None:
    link = cursor.take("and|or|and also|plus|, and|, or|,") if previous else ""
    start = cursor.at
    is_listing = previous is not None and _is_weekday(previous)
    if "," in link and not (is_listing and cursor.peek() in WEEKDAYS.words | PLURAL_WEEKDAYS.words):
        return None
    if not _could_begin(cursor):
        return None
    terms = (_continuation(cursor, previous, link) if previous else None) or _terms(cursor)
    if not terms or cursor.is_inside_word:
        return None
    text, is_joined = cursor.text_from(start), bool(link) or (is_listing and _is_weekday(terms[0]))
    first, *others = terms  # Of the terms of one phrase, only two dates are alternatives.
    return [Said(first, text, is_joined), *(Said(term, text, isinstance(term, Days)) for term in others)]


def _is_weekday(term: Term) -> bool:
    if isinstance(term, Stretch):
        return bool(term.end and term.end.days and _is_weekday(term.end.days))
    return isinstance(term, EachWeek) or (isinstance(term, Days) and isinstance(term.reference, NamedWeekday))


@backtracks
def _continuation(cursor: Cursor, previous: Term, link: str) -> list[Term] | None:
    """Reads what is a time only after another, as the ends of "yesterday pm" and "March 2 and 5" are."""
    start = cursor.at
    if cursor.peek() in ("sat", "sun") and not cursor.foresees(_stretch):
        found = days(cursor, is_expected=True)
        return [found] if found else None
    if not isinstance(previous, Days | EachWeek):
        return _another_clock(cursor, previous) if link else None
    if link:
        if not (isinstance(previous, Days) and isinstance(previous.reference, NamedDate)):
            return None
        if cursor.foresees(days) or not (date := _same_month(cursor, previous)):
            return None
        return [Days(cursor.text_from(start), date)]
    if not asks_am_i(cursor) and (half := cursor.take("am|pm")):
        return [MORNING if half == "am" else AFTER_NOON]
    if cursor.foresees(clock_range):
        return None
    return [part] if (part := day_part(cursor, is_expected=True)) else None


def _another_clock(cursor: Cursor, previous: Term) -> list[Term] | None:
    """Reads the end of "at 8 and 6"."""
    if not (isinstance(previous, Bound) and previous.how in ("at", "around")) or cursor.foresees(_terms):
        return None
    clock = clock_time(cursor)
    return [Bound(previous.how, clock)] if clock and is_at_phrase_end(cursor) else None


@backtracks
def _same_month(cursor: Cursor, first: Days) -> NamedDate | None:
    """Reads the 5 of "March 2 to 5"."""
    if not isinstance(first.reference, NamedDate) or len(first.reference.choices) != 1:
        return None
    if (day := day_number(cursor)) is None or not is_at_phrase_end(cursor):
        return None
    return replace(first.reference, choices=((first.reference.choices[0][0], day),))


def _terms(cursor: Cursor) -> list[Term] | None:
    if several := _outside(cursor) or _recent_weekdays(cursor) or _each_week(cursor) or _dates(cursor):
        return several
    term = (
        _same_time(cursor)
        or _stretch(cursor)
        or _fixed_phrase(cursor)
        or clock_range(cursor)
        or _open_stretch(cursor)
        or _compared_with_ago(cursor)
        or _opening_hours(cursor)
        or days_with_preposition(cursor)
        or bound(cursor)
        or part_with_preposition(cursor)
        or _earlier(cursor)
    )
    return [term] if term else None


@backtracks
def _fixed_phrase(cursor: Cursor) -> Term | None:
    if cursor.is_time and cursor.take("usually|typically|normally"):
        return Every("ever")
    term = cursor.pick(FIXED_PHRASES)
    if cursor.peek(-2) == "the" and cursor.sees("of"):  # As in "since the start of the month".
        return None
    has_object = isinstance(term, Opening) and cursor.peek(-1) in ("closing", "opening", "close", "open")
    return None if has_object and cursor.sees("the|a|my|our|it") else term  # As in "after closing the gate".


@backtracks
def _earlier(cursor: Cursor) -> Days | None:
    if not cursor.take("earlier|earlier on|earlier in the day") or cursor.sees("than"):
        return None
    return Days("earlier", DaysFromToday(0)) if is_at_phrase_end(cursor) else None


@backtracks
def _opening_hours(cursor: Cursor) -> Opening | None:
    lead = cursor.take("outside|outside of|out of|after|before|during|in|within|inside")
    cursor.take("the|our|my")
    cursor.take("normal|regular|usual")
    if not cursor.take(OPENING_HOURS):
        return None
    if lead in ("after", "before"):
        return Opening("after" if lead == "after" else "before")
    return Opening("closed" if lead.startswith("out") else "open")


@backtracks
def _outside(cursor: Cursor) -> list[Term] | None:
    """Reads "outside 9 to 5". In "anyone outside at night", "outside" is a place."""
    if not cursor.take("outside|outside of|out of"):
        return None
    if cursor.sees("daylight hours|school hours|daytime hours"):
        return [Outside(), part] if (part := day_part(cursor)) else None
    if cursor.sees("between|in between|from|after|during|for"):
        return None
    if hours := clock_range(cursor):
        return [Outside(), hours]
    weekdays = _stretch(cursor)
    return (
        [Outside(), weekdays] if weekdays and _is_weekday(weekdays) and cursor.foresees(clock_range) else None
    )


@backtracks
def _recent_weekdays(cursor: Cursor) -> list[Term] | None:
    """Reads "the last three Mondays" or "the past two weekends"."""
    start = cursor.at
    cursor.take("on|in|over|for|during")
    if not cursor.take("the last|last|the past|past") or not (amount := number(cursor)):
        return None
    day = cursor.pick(PLURAL_WEEKDAYS)
    if day is None and not cursor.take("weekends"):
        return None
    count = 7 * min(max(round(amount), 1), MAX_LENGTH // WEEK)
    weeks = Days(cursor.text_from(start), DaysFromToday(-count, count))
    return [weeks, EachWeek(WEEKEND if day is None else (day,))]


@backtracks
def _each_week(cursor: Cursor) -> list[Term] | None:
    if cursor.sees("during the week before|during the week of|during the week after"):
        return None
    if not cursor.sees("during the week|during the working week|during the work week"):
        cursor.take("on|at|during|over|for|from")
    lead = cursor.take("every|each|a|any|all|the")
    is_repeated = lead in ("every", "each", "a", "any")
    if weekdays := cursor.pick(NIGHT_GROUPS):
        return [EachWeek(weekdays), replace(NIGHT, is_daily=True, is_repeated=True)]
    if weekdays := cursor.pick(WEEKDAY_GROUPS) or (WEEKEND if is_repeated and cursor.take("weekend") else ()):
        return [EachWeek(weekdays)]
    first = cursor.pick(PLURAL_WEEKDAYS)
    if first is None and is_repeated:
        first = weekday_name(cursor, is_expected=lead != "a")
    if first is None:
        return None
    last = _last_weekday(cursor)
    return [EachWeek(weekdays_between(first, first if last is None else last))]


@backtracks
def _last_weekday(cursor: Cursor) -> int | None:
    if not cursor.take(TO):
        return None
    plural = cursor.pick(PLURAL_WEEKDAYS)
    return cursor.pick(WEEKDAYS) if plural is None else plural


def weekdays_between(first: int, last: int) -> tuple[int, ...]:
    return tuple((first + n) % 7 for n in range((last - first) % 7 + 1))


@backtracks
def _dates(cursor: Cursor) -> list[Term] | None:
    """Reads two days that share a month, as in "2nd to 5th March" or "on 2 and 3 March"."""
    start, lead = cursor.at, cursor.take("between|from|on")
    if (day := day_number(cursor)) is None or not (link := cursor.take(f"and|or|{TO}")):
        return None
    is_day_first = cursor.foresees(day_number)
    last = days(cursor, is_expected=True) if is_day_first else None
    if not last or not isinstance(last.reference, NamedDate) or len(last.reference.choices) != 1:
        return None
    month, last_day = last.reference.choices[0]
    if day >= last_day:
        return None
    first = Days(cursor.text_from(start), replace(last.reference, choices=((month, day),)))
    if link in ("and", "or") and lead != "between":
        return [first, last]
    return [Stretch("between", Point(first), Point(last))]


@backtracks
def _same_time(cursor: Cursor) -> SameTime | None:
    cursor.take("at|around|about|on|for|during|in")
    lead = cursor.take(
        "this time|the same time|same time|the same period|same period|the same hours|the same day|same day"
    )
    if not lead or not (found := days_with_preposition(cursor)):
        return None
    return SameTime(found, is_now=lead == "this time", is_whole_day=lead.endswith("day"))


@backtracks
def _point_clock(cursor: Cursor, *, is_first: bool) -> ClockTime | None:
    has_lead = cursor.take("at")
    if not is_first and cursor.foresees(_is_hour_range):
        return None
    cursor.take(HEDGES)
    clock = clock_time(cursor) or sun_time(cursor)
    return clock if clock and (clock.is_explicit or has_lead or is_at_phrase_end(cursor)) else None


def _is_hour_range(cursor: Cursor) -> bool:
    """Whether hours come next, as in "Monday 9 to 5" but not in "Monday 9am to 5pm on Friday"."""
    if not clock_range(cursor):
        return False
    has_day = days_with_preposition(cursor)
    return not has_day or cursor.foresees(clock_range) or cursor.sees(TO)


@backtracks
def _point(cursor: Cursor) -> Point | None:
    """Reads one end of a stretch. It has days, or a time of day, or both."""
    if side := cursor.pick(_SIDES):
        whole = days(cursor, is_expected=True) or whole_unit(cursor)
        return Point(whole, whole.part, side=side) if whole else None
    clock, part = None, None
    if not (found := days(cursor, is_expected=True)) or _is_bare_duration(found):
        if found:
            return None
        clock = _point_clock(cursor, is_first=True)
        part = None if clock else day_part(cursor, is_expected=True)
        if not (clock or part):
            return None
        found = days_with_preposition(cursor)
    if found and not (part := part or found.part):
        part = _point_part(cursor)
    if not clock:
        clock = _point_clock(cursor, is_first=False) or _clock_between_commas(cursor)
    return Point(found, part, clock)


@backtracks
def _clock_between_commas(cursor: Cursor) -> ClockTime | None:
    """Reads the middle of "from Friday evening, about 5, until Sunday"."""
    clock = _point_clock(cursor, is_first=True) if cursor.take(",") else None
    return clock if cursor.take(",") and cursor.sees(TO) else None


def _is_bare_duration(found: Days) -> bool:
    return isinstance(found.reference, Elapsed) and found.reference.how == "for"


@backtracks
def _point_part(cursor: Cursor) -> DayPart | None:
    cursor.take("in")
    part = day_part(cursor, is_expected=True)
    return None if part and (part.is_daily or part.name.startswith("after ")) else part


@backtracks
def _stretch(cursor: Cursor) -> Stretch | None:
    """Reads "from Monday 3pm to Tuesday 10am", "mon to fri", "between 9 and now" or "from now until 5"."""
    lead = cursor.take("between|in between|from|since|on")
    has_lead, link_words = lead not in ("", "on"), f"and|{TO}" if "between" in lead else TO
    if has_lead and cursor.take("now"):
        end = _point(cursor) if cursor.take(link_words) else None
        return Stretch("until", end=end) if end else None
    is_days_first = cursor.foresees(lambda each: days(each, is_expected=True))
    if not has_lead and not (is_days_first or cursor.foresees(clock_time)):
        return None
    if not (start := _point(cursor)):
        return None
    if start.days and (take_onwards(cursor) if has_lead else cursor.take("onwards|onward")):
        return Stretch("since", start)
    if not cursor.take(link_words):
        return None
    if cursor.take("now|right now|date|the present"):
        return Stretch("since", start)
    if not start.days:
        return None
    end_at = cursor.at
    if not cursor.foresees(days) and not start.clock and (date := _same_month(cursor, start.days)):
        return Stretch("between", start, Point(Days(cursor.text_from(end_at), date)))
    has_time, last = bool(start.clock or start.part), days(cursor, is_expected=True)
    if last and not has_time and (not has_lead or cursor.sees("at|in")):
        return Stretch(
            "between", start, Point(last, last.part)
        )  # In "Monday to Friday at 8", 8 is each day's.
    cursor.at = end_at
    if not (end := _point(cursor)):
        return None
    if not end.days and (is_days_first or not has_time):
        return None
    if not has_lead and not is_days_first and not (end.clock or end.part):  # "3pm Monday to Friday"
        return None
    return Stretch("between", start, end)


@backtracks
def _open_stretch(cursor: Cursor) -> Stretch | Days | None:
    """Reads "since 8", "after Monday" or "until the end of the month"."""
    start, lead = cursor.at, cursor.peek()
    if cursor.sees("by the end of the day|by end of day"):
        return None
    if cursor.sees("by the end of|by end of|through the end of") and cursor.take("by|through"):
        return Stretch("until", end=deadline) if (deadline := _point(cursor)) else None
    if not (how := cursor.pick(_OPEN_ENDS)):
        return None
    if how == "since":
        owner_did_at(cursor)
        if lead == "since" and (length := _length_until_now(cursor)):
            return Days(cursor.text_from(start), length)
    elif not cursor.foresees(lambda each: each.pick(_SIDES) or days(each, is_expected=True)):
        return None
    if not (point := _point(cursor)):
        return None
    return Stretch(how, start=point) if how in ("since", "after") else Stretch(how, end=point)


@backtracks
def _compared_with_ago(cursor: Cursor) -> Stretch | None:
    """Reads "less than an hour ago" or "more than two days ago"."""
    lead = cursor.take("less than|under|no more than|not more than|more than|at least")
    if not lead or not (found := days(cursor)):
        return None
    if not isinstance(found.reference, Elapsed) or found.reference.how != "ago":
        return None
    is_before = lead in ("more than", "at least")
    return Stretch("before", end=Point(found)) if is_before else Stretch("since", Point(found))


@backtracks
def _length_until_now(cursor: Cursor) -> Elapsed | None:
    """Reads the end of "since two hours", which means the last two hours."""
    found = duration(cursor) if cursor.foresees(number) and not cursor.foresees(clock_time) else None
    return Elapsed("last", found.length, found.unit) if found and not cursor.sees("ago|back") else None
