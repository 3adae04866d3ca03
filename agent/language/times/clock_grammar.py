"""The grammar of times of day, hours and parts of the day."""

import re
from dataclasses import replace
from datetime import timedelta
from typing import Literal

from agent.language.times.cursor import Cursor, Phrases, backtracks
from agent.language.times.lexicon import (
    AFTER_NOON,
    DARK,
    DEPARTURES,
    EARLY,
    EVENING,
    HEDGES,
    LATE,
    MORNING,
    NAMED_PARTS,
    NIGHT,
    PARTS,
    PLURAL_PARTS,
    SMALL_NUMBERS,
    SUN_EVENTS,
    TO,
    UNITS,
    WEEKDAYS,
    is_at_phrase_end,
    take_onwards,
)
from agent.language.times.numbers import number_in_words
from agent.language.times.terms import (
    HOUR,
    MIDNIGHT,
    MINUTE,
    NIGHT_END,
    SUN_OFFSETS,
    Bound,
    BoundKind,
    ClockRange,
    ClockTime,
    DayPart,
)
from agent.query.calendar import DAY

_FIGURES = re.compile(r"([0-9]{1,2})(?:([:.]?)([0-9]{2})(?::[0-9]{2})?)?")
_MINUTE_FIGURES = re.compile(r"[0-5][0-9]")
_SMALL_FIGURES = re.compile(r"[0-9]{1,2}")
_HALVES = Phrases(
    {
        "am|a m|in the morning|in the am|in morning|midnight": "am",
        "pm|p m|in the afternoon|in the evening|in the pm|in evening|in afternoon|noon|midday": "pm",
        "at night|in the night|in night": "night",
    }
)
_BOUNDS = Phrases[BoundKind](
    {
        "at|at exactly|exactly at": "at",
        HEDGES: "around",
        "just after|shortly after|soon after|just gone|just past|a little after": "just after",
        "just before|shortly before|a little before": "just before",
        "after|past|later than|any time after|no earlier than": "after",
        "from|starting at|starting from": "from",
        "before|earlier than|prior to|by|no later than|any time before": "before",
        "until|till|til|untill|up to|upto|up until|up till": "until",
    }
)
_WEAK_LEADS = {*HEDGES.split("|"), "past", "from", "up", "upto"}
"""These also come before counts, as in "about 5 white vans"."""
_BEFORE_HOUR = {"at", "until", "till", "before", "towards", "today", "yesterday", "tomorrow", *WEEKDAYS.words}
_AFTER_I = {"want", "need", "would", "think", "was", "am", "have", "had", "do", "saw", "heard", "got", "just"}
_COUNTED = "people|person|men|women|children|of|or more|or less|or fewer|more|other|different|percent|x|point"
_NOT_PLURAL = {"was", "is", "has", "does", "its", "this", "thanks", "unless", "onwards", "vs", "versus", "as"}
_NOT_A_PART = (
    "vision|light|lights|sun|paper|box|boxes|mode|shift|staff|guard|watchman|gown|dress|table|bar|room|bag"
    "|camera|sky|owl|club|bus|running"
)


def _options(hour: int, minute: int, half: str | None, *, is_24_hour: bool) -> tuple[timedelta, ...]:
    """Returns what a clock time could mean, likeliest first. 1 to 6 are in the afternoon."""
    if hour > 24 or minute > 59 or (hour > 12 and half == "am"):
        return ()
    if half == "night":
        hours = [hour if hour > 12 else hour % 12 + (24 if hour % 12 < 6 else 12)]
    elif half:
        hours = [hour % 12 + (12 if half == "pm" else 0)]
    elif is_24_hour:
        hours = [hour % 24]
    else:
        hours = [hour % 12 + 12, hour % 12] if hour % 12 <= 6 else [hour, hour + 12]
    return tuple(each * HOUR + minute * MINUTE for each in hours)


@backtracks
def _minutes_from_hour(cursor: Cursor, *, allows_to: bool) -> int | None:
    """Reads the start of "quarter past three", "ten to six" or "half seven"."""
    if cursor.take("half past|half"):
        return 30
    if cursor.take("a quarter|quarter"):
        return 15 if cursor.take("past|after") else -15 if cursor.take("to|till|til|of|before") else None
    figures = cursor.match(_SMALL_FIGURES)
    if not (minutes := int(figures[0]) if figures else number_in_words(cursor)) or minutes >= 30:
        return None
    has_unit = bool(cursor.take("minutes|minute|mins|min"))
    if not has_unit and minutes % 5:
        return None
    if cursor.take("past") or (not figures and not has_unit and cursor.take("after")):
        return minutes
    is_no_range = allows_to or has_unit or (minutes > 12 and not figures)
    return -minutes if is_no_range and cursor.take("to") else None


