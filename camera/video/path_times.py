"""Reads a date and time from a file's name and its folders' names. It opens no file."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from itertools import chain
from pathlib import PurePath
from typing import Literal

DateOrder = Literal["ymd", "dmy", "mdy"]

MAX_FOLDERS = 6
# Devices whose clock was never set count from 1904, 1970, 1980 or 2000.
EARLIEST_DAY = date(2001, 1, 2)
# With an earlier two-digit year, the digits are far more likely a day or a month.
_EARLIEST_SHORT_YEAR = 13
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = (
    r"(?<![a-z])(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)(?![a-z])"
)
_FLAGS = re.VERBOSE | re.IGNORECASE | re.ASCII


@dataclass(frozen=True, slots=True)
class _DateForm:
    """One way to write a date, as three groups, and the orders that they may be in."""

    pattern: re.Pattern[str]
    orders: tuple[DateOrder, ...]
    needs_time: bool = False
    """In a file name, these digits are a serial number unless a time follows."""


def _form(pattern: str, *orders: DateOrder, needs_time: bool = False) -> _DateForm:
    return _DateForm(re.compile(rf"(?<!\d){pattern}", _FLAGS), orders, needs_time)


_SIX_DIGITS = _form(r"(\d\d)(\d\d)(\d\d)", "ymd", "dmy", "mdy", needs_time=True)
_SHORT_YEAR = _form(r"(\d\d?) [-_.] (\d\d?) [-_.] (\d\d) (?!\d)", "ymd", "dmy", "mdy", needs_time=True)
_DATE_FORMS = (
    _form(r"(20\d\d) [-_.]? (\d\d) [-_.]? (\d\d)", "ymd"),
    _form(rf"(20\d\d) [-_.\ Y年년]\ ? (\d\d?|{_MONTH}) [-_.\ M月월]\ ? (\d\d?) (?:[D日일]|(?!\d))", "ymd"),
    _form(rf"(\d\d?) (?:st|nd|rd|th)? [-_.\ ]* ({_MONTH}) [-_.,\ ]* (20\d\d)", "dmy"),
    _form(rf"({_MONTH}) [-_.\ ]* (\d\d?) (?:st|nd|rd|th)? [-_.,\ ]+ (20\d\d)", "mdy"),
    _form(r"(\d\d?) [-_.:\ ] (\d\d?) [-_.:\ ] (20\d\d)", "dmy", "mdy"),
    _form(r"(\d\d)(\d\d)(20\d\d)", "dmy", "mdy", needs_time=True),
    _SIX_DIGITS,
    _SHORT_YEAR,
)
_CLOCK = r"""
    (?P<hour> \d\d | (?<![\da-su-z]) \d (?=[-_.:h]) ) (?P<mark> [-_.:h\ 时時시\u2236\ua789]? )
    (?P<minute>[0-5]\d)
    (?: (?: (?P=mark) | [m分분] ) (?P<second>[0-5]\d) (?: [.,]\d{1,6} | \d{3} | [s秒초](?![a-z]) )?
      | [m分](?![a-z]) )?
    (?!\d)
    (?: [\ _]? (?P<half>[AP])\.?M\.? (?![a-z]) )?
    (?: (?: [-_\ ]? (?:UTC|GMT) (?P<named_offset> [-+][01]?\d (?:[:.]?[034][05])? ) (?!\d) )
      | (?P<utc> Z | [-_\ ]?(?:UTC|GMT) ) (?![a-z])
      | (?P<offset> [-+] (?:0\d|1[0-4]) [:_]? (?:00|30|45) ) (?![-_.:]?\d)
      | \ (?P<us_zone> (?-i: [ECMP][SD]T ) ) (?![a-z])
    )?"""
_CLOCK_AFTER_DATE = re.compile(rf"(?: ,?\s+at\s+ | [-_T\s.,@]{{0,3}} ) {_CLOCK}", _FLAGS)
_CLOCK_ALONE = re.compile(rf"(?<!\d) {_CLOCK}", _FLAGS)
_HOUR_AFTER_DATE = re.compile(r"[-_T\ ]? ([01]\d|2[0-3]) [H时時]? $", _FLAGS)
_MINUTE_AND_SECOND = re.compile(
    r"([0-5]\d)M([0-5]\d)S | ^M?([0-5]\d) (?: [-_.]? ([0-5]\d) )? (?![\da-z])", _FLAGS
)
# Seconds, milliseconds or microseconds since 1970, from 2011 to 2033.
_UNIX_TIME = re.compile(r"(?<!\d)(1[3-9]\d{8})(?:\.\d{1,6}|\d{3}|\d{6})?(?!\d)", re.ASCII)
_SPLIT_DATE = re.compile(
    rf"(?:^|/) (20\d\d) (?: /(?:\1)? )? [-_.]? (\d\d?|{_MONTH}) (?: / | (?<=/\d\d) [-_.]? ) (\d\d?) $", _FLAGS
)
# Pixel phones name files in UTC, and nothing else in the name or the file says so.
_UTC_PREFIX = re.compile(r"(?<![A-Za-z])PXL_20\d{6}_")
_US_ZONE_HOURS = {"E": -5, "C": -6, "M": -7, "P": -8}


@dataclass(frozen=True, slots=True)
class TimeOfDay:
    at: time
    precision_s: int
    zone: tzinfo | None = None
    """None for the site's."""


