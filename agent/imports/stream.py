"""A file with the end of the file before it and the start of the one after, as one run of frames."""

import hashlib
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from sqlmodel import col, select

from agent.errors import BadInput
from agent.limits import storable
from agent.site import Site
from agent.store.activities import after
from agent.store.recordings import events_in, recording_after, recording_before
from agent.store.tables import EventRow, RecordingRow
from camera.video import Frame, VideoError, VideoFile
from camera.video.concat import ROUNDING_S

log = logging.getLogger(__name__)

CONTEXT_S = 10.0
"""How much of each neighbouring file is watched. It is more than a tracked object may stay hidden."""


@dataclass(frozen=True, slots=True)
class Footage:
    """A neighbouring file, or a stored clip of its edge."""

    path: Path
    start_s: float
    """Where it begins on the clock of the file that is being imported."""
    end_s: float


class Stream:
    """Times count from the start of the file itself, so those of the file before are negative."""

    def __init__(self, site: Site, recording: RecordingRow, video: VideoFile) -> None:
        self._site, self._recording, self._video = site, recording, video
        self.before: Footage | None = None
        self.after: Footage | None = None
        self.end_s = math.inf
        """Where the file itself ends, once it has been read."""

    def frames(self) -> Iterator[Frame]:
        recording = self._recording
        with self._site.database.read() as session:
            previous = recording_before(session, recording)
        self.before = self._footage(previous, previous.end_at, 0.0) if previous else None
        if self.before:
            yield from _frames_between(self.before, -CONTEXT_S, 0.0)
        yield from self._video.frames()
        self.end_s = self._video.seconds
        with self._site.database.read() as session:
            following = recording_after(session, recording, after(recording.start_at, self.end_s))
        self.after = self._footage(following, following.start_at, self.end_s) if following else None
        if self.after:
            yield from _frames_between(self.after, self.end_s, self.end_s + CONTEXT_S)

    def _footage(self, neighbour: RecordingRow, edge: datetime, own_edge_s: float) -> Footage | None:
        """The neighbour's file if it is still there and unchanged, or else a clip that reaches `edge`."""
        if neighbour.finished_at is None:  # It will watch this edge itself, when it is run again.
            return None
        origin = self._recording.start_at
        gap_s = (edge - origin).total_seconds() - own_edge_s
        correction_s = -gap_s if abs(gap_s) <= ROUNDING_S else 0.0

        def placed(path: Path, start: datetime, end: datetime) -> Footage:
            return Footage(path, *((at - origin).total_seconds() + correction_s for at in (start, end)))

        if has_content(Path(neighbour.source_path), neighbour.sha256):
            return placed(Path(neighbour.source_path), neighbour.start_at, neighbour.end_at)
        reaches_edge = (
            col(EventRow.clip_start_at) <= after(edge, ROUNDING_S),
            col(EventRow.clip_end_at) >= after(edge, -ROUNDING_S),
        )
        with self._site.database.read() as session:
            event = session.exec(select(EventRow).where(events_in(session, neighbour), *reaches_edge)).first()
        if event and event.clip_file and event.clip_start_at and event.clip_end_at:
            return placed(self._site.media.path(event.clip_file), event.clip_start_at, event.clip_end_at)
        return None


def _frames_between(footage: Footage, start_s: float, end_s: float) -> Iterator[Frame]:
    try:
        with VideoFile(footage.path) as video:
            from_s = start_s - footage.start_s
            for frame in video.frames_near(from_s) if from_s > 0 else video.frames():
                frame.at_s += footage.start_s
                if frame.at_s >= end_s - 1e-3:
                    return
                if frame.at_s >= start_s - 1e-3:
                    yield frame
    except VideoError as error:
        log.warning("Watching without the neighbouring file: %s", error)


def has_content(path: Path, sha256: str) -> bool:
    try:
        return path.is_file() and file_sha256(path) == sha256
    except (BadInput, OSError) as error:
        log.debug("An imported file cannot be read again: %s", error)
        return False


def file_sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise BadInput(storable(f"{path}: {error.strerror}")) from error
