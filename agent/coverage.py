"""Which parts of a window each camera did not see, and why."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo

from sqlmodel import Session, col, func, select

from agent.results import Gap, GapReason
from agent.spans import SEAM, Span, uncovered, without
from agent.store.cameras import removed_cameras
from agent.store.health import STALE_AFTER, clearly_watched, ever_live, live_cameras, spans_in
from agent.store.tables import EventRow, LiveCameraRow, RecordingRow, SpanRow, SpanState

# Where several states overlap, the first is the reason.
_REASONS: dict[SpanState, GapReason] = {
    SpanState.EXPIRED: "expired",
    SpanState.DELETED: "expired",
    SpanState.OFFLINE: "offline",
    SpanState.FROZEN: "frozen",
    SpanState.COVERED: "covered",
    SpanState.DOWN: "down",
    SpanState.UNANALYSED: "not_analysed",
    SpanState.ONLINE: "not_analysed",
}


@dataclass(frozen=True, slots=True)
class Hole:
    camera: str
    span: Span
    reason: GapReason

    def as_gap(self, zone: tzinfo) -> Gap:
        start, end = self.span.start.astimezone(zone), self.span.end.astimezone(zone)
        return Gap(camera=self.camera, start=start, end=end, reason=self.reason)


@dataclass(frozen=True, slots=True)
class Coverage:
    any_analysed: bool
    holes: Sequence[Hole]
    """By camera, then in order of time."""


def find_coverage(
    session: Session, cameras: Mapping[int, str], window: Span, now: datetime, skipped: Sequence[Span] = ()
) -> Coverage:
    """`skipped` are parts of the window that were not asked about."""
    live = live_cameras(session)
    parts = {
        key: _of_camera(session, key, name, window, skipped, live.get(key), now)
        for key, name in cameras.items()
    }
    # Nobody expects a removed camera to have watched, unless no other camera can answer.
    removed = removed_cameras(session)
    can_answer = any(part.any_analysed or key not in removed for key, part in parts.items())
    excused = removed if can_answer and len(parts) > 1 else set()
    holes = [
        hole
        for key, part in parts.items()
        for hole in part.holes
        if key not in excused or hole.reason != "not_watched"
    ]
    return Coverage(any(part.any_analysed for part in parts.values()), holes)


def all_footage(session: Session, camera_ids: Iterable[int], now: datetime) -> Span | None:
    """From the first thing known of the cameras to the last, which is now if one should be watching."""
    ids = list(camera_ids)
    moments: list[datetime] = []
    for table in (RecordingRow, SpanRow, EventRow):
        ends = select(func.min(table.start_at), func.max(table.end_at)).where(col(table.camera_id).in_(ids))
        moments += filter(None, session.exec(ends).one())
    if not moments:
        return None
    present = {camera_id for camera_id, row in live_cameras(session).items() if row.removed_at is None}
    is_on_duty = not present.isdisjoint(ever_live(session).intersection(ids))
    return Span(min(moments), max(*moments, now) if is_on_duty else max(moments))


def _of_camera(
    session: Session,
    camera_id: int,
    name: str,
    window: Span,
    skipped: Sequence[Span],
    live: LiveCameraRow | None,
    now: datetime,
) -> Coverage:
    spans = spans_in(session, camera_id, window)
    imported, analysed = _imports(session, camera_id, window)
    if deleted := spans[SpanState.DELETED]:
        # Unlike retention, deleting one event leaves the rest of its file analysed.
        analysed = without(window, analysed, deleted)
    watched = clearly_watched(window, spans)
    is_fresh = live is not None and live.state != "down" and now - live.heard_at <= STALE_AFTER
    if live and not live.removed_at and not is_fresh:
        # Only the next start of `serve` can store this one.
        spans[SpanState.DOWN].append(Span(live.heard_at, window.end))

    causes = [(reason, spans[state]) for state, reason in _REASONS.items()]
    causes += [("not_analysed", imported), ("not_watched", [window])]
    by_reason: dict[GapReason, list[Span]] = {}
    explained = [*watched, *analysed]
    for reason, found in causes:
        by_reason.setdefault(reason, []).extend(without(window, found, explained))
        explained += found
    by_reason["not_recorded"] = without(window, spans[SpanState.NOT_RECORDED], uncovered(window, watched))

    holes = [
        Hole(name, span, reason)
        for reason, found in by_reason.items()
        for span in without(window, found, skipped)
        if span.end - span.start > SEAM or span == window
    ]
    if live and is_fresh and live.state == "watching":
        holes = [hole for hole in holes if not _is_only_lag(hole, watched, now)]
    return Coverage(
        bool(without(window, [*watched, *analysed], skipped)), sorted(holes, key=lambda hole: hole.span)
    )


def _is_only_lag(hole: Hole, watched: Sequence[Span], now: datetime) -> bool:
    """What a healthy camera saw in its last few seconds has yet to reach the store."""
    if hole.reason not in ("not_analysed", "not_watched") or not watched:
        return False
    return hole.span.start >= watched[-1].end >= now - STALE_AFTER


def _imports(session: Session, camera_id: int, window: Span) -> tuple[list[Span], list[Span]]:
    """What the imported files span, and how much of that is analysed."""
    rows = session.exec(
        select(RecordingRow.start_at, RecordingRow.end_at, RecordingRow.analysed_until).where(
            RecordingRow.camera_id == camera_id,
            RecordingRow.start_at < window.end,
            RecordingRow.end_at > window.start,
        )
    ).all()
    analysed = [Span(start, until) for start, _, until in rows if until > max(start, window.start)]
    return [Span(start, end) for start, end, _ in rows], analysed