@dataclass(frozen=True, slots=True)
class PathTime:
    days: dict[DateOrder, date]
    """Each date that the digits can be read as."""
    clock: TimeOfDay | None
    date_text: str
    depth: int = 0
    """0 if the date is in the file's name, 1 if in its folder's, and so on."""
    span: tuple[int, int] | None = None
    """The part of the file's stem that was read."""
    default_order: DateOrder | None = None
    """The order to assume if nothing suggests another."""
    is_folder_time: bool = False
    """The time is a folder's, which may hold several files."""
    is_usually_utc: bool = False
    has_short_year: bool = False

    @property
    def spelling(self) -> str:
        """The date's pattern, which is equal for dates that are written in the same way."""
        return re.sub(r"\d\d?", "9", self.date_text)


def read_path_time(path: PurePath, is_counter: bool = False) -> PathTime | None:
    """Returns the date and time in a path, if it has any.

    `is_counter` says that a name without a date, such as 000012, is a serial number and not a time.
    """
    stem = path.stem.replace("\N{NARROW NO-BREAK SPACE}", " ")
    folders = path.parent.parts[-MAX_FOLDERS:]
    found, in_folders = _in_name(stem), _in_folders(folders, "" if is_counter else stem)
    # Without a four-digit year, a start and an end such as 151020-151100 look like a date and a time.
    is_weak = found and found.clock and found.has_short_year
    if found and in_folders and is_weak and not _is_within_a_day(found, in_folders):
        is_bare = found.span is not None and found.span[0] == 0
        found = None if is_bare and in_folders.clock else found
    if found and found.clock:
        return replace(found, is_usually_utc=bool(_UTC_PREFIX.search(stem)))
    found = found or in_folders
    for depth, name in enumerate((stem, *folders[-1:])):
        unix = _unix_time(name, depth)
        # Digits that disagree with a date beside them are an id.
        is_consistent = unix and (not found or _is_within_a_day(unix, found))
        if is_consistent and (depth == 0 or not (found and found.clock and found.clock.precision_s == 1)):
            return unix
    return found


def _is_within_a_day(one: PathTime, other: PathTime) -> bool:
    return any(abs((a - b).days) <= 1 for a in one.days.values() for b in other.days.values())


def _unix_time(name: str, depth: int) -> PathTime | None:
    if not (match := _UNIX_TIME.search(name)):
        return None
    at = datetime.fromtimestamp(int(match[1]), UTC)
    span = None if depth else match.span()
    return PathTime({"ymd": at.date()}, TimeOfDay(at.time(), 1, UTC), match[0], depth, span, None, depth > 0)


