"""Keeps a row for each finished segment."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from pathlib import Path

from sqlalchemy import ColumnElement
from sqlmodel import Session, col, select

from agent.clock import from_unix
from agent.site import Site
from agent.store.cameras import cameras_in_folder, ensure_current_camera
from agent.store.keeping import live_events_near
from agent.store.pairing import Pairing
from agent.store.tables import EPOCH, EventRow, SegmentRow, Worth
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
SEGMENTS_AT_ONCE = 200
SWEEP_EVERY = 30
"""In rounds, so ten minutes."""


class Indexer:
    """A round lists only the time since each camera's newest row, and opens only the new files.

    A wrong clock puts segments anywhere, so now and then each day's folder that has changed is listed whole.
    """

    def __init__(self, site: Site) -> None:
        self._site = site
        self._began_at = site.clock()
        self._passed_over: dict[str, set[Path]] = {}
        self._folder_times: dict[str, dict[Path, int]] = {}
        self._num_rounds = 0

    def catch_up(self, pairing: Pairing) -> None:
        # What a lost database left may hold protected events, so only `reindex` may take it in.
        floor = self._began_at if pairing is Pairing.FOREIGN else None
        is_sweep = floor is None and self._num_rounds % SWEEP_EVERY == 0
        for key in recorded_keys(self._site):
            paths, passed_over = self._unknown(key, floor), self._passed_over.setdefault(key, set())
            folder_times = _folder_times(self._site, key) if is_sweep else {}
            if is_sweep:
                earlier = self._folder_times.get(key, {} if self._num_rounds else folder_times)
                changed = [folder for folder, at in folder_times.items() if earlier.get(folder) != at]
                paths = sorted({*paths, *(path for each in changed for path in self._unknown_in(key, each))})
                passed_over -= {path for path in passed_over if not path.exists()}
            fresh = [path for path in paths if path not in passed_over]
            for first in range(0, len(fresh), SEGMENTS_AT_ONCE):
                batch = fresh[first : first + SEGMENTS_AT_ONCE]
                finished = [path for path in batch if not is_being_written(path)]
                segments, faults = read_segments(finished)
                for fault in faults:
                    log.warning("Not indexed, and so never removed: %s", fault)
                ours = [each for each in segments if floor is None or each.end_s > floor.timestamp()]
                add_segments(self._site, ours)
                passed_over |= set(finished) - {segment.path for segment in ours}
                for path in set(batch) - set(finished):
                    folder_times.pop(path.parent, None)
            if is_sweep:
                self._folder_times[key] = folder_times
        self._num_rounds += 1

    def _unknown(self, key: str, floor: datetime | None) -> list[Path]:
        with self._site.database.read() as session:
            ours = self._rows_in(session, key)
            # A row from a clock that was ahead says nothing of where the index ends.
            past = select(SegmentRow.end_at).where(ours, SegmentRow.end_at <= self._site.clock() + LOOKBACK)
            newest = session.exec(past.order_by(col(SegmentRow.end_at).desc()).limit(1)).first()
            since = min(newest, self._site.clock()) - LOOKBACK if newest else EPOCH
            since = max(since, floor - LOOKBACK) if floor else since
            known = set(session.exec(select(SegmentRow.file).where(ours, SegmentRow.end_at >= since)))
        paths = segment_paths(self._site.media.data, key, since.timestamp())
        return [path for path in paths if self._site.media.name_of(path) not in known]

    def _unknown_in(self, key: str, folder: Path) -> list[Path]:
        try:
            day = datetime.strptime(folder.name, "%Y-%m-%d").replace(tzinfo=UTC)
        except ValueError:
            return []  # It is not a day's folder, so it holds no segments.
        with self._site.database.read() as session:
            that_day = col(SegmentRow.end_at).between(day, day + timedelta(days=1) + LOOKBACK)
            known = set(session.exec(select(SegmentRow.file).where(self._rows_in(session, key), that_day)))
        paths = segment_paths(self._site.media.data, key, day.timestamp())
        inside = takewhile(lambda path: path.parent == folder, paths)
        return [path for path in inside if self._site.media.name_of(path) not in known]

    def _rows_in(self, session: Session, key: str) -> ColumnElement[bool]:
        ids = cameras_in_folder(session, self._site.roster, key)
        return col(SegmentRow.camera_id).in_(ids) & col(SegmentRow.file).startswith(f"recordings/{key}/")


def _folder_times(site: Site, key: str) -> dict[Path, int]:
    """When each of a camera's folders last gained or lost a file."""
    times = {}
    for folder in (recordings_folder(site.media.data) / key).glob("*"):
        with suppress(FileNotFoundError):  # It has just been emptied and removed.
            times[folder] = folder.stat().st_mtime_ns
    return times


def recorded_keys(site: Site) -> list[str]:
    return sorted(folder.name for folder in recordings_folder(site.media.data).glob("*") if folder.is_dir())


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


def add_segments(site: Site, segments: list[Segment], *, is_recovered: bool = False) -> int:
    """Nobody knows what recovered footage holds, so it is kept like an event's. Ages count from now."""
    if not segments:
        return 0
    sparing = site.events_only_keys()
    files = {site.media.name_of(segment.path): segment for segment in segments}
    with site.database.write() as session:
        for file in session.exec(select(SegmentRow.file).where(col(SegmentRow.file).in_(files))).all():
            del files[file]
        for file, segment in files.items():
            camera_id = ensure_current_camera(session, site.roster, segment.camera_name, segment.start_s).id
            start, end = from_unix(segment.start_s), from_unix(segment.end_s)
            worth = Worth.SPARE if segment.key in sparing else Worth.QUIET
            session.add(
                SegmentRow(
                    camera_id=camera_id,
                    file=file,
                    start_at=start,
                    end_at=end,
                    size_bytes=segment.size_bytes,
                    worth=Worth.EVENT
                    if is_recovered or live_events_near(session, camera_id, start, end)
                    else worth,
                    kept_since=site.clock(),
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
