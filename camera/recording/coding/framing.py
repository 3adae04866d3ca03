"""Brings H.264 and H.265 from any container into one form, and notices when their parameters change."""

import io
import logging
from collections.abc import Iterator
from typing import Any

import av
from av.bitstream import BitStreamFilterContext
from av.video.stream import VideoStream

from camera.ffmpeg import DECODER_LIMITS, MAX_SIDE
from camera.recording.coding.samples import Format, Sample, Timing
from camera.shape import pixel_aspect

log = logging.getLogger(__name__)

COPYABLE = ("h264", "hevc")
_START_CODE = b"\0\0\1"
_PARAMETER_SETS = {"h264": (7, 8), "hevc": (32, 33, 34)}
_SLICES = {"h264": range(1, 6), "hevc": range(32)}


class Framer:
    """Makes samples of one stream's packets, from its first usable keyframe on."""

    def __init__(self, codec: str, source: VideoStream | None = None) -> None:
        self._codec = codec
        self._format: Format | None = None
        self._sets: dict[int, bytes] = {}
        self._filter: BitStreamFilterContext | None = None
        self._has_warned = False
        if source is not None:
            self.read_from(source)

    def read_from(self, source: VideoStream) -> None:
        """Goes on with another stream of the same codec."""
        extradata = source.codec_context.extradata or b""
        self._filter = None
        if extradata.startswith(b"\1"):
            # As in MP4, lengths stand for start codes.
            self._filter = BitStreamFilterContext(f"{self._codec}_mp4toannexb", source)
            # It puts the sets before every H.265 keyframe, but not before those of an open H.264 group.
            if self._codec == "h264":
                self._learn(_sets_in_avcc(extradata))
        else:
            self._learn(extradata)

    def samples(self, packet: "av.Packet[Any]", timing: Timing) -> Iterator[Sample]:
        is_keyframe = packet.is_keyframe
        try:
            packets = [packet] if self._filter is None else self._filter.filter(packet)
        except av.FFmpegError as error:
            self._warn(f"a packet is malformed ({error.strerror})")
            return
        for each in packets:
            data = bytes(each)
            if is_keyframe:
                self._follow(data)
            if self._format is not None:
                yield Sample(self._format, data, timing, is_keyframe)

    def _follow(self, keyframe: bytes) -> None:
        slices_at = self._learn(keyframe)
        sets = b"".join(self._sets[kind] for kind in sorted(self._sets))
        if self._format is None or sets != self._format.parameter_sets:
            self._format = _probe(self._codec, sets, keyframe[slices_at:])
            if self._format is None:
                self._warn(f"a keyframe is unreadable, or larger than {MAX_SIDE} x {MAX_SIDE}")

    def _learn(self, data: bytes) -> int:
        """Takes note of the parameter sets before the first slice, and returns where that starts."""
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
    """After five bytes come two lists, each a count and then units behind 16-bit lengths."""
    sets, at = b"", 5
    for count_mask in (31, 255):
        count, at = int.from_bytes(record[at : at + 1]) & count_mask, at + 1
        for _ in range(count):
            end = at + 2 + int.from_bytes(record[at : at + 2])
            sets, at = sets + _START_CODE + record[at + 2 : end], end
    return sets


def _probe(codec: str, sets: bytes, slices: bytes) -> Format | None:
    try:
        # It reads from memory, and stays open for as long as its stream serves as a template.
        container = av.open(io.BytesIO(sets + slices), "r", format=codec, options=DECODER_LIMITS)
    except av.FFmpegError:
        return None
    video = container.streams.video[0]
    if not (video.codec_context.extradata and 0 < video.width <= MAX_SIDE and 0 < video.height <= MAX_SIDE):
        return None
    aspect = pixel_aspect(video.width, video.height, video.codec_context.sample_aspect_ratio)
    return Format(codec, sets, video.width, video.height, aspect, video)
