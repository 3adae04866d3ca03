"""Reports the status of the cameras and the storage, and the gaps in what each camera watched."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo

from sqlmodel import Session, col, func, select

from agent.context import AppContext
from agent.db.cameras import (
    STALE_AFTER,
    camera_names,
    find_camera,
    live_cameras,
    removed_cameras,
    require_camera,
    spans_in,
    streaming_camera_ids,
    watched_spans,
)
from agent.db.media_marker import check_media
from agent.db.tables import EventRow, FolderFileRow, LiveCameraRow, RecordingRow, SpanRow, SpanState
from agent.errors import BadInput
from agent.retention.report import daily_bytes, format_problem, free_bytes, read_last_report, used_bytes
from agent.schemas import CameraStatus, Gap, GapReason, StorageSummary
from agent.times import JOIN_TOLERANCE, Span, subtract_spans, uncovered

# Where several states overlap, the first one listed here is the reason.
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

MAX_FILES_NAMED = 3


@dataclass(frozen=True, slots=True)
class CoverageGap:
    """A span that a camera did not watch or record, in UTC."""

    camera: str
    span: Span
    reason: GapReason

    def as_gap(self, zone: tzinfo) -> Gap:
        start, end = self.span.start.astimezone(zone), self.span.end.astimezone(zone)
        return Gap(camera=self.camera, start=start, end=end, reason=self.reason)


@dataclass(frozen=True, slots=True)
class Coverage:
    """Whether any of a window was analysed, and its gaps."""

    any_analysed: bool
    gaps: Sequence[CoverageGap]
    """Sorted by camera, then by time."""


def find_coverage(
    session: Session, cameras: Mapping[int, str], window: Span, now: datetime, skipped: Sequence[Span] = ()
) -> Coverage:
    """Finds the cameras' gaps in the window, leaving out the `skipped` parts that were not asked about."""
    live = live_cameras(session)
    parts = {
        key: _camera_coverage(session, key, name, window, skipped, live.get(key), now)
        for key, name in cameras.items()
    }
    # A removed camera's unwatched time is not a gap, unless no other camera can answer.
    removed = removed_cameras(session)
    can_answer = any(part.any_analysed or key not in removed for key, part in parts.items())
    excused = removed if can_answer and len(parts) > 1 else set()
    gaps = [
        gap
        for key, part in parts.items()
        for gap in part.gaps
        if key not in excused or gap.reason != "not_watched"
    ]
    return Coverage(any(part.any_analysed for part in parts.values()), gaps)


def footage_span(session: Session, camera_ids: Iterable[int], now: datetime) -> Span | None:
    """Returns the span of all that is stored for the cameras. It extends to now if one of them is live."""
    ids = list(camera_ids)
    times: list[datetime] = []
    for table in (RecordingRow, SpanRow, EventRow):
        ends = select(func.min(table.start_at), func.max(table.end_at)).where(col(table.camera_id).in_(ids))
        times += filter(None, session.exec(ends).one())
    if not times:
        return None
    present = {camera_id for camera_id, row in live_cameras(session).items() if row.removed_at is None}
    is_live = not present.isdisjoint(streaming_camera_ids(session).intersection(ids))
    return Span(min(times), max(*times, now) if is_live else max(times))


def _camera_coverage(
    session: Session,
    camera_id: int,
    name: str,
    window: Span,
    skipped: Sequence[Span],
    live: LiveCameraRow | None,
    now: datetime,
) -> Coverage:
    spans = spans_in(session, camera_id, window)
    imported, analysed = _imported_spans(session, camera_id, window)
    if deleted := spans[SpanState.DELETED]:
        # Unlike retention, deleting one event leaves the rest of its file analysed.
        analysed = subtract_spans(window, analysed, deleted)
    watched = watched_spans(window, spans)
    is_fresh = live is not None and live.state != "down" and now - live.heard_at <= STALE_AFTER
    if live and not live.removed_at and not is_fresh:
        # This outage is not stored until `serve` next starts.
        spans[SpanState.DOWN].append(Span(live.heard_at, window.end))

    causes = [(reason, spans[state]) for state, reason in _REASONS.items()]
    causes += [("not_analysed", imported), ("not_watched", [window])]
    by_reason: dict[GapReason, list[Span]] = {}
    explained = [*watched, *analysed]
    for reason, found in causes:
        by_reason.setdefault(reason, []).extend(subtract_spans(window, found, explained))
        explained += found
    by_reason["not_recorded"] = subtract_spans(
        window, spans[SpanState.NOT_RECORDED], uncovered(window, watched)
    )

    gaps = [
        CoverageGap(name, span, reason)
        for reason, found in by_reason.items()
        for span in subtract_spans(window, found, skipped)
        if span.end - span.start > JOIN_TOLERANCE or span == window
    ]
    if live and is_fresh and live.state == "watching":
        gaps = [gap for gap in gaps if not _is_only_lag(gap, watched, now)]
    return Coverage(
        bool(subtract_spans(window, [*watched, *analysed], skipped)),
        sorted(gaps, key=lambda gap: gap.span),
    )


