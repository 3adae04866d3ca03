"""What a file's packets say about its timing. Reading them costs about a hundredth of decoding them."""

import logging
from array import array
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from camera.clock import Clock
from camera.video.container import Source, open_source
from camera.video.errors import VideoError

log = logging.getLogger(__name__)

_MAX_REORDERED_FRAMES = 16


@dataclass(frozen=True, slots=True)
class Index:
    """The packets of a file that needs no repair: time is `pts` less a constant, so seeking is sound."""

    pts: NDArray[np.int64]
    """In the order stored."""
    keyframes: NDArray[np.int64]
    """Positions in `pts`."""

    def keyframe_before(self, pts: int) -> int:
        """The position of the last keyframe at or before `pts`, or failing that of the first."""
        after = int(np.searchsorted(self.pts[self.keyframes], pts, side="right"))
        return int(self.keyframes[max(after - 1, 0)])


@dataclass(frozen=True, slots=True)
class Survey:
    seconds: float
    index: Index | None
    keyframe_times: tuple[tuple[float, int], ...]
    """The rough time of each keyframe, and how many packets come before it."""


def survey(path: Path) -> Survey:
    """Remembered for the last few files, so that cutting many clips reads a file's packets once."""
    try:
        status = path.stat()
    except OSError as error:
        raise VideoError.about(path, f"it cannot be read ({error.strerror})") from error
    return _survey(path.absolute(), (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=4)
def _survey(path: Path, _version: tuple[int, int, int]) -> Survey:
    with open_source(path) as source:
        step_s = source.step_s
        clock = Clock(step_s, source.max_gap_s)
        all_pts, keyframes = array("q"), array("q")
        seconds, all_stamped = 0.0, True
        keyframe_times = []
        packets = source.packets(lambda: log.debug("Skipped an unreadable packet of %s", path))
        for number, packet in enumerate(packets):
            seconds = clock.stamp(source.seconds_of(packet.dts)) + step_s
            if packet.is_keyframe:
                keyframe_times.append((seconds - step_s, number))
            if packet.pts is None:
                all_stamped = False
                continue
            if packet.is_keyframe:
                keyframes.append(len(all_pts))
            all_pts.append(packet.pts)
        index = Index(np.array(all_pts), np.array(keyframes))
        can_seek = all_stamped and _can_seek(source, index)
        return Survey(seconds, index if can_seek else None, tuple(keyframe_times))


def _can_seek(source: Source, index: Index) -> bool:
    # AVI stores no presentation times, so FFmpeg's are guesses once frames are reordered.
    plain_avi = source.format == "avi" and not source.stream.codec_context.has_b_frames
    if not (source.format in ("mov", "matroska") or plain_avi) or not len(index.keyframes):
        return False
    order = np.argsort(index.pts)
    gaps_s = np.diff(index.pts[order]) * source.tick_s
    reordering = _MAX_REORDERED_FRAMES if source.stream.codec_context.has_b_frames else 0
    in_order = np.abs(order - np.arange(len(order))).max() <= reordering
    return bool(in_order and (gaps_s > 0).all() and (gaps_s <= source.max_gap_s).all())
