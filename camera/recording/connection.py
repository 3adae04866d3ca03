"""Keeps one stream of one camera connected, and turns its packets into samples with Unix times."""

import logging
import math
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Protocol

import av

from camera.config import CameraConfig
from camera.ffmpeg import TimestampNormalizer, pixel_aspect
from camera.recording.codec import (
    COPYABLE,
    AudioConverter,
    AudioSample,
    BitstreamParser,
    H264Encoder,
    PacketDecoder,
    SampleTiming,
    VideoSample,
)
from camera.sources import CameraStream, SourceError, open_stream
from camera.sources.certificates import PinStore

log = logging.getLogger(__name__)

_MAX_GAP_S = 30.0
_MAX_REORDER_S = 2.0
_MIN_STEP_S = 0.001
# No picture is taken after it arrives, so a time further ahead than this is wrong.
_MAX_AHEAD_S = 0.5
# The packet that came soonest in a window this long shows the true offset; the others were held up.
_WINDOW_S = 3.0
_TOLERANCE_S = 0.02
# Smaller errors are worked off by playing up to this much faster or slower. Larger ones make a break.
_MAX_SLEW, _MAX_SLEWED_S = 0.1, 1.5

# How long, and for how many packets, the start of a stream is held back to see its opening burst end.
_OPENING_S, _MAX_OPENING_PACKETS = 0.25, 2000
_MAX_BATCH_PACKETS = 32
_MAX_AUDIO_SKEW_S = 2.0

CONNECTING = "connecting"

# MERGED
# Gives a live stream's pictures Unix times: spaced as the camera says, and anchored to the host's clock.


class PtsMapper:
    """One connection's clock. It only moves on, except at a break, where it follows the host's clock."""

    def __init__(self, step_s: float, opening: Iterable[tuple[float | None, float]]) -> None:
        """`opening` is the source's time and the arrival time of the first packets, yet to be stamped.

        Those often come in a burst, from a buffer, so only the freshest says when the first was taken.
        """
        self._max_gap_s = max(_MAX_GAP_S, 3 * step_s)
        trial, self._clock = (
            TimestampNormalizer(step_s, self._max_gap_s),
            TimestampNormalizer(step_s, self._max_gap_s),
        )
        times = [(trial.stamp(source_s), now_s) for source_s, now_s in opening]
        self._at_s = min(now_s - elapsed_s for elapsed_s, now_s in times)
        self._elapsed_s = 0.0
        self._now_s = self._window_from_s = times[0][1]
        self._least_lag_s = math.inf
        self._owed_s = 0.0
        # How far the host's clock has stepped since the last keyframe, where alone a segment can start.
        self._stepped_s = 0.0

    def follow(
        self, decode_s: float | None, show_s: float | None, now_s: float, is_keyframe: bool
    ) -> SampleTiming:
        """Stamps a packet that has the source's timestamps, or some of them."""
        now_s = self._steady(now_s, max_pause_s=math.inf)
        elapsed_s = self._clock.stamp(decode_s)
        gap_s, self._elapsed_s = elapsed_s - self._elapsed_s, elapsed_s
        slew_s = min(max(self._owed_s, -_MAX_SLEW * gap_s), _MAX_SLEW * gap_s)
        self._owed_s -= slew_s
        at_s = self._at_s + gap_s + slew_s
        self._at_s = at_s if at_s <= now_s + _MAX_AHEAD_S else max(now_s, self._at_s + _MIN_STEP_S)
        self._steer(now_s)
        delay_s = 0.0 if decode_s is None or show_s is None else show_s - decode_s
        return self._timing(delay_s if 0 < delay_s < _MAX_REORDER_S else 0.0, is_keyframe)

    def arrive(self, now_s: float, is_keyframe: bool) -> SampleTiming:
        """Stamps a packet of a source that has no timestamps."""
        self._at_s = max(self._steady(now_s, self._max_gap_s), self._at_s + _MIN_STEP_S)
        return self._timing(0.0, is_keyframe)

    def _steady(self, now_s: float, max_pause_s: float) -> float:
        """The host's time, less any step that is still to be followed."""
        passed_s = now_s - self._stepped_s - self._now_s
        if -_MAX_AHEAD_S <= passed_s <= max_pause_s:
            self._now_s += passed_s
        else:
            self._stepped_s += passed_s
        return self._now_s

    def _steer(self, now_s: float) -> None:
        if self._least_lag_s == math.inf:
            self._window_from_s = now_s
        self._least_lag_s = min(self._least_lag_s, now_s - self._at_s - self._owed_s)
        if now_s - self._window_from_s < _WINDOW_S:
            return
        lag_s, self._least_lag_s = self._least_lag_s, math.inf
        if lag_s > _MAX_SLEWED_S:
            self._stepped_s += lag_s
            self._now_s -= lag_s
        elif abs(lag_s) > _TOLERANCE_S:
            self._owed_s += lag_s

    def _timing(self, delay_s: float, is_keyframe: bool) -> SampleTiming:
        is_break = is_keyframe and self._stepped_s != 0
        if is_break:
            self._at_s += self._stepped_s
            self._now_s += self._stepped_s
            self._stepped_s, self._least_lag_s = 0.0, math.inf
        return SampleTiming(self._at_s + delay_s, self._at_s, is_break)


# MERGED
# Turns an open stream into samples and sounds on the host's clock.


@dataclass(frozen=True, slots=True)
class _Arrival:
    packet: "av.Packet[Any]"
    is_video: bool
    now_s: float
    decode_s: float | None
    show_s: float | None


