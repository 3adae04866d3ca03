"""Keeps a row for each finished segment."""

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
"""Looked through in every round, wherever the index ends, in case the clock has been set back."""
BATCH_SEGMENTS = 200
FULL_SCAN_ROUNDS = 30
"""In rounds, so ten minutes."""


class SegmentIndexer:
    """A round lists only the time since each camera's newest row, and opens only the new files.

    A wrong clock puts segments anywhere, so now and then each day's folder that has changed is listed whole.
    """

    def __init__(self, ctx: AppContext) -> None:
        self._ctx = ctx
        self._began_at = ctx.clock()
        self._passed_over: dict[str, set[Path]] = {}
        self._folder_times: dict[str, dict[Path, int]] = {}
        self._num_rounds = 0

    def catch_up(self, pairing: MediaState) -> None:
        # What a lost database left may hold protected events, so only `reindex` may take it in.
        floor = self._began_at if pairing is MediaState.FOREIGN else None
        is_sweep = floor is None and self._num_rounds % FULL_SCAN_ROUNDS == 0
        for key in recorded_keys(self._ctx):
            paths, passed_over = self._unknown(key, floor), self._passed_over.setdefault(key, set())
            folder_times = _folder_times(self._ctx, key) if is_sweep else {}
            if is_sweep:
                earlier = self._folder_times.get(key, {} if self._num_rounds else folder_times)
                changed = [folder for folder, at in folder_times.items() if earlier.get(folder) != at]
                paths = sorted({*paths, *(path for each in changed for path in self._unknown_in(key, each))})
                passed_over -= {path for path in passed_over if not path.exists()}
            fresh = [path for path in paths if path not in passed_over]
            for first in range(0, len(fresh), BATCH_SEGMENTS):
                batch = fresh[first : first + BATCH_SEGMENTS]
                finished = [path for path in batch if not is_being_written(path)]
                segments, faults = read_segments(finished)
                for fault in faults:
                    log.warning("Not indexed, and so never removed: %s", fault)
                ours = [each for each in segments if floor is None or each.end_s > floor.timestamp()]
                add_segments(self._ctx, ours)
                passed_over |= set(finished) - {segment.path for segment in ours}
                for path in set(batch) - set(finished):
                    folder_times.pop(path.parent, None)
            if is_sweep:
                self._folder_times[key] = folder_times
        self._num_rounds += 1

    def _unknown(self, key: str, floor: datetime | None) -> list[Path]:
        with self._ctx.database.read() as session:
            ours = self._rows_in(session, key)
            # A row from a clock that was ahead says nothing of where the index ends.
            past = select(SegmentRow.end_at).where(ours, SegmentRow.end_at <= self._ctx.clock() + LOOKBACK)
            newest = session.exec(past.order_by(col(SegmentRow.end_at).desc()).limit(1)).first()
            since = min(newest, self._ctx.clock()) - LOOKBACK if newest else EPOCH
            since = max(since, floor - LOOKBACK) if floor else since
            known = set(session.exec(select(SegmentRow.file).where(ours, SegmentRow.end_at >= since)))
        paths = segment_paths(self._ctx.media.data, key, since.timestamp())
        return [path for path in paths if self._ctx.media.relative_name(path) not in known]

    def _unknown_in(self, key: str, folder: Path) -> list[Path]:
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
    """When each of a camera's folders last gained or lost a file."""
    times = {}
    for folder in (recordings_folder(ctx.media.data) / key).glob("*"):
        with suppress(FileNotFoundError):  # It has just been emptied and removed.
            times[folder] = folder.stat().st_mtime_ns
    return times


def recorded_keys(ctx: AppContext) -> list[str]:
    return sorted(folder.name for folder in recordings_folder(ctx.media.data).glob("*") if folder.is_dir())


def read_segments(paths: Iterable[Path]) -> tuple[list[Segment], list[str]]:
    """Those that can be read, and a line for each of the others."""
    segments, faults = [], []
    for path in paths:
        try:
            segment = read_segment(path)
        except SegmentError as error:
            faults.append(str(error))
            continue
        if camera_key(segment.camera_name) == segment.key:
            segments.append(segment)
        else:
            faults.append(f"{path}: it is in the folder of another camera")
    return segments, faults


def add_segments(ctx: AppContext, segments: list[Segment], *, is_recovered: bool = False) -> int:
    """Nobody knows what recovered footage holds, so it is kept like an event's. Ages count from now."""
    if not segments:
        return 0
    sparing = ctx.events_only_keys()
    files = {ctx.media.relative_name(segment.path): segment for segment in segments}
    with ctx.database.write() as session:
        for file in session.exec(select(SegmentRow.file).where(col(SegmentRow.file).in_(files))).all():
            del files[file]
        for file, segment in files.items():
            camera_id = ensure_current_camera(session, ctx.registry, segment.camera_name, segment.start_s).id
            start, end = from_unix(segment.start_s), from_unix(segment.end_s)
            worth = RetentionClass.SPARE if segment.key in sparing else RetentionClass.QUIET
            session.add(
                SegmentRow(
                    camera_id=camera_id,
                    file=file,
                    start_at=start,
                    end_at=end,
                    size_bytes=segment.size_bytes,
                    worth=RetentionClass.EVENT
                    if is_recovered or live_events_near(session, camera_id, start, end)
                    else worth,
                    kept_since=ctx.clock(),
                )
            )
    return len(files)


def drop_segment(session: Session, segment: SegmentRow) -> None:
    """The clips that began in it now begin with the next footage, or are no more."""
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
