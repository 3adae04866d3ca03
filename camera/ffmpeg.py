"""What files and live streams both ask of FFmpeg. Unlike `camera.video`, it does not load OpenCV."""

from typing import Any

import av
from av.video.stream import VideoStream

MAX_SIDE = 8192
# With room for the decoder's padding. It stops a small file from claiming gigabytes.
DECODER_LIMITS = {"max_pixels": str((MAX_SIDE + 64) ** 2)}
# PyAV 18 refuses tags that are not UTF-8 unless told otherwise. PyAV 19 accepts them, and drops the option.
LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}


def usual_step_s(stream: VideoStream) -> float:
    """The usual time between frames. `average_rate` comes second because it is wrong for raw streams."""
    rates = (stream.guessed_rate, stream.average_rate)
    return 1 / next((float(rate) for rate in rates if rate and 0 < rate <= 240), 25.0)
