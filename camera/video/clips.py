"""Cuts spans of a video into MP4 files that a browser plays."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import av

from camera.layout import Area
from camera.video.errors import VideoError
from camera.video.file import VideoFile
from camera.video.frame import Frame
from camera.video.mp4 import encode, plays_cleanly
from camera.video.remux import copy_span
from camera.video.survey import survey
from common.files import atomic_write

log = logging.getLogger(__name__)

_MAX_CURSORS = 4


@dataclass(frozen=True, slots=True)
class Clip:
    """The span that a clip really covers, on the clock of its source's frames."""

    start_s: float
    end_s: float


def cut_clip(source: Path, start_s: float, end_s: float, target: Path) -> Clip:
    """Writes one clip. For several from one file, use a `ClipCutter`."""
    with ClipCutter(source) as cutter:
        return cutter.cut(start_s, end_s, target)


class ClipCutter:
    """Cuts any number of clips from one file, with the `privacy` areas blacked out.

    Some formats can only be read from the start. For those it keeps its place between cuts, so clips
    asked for in order of time cost one pass over the file, or two if neighbours overlap.
    """

    def __init__(self, source: Path, privacy: tuple[Area, ...] = ()) -> None:
        self._video = VideoFile(source)
        self._privacy = privacy
        self._cursors: list[_Cursor] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._cursors.clear()
        self._video.close()

    def cut(self, start_s: float, end_s: float, target: Path) -> Clip:
        """Writes H.264 without sound, whole or not at all. The span is trimmed to the video's length."""
        if not start_s < end_s or end_s <= 0:
            raise ValueError(f"There is no video between {start_s} s and {end_s} s")
        if target.resolve() == self._video.path.resolve():
            raise VideoError.about(target, "a clip cannot replace the video that it is cut from")
        start_s = max(start_s, 0.0)
        with replacing(target) as draft:
            copied = None if self._privacy else self._copy(start_s, end_s, draft)
            return copied or self._encode(start_s, end_s, draft)

    def _copy(self, start_s: float, end_s: float, draft: Path) -> Clip | None:
        try:
            span = copy_span(self._video.path, start_s, end_s, draft)
        except av.FFmpegError as error:
            log.warning("Re-encoding a clip of %s, because copying failed: %s", self._video.path, error)
            return None
        if span is None:
            return None
        # A browser stops at the first bad packet, where FFmpeg would conceal it and go on.
        if not plays_cleanly(draft):
            log.warning("Re-encoding a clip of %s, because a copy does not play cleanly", self._video.path)
            return None
        return Clip(*span)

    def _encode(self, start_s: float, end_s: float, draft: Path) -> Clip:
        cursor = self._cursor_at(start_s)
        if cursor.frame is None:
            raise VideoError.about(
                self._video.path, f"it ends before {start_s:.1f} s, where a clip was to start"
            )
        length_s = encode(cursor.play(start_s, end_s), draft, self._privacy)
        return Clip(start_s, round(start_s + length_s, 6))

    def _cursor_at(self, start_s: float) -> "_Cursor":
        if survey(self._video.path).index is not None:
            return _Cursor(self._video, start_s)
        behind = [cursor for cursor in self._cursors if cursor.shown_s <= start_s]
        if not behind:
            behind = [_Cursor(self._video, start_s)]
            self._cursors = [*self._cursors, *behind][-_MAX_CURSORS:]
        cursor = max(behind, key=lambda cursor: cursor.shown_s)
        while cursor.frame is not None and cursor.until_s <= start_s:
            cursor.advance()
        return cursor


class _Cursor:
    """A place in a video: `frame` is on show from `shown_s` until `until_s`, or is None past the end."""

    def __init__(self, video: VideoFile, start_s: float) -> None:
        self._video = video
        self._frames = video.frames(start_s)
        self._next = next(self._frames, None)
        self.frame: Frame | None = None
        self.shown_s = self.until_s = start_s
        self.advance()

    def advance(self) -> None:
        self.frame, self.shown_s = self._next, self.until_s
        if self.frame is not None:
            self._next = next(self._frames, None)
            self.until_s = self._video.seconds if self._next is None else self._next.at_s

    def play(self, start_s: float, end_s: float) -> Iterator[tuple[Frame, float]]:
        """Each frame of the span, with the time from its start at which the frame gives way."""
        while self.frame is not None:
            yield self.frame, min(self.until_s, end_s) - start_s
            if self.until_s >= end_s:
                return
            self.advance()


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A file in a hidden folder beside `target`, which takes its place if all goes well."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(target) as draft:
            yield draft
    except (OSError, av.FFmpegError) as error:
        raise VideoError.about(target, f"the clip cannot be written ({error.strerror})") from error
