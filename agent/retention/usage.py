"""Measures the space that footage takes, how fast it grows, and how long it fits."""

import shutil
from datetime import datetime, timedelta
from pathlib import Path

from sqlalchemy import BigInteger, type_coerce
from sqlmodel import Session, col, func, select

from agent.retention.policy import Retention
from agent.spans import Span
from agent.store.health import live_cameras, spans_in
from agent.store.media import Media
from agent.store.tables import MICROSECOND, EventRow, SegmentRow, SpanState, Worth
from camera.recording.segments import recordings_folder

DAY = timedelta(days=1)


def used_bytes(session: Session) -> int:
    return sum(
        int(session.exec(select(func.sum(table.size_bytes))).one() or 0) for table in (SegmentRow, EventRow)
    )


def free_bytes(media: Media) -> int | None:
    folder = _first_folder(recordings_folder(media.data), media.root, media.data)
    return shutil.disk_usage(folder).free if folder else None


def events_share_disk(media: Media) -> bool:
    """Whether events' files are on the same disk as the recordings."""
    folders = (
        _first_folder(each, media.root) for each in (recordings_folder(media.data), media.path("events"))
    )
    return len({folder.stat().st_dev for folder in folders if folder}) <= 1


def daily_bytes(session: Session, now: datetime) -> int:
    """Return what a whole day adds, from each camera's last day of recording. Outages do not lower it."""
    cameras = (camera_id for camera_id, row in live_cameras(session).items() if row.removed_at is None)
    return round(sum(_camera_daily_bytes(session, camera_id, now) for camera_id in cameras))


def days_that_fit(session: Session, limits: Retention, free: int | None, daily: int) -> float | None:
    """Return the days of continuous footage that the limits have room for, beside what events keep longer."""
    if not daily or free is None:
        return None
    room_bytes = used_bytes(session) + free - limits.min_free_bytes
    if limits.max_bytes is not None:
        room_bytes = min(room_bytes, limits.max_bytes)
    room_bytes -= int(session.exec(select(func.sum(EventRow.size_bytes))).one() or 0)
    quiet_since = select(func.min(SegmentRow.kept_since)).where(SegmentRow.worth == Worth.QUIET)
    if since := session.exec(quiet_since).one():
        older = select(func.sum(SegmentRow.size_bytes)).where(
            SegmentRow.worth == Worth.EVENT, SegmentRow.kept_since < since
        )
        room_bytes -= int(session.exec(older).one() or 0)
    return max(room_bytes, 0) / daily


def _camera_daily_bytes(session: Session, camera_id: int, now: datetime) -> float:
    ours = (col(SegmentRow.camera_id) == camera_id, col(SegmentRow.end_at) <= now + DAY)
    if (last := session.exec(select(func.max(SegmentRow.end_at)).where(*ours)).one()) is None:
        return 0.0
    length = type_coerce(col(SegmentRow.end_at), BigInteger) - type_coerce(
        col(SegmentRow.start_at), BigInteger
    )
    sums = select(SegmentRow.worth, func.sum(SegmentRow.size_bytes), func.sum(length))
    rows = session.exec(sums.where(*ours, SegmentRow.end_at > last - DAY).group_by(SegmentRow.worth)).all()
    recorded = sum(int(microseconds) for _, _, microseconds in rows) * MICROSECOND
    if any(worth == Worth.SPARE for worth, _, _ in rows):
        # An events-only camera keeps a part of the time for which it was online.
        day = Span(last - DAY, last)
        online = spans_in(session, camera_id, day)[SpanState.ONLINE]
        lengths = (min(span.end, day.end) - max(span.start, day.start) for span in online)
        recorded = max(recorded, sum(lengths, timedelta()))
    return sum(int(size) for _, size, _ in rows) * (DAY / recorded) if recorded else 0.0


def _first_folder(*paths: Path) -> Path | None:
    return next((path for path in paths if path.is_dir()), None)
