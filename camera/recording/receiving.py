"""Turns an open stream into samples and sounds on the host's clock."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import av

from camera.recording.coding.audio import AudioConverter
from camera.recording.coding.encoding import Decoder, Encoder
from camera.recording.coding.framing import COPYABLE, Framer
from camera.recording.coding.samples import Sample, Sound, Timing
from camera.recording.timeline import Timeline
from camera.shape import pixel_aspect
from camera.sources import SourceError, Stream

# How long, and for how many packets, the start of a stream is held back to see its opening burst end.
_OPENING_S, _MAX_OPENING_PACKETS = 0.25, 2000
_MAX_BATCH_PACKETS = 32
_MAX_AUDIO_SKEW_S = 2.0


@dataclass(frozen=True, slots=True)
class _Arrival:
    packet: "av.Packet[Any]"
    is_video: bool
    now_s: float
    decode_s: float | None
    show_s: float | None


class Receiver:
    def __init__(
        self, stream: Stream, clock: Callable[[], float], batch_s: float, *, with_audio: bool
    ) -> None:
        self._stream, self._clock, self._batch_s = stream, clock, batch_s
        codec = stream.video.codec_context
        self._framer = Framer(codec.name, stream.video) if codec.name in COPYABLE else None
        self._decoder, self._encoder = Decoder(codec), Encoder(stream.step_s)
        self._shown_s = float("-inf")
        self._audio: AudioConverter | None = None
        self.audio_fault: str | None = None
        if with_audio:
            self._start_audio()
        self.has_audio = self._audio is not None

    def receive(self) -> Iterator[Sample | Sound]:
        """Ends by raising `SourceError`."""
        arrivals = self._arrivals()
        opening, error = _take_opening(arrivals)
        if opening:
            yield from self._stamp(_with_decode_times(opening, self._stream.step_s), arrivals)
        if error:
            raise error

    def _arrivals(self) -> Iterator[_Arrival]:
        """Each packet is read and timed at once, but they are handed on a few at a time.

        Python that runs after every wait finds the processor's caches cold, and costs several times as much.
        """
        batch: list[tuple[av.Packet[Any], float]] = []
        handed_s, hold_s = -math.inf, self._batch_s - self._stream.step_s
        try:
            for packet in self._stream.packets():
                batch.append((packet, now_s := self._clock()))
                if abs(now_s - handed_s) >= hold_s or len(batch) >= _MAX_BATCH_PACKETS:
                    yield from self._describe(batch)
                    batch, handed_s = [], now_s
        except SourceError:
            yield from self._describe(batch)
            raise

    def _describe(self, batch: list[tuple["av.Packet[Any]", float]]) -> Iterator[_Arrival]:
        audio = self._stream.audio
        for packet, now_s in batch:
            is_video = audio is None or packet.stream is not audio
            if is_video or self._audio is not None:
                tick_s = float(packet.time_base or 0)
                dts, pts = (packet.dts, packet.pts) if self._stream.has_timestamps else (None, None)
                decode_s, show_s = (None if ticks is None else ticks * tick_s for ticks in (dts, pts))
                yield _Arrival(packet, is_video, now_s, decode_s, show_s)

    def _stamp(self, opening: list[_Arrival], rest: Iterator[_Arrival]) -> Iterator[Sample | Sound]:
        times = [(_source_s(each), each.now_s) for each in opening if each.is_video]
        timeline = Timeline(self._stream.step_s, times)
        latest: tuple[_Arrival, Timing] | None = None
        for arrival in chain(opening, rest):
            if arrival.is_video:
                is_keyframe = self._framer is None or arrival.packet.is_keyframe
                if self._stream.has_timestamps:
                    timing = timeline.follow(_source_s(arrival), arrival.show_s, arrival.now_s, is_keyframe)
                else:
                    timing = timeline.arrive(arrival.now_s, is_keyframe)
                latest = arrival, timing
                yield from self._samples(arrival.packet, timing)
            elif latest is not None:
                yield from self._sounds(arrival, *latest)

    def _samples(self, packet: "av.Packet[Any]", timing: Timing) -> Iterator[Sample]:
        if self._framer is not None:
            yield from self._framer.samples(packet, timing)
            return
        if timing.is_break:
            self._encoder.restart()
            self._shown_s = float("-inf")
        for frame in self._decoder.decode(packet):
            # Pictures leave a decoder in order, at the pace at which packets enter it.
            self._shown_s = max(timing.decode_s, self._shown_s + 0.001)
            aspect = pixel_aspect(
                frame.width, frame.height, self._stream.video.codec_context.sample_aspect_ratio
            )
            for sample in self._encoder.encode(frame, self._shown_s, pixel_aspect=aspect):
                yield replace(sample, timing=replace(sample.timing, is_break=timing.is_break))

    def _start_audio(self) -> None:
        if self._stream.audio is None or self._stream.audio.codec_context is None:
            self._note_audio_fault("the camera sends none that can be decoded")
        else:
            self._audio = AudioConverter(self._stream.audio.codec_context)

    def _sounds(self, sound: _Arrival, picture: _Arrival, timing: Timing) -> list[Sound]:
        """Sound is timed by the latest picture, and so follows every repair of the video's clock."""
        sound_s, picture_s = _source_s(sound), _source_s(picture)
        if sound_s is None or picture_s is None or abs(sound_s - picture_s) > _MAX_AUDIO_SKEW_S:
            sound_s, picture_s = sound.now_s, picture.now_s
        assert self._audio is not None
        try:
            sounds = list(self._audio.convert(sound.packet, timing.decode_s + sound_s - picture_s))
        except (av.FFmpegError, ValueError):
            self._note_audio_fault("some of it is damaged")
            self._start_audio()
            return []
        return sounds

    def _note_audio_fault(self, cause: str) -> None:
        self.audio_fault = f"sound is missing from the recording: {cause}"


def _source_s(arrival: _Arrival) -> float | None:
    return arrival.show_s if arrival.decode_s is None else arrival.decode_s


def _take_opening(arrivals: Iterator[_Arrival]) -> tuple[list[_Arrival], SourceError | None]:
    """From the first picture on. A stream that fails this early still gives what it sent."""
    opening: list[_Arrival] = []
    try:
        for arrival in arrivals:
            if opening or arrival.is_video:
                opening.append(arrival)
                if (
                    abs(arrival.now_s - opening[0].now_s) >= _OPENING_S
                    or len(opening) >= _MAX_OPENING_PACKETS
                ):
                    break
    except SourceError as error:
        return opening, error
    return opening, None


def _with_decode_times(opening: list[_Arrival], step_s: float) -> list[_Arrival]:
    """With B-frames, FFmpeg gives the first few packets no decoding time. They are counted back."""
    filled, next_s = [], None
    for arrival in reversed(opening):
        if arrival.is_video:
            if arrival.decode_s is None and next_s is not None:
                arrival = replace(arrival, decode_s=next_s - step_s)
            next_s = arrival.decode_s
        filled.append(arrival)
    return filled[::-1]
