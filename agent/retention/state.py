"""Retention's stored state, and the queries that measure and list what it may remove."""

import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from heapq import merge

from pydantic import TypeAdapter, ValidationError
from sqlalchemy import BigInteger, ColumnElement, type_coerce
from sqlmodel import Session, col, delete, func, select, update

from agent.db.alert_tables import AlertRow, MessageRow
from agent.db.cameras import spans_in, watched_spans
from agent.db.database import RETENTION_APPROVAL, RETENTION_REPORT, RETENTION_STATE, read_meta, write_meta
from agent.db.events import CLIP_PADDING
from agent.db.tables import EPOCH, MICROSECOND, EventRow, RetentionClass, Row, SegmentRow, TurnRow
from agent.retention.ages import AgeClock
from agent.retention.policy import (
    QUIET_GRACE_S,
    Amount,
    Cutoffs,
    IdMark,
    PolicyState,
    RetentionLimits,
    Tier,
    TierUsage,
    expired_id,
    with_mark,
)
from agent.times import JOIN_TOLERANCE, Span, uncovered

log = logging.getLogger(__name__)

_RECORDS: dict[str, tuple[type[Row], tuple[ColumnElement[bool], ...]]] = {
    "turns": (TurnRow, ()),
    # An alert lasts as long as its event. One that is marked wrong is kept, to suppress similar ones.
    "alerts": (
        AlertRow,
        (col(AlertRow.event_id).is_(None), ~col(AlertRow.is_open), col(AlertRow.state) != "wrong"),
    ),
    "messages": (MessageRow, (col(MessageRow.state) != "pending",)),
}

_END_OF_TIME = datetime.max.replace(tzinfo=UTC)
_BATCH_ROWS = 256
_MAX_SEGMENT_LENGTH = timedelta(minutes=10)
_CLASSES = {
    Tier.QUIET: (RetentionClass.QUIET, RetentionClass.SPARE),
    Tier.EVENT_VIDEO: (RetentionClass.EVENT,),
    Tier.LIVE_EVENTS: (),
}

Condition = ColumnElement[bool]


@dataclass(frozen=True, slots=True)
class RetentionState:
    """What retention stores between rounds, as JSON."""

    clock: AgeClock
    policy: PolicyState = field(default_factory=PolicyState)
    last_segment_id: int = 0
    last_event_id: int = 0
    """Rows with greater ids, and open events, still have a wall time in `kept_since`, and are not removed."""
    open_event_ids: tuple[int, ...] = ()
    marks: tuple[IdMark, ...] = ()


_JSON = TypeAdapter(RetentionState)


def _as_timestamp(running_s: float) -> datetime:
    """Converts a running time to the form that `kept_since` holds."""
    return EPOCH + timedelta(seconds=running_s)


def load_state(session: Session, now: datetime) -> RetentionState:
    """Reads the state. If there is none, `serve` is taken to have stopped when it stored its newest row."""
    if (text := read_meta(session, RETENTION_STATE)) is None:
        return _first_state(session, now)
    try:
        return _JSON.validate_json(text)
    except ValidationError:
        log.warning("Retention's record of running time is damaged, so every age counts from now.")
        state = _first_state(session, now)
        return replace(state, clock=state.clock.restored(now.timestamp()))


def save_state(session: Session, state: RetentionState) -> None:
    write_meta(session, RETENTION_STATE, _JSON.dump_json(state).decode())


def date_new_rows(session: Session, state: RetentionState) -> RetentionState:
    """Sets `kept_since` to the current running time in the rows that were stored since the last call."""
    now, stored_bytes = _as_timestamp(state.clock.running_s), 0
    for table, last_id in ((SegmentRow, state.last_segment_id), (EventRow, state.last_event_id)):
        is_new = col(table.id) > last_id
        stored_bytes += int(session.exec(select(func.sum(table.size_bytes)).where(is_new)).one() or 0)
        session.exec(update(table).where(is_new).values(kept_since=now))
    # Each update of an open event writes a wall time again. An older store may hold times in the future.
    for is_misdated in (col(EventRow.id).in_(state.open_event_ids), col(EventRow.kept_since) > now):
        session.exec(update(EventRow).where(is_misdated).values(kept_since=now))
    ahead = update(SegmentRow).where(
        col(SegmentRow.worth).in_(list(RetentionClass)), col(SegmentRow.kept_since) > now
    )
    session.exec(ahead.values(kept_since=now))
    return _with_ids(session, replace(state, policy=state.policy.after_storing(stored_bytes)))


def restart_ages(session: Session, now: datetime) -> None:
    """Restarts the age of everything in a restored database from now."""
    state = load_state(session, now)
    state = replace(state, clock=state.clock.restored(now.timestamp()), policy=PolicyState())
    save_state(session, date_new_rows(session, state))
    for name in (RETENTION_REPORT, RETENTION_APPROVAL):
        write_meta(session, name, None)


