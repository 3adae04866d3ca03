"""Reads a span of time out of a camera's segments, as one run of samples and sounds."""

import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import av
from av.container import InputContainer

from camera.recording.coding.framing import Framer
from camera.recording.coding.samples import Sample, Sound, Timing
from camera.recording.segments import Segment, SegmentError, open_segment

log = logging.getLogger(__name__)

# Names give times to the millisecond.
_SAME_TIME_S = 0.001
# Neighbours meet only roughly, because a segment's last frame has a guessed length.
_MAX_SEAM_S = 1.0


def overlapping(segments: Sequence[Segment], start_s: float, end_s: float = math.inf) -> list[Segment]:
    """Oldest first. One is left out if it only reaches the start by the guess at its last frame's length."""
    ordered = sorted(segments, key=lambda segment: segment.start_s)
    inside = [segment for segment in ordered if segment.end_s > start_s and segment.start_s < end_s]
    while len(inside) > 1 and inside[1].start_s <= start_s + _SAME_TIME_S < inside[1].end_s:
        del inside[0]
    return inside


def keyframe_before(segment: Segment, at_s: float) -> float:
    """When the last keyframe at or before `at_s` is shown, or the first one if there is none."""
    found_s = segment.start_s
    with open_segment(segment.path) as container:
        for packet, timing in _timed(container, segment):
            if timing.decode_s > at_s + _SAME_TIME_S and packet.stream.type == "video":
                break
            if packet.is_keyframe and packet.stream.type == "video" and timing.at_s <= at_s + _SAME_TIME_S:
                found_s = timing.at_s
    return found_s


class SpanReader:
    def __init__(self, segments: Sequence[Segment], start_s: float, end_s: float) -> None:
        """`segments` are those that overlap the span, oldest first."""
        self._segments, self._start_s, self._end_s = segments, start_s, end_s
        self._framers: dict[str, Framer] = {}
        self._shown_s: float | None = None
        self._covered_s = -math.inf
        self.gaps: list[tuple[float, float]] = []

    def pieces(self) -> Iterator[Sample | Sound]:
        """From the keyframe before the start. A segment that is gone or unreadable becomes a gap."""
        for segment in self._segments:
            try:
                yield from self._read(segment)
            except SegmentError as error:
                log.warning("Leaving a segment out of an export: %s", error)

    def _read(self, segment: Segment) -> Iterator[Sample | Sound]:
        # Where a clock that was set back made segments overlap, this one joins in after the last picture.
        from_s = keyframe_before(segment, self._start_s) if self._shown_s is None else self._shown_s - 0.5
        has_begun = False
        with open_segment(segment.path) as container:
            framer = self._framers.setdefault(segment.codec, Framer(segment.codec))
            framer.read_from(container.streams.video[0])
            for packet, timing in _timed(container, segment):
                if packet.stream.type == "audio":
                    if has_begun and timing.at_s < self._end_s:
                        yield Sound(bytes(packet), timing.at_s)
                    continue
                if timing.decode_s >= self._end_s - _SAME_TIME_S:
                    return
                if not has_begun and packet.is_keyframe and timing.at_s >= from_s - _SAME_TIME_S:
                    has_begun = True
                    if self._shown_s is not None and timing.at_s - self._covered_s > _MAX_SEAM_S:
                        self.gaps.append((round(self._covered_s, 3), round(timing.at_s, 3)))
                if has_begun:
                    self._shown_s = max(self._shown_s or timing.at_s, timing.at_s)
                    length_s = (packet.duration or 0) * float(packet.time_base or 0)
                    self._covered_s = max(self._covered_s, timing.at_s + length_s)
                    yield from framer.samples(packet, timing)


def _timed(container: InputContainer, segment: Segment) -> Iterator[tuple["av.Packet[Any]", Timing]]:
    """Its packets, from its first picture, which is shown at its start."""
    origin_s = None
    try:
        for packet in container.demux():
            if not packet.size or packet.pts is None or packet.dts is None:
                continue
            tick_s = float(packet.time_base or 0)
            if origin_s is None and packet.stream.type == "video":
                origin_s = segment.start_s - packet.pts * tick_s
            if origin_s is not None:
                yield packet, Timing(origin_s + packet.pts * tick_s, origin_s + packet.dts * tick_s)
    except av.FFmpegError as error:
        log.warning("%s cannot be read to its end: %s", segment.path, error.strerror)
