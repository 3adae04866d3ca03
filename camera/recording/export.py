"""Joins a span of a camera's segments into one MP4."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from camera.layout import Area
from camera.recording.coding import audio
from camera.recording.coding.encoding import Encoder, Transcoder
from camera.recording.coding.muxing import Tracks
from camera.recording.coding.samples import Sample, Sound
from camera.recording.reading import SpanReader, keyframe_before, overlapping
from camera.recording.segments import MASKS_TAG, Segment, SegmentError, masks_tag, open_segment
from camera.video import mp4
from camera.video.clips import replacing
from camera.video.errors import VideoError

log = logging.getLogger(__name__)

# A picture stays on show through a gap, so that a place in the file is a time of day. MP4 cannot hold
# one for many hours, so a longer gap is cut to this.
_MAX_HELD_S = 3600.0
# Sound lies this close to its picture in a segment. If it has not come by then, there is none.
_SOUND_LAG_S = 2.0
_H264_HIGH_PROFILE = 100


class ExportError(VideoError):
    """The message is one line that names the cause."""


@dataclass(frozen=True, slots=True)
class Exported:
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
) -> Exported:
    """Writes `target` whole or not at all. Packets are copied unless the picture has to change."""
    if not start_s < end_s:
        raise ExportError("the span must end after it starts")
    parts = list(_parts(overlapping(segments, start_s, end_s)))
    if target.resolve() in {segment.path.resolve() for segment in segments}:
        raise ExportError.about(target, "an export cannot replace a recording")
    reader = SpanReader([part.segment for part in parts], start_s, end_s)
    pieces = reader.pieces()
    if privacy and all(part.masks == masks_tag(privacy) for part in parts):
        privacy = ()
    agree = len({part.parameters for part in parts}) == 1
    if parts and (privacy or not agree or (for_browser and not parts[0].plays_in_browsers)):
        pieces = _encoded(pieces, parts, privacy)
    first = next((piece for piece in pieces if isinstance(piece, Sample)), None)
    if first is None:
        raise ExportError("there is no footage in that span")
    try:
        with replacing(target) as draft, mp4.create(draft) as output:
            has_audio = any(part.has_audio for part in parts)
            joiner = _Joiner(Tracks(output, first, has_audio=has_audio), first, has_audio=has_audio)
            until_s = joiner.write(chain([first], pieces), parts[-1].step_s)
    except VideoError as error:
        raise ExportError(str(error)) from error
    return Exported(round(first.timing.at_s, 6), round(until_s, 6), reader.gaps)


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
    pieces: Iterator[Sample | Sound], parts: Sequence[_Part], privacy: tuple[Area, ...]
) -> Iterator[Sample | Sound]:
    size = max(((part.segment.width, part.segment.height) for part in parts), key=math.prod)
    transcoder = Transcoder(Encoder(parts[0].step_s, size))
    for piece in pieces:
        yield from transcoder.transcode(piece, privacy) if isinstance(piece, Sample) else [piece]
    yield from transcoder.drain(privacy)


class _Joiner:
    """Lays sound end to end, with silence where there is none, because players keep time by it."""

    def __init__(self, tracks: Tracks, first: Sample, *, has_audio: bool) -> None:
        self._tracks = tracks
        self._sounded_s = first.timing.at_s if has_audio else math.inf

    def write(self, pieces: Iterator[Sample | Sound], step_s: float) -> float:
        """Returns the time at which the last picture ends."""
        cut_s, shown_s = 0.0, -math.inf
        for piece in pieces:
            if isinstance(piece, Sound):
                self._be_silent_until(piece.at_s - cut_s)
                if piece.at_s - cut_s > self._sounded_s - audio.FRAME_S:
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
        while self._sounded_s + audio.FRAME_S <= at_s:
            self._sound(audio.silent_frame())

    def _sound(self, data: bytes) -> None:
        self._tracks.add_sound(Sound(data, self._sounded_s))
        self._tracks.write_sounds_before(math.inf)
        self._sounded_s += audio.FRAME_S
