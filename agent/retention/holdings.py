"""Measures and lists what retention may choose from."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from heapq import merge

from sqlalchemy import BigInteger, ColumnElement, type_coerce
from sqlmodel import Session, col, func, select

from agent.retention.policy import QUIET_GRACE_S, Amount, Cutoffs, Retention, Stock, Tier
from agent.retention.state import RetentionState, as_stamp
from agent.spans import SEAM, Span, uncovered
from agent.store.health import clearly_watched, spans_in
from agent.store.keeping import PADDING
from agent.store.tables import MICROSECOND, EventRow, SegmentRow, Worth

_FOR_EVER = datetime.max.replace(tzinfo=UTC)
_ROWS_AT_ONCE = 256
_LONGEST_SEGMENT = timedelta(minutes=10)
_WORTHS = {Tier.QUIET: (Worth.QUIET, Worth.SPARE), Tier.EVENT_VIDEO: (Worth.EVENT,), Tier.LIVE_EVENTS: ()}

Condition = ColumnElement[bool]


@dataclass(frozen=True, slots=True)
class Item:
    """A segment, or an event with its files."""

    id: int
    tier: Tier
    file: str | None
    """A segment's. None for an event."""
    kept_since: datetime
    span: Span
    size_bytes: int

    @property
    def amount(self) -> Amount:
        return Amount(0, 1, self.size_bytes) if self.file is None else Amount(1, 0, self.size_bytes)


@dataclass(frozen=True, slots=True)
class Holds:
    """The footage of protected events, and all from the start of one that is still open."""

    spans: list[tuple[int, Span]]

    @classmethod
    def read(cls, session: Session) -> "Holds":
        held = select(EventRow.camera_id, EventRow.start_at, EventRow.end_at, EventRow.is_ongoing).where(
            col(EventRow.is_protected).is_(True) | col(EventRow.is_ongoing).is_(True)
        )
        return cls(
            [
                (camera_id, Span(start - PADDING, _FOR_EVER if is_ongoing else end + PADDING))
                for camera_id, start, end, is_ongoing in session.exec(held)
            ]
        )

    def cover(self, segment: SegmentRow) -> bool:
        return any(
            camera_id == segment.camera_id and span.start < segment.end_at and segment.start_at < span.end
            for camera_id, span in self.spans
        )


