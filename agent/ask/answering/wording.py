"""Times, lengths and tallies, in words."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta, tzinfo

from agent.spans import Span
from agent.vocabulary import KIND_OF_LABEL, Kind
from camera.labels import Label

EVENTS = Kind("event", "events", frozenset())


def listed(items: Sequence[str], joint: str = "and") -> str:
    return f"{', '.join(items[:-1])} {joint} {items[-1]}" if len(items) > 1 else items[0]


def tally(tracks: Mapping[Label, int]) -> str:
    return listed([KIND_OF_LABEL[label].counted(tracks[label]) for label in Label if label in tracks])


def from_to(span: Span, zone: tzinfo) -> str:
    start, end = span.start.astimezone(zone), span.end.astimezone(zone)
    first_zone = f" {start:%Z}" if start.utcoffset() != end.utcoffset() else ""
    last_day = f"{day(end)} " if start.date() != end.date() else ""
    return f"from {day(start)} {clock(start)}{first_zone} to {last_day}{clock(end)} {end:%Z}"


def moment(at: datetime, zone: tzinfo) -> str:
    return f"{day(at.astimezone(zone))} {clock(at.astimezone(zone))}"


def day(at: datetime) -> str:
    return f"{at:%a} {at.day} {at:%b %Y}"


def clock(at: datetime) -> str:
    return f"{at:%H:%M:%S}".removesuffix(":00")


def length(span: timedelta) -> str:
    """In its two largest units."""
    left, parts = round(span.total_seconds()), list[tuple[int, str]]()
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1)):
        count, left = divmod(left, size)
        parts += [(count, unit)] * bool(count or parts)
    return " ".join(f"{count} {unit}" for count, unit in parts[:2] if count) or "under a second"
