"""Parses the days in a sentence, such as "yesterday" or "the last two weeks"."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, tzinfo

from agent.language.time_filter import (
    AMOUNTS,
    DAY,
    MONTHS,
    NIGHT,
    UNITS,
    WEEKDAYS,
    HourRange,
    TimeParseError,
    TimeRange,
    local_to_utc,
    whole_days,
)
from agent.language.vocabulary import KIND_OF_WORD, one_of
from common.text import format_date

_MAX_LENGTH = timedelta(days=100 * 365)
_WEEK = 7 * DAY
_WEEKDAY, _MONTH = one_of(WEEKDAYS), one_of(MONTHS)
_AMOUNT = rf"(?P<amount>\d{{1,6}}(?:\.\d{{1,2}})?|(?:a )?half(?: an?)?|(?:an? )?{one_of(AMOUNTS)}(?: of)?)"
_UNIT = rf"(?P<unit>{one_of(UNITS)})s?"
_NOT_A_DAY = rf"(?![:./-]\d| ?[ap]m\b| oclock| {one_of(KIND_OF_WORD)}\b)"
_NTH = rf"(?:the )?(?P<day>\d{{1,2}})(?:st|nd|rd|th)?\b{_NOT_A_DAY}"
_YEAR, _NAMED = r"(?: (?P<year>(?:19|20)\d\d))?", rf"(?:{_WEEKDAY} )?"
_THEN = (
    r"(?=$| (?:at|on|in|by|near|and|or|to|until|till|after|before|between|from|around|about|vs|[A-Z]\w*)\b)"
)
_LEAD = "on last this since from until till to before after between and or vs than about"
_SUBJECT_WORDS = "who that he she they i we has have had was were is the a of morning evening afternoon"


@dataclass(frozen=True, slots=True)
class ParsedDays:
    stretch: TimeRange
    hours: HourRange | None = None
    repeats: timedelta | None = None
    """How far back the previous occurrence is, if the words could also mean that."""
    reading: str | None = None


def mark_days(words: str, now: datetime, zone: tzinfo) -> tuple[str, list[ParsedDays]]:
    """Replaces each mention of days with DAY0, DAY1 and so on, and returns what each means."""
    calendar, found = _Calendar(now.astimezone(zone), zone), list[ParsedDays]()
    words = expand_weekends(words)
    for pattern, read in _FORMS:
        while match := pattern.search(words):
            found.append(read(calendar, match))
            words = f"{words[: match.start()]}DAY{len(found) - 1}{words[match.end() :]}"
    return words, found


def expand_weekends(words: str) -> str:
    """Expands "sat" and "sun" where they are days, and not as in "who sat in the sun"."""

    def spell(match: re.Match[str]) -> str:
        before, rest = words[: match.start()].rstrip().rpartition(" ")[2], words[match.end() :]
        is_dated = re.match(rf" (?:morning|afternoon|evening|night|\d|{_MONTH} \d|the \d)", rest)
        is_free = before not in _SUBJECT_WORDS.split() and (before not in KIND_OF_WORD or match[0] == "sun")
        is_placed = re.match(_THEN, rest) and (before in _LEAD.split() or (is_free and rest[:4] != " on "))
        is_day = is_placed or (is_dated and before not in _SUBJECT_WORDS.split())
        return {"sat": "saturday", "sun": "sunday"}[match[0]] if is_day else match[0]

    return re.sub(r"\b(?:sat|sun)\b", spell, words)


class _Calendar:
    def __init__(self, local: datetime, zone: tzinfo) -> None:
        self._local, self._zone, self._today = local, zone, local.date()
        self._monday = self._today - self._today.weekday() * DAY

    def recent(self, match: re.Match[str]) -> ParsedDays:
        """Hours are time elapsed. Days go back to the same time on the wall clock."""
        length, now = _length(match), self._local.astimezone(UTC)
        start = now - length if UNITS[match["unit"]] < DAY else (self._local - length).astimezone(UTC)
        return ParsedDays(TimeRange(start, None))

    def lately(self, match: re.Match[str]) -> ParsedDays:
        is_just = "just" in match[0] or "moment" in match[0]
        start = self._local.astimezone(UTC) - (timedelta(minutes=10) if is_just else DAY)
        taken = "10 minutes" if is_just else "24 hours"
        return ParsedDays(TimeRange(start, None), reading=f'I took "{match[0]}" to mean the last {taken}.')

    def ago(self, match: re.Match[str]) -> ParsedDays:
        length, unit = _length(match), UNITS[match["unit"]]
        if unit == DAY:
            return self._days(self._today - length)
        moment, slack = (
            self._local.astimezone(UTC) - length,
            min(length / 4, max(unit, timedelta(minutes=15)) / 2),
        )
        reading = f'I looked a little to either side of "{match[0]}".'
        return ParsedDays(TimeRange(moment - slack, moment + slack), reading=reading)

    def nights(self, match: re.Match[str]) -> ParsedDays:
        count = min(max(round(_amount(match["amount"])), 1), _MAX_LENGTH.days)
        return self._days(self._today - count * DAY, 1 if match["ago"] else count, NIGHT)

    def relative(self, match: re.Match[str]) -> ParsedDays:
        if match[0] == "tonight":
            is_young = self._local >= local_to_utc(self._today - DAY, NIGHT.end, self._zone)
            return self._days(self._today - DAY * (not is_young), 1, NIGHT)
        back = (
            ("yesterday" in match[0] or "night" in match[0])
            + ("before" in match[0])
            - (match[0] == "tomorrow")
        )
        return self._days(self._today - back * DAY, 1, NIGHT if "night" in match[0] else None)

    def period(self, match: re.Match[str]) -> ParsedDays:
        back = 2 if "before" in match[0] else -1 if "next" in match[0] else int("last" in match[0])
        if "weekend" in match[0]:
            is_on = self._today.weekday() >= 5
            return self._days(self._monday + 5 * DAY - (back or not is_on) * _WEEK, 2)
        if "week" in match[0]:
            return self._days(self._monday - back * _WEEK, 7)
        if "year" in match[0]:
            return self._months(self._today.year - back, 1, 12)
        return self._months(self._today.year, self._today.month - back, 1)

    def week_of(self, match: re.Match[str]) -> ParsedDays:
        day = self._latest(match, [(MONTHS[match["month"]], int(match["day"]))])
        return self._days(day - day.weekday() * DAY, 7)

    def weekday(self, match: re.Match[str]) -> ParsedDays:
        number, latest = WEEKDAYS[match["name"]], (self._today.weekday() - WEEKDAYS[match["name"]]) % 7
        if (re.search(r"\bweeks?\b", match[0]) and "ago" not in match[0]) or match[0].startswith("next"):
            weeks = -1 if "next" in match[0] else int("last" in match[0])
            return self._days(self._monday + number * DAY - weeks * _WEEK)
        back = (latest or 7 * ("last" in match[0])) + 7 * ("before last" in match[0] or "ago" in match[0])
        day = self._today - back * DAY
        is_doubtful = "last" in match[0] or not back
        reading = f'I took "{match[0]}" to mean {_format_date(day)}.' if is_doubtful and back else None
        return ParsedDays(whole_days(day, 1, self._zone), repeats=_WEEK, reading=reading)

    def dated(self, match: re.Match[str]) -> ParsedDays:
        parts = match.groupdict()
        name = parts.get("month")
        months = [MONTHS.get(name) or int(name)] if name else range(1, 13)
        return self._days(self._latest(match, [(month, int(match["day"])) for month in months]))

    def numeric(self, match: re.Match[str]) -> ParsedDays:
        """Of 3 April and 4 March, footage is likelier to be asked about for the more recent."""
        first, second = int(match["first"]), int(match["second"])
        day = self._latest(match, [(first, second), (second, first)])
        is_doubtful = first != second and max(first, second) <= 12
        reading = f'I took "{match[0]}" to mean {_format_date(day)}.' if is_doubtful else None
        return ParsedDays(whole_days(day, 1, self._zone), reading=reading)

    def month(self, match: re.Match[str]) -> ParsedDays:
        number = MONTHS[match["month"]]
        is_past = number > self._today.month or (number == self._today.month and "last" in match[0])
        return self._months(int(match["year"] or self._today.year - is_past), number, 1)

    def _latest(self, match: re.Match[str], choices: Iterable[tuple[int, int]]) -> date:
        given, dates = match.groupdict().get("year"), []
        years = (
            [int(given) + 2000 * (len(given) == 2)]
            if given
            else range(self._today.year - 8, self._today.year + 1)
        )
        for month, day in choices:
            for year in years:
                with suppress(ValueError):  # No such day, which is reported below if that goes for all.
                    dates.append(date(year, month, day))
        if not dates or not 1970 <= dates[0].year < 3000:
            raise TimeParseError(f'I know of no such date as "{match[0]}".')
        return max((day for day in dates if day <= self._today), default=dates[0])

    def _months(self, year: int, month: int, count: int) -> ParsedDays:
        first, after = (date(year + (m - 1) // 12, (m - 1) % 12 + 1, 1) for m in (month, month + count))
        return self._days(first, (after - first).days)

    def _days(self, first: date, count: int = 1, hours: HourRange | None = None) -> ParsedDays:
        return ParsedDays(whole_days(first, count, self._zone), hours)


def _amount(words: str | None) -> float:
    if not words or "half" in words:
        return 0.5 if words else 1
    return AMOUNTS.get(re.sub(r"^an? | of$", "", words)) or float(words)


def _length(match: re.Match[str]) -> timedelta:
    return min(UNITS[match["unit"]] * _amount(match["amount"]), _MAX_LENGTH)


def _format_date(day: date) -> str:
    return format_date(day, year=False, long=True)


_PERIOD = "(?:weekend|week|month|year)"
_PATTERNS: tuple[tuple[str, Callable[[_Calendar, re.Match[str]], ParsedDays]], ...] = (
    (rf"(?:the )?week of (?P<month>{_MONTH}) {_NTH}", _Calendar.week_of),
    (r"(?P<year>\d{4})(?P<sign>[./-])(?P<month>\d\d?)(?P=sign)(?P<day>\d\d?)", _Calendar.dated),
    # A date keeps to one sign, and "9.30-10.30" does not.
    (
        rf"{_NAMED}(?P<first>\d\d?)(?P<sign>[./-])(?P<second>\d\d?)(?P=sign)(?P<year>\d{{4}}|\d\d)",
        _Calendar.numeric,
    ),
    (rf"{_NAMED}(?P<first>\d\d?)/(?P<second>\d\d?)", _Calendar.numeric),
    (rf"{_NAMED}(?<![:.]){_NTH}(?: of | )(?P<month>{_MONTH})\b(?! (?:have|be)\b){_YEAR}", _Calendar.dated),
    (rf"{_NAMED}(?P<month>{_MONTH}) {_NTH}{_YEAR}", _Calendar.dated),
    (rf"(?:{_WEEKDAY} (?:the )?|the )(?P<day>\d\d?)(?:st|nd|rd|th){_THEN}", _Calendar.dated),
    (rf"(?:the )?(?:last|past) {_AMOUNT} nights(?P<ago>)", _Calendar.nights),
    (rf"{_AMOUNT} nights? (?P<ago>ago)", _Calendar.nights),
    (rf"a week ago (?:on )?(?P<name>{_WEEKDAY})", _Calendar.weekday),
    (rf"(?:last|this) week (?:on )?(?P<name>{_WEEKDAY})", _Calendar.weekday),
    (
        rf"(?:(?:this past|last|this|next|the) )?(?P<name>{_WEEKDAY})(?: before last"
        r"| (?:of )?(?:last|this) week)?",
        _Calendar.weekday,
    ),
    (rf"(?:the )?{_PERIOD} before last|(?:this past|the|the last|the past) weekend", _Calendar.period),
    (rf"(?<!the )(?:this|last|next) {_PERIOD}", _Calendar.period),
    (rf"(?:the |this )?(?:last|past|previous) (?:{_AMOUNT} ?)?{_UNIT}", _Calendar.recent),
    (rf"{_AMOUNT} ?{_UNIT} ago", _Calendar.ago),
    (r"(?:the )?(?:day before yesterday|night before last)|last night|tonight|tomorrow", _Calendar.relative),
    (
        r"(?:earlier )?today|yesterdays?|todays"
        r"|this(?= (?:early |late )?(?:morning|afternoon|evening|lunch))",
        _Calendar.relative,
    ),
    (r"recently|lately|just now|a moment ago", _Calendar.lately),
    (rf"(?P<month>{_MONTH}) (?P<year>(?:19[7-9]|20\d)\d)", _Calendar.month),
    (
        rf"(?:(?:in|during|last|this|for) |(?<=since )|(?<=fore ))(?P<month>{_MONTH})(?P<year>){_THEN}",
        _Calendar.month,
    ),
)
_FORMS = [(re.compile(rf"\b(?:{pattern})\b"), read) for pattern, read in _PATTERNS]
