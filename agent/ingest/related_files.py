"""Finds the imported files that belong with a new one: those before and after it, and its other streams."""

import hashlib
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from sqlmodel import col, select

from agent.context import AppContext
from agent.db.events import add_seconds
from agent.db.recordings import events_in, recording_after, recording_before
from agent.db.tables import CameraRow, EventRow, RecordingRow
from agent.errors import BadInput
from agent.ingest.path_hints import find_hints
from agent.schemas import START_NOTES
from agent.validation import sanitize_text
from camera.layout import Area
from camera.names import fold
from camera.video import Frame, VideoError, VideoFile
from camera.video.clips import ROUNDING_S
from camera.zones import covered_pixels

log = logging.getLogger(__name__)

CONTEXT_S = 10.0
"""How much of each neighbouring file is analysed. It is longer than a tracked object may stay hidden."""

MAX_OFFSET = timedelta(seconds=4)
"""Each stream starts its files at its own keyframes, so their starts and ends differ a little."""
MIN_CORRELATION = 0.6
"""The correlation of two frames' detail that shows the same view. For different views it is near 0."""
_THUMBNAIL_SIZE = (64, 36)
# Detail that is fainter than this, a fifth of a grey level a pixel, is only noise.
_MIN_NORM = 10.0
_MAX_CLIPS_COMPARED = 3


@dataclass(frozen=True, slots=True)
class NeighbourVideo:
    """A neighbouring file, or a stored clip of its edge."""

    path: Path
    start_s: float
    """Its start, in seconds after the start of the file that is being imported."""
    end_s: float


class ImportFrames:
    """A file's frames, preceded by the end of the file before and followed by the start of the file after.

    Times count from the start of the file itself, so those of the file before are negative.
    """

    def __init__(self, ctx: AppContext, recording: RecordingRow, video: VideoFile) -> None:
        self._ctx, self._recording, self._video = ctx, recording, video
        self.before: NeighbourVideo | None = None
        self.after: NeighbourVideo | None = None
        self.end_s = math.inf
        """The end of the file itself, once it has been read."""

    def frames(self) -> Iterator[Frame]:
        recording = self._recording
        with self._ctx.database.read() as session:
            previous = recording_before(session, recording)
        self.before = self._neighbour_video(previous, previous.end_at, 0.0) if previous else None
        if self.before:
            yield from _frames_between(self.before, -CONTEXT_S, 0.0)
        yield from self._video.frames()
        self.end_s = self._video.seconds
        with self._ctx.database.read() as session:
            following = recording_after(session, recording, add_seconds(recording.start_at, self.end_s))
        self.after = self._neighbour_video(following, following.start_at, self.end_s) if following else None
        if self.after:
            yield from _frames_between(self.after, self.end_s, self.end_s + CONTEXT_S)

    def _neighbour_video(
        self, neighbour: RecordingRow, edge: datetime, own_edge_s: float
    ) -> NeighbourVideo | None:
        """Returns the neighbour's file if it is unchanged, or else a stored clip that reaches `edge`."""
        if neighbour.finished_at is None:  # Its own import analyses this edge when it is run again.
            return None
        origin = self._recording.start_at
        gap_s = (edge - origin).total_seconds() - own_edge_s
        correction_s = -gap_s if abs(gap_s) <= ROUNDING_S else 0.0

        def placed(path: Path, start: datetime, end: datetime) -> NeighbourVideo:
            return NeighbourVideo(
                path, *((at - origin).total_seconds() + correction_s for at in (start, end))
            )

        if _has_hash(Path(neighbour.source_path), neighbour.sha256):
            return placed(Path(neighbour.source_path), neighbour.start_at, neighbour.end_at)
        reaches_edge = (
            col(EventRow.clip_start_at) <= add_seconds(edge, ROUNDING_S),
            col(EventRow.clip_end_at) >= add_seconds(edge, -ROUNDING_S),
        )
        with self._ctx.database.read() as session:
            event = session.exec(select(EventRow).where(events_in(session, neighbour), *reaches_edge)).first()
        if event and event.clip_file and event.clip_start_at and event.clip_end_at:
            return placed(self._ctx.media.path(event.clip_file), event.clip_start_at, event.clip_end_at)
        return None


def _frames_between(neighbour: NeighbourVideo, start_s: float, end_s: float) -> Iterator[Frame]:
    try:
        with VideoFile(neighbour.path) as video:
            from_s = start_s - neighbour.start_s
            for frame in video.frames_near(from_s) if from_s > 0 else video.frames():
                frame.at_s += neighbour.start_s
                if frame.at_s >= end_s - 1e-3:
                    return
                if frame.at_s >= start_s - 1e-3:
                    yield frame
    except VideoError as error:
        log.warning("Importing without the neighbouring file: %s", error)


def _has_hash(path: Path, sha256: str) -> bool:
    try:
        return path.is_file() and file_sha256(path) == sha256
    except (BadInput, OSError) as error:
        log.debug("An imported file cannot be read again: %s", error)
        return False


def file_sha256(path: Path) -> str:
    """Hashes a file. Raises `BadInput` if it cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise BadInput(sanitize_text(f"{path}: {error.strerror}")) from error


def find_other_streams(
    ctx: AppContext, recording: RecordingRow, camera: str, video: VideoFile
) -> list[RecordingRow]:
    """Returns the analysed files that show some of the same footage at another size, the earliest first.

    Many cameras record a main stream and a smaller substream. Importing both would count everyone twice.
    `recording` need not be stored yet, and `camera` is the name that it has or will have.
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
    with ctx.database.read() as session:
        found = session.exec(at_same_time.order_by(col(RecordingRow.start_at))).all()
    return [
        other
        for other, name in found
        if fold(name) == fold(camera) or _was_named_by_owner(other, recording)
        if _shows_same_view(ctx, other, name, recording, video)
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
    """Returns whether both paths suggest the same camera, and the owner named only that of `other`."""
    if recording.camera_given or not other.camera_given:
        return False
    hints = find_hints([Path(other.source_path), Path(recording.source_path)])
    return len({each.camera for each in hints.values()}) == 1


def _shows_same_view(
    ctx: AppContext, other: RecordingRow, camera: str, recording: RecordingRow, video: VideoFile
) -> bool:
    """Compares a few frames, because the files of two cameras may have been given the same camera name."""
    config = ctx.camera_config(camera)
    privacy = config.layout.privacy if config else ()
    try:
        for path, start, end in _stored_footage(ctx, other, recording):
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
    ctx: AppContext, other: RecordingRow, recording: RecordingRow
) -> list[tuple[Path, datetime, datetime]]:
    """Returns the other file with its start and end or, if it is gone, some of its clips in that time."""
    if _has_hash(Path(other.source_path), other.sha256):
        return [(Path(other.source_path), other.start_at, other.end_at)]
    during = (col(EventRow.clip_start_at) < recording.end_at, col(EventRow.clip_end_at) > recording.start_at)
    with ctx.database.read() as session:
        events = select(EventRow).where(events_in(session, other), *during).limit(_MAX_CLIPS_COMPARED)
        return [
            (ctx.media.path(event.clip_file), event.clip_start_at, event.clip_end_at)
            for event in session.exec(events)
            if event.clip_file and event.clip_start_at and event.clip_end_at
        ]


def _detail(video: VideoFile, offset: timedelta, privacy: tuple[Area, ...]) -> NDArray[np.float32]:
    """Returns a high-pass filtered thumbnail, scaled to a norm of 1. It is near 0 for a blank frame.

    Masked areas are zeroed, because a stored clip has the privacy masks and an original file does not.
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
