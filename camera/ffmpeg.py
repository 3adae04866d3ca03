"""FFmpeg options and helpers, and corrections to the pixel shape and the timestamps that it reports.

Files and live streams both use them. Unlike `camera.video`, this module does not load OpenCV.
"""

import logging
from fractions import Fraction
from typing import Any

import av
from av.video.codeccontext import VideoCodecContext
from av.video.stream import VideoStream

log = logging.getLogger(__name__)

TICKS_PER_S = 90_000
# BT.709, FCC, the two BT.601s, SMPTE 240M and BT.2020. swscale refuses the reserved values that cameras send.
KNOWN_MATRICES = frozenset({1, 4, 5, 6, 7, 9})

MAX_SIDE = 8192
# Stops a small file from making the decoder allocate gigabytes. The 64 is for the decoder's padding.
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


def packet_of(data: bytes) -> "av.Packet[Any]":
    """Copies data into a packet. FFmpeg reads a little past the end, which only its own buffers allow."""
    packet: av.Packet[Any] = av.Packet(len(data))
    packet.update(data)
    return packet


class PacketDecoder:
    """Decodes packets, and skips those that are damaged."""

    def __init__(self, codec: VideoCodecContext) -> None:
        self._codec = codec
        self._has_warned = False
        if not codec.is_open:
            codec.options = dict(DECODER_LIMITS)
            codec.thread_count = 1

    def decode(self, packet: "av.Packet[Any] | None") -> list[av.VideoFrame]:
        try:
            return self._codec.decode(packet)
        except av.FFmpegError as error:
            if not self._has_warned:
                log.warning("Skipping %s frames that do not decode: %s", self._codec.name, error.strerror)
            self._has_warned = True
            return []


def frame_interval_s(stream: VideoStream) -> float:
    """Returns the nominal time between frames. `average_rate` is second because raw streams get it wrong."""
    rates = (stream.guessed_rate, stream.average_rate)
    return 1 / next((float(rate) for rate in rates if rate and 0 < rate <= 240), 25.0)


def pixel_aspect(width: int, height: int, declared: Fraction | float | None) -> float:
    """Returns a pixel's width divided by its height, from the stored size and the declared ratio.

    Encoders declare square pixels by default, so the known half-width sizes are widened anyway.
    """
    if declared and declared != 1 and 1 / _MAX_STRETCH <= declared <= _MAX_STRETCH:
        return float(declared)
    return 2.0 if (width, height) in _HALF_WIDTH_SIZES else 1.0


def substream_pixel_aspect(width: int, height: int, own: float, main_shape: float | None) -> float:
    """Returns the pixel aspect that gives a substream its main stream's shape (width divided by height).

    Cameras squeeze a whole 16:9 image into 640 x 480 or 704 x 576, and do not declare it.
    """
    if not main_shape:
        return own
    needed = main_shape * height / width
    is_different = abs(needed / own - 1) > _SAME_SHAPE
    return needed if is_different and 1 / _MAX_STRETCH <= needed <= _MAX_STRETCH else own


class TimestampNormalizer:
    """Turns a source's unreliable timestamps into times that start at zero and always increase.

    It follows the timestamps while they are plausible, and counts frames otherwise. `step_s` is the nominal
    time between frames. A gap of up to `max_gap_s` is time that really passed. A longer gap or a step back is
    a jump of the source's clock, and counts as one frame.
    """

    def __init__(self, step_s: float, max_gap_s: float) -> None:
        self._step_s = step_s
        self._max_gap_s = max_gap_s
        self._last_s: float | None = None
        self._offset_s: float | None = None
        self._was_late = False
        self.jumps = 0

    def stamp(self, source_s: float | None) -> float:
        """Returns the time of the next frame, given its timestamp in the source if it has one."""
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