def _in_name(stem: str) -> PathTime | None:
    """Finds the first date that a time follows, or else the first date and a time from elsewhere."""
    dateless = None
    for form, match, found in _dates(stem):
        after = _CLOCK_AFTER_DATE.match(stem, match.end())
        if found.has_short_year and (dateless or (after and _is_start_and_end(form, match, after))):
            continue
        if after and (clock := _clock(after)) and (clock.precision_s == 1 or not _is_all_digits(form, after)):
            return replace(found, clock=clock, span=(match.start(), after.end()))
        if not (dateless or form.needs_time or stem[match.end() : match.end() + 1].isdigit()):
            dateless = replace(found, span=match.span())
    if dateless is None or dateless.span is None:
        return None
    start, end = dateless.span
    for other in chain(_CLOCK_ALONE.finditer(stem, 0, start), _CLOCK_ALONE.finditer(stem, end)):
        if other["second"] and (clock := _clock(other)):
            return replace(dateless, clock=clock, span=(min(start, other.start()), max(end, other.end())))
    return dateless


def _is_start_and_end(form: _DateForm, first: re.Match[str], second: re.Match[str]) -> bool:
    """Whether the "date" and the time are two times in one hour or the next, as in 08.15.20-08.16.00."""
    is_alike = form is _SHORT_YEAR and second["mark"] == first[0][-3] == "." and second["second"]
    return bool(is_alike and (int(second["hour"]) - int(first[1])) % 24 <= 1 and int(first[1]) < 24)


def _is_all_digits(form: _DateForm, clock: re.Match[str]) -> bool:
    """Whether it is just ten digits, which are as likely a Unix time or a serial number as a date."""
    return form is _SIX_DIGITS and not clock["mark"]


def _dates(text: str) -> Iterator[tuple[_DateForm, re.Match[str], PathTime]]:
    for form in _DATE_FORMS:
        for match in form.pattern.finditer(text):
            days = {order: day for order in form.orders if (day := _day(match.groups(), order))}
            if days:
                is_short = form in (_SIX_DIGITS, _SHORT_YEAR)
                default: DateOrder | None = "ymd" if form is _SIX_DIGITS else None
                yield (
                    form,
                    match,
                    PathTime(days, None, match[0], default_order=default, has_short_year=is_short),
                )


def _day(groups: Sequence[str], order: DateOrder) -> date | None:
    year, month, day = (groups[order.index(letter)] for letter in "ymd")
    if len(year) < 4 and not _EARLIEST_SHORT_YEAR <= int(year) <= datetime.now(UTC).year % 100 + 1:
        return None
    try:
        number = int(month) if month.isdigit() else _MONTHS.index(month[:3].lower()) + 1
        found = date(2000 + int(year) % 100, number, int(day))
    except ValueError:
        return None  # Digits that only look like a date, such as a serial number.
    return found if found >= EARLIEST_DAY else None


def _clock(match: re.Match[str]) -> TimeOfDay | None:
    hour = int(match["hour"])
    if hour > 23 or (hour == 0 and not match["second"] and not match["mark"]):
        return None  # "0001" is far more often a counter than a minute past midnight.
    if match["half"] and hour <= 12:
        hour = hour % 12 + (12 if match["half"].upper() == "P" else 0)
    at = time(hour, int(match["minute"]), int(match["second"] or 0))
    return TimeOfDay(at, 1 if match["second"] else 60, _zone(match))


