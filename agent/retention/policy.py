"""Decides what to remove. It touches no file and no row."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from heapq import merge

GB = 10**9
# Whatever is this new may still turn out to belong to an event, or has not been looked at by anyone.
QUIET_GRACE = timedelta(minutes=1)
EVENT_GRACE = timedelta(hours=1)


@dataclass(frozen=True, slots=True)
class Retention:
    quiet_days: float = 7.0
    event_days: float = 30.0
    """Events are never kept for less time than quiet footage, whatever this says."""
    max_bytes: int | None = None
    min_free_bytes: int = 2 * GB

    def excess_bytes(self, used_bytes: int, free_bytes: int) -> int:
        over_cap = 0 if self.max_bytes is None else used_bytes - self.max_bytes
        return max(over_cap, self.min_free_bytes - free_bytes, 0)


@dataclass(frozen=True, slots=True)
class Item:
    """A segment, or an event with its files."""

    id: int
    is_event: bool
    kept_since: datetime
    size_bytes: int


@dataclass(frozen=True, slots=True)
class Holdings:
    """All that is neither protected nor in use. Each is oldest first, and is read no further than need be."""

    quiet_footage: Iterable[Item]
    event_footage: Iterable[Item]
    imported_events: Iterable[Item]
    live_events: Iterable[Item]


def choose(holdings: Holdings, retention: Retention, now: datetime, excess_bytes: int) -> Iterator[Item]:
    """What is past its age, and as much more as frees `excess_bytes`, the least valuable first."""
    event_days = max(retention.event_days, retention.quiet_days)
    # An imported event holds its own video. A live one is only pictures, so removing it gains least.
    event_video = merge(holdings.event_footage, holdings.imported_events, key=lambda item: item.kept_since)
    tiers = [
        _Tier(iter(holdings.quiet_footage), retention.quiet_days, QUIET_GRACE),
        _Tier(iter(event_video), event_days, EVENT_GRACE),
        _Tier(iter(holdings.live_events), event_days, EVENT_GRACE),
    ]
    for tier in tiers:
        while item := tier.take_older_than(tier.age_limit_s, now):
            excess_bytes -= item.size_bytes
            yield item
    for tier in tiers:
        while excess_bytes > 0 and (item := tier.take_older_than(tier.grace_s, now)):
            excess_bytes -= item.size_bytes
            yield item


class _Tier:
    def __init__(self, items: Iterator[Item], days: float, grace: timedelta) -> None:
        self.grace_s = grace.total_seconds()
        self.age_limit_s = max(days * 86_400, QUIET_GRACE.total_seconds())
        self._items = items
        self._oldest = next(items, None)

    def take_older_than(self, age_s: float, now: datetime) -> Item | None:
        item = self._oldest
        if item is None or (now - item.kept_since).total_seconds() <= age_s:
            return None
        self._oldest = next(self._items, None)
        return item
