"""The rows that say when each live camera was watched, and when and why it was not."""

from collections import defaultdict
from datetime import timedelta

from sqlmodel import Session, col, select

from agent.spans import SEAM, Span, without
from agent.store.tables import CameraRow, LiveCameraRow, SpanRow, SpanState

STALE_AFTER = timedelta(seconds=15)
"""A camera of which nothing has been heard for this long is not being looked after."""
GONE = (SpanState.EXPIRED, SpanState.DELETED)
BLIND = (*GONE, SpanState.OFFLINE, SpanState.FROZEN, SpanState.COVERED, SpanState.UNANALYSED)
"""These overrule time that was reported as watched."""

Spans = dict[SpanState, list[Span]]


def add_span(session: Session, camera_id: int, state: SpanState, span: Span, seam: timedelta = SEAM) -> None:
    """Lengthens the row that it carries on from, if there is one."""
    touching = select(SpanRow).where(
        SpanRow.camera_id == camera_id,
        SpanRow.state == state,
        SpanRow.end_at >= span.start - seam,
        SpanRow.start_at <= span.end + seam,
    )
    if row := session.exec(touching.order_by(col(SpanRow.end_at)).limit(1)).first():
        row.start_at, row.end_at = min(row.start_at, span.start), max(row.end_at, span.end)
    else:
        session.add(SpanRow(camera_id=camera_id, state=state, start_at=span.start, end_at=span.end))


def spans_in(session: Session, camera_id: int, window: Span) -> Spans:
    found: Spans = defaultdict(list)
    for state, start, end in session.exec(
        select(SpanRow.state, SpanRow.start_at, SpanRow.end_at).where(
            SpanRow.camera_id == camera_id, SpanRow.end_at > window.start, SpanRow.start_at < window.end
        )
    ):
        found[SpanState(state)].append(Span(start, end))
    return found


def clearly_watched(window: Span, spans: Spans) -> list[Span]:
    return without(window, spans[SpanState.WATCHED], (span for state in BLIND for span in spans[state]))


def ever_live(session: Session) -> set[int]:
    """The ids of the cameras that have been reported on, which a watched folder never is."""
    reported = select(SpanRow).where(SpanRow.camera_id == CameraRow.id, col(SpanRow.state).not_in(GONE))
    return set(session.exec(select(CameraRow.id).where(reported.exists())))


def live_cameras(session: Session) -> dict[int, LiveCameraRow]:
    """By camera id."""
    return {row.camera_id: row for row in session.exec(select(LiveCameraRow))}