@backtracks
def _spoken_minutes(cursor: Cursor) -> int | None:
    """Reads the end of "six thirty", "six oh five" or "6 30"."""
    if cursor.take("oh|o|zero"):
        minutes = cursor.pick(SMALL_NUMBERS)
        return minutes if minutes and minutes < 10 else None
    figures = cursor.match(_MINUTE_FIGURES)
    minutes = int(figures[0]) if figures else number_in_words(cursor)
    if minutes is None or minutes > 59 or (not figures and minutes < 10) or _is_counted(cursor):
        return None
    return minutes


def _is_counted(cursor: Cursor) -> bool:
    """Whether the number just read counts what comes next."""
    word = cursor.peek()
    if word in UNITS.words:
        return True
    is_plural = word.endswith("s") and word not in _NOT_PLURAL and not is_at_phrase_end(cursor)
    return is_plural or cursor.sees(_COUNTED)


def _has_hour_sign(cursor: Cursor) -> bool:
    """Whether the number just read is a time of day with "h", as in "at 18h" or "from 22h to 5h"."""
    before = cursor.peek(-2)
    if cursor.peek() != "h" or cursor.peek(1) == "ago":
        return False
    if before in ("after", "since"):  # "After 2h" is a length.
        return cursor.peek(-1).isdigit() and int(cursor.peek(-1)) > 12
    if cursor.peek(-4) == "for":
        return False
    if before in ("from", "between"):
        return cursor.peek(1) in ("and", "to", "until", "till", "-")
    return before in _BEFORE_HOUR or (
        before in ("to", "and", "-") and cursor.peek(-3)[:1] in set("h0123456789")
    )


def asks_am_i(cursor: Cursor) -> bool:
    """Whether "am I" begins a question, unlike in "after 5 am I want to know"."""
    return cursor.sees("am i") and not cursor.is_inside_word and cursor.peek(2) not in _AFTER_I


def _named_clock(cursor: Cursor) -> tuple[timedelta, ...]:
    name = cursor.take("noon|midday|mid day|midnight|mid night")
    return () if not name else (MIDNIGHT,) if "night" in name else (12 * HOUR,)


@backtracks
def clock_time(cursor: Cursor, *, allows_to: bool = False) -> ClockTime | None:
    """Reads a time of day. With `allows_to`, "ten to six" is 5:50, and not the start of a range."""
    start = cursor.at
    if offset := _minutes_from_hour(cursor, allows_to=allows_to):
        is_sure = cursor.peek(-2) in ("quarter", "half") and cursor.peek(-1) in ("to", "past")
        if (hour := _plain_clock(cursor)) and (is_sure or hour.is_explicit or is_at_phrase_end(cursor)):
            options = tuple(
                each + offset * MINUTE if each >= HOUR else (each + offset * MINUTE) % DAY
                for each in hour.options
            )
            return replace(hour, text=cursor.text_from(start), options=options, is_explicit=True)
        cursor.at = start
    return _plain_clock(cursor)


@backtracks
def _plain_clock(cursor: Cursor) -> ClockTime | None:
    start = cursor.at
    if named := _named_clock(cursor):
        is_rough = bool(cursor.take("ish"))
        return ClockTime(cursor.text_from(start), named, is_rough=is_rough)
    hour: int | None
    minute: int | None = None
    if figures := cursor.match(_FIGURES):
        hour, minute = int(figures[1]), int(figures[3]) if figures[3] else None
        is_military = len(figures[0]) == 4 and figures[0].isdigit()
        is_24_hour, is_explicit = is_military or figures[1].startswith("0"), figures[2] == ":"
        is_explicit |= minute is not None and (
            figures[1].startswith("0") or (figures[2] == "." and 12 < hour < 24)
        )
        if minute is None and cursor.peek() == "h" and _MINUTE_FIGURES.fullmatch(cursor.peek(1)):
            cursor.take("h")
            is_24_hour = is_explicit = True
        elif (is_military or is_explicit or (hour < 24 and _has_hour_sign(cursor))) and cursor.take(
            "hours|hrs|h"
        ):
            is_24_hour = is_explicit = True
    else:
        is_24_hour, is_explicit = bool(cursor.take("oh|zero")), False
        if (hour := number_in_words(cursor)) is None:
            return None
    if minute is None and cursor.take("hundred hours|hundred"):
        minute, is_24_hour = 0, True
    minute = _spoken_minutes(cursor) if minute is None else minute
    is_explicit |= bool(cursor.take("oclock|o clock"))
    is_rough = bool(cursor.take("ish"))
    half = None if asks_am_i(cursor) else cursor.pick(_HALVES)
    if cursor.is_inside_word and not half and (letter := cursor.take("a|p")):  # As in "11p-6a".
        half = f"{letter}m"
    again = _repeated_half(cursor, half) if half and cursor.peek(-1) in ("am", "pm") else None
    is_rough |= bool(cursor.take("ish|or so"))
    is_explicit |= bool(half or is_rough or cursor.take("sharp"))
    is_24_hour = not half and (is_24_hour or hour > 12)
    options = _options(hour, minute or 0, half, is_24_hour=is_24_hour)
    is_zero = cursor.peek(-1) == "0" and cursor.peek(-2) not in ("between", "from")
    if not is_explicit and (not options or _is_counted(cursor) or is_zero):
        return None
    text, is_at_night = cursor.text_from(start), "night" in (half, again)
    return ClockTime(text, options, is_explicit, is_24_hour, is_rough, is_at_night=is_at_night)


