"""The words in which answers name things, moments and spans of time."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime, time, timedelta, tzinfo

from agent.language.vocabulary import KIND_OF_LABEL, KIND_OF_WORD, ObjectKind
from agent.query.calendar import DAY, WeeklyHours, format_hours
from agent.query.filter import Filter
from agent.times import Span
from camera.types import Label
from common.text import format_date, format_datetime, format_duration, format_list, format_time

WEEK = timedelta(weeks=1)
WEEKDAY_NAMES = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_GROUPS = tuple(KIND_OF_WORD[word] for word in ("vehicle", "animal", "bike"))
_WEEKDAY_SETS = {(0, 1, 2, 3, 4): "weekdays", (5, 6): "weekends"}


def kinds_of(labels: Iterable[Label]) -> tuple[ObjectKind, ...]:
    """Returns the fewest kinds that cover the labels: cars, trucks, buses and motorcycles are vehicles."""
    left, kinds = set(labels), []
    for kind in (KIND_OF_LABEL[Label.PERSON], *_GROUPS, *KIND_OF_LABEL.values()):
        if kind.labels <= left:
            kinds.append(kind)
            left -= kind.labels
    return tuple(kinds)


def say_count(kind: ObjectKind, count: int) -> str:
    """Such as "no cars", "one car" or "3 cars"."""
    if count == 0:
        return "nobody" if kind.labels == {Label.PERSON} else f"no {kind.many}"
    return f"one {kind.one}" if count == 1 else kind.format_count(count)


def say_mean(mean: float) -> str:
    """Such as "0.04", "2.5" or "1,200"."""
    return f"{round(mean, 2 if mean < 1 else 1 if mean < 100 else 0):,.10g}"


def say_day(day: date, today: date) -> str:
    """Such as "today", "yesterday" or "on Sat 26 Dec"."""
    return {today: "today", today - DAY: "yesterday"}.get(day) or f"on {short_date(day, today)}"


def short_date(day: date, today: date) -> str:
    return format_date(day, year=day.year != today.year)


def say_moment(at: datetime, now: datetime, zone: tzinfo) -> str:
    """Such as "yesterday at 15:10"."""
    local = at.astimezone(zone)
    return f"{say_day(local.date(), now.astimezone(zone).date())} at {format_time(local)}"


def say_span(span: Span, now: datetime, zone: tzinfo) -> str:
    """Such as "today", "last week" or "yesterday from 14:00 to 16:00"."""
    start, end, today = span.start.astimezone(zone), span.end.astimezone(zone), now.astimezone(zone).date()
    is_running = span.end >= now
    if start.time() == time() and (is_running or end.time() == time()):
        return _say_days(start.date(), (end - timedelta(microseconds=1)).date(), today, is_running)
    first_day, last_day = say_day(start.date(), today), say_day(end.date(), today)
    first, last = (format_time(at, seconds=end - start < timedelta(minutes=5)) for at in (start, end))
    if is_running:
        return f"since {first} {first_day}"
    if start.date() == end.date() or (end.time() == time() and end.date() - start.date() == DAY):
        return f"{first_day} from {first} to {'midnight' if end.time() == time() else last}"
    if (first_day, first, last_day, last) == ("yesterday", "18:00", "today", "06:00"):
        return "last night"
    return f"from {first} {first_day} to {last} {last_day}"


def _say_days(first: date, last: date, today: date, is_running: bool) -> str:
    monday = today - today.weekday() * DAY
    if first == last:
        return say_day(first, today)
    if is_running:
        names = {today.replace(day=1): "this month", monday: "this week"}
        return names.get(first) or f"since {say_day(first, today).removeprefix('on ')}"
    if (first, last) == (monday - WEEK, monday - DAY):
        return "last week"
    if first.day == 1 and (last + DAY).day == 1 and last.replace(day=1) == first:
        return f"in {first:%B}" if first.year == today.year else f"in {first:%B %Y}"
    return f"from {short_date(first, today)} to {short_date(last, today)}"


def say_weekly(selection: Filter) -> Iterator[str]:
    """Yields the phrases for the hours of the week that a filter selects."""
    if selection.weekly_times:
        yield format_list([_say_weekly_hours(each) for each in selection.weekly_times])
    if selection.opening:
        yield "during opening hours" if selection.opening == "open" else "outside opening hours"
    if selection.except_times:
        yield f"except {format_list([_say_weekly_hours(each) for each in selection.except_times])}"


def _say_weekly_hours(weekly: WeeklyHours) -> str:
    days = _WEEKDAY_SETS.get(weekly.weekdays) or format_list(
        [f"{WEEKDAY_NAMES[n]}s" for n in weekly.weekdays]
    )
    phrases = [days and f"on {days}", weekly.hours and f"from {format_hours(weekly.hours)}"]
    return " ".join(filter(None, phrases)) or "all day"


def say_conditions(selection: Filter) -> Iterator[str]:
    """Yields the phrases for what the objects must do, such as "staying at least 5 min"."""
    if selection.except_labels:
        yield f"other than {format_list([kind.many for kind in kinds_of(selection.except_labels)])}"
    if selection.together:
        yield "together"
    if limits := _say_limits(selection.min_count, selection.max_count):
        yield f"({limits} at once)"
    shortest, longest = selection.dwell_s or None, selection.max_dwell_s
    if limits := _say_limits(
        *(None if each is None else format_duration(each) for each in (shortest, longest))
    ):
        yield f"staying {limits}"
    if selection.lines:
        way = f" {selection.direction}wards" if selection.direction else ""
        yield f"crossing {format_list(selection.lines, 'or')}{way}"


def _say_limits(least: object, most: object) -> str:
    if least and most:
        return f"exactly {least}" if least == most else f"{least} to {most}"
    return f"at least {least}" if least else f"at most {most}" if most else ""


def say_places(selection: Filter) -> Iterator[str]:
    if selection.zones:
        yield f"in {format_list(selection.zones, 'or')}"
    if selection.cameras:
        yield f"at {format_list(selection.cameras, 'or')}"
    if left_out := (*selection.except_cameras, *selection.except_zones):
        but = "but not at" if selection.cameras or selection.zones else "anywhere but"
        yield f"{but} {format_list(left_out, 'or')}"


def list_some(items: Sequence[str], limit: int) -> str:
    """Such as "a, b and 3 more"."""
    return format_list(items if len(items) <= limit else [*items[:limit], f"{len(items) - limit:,} more"])


def format_local(at: datetime, zone: tzinfo) -> str:
    """Formats a date and time in a zone, with seconds only if they are not zero."""
    return format_datetime(at.astimezone(zone), seconds=bool(at.second))


def format_span(span: Span, zone: tzinfo) -> str:
    """Formats a span exactly, such as "from Tue 3 Mar 2026 14:05 to 15:00 CET"."""
    start, end = span.start.astimezone(zone), span.end.astimezone(zone)
    first = format_datetime(start, seconds=bool(start.second), zone=start.utcoffset() != end.utcoffset())
    last = (
        format_time(end, seconds=bool(end.second)) if start.date() == end.date() else format_local(end, zone)
    )
    return f"from {first} to {last} {end.tzname()}"
