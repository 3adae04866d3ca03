"""A video file as a run of frames."""

import logging
from collections.abc import Generator, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Self
from weakref import WeakSet

import av

from camera.ffmpeg import MAX_SIDE
from camera.video.container import open_source
from camera.video.decoder import Decoder
from camera.video.errors import VideoError
from camera.video.frame import Frame
from camera.video.survey import survey

log = logging.getLogger(__name__)


class VideoFile:
    """Raises `VideoError` at once unless the file holds moving pictures.

    `width` and `height` are those of the first frame; later frames may differ. `seconds` is how far
    reading has got, and `warnings` says what was wrong once the whole file has been read.
    """

    def __init__(self, path: Path) -> None:
        self.path = Path(path)
        self.seconds = 0.0
        self.warnings: list[str] = []
        self._readers: WeakSet[Generator[Frame]] = WeakSet()
        with open_source(self.path) as source:
            decoder = Decoder(source)
            opening = list(islice(decoder.frames(), 2))
            if not opening:
                # FFmpeg reports a frame that is past its limit as it does a damaged one.
                causes = f"cut short, damaged or not a video, or its frames are past {MAX_SIDE} x {MAX_SIDE}"
                raise VideoError.about(self.path, f"it holds no readable video: it is {causes}")
            if len(opening) == 1:
                raise VideoError.about(self.path, "it holds a single readable picture, not a video")
            self.width, self.height = opening[0].width, opening[0].height
            self._declared_seconds = source.declared_seconds
            self._first_pts, self._tick_s = decoder.first_pts, source.tick_s

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends any reading that was left unfinished."""
        for reader in list(self._readers):
            reader.close()

    @property
    def expected_seconds(self) -> float | None:
        """The likely length, for showing progress."""
        return self._declared_seconds or survey(self.path).seconds or None

    def frames(self, start_s: float = 0.0) -> Iterator[Frame]:
        """Frames from the one on show at `start_s`. The file's first is at 0, and times rise strictly."""
        reader = self._read_from(start_s) if start_s > 0 else self._read_all()
        self._readers.add(reader)
        return reader

    def frames_near(self, start_s: float) -> Iterator[Frame]:
        """Like `frames`, but quick in every format. In a recorder's stream, times may be a few frames out."""
        found = survey(self.path)
        if found.index is not None or start_s <= 0:
            yield from self.frames(start_s)
            return
        keyframe_s, number = max((key for key in found.keyframe_times if key[0] <= start_s), default=(0.0, 0))
        with open_source(self.path) as source:
            for frame in Decoder(source).frames(number):
                frame.at_s += keyframe_s
                if frame.at_s >= start_s:
                    yield frame

    def _read_all(self) -> Generator[Frame]:
        with open_source(self.path) as source:
            decoder = Decoder(source)
            yield from self._follow(decoder, decoder.frames())
            self.warnings = decoder.warnings()

    def _follow(self, decoder: Decoder, frames: Iterator[Frame]) -> Generator[Frame]:
        for frame in frames:
            self.seconds = decoder.seconds
            yield frame
        self.seconds = decoder.seconds  # Another reader may have had a turn since the last frame.

    def _read_from(self, start_s: float) -> Generator[Frame]:
        on_show: list[Frame] = []
        frames = self._read_from_keyframe(start_s)
        for frame in frames:
            if frame.at_s > start_s:
                yield from chain(on_show, [frame], frames)
                return
            on_show = [frame]
        if start_s < self.seconds:
            yield from on_show

    def _read_from_keyframe(self, start_s: float) -> Generator[Frame]:
        """Frames from `start_s` or earlier: from the very first, if the file cannot be sought in."""
        index = survey(self.path).index
        if index is not None and self._first_pts is not None:
            start_pts = int(min(self._first_pts + start_s / self._tick_s, index.pts.max()))
            keyframe_pts = int(index.pts[index.keyframe_before(start_pts)])
            with open_source(self.path) as source:
                decoder = Decoder(source)
                frames = decoder.frames_from_keyframe(keyframe_pts, self._first_pts)
                try:
                    first = next(frames, None)
                except av.FFmpegError as error:
                    log.debug("Seeking in %s: %s", self.path, error)
                    first = None
                if first is not None and first.at_s <= start_s + self._tick_s:
                    yield from self._follow(decoder, chain([first], frames))
                    return
            log.warning("Seeking to %.1f s in %s failed, so it is read from the start", start_s, self.path)
        yield from self._read_all()
