"""Parses the time phrases in a sentence into a `TimeFilter`."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, time, timedelta, tzinfo

from agent.language.day_parser import ParsedDays, mark_days
from agent.language.time_filter import (
    DAY,
    DAY_PARTS,
    DAYS_OF_WORD,
    LOOSE_DAY_PARTS,
    MONTHS,
    NIGHT,
    NUMBERS,
    UNITS,
    WEEKDAYS,
    HourRange,
    TimeFilter,
    TimeParseError,
    TimeRange,
    local_to_utc,
    whole_days,
)
from agent.language.vocabulary import KIND_OF_WORD, one_of
from common.text import format_time

_MONTH, _NTH = one_of(MONTHS), r"(?:the )?(\d\d?)(?:st|nd|rd|th)?"
_NO_MONTH = "".join(f"(?<!{name} )" for name in MONTHS)
_IDIOM_TO = r"(?: (to|until|through|and) |(-))"
_HOUR_WORD = rf"(?:\d\d?|{one_of(NUMBERS)})"
_TENS = {"twenty": 20, "thirty": 30, "forty": 40, "fifty": 50}
_MINUTES = {"five": 5, "ten": 10, "twenty": 20, "25": 25}

_HOUR = timedelta(hours=1)
_NOT_A_CLOCK = rf"(?! (?:{one_of(KIND_OF_WORD)}|{one_of(UNITS)}s?|times|events?|of|or more)\b)"
CLOCK = (
    rf"(?:noon|midday|midnight|(?:(?:half|(?:a )?quarter) (?:past|to) )?"
    rf"(?:\d\d?[:.]\d\d(?::\d\d)?|[01]\d[0-5]\d|2[0-3][0-5]\d|\d\d?|{one_of(NUMBERS)}(?: thirty)?)"
    rf"(?: ?oclock)?(?: ?[ap]m| noon| midnight)?(?: ?ish)?)\b{_NOT_A_CLOCK}"
)
TO = r"(?: (?:to|until|till|til|through) | ?- ?)"
_EXPLICIT_CLOCK = (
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
    rf"|around|about|at) |{_EXPLICIT_CLOCK})(?P<clock>{CLOCK})(?: onwards?)?"
)
_ALL_PARTS = DAY_PARTS | LOOSE_DAY_PARTS
_PART = re.compile(
    r"\b(?:(?P<how>before|after|outside(?: of)?|out of) )??(?:(?:in|during|at|around|over|of|on) )?"
    r"(?P<each>every |each )?(?:the )?"
    rf"(?P<part>{one_of(_ALL_PARTS)})(?P<many>s)?\b(?! (?:vision|light|sun|paper|box))"
)

_MARK = r"DAY\d+"
_POINT = (
    rf"(?:{CLOCK} (?:on )?{_MARK}(?: {one_of(DAY_PARTS)})?|{_MARK}(?: {one_of(DAY_PARTS)})?"
    rf"(?: (?:at )?{CLOCK}(?!{TO}{CLOCK}(?! (?:on )?DAY)))?)"
)
_BETWEEN = re.compile(rf"\bbetween ({_POINT})(?: and |{TO})({_POINT})|(?:\bfrom )?\b({_POINT}){TO}({_POINT})")
_OPEN = re.compile(
    rf"\b(?:(?P<since>since|starting) (?P<from>{_POINT}|{CLOCK})|from (?P<on>{_POINT})(?: onwards?|{TO}now)"
    rf"|(?P<how>after|before|until|till|up to) (?=DAY)(?P<edge>{_POINT}))"
)
_LISTED = re.compile(
    rf"(?:\b(?:on|in|during|over|within|for|from|of|at|about) )?{_MARK}(?:(?: and| or)?(?: on)? {_MARK})*"
)
_STEP = re.compile(
    r"\b(?:the )?(?:(?:day|night|week) (?:before|after)(?: that)?$|(?:previous|following|next) "
    r"(?:day|night|week)$)"
)
_EACH = re.compile(r"\b(?:(?:every|each|any) day|daily|ever|usually|typically|normally|of all time)\b")
_WEEKLY = re.compile(
    rf"\b(?:(?:on|at|during) )?(?:(weekday|weekend|{one_of(n for n in WEEKDAYS if n.endswith('day'))})s"
    rf"|(?:every|each|a) (weekday|weekend|{one_of(WEEKDAYS)}))\b"
)


def _minutes_off(match: re.Match[str]) -> str:
    minutes, hour = _MINUTES.get(match[1]) or int(match[1]), NUMBERS.get(match[3]) or int(match[3])
    return f"at {hour}:{minutes:02}" if match[2] == "past" else f"at {(hour - 2) % 12 + 1}:{60 - minutes:02}"


def _since_part(match: re.Match[str]) -> str:
    minutes = int((DAY_PARTS | LOOSE_DAY_PARTS)[match[1]].start.total_seconds() // 60) % 1440
    return f"since {minutes // 60:02}{minutes % 60:02}"


_IDIOM_REWRITES = (
    (rf"({one_of(_TENS)}) ({one_of(list(NUMBERS)[:9])})", lambda m: str(_TENS[m[1]] + NUMBERS[m[2]])),
    (rf"at (five|ten|twenty|5|10|20|25) (past|to) ({_HOUR_WORD})", _minutes_off),
    (rf"half ({_HOUR_WORD})", r"half past \1"),
    (r"(?:(?<=at )|(?<=after )|(?<=before )|(?<=around ))([1-9])([0-5]\d)(?![:.\d])", r"\1:\2"),
    (r"(\d\d?)([0-5]\d) ?([ap]m)", r"\1:\2\3"),
    (
        rf"({_MONTH}) {_NTH}{_IDIOM_TO}{_NTH}(?![:.]| ?[ap]m| {_MONTH})",
        lambda m: f"{m[1]} {m[2]} {m[3] or 'to'} {m[1]} {m[5]}",
    ),
    (
        rf"{_NO_MONTH}{_NTH}{_IDIOM_TO}{_NTH}(?: of)? ({_MONTH})",
        lambda m: f"{m[5]} {m[1]} {m[2] or 'to'} {m[5]} {m[4]}",
    ),
    (rf"(?:the )?first week of ({_MONTH})", r"\1 1 to \1 7"),
    (r"(?:between|from) (.{1,40}?) (?:and|to|until|till) now", r"since \1"),
    (r"since (?:i|we) \w+(?: \w+)? at", "since"),
    (rf"since (?:the )?({one_of(DAY_PARTS | LOOSE_DAY_PARTS)})", _since_part),
    (r"a week ago today|today last week", "7 days ago"),
    (r"(?:an )?hour and a half", "90 minutes"),
    (r"close to(?= \d|\s*midnight|\s*noon)", "around"),
    (r"this time yesterday", "24 hours ago"),
    (r"(today|yesterday|\w+day) am", r"\1 morning"),
    (r"(today|yesterday|\w+day) pm", r"\1 after noon"),
    (r"all (?:day|week)(?: long)?(?= \w*day| on| last| this)|earlier(?= this| on| in)|(?<=day )all day", ""),
    (r"all day|earlier$", "today"),
    (r"all week", "this week"),
    (r"all night", "overnight"),
)


def rewrite_idioms(words: str) -> str:
    """Rewrites the many ways to say a time into the few that the parser knows."""
    for pattern, meaning in _IDIOM_REWRITES:
        words = re.sub(rf"\b(?:{pattern})\b", meaning, words)
    return " ".join(words.split())


@dataclass(frozen=True, slots=True)
class DayPart:
    hours: HourRange
    is_daily: bool
    reading: str | None
    is_outside: bool


def take_day_part(words: str) -> tuple[str, DayPart | None]:
    """Removes a part of the day, such as "in the evening", from the words."""
    if not (match := _PART.search(words)):
        return words, None
    hours = _ALL_PARTS[match["part"]]
    if is_outside := (match["how"] or "").startswith("out") and "hours" in match["part"]:
        hours = HourRange(hours.end, hours.start + DAY)
    elif match["how"] in ("before", "after"):
        hours = (
            HourRange(0 * DAY, hours.start)
            if match["how"] == "before"
            else HourRange(hours.end, max(DAY, hours.end + 6 * _HOUR))
        )
    is_loose = match["part"] in LOOSE_DAY_PARTS or match["how"]
    reading = f'I took "{match[0]}" to mean {format_hours(hours)}.' if is_loose else None
    is_daily = bool(match["each"] or match["many"]) or match[0] in ("at night", "after dark", "after hours")
    return _without(words, match), DayPart(hours, is_daily or is_outside, reading, is_outside)


def take_hours(
    words: str, within: HourRange | None, has_begun: Callable[[timedelta], bool]
) -> tuple[str, HourRange | None, str | None]:
    """Removes hours, such as "between 2 and 4". With no am or pm, it also says how they were read."""
    if match := _RANGE.search(words):
        first, second = (each for each in match.groups() if each)
        hours = _range(first, second, within, has_begun)
        is_doubtful = len(clock_candidates(first)) > 1 and len(clock_candidates(second)) > 1
    elif match := _SINGLE.search(words):
        hours = _single(match["how"] or "at", match["clock"], within, has_begun)
        is_doubtful = len(clock_candidates(match["clock"])) > 1 or (match["how"] or "at").startswith(
            ("at", "ar", "ab")
        )
    else:
        return words, None, None
    return (
        _without(words, match),
        hours,
        f'I took "{match[0]}" to mean {format_hours(hours)}.' if is_doubtful else None,
    )


def clock_candidates(clock: str) -> list[timedelta]:
    """Returns what a clock time could mean, likeliest first. 1 to 6 are in the afternoon."""
    if clock.removesuffix("ish").strip() in ("noon", "midday", "midnight"):
        return [12 * _HOUR * ("night" not in clock)]
    if figures := re.search(r"(\d\d?)[:.]?(\d\d)?(?!\d)", clock):
        hour, minute = int(figures[1]), int(figures[2] or 0)
    else:
        hour = next(NUMBERS[word] for word in re.findall(one_of(NUMBERS), clock))
        minute = 30 * ("thirty" in clock)
    half = re.search(r"(?<![a-z])[ap]m\b|noon|midnight", clock)
    if hour > 24 or minute > 59 or (half and hour > 12 and half[0] != "pm"):
        raise TimeParseError(f'I know of no such time as "{clock}".')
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


def likeliest_clock(
    options: list[timedelta], within: HourRange | None, has_begun: Callable[[timedelta], bool]
) -> timedelta:
    if within:
        candidates = [*options, *(each + DAY for each in options)]
        return min(candidates, key=lambda each: max(within.start - each, each - within.end, 0 * DAY))
    return next(filter(has_begun, options), options[0])


def format_hours(hours: HourRange) -> str:
    start, end = (time(*divmod(each % DAY // timedelta(minutes=1), 60)) for each in (hours.start, hours.end))
    return f"{format_time(start)} to {format_time(end)}"


def _range(
    first: str, second: str, within: HourRange | None, has_begun: Callable[[timedelta], bool]
) -> HourRange:
    def length(start: timedelta, end: timedelta) -> timedelta:
        return (end - start) % DAY or DAY

    starts, ends = clock_candidates(first), clock_candidates(second)
    if len(ends) == 1:
        starts = [min(starts, key=lambda start: length(start, ends[0]))]
    start = likeliest_clock(starts, within, has_begun)
    return HourRange(start, start + min(length(start, end) for end in ends))


def _single(
    how: str, clock: str, within: HourRange | None, has_begun: Callable[[timedelta], bool]
) -> HourRange:
    options, day = clock_candidates(clock), within or HourRange(0 * DAY, DAY)
    if how in ("after", "past", "later than", "from"):
        start = likeliest_clock(sorted(options, reverse=True), within, has_begun)
        end = 6 * _HOUR if not start and not within else day.end  # "After midnight" is not the whole day.
        return HourRange(start, end if end > start else DAY * (1 + start // DAY))
    moment = likeliest_clock(options, within, has_begun)
    if how in ("before", "earlier than", "by", "until", "till", "up to"):
        return HourRange(day.start if day.start < (moment or DAY) else 0 * DAY, moment or DAY)
    slack = timedelta(minutes=15 if how == "at" and "ish" not in clock else 30)
    moment = moment if moment >= slack else moment + DAY  # A day's midnight is at its end.
    return HourRange(moment - slack, moment + slack)


def _without(words: str, match: re.Match[str]) -> str:
    return " ".join(f"{words[: match.start()]} {words[match.end() :]}".split())


@dataclass(frozen=True, slots=True)
class ParsedTime:
    rest: str
    when: TimeFilter | None
    readings: tuple[str, ...] = ()
    """Sentences that say how ambiguous words were read."""


def take_time(
    words: str, now: datetime, zone: tzinfo, before: TimeFilter | None = None, *, is_sequel: bool = False
) -> ParsedTime:
    """Removes the time phrases from the words, and parses them. Raises `TimeParseError`.

    If no days are named, those of `before` are used. In a follow-up (`is_sequel`), so are its hours.
    """
    reader = _TimeParser(rewrite_idioms(words), now, zone)
    when = reader.step(before) if before else None
    when = when or reader.read(before, is_sequel=is_sequel)
    if "DAY" in reader.words:
        raise TimeParseError('That names more than one time. Ask about one, or compare two with "vs".')
    return ParsedTime(" ".join(reader.words.split()), when, tuple(filter(None, reader.readings)))


class _TimeParser:
    def __init__(self, words: str, now: datetime, zone: tzinfo) -> None:
        self.words, self._now, self._zone = words, now, zone
        self._today = now.astimezone(zone).date()
        self._days: list[ParsedDays] = []
        self.readings: list[str | None] = []

    def step(self, before: TimeFilter) -> TimeFilter | None:
        """Such as "the day before", from the days of the last question."""
        first = before.stretches[0] if len(before.stretches) == 1 else None
        if not (first and first.start and first.end and first.is_whole_days and (match := self._take(_STEP))):
            return None
        size, day = 7 if "week" in match[0] else 1, first.start.astimezone(self._zone).date()
        day += size * DAY * (1 if re.search("after|next|following", match[0]) else -1)
        return replace(
            before, stretches=(whole_days(day, round((first.end - first.start) / DAY), self._zone),)
        )

    def read(self, before: TimeFilter | None, *, is_sequel: bool) -> TimeFilter | None:
        weekdays = tuple(day for m in _WEEKLY.finditer(self.words) for day in DAYS_OF_WORD[m[1] or m[2]])
        words, is_always = _EACH.subn("", _WEEKLY.sub("", self.words))
        words, is_overnight = re.subn(r"\bover ?night\b", "", words)
        self.words, self._days = mark_days(" ".join(words.split()), self._now, self._zone)
        self.readings += [each.reading for each in self._days]
        days = self._between() or self._open_ended() or self._listed()
        if len({each.hours for each in days}) > 1:  # As in "today or last night".
            spans = (
                s
                for each in days
                for s in TimeFilter((each.stretch,), each.hours).spans(None, self._now, self._zone)
            )
            return TimeFilter(tuple(TimeRange(span.start, span.end) for span in spans))
        stretches = tuple(each.stretch for each in days) or (
            before.stretches if before and not is_always else ()
        )
        within = NIGHT if is_overnight else days[0].hours if days else None
        hours, part = self._hours(
            within, is_today=self._is_today(stretches) and not (before and before.hours)
        )
        if not (days or weekdays or is_always or hours):
            return None
        if is_always and not (days or weekdays or hours):
            return TimeFilter((TimeRange(None, None),))
        if before and is_sequel and days and not hours:
            return self._with_hours_of(before, TimeFilter(stretches, None, weekdays))
        if hours and not stretches and not (is_always or weekdays or (part and part.is_daily)):
            days = [ParsedDays(whole_days(self._today, 1, self._zone), repeats=DAY)]
            stretches = (days[0].stretch,)
        if part and part.is_outside:  # It takes in the first morning, and stops with the last day.
            return TimeFilter(
                tuple(replace(each, is_whole_days=False) for each in stretches), hours, weekdays
            )
        if hours and len(days) == 1 and days[0].repeats and not self._has_begun(stretches[0], hours):
            stretches = (self._earlier(stretches[0], days[0].repeats),)
        return TimeFilter(stretches, hours, weekdays)

    def _hours(self, within: HourRange | None, *, is_today: bool) -> tuple[HourRange | None, DayPart | None]:
        self.words, part = take_day_part(self.words)
        within = part.hours if part else within
        self.words, hours, reading = take_hours(
            self.words, within, self._is_past if is_today else lambda _: True
        )
        self.readings.append(reading if hours or not part else part.reading)
        return hours or within, part

    def _with_hours_of(self, before: TimeFilter, when: TimeFilter) -> TimeFilter:
        """Unless they make no sense there, as last night's do not for "today"."""
        weekdays = when.weekdays or (() if self._is_one_day(when.stretches) else before.weekdays)
        kept = TimeFilter(when.stretches, before.hours, weekdays)
        is_sound = all(each.is_whole_days for each in when.stretches) and kept.spans(
            None, self._now, self._zone
        )
        return (
            kept if is_sound and not (before.hours == NIGHT and self._is_one_day(before.stretches)) else when
        )

    def _between(self) -> list[ParsedDays]:
        if not (match := self._take(_BETWEEN)):
            return []
        first, second = (each for each in match.groups() if each)
        start, end = self._edge(first, is_end=False), self._edge(second, is_end=True)
        if start >= end and self._named(first).repeats:  # "From Friday to Monday", asked on a Saturday.
            self._days = [
                replace(d, stretch=self._earlier(d.stretch, 7 * DAY)) if d is self._named(first) else d
                for d in self._days
            ]
            start = self._edge(first, is_end=False)
        if start >= end:
            raise TimeParseError("That time ends before it begins.")
        is_whole = all(re.fullmatch(_MARK, each) and not self._named(each).hours for each in (first, second))
        return [ParsedDays(TimeRange(start, end, is_whole and self._named(first).stretch.is_whole_days))]

    def _open_ended(self) -> list[ParsedDays]:
        if not (match := self._take(_OPEN)):
            return []
        if point := match["from"] or match["on"]:
            return [
                ParsedDays(
                    TimeRange(
                        self._edge(point, is_end=False) if "DAY" in point else self._latest(point), None
                    )
                )
            ]
        if match["how"] == "after":
            return [ParsedDays(TimeRange(self._edge(match["edge"], is_end=True), None))]
        return [ParsedDays(TimeRange(None, self._edge(match["edge"], is_end=match["how"] != "before")))]

    def _listed(self) -> list[ParsedDays]:
        match = self._take(_LISTED)
        return [self._named(each) for each in re.findall(_MARK, match[0])] if match else []

    def _edge(self, point: str, *, is_end: bool) -> datetime:
        """Where "tuesday", "tuesday evening" or "3pm on tuesday" begins or ends."""
        days, (rest, part) = self._named(point), take_day_part(re.sub(_MARK, "", point))
        stretch, hours = days.stretch, part.hours if part else days.hours
        assert stretch.start
        day = stretch.start.astimezone(self._zone).date()
        if clock := re.search(CLOCK, rest):
            moment = likeliest_clock(
                clock_candidates(clock[0]), hours, lambda at: local_to_utc(day, at, self._zone) <= self._now
            )
            return self._noted(clock[0], local_to_utc(day, moment, self._zone, is_end=is_end))
        if hours:
            return local_to_utc(day, hours.end if is_end else hours.start, self._zone, is_end=is_end)
        return (stretch.end or self._now) if is_end else stretch.start

    def _latest(self, clock: str) -> datetime:
        self.words, part = take_day_part(self.words)
        options = (
            [likeliest_clock(clock_candidates(clock), part.hours, self._is_past) % DAY]
            if part
            else clock_candidates(clock)
        )
        if match := self._take(re.compile(rf"^{_MARK}|{_MARK}$")):
            return self._edge(f"{match[0]} {clock}", is_end=False)
        moments = (
            local_to_utc(self._today - back * DAY, at, self._zone) for back in (0, 1, 2) for at in options
        )
        return self._noted(clock, max(moment for moment in moments if moment < self._now))

    def _noted(self, clock: str, moment: datetime) -> datetime:
        if len(clock_candidates(clock)) > 1:
            self.readings.append(f'I took "{clock}" to mean {format_time(moment.astimezone(self._zone))}.')
        return moment

    def _named(self, point: str) -> ParsedDays:
        return self._days[int(re.findall(r"DAY(\d+)", point)[0])]

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.search(self.words):
            self.words = " ".join(f"{self.words[: match.start()]} {self.words[match.end() :]}".split())
        return match

    def _is_past(self, clock: timedelta) -> bool:
        return local_to_utc(self._today, clock, self._zone) < self._now

    def _is_today(self, stretches: tuple[TimeRange, ...]) -> bool:
        return stretches == (whole_days(self._today, 1, self._zone),)

    def _is_one_day(self, stretches: tuple[TimeRange, ...]) -> bool:
        return all(
            each.start and each.end and each.end - each.start < 2 * DAY - DAY / 2 for each in stretches
        )

    def _has_begun(self, stretch: TimeRange, hours: HourRange) -> bool:
        return bool(TimeFilter((stretch,), hours).spans(None, self._now, self._zone))

    def _earlier(self, stretch: TimeRange, by: timedelta) -> TimeRange:
        assert stretch.start
        return whole_days(stretch.start.astimezone(self._zone).date() - by, 1, self._zone)