@backtracks
def _repeated_half(cursor: Cursor, half: str) -> str | None:
    """Moves past the end of "3am in the morning"."""
    again = cursor.pick(_HALVES) if cursor.sees("in|at") else None
    return again if again == half or (again, half) == ("night", "pm") else None


@backtracks
def day_part(cursor: Cursor, *, is_expected: bool = False) -> DayPart | None:
    """Reads a part of the day, without its preposition."""
    degree = _degree(cursor)
    cursor.take("in the|at" if degree else "the")
    degree = degree or _degree(cursor)
    if cursor.peek(-1) == "the" and cursor.sees("first thing"):
        return None
    if part := cursor.pick(PLURAL_PARTS):
        part = replace(part, is_daily=True, is_repeated=True)
    elif not (part := cursor.pick(PARTS) or (cursor.pick(NAMED_PARTS) if is_expected else None)):
        return None
    if cursor.sees(_NOT_A_PART):
        return None
    if part.name in EARLY:
        cursor.take("hours|time")
    return narrowed(part, degree) if degree else part


def _degree(cursor: Cursor) -> str:
    return "" if cursor.sees("early hours") else cursor.take("early|late|very early|very late")


def narrowed(part: DayPart, degree: str) -> DayPart | None:
    """Returns the early or the late hours of a part of the day, if it has such."""
    hours = (EARLY if "early" in degree else LATE).get(part.name)
    return replace(part, hours=hours) if hours else None


@backtracks
def part_with_preposition(cursor: Cursor) -> DayPart | None:
    if cursor.take("in the dark|in darkness"):
        return DARK if is_at_phrase_end(cursor) and not cursor.sees("_") else None
    if half := cursor.take("in the am|in the pm"):
        return MORNING if half.endswith("am") else AFTER_NOON
    if cursor.take("nightly"):
        return replace(NIGHT, is_daily=True, is_repeated=True)
    if part := day_part(cursor):
        return part
    lead = cursor.take(
        "in|during|at|around|about|at around|at about|over|of|on|for|from|through|throughout|by|every|each"
        "|any|all|all through|the whole|near"
    )
    is_expected = lead not in ("of", "for", "from", "on", "any", "all", "by", "in", "")
    if not (part := day_part(cursor, is_expected=is_expected)) or (lead == "by" and part != NIGHT):
        return None
    if lead in ("every", "each", "any"):
        return replace(part, is_daily=True, is_repeated=True)
    return replace(part, is_daily=True) if lead in ("at", "by") and part.name == "night" else part


@backtracks
def _moment(cursor: Cursor, side: Literal["start", "end"], *, allows_to: bool = False) -> ClockTime | None:
    """Reads a time of day, or a word such as "dusk" or "lunch". `side` says which end of lunch is meant."""
    start = cursor.at
    cursor.take(HEDGES)
    if clock := clock_time(cursor, allows_to=allows_to):
        return clock
    if sun := sun_time(cursor):
        return sun
    if cursor.sees("after|during") or not (part := day_part(cursor, is_expected=True)):
        return None
    if part.hours.start_sun or part.is_repeated:
        return None
    at = part.hours.start if side == "start" else part.hours.end
    return ClockTime(cursor.text_from(start), (at % DAY or NIGHT_END,), is_rough=True)


