"""Keeps a row in the database for each finished segment."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from pathlib import Path

from sqlalchemy import ColumnElement
from sqlmodel import Session, col, select

from agent.context import AppContext
from agent.db.cameras import cameras_in_folder, ensure_current_camera
from agent.db.events import live_events_near
from agent.db.media_marker import MediaState
from agent.db.tables import EPOCH, EventRow, RetentionClass, SegmentRow
from agent.times import from_unix
from camera.names import camera_key
from camera.recording.segments import (
    Segment,
    SegmentError,
    is_being_written,
    read_segment,
    recordings_folder,
    segment_paths,
)

log = logging.getLogger(__name__)

LOOKBACK = timedelta(minutes=10)
"""Every round rescans this much before the newest row, in case the clock was set back."""
BATCH_SEGMENTS = 200
FULL_SCAN_ROUNDS = 30
"""The rounds between full scans, which is ten minutes."""


class SegmentIndexer:
    """Adds rows for new segments. A round lists only the files since each camera's newest row.

    A wrong clock can put segments at any time, so a periodic full scan also lists each day's folder that has
    changed.
    """

    def __init__(self, ctx: AppContext) -> None:
        self._ctx = ctx
        self._began_at = ctx.clock()
        self._skipped: dict[str, set[Path]] = {}
        self._folder_times: dict[str, dict[Path, int]] = {}
        self._num_rounds = 0

    def catch_up(self, media_state: MediaState) -> None:
        """Runs one round."""
        # Footage from a lost database may hold protected events, so only `reindex` may add it.
        not_before = self._began_at if media_state is MediaState.FOREIGN else None
        is_full_scan = not_before is None and self._num_rounds % FULL_SCAN_ROUNDS == 0
        for key in recorded_keys(self._ctx):
            paths, skipped = self._unindexed(key, not_before), self._skipped.setdefault(key, set())
            folder_times = _folder_times(self._ctx, key) if is_full_scan else {}
            if is_full_scan:
                earlier = self._folder_times.get(key, {} if self._num_rounds else folder_times)
                changed = [folder for folder, at in folder_times.items() if earlier.get(folder) != at]
                paths = sorted(
                    {*paths, *(path for each in changed for path in self._unindexed_in(key, each))}
                )
                skipped -= {path for path in skipped if not path.exists()}
            fresh = [path for path in paths if path not in skipped]
            for first in range(0, len(fresh), BATCH_SEGMENTS):
                batch = fresh[first : first + BATCH_SEGMENTS]
                finished = [path for path in batch if not is_being_written(path)]
                segments, errors = read_segments(finished)
                for error in errors:
                    log.warning("This file cannot be indexed, so retention will not remove it: %s", error)
                ours = [
                    each for each in segments if not_before is None or each.end_s > not_before.timestamp()
                ]
                add_segments(self._ctx, ours)
                skipped |= set(finished) - {segment.path for segment in ours}
                for path in set(batch) - set(finished):
                    folder_times.pop(path.parent, None)
            if is_full_scan:
                self._folder_times[key] = folder_times
        self._num_rounds += 1

    def _unindexed(self, key: str, not_before: datetime | None) -> list[Path]:
        with self._ctx.database.read() as session:
            ours = self._rows_in(session, key)
            # Ignore rows in the future, which were written while the clock was ahead.
            past = select(SegmentRow.end_at).where(ours, SegmentRow.end_at <= self._ctx.clock() + LOOKBACK)
            newest = session.exec(past.order_by(col(SegmentRow.end_at).desc()).limit(1)).first()
            since = min(newest, self._ctx.clock()) - LOOKBACK if newest else EPOCH
            since = max(since, not_before - LOOKBACK) if not_before else since
            known = set(session.exec(select(SegmentRow.file).where(ours, SegmentRow.end_at >= since)))
        paths = segment_paths(self._ctx.media.data, key, since.timestamp())
        return [path for path in paths if self._ctx.media.relative_name(path) not in known]

    def _unindexed_in(self, key: str, folder: Path) -> list[Path]:
        try:
            day = datetime.strptime(folder.name, "%Y-%m-%d").replace(tzinfo=UTC)
        except ValueError:
            return []  # It is not a day's folder, so it holds no segments.
        with self._ctx.database.read() as session:
            that_day = col(SegmentRow.end_at).between(day, day + timedelta(days=1) + LOOKBACK)
            known = set(session.exec(select(SegmentRow.file).where(self._rows_in(session, key), that_day)))
        paths = segment_paths(self._ctx.media.data, key, day.timestamp())
        inside = takewhile(lambda path: path.parent == folder, paths)
        return [path for path in inside if self._ctx.media.relative_name(path) not in known]

    def _rows_in(self, session: Session, key: str) -> ColumnElement[bool]:
        ids = cameras_in_folder(session, self._ctx.registry, key)
        return col(SegmentRow.camera_id).in_(ids) & col(SegmentRow.file).startswith(f"recordings/{key}/")


def _folder_times(ctx: AppContext, key: str) -> dict[Path, int]:
    """Returns when each of a camera's folders last gained or lost a file."""
    times = {}
    for folder in (recordings_folder(ctx.media.data) / key).glob("*"):
        with suppress(FileNotFoundError):  # It has just been emptied and removed.
            times[folder] = folder.stat().st_mtime_ns
    return times


