"""Lists what retention may choose from."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from heapq import merge

from sqlmodel import Session, col, select

from agent.retention.policy import QUIET_GRACE, Holdings, Item
from agent.spans import SEAM, Span, uncovered
from agent.store.health import clearly_watched, spans_in
from agent.store.keeping import PADDING
from agent.store.tables import EPOCH, EventRow, SegmentRow, Worth

_FOR_EVER = datetime.max.replace(tzinfo=UTC)
_ROWS_AT_ONCE = 256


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


def read_holdings(session: Session, holds: Holds, passed_over: Collection[int]) -> Holdings:
    """`passed_over` are the ids of segments to leave out."""

    def footage(worth: Worth) -> Iterator[Item]:
        return _items(row for row in _segments(session, holds, worth) if row.id not in passed_over)

    return Holdings(
        quiet_footage=merge(footage(Worth.QUIET), footage(Worth.SPARE), key=lambda item: item.kept_since),
        event_footage=footage(Worth.EVENT),
        imported_events=_events(session, are_imported=True),
        live_events=_events(session, are_imported=False),
    )


def spent_segments(
    session: Session, holds: Holds, camera_ids: Collection[int], since: datetime
) -> Iterator[Item]:
    """Those of events-only cameras that were watched throughout and long enough after, and held nothing."""
    return _items(
        row
        for row in _segments(session, holds, Worth.SPARE, since)
        if row.camera_id in camera_ids and _was_watched(session, row)
    )


def _was_watched(session: Session, segment: SegmentRow) -> bool:
    window = Span(segment.start_at - PADDING, segment.end_at + QUIET_GRACE)
    unseen = uncovered(window, clearly_watched(window, spans_in(session, segment.camera_id, window)))
    return all(span.end - span.start <= SEAM for span in unseen)


def _segments(session: Session, holds: Holds, worth: Worth, since: datetime = EPOCH) -> Iterator[SegmentRow]:
    oldest = (
        select(SegmentRow)
        .where(SegmentRow.worth == worth, SegmentRow.kept_since >= since)
        .order_by(col(SegmentRow.kept_since), col(SegmentRow.id))
    )
    rows = session.exec(oldest.execution_options(yield_per=_ROWS_AT_ONCE))
    return (row for row in rows if not holds.cover(row))


def _items(rows: Iterator[SegmentRow]) -> Iterator[Item]:
    return (Item(row.id, False, row.kept_since, row.size_bytes) for row in rows)


def _events(session: Session, *, are_imported: bool) -> Iterator[Item]:
    recording = col(EventRow.recording_id)
    oldest = (
        select(EventRow.id, EventRow.kept_since, EventRow.size_bytes)
        .where(recording.is_not(None) if are_imported else recording.is_(None))
        .where(~col(EventRow.is_protected), ~col(EventRow.is_ongoing))
        .order_by(col(EventRow.kept_since), col(EventRow.id))
    )
    rows = session.exec(oldest.execution_options(yield_per=_ROWS_AT_ONCE))
    return (Item(event_id, True, kept_since, size_bytes) for event_id, kept_since, size_bytes in rows)
