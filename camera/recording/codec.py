"""Turns whatever a camera sends into samples of H.264 or H.265, and AAC.

Video is copied unless it is in another codec or must be masked. All recordings hold the same kind of AAC, so
that any two can be joined.
"""

import io
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

import av
import numpy as np
from av.audio.codeccontext import AudioCodecContext
from av.bitstream import BitStreamFilterContext
from av.video.codeccontext import VideoCodecContext
from av.video.frame import PictureType
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from av.video.stream import VideoStream
from numpy.typing import NDArray

from camera.ffmpeg import (
    DECODER_LIMITS,
    KNOWN_MATRICES,
    MAX_SIDE,
    TICKS_PER_S,
    PacketDecoder,
    packet_of,
    pixel_aspect,
)
from camera.layout import Area

log = logging.getLogger(__name__)

COPYABLE = ("h264", "hevc")
_START_CODE = b"\0\0\1"
_PARAMETER_SETS = {"h264": (7, 8), "hevc": (32, 33, 34)}
_SLICES = {"h264": range(1, 6), "hevc": range(32)}

_KEYFRAME_EVERY_S = 2.0
# With zero latency each frame comes out as it goes in, so a crash loses none inside the encoder.
_X264 = {"preset": "ultrafast", "tune": "zerolatency", "crf": "26", "forced-idr": "1", "g": "1000"}
_BT601 = 6
_BLACK_LUMA, _BLACK_CHROMA = 16, 128

AUDIO_RATE, AUDIO_LAYOUT, AUDIO_FRAME_SAMPLES = 16_000, "mono", 1024
AUDIO_FRAME_S = AUDIO_FRAME_SAMPLES / AUDIO_RATE
_AUDIO_BITS_PER_S = 32_000
_MAX_AUDIO_DRIFT_S = 0.25


@dataclass(frozen=True, slots=True)
class SampleTiming:
    at_s: float
    """When the frame is shown."""
    decode_s: float
    """Earlier than `at_s` if the stream has B-frames."""
    is_break: bool = False
    """Whether the clock was reset at this frame, which is then a keyframe."""


@dataclass(frozen=True, slots=True, eq=False)
class VideoFormat:
    """The parameters of a run of H.264 or H.265. A different object means that a decoder must restart."""

    codec: str
    parameter_sets: bytes
    width: int
    height: int
    pixel_aspect: float
    template: VideoStream
    """The stream that a muxer copies its parameters from. PyAV has no other way to pass them."""


@dataclass(frozen=True, slots=True)
class VideoSample:
    """One compressed frame, as NAL units with start codes (Annex B)."""

    format: VideoFormat
    data: bytes
    timing: SampleTiming
    is_keyframe: bool


@dataclass(frozen=True, slots=True)
class AudioSample:
    """One AAC frame."""

    data: bytes
    at_s: float


class BitstreamParser:
    """Turns one stream's packets into samples, from its first usable keyframe on.

    It accepts H.264 and H.265 from any container, and notices when their parameters change.
    """

    def __init__(self, codec: str, source: VideoStream | None = None) -> None:
        self._codec = codec
        self._format: VideoFormat | None = None
        self._sets: dict[int, bytes] = {}
        self._filter: BitStreamFilterContext | None = None
        self._has_warned = False
        if source is not None:
            self.read_from(source)

    def read_from(self, source: VideoStream) -> None:
        """Continues with another stream of the same codec."""
        extradata = source.codec_context.extradata or b""
        self._filter = None
        if extradata.startswith(b"\1"):
            # The stream has length prefixes instead of start codes, as in MP4.
            self._filter = BitStreamFilterContext(f"{self._codec}_mp4toannexb", source)
            # The filter puts the parameter sets before every H.265 keyframe, but not in an open H.264 GOP.
            if self._codec == "h264":
                self._read_parameter_sets(_sets_in_avcc(extradata))
        else:
            self._read_parameter_sets(extradata)

    def samples(self, packet: "av.Packet[Any]", timing: SampleTiming) -> Iterator[VideoSample]:
        is_keyframe = packet.is_keyframe
        try:
            packets = [packet] if self._filter is None else self._filter.filter(packet)
        except av.FFmpegError as error:
            self._warn(f"a packet is malformed ({error.strerror})")
            return
        for each in packets:
            data = bytes(each)
            if is_keyframe:
                self._update_format(data)
            if self._format is not None:
                yield VideoSample(self._format, data, timing, is_keyframe)

    def _update_format(self, keyframe: bytes) -> None:
        slices_at = self._read_parameter_sets(keyframe)
        sets = b"".join(self._sets[kind] for kind in sorted(self._sets))
        if self._format is None or sets != self._format.parameter_sets:
            self._format = _probe(self._codec, sets, keyframe[slices_at:])
            if self._format is None:
                self._warn(f"a keyframe is unreadable, or larger than {MAX_SIDE} x {MAX_SIDE}")

    def _read_parameter_sets(self, data: bytes) -> int:
        """Stores the parameter sets that come before the first slice, and returns that slice's offset."""
        found: dict[int, list[bytes]] = {}
        at = data.find(_START_CODE)
        while 0 <= at < len(data) - 3:
            kind = data[at + 3] & 31 if self._codec == "h264" else data[at + 3] >> 1 & 63
            if kind in _SLICES[self._codec]:
                break
            end = data.find(_START_CODE, at + 3)
            if kind in _PARAMETER_SETS[self._codec]:
                found.setdefault(kind, []).append(b"\0" + data[at : end if end > 0 else None].rstrip(b"\0"))
            at = end
        self._sets |= {kind: b"".join(dict.fromkeys(units)) for kind, units in found.items()}
        return at

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            log.warning("Skipping some %s video, because %s", self._codec, cause)
        self._has_warned = True


