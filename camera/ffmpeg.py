"""FFmpeg options, and corrections to the shape and timestamps that it reports."""

from fractions import Fraction
from typing import Any

import av
from av.video.stream import VideoStream

MAX_SIDE = 8192
# With room for the decoder's padding. It stops a small file from claiming gigabytes.
DECODER_LIMITS = {"max_pixels": str((MAX_SIDE + 64) ** 2)}
# PyAV 18 refuses tags that are not UTF-8 unless told otherwise. PyAV 19 accepts them, and drops the option.
LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}

# Recorders that store half of each row ("1080N", "5M-N", "4K-N") often do not say so in the stream.
_HALF_WIDTH_SIZES = frozenset(
    {
        *((640, 720), (944, 1080), (960, 1080), (960, 1088)),
        *((1024, 1536), (1280, 1440), (1344, 1520), (1280, 1920), (1280, 1944), (1296, 1944), (1920, 2160)),
    }
)
_MAX_STRETCH = 4
# Sizes are rounded to whole blocks, so 896 x 512 and 1920 x 1088 both count as 16:9.
_SAME_SHAPE = 0.02

_JITTER_S = 1.0

# MERGED
# What files and live streams both ask of FFmpeg. Unlike `camera.video`, it does not load OpenCV.


def frame_interval_s(stream: VideoStream) -> float:
    """The usual time between frames. `average_rate` comes second because it is wrong for raw streams."""
    rates = (stream.guessed_rate, stream.average_rate)
    return 1 / next((float(rate) for rate in rates if rate and 0 < rate <= 240), 25.0)


# MERGED
# The true shape of a picture whose pixels are not square. Files and live cameras both use it.


def pixel_aspect(width: int, height: int, declared: Fraction | float | None) -> float:
    """A pixel's width divided by its height, given the stored size and the ratio that the stream declares.

    Encoders declare square pixels by default, so the known half-width sizes are widened in spite of that.
    """
    if declared and declared != 1 and 1 / _MAX_STRETCH <= declared <= _MAX_STRETCH:
        return float(declared)
    return 2.0 if (width, height) in _HALF_WIDTH_SIZES else 1.0


def substream_pixel_aspect(width: int, height: int, own: float, main_shape: float | None) -> float:
    """The pixel aspect that gives a substream its main stream's shape (shown width divided by height).

    Cameras squeeze the whole of a 16:9 picture into 640 x 480 or 704 x 576, and do not say so.
    """
    if not main_shape:
        return own
    needed = main_shape * height / width
    is_different = abs(needed / own - 1) > _SAME_SHAPE
    return needed if is_different and 1 / _MAX_STRETCH <= needed <= _MAX_STRETCH else own


# MERGED
# Turns a source's unreliable timestamps into a clock that starts at zero and only moves on.


class TimestampNormalizer:
    """Follows the source's timestamps while they make sense, and counts frames where they do not.

    `step_s` is the usual time between frames. A gap of up to `max_gap_s` is time that really passed.
    A longer one, like a step back, is a jump of the source's clock, and takes one step on this one.
    """

    def __init__(self, step_s: float, max_gap_s: float) -> None:
        self._step_s = step_s
        self._max_gap_s = max_gap_s
        self._last_s: float | None = None
        self._offset_s: float | None = None
        self._was_late = False
        self.jumps = 0

    def stamp(self, source_s: float | None) -> float:
        """The time of the next frame, given the source's timestamp for it if it has one."""
        counted_s = 0.0 if self._last_s is None else self._last_s + self._step_s
        at_s = counted_s if source_s is None else self._follow(source_s, counted_s)
        self._last_s = at_s
        return round(at_s, 6)

    def _follow(self, source_s: float, counted_s: float) -> float:
        if self._last_s is not None and self._offset_s is not None:
            gap_s = source_s + self._offset_s - self._last_s
            was_late, self._was_late = self._was_late, gap_s < 1e-5
            if not -_JITTER_S <= gap_s <= self._max_gap_s:
                self.jumps += 1
            elif not self._was_late:
                return source_s + self._offset_s
            elif not was_late:
                # One stray timestamp: half a step leaves room for the next frame, so nothing drifts.
                return self._last_s + self._step_s / 2
        self._offset_s = counted_s - source_s
        return counted_s
