"""Joins a span of a camera's segments into one MP4."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer

from camera.errors import VideoError
from camera.layout import Area
from camera.recording import codec
from camera.recording.codec import (
    AudioSample,
    BitstreamParser,
    H264Encoder,
    SampleTiming,
    Transcoder,
    VideoSample,
)
from camera.recording.segments import MASKS_TAG, Segment, SegmentError, masks_tag, open_segment
from camera.recording.writer import Mp4Muxer
from camera.video import clips
from camera.video.clips import replacing

log = logging.getLogger(__name__)

# Names give times to the millisecond.
_SAME_TIME_S = 0.001
# Neighbours meet only roughly, because a segment's last frame has a guessed length.
_MAX_SEAM_S = 1.0

# A picture stays on show through a gap, so that a place in the file is a time of day. MP4 cannot hold
# one for many hours, so a longer gap is cut to this.
_MAX_HELD_S = 3600.0
# Sound lies this close to its picture in a segment. If it has not come by then, there is none.
_SOUND_LAG_S = 2.0
_H264_HIGH_PROFILE = 100

# MERGED
# Reads a span of time out of a camera's segments, as one run of samples and sounds.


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


class _SpanReader:
    def __init__(self, segments: Sequence[Segment], start_s: float, end_s: float) -> None:
        """`segments` are those that overlap the span, oldest first."""
        self._segments, self._start_s, self._end_s = segments, start_s, end_s
        self._framers: dict[str, BitstreamParser] = {}
        self._shown_s: float | None = None
        self._covered_s = -math.inf
        self.gaps: list[tuple[float, float]] = []

    def pieces(self) -> Iterator[VideoSample | AudioSample]:
        """From the keyframe before the start. A segment that is gone or unreadable becomes a gap."""
        for segment in self._segments:
            try:
                yield from self._read(segment)
            except SegmentError as error:
                log.warning("Leaving a segment out of an export: %s", error)

    def _read(self, segment: Segment) -> Iterator[VideoSample | AudioSample]:
        # Where a clock that was set back made segments overlap, this one joins in after the last picture.
        from_s = keyframe_before(segment, self._start_s) if self._shown_s is None else self._shown_s - 0.5
        has_begun = False
        with open_segment(segment.path) as container:
            framer = self._framers.setdefault(segment.codec, BitstreamParser(segment.codec))
            framer.read_from(container.streams.video[0])
            for packet, timing in _timed(container, segment):
                if packet.stream.type == "audio":
                    if has_begun and timing.at_s < self._end_s:
                        yield AudioSample(bytes(packet), timing.at_s)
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


def _timed(container: InputContainer, segment: Segment) -> Iterator[tuple["av.Packet[Any]", SampleTiming]]:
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
                yield packet, SampleTiming(origin_s + packet.pts * tick_s, origin_s + packet.dts * tick_s)
    except av.FFmpegError as error:
        log.warning("%s cannot be read to its end: %s", segment.path, error.strerror)


class ExportError(VideoError):
    """The message is one line that names the cause."""


@dataclass(frozen=True, slots=True)
class ExportedSpan:
    """The span that the file really covers, and the stretches within it that have no footage."""

    start_s: float
    end_s: float
    gaps: list[tuple[float, float]]


@dataclass(frozen=True, slots=True)
class _Part:
    segment: Segment
    parameters: bytes
    masks: str | None
    has_audio: bool
    step_s: float

    @property
    def plays_in_browsers(self) -> bool:
        # The profiles above High have more than 8 bits, or finer colour than 4:2:0.
        return self.segment.codec == "h264" and self.parameters[1:2] <= bytes([_H264_HIGH_PROFILE])


def playable_start(segments: Sequence[Segment], start_s: float) -> float:
    """Where an export from `start_s` would begin: at the keyframe before, or at the first footage after."""
    for segment in overlapping(segments, start_s):
        try:
            return round(keyframe_before(segment, start_s), 6)
        except SegmentError as error:
            log.warning("Passing over a segment: %s", error)
    raise ExportError("there is no footage from that time on")


def export_span(
    segments: Sequence[Segment],
    start_s: float,
    end_s: float,
    target: Path,
    *,
    privacy: tuple[Area, ...] = (),
    for_browser: bool = False,
) -> ExportedSpan:
    """Writes `target` whole or not at all. Packets are copied unless the picture has to change."""
    if not start_s < end_s:
        raise ExportError("the span must end after it starts")
    parts = list(_parts(overlapping(segments, start_s, end_s)))
    if target.resolve() in {segment.path.resolve() for segment in segments}:
        raise ExportError.about(target, "an export cannot replace a recording")
    reader = _SpanReader([part.segment for part in parts], start_s, end_s)
    pieces = reader.pieces()
    if privacy and all(part.masks == masks_tag(privacy) for part in parts):
        privacy = ()
    agree = len({part.parameters for part in parts}) == 1
    if parts and (privacy or not agree or (for_browser and not parts[0].plays_in_browsers)):
        pieces = _encoded(pieces, parts, privacy)
    first = next((piece for piece in pieces if isinstance(piece, VideoSample)), None)
    if first is None:
        raise ExportError("there is no footage in that span")
    try:
        with replacing(target) as draft, clips.create_mp4(draft) as output:
            has_audio = any(part.has_audio for part in parts)
            joiner = _Joiner(Mp4Muxer(output, first, has_audio=has_audio), first, has_audio=has_audio)
            until_s = joiner.write(chain([first], pieces), parts[-1].step_s)
    except VideoError as error:
        raise ExportError(str(error)) from error
    return ExportedSpan(round(first.timing.at_s, 6), round(until_s, 6), reader.gaps)


def _parts(segments: Sequence[Segment]) -> Iterator[_Part]:
    for segment in segments:
        try:
            with open_segment(segment.path) as container:
                video = container.streams.video[0]
                length_s = (video.duration or 0) * float(video.time_base or 0)
                yield _Part(
                    segment,
                    parameters=video.codec_context.extradata or b"",
                    masks=container.metadata.get(MASKS_TAG),
                    has_audio=any(len(stream.index_entries) for stream in container.streams.audio),
                    step_s=length_s / len(video.index_entries),
                )
        except SegmentError as error:
            log.warning("Leaving a segment out of an export: %s", error)


def _encoded(
    pieces: Iterator[VideoSample | AudioSample], parts: Sequence[_Part], privacy: tuple[Area, ...]
) -> Iterator[VideoSample | AudioSample]:
    size = max(((part.segment.width, part.segment.height) for part in parts), key=math.prod)
    transcoder = Transcoder(H264Encoder(parts[0].step_s, size))
    for piece in pieces:
        yield from transcoder.transcode(piece, privacy) if isinstance(piece, VideoSample) else [piece]
    yield from transcoder.drain(privacy)


class _Joiner:
    """Lays sound end to end, with silence where there is none, because players keep time by it."""

    def __init__(self, tracks: Mp4Muxer, first: VideoSample, *, has_audio: bool) -> None:
        self._tracks = tracks
        self._sounded_s = first.timing.at_s if has_audio else math.inf

    def write(self, pieces: Iterator[VideoSample | AudioSample], step_s: float) -> float:
        """Returns the time at which the last picture ends."""
        cut_s, shown_s = 0.0, -math.inf
        for piece in pieces:
            if isinstance(piece, AudioSample):
                self._be_silent_until(piece.at_s - cut_s)
                if piece.at_s - cut_s > self._sounded_s - codec.AUDIO_FRAME_S:
                    self._sound(piece.data)
                continue
            if shown_s != -math.inf:
                cut_s += max(0.0, piece.timing.at_s - shown_s - _MAX_HELD_S)
            shown_s = max(shown_s, piece.timing.at_s)
            self._tracks.add_video(piece, step_s, cut_s)
            self._be_silent_until(piece.timing.decode_s - cut_s - _SOUND_LAG_S)
        self._be_silent_until(shown_s + step_s - cut_s)
        return shown_s + step_s

    def _be_silent_until(self, at_s: float) -> None:
        while self._sounded_s + codec.AUDIO_FRAME_S <= at_s:
            self._sound(codec.silent_audio_frame())

    def _sound(self, data: bytes) -> None:
        self._tracks.add_sound(AudioSample(data, self._sounded_s))
        self._tracks.write_sounds_before(math.inf)
        self._sounded_s += codec.AUDIO_FRAME_S
