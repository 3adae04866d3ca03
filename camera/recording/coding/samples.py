"""Compressed pictures and sound, on Gatepost's clock."""

from dataclasses import dataclass
from typing import Any

import av
from av.video.stream import VideoStream

TICKS_PER_S = 90_000


@dataclass(frozen=True, slots=True)
class Timing:
    at_s: float
    """When the picture is shown."""
    decode_s: float
    """Earlier than `at_s` if the stream has B-frames."""
    is_break: bool = False
    """Whether the clock was set anew at this picture, which is then a keyframe."""


@dataclass(frozen=True, slots=True, eq=False)
class Format:
    """One run of H.264 or H.265. Another object means that a decoder has to start afresh."""

    codec: str
    parameter_sets: bytes
    width: int
    height: int
    pixel_aspect: float
    template: VideoStream
    """PyAV describes copied video to a muxer only through a stream that it has read."""


@dataclass(frozen=True, slots=True)
class Sample:
    """One picture, as NAL units behind start codes."""

    format: Format
    data: bytes
    timing: Timing
    is_keyframe: bool


@dataclass(frozen=True, slots=True)
class Sound:
    """One AAC frame."""

    data: bytes
    at_s: float


def packet_of(data: bytes) -> "av.Packet[Any]":
    # A copy, because FFmpeg reads a little past the end and only its own buffers allow for that.
    packet: av.Packet[Any] = av.Packet(len(data))
    packet.update(data)
    return packet
