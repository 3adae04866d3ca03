"""Decodes one camera's packets, all of them or a keyframe alone, and measures what all of them cost."""

import logging
import time
from fractions import Fraction
from typing import cast

import av
from av.video.codeccontext import VideoCodecContext

from camera.ffmpeg import DECODER_LIMITS
from camera.recording.feed import FeedPacket, StreamStart
from camera.video import Frame

log = logging.getLogger(__name__)

TICKS = 1_000_000
COST_OVER_S = 3.0
GUESSED_COST_A_PIXEL = 4e-8
"""On the low side for 15 frames a second, so that a camera that might fit gets measured."""


class LiveDecoder:
    def __init__(self, start: StreamStart, cost: float | None = None) -> None:
        self._pixel_aspect = start.pixel_aspect
        self._codec = cast(VideoCodecContext, av.CodecContext.create(start.codec, "r"))
        self._codec.extradata = start.extradata or None
        self._codec.options = dict(DECODER_LIMITS)
        # Cameras are parallel already. One thread also adds no delay, and its time can be measured.
        self._codec.thread_count = 1
        self._spent_s = 0.0
        self._since_s: float | None = None
        self.cost = start.width * start.height * GUESSED_COST_A_PIXEL if cost is None else cost
        """CPU-seconds a second: a guess, until enough has been decoded to tell."""

    def decode(self, packet: FeedPacket) -> list[Frame]:
        began_s = time.thread_time()
        frames = self._send(packet)
        self._spent_s += time.thread_time() - began_s
        if self._since_s is None:
            self._since_s = packet.at_s
        elif packet.at_s - self._since_s >= COST_OVER_S:
            cost = self._spent_s / (packet.at_s - self._since_s)
            self.cost = (self.cost + cost) / 2
            self._spent_s, self._since_s = 0.0, packet.at_s
        return frames

    def decode_alone(self, keyframe: FeedPacket) -> Frame | None:
        """Leaves the decoder ready for any keyframe."""
        self.reset()
        frames = self._send(keyframe) + self._send(None)
        self.reset()
        return frames[-1] if frames else None

    def reset(self) -> None:
        self._codec.flush_buffers()
        self._spent_s, self._since_s = 0.0, None

    def _send(self, packet: FeedPacket | None) -> list[Frame]:
        coded = None
        if packet is not None:
            coded = av.Packet(packet.data)
            coded.pts, coded.time_base = round(packet.at_s * TICKS), Fraction(1, TICKS)
        try:
            pictures = self._codec.decode(coded)
        except av.FFmpegError as error:
            # Networks lose packets. If no picture comes at all, the camera is reported as unanalysed.
            log.debug("A packet could not be decoded: %s", error)
            return []
        return [Frame(p.pts / TICKS, p, self._pixel_aspect) for p in pictures if p.pts is not None]