def _sets_in_avcc(record: bytes) -> bytes:
    """Extracts the parameter sets from an avcC record.

    After five bytes come two lists. Each is a count, and then units with 16-bit length prefixes.
    """
    sets, at = b"", 5
    for count_mask in (31, 255):
        count, at = int.from_bytes(record[at : at + 1]) & count_mask, at + 1
        for _ in range(count):
            end = at + 2 + int.from_bytes(record[at : at + 2])
            sets, at = sets + _START_CODE + record[at + 2 : end], end
    return sets


def _probe(codec: str, sets: bytes, slices: bytes) -> VideoFormat | None:
    try:
        # It reads from memory, and stays open for as long as its stream serves as a template.
        container = av.open(io.BytesIO(sets + slices), "r", format=codec, options=DECODER_LIMITS)
    except av.FFmpegError:
        return None
    video = container.streams.video[0]
    if not (video.codec_context.extradata and 0 < video.width <= MAX_SIDE and 0 < video.height <= MAX_SIDE):
        return None
    aspect = pixel_aspect(video.width, video.height, video.codec_context.sample_aspect_ratio)
    return VideoFormat(codec, sets, video.width, video.height, aspect, video)


class H264Encoder:
    """Encodes frames of any size and pixel format, given in display order."""

    def __init__(self, step_s: float, size: tuple[int, int] | None = None) -> None:
        """With `size`, every frame is scaled to it. Without, a change of size starts a new format."""
        self._step_s = step_s
        self._size = size
        self._converter = VideoReformatter()
        self._codec: VideoCodecContext | None = None
        self._parser = BitstreamParser("h264")
        self._privacy: tuple[Area, ...] = ()
        self._keyframe_s = self._last_s = 0.0

    def encode(
        self, frame: av.VideoFrame, at_s: float, privacy: tuple[Area, ...] = (), pixel_aspect: float = 1.0
    ) -> Iterator[VideoSample]:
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
            self._parser, self._privacy, self._keyframe_s = BitstreamParser("h264"), privacy, at_s
        image = self._convert(frame, width, height)
        if privacy:
            image = _blacked_out(image, privacy)
        image.pict_type = PictureType.NONE
        if at_s - self._keyframe_s >= _KEYFRAME_EVERY_S:
            image.pict_type, self._keyframe_s = PictureType.I, at_s
        image.pts, image.time_base = round(at_s * TICKS_PER_S), Fraction(1, TICKS_PER_S)
        self._last_s = at_s
        for packet in codec.encode(image):
            yield from self._parser.samples(packet, SampleTiming(at_s, at_s))

    def restart(self) -> None:
        """Makes the next frame start a new format."""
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
        elif first.colorspace in KNOWN_MATRICES:
            codec.colorspace = first.colorspace
        codec.thread_count = 1
        codec.options = dict(_X264)
        return codec

    def _convert(self, frame: av.VideoFrame, width: int, height: int) -> av.VideoFrame:
        is_full_range = frame.color_range == ColorRange.JPEG or frame.format.is_rgb
        if not is_full_range and (frame.format.name, frame.width, frame.height) == ("yuv420p", width, height):
            return frame
        # The same matrix on both sides leaves the colours alone, whatever reserved value a camera sent.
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


