"""Decodes pictures and encodes them as H.264, for what cannot be copied or has to be masked."""

import logging
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from typing import Any

import av
import numpy as np
from av.video.codeccontext import VideoCodecContext
from av.video.frame import PictureType
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from numpy.typing import NDArray

from camera.ffmpeg import DECODER_LIMITS
from camera.layout import Area
from camera.recording.coding.framing import Framer
from camera.recording.coding.samples import TICKS_PER_S, Format, Sample, Timing, packet_of

log = logging.getLogger(__name__)

_KEYFRAME_EVERY_S = 2.0
# Without latency, each picture comes out as it goes in, so a crash loses none inside the encoder.
_X264 = {"preset": "ultrafast", "tune": "zerolatency", "crf": "26", "forced-idr": "1", "g": "1000"}
_BT601, _KNOWN_MATRICES = 6, frozenset({1, 4, 5, 6, 7, 9})
_BLACK_LUMA, _BLACK_CHROMA = 16, 128


class Encoder:
    """Takes pictures of any size and kind, in the order in which they are shown."""

    def __init__(self, step_s: float, size: tuple[int, int] | None = None) -> None:
        """With `size`, every picture is scaled to it. Without, a change of size starts a new format."""
        self._step_s = step_s
        self._size = size
        self._converter = VideoReformatter()
        self._codec: VideoCodecContext | None = None
        self._framer = Framer("h264")
        self._privacy: tuple[Area, ...] = ()
        self._keyframe_s = self._last_s = 0.0

    def encode(
        self, frame: av.VideoFrame, at_s: float, privacy: tuple[Area, ...] = (), pixel_aspect: float = 1.0
    ) -> Iterator[Sample]:
        # 4:2:0 needs even sides.
        width, height = (max(2, side // 2 * 2) for side in self._size or (frame.width, frame.height))
        is_break = self._codec is not None and at_s <= self._last_s
        codec = self._codec
        if (
            codec is None
            or is_break
            or (width, height, privacy) != (codec.width, codec.height, self._privacy)
        ):
            if self._size:  # Scaling must leave the shown shape as it was.
                pixel_aspect *= frame.width * self._size[1] / (frame.height * self._size[0])
            codec = self._codec = self._open(frame, width, height, pixel_aspect)
            self._framer, self._privacy, self._keyframe_s = Framer("h264"), privacy, at_s
        picture = self._convert(frame, width, height)
        if privacy:
            picture = _blacked_out(picture, privacy)
        picture.pict_type = PictureType.NONE
        if at_s - self._keyframe_s >= _KEYFRAME_EVERY_S:
            picture.pict_type, self._keyframe_s = PictureType.I, at_s
        picture.pts, picture.time_base = round(at_s * TICKS_PER_S), Fraction(1, TICKS_PER_S)
        self._last_s = at_s
        for packet in codec.encode(picture):
            yield from self._framer.samples(packet, Timing(at_s, at_s))

    def restart(self) -> None:
        """The next picture starts a new format."""
        self._codec = None

    def _open(self, first: av.VideoFrame, width: int, height: int, pixel_aspect: float) -> VideoCodecContext:
        codec = av.CodecContext.create("h264", "w")
        codec.width, codec.height, codec.pix_fmt = width, height, "yuv420p"
        codec.time_base = Fraction(1, TICKS_PER_S)
        codec.framerate = Fraction(1 / self._step_s).limit_denominator(1001)
        codec.sample_aspect_ratio = Fraction(pixel_aspect).limit_denominator(1000)
        codec.color_range = ColorRange.MPEG
        if first.format.is_rgb:
            codec.colorspace = _BT601
        elif first.colorspace in _KNOWN_MATRICES:
            codec.colorspace = first.colorspace
        codec.thread_count = 1
        codec.options = dict(_X264)
        return codec

    def _convert(self, frame: av.VideoFrame, width: int, height: int) -> av.VideoFrame:
        is_full_range = frame.color_range == ColorRange.JPEG or frame.format.is_rgb
        if not is_full_range and (frame.format.name, frame.width, frame.height) == ("yuv420p", width, height):
            return frame
        # Naming one matrix on both sides leaves the colours alone, whatever reserved value a camera sent.
        return self._converter.reformat(
            frame,
            width,
            height,
            "yuv420p",
            src_colorspace=Colorspace.ITU601,
            dst_colorspace=Colorspace.ITU601,
            src_color_range=ColorRange.JPEG if is_full_range else ColorRange.MPEG,
            dst_color_range=ColorRange.MPEG,
            threads=1,
        )


class Decoder:
    """Decodes what it can. A damaged packet costs its picture and no more."""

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
                log.warning("Skipping %s pictures that do not decode: %s", self._codec.name, error.strerror)
            self._has_warned = True
            return []


class Transcoder:
    """Encodes samples again, as H.264 with the masks blacked out."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._source: tuple[Format, Decoder] | None = None
        self._shown_s = float("-inf")

    def transcode(self, sample: Sample, privacy: tuple[Area, ...]) -> Iterator[Sample]:
        if self._source is None or sample.format is not self._source[0] or sample.timing.is_break:
            yield from self.drain(privacy)
            codec = av.CodecContext.create(sample.format.codec, "r")
            assert isinstance(codec, VideoCodecContext)
            codec.extradata = sample.format.parameter_sets
            self._source = sample.format, Decoder(codec)
        if sample.timing.is_break:
            self._encoder.restart()
            self._shown_s = float("-inf")
        packet = packet_of(sample.data)
        packet.pts = round(sample.timing.at_s * TICKS_PER_S)
        yield from self._encode(packet, privacy)

    def drain(self, privacy: tuple[Area, ...]) -> Iterator[Sample]:
        """The pictures that the decoder held back for reordering."""
        yield from self._encode(None, privacy)
        self._source = None

    def _encode(self, packet: "av.Packet[Any] | None", privacy: tuple[Area, ...]) -> Iterator[Sample]:
        if self._source is None:
            return
        source, decoder = self._source
        for frame in decoder.decode(packet):
            self._shown_s = max((frame.pts or 0) / TICKS_PER_S, self._shown_s + 0.001)
            yield from self._encoder.encode(frame, self._shown_s, privacy, source.pixel_aspect)


def _blacked_out(picture: av.VideoFrame, privacy: tuple[Area, ...]) -> av.VideoFrame:
    """A copy, because the decoder still predicts from the original."""
    keep, paint = _stencil(privacy, picture.height, picture.width)
    pixels = picture.to_ndarray().astype(np.uint8, copy=False) & keep
    pixels |= paint
    return av.VideoFrame.from_numpy_buffer(pixels, format="yuv420p")


@lru_cache(maxsize=16)
def _stencil(privacy: tuple[Area, ...], height: int, width: int) -> tuple[NDArray[np.uint8], ...]:
    """The bits to keep and the bits to set, for the three planes end to end."""
    from camera.masks import covered_pixels  # It loads OpenCV, which a recorder that only copies is spared.

    luma = covered_pixels(privacy, height, width)
    chroma = luma.reshape(height // 2, 2, width // 2, 2).any(axis=(1, 3))
    planes = (luma * np.uint8(_BLACK_LUMA), *[chroma * np.uint8(_BLACK_CHROMA)] * 2)
    paint = np.concatenate([plane.ravel() for plane in planes]).reshape(-1, width)
    return np.where(paint, np.uint8(0), np.uint8(255)), paint
