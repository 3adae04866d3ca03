"""Converts sound to the one kind of AAC that all recordings hold, so that any two can be joined."""

from collections.abc import Iterator
from fractions import Fraction
from functools import cache
from typing import Any

import av
import numpy as np
from av.audio.codeccontext import AudioCodecContext

from camera.recording.coding.samples import Sound

RATE, LAYOUT, FRAME_SAMPLES = 16_000, "mono", 1024
FRAME_S = FRAME_SAMPLES / RATE
_BITS_PER_S = 32_000
_MAX_DRIFT_S = 0.25


class AudioConverter:
    """Counts samples, so that jitter makes no clicks, and skips to the right time when the count strays."""

    def __init__(self, source: AudioCodecContext) -> None:
        self._decoder = source
        self._encoder = _new_encoder()
        self._resampler = av.AudioResampler("fltp", LAYOUT, RATE)
        self._num_samples = 0
        self._origin_s = float("-inf")

    def convert(self, packet: "av.Packet[Any]", at_s: float) -> Iterator[Sound]:
        """Raises FFmpegError or ValueError on sound that is damaged or has changed its kind."""
        if abs(at_s - self._origin_s - self._num_samples / RATE) > _MAX_DRIFT_S:
            self._origin_s = at_s - self._num_samples / RATE
        for decoded in self._decoder.decode(packet):
            decoded.pts = None
            for frame in self._resampler.resample(decoded):
                frame.pts, frame.time_base = self._num_samples, Fraction(1, RATE)
                self._num_samples += frame.samples
                for encoded in self._encoder.encode(frame):
                    yield Sound(bytes(encoded), self._origin_s + (encoded.pts or 0) / RATE)


@cache
def silent_frame() -> bytes:
    encoder = _new_encoder()
    frame = av.AudioFrame.from_ndarray(np.zeros((1, 4 * FRAME_SAMPLES), np.float32), "fltp", LAYOUT)
    frame.sample_rate = RATE
    return bytes(encoder.encode(frame)[-1])


def _new_encoder() -> AudioCodecContext:
    encoder = av.CodecContext.create("aac", "w")
    encoder.sample_rate, encoder.layout, encoder.format = RATE, LAYOUT, "fltp"
    encoder.bit_rate, encoder.time_base = _BITS_PER_S, Fraction(1, RATE)
    encoder.options = {"aac_coder": "fast"}
    return encoder