class Transcoder:
    """Re-encodes samples as H.264, with the privacy masks blacked out."""

    def __init__(self, encoder: H264Encoder) -> None:
        self._encoder = encoder
        self._source: tuple[VideoFormat, PacketDecoder] | None = None
        self._shown_s = float("-inf")

    def transcode(self, sample: VideoSample, privacy: tuple[Area, ...]) -> Iterator[VideoSample]:
        if self._source is None or sample.format is not self._source[0] or sample.timing.is_break:
            yield from self.drain(privacy)
            codec = av.CodecContext.create(sample.format.codec, "r")
            assert isinstance(codec, VideoCodecContext)
            codec.extradata = sample.format.parameter_sets
            self._source = sample.format, PacketDecoder(codec)
        if sample.timing.is_break:
            self._encoder.restart()
            self._shown_s = float("-inf")
        packet = packet_of(sample.data)
        packet.pts = round(sample.timing.at_s * TICKS_PER_S)
        yield from self._encode(packet, privacy)

    def drain(self, privacy: tuple[Area, ...]) -> Iterator[VideoSample]:
        """Yields the frames that the decoder held back for reordering."""
        yield from self._encode(None, privacy)
        self._source = None

    def _encode(self, packet: "av.Packet[Any] | None", privacy: tuple[Area, ...]) -> Iterator[VideoSample]:
        if self._source is None:
            return
        source, decoder = self._source
        for frame in decoder.decode(packet):
            self._shown_s = max((frame.pts or 0) / TICKS_PER_S, self._shown_s + 0.001)
            yield from self._encoder.encode(frame, self._shown_s, privacy, source.pixel_aspect)


def _blacked_out(image: av.VideoFrame, privacy: tuple[Area, ...]) -> av.VideoFrame:
    """Returns a masked copy. The original must not change, because the decoder still predicts from it."""
    keep, paint = _stencil(privacy, image.height, image.width)
    pixels = image.to_ndarray().astype(np.uint8, copy=False) & keep
    pixels |= paint
    return av.VideoFrame.from_numpy_buffer(pixels, format="yuv420p")


@lru_cache(maxsize=16)
def _stencil(privacy: tuple[Area, ...], height: int, width: int) -> tuple[NDArray[np.uint8], ...]:
    """Returns the bits to keep and the bits to set, for the three planes end to end."""
    # Imported here so that a recorder that masks nothing does not load OpenCV.
    from camera.zones import covered_pixels

    luma = covered_pixels(privacy, height, width)
    chroma = luma.reshape(height // 2, 2, width // 2, 2).any(axis=(1, 3))
    planes = (luma * np.uint8(_BLACK_LUMA), *[chroma * np.uint8(_BLACK_CHROMA)] * 2)
    paint = np.concatenate([plane.ravel() for plane in planes]).reshape(-1, width)
    return np.where(paint, np.uint8(0), np.uint8(255)), paint


class AudioConverter:
    """Converts a camera's audio to AAC.

    It times the output by counting samples, so that jitter makes no clicks, and corrects any drift.
    """

    def __init__(self, source: AudioCodecContext) -> None:
        self._decoder = source
        self._encoder = _new_aac_encoder()
        self._resampler = av.AudioResampler("fltp", AUDIO_LAYOUT, AUDIO_RATE)
        self._num_samples = 0
        self._origin_s = float("-inf")

    def convert(self, packet: "av.Packet[Any]", at_s: float) -> Iterator[AudioSample]:
        """Yields AAC frames. Raises `FFmpegError` or `ValueError` on damage or a change of format."""
        if abs(at_s - self._origin_s - self._num_samples / AUDIO_RATE) > _MAX_AUDIO_DRIFT_S:
            self._origin_s = at_s - self._num_samples / AUDIO_RATE
        for decoded in self._decoder.decode(packet):
            decoded.pts = None
            for frame in self._resampler.resample(decoded):
                frame.pts, frame.time_base = self._num_samples, Fraction(1, AUDIO_RATE)
                self._num_samples += frame.samples
                for encoded in self._encoder.encode(frame):
                    yield AudioSample(bytes(encoded), self._origin_s + (encoded.pts or 0) / AUDIO_RATE)


@cache
def silent_audio_frame() -> bytes:
    encoder = _new_aac_encoder()
    frame = av.AudioFrame.from_ndarray(
        np.zeros((1, 4 * AUDIO_FRAME_SAMPLES), np.float32), "fltp", AUDIO_LAYOUT
    )
    frame.sample_rate = AUDIO_RATE
    return bytes(encoder.encode(frame)[-1])


def _new_aac_encoder() -> AudioCodecContext:
    encoder = av.CodecContext.create("aac", "w")
    encoder.sample_rate, encoder.layout, encoder.format = AUDIO_RATE, AUDIO_LAYOUT, "fltp"
    encoder.bit_rate, encoder.time_base = _AUDIO_BITS_PER_S, Fraction(1, AUDIO_RATE)
    encoder.options = {"aac_coder": "fast"}
    return encoder
