"""An open camera, whatever its kind."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import av
from av.audio.stream import AudioStream
from av.video.stream import VideoStream

from camera.ffmpeg import MAX_SIDE
from camera.sources.errors import SourceError

TIMEOUT_S = 8.0


@dataclass(frozen=True, slots=True)
class Stream:
    video: VideoStream
    audio: AudioStream | None
    """Only if the camera is set to record sound."""
    packets: Callable[[], Iterator["av.Packet[Any]"]]
    """Video and audio as they arrive, none empty. It ends only by raising `SourceError`."""
    has_timestamps: bool
    """If not, a packet's time is when it arrives."""
    step_s: float
    """The usual time between frames."""


def check_size(place: str, width: int, height: int) -> None:
    if max(width, height) > MAX_SIDE:
        raise SourceError(
            "unsupported", f"{place} sends {width} x {height} pixels; the limit is {MAX_SIDE} x {MAX_SIDE}"
        )
