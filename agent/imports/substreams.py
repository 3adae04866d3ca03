"""Finds the stored files that are another stream of a new file: its camera, time and view, at another size.

Many cameras record a main stream and a smaller substream side by side. Counting both counts everyone twice.
"""

import logging
from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from sqlmodel import col, select

from agent.imports.hints import find_hints
from agent.imports.stream import has_content
from agent.results import START_NOTES
from agent.site import Site
from agent.store.recordings import events_in
from agent.store.tables import CameraRow, EventRow, RecordingRow
from camera.layout import Area
from camera.masks import covered_pixels
from camera.names import fold
from camera.video import VideoError, VideoFile

log = logging.getLogger(__name__)

MAX_OFFSET = timedelta(seconds=4)
"""Each stream begins a file at a keyframe of its own, so their files begin and end a little apart."""
MIN_CORRELATION = 0.6
"""Between the detail of two pictures of one view. That of two different views is near 0."""
_THUMBNAIL_SIZE = (64, 36)
# Detail that is fainter than this, a fifth of a grey level a pixel, is only noise.
_MIN_NORM = 10.0
_MAX_CLIPS_COMPARED = 3


def find_other_streams(
    site: Site, recording: RecordingRow, camera: str, video: VideoFile
) -> list[RecordingRow]:
    """Returns the analysed files that show some of the same footage at another size, the earliest first.

    `recording` need not be stored yet. `camera` is the name that it has, or will have.
    """
    if recording.start_source in START_NOTES:
        return []
    at_same_time = (
        select(RecordingRow, CameraRow.name)
        .join(CameraRow, col(CameraRow.id) == RecordingRow.camera_id)
        .where(
            RecordingRow.start_at < recording.end_at,
            RecordingRow.end_at > recording.start_at,
            (col(RecordingRow.width) != recording.width) | (col(RecordingRow.height) != recording.height),
            col(RecordingRow.finished_at).is_not(None),
            col(RecordingRow.start_source).not_in(START_NOTES),
        )
    )
    with site.database.read() as session:
        found = session.exec(at_same_time.order_by(col(RecordingRow.start_at))).all()
    return [
        other
        for other, name in found
        if fold(name) == fold(camera) or _was_named_by_owner(other, recording)
        if _shows_same_view(site, other, name, recording, video)
    ]


def covering_file(recording: RecordingRow, others: Sequence[RecordingRow]) -> RecordingRow | None:
    """Returns the one of `others` that shares most time with `recording`, if together they hold all of it."""
    allowed = min(MAX_OFFSET, (recording.end_at - recording.start_at) / 4)
    reached = recording.start_at
    for other in others:
        if other.start_at - reached <= allowed:
            reached = max(reached, other.end_at)
    if not others or recording.end_at - reached > allowed:
        return None
    return max(
        others, key=lambda each: min(each.end_at, recording.end_at) - max(each.start_at, recording.start_at)
    )


def _was_named_by_owner(other: RecordingRow, recording: RecordingRow) -> bool:
    """Whether the two paths give one camera, and only `other` was imported with a name for it."""
    if recording.camera_given or not other.camera_given:
        return False
    hints = find_hints([Path(other.source_path), Path(recording.source_path)])
    return len({each.camera for each in hints.values()}) == 1


def _shows_same_view(
    site: Site, other: RecordingRow, camera: str, recording: RecordingRow, video: VideoFile
) -> bool:
    """Compares a few pictures, because the files of two cameras may have been given one camera's name."""
    config = site.config(camera)
    privacy = config.layout.privacy if config else ()
    try:
        for path, start, end in _stored_footage(site, other, recording):
            since, until = max(start, recording.start_at), min(end, recording.end_at)
            with VideoFile(path) as theirs:
                for at in (since + (until - since) * share for share in (0.1, 0.5, 0.9)):
                    one = _detail(theirs, at - start, privacy)
                    another = _detail(video, at - recording.start_at, privacy)
                    if float(np.sum(one * another)) >= MIN_CORRELATION:
                        return True
    except VideoError as error:
        log.warning("%s cannot be compared with the footage stored for its time: %s", video.path, error)
    return False


def _stored_footage(
    site: Site, other: RecordingRow, recording: RecordingRow
) -> list[tuple[Path, datetime, datetime]]:
    """The other file with its start and end, or if it is gone, some of its clips during `recording`."""
    if has_content(Path(other.source_path), other.sha256):
        return [(Path(other.source_path), other.start_at, other.end_at)]
    during = (col(EventRow.clip_start_at) < recording.end_at, col(EventRow.clip_end_at) > recording.start_at)
    with site.database.read() as session:
        events = select(EventRow).where(events_in(session, other), *during).limit(_MAX_CLIPS_COMPARED)
        return [
            (site.media.path(event.clip_file), event.clip_start_at, event.clip_end_at)
            for event in session.exec(events)
            if event.clip_file and event.clip_start_at and event.clip_end_at
        ]


def _detail(video: VideoFile, offset: timedelta, privacy: tuple[Area, ...]) -> NDArray[np.float32]:
    """A thumbnail less its broad shading, scaled to a norm of 1. It is near 0 for a blank picture.

    Privacy masks are left out, because a stored clip has them and a file does not.
    """
    detail = np.zeros(_THUMBNAIL_SIZE[::-1], np.float32)
    if frame := next(video.frames_near(offset.total_seconds()), None):
        small = cv2.resize(frame.gray(frame.width), _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
        detail += small
        detail -= cv2.blur(detail, (5, 5))
        masked = covered_pixels(privacy, *detail.shape).astype(np.uint8)
        detail[cv2.dilate(masked, np.ones((7, 7), np.uint8)) > 0] = 0
    detail /= max(float(np.linalg.norm(detail)), _MIN_NORM)
    return detail