class StreamReceiver:
    def __init__(
        self, stream: CameraStream, clock: Callable[[], float], batch_s: float, *, with_audio: bool
    ) -> None:
        self._stream, self._clock, self._batch_s = stream, clock, batch_s
        codec = stream.video.codec_context
        self._framer = BitstreamParser(codec.name, stream.video) if codec.name in COPYABLE else None
        self._decoder, self._encoder = PacketDecoder(codec), H264Encoder(stream.step_s)
        self._shown_s = float("-inf")
        self._audio: AudioConverter | None = None
        self.audio_fault: str | None = None
        if with_audio:
            self._start_audio()
        self.has_audio = self._audio is not None

    def receive(self) -> Iterator[VideoSample | AudioSample]:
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

    def _stamp(
        self, opening: list[_Arrival], rest: Iterator[_Arrival]
    ) -> Iterator[VideoSample | AudioSample]:
        times = [(_source_s(each), each.now_s) for each in opening if each.is_video]
        timeline = PtsMapper(self._stream.step_s, times)
        latest: tuple[_Arrival, SampleTiming] | None = None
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

    def _samples(self, packet: "av.Packet[Any]", timing: SampleTiming) -> Iterator[VideoSample]:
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

    def _sounds(self, sound: _Arrival, picture: _Arrival, timing: SampleTiming) -> list[AudioSample]:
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


# MERGED
# Keeps one stream of one camera connected, on a thread of its own.


class StreamOpener(Protocol):
    def __call__(
        self, camera: CameraConfig, *, substream: bool = False, pins: PinStore | None = None
    ) -> AbstractContextManager[CameraStream]: ...


@dataclass(frozen=True, slots=True)
class RecorderOptions:
    """What the recorder takes from its surroundings, and how patient it is."""

    open_stream: StreamOpener = open_stream
    clock: Callable[[], float] = time.time
    segment_s: float = 20.0
    batch_s: float = 0.35
    """Packets are handled together if they come within this time. It adds to what a crash can lose."""
    roster_poll_s: float = 0.5
    retry_s: tuple[float, ...] = (0.5, 1, 2, 4, 5)
    """The waits between tries. The last is repeated."""
    password_retry_s: tuple[float, ...] = (30, 60, 120, 300)
    """Cameras lock an account after a few wrong passwords."""
    stale_s: float = 12.0
    """A stream that gives no picture for this long is offline, whatever its thread is stuck on."""


class SampleSink(Protocol):
    def connected(self, step_s: float, *, has_audio: bool) -> None: ...
    def take(self, piece: VideoSample | AudioSample) -> None: ...
    def disconnected(self) -> None: ...


class StreamConnection:
    def __init__(
        self,
        camera: CameraConfig,
        sink: SampleSink,
        tuning: RecorderOptions,
        pins: PinStore,
        on_change: Callable[[], None],
        *,
        substream: bool,
    ) -> None:
        self._camera, self._sink, self._tuning, self._on_change = camera, sink, tuning, on_change
        self._pins, self._is_substream = pins, substream
        self._name = f"{camera.name} (substream)" if substream else camera.name
        self._stop = threading.Event()
        self._fault: str | None = CONNECTING
        self._failures = 0
        self._step_s = 0.0
        self._heard_s = time.monotonic()
        self.audio_fault: str | None = None
        self.received_until_s: float | None = None
        self.thread = threading.Thread(target=self._run, name=self._name, daemon=True)

    def stop(self) -> None:
        """Does not wait: a read from a frozen camera cannot be interrupted, and ends at its timeout."""
        self._stop.set()

    def fault(self, patience_s: float) -> str | None:
        """Why no pictures are coming, if none has come for `patience_s`."""
        is_stale = time.monotonic() - self._heard_s > max(patience_s, 3 * self._step_s)
        if is_stale and self._fault in (None, CONNECTING):
            return "no usable picture is coming"
        return self._fault

    def _run(self) -> None:
        while not self._stop.is_set():
            waits = self._tuning.retry_s
            try:
                self._receive()
            except SourceError as error:
                self._fail(str(error))
                if error.kind == "password":
                    waits = self._tuning.password_retry_s
            except Exception as error:  # noqa: BLE001
                # Only its type is told, because a library's message may quote the address with the password.
                log.error("The thread of %s crashed and restarts:\n%s", self._name, _trace(error))
                self._fail(f"the recorder failed ({type(error).__name__})")
            self._stop.wait(waits[min(self._failures, len(waits)) - 1])

    def _receive(self) -> None:
        with self._tuning.open_stream(self._camera, substream=self._is_substream, pins=self._pins) as stream:
            with_audio = self._camera.audio and not self._is_substream
            receiver = StreamReceiver(stream, self._tuning.clock, self._tuning.batch_s, with_audio=with_audio)
            self._step_s = stream.step_s
            self._sink.connected(stream.step_s, has_audio=receiver.has_audio)
            try:
                for piece in receiver.receive():
                    if self._stop.is_set():
                        return
                    if isinstance(piece, VideoSample):
                        self._hear(piece, receiver.audio_fault)
                    self._sink.take(piece)
            finally:
                self._sink.disconnected()

    def _hear(self, sample: VideoSample, audio_fault: str | None) -> None:
        self._heard_s, self.received_until_s = time.monotonic(), sample.timing.at_s
        if audio_fault != self.audio_fault:
            self.audio_fault = audio_fault
            log.warning("%s: %s", self._name, audio_fault or "sound is back")
        if self._fault is not None:
            log.info("%s is online", self._name)
            self._fault, self._failures = None, 0
            self._on_change()

    def _fail(self, fault: str) -> None:
        self._failures += 1
        if fault != self._fault and not self._stop.is_set():
            log.warning("%s is offline: %s", self._name, fault)
            self._fault = fault
            self._on_change()


def _trace(error: Exception) -> str:
    return "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__