def recorded_keys(ctx: AppContext) -> list[str]:
    """Returns the keys of the cameras that have a folder of recordings."""
    return sorted(folder.name for folder in recordings_folder(ctx.media.data).glob("*") if folder.is_dir())


def read_segments(paths: Iterable[Path]) -> tuple[list[Segment], list[str]]:
    """Returns the segments that can be read, and an error message for each of the others."""
    segments, errors = [], []
    for path in paths:
        try:
            segment = read_segment(path)
        except SegmentError as error:
            errors.append(str(error))
            continue
        if camera_key(segment.camera_name) == segment.key:
            segments.append(segment)
        else:
            errors.append(f"{path}: it is in the folder of another camera")
    return segments, errors


def add_segments(ctx: AppContext, segments: list[Segment], *, is_recovered: bool = False) -> int:
    """Adds the missing rows, and returns their number. Their ages count from now.

    Recovered footage may have had events, so it is kept as long as event footage.
    """
    if not segments:
        return 0
    events_only = ctx.events_only_keys()
    files = {ctx.media.relative_name(segment.path): segment for segment in segments}
    with ctx.database.write() as session:
        for file in session.exec(select(SegmentRow.file).where(col(SegmentRow.file).in_(files))).all():
            del files[file]
        for file, segment in files.items():
            camera_id = ensure_current_camera(session, ctx.registry, segment.camera_name, segment.start_s).id
            start, end = from_unix(segment.start_s), from_unix(segment.end_s)
            without_event = RetentionClass.SPARE if segment.key in events_only else RetentionClass.QUIET
            session.add(
                SegmentRow(
                    camera_id=camera_id,
                    file=file,
                    start_at=start,
                    end_at=end,
                    size_bytes=segment.size_bytes,
                    worth=RetentionClass.EVENT
                    if is_recovered or live_events_near(session, camera_id, start, end)
                    else without_event,
                    kept_since=ctx.clock(),
                )
            )
    return len(files)


def drop_segment(session: Session, segment: SegmentRow) -> None:
    """Deletes a segment's row. A clip that began in it then begins at the next footage, or is dropped."""
    session.delete(segment)
    for event in live_events_near(session, segment.camera_id, segment.start_at, segment.end_at):
        _trim_clip(session, event)


def _trim_clip(session: Session, event: EventRow) -> None:
    if event.clip_start_at is None or event.clip_end_at is None:
        return
    later = select(SegmentRow.start_at).where(
        SegmentRow.camera_id == event.camera_id, SegmentRow.end_at > event.clip_start_at
    )
    resumes_at = session.exec(later.order_by(col(SegmentRow.end_at)).limit(1)).first()
    if resumes_at is None or resumes_at >= event.clip_end_at:
        event.clip_start_at = event.clip_end_at = None
    else:
        event.clip_start_at = max(event.clip_start_at, resumes_at)