def _zone(match: re.Match[str]) -> tzinfo | None:
    if match["utc"]:
        return UTC
    if name := match["us_zone"]:
        # CST is also China's and Cuba's, so it is left to the site's zone.
        hours = _US_ZONE_HOURS[name[0]] + (name[1] == "D")
        return None if name == "CST" else timezone(timedelta(hours=hours))
    offset = match["named_offset"] or match["offset"]
    if not offset or (match["offset"] and offset[0] == "-" and _is_end_or_counter(match)):
        return None
    digits = re.sub(r"\D", "", offset)
    hours_text, minutes = (digits, "0") if len(digits) <= 2 else (digits[:-2], digits[-2:])
    return timezone(int(f"{offset[0]}1") * timedelta(hours=int(hours_text), minutes=int(minutes)))


def _is_end_or_counter(match: re.Match[str]) -> bool:
    """Whether a dash and four digits are not an offset from UTC, as in "0815-0900" and "081530-0130"."""
    is_american = re.fullmatch(r"-(?:0[2-9]|10)[:_]?00|-0[23][:_]?30", match["offset"])
    return not match["second"] or not (is_american or match[0].upper().startswith("T"))


def _in_folders(folders: Sequence[str], stem: str) -> PathTime | None:
    """Finds the date in the nearest folder that has one, and the time in the names below that."""
    for depth in range(1, len(folders) + 1):
        name, above = folders[-depth], folders[: len(folders) - depth + 1]
        below = folders[len(above) :]
        if found := _split_date(above):
            return _with_time(replace(found, depth=depth), None, below, stem)
        for form, match, found in _dates(name):
            found, rest = replace(found, depth=depth), name[match.end() :]
            if form.needs_time and match.start():
                continue
            after = _CLOCK_AFTER_DATE.match(rest)
            if after and (clock := _clock(after)) and not _is_all_digits(form, after):
                own = _with_time(found, None, (), stem)
                return own if own.clock else replace(found, clock=clock, is_folder_time=True)
            hour = None if form.needs_time else _HOUR_AFTER_DATE.match(rest)
            if not rest or (not form.needs_time and (hour or not rest[0].isdigit())):
                return _with_time(found, int(hour[1]) if hour else None, below, stem)
    return None


def _split_date(folders: Sequence[str]) -> PathTime | None:
    """Finds a date that ends in the last of `folders`, such as 2025/06/07 or 2025-06/07."""
    text = "/".join(folders[-3:])
    match = _SPLIT_DATE.search(text)
    if match and (day := _day(match.groups(), "ymd")):
        return PathTime({"ymd": day}, None, match[0].lstrip("/"))
    return None


def _with_time(found: PathTime, hour: int | None, folders: Sequence[str], stem: str) -> PathTime:
    """Adds the time, from folders for the hour and the minute if there are any, and from the file's name."""
    numbers = [] if hour is None else [hour]
    numbers += [int(match[1]) for name in folders if (match := re.fullmatch(r"H?([0-5]\d)H?", name, _FLAGS))]
    if numbers and numbers[0] > 23:
        numbers = []
    for match in _CLOCK_ALONE.finditer(stem):
        is_plain = match["second"] or (not numbers and (match["mark"] or match.start() == 0))
        if is_plain and (clock := _clock(match)):
            return replace(found, clock=clock, span=match.span())
    if len(numbers) > 1:
        second = re.match(r"[0-5]\d(?!\d)", stem, re.ASCII)
        at = time(numbers[0], numbers[1], int(second[0]) if second else 0)
        return replace(
            found, clock=TimeOfDay(at, 1 if second else 60), span=second.span() if second else None
        )
    if numbers and (rest := _MINUTE_AND_SECOND.search(stem)):
        minute, *seconds = map(int, filter(None, rest.groups()))
        # Recorders that keep every camera under one folder for the hour, as Frigate does, count in UTC.
        is_shared = len(folders) == 2 and folders[0].isdigit() and bool(re.fullmatch(r"\d\d\.\d\d", stem))
        clock = TimeOfDay(time(numbers[0], minute, sum(seconds)), 1 if seconds else 60)
        return replace(found, clock=clock, span=(0, rest.end()), is_usually_utc=is_shared)
    return replace(found, clock=TimeOfDay(time(numbers[0]), 3600)) if numbers else found
