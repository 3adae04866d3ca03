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
# Adjacent segments meet only roughly, because a segment's last frame has a guessed length.
_MIN_GAP_S = 1.0

# The last frame is held through a gap, so that a position in the file is a time of day. MP4 cannot hold a
# frame for many hours, so a longer gap is cut to this.
_MAX_HELD_S = 3600.0
# In a segment, audio is stored within this time of its frame. If none has come by then, there is none.
_AUDIO_LAG_S = 2.0
_H264_HIGH_PROFILE = 100


def _overlapping(segments: Sequence[Segment], start_s: float, end_s: float = math.inf) -> list[Segment]:
    """Returns the segments that overlap the span, oldest first.

    One that reaches the start only by the guessed length of its last frame is left out.
    """
    ordered = sorted(segments, key=lambda segment: segment.start_s)
    inside = [segment for segment in ordered if segment.end_s > start_s and segment.start_s < end_s]
    while len(inside) > 1 and inside[1].start_s <= start_s + _SAME_TIME_S < inside[1].end_s:
        del inside[0]
    return inside


def _keyframe_before(segment: Segment, at_s: float) -> float:
    """Returns when the last keyframe at or before `at_s` is shown, or the first if there is none."""
    found_s = segment.start_s
    with open_segment(segment.path) as container:
        for packet, timing in _timed(container, segment):
            if timing.decode_s > at_s + _SAME_TIME_S and packet.stream.type == "video":
                break
            if packet.is_keyframe and packet.stream.type == "video" and timing.at_s <= at_s + _SAME_TIME_S:
                found_s = timing.at_s
    return found_s


class _SpanReader:
    """Reads a span of time from segments, as one run of video and audio samples."""

    def __init__(self, segments: Sequence[Segment], start_s: float, end_s: float) -> None:
        """`segments` are those that overlap the span, oldest first."""
        self._segments, self._start_s, self._end_s = segments, start_s, end_s
        self._parsers: dict[str, BitstreamParser] = {}
        self._shown_s: float | None = None
        self._covered_s = -math.inf
        self.gaps: list[tuple[float, float]] = []

    def samples(self) -> Iterator[VideoSample | AudioSample]:
        """Yields samples from the keyframe before the start. An unreadable segment becomes a gap."""
        for segment in self._segments:
            try:
                yield from self._read(segment)
            except SegmentError as error:
                log.warning("Leaving a segment out of an export: %s", error)

    def _read(self, segment: Segment) -> Iterator[VideoSample | AudioSample]:
        # If segments overlap because the clock was set back, this one starts after the last frame.
        from_s = _keyframe_before(segment, self._start_s) if self._shown_s is None else self._shown_s - 0.5
        has_begun = False
        with open_segment(segment.path) as container:
            parser = self._parsers.setdefault(segment.codec, BitstreamParser(segment.codec))
            parser.read_from(container.streams.video[0])
            for packet, timing in _timed(container, segment):
                if packet.stream.type == "audio":
                    if has_begun and timing.at_s < self._end_s:
                        yield AudioSample(bytes(packet), timing.at_s)
                    continue
                if timing.decode_s >= self._end_s - _SAME_TIME_S:
                    return
                if not has_begun and packet.is_keyframe and timing.at_s >= from_s - _SAME_TIME_S:
                    has_begun = True
                    if self._shown_s is not None and timing.at_s - self._covered_s > _MIN_GAP_S:
                        self.gaps.append((round(self._covered_s, 3), round(timing.at_s, 3)))
                if has_begun:
                    self._shown_s = max(self._shown_s or timing.at_s, timing.at_s)
                    length_s = (packet.duration or 0) * float(packet.time_base or 0)
                    self._covered_s = max(self._covered_s, timing.at_s + length_s)
                    yield from parser.samples(packet, timing)


def _timed(container: InputContainer, segment: Segment) -> Iterator[tuple["av.Packet[Any]", SampleTiming]]:
    """Yields a segment's packets with Unix times, from its first frame on."""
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
    """A span cannot be exported. The message is one line that names the cause."""


