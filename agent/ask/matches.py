"""The matches of a filter as arrays, and the arithmetic on their times.

Times are microseconds since 1970, as the database stores them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import reduce
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import String, cast
from sqlmodel import Session, col, func, select

from agent.db.filters import EventFilter
from agent.db.stays import find_split_stays, once_per_stay
from agent.db.tables import EPOCH, MICROSECOND, EventRow, TrackRow
from agent.times import Span

MAX_CITED = 1000
MICROS_PER_S = 1_000_000

Integers = NDArray[np.int64]


def to_micros(at: datetime) -> int:
    return (at - EPOCH) // MICROSECOND


def from_micros(micros: int | np.int64) -> datetime:
    return EPOCH + int(micros) * MICROSECOND


def span_edges(spans: Sequence[Span]) -> tuple[Integers, Integers]:
    """Returns the starts and the ends of the spans."""
    starts = np.array([to_micros(span.start) for span in spans], np.int64)
    return starts, np.array([to_micros(span.end) for span in spans], np.int64)


def seconds_within(spans: Sequence[Span], starts: Integers, ends: Integers) -> NDArray[np.float64]:
    """Returns how much of each interval lies in the spans, which must be sorted and must not overlap."""
    if not spans:
        return np.zeros(len(starts))
    firsts, lasts = span_edges(spans)
    before = np.concatenate([[0], np.cumsum(lasts - firsts)])

    def covered_by(at: Integers) -> Integers:
        index = np.maximum(np.searchsorted(firsts, at, "right") - 1, 0)
        return np.asarray(before[index] + np.clip(at - firsts[index], 0, (lasts - firsts)[index]))

    return (covered_by(ends) - covered_by(starts)) / MICROS_PER_S


@dataclass(frozen=True, slots=True)
class MatchTable:
    """Matching tracks, stays, crossings or events, one in each row, in the order in which they start."""

    event_ids: Integers
    starts: Integers
    ends: Integers
    camera_ids: Integers
    """All 0, unless the cameras were loaded."""
    sizes: Integers
    """How many objects each row stands for: 1, except after `at_once`."""

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*(column[rows] for column in self._columns()))

    @classmethod
    def joined(cls, tables: Sequence[Self]) -> Self:
        columns = zip(*(table._columns() for table in tables), strict=True)
        return cls(*map(np.concatenate, columns))

    def _columns(self) -> tuple[Integers, ...]:
        return self.event_ids, self.starts, self.ends, self.camera_ids, self.sizes

    @property
    def seconds(self) -> NDArray[np.float64]:
        return (self.ends - self.starts) / MICROS_PER_S

    def cited(self) -> list[int]:
        """Returns the ids of the latest `MAX_CITED` events, oldest first."""
        return [int(each) for each in self.first_of_each_event().event_ids[-MAX_CITED:]]

    def moments(self) -> dict[int, datetime]:
        """Returns when the first match of each event starts."""
        first = self.first_of_each_event()
        return {int(key): from_micros(at) for key, at in zip(first.event_ids, first.starts, strict=True)}

    def in_order(self) -> Self:
        return self[np.argsort(self.starts, kind="stable")]

    def first_of_each_event(self) -> Self:
        return self[np.sort(np.unique(self.event_ids, return_index=True)[1])]

    def at_once(self) -> Self:
        """Returns the stretches of each event in which the number in view is constant, with that number."""
        rows = np.tile(np.arange(len(self)), 2)
        times = np.concatenate([self.starts, np.maximum(self.ends, self.starts + 1)])
        steps = np.repeat([1, -1], len(self))
        order = np.lexsort((steps, times, self.event_ids[rows]))
        times, sizes = times[order], np.cumsum(steps[order])
        stretches = replace(self[rows[order]], starts=times, ends=np.roll(times, -1), sizes=sizes)
        return stretches[(sizes > 0) & (stretches.ends > times)]

    def split(self, spans: Sequence[Span], *, cut: bool) -> tuple[Self, Integers]:
        """Assigns the rows to sorted spans, and returns them with the index of each one's span.

        A row belongs to the first span that it touches. With `cut`, each span gets its own part of the row.
        """
        firsts, lasts = span_edges(spans)
        lowest = np.minimum(np.searchsorted(lasts, self.starts, "right"), len(spans) - 1)
        if not cut:
            return self, lowest
        repeats = np.maximum(np.searchsorted(firsts, self.ends) - lowest, 1)
        rows = np.repeat(np.arange(len(self)), repeats)
        index = lowest[rows] + np.arange(len(rows)) - (np.cumsum(repeats) - repeats)[rows]
        starts, ends = (np.clip(at[rows], firsts[index], lasts[index]) for at in (self.starts, self.ends))
        order = np.lexsort((starts, index))
        return replace(self[rows], starts=starts, ends=ends)[order], index[order]


def load_matches(session: Session, event_filter: EventFilter, *, with_cameras: bool = False) -> MatchTable:
    """Loads each matching crossing, track or event."""
    return _load(session, event_filter.matches(), with_cameras)


def load_objects(
    session: Session, event_filter: EventFilter, window: Span, *, with_cameras: bool = False
) -> MatchTable:
    """Loads each matching crossing or track. A stay that is split over several events has only its first."""
    once = once_per_stay(session, event_filter, window)
    return _load(session, event_filter.matches().where(*once), with_cameras)


def load_stays(session: Session, event_filter: EventFilter, *, with_cameras: bool = False) -> MatchTable:
    """Loads the times for which the matching tracks were in the zones, or else in view."""
    return _load(session, event_filter.presences(), with_cameras)


def load_whole_stays(
    session: Session, event_filter: EventFilter, window: Span, *, with_cameras: bool = False
) -> MatchTable:
    """Loads one row for each stay, as long as all its parts: a long stay is stored as several tracks."""
    parts = _load(session, event_filter.presences().add_columns(col(TrackRow.id).label("size")), with_cameras)
    first_track = {key: stay[0] for stay in find_split_stays(session, event_filter, window) for key in stay}
    keys = [first_track.get(key, key) for key in parts.sizes.tolist()]
    _, firsts, stay_of_part = np.unique(np.array(keys, np.int64), return_index=True, return_inverse=True)
    lengths = np.bincount(stay_of_part, parts.ends - parts.starts, len(firsts)).astype(np.int64)
    stays = parts[firsts]
    return replace(stays, ends=stays.starts + lengths, sizes=np.ones_like(lengths)).in_order()


def load_at_once(session: Session, event_filter: EventFilter, *, with_cameras: bool = False) -> MatchTable:
    """Loads the numbers that were in view at once, or in any one of the zones, within the filter's time."""
    filters = [replace(event_filter, zones=(zone,)) for zone in event_filter.zones] or [event_filter]
    rows = MatchTable.joined(
        [load_stays(session, each, with_cameras=with_cameras).at_once() for each in filters]
    )
    if event_filter.spans:
        rows = rows[seconds_within(event_filter.spans, rows.starts, rows.ends) > 0]
    return rows.in_order()


def _load(session: Session, rows: Any, with_cameras: bool) -> MatchTable:
    found = rows.subquery().c
    columns: dict[str, Any] = {"event_ids": found.event_id, "starts": found.start_at, "ends": found.end_at}
    if with_cameras:
        columns["camera_ids"] = (
            select(EventRow.camera_id).where(EventRow.id == found.event_id).scalar_subquery()
        )
    if "size" in found:
        columns["sizes"] = found["size"]
    # One string is ten times quicker to read than rows.
    texts: list[Any] = [cast(each, String) for each in columns.values()]
    row = reduce(lambda left, right: left + " " + right, texts)
    text = session.scalar(select(func.aggregate_strings(row, " "))) or ""
    values = np.fromstring(text, np.int64, sep=" ").reshape(-1, len(columns))
    values, ones = values[np.lexsort((values[:, 0], values[:, 1]))], np.ones(len(values), np.int64)
    return MatchTable(**{"camera_ids": 0 * ones, "sizes": ones} | dict(zip(columns, values.T, strict=True)))
