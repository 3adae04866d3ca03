"""Finds the video of a span or an event, and applies the camera's privacy masks to it."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from pathlib import Path

from sqlmodel import Session, select

from agent.context import AppContext
from agent.db.cameras import find_camera
from agent.db.events import CLIP_PADDING, add_seconds, event_row, load_event
from agent.db.media_folder import MediaFolder
from agent.db.tables import CameraRow, EventRow, LiveCameraRow
from agent.errors import NotFound, StoreError
from agent.media.segment_index import read_segments
from agent.times import JOIN_TOLERANCE, Span, from_unix, uncovered
from camera.config import CameraRegistry
from camera.layout import Area
from camera.recording.export import export_span, playable_start
from camera.recording.segments import Segment, SegmentError, masks_tag, segment_paths, start_of
from camera.snapshots import redact_event
from camera.types import DetectedEvent
from camera.video import ClipCutter, VideoError

log = logging.getLogger(__name__)

MAX_SEGMENT_LENGTH = timedelta(hours=1)


@dataclass(frozen=True, slots=True)
class CutResult:
    """The span that a written video covers, and the parts of the requested span that have no footage."""

    span: Span
    gaps: list[Span]


def privacy_masks(ctx: AppContext, session: Session, name: str) -> tuple[Area, ...]:
    """Returns a camera's privacy masks. A removed camera keeps the masks that it last had."""
    if config := ctx.camera_config(name):
        return config.layout.privacy
    if (masks := ctx.registry.last_masks(name)) is not None:
        return masks
    camera = find_camera(session, name)  # Its entry may have been deleted by hand.
    last = camera and session.exec(select(LiveCameraRow).where(LiveCameraRow.camera_id == camera.id)).first()
    return tuple(map(Area.model_validate, last.privacy)) if last else ()


def find_segments(media: MediaFolder, key: str, span: Span) -> list[Segment]:
    """Finds a camera's segments, including the one being written and those under its former names.

    It reads the files themselves, so it needs no index.
    """
    found = (
        segment
        for folder in CameraRegistry(media.data).history().folders(key)
        for segment in _segments_in(media, folder.key, span)
        if folder.holds(segment.start_s)
    )
    return sorted(found, key=lambda segment: segment.start_s)


def _segments_in(media: MediaFolder, key: str, span: Span) -> list[Segment]:
    start_s, end_s = span.start.timestamp(), span.end.timestamp()
    since = segment_paths(media.data, key, (span.start - MAX_SEGMENT_LENGTH).timestamp())
    paths = list(takewhile(lambda path: start_of(path) < end_s, since))
    # Go back two files, because they may overlap if the clock was set back.
    first = max(sum(start_of(path) <= start_s for path in paths) - 2, 0)
    segments, errors = read_segments(paths[first:])
    for error in errors:
        log.debug("Skipping %s", error)
    return [segment for segment in segments if segment.end_s > start_s]


def clip_start(media: MediaFolder, key: str, start: datetime, end: datetime) -> datetime | None:
    """Returns where a clip of the span would begin, or None if there is no footage."""
    try:
        segments = find_segments(media, key, Span(start, end))
        if not segments:
            return None
        # Rounding could put it just before its keyframe, and the clip would begin a keyframe earlier.
        return datetime.fromtimestamp(playable_start(_without_overlaps(segments), start.timestamp()), UTC)
    except (OSError, SegmentError, VideoError) as error:
        log.warning("An event on %s has no clip: %s", key, error)
        return None


def cut_segments(
    segments: list[Segment], span: Span, privacy: tuple[Area, ...], target: Path, *, for_browser: bool
) -> CutResult:
    """Writes the span of these segments to one MP4, with the privacy masks applied."""
    with _as_store_errors():
        exported = export_span(
            _without_overlaps(segments),
            span.start.timestamp(),
            span.end.timestamp(),
            target,
            privacy=privacy,
            for_browser=for_browser,
        )
    gaps = [Span(from_unix(start_s), from_unix(end_s)) for start_s, end_s in exported.gaps]
    covered = Span(from_unix(exported.start_s), from_unix(exported.end_s))
    gaps += [edge for edge in uncovered(span, [covered]) if edge.end - edge.start > JOIN_TOLERANCE]
    return CutResult(covered, sorted(gaps))


def stored_clip(media: MediaFolder, event: EventRow) -> Path:
    """Returns the path of an imported event's clip, or raises `NotFound`."""
    if event.clip_file is None or not media.path(event.clip_file).is_file():
        raise NotFound(f"event {event.id} has no clip")
    return media.path(event.clip_file)


def needs_masking(event: EventRow, privacy: tuple[Area, ...]) -> bool:
    """Returns whether an imported event's clip lacks the current masks."""
    return bool(privacy) and event.clip_masks != masks_tag(privacy)


def copy_clip(media: MediaFolder, event: EventRow, privacy: tuple[Area, ...], target: Path) -> CutResult:
    """Copies an imported event's clip, and masks it again if the masks have changed since it was cut."""
    source, span = stored_clip(media, event), clip_span(event)
    if not needs_masking(event, privacy):
        shutil.copyfile(source, target)
        return CutResult(span, [])
    with _as_store_errors(), ClipCutter(source, privacy) as cutter:
        clip = cutter.cut(0, (span.end - span.start).total_seconds(), target)
    return CutResult(Span(span.start, add_seconds(span.start, clip.end_s)), [])


def clip_span(event: EventRow) -> Span:
    """Returns the span of an event's clip, or its padded span if it has no clip."""
    return Span(
        event.clip_start_at or event.start_at - CLIP_PADDING, event.clip_end_at or event.end_at + CLIP_PADDING
    )


def _without_overlaps(segments: list[Segment]) -> list[Segment]:
    """Keeps only one camera's segments where merged cameras recorded the same time."""
    if len(keys := {segment.key for segment in segments}) < 2:
        return segments
    spans = {segment: Span(from_unix(segment.start_s), from_unix(segment.end_s)) for segment in segments}
    first = [span for segment, span in spans.items() if segment.key == min(keys)]
    return [
        segment
        for segment, span in spans.items()
        if segment.key == min(keys)
        or any(left.end - left.start > JOIN_TOLERANCE for left in uncovered(span, first))
    ]


@contextmanager
def _as_store_errors() -> Iterator[None]:
    try:
        yield
    except (SegmentError, VideoError) as error:
        raise StoreError(str(error)) from error


def load_masked_event(
    ctx: AppContext, session: Session, event_id: int, stored: DetectedEvent | None = None
) -> DetectedEvent:
    """Loads an event for a model, applying the current masks, which may be newer than its images."""
    camera = session.get_one(CameraRow, event_row(session, event_id).camera_id)
    stored = stored or load_event(session, ctx.media, event_id)
    return redact_event(stored, privacy_masks(ctx, session, camera.name))