@backtracks
def sun_time(cursor: Cursor) -> ClockTime | None:
    start = cursor.at
    if cursor.peek(1) != "sun":
        cursor.take("the")
    if not (event := cursor.pick(SUN_EVENTS)):
        if not (cursor.take("dark") and is_at_phrase_end(cursor)):
            return None
        event = "sunset"
    return ClockTime(cursor.text_from(start), (SUN_OFFSETS[event],), sun=event)


@backtracks
def clock_range(cursor: Cursor) -> ClockRange | None:
    """Reads "9-5", "between 2 and 4", "from dusk till dawn" or "after 9 but before noon"."""
    lead = cursor.take(
        "between|in between|from|after|between the hours of|from the hours of|the hours of"
        "|during the hours of|during|for|starting at|starting from"
    )
    if not (first := _moment(cursor, "start")):
        return None
    if lead == "after":
        link = cursor.take(f"and before|but before|before|and until|{TO}")
    else:
        link = cursor.take(f"and|{TO}" if "between" in lead or "hours" in lead else TO)
    if not link or not (second := _range_end(cursor)):
        return None
    is_sure = (
        first.is_explicit
        or second.is_explicit
        or (is_at_phrase_end(cursor) and (first.text, second.text) != ("one", "one"))
    )
    return ClockRange(first, second) if is_sure or lead == "between" else None


def _range_end(cursor: Cursor) -> ClockTime | None:
    if cursor.take("evening|the evening"):
        return ClockTime("evening", (EVENING.hours.start + 3 * HOUR,), is_rough=True)
    if cursor.take("night"):
        return ClockTime("night", (MIDNIGHT,), is_rough=True)
    clock = _moment(cursor, "start")
    if clock:
        cursor.take("the next morning|next morning|the next day|next day")
    return clock


@backtracks
def bound(cursor: Cursor) -> Bound | None:
    """Reads "at 3", "after 6pm", "before lunch", "9pm onwards" or a bare "3pm"."""
    lead, before = cursor.peek(), cursor.peek(-1)
    if cursor.sees("after dark|after nightfall"):
        return None
    how = cursor.pick(_BOUNDS)
    if how in ("after", "before"):
        owner_did_at(cursor)
    if how in (None, "at", "around"):
        how = "around" if how == "at" and cursor.take(HEDGES) else how
        clock = clock_time(cursor, allows_to=how == "at" or (bool(how) and not cursor.peek().isdigit()))
    elif how == "from" or lead == "past":
        cursor.take(HEDGES)
        clock = clock_time(cursor) or sun_time(cursor)
    elif lead in ("just", "shortly", "soon", "a"):
        clock = clock_time(cursor)
    else:
        clock = _moment(cursor, "end" if how == "after" else "start", allows_to=not cursor.peek().isdigit())
    if clock is None:
        return None
    if how == "until" and clock.is_rough:
        clock = _exact_clock(cursor, clock) or clock
    if (how == "from" and take_onwards(cursor)) or (
        how in (None, "at", "from") and cursor.take("onwards|onward|and later|or later|and after|or after")
    ):
        return Bound("from", clock)
    if not clock.is_explicit and not cursor.is_time:
        follows_part = before in ("morning", "afternoon", "evening", "night", "tonight")
        follows_part |= clock.is_24_hour and len(clock.text) == 4 and before.endswith("day")
        is_weak = how is None or lead in _WEAK_LEADS or clock.text == "one"
        if (how is None and not (follows_part or _is_before_day(cursor))) or (
            is_weak and not is_at_phrase_end(cursor)
        ):
            return None
    return Bound(how or "at", clock)


@backtracks
def _exact_clock(cursor: Cursor, rough: ClockTime) -> ClockTime | None:
    """Reads the end of "until lunch, 12:30"."""
    cursor.take(",|at|, at|, say")
    clock = clock_time(cursor)
    if not (clock and clock.is_explicit and clock.options and rough.options):
        return None
    return replace(clock, options=(min(clock.options, key=lambda each: abs(each - rough.options[0])),))


def _is_before_day(cursor: Cursor) -> bool:
    """Whether a bare number, as in "8 this morning", is a time. "The one last night" is not."""
    return cursor.peek(-1) != "one" and cursor.sees("this morning|this afternoon|this evening|tonight")


@backtracks
def owner_did_at(cursor: Cursor) -> bool | None:
    """Moves past the middle of "since I left at 8"."""
    return bool(cursor.take("i|we") and cursor.take(DEPARTURES) and cursor.take("at")) or None