def remove_old_records(session: Session, state: RetentionState, table: str) -> int:
    """Deletes the expired rows of a table in `RECORD_DAYS`, and returns their number."""
    if not (last_id := expired_id(table, state.marks, state.clock)):
        return 0
    row, conditions = _RECORDS[table]
    return session.exec(delete(row).where(col(row.id) <= last_id, *conditions)).rowcount


def _first_state(session: Session, now: datetime) -> RetentionState:
    stamps = (session.exec(select(func.max(table.kept_since))).one() for table in (SegmentRow, EventRow))
    stopped_s = min(max(filter(None, stamps), default=now), now).timestamp()
    return _with_ids(session, RetentionState(AgeClock(stopped_s, stopped_s)))


def _with_ids(session: Session, state: RetentionState) -> RetentionState:
    def last_id(table: type[Row]) -> int:
        return session.exec(select(func.max(table.id))).one() or 0

    return replace(
        state,
        last_segment_id=last_id(SegmentRow),
        last_event_id=last_id(EventRow),
        open_event_ids=tuple(session.exec(select(EventRow.id).where(col(EventRow.is_ongoing).is_(True)))),
        marks=with_mark(
            state.marks, {name: last_id(row) for name, (row, _) in _RECORDS.items()}, state.clock
        ),
    )


@dataclass(frozen=True, slots=True)
class StoredItem:
    """A segment, or an event with its files."""

    id: int
    tier: Tier
    file: str | None
    """The segment's file, or None for an event."""
    kept_since: datetime
    span: Span
    size_bytes: int

    @property
    def amount(self) -> Amount:
        return Amount(0, 1, self.size_bytes) if self.file is None else Amount(1, 0, self.size_bytes)


@dataclass(frozen=True, slots=True)
class ProtectedSpans:
    """The time that must not be removed: protected events, and everything since an ongoing event began."""

    spans: list[tuple[int, Span]]

    @classmethod
    def read(cls, session: Session) -> "ProtectedSpans":
        held = select(EventRow.camera_id, EventRow.start_at, EventRow.end_at, EventRow.is_ongoing).where(
            col(EventRow.is_protected).is_(True) | col(EventRow.is_ongoing).is_(True)
        )
        return cls(
            [
                (camera_id, Span(start - CLIP_PADDING, _END_OF_TIME if is_ongoing else end + CLIP_PADDING))
                for camera_id, start, end, is_ongoing in session.exec(held)
            ]
        )

    def cover(self, segment: SegmentRow) -> bool:
        return any(
            camera_id == segment.camera_id and span.start < segment.end_at and segment.start_at < span.end
            for camera_id, span in self.spans
        )


