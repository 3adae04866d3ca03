"""Finds the video of a span or an event, and writes it out under the camera's privacy masks."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from pathlib import Path

from sqlmodel import Session, select

from agent.clock import from_unix
from agent.errors import NotFound, StoreError
from agent.footage.index import read_segments
from agent.site import Site
from agent.spans import SEAM, Span, uncovered
from agent.store.activities import after
from agent.store.cameras import find_camera
from agent.store.keeping import PADDING
from agent.store.media import Media
from agent.store.tables import EventRow, LiveCameraRow
from camera.layout import Area
from camera.live.roster import Roster
from camera.recording.export import export_span, playable_start
from camera.recording.segments import Segment, SegmentError, masks_tag, segment_paths, start_of
from camera.video import ClipCutter, VideoError

log = logging.getLogger(__name__)

LONGEST_SEGMENT = timedelta(hours=1)


@dataclass(frozen=True, slots=True)
class Cut:
    span: Span
    gaps: list[Span]


def privacy_of(site: Site, session: Session, name: str) -> tuple[Area, ...]:
    """The footage of a camera that has been removed keeps the masks that it last had."""
    if config := site.config(name):
        return config.layout.privacy
    if (masks := site.roster.last_masks(name)) is not None:
        return masks
    camera = find_camera(session, name)  # Its entry may have been deleted by hand.
    last = camera and session.exec(select(LiveCameraRow).where(LiveCameraRow.camera_id == camera.id)).first()
    return tuple(map(Area.model_validate, last.privacy)) if last else ()


def find_segments(media: Media, key: str, span: Span) -> list[Segment]:
    """Finds a camera's segments, including the one being written and those made under its former names.

    It reads the files themselves, so it needs no index.
    """
    found = (
        segment
        for folder in Roster(media.data).history().folders(key)
        for segment in _segments_in(media, folder.key, span)
        if folder.holds(segment.start_s)
    )
    return sorted(found, key=lambda segment: segment.start_s)


def _segments_in(media: Media, key: str, span: Span) -> list[Segment]:
    start_s, end_s = span.start.timestamp(), span.end.timestamp()
    since = segment_paths(media.data, key, (span.start - LONGEST_SEGMENT).timestamp())
    paths = list(takewhile(lambda path: start_of(path) < end_s, since))
    # Two, since the one before may overlap it if the clock was set back.
    first = max(sum(start_of(path) <= start_s for path in paths) - 2, 0)
    segments, faults = read_segments(paths[first:])
    for fault in faults:
        log.debug("Passing over %s", fault)
    return [segment for segment in segments if segment.end_s > start_s]


def clip_start(media: Media, key: str, start: datetime, end: datetime) -> datetime | None:
    """Where a clip of the span would begin, or None if there is no footage of it."""
    try:
        segments = find_segments(media, key, Span(start, end))
        if not segments:
            return None
        # Not rounded, or it might fall just before its keyframe, and the clip begin at the one before that.
        return datetime.fromtimestamp(playable_start(_without_repeats(segments), start.timestamp()), UTC)
    except (OSError, SegmentError, VideoError) as error:
        log.warning("An event on %s has no clip: %s", key, error)
        return None


def cut_segments(
    segments: list[Segment], span: Span, privacy: tuple[Area, ...], target: Path, *, for_browser: bool
) -> Cut:
    with _explained():
        done = export_span(
            _without_repeats(segments),
            span.start.timestamp(),
            span.end.timestamp(),
            target,
            privacy=privacy,
            for_browser=for_browser,
        )
    gaps = [Span(from_unix(start_s), from_unix(end_s)) for start_s, end_s in done.gaps]
    covered = Span(from_unix(done.start_s), from_unix(done.end_s))
    gaps += [edge for edge in uncovered(span, [covered]) if edge.end - edge.start > SEAM]
    return Cut(covered, sorted(gaps))


def stored_clip(media: Media, event: EventRow) -> Path:
    if event.clip_file is None or not media.path(event.clip_file).is_file():
        raise NotFound(f"event {event.id} has no clip")
    return media.path(event.clip_file)


def needs_masking(event: EventRow, privacy: tuple[Area, ...]) -> bool:
    return bool(privacy) and event.clip_masks != masks_tag(privacy)


def copy_clip(media: Media, event: EventRow, privacy: tuple[Area, ...], target: Path) -> Cut:
    """An imported event's clip, masked afresh if the masks have changed since it was cut."""
    source, span = stored_clip(media, event), clip_span(event)
    if not needs_masking(event, privacy):
        shutil.copyfile(source, target)
        return Cut(span, [])
    with _explained(), ClipCutter(source, privacy) as cutter:
        clip = cutter.cut(0, (span.end - span.start).total_seconds(), target)
    return Cut(Span(span.start, after(span.start, clip.end_s)), [])


def clip_span(event: EventRow) -> Span:
    return Span(event.clip_start_at or event.start_at - PADDING, event.clip_end_at or event.end_at + PADDING)


def _without_repeats(segments: list[Segment]) -> list[Segment]:
    """Where merged cameras recorded the same time, keeps one camera's segments."""
    if len(keys := {segment.key for segment in segments}) < 2:
        return segments
    spans = {segment: Span(from_unix(segment.start_s), from_unix(segment.end_s)) for segment in segments}
    first = [span for segment, span in spans.items() if segment.key == min(keys)]
    return [
        segment
        for segment, span in spans.items()
        if segment.key == min(keys) or any(left.end - left.start > SEAM for left in uncovered(span, first))
    ]


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (SegmentError, VideoError) as error:
        raise StoreError(str(error)) from error
