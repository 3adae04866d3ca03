"""Which events and tracks a question or a search is about, as conditions of SQL."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import ColumnElement, Select, String, case, cast
from sqlmodel import Session, col, func, select

from agent.spans import Span
from agent.store.tables import CameraRow, CrossingRow, EventRow, StayRow, TrackRow
from camera.labels import Label

Ids = NDArray[np.int64]
Conditions = list[ColumnElement[bool]]


@dataclass(frozen=True, slots=True)
class Sieve:
    """A field that is empty lets everything through."""

    camera_ids: tuple[int, ...] = ()
    spans: tuple[Span, ...] = ()
    """In order, and apart from each other."""
    labels: frozenset[Label] = frozenset()
    zones: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()
    direction: str | None = None
    event_ids: tuple[int, ...] = ()

    @property
    def is_about_tracks(self) -> bool:
        return bool(self.labels or self.zones or self.lines)

    def tracks(self) -> Conditions:
        conditions = _during(TrackRow, self.spans)
        if self.labels:
            conditions.append(col(TrackRow.label).in_(sorted(self.labels)))
        if self.camera_ids or self.event_ids:
            conditions.append(col(TrackRow.event_id).in_(select(EventRow.id).where(*self._own_conditions())))
        if self.zones:
            conditions.append(
                select(StayRow.id)
                .where(col(StayRow.track_id) == TrackRow.id, *self.stays())
                .correlate(TrackRow)
                .exists()
            )
        if self.lines:
            crossings = select(CrossingRow.id).where(
                col(CrossingRow.track_id) == TrackRow.id, *self.crossings()
            )
            conditions.append(crossings.correlate(TrackRow).exists())
        return conditions

    def stays(self) -> Conditions:
        return [col(StayRow.zone).in_(self.zones), *_during(StayRow, self.spans)]

    def crossings(self) -> Conditions:
        at = col(CrossingRow.crossed_at)
        way = [col(CrossingRow.direction) == self.direction] if self.direction else []
        return [
            col(CrossingRow.line).in_(self.lines),
            *way,
            *([_overlaps(at, at, self.spans)] if self.spans else []),
        ]

    def matches(self) -> Select[Any, Any, Any]:
        """The `event_id`, `start_at` and `end_at` of each crossing, track or event that passes."""
        if self.lines:
            at = col(CrossingRow.crossed_at)
            rows: Select[Any, Any, Any] = select(
                TrackRow.event_id, at.label("start_at"), at.label("end_at")
            ).join(CrossingRow)
            return rows.where(*self.tracks(), *self.crossings())
        if self.is_about_tracks:
            return select(TrackRow.event_id, TrackRow.start_at, TrackRow.end_at).where(*self.tracks())
        events: Select[Any, Any, Any] = select(
            col(EventRow.id).label("event_id"), EventRow.start_at, EventRow.end_at
        )
        return events.where(*self._own_conditions())

    def passing_ids(self, session: Session) -> Ids | None:
        """Of events, in order. None if all pass."""
        return None if self == Sieve() else read_ids(session, self.matches().subquery().c.event_id)

    def _own_conditions(self) -> Conditions:
        conditions = _during(EventRow, self.spans)
        if self.event_ids:
            return [*conditions, col(EventRow.id).in_(self.event_ids), *self._on_cameras()]
        # Naming every camera lets the index that begins with them answer alone.
        return [*conditions, *(self._on_cameras() or [col(EventRow.camera_id).in_(select(CameraRow.id))])]

    def _on_cameras(self) -> Conditions:
        return [col(EventRow.camera_id).in_(self.camera_ids)] if self.camera_ids else []


def read_ids(session: Session, column: ColumnElement[Any], *conditions: ColumnElement[bool]) -> Ids:
    return split_ids(session.scalar(select(joined_ids(column)).where(*conditions)) or "")


def joined_ids(column: Any) -> ColumnElement[str]:
    """As one string, which is read ten times as quickly as rows."""
    return func.aggregate_strings(cast(column, String), " ")


def split_ids(joined: str) -> Ids:
    """In order, and each once."""
    ids = np.sort(np.fromstring(joined, np.int64, sep=" "))
    return ids[np.diff(ids, prepend=-1) > 0]


def _during(table: type[EventRow | TrackRow | StayRow], spans: Sequence[Span]) -> Conditions:
    if not spans:
        return []
    start, end = col(table.start_at), col(table.end_at)
    whole = _overlaps(start, end, [Span(spans[0].start, spans[-1].end)])
    return [whole, _overlaps(start, end, spans)] if len(spans) > 1 else [whole]


def _overlaps(start: Any, end: Any, spans: Sequence[Span]) -> ColumnElement[bool]:
    """A binary search for the first span that ends after `start`, so that many cost little more than one."""
    if len(spans) == 1:
        condition: ColumnElement[bool] = (start < spans[0].end) & (end >= spans[0].start)
        return condition
    early, late = spans[: len(spans) // 2], spans[len(spans) // 2 :]
    return case((start < early[-1].end, _overlaps(start, end, early)), else_=_overlaps(start, end, late))