class RemovalCandidates:
    """Measures and lists what may be removed, within one transaction.

    `skipped` holds the segments that cannot be deleted, by id.
    """

    def __init__(
        self,
        session: Session,
        state: RetentionState,
        limits: RetentionLimits,
        skipped: Mapping[int, StoredItem],
    ) -> None:
        self._session, self._state, self._skipped = session, state, skipped
        self.cutoffs = {tier: Cutoffs.of(tier, limits, state.clock) for tier in Tier}

    def usage_by_tier(self) -> dict[Tier, TierUsage]:
        protected = {item.id: item for item in self._segments_of_events(col(EventRow.is_protected).is_(True))}
        in_use = {item.id: item for item in self._segments_of_events(col(EventRow.is_ongoing).is_(True))}
        pinned = {**in_use, **protected, **self._skipped}.values()
        usage = {}
        for tier, cutoffs in self.cutoffs.items():
            protected_bytes = sum(item.size_bytes for item in protected.values() if item.tier is tier)
            protected_bytes += self._sum_events(tier, col(EventRow.is_protected).is_(True)).size_bytes
            # Nearly all segments are past their grace time, so it is quicker to sum the others.
            segments = self._sum_segments(tier)
            new = self._sum_segments(tier, col(SegmentRow.kept_since) >= _as_timestamp(cutoffs.removable_s))
            old = self._sum_segments(tier, *self._old_segments(cutoffs.expired_s))
            usage[tier] = TierUsage(
                total=segments + self._sum_events(tier),
                protected_bytes=protected_bytes,
                removable=self._removable(tier, cutoffs.removable_s, segments - new, pinned),
                expired=self._removable(tier, cutoffs.expired_s, old, pinned),
            )
        return usage

    def oldest(self, tier: Tier, cutoff_s: float, *, with_events: bool) -> Iterator[StoredItem]:
        """Yields a tier's removable items, the oldest first. Rows are read only as they are needed."""
        protected_spans = ProtectedSpans.read(self._session)
        lists = [
            map(_segment_item, self._segments(protected_spans, retention_class, cutoff_s))
            for retention_class in _CLASSES[tier]
        ]
        events = self._events(tier, cutoff_s) if with_events and tier is not Tier.QUIET else ()
        return merge(*lists, events, key=lambda item: (item.kept_since, item.span.end))

    def without_events(self, camera_ids: Collection[int], since_s: float) -> Iterator[StoredItem]:
        """Yields the segments of events-only cameras that were fully analysed and had no event."""
        protected, cutoff_s = ProtectedSpans.read(self._session), self._state.clock.running_s + 1
        is_recent = col(SegmentRow.kept_since) >= _as_timestamp(since_s)
        for row in self._segments(protected, RetentionClass.SPARE, cutoff_s, is_recent):
            if row.camera_id in camera_ids and _was_watched(self._session, row):
                yield _segment_item(row)

    def _removable(
        self, tier: Tier, cutoff_s: float, segments: Amount, pinned: Collection[StoredItem]
    ) -> Amount:
        """Returns the `segments` before the cutoff, less the pinned ones, plus the events before it."""
        cutoff = _as_timestamp(cutoff_s)
        ours = (item.amount for item in pinned if item.tier is tier and item.kept_since < cutoff)
        return segments - sum(ours, Amount()) + self._sum_events(tier, *self._old_events(cutoff_s))

    def _old_segments(self, cutoff_s: float) -> tuple[Condition, ...]:
        is_dated = col(SegmentRow.id) <= self._state.last_segment_id
        return col(SegmentRow.kept_since) < _as_timestamp(cutoff_s), is_dated

    def _old_events(self, cutoff_s: float) -> tuple[Condition, ...]:
        return (
            col(EventRow.kept_since) < _as_timestamp(cutoff_s),
            col(EventRow.id) <= self._state.last_event_id,
            col(EventRow.id).not_in(self._state.open_event_ids),
            ~col(EventRow.is_protected),
            ~col(EventRow.is_ongoing),
        )

    def _sum_segments(self, tier: Tier, *conditions: Condition) -> Amount:
        if not _CLASSES[tier]:
            return Amount()
        sums = select(func.count(), func.sum(SegmentRow.size_bytes))
        count, size = self._session.exec(
            sums.where(col(SegmentRow.worth).in_(_CLASSES[tier]), *conditions)
        ).one()
        return Amount(count, 0, int(size or 0))

    def _sum_events(self, tier: Tier, *conditions: Condition) -> Amount:
        if tier is Tier.QUIET:
            return Amount()
        sums = select(func.count(), func.sum(EventRow.size_bytes))
        count, size = self._session.exec(sums.where(_is_in(tier), *conditions)).one()
        return Amount(0, count, int(size or 0))

    def _segments_of_events(self, which_events: Condition) -> Iterator[StoredItem]:
        start, end = (type_coerce(col(each), BigInteger) for each in (EventRow.start_at, EventRow.end_at))
        first, last = (
            type_coerce(col(each), BigInteger) for each in (SegmentRow.start_at, SegmentRow.end_at)
        )
        padding = CLIP_PADDING // MICROSECOND
        near = select(SegmentRow).where(
            which_events,
            SegmentRow.camera_id == EventRow.camera_id,
            last.between(start - padding + 1, end + padding + _MAX_SEGMENT_LENGTH // MICROSECOND),
            col(EventRow.is_ongoing) | (first < end + padding),
        )
        return map(_segment_item, self._session.exec(near))

    def _segments(
        self,
        protected_spans: ProtectedSpans,
        retention_class: RetentionClass,
        cutoff_s: float,
        *more: Condition,
    ) -> Iterator[SegmentRow]:
        oldest = (
            select(SegmentRow)
            .where(SegmentRow.worth == retention_class, *self._old_segments(cutoff_s), *more)
            .order_by(col(SegmentRow.kept_since), col(SegmentRow.end_at))
        )
        rows = self._session.exec(oldest.execution_options(yield_per=_BATCH_ROWS))
        return (row for row in rows if row.id not in self._skipped and not protected_spans.cover(row))

    def _events(self, tier: Tier, cutoff_s: float) -> Iterator[StoredItem]:
        oldest = (
            select(EventRow)
            .where(_is_in(tier), *self._old_events(cutoff_s))
            .order_by(col(EventRow.kept_since), col(EventRow.end_at))
        )
        for row in self._session.exec(oldest.execution_options(yield_per=_BATCH_ROWS)):
            yield StoredItem(
                row.id, tier, None, row.kept_since, Span(row.start_at, row.end_at), row.size_bytes
            )


def _is_in(tier: Tier) -> Condition:
    recording = col(EventRow.recording_id)
    return recording.is_not(None) if tier is Tier.EVENT_VIDEO else recording.is_(None)


def _segment_item(row: SegmentRow) -> StoredItem:
    tier = Tier.EVENT_VIDEO if row.worth == RetentionClass.EVENT else Tier.QUIET
    return StoredItem(row.id, tier, row.file, row.kept_since, Span(row.start_at, row.end_at), row.size_bytes)


def _was_watched(session: Session, segment: SegmentRow) -> bool:
    window = Span(segment.start_at - CLIP_PADDING, segment.end_at + timedelta(seconds=QUIET_GRACE_S))
    unseen = uncovered(window, watched_spans(window, spans_in(session, segment.camera_id, window)))
    return all(span.end - span.start <= JOIN_TOLERANCE for span in unseen)