def _is_only_lag(gap: CoverageGap, watched: Sequence[Span], now: datetime) -> bool:
    """Returns whether the gap is just a healthy camera's last few seconds, which are not stored yet."""
    if gap.reason not in ("not_analysed", "not_watched") or not watched:
        return False
    return gap.span.start >= watched[-1].end >= now - STALE_AFTER


def _imported_spans(session: Session, camera_id: int, window: Span) -> tuple[list[Span], list[Span]]:
    """Returns the spans of the imported files, and the parts of them that are analysed."""
    rows = session.exec(
        select(RecordingRow.start_at, RecordingRow.end_at, RecordingRow.analysed_until).where(
            RecordingRow.camera_id == camera_id,
            RecordingRow.start_at < window.end,
            RecordingRow.end_at > window.start,
        )
    ).all()
    analysed = [Span(start, until) for start, _, until in rows if until > max(start, window.start)]
    return [Span(start, end) for start, end, _ in rows], analysed


def camera_status(ctx: AppContext) -> list[CameraStatus]:
    """Returns each configured camera's status, from the last heartbeat.

    If `serve` has a newer heartbeat that it cannot store, that one is used.
    """
    unstored = {camera.name: camera for camera in ctx.buffered_status()}
    with ctx.database.read() as session:
        rows = live_cameras(session)
        names = [config.name for config in ctx.camera_configs().values()]
        return [unstored.get(name) or _status(ctx, session, name, rows) for name in names]


def list_gaps(ctx: AppContext, camera: str | None, start: datetime | None, end: datetime | None) -> list[Gap]:
    """Returns the gaps of one camera, or of all that have been live, since each was first seen."""
    if start and end and end <= start:
        raise BadInput("the end must come after the start")
    now = ctx.clock()
    gaps: list[CoverageGap] = []
    with ctx.database.read() as session:
        names = camera_names(session)
        ids = [require_camera(session, camera).id] if camera else streaming_camera_ids(session)
        for camera_id in ids:
            if lifetime := footage_span(session, [camera_id], now):
                window = Span(
                    max(start or lifetime.start, lifetime.start), min(end or lifetime.end, lifetime.end)
                )
                if window.start < window.end:
                    gaps += find_coverage(session, {camera_id: names[camera_id]}, window, now).gaps
    return [gap.as_gap(ctx.zone) for gap in sorted(gaps, key=lambda gap: gap.span)]


def storage_summary(ctx: AppContext) -> StorageSummary:
    with ctx.database.read() as session:
        problems = (problem for problem in read_last_report(session).problems if problem.level != "notice")
        errors = check_media(session, ctx.media).explain(ctx.media), *map(format_problem, problems)
        return StorageSummary(
            used_bytes=used_bytes(session),
            free_bytes=free_bytes(ctx.media),
            daily_bytes=daily_bytes(session, ctx.clock()),
            faults=[*filter(None, errors)],
        )


def _status(ctx: AppContext, session: Session, name: str, rows: dict[int, LiveCameraRow]) -> CameraStatus:
    camera_id = camera.id if (camera := find_camera(session, name)) else 0
    row = rows.get(camera_id) or LiveCameraRow(camera_id=camera_id, heard_at=ctx.clock())
    is_current = row.state != "down" and ctx.clock() - row.heard_at <= STALE_AFTER
    return CameraStatus(
        name=name,
        online=is_current and row.state != "offline",
        state=row.state if is_current else "down",  # type: ignore[arg-type]
        recording=is_current and row.is_recording,
        decoding=row.decoding if is_current else None,  # type: ignore[arg-type]
        last_seen=row.seen_at.astimezone(ctx.zone) if row.seen_at else None,
        faults=[*(row.faults if is_current else ()), *_refused_files(session, row.camera_id)],
    )


def _refused_files(session: Session, camera_id: int) -> list[str]:
    refused = select(FolderFileRow.fault).where(
        FolderFileRow.camera_id == camera_id, col(FolderFileRow.fault).is_not(None)
    )
    errors = [*filter(None, session.exec(refused.order_by(col(FolderFileRow.id).desc())))]
    num_more = len(errors) - MAX_FILES_NAMED
    return (
        [*errors[:MAX_FILES_NAMED], f"and {num_more:,} more files were refused"] if num_more > 0 else errors
    )
