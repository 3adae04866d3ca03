"""Time phrases, and the spans that they mean in the site's zone."""

import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo

from agent.spans import Span

_WEEKDAYS = {
    name: number
    for number, names in enumerate(
        # "sat" and "sun" are left out, being ordinary words.
        (
            "monday mon",
            "tuesday tues tue",
            "wednesday weds wed",
            "thursday thurs thur thu",
            "friday fri",
            "saturday",
            "sunday",
        )
    )
    for name in names.split()
}
_NUMBERS = {
    word: number
    for number, word in enumerate(
        ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"), 1
    )
}
_UNITS = {
    **dict.fromkeys(("minute", "min"), timedelta(minutes=1)),
    **dict.fromkeys(("hour", "hr", "h"), timedelta(hours=1)),
    "day": timedelta(days=1),
    "week": timedelta(weeks=1),
}
# In hours after the day's midnight. The small hours belong both to the morning and to the night before.
_PARTS = {None: (0, 24), "morning": (0, 12), "afternoon": (12, 18), "evening": (18, 24), "night": (18, 30)}
_LONGEST = timedelta(days=100 * 365)

_NUMBER, _UNIT, _WEEKDAY = ("|".join(names) for names in (_NUMBERS, _UNITS, _WEEKDAYS))
TIME_PHRASE = re.compile(
    rf"""\b (?P<since>since\ )? (?:
        (?P<week> this\ week | (?<!the\ )last\ week )
      | (?:the\ )? (?:last|past)\ (?:
            (?P<number>[0-9]{{1,6}}|{_NUMBER}) \ ? (?P<units>{_UNIT})s? | (?P<unit>{_UNIT})
        )
      | (?P<night> last\ night | overnight | tonight )
      | (?: this (?=\ (?:morning|afternoon|evening)\b) | (?P<day>today|yesterday|(?:last\ )?(?:{_WEEKDAY})) )
        (?: \ (?P<part>morning|afternoon|evening|night) )?
    ) \b""",
    re.VERBOSE,
)


def span_of(phrase: re.Match[str], now: datetime, zone: tzinfo) -> Span:
    """What a match of `TIME_PHRASE` means. It ends by `now`, so one still to come ends before its start."""
    now = now.astimezone(UTC)
    local = now.astimezone(zone)
    if phrase["week"]:
        monday = local.date() - timedelta(days=local.weekday() + (7 if phrase["week"] == "last week" else 0))
        span = _hours_of(monday, (0, 7 * 24), zone)
    elif unit := phrase["units"] or phrase["unit"]:
        span = Span(_back_from(local, phrase["number"] or "1", _UNITS[unit]), now)
    elif phrase["night"]:
        span = _hours_of(local.date() - timedelta(days=1), _PARTS["night"], zone)
        if phrase["night"] == "tonight" and span.end <= now:
            span = _hours_of(local.date(), _PARTS["night"], zone)
    else:
        span = _named_day(phrase["day"] or "today", _PARTS[phrase["part"]], now, zone)
    return Span(span.start, now if phrase["since"] else min(span.end, now))


def _back_from(local: datetime, number: str, unit: timedelta) -> datetime:
    """Hours are time elapsed; days go back to the same time on the wall clock."""
    length = min(unit * (_NUMBERS.get(number) or int(number)), _LONGEST)
    return local.astimezone(UTC) - length if unit < timedelta(days=1) else (local - length).astimezone(UTC)


def _named_day(name: str, hours: tuple[int, int], now: datetime, zone: tzinfo) -> Span:
    today = now.astimezone(zone).date()
    if name in ("today", "yesterday"):
        return _hours_of(today - timedelta(days=name == "yesterday"), hours, zone)
    days_ago = (today.weekday() - _WEEKDAYS[name.removeprefix("last ")]) % 7
    if days_ago == 0 and (name.startswith("last ") or _hours_of(today, hours, zone).start > now):
        days_ago = 7
    return _hours_of(today - timedelta(days=days_ago), hours, zone)


def _hours_of(day: date, hours: tuple[int, int], zone: tzinfo) -> Span:
    # Adding to a zoned time moves the wall clock, so a day lasts 23 or 25 hours when the clocks change.
    midnight = datetime.combine(day, time(), zone)
    start, end = ((midnight + timedelta(hours=hour)).astimezone(UTC) for hour in hours)
    return Span(start, end)