class Holdings:
    """What one transaction sees. `passed_over` holds, by id, the segments that cannot be deleted."""

    def __init__(
        self, session: Session, state: RetentionState, limits: Retention, passed_over: Mapping[int, Item]
    ) -> None:
        self._session, self._state, self._passed_over = session, state, passed_over
        self.cutoffs = {tier: Cutoffs.of(tier, limits, state.clock) for tier in Tier}

    def stocks(self) -> dict[Tier, Stock]:
        protected = {item.id: item for item in self._held_segments(col(EventRow.is_protected).is_(True))}
        in_use = {item.id: item for item in self._held_segments(col(EventRow.is_ongoing).is_(True))}
        pinned = {**in_use, **protected, **self._passed_over}.values()
        stocks = {}
        for tier, cutoffs in self.cutoffs.items():
            protected_bytes = sum(item.size_bytes for item in protected.values() if item.tier is tier)
            protected_bytes += self._sum_events(tier, col(EventRow.is_protected).is_(True)).size_bytes
            # Nearly all segments are past their grace, so it is the others that are summed.
            segments = self._sum_segments(tier)
            new = self._sum_segments(tier, col(SegmentRow.kept_since) >= as_stamp(cutoffs.removable_s))
            old = self._sum_segments(tier, *self._old_segments(cutoffs.expired_s))
            stocks[tier] = Stock(
                total=segments + self._sum_events(tier),
                protected_bytes=protected_bytes,
                removable=self._removable(tier, cutoffs.removable_s, segments - new, pinned),
                expired=self._removable(tier, cutoffs.expired_s, old, pinned),
            )
        return stocks

    def oldest(self, tier: Tier, cutoff_s: float, *, with_events: bool) -> Iterator[Item]:
        """List what may be removed of a tier. Rows are read no further than they are asked for."""
        holds = Holds.read(self._session)
        lists = [map(_segment_item, self._segments(holds, worth, cutoff_s)) for worth in _WORTHS[tier]]
        events = self._events(tier, cutoff_s) if with_events and tier is not Tier.QUIET else ()
        return merge(*lists, events, key=lambda item: (item.kept_since, item.span.end))

    def spent(self, camera_ids: Collection[int], since_s: float) -> Iterator[Item]:
        """List events-only cameras' segments that were watched throughout and after, and held nothing."""
        cutoff_s, is_recent = self._state.clock.running_s + 1, col(SegmentRow.kept_since) >= as_stamp(since_s)
        for row in self._segments(Holds.read(self._session), Worth.SPARE, cutoff_s, is_recent):
            if row.camera_id in camera_ids and _was_watched(self._session, row):
                yield _segment_item(row)

    def _removable(self, tier: Tier, cutoff_s: float, segments: Amount, pinned: Collection[Item]) -> Amount:
        """Return the `segments` before the cutoff less the pinned ones, with the events before it."""
        cutoff = as_stamp(cutoff_s)
        ours = (item.amount for item in pinned if item.tier is tier and item.kept_since < cutoff)
        return segments - sum(ours, Amount()) + self._sum_events(tier, *self._old_events(cutoff_s))

    def _old_segments(self, cutoff_s: float) -> tuple[Condition, ...]:
        is_dated = col(SegmentRow.id) <= self._state.last_segment_id
        return col(SegmentRow.kept_since) < as_stamp(cutoff_s), is_dated

    def _old_events(self, cutoff_s: float) -> tuple[Condition, ...]:
        return (
            col(EventRow.kept_since) < as_stamp(cutoff_s),
            col(EventRow.id) <= self._state.last_event_id,
            col(EventRow.id).not_in(self._state.open_event_ids),
            ~col(EventRow.is_protected),
            ~col(EventRow.is_ongoing),
        )

    def _sum_segments(self, tier: Tier, *conditions: Condition) -> Amount:
        if not _WORTHS[tier]:
            return Amount()
        sums = select(func.count(), func.sum(SegmentRow.size_bytes))
        count, size = self._session.exec(
            sums.where(col(SegmentRow.worth).in_(_WORTHS[tier]), *conditions)
        ).one()
        return Amount(count, 0, int(size or 0))

    def _sum_events(self, tier: Tier, *conditions: Condition) -> Amount:
        if tier is Tier.QUIET:
            return Amount()
        sums = select(func.count(), func.sum(EventRow.size_bytes))
        count, size = self._session.exec(sums.where(_is_in(tier), *conditions)).one()
        return Amount(0, count, int(size or 0))

    def _held_segments(self, is_holder: Condition) -> Iterator[Item]:
        start, end = (type_coerce(col(each), BigInteger) for each in (EventRow.start_at, EventRow.end_at))
        first, last = (
            type_coerce(col(each), BigInteger) for each in (SegmentRow.start_at, SegmentRow.end_at)
        )
        padding = PADDING // MICROSECOND
        near = select(SegmentRow).where(
            is_holder,
            SegmentRow.camera_id == EventRow.camera_id,
            last.between(start - padding + 1, end + padding + _LONGEST_SEGMENT // MICROSECOND),
            col(EventRow.is_ongoing) | (first < end + padding),
        )
        return map(_segment_item, self._session.exec(near))

    def _segments(
        self, holds: Holds, worth: Worth, cutoff_s: float, *more: Condition
    ) -> Iterator[SegmentRow]:
        oldest = (
            select(SegmentRow)
            .where(SegmentRow.worth == worth, *self._old_segments(cutoff_s), *more)
            .order_by(col(SegmentRow.kept_since), col(SegmentRow.end_at))
        )
        rows = self._session.exec(oldest.execution_options(yield_per=_ROWS_AT_ONCE))
        return (row for row in rows if row.id not in self._passed_over and not holds.cover(row))

    def _events(self, tier: Tier, cutoff_s: float) -> Iterator[Item]:
        oldest = (
            select(EventRow)
            .where(_is_in(tier), *self._old_events(cutoff_s))
            .order_by(col(EventRow.kept_since), col(EventRow.end_at))
        )
        for row in self._session.exec(oldest.execution_options(yield_per=_ROWS_AT_ONCE)):
            yield Item(row.id, tier, None, row.kept_since, Span(row.start_at, row.end_at), row.size_bytes)


def _is_in(tier: Tier) -> Condition:
    recording = col(EventRow.recording_id)
    return recording.is_not(None) if tier is Tier.EVENT_VIDEO else recording.is_(None)


def _segment_item(row: SegmentRow) -> Item:
    tier = Tier.EVENT_VIDEO if row.worth == Worth.EVENT else Tier.QUIET
    return Item(row.id, tier, row.file, row.kept_since, Span(row.start_at, row.end_at), row.size_bytes)


def _was_watched(session: Session, segment: SegmentRow) -> bool:
    window = Span(segment.start_at - PADDING, segment.end_at + timedelta(seconds=QUIET_GRACE_S))
    unseen = uncovered(window, clearly_watched(window, spans_in(session, segment.camera_id, window)))
    return all(span.end - span.start <= SEAM for span in unseen)
