"""Keeps a row for each finished segment."""

import logging
from collections.abc import Iterable
from datetime import datetime, timedelta
from pathlib import Path

from sqlmodel import Session, col, func, select

from agent.clock import from_unix
from agent.site import Site
from agent.store.cameras import camera_names, ensure_camera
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


class Indexer:
    """A round lists only the days since each camera's newest row, and opens only the new files."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._began_at = site.clock()
        self._passed_over: dict[str, set[Path]] = {}

    def catch_up(self, pairing: Pairing) -> None:
        # What a lost database left may hold protected events, so only `reindex` may take it in.
        floor = self._began_at if pairing is Pairing.FOREIGN else None
        for key in recorded_keys(self._site):
            paths, known_bad = self._unknown(key, floor), self._passed_over.get(key, set())
            passed_over = self._passed_over[key] = known_bad.intersection(paths)
            fresh = [path for path in paths if path not in known_bad]
            for first in range(0, len(fresh), SEGMENTS_AT_ONCE):
                finished = [p for p in fresh[first : first + SEGMENTS_AT_ONCE] if not is_being_written(p)]
                segments, faults = read_segments(finished)
                for fault in faults:
                    log.warning("Not indexed, and so never removed: %s", fault)
                ours = [each for each in segments if floor is None or each.end_s > floor.timestamp()]
                add_segments(self._site, ours)
                passed_over |= set(finished) - {segment.path for segment in ours}

    def _unknown(self, key: str, floor: datetime | None) -> list[Path]:
        with self._site.database.read() as session:
            ids = [camera_id for camera_id, name in camera_names(session).items() if camera_key(name) == key]
            ours = col(SegmentRow.camera_id).in_(ids)
            newest = session.exec(select(func.max(SegmentRow.end_at)).where(ours)).one()
            since = min(newest, self._site.clock()) - LOOKBACK if newest else EPOCH
            since = max(since, floor - LOOKBACK) if floor else since
            known = set(session.exec(select(SegmentRow.file).where(ours, SegmentRow.end_at >= since)))
        paths = segment_paths(self._site.media.data, key, since.timestamp())
        return [path for path in paths if self._site.media.name_of(path) not in known]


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


def add_segments(site: Site, segments: list[Segment], recovered_at: datetime | None = None) -> int:
    """Nobody knows what recovered footage holds, so it is kept like an event's, counting from now."""
    if not segments:
        return 0
    sparing = site.events_only_keys()
    files = {site.media.name_of(segment.path): segment for segment in segments}
    with site.database.write() as session:
        for file in session.exec(select(SegmentRow.file).where(col(SegmentRow.file).in_(files))).all():
            del files[file]
        for file, segment in files.items():
            camera_id = ensure_camera(session, segment.camera_name).id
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
                    if recovered_at or live_events_near(session, camera_id, start, end)
                    else worth,
                    kept_since=recovered_at or end,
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
