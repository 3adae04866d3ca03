"""Formats times, durations, sizes, counts and lists for people to read.

A time is shown in the zone that it has, so convert it to the site's zone first.
"""

import re
from collections.abc import Sequence
from datetime import date, datetime, time

KB, MB, GB, TB = 10**3, 10**6, 10**9, 10**12
_DURATION_UNITS_S = {"d": 86_400, "h": 3600, "min": 60, "s": 1}
_NEAR_DAYS = {-1: "Yesterday", 0: "Today", 1: "Tomorrow"}
# Control codes, overrides of writing direction, and the surrogates for bytes that were not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def format_time(at: datetime | time, *, seconds: bool = False) -> str:
    """Such as "14:05", or "14:05:09"."""
    return f"{at:%H:%M:%S}" if seconds else f"{at:%H:%M}"


def format_weekday_time(at: datetime, *, seconds: bool = False) -> str:
    """Such as "Tue 14:05", for a time within a week of now."""
    return f"{at:%a} {format_time(at, seconds=seconds)}"


def format_date(day: date, *, year: bool = True, long: bool = False) -> str:
    """Such as "Tue 3 Mar 2026", or "Tuesday 3 March 2026"."""
    text = f"{day:%A} {day.day} {day:%B}" if long else f"{day:%a} {day.day} {day:%b}"
    return f"{text} {day.year}" if year else text


def format_datetime(at: datetime, *, seconds: bool = False, year: bool = True, zone: bool = False) -> str:
    """Such as "Tue 3 Mar 2026 14:05", or "Tue 3 Mar 14:05:09 CET"."""
    text = f"{format_date(at, year=year)} {format_time(at, seconds=seconds)}"
    return f"{text} {at:%Z}" if zone else text


def format_relative_date(day: date, today: date, *, long: bool = False) -> str:
    """Such as "Yesterday" or "Tue 3 Mar". The year is shown only if it is another year."""
    return _NEAR_DAYS.get((day - today).days) or format_date(day, year=day.year != today.year, long=long)


def format_relative_datetime(at: datetime, today: date) -> str:
    """Such as "Today 14:05" or "Tue 3 Mar 14:05"."""
    return f"{format_relative_date(at.date(), today)} {format_time(at)}"


def format_duration(seconds: float) -> str:
    """Such as "3 min 20 s": the largest unit and the next."""
    remaining_s = max(round(seconds), 0)  # The clock may have been set back.
    parts: list[tuple[int, str]] = []
    for unit, unit_s in _DURATION_UNITS_S.items():
        count, remaining_s = divmod(remaining_s, unit_s)
        if count or parts:
            parts.append((count, unit))
    return " ".join(f"{count} {unit}" for count, unit in parts[:2] if count) or "under a second"


def format_rough_duration(seconds: float) -> str:
    """Such as "6 hours" or "2.5 days", and at least "1 minute"."""
    if (minutes := max(round(seconds / 60), 1)) < 60:
        return format_count(minutes, "minute")
    if (hours := round(seconds / 3600)) <= 24:
        return format_count(hours, "hour")
    days = seconds / _DURATION_UNITS_S["d"]
    return format_count(round(days, 1) if days < 10 else round(days), "day")


def format_size(num_bytes: float) -> str:
    """Such as "2.5 GB", in decimal units."""
    for unit, unit_bytes in (("TB", TB), ("GB", GB), ("MB", MB)):
        if num_bytes >= unit_bytes:
            return f"{round(num_bytes / unit_bytes, 1):g} {unit}"
    return f"{num_bytes / KB:.0f} kB"


def format_count(count: float, singular: str, plural: str | None = None) -> str:
    """Such as "1 event" or "1,200 events"."""
    noun = singular if count == 1 else plural or f"{singular}s"
    return f"{count:,.10g} {noun}"


def format_list(items: Sequence[str], conjunction: str = "and") -> str:
    """Such as "a, b and c"."""
    if len(items) < 2:
        return "".join(items)
    return f"{', '.join(items[:-1])} {conjunction} {items[-1]}"


def as_sentence(text: str) -> str:
    """Gives text, such as an error's message, a capital and a full stop."""
    if not text:
        return text
    ending = "" if text.endswith((".", "?", "!")) else "."
    return text[0].upper() + text[1:] + ending


def printable(text: str) -> str:
    """Makes text from a model, a file or a user safe to show in a terminal."""
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", text)
