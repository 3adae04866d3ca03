"""Finds the hours of the day that a question names."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

from agent.ask.times.names import LOOSE_PARTS, NUMBERS, PARTS, UNITS
from agent.ask.times.when import DAY, BadTime, Hours
from agent.vocabulary import KIND_OF_WORD, one_of

_HOUR = timedelta(hours=1)
_NOT_A_CLOCK = rf"(?! (?:{one_of(KIND_OF_WORD)}|{one_of(UNITS)}s?|times|events?|of|or more)\b)"
CLOCK = (
    rf"(?:noon|midday|midnight|(?:(?:half|(?:a )?quarter) (?:past|to) )?"
    rf"(?:\d\d?[:.]\d\d(?::\d\d)?|[01]\d[0-5]\d|2[0-3][0-5]\d|\d\d?|{one_of(NUMBERS)}(?: thirty)?)"
    rf"(?: ?oclock)?(?: ?[ap]m| noon| midnight)?(?: ?ish)?)\b{_NOT_A_CLOCK}"
)
TO = r"(?: (?:to|until|till|til|through) | ?- ?)"
_PLAINLY = (
    r"(?=\S*(?:\d:\d|(?:\d|\b)[ap]m\b|\dish\b)|\S+ (?:[ap]m|oclock|ish)\b|noon|midday|midnight|half "
    r"|quarter )"
)
_RANGE = re.compile(
    rf"\b(?:between (?P<a>{CLOCK})(?: and |{TO})(?P<b>{CLOCK})|after (?P<c>{CLOCK}) "
    rf"(?:and |but )?before (?P<d>{CLOCK})"
    rf"|(?:from )?(?P<e>{CLOCK}){TO}(?P<f>{CLOCK}))"
)
_SINGLE = re.compile(
    rf"\b(?:(?P<how>after|past|later than|from|before|earlier than|by|until|till|up to|at about|at around"
    rf"|around|about|at) |{_PLAINLY})(?P<clock>{CLOCK})(?: onwards?)?"
)
_ALL_PARTS = PARTS | LOOSE_PARTS
_PART = re.compile(
    r"\b(?:(?P<how>before|after|outside(?: of)?|out of) )??(?:(?:in|during|at|around|over|of|on) )?"
    r"(?P<each>every |each )?(?:the )?"
    rf"(?P<part>{one_of(_ALL_PARTS)})(?P<many>s)?\b(?! (?:vision|light|sun|paper|box))"
)


@dataclass(frozen=True, slots=True)
class Part:
    hours: Hours
    is_daily: bool
    reading: str | None
    is_outside: bool


def take_part(words: str) -> tuple[str, Part | None]:
    """Such as "in the evening"."""
    if not (match := _PART.search(words)):
        return words, None
    hours = _ALL_PARTS[match["part"]]
    if is_outside := (match["how"] or "").startswith("out") and "hours" in match["part"]:
        hours = Hours(hours.end, hours.start + DAY)
    elif match["how"] in ("before", "after"):
        hours = (
            Hours(0 * DAY, hours.start)
            if match["how"] == "before"
            else Hours(hours.end, max(DAY, hours.end + 6 * _HOUR))
        )
    is_loose = match["part"] in LOOSE_PARTS or match["how"]
    reading = f'I took "{match[0]}" to mean {spelt(hours)}.' if is_loose else None
    is_daily = bool(match["each"] or match["many"]) or match[0] in ("at night", "after dark", "after hours")
    return _without(words, match), Part(hours, is_daily or is_outside, reading, is_outside)


def take_hours(
    words: str, within: Hours | None, has_begun: Callable[[timedelta], bool]
) -> tuple[str, Hours | None, str | None]:
    """Such as "between 2 and 4". Also returns how it was read, if it had no am or pm."""
    if match := _RANGE.search(words):
        first, second = (each for each in match.groups() if each)
        hours = _range(first, second, within, has_begun)
        is_doubtful = len(choices(first)) > 1 and len(choices(second)) > 1
    elif match := _SINGLE.search(words):
        hours = _single(match["how"] or "at", match["clock"], within, has_begun)
        is_doubtful = len(choices(match["clock"])) > 1 or (match["how"] or "at").startswith(
            ("at", "ar", "ab")
        )
    else:
        return words, None, None
    return (
        _without(words, match),
        hours,
        f'I took "{match[0]}" to mean {spelt(hours)}.' if is_doubtful else None,
    )


def choices(clock: str) -> list[timedelta]:
    """What it could mean, the likeliest first: 1 to 6 are in the afternoon."""
    if clock.removesuffix("ish").strip() in ("noon", "midday", "midnight"):
        return [12 * _HOUR * ("night" not in clock)]
    if figures := re.search(r"(\d\d?)[:.]?(\d\d)?(?!\d)", clock):
        hour, minute = int(figures[1]), int(figures[2] or 0)
    else:
        hour = next(NUMBERS[word] for word in re.findall(one_of(NUMBERS), clock))
        minute = 30 * ("thirty" in clock)
    half = re.search(r"(?<![a-z])[ap]m\b|noon|midnight", clock)
    if hour > 24 or minute > 59 or (half and hour > 12 and half[0] != "pm"):
        raise BadTime(f'I know of no such time as "{clock}".')
    minute += (30 if "half" in clock else 15 * ("quarter" in clock)) * (-1 if " to " in clock else 1)
    if half:
        options = [hour % 12 + 12 * (half[0] in ("pm", "noon"))]
    elif hour > 12 or (
        figures and (figures[1].startswith("0") or (len(figures[0]) == 4 and figures[0].isdigit()))
    ):
        options = [hour]
    else:
        options = [hour % 12 + 12, hour % 12] if hour % 12 <= 6 else [hour, hour + 12]
    return [timedelta(hours=each, minutes=minute) % DAY for each in options]


def likeliest(
    options: list[timedelta], within: Hours | None, has_begun: Callable[[timedelta], bool]
) -> timedelta:
    if within:
        candidates = [*options, *(each + DAY for each in options)]
        return min(candidates, key=lambda each: max(within.start - each, each - within.end, 0 * DAY))
    return next(filter(has_begun, options), options[0])


def spelt(hours: Hours) -> str:
    start, end = (divmod(each % DAY // timedelta(minutes=1), 60) for each in (hours.start, hours.end))
    return "{:02}:{:02} to {:02}:{:02}".format(*start, *end)


def _range(first: str, second: str, within: Hours | None, has_begun: Callable[[timedelta], bool]) -> Hours:
    def length(start: timedelta, end: timedelta) -> timedelta:
        return (end - start) % DAY or DAY

    starts, ends = choices(first), choices(second)
    if len(ends) == 1:
        starts = [min(starts, key=lambda start: length(start, ends[0]))]
    start = likeliest(starts, within, has_begun)
    return Hours(start, start + min(length(start, end) for end in ends))


def _single(how: str, clock: str, within: Hours | None, has_begun: Callable[[timedelta], bool]) -> Hours:
    options, day = choices(clock), within or Hours(0 * DAY, DAY)
    if how in ("after", "past", "later than", "from"):
        start = likeliest(sorted(options, reverse=True), within, has_begun)
        end = 6 * _HOUR if not start and not within else day.end  # "After midnight" is not the whole day.
        return Hours(start, end if end > start else DAY * (1 + start // DAY))
    moment = likeliest(options, within, has_begun)
    if how in ("before", "earlier than", "by", "until", "till", "up to"):
        return Hours(day.start if day.start < (moment or DAY) else 0 * DAY, moment or DAY)
    slack = timedelta(minutes=15 if how == "at" and "ish" not in clock else 30)
    moment = moment if moment >= slack else moment + DAY  # A day's midnight is at its end.
    return Hours(moment - slack, moment + slack)


def _without(words: str, match: re.Match[str]) -> str:
    return " ".join(f"{words[: match.start()]} {words[match.end() :]}".split())