@dataclass(frozen=True, slots=True)
class ExportedSpan:
    """The span that the file really covers, and the gaps in it that have no footage."""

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
    """Returns where an export from `start_s` begins: at the keyframe before, or the first footage after."""
    for segment in _overlapping(segments, start_s):
        try:
            return round(_keyframe_before(segment, start_s), 6)
        except SegmentError as error:
            log.warning("Skipping a segment: %s", error)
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
    """Writes a span to `target`, whole or not at all. It re-encodes only when it has to."""
    if not start_s < end_s:
        raise ExportError("the span must end after it starts")
    parts = list(_parts(_overlapping(segments, start_s, end_s)))
    if target.resolve() in {segment.path.resolve() for segment in segments}:
        raise ExportError.about(target, "an export cannot replace a recording")
    reader = _SpanReader([part.segment for part in parts], start_s, end_s)
    samples = reader.samples()
    if privacy and all(part.masks == masks_tag(privacy) for part in parts):
        privacy = ()
    is_one_format = len({part.parameters for part in parts}) == 1
    if parts and (privacy or not is_one_format or (for_browser and not parts[0].plays_in_browsers)):
        samples = _encoded(samples, parts, privacy)
    first = next((sample for sample in samples if isinstance(sample, VideoSample)), None)
    if first is None:
        raise ExportError("there is no footage in that span")
    try:
        with replacing(target) as draft, clips.create_mp4(draft) as output:
            has_audio = any(part.has_audio for part in parts)
            writer = _SpanWriter(Mp4Muxer(output, first, has_audio=has_audio), first, has_audio=has_audio)
            until_s = writer.write(chain([first], samples), parts[-1].step_s)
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
    samples: Iterator[VideoSample | AudioSample], parts: Sequence[_Part], privacy: tuple[Area, ...]
) -> Iterator[VideoSample | AudioSample]:
    size = max(((part.segment.width, part.segment.height) for part in parts), key=math.prod)
    transcoder = Transcoder(H264Encoder(parts[0].step_s, size))
    for sample in samples:
        yield from transcoder.transcode(sample, privacy) if isinstance(sample, VideoSample) else [sample]
    yield from transcoder.drain(privacy)


class _SpanWriter:
    """Writes samples, and fills gaps in the audio with silence, because players keep time by the audio."""

    def __init__(self, muxer: Mp4Muxer, first: VideoSample, *, has_audio: bool) -> None:
        self._muxer = muxer
        self._audio_end_s = first.timing.at_s if has_audio else math.inf

    def write(self, samples: Iterator[VideoSample | AudioSample], step_s: float) -> float:
        """Writes all the samples, and returns the time at which the last frame ends."""
        cut_s, shown_s = 0.0, -math.inf
        for sample in samples:
            if isinstance(sample, AudioSample):
                self._write_silence_until(sample.at_s - cut_s)
                if sample.at_s - cut_s > self._audio_end_s - codec.AUDIO_FRAME_S:
                    self._write_audio(sample.data)
                continue
            if shown_s != -math.inf:
                cut_s += max(0.0, sample.timing.at_s - shown_s - _MAX_HELD_S)
            shown_s = max(shown_s, sample.timing.at_s)
            self._muxer.add_video(sample, step_s, cut_s)
            self._write_silence_until(sample.timing.decode_s - cut_s - _AUDIO_LAG_S)
        self._write_silence_until(shown_s + step_s - cut_s)
        return shown_s + step_s

    def _write_silence_until(self, at_s: float) -> None:
        while self._audio_end_s + codec.AUDIO_FRAME_S <= at_s:
            self._write_audio(codec.silent_audio_frame())

    def _write_audio(self, data: bytes) -> None:
        self._muxer.add_audio(AudioSample(data, self._audio_end_s))
        self._muxer.write_audio_before(math.inf)
        self._audio_end_s += codec.AUDIO_FRAME_S
