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
from camera.ffmpeg import PacketDecoder, TimestampNormalizer, pixel_aspect
from camera.recording.codec import (
    COPYABLE,
    AudioConverter,
    AudioSample,
    BitstreamParser,
    H264Encoder,
    SampleTiming,
    VideoSample,
)
from camera.sources import CameraStream, SourceError, open_stream
from camera.sources.certificates import PinStore

log = logging.getLogger(__name__)

_MAX_GAP_S = 30.0
_MAX_REORDER_S = 2.0
_MIN_STEP_S = 0.001
# No frame is taken after it arrives, so a time further ahead than this is wrong.
_MAX_AHEAD_S = 0.5
# The packet with the least delay in a window this long gives the true offset.
_WINDOW_S = 3.0
_TOLERANCE_S = 0.02
# An error of up to _MAX_SLEWED_S is corrected by running up to _MAX_SLEW faster or slower. A larger one makes
# a break.
_MAX_SLEW, _MAX_SLEWED_S = 0.1, 1.5

# How long, and for how many packets, the start of a stream is buffered until its opening burst ends.
_OPENING_S, _MAX_OPENING_PACKETS = 0.25, 2000
_MAX_BATCH_PACKETS = 32
_MAX_AUDIO_SKEW_S = 2.0

CONNECTING = "connecting"


class StreamOpener(Protocol):
    def __call__(
        self, camera: CameraConfig, *, substream: bool = False, pins: PinStore | None = None
    ) -> AbstractContextManager[CameraStream]: ...


@dataclass(frozen=True, slots=True)
class RecorderOptions:
    """The recorder's timings, and the functions that tests replace."""

    open_stream: StreamOpener = open_stream
    clock: Callable[[], float] = time.time
    segment_s: float = 20.0
    batch_s: float = 0.35
    """Packets that arrive within this time are handled together. It adds to what a crash can lose."""
    config_poll_s: float = 0.5
    retry_s: tuple[float, ...] = (0.5, 1, 2, 4, 5)
    """The waits between connection attempts. The last is repeated."""
    password_retry_s: tuple[float, ...] = (30, 60, 120, 300)
    """The waits after a wrong password. Cameras lock an account after a few of those."""
    stale_s: float = 12.0
    """A stream that gives no frame for this long is offline, even if its thread is stuck."""


class SampleSink(Protocol):
    def connected(self, step_s: float, *, has_audio: bool) -> None: ...
    def write(self, sample: VideoSample | AudioSample) -> None: ...
    def disconnected(self) -> None: ...


class StreamConnection:
    """Reads one stream on its own thread, passes its samples to a sink, and reconnects when it fails."""

    def __init__(
        self,
        camera: CameraConfig,
        sink: SampleSink,
        options: RecorderOptions,
        pins: PinStore,
        on_change: Callable[[], None],
        *,
        substream: bool,
    ) -> None:
        self._camera, self._sink, self._options, self._on_change = camera, sink, options, on_change
        self._pins, self._is_substream = pins, substream
        self._name = f"{camera.name} (substream)" if substream else camera.name
        self._stop = threading.Event()
        self._error: str | None = CONNECTING
        self._failures = 0
        self._step_s = 0.0
        self._received_s = time.monotonic()
        self.audio_error: str | None = None
        self.received_until_s: float | None = None
        self.thread = threading.Thread(target=self._run, name=self._name, daemon=True)

    def stop(self) -> None:
        """Asks the thread to stop, without waiting. A read from a frozen camera ends only at its timeout."""
        self._stop.set()

    def error(self, timeout_s: float) -> str | None:
        """Returns why no frames are arriving, or None. Silence counts once it has lasted `timeout_s`."""
        is_stale = time.monotonic() - self._received_s > max(timeout_s, 3 * self._step_s)
        if is_stale and self._error in (None, CONNECTING):
            return "no usable picture is coming"
        return self._error

    def _run(self) -> None:
        while not self._stop.is_set():
            waits = self._options.retry_s
            try:
                self._receive()
            except SourceError as error:
                self._fail(str(error))
                if error.kind == "password":
                    waits = self._options.password_retry_s
            except Exception as error:  # noqa: BLE001
                # Only the type is logged, because a library's message may quote the URL with its password.
                trace, kind = "".join(traceback.format_tb(error.__traceback__)), type(error).__name__
                log.error("The thread of %s crashed and restarts:\n%s%s", self._name, trace, kind)
                self._fail(f"the recorder failed ({kind})")
            self._stop.wait(waits[min(self._failures, len(waits)) - 1])

    def _receive(self) -> None:
        with self._options.open_stream(self._camera, substream=self._is_substream, pins=self._pins) as stream:
            with_audio = self._camera.audio and not self._is_substream
            receiver = StreamReceiver(
                stream, self._options.clock, self._options.batch_s, with_audio=with_audio
            )
            self._step_s = stream.step_s
            self._sink.connected(stream.step_s, has_audio=receiver.has_audio)
            try:
                for sample in receiver.receive():
                    if self._stop.is_set():
                        return
                    if isinstance(sample, VideoSample):
                        self._note_sample(sample, receiver.audio_error)
                    self._sink.write(sample)
            finally:
                self._sink.disconnected()

    def _note_sample(self, sample: VideoSample, audio_error: str | None) -> None:
        self._received_s, self.received_until_s = time.monotonic(), sample.timing.at_s
        if audio_error != self.audio_error:
            self.audio_error = audio_error
            log.warning("%s: %s", self._name, audio_error or "sound is back")
        if self._error is not None:
            log.info("%s is online", self._name)
            self._error, self._failures = None, 0
            self._on_change()

    def _fail(self, cause: str) -> None:
        self._failures += 1
        if cause != self._error and not self._stop.is_set():
            log.warning("%s is offline: %s", self._name, cause)
            self._error = cause
            self._on_change()


@dataclass(frozen=True, slots=True)
class _Arrival:
    packet: "av.Packet[Any]"
    is_video: bool
    now_s: float
    decode_s: float | None
    show_s: float | None

    @property
    def source_s(self) -> float | None:
        return self.show_s if self.decode_s is None else self.decode_s


class StreamReceiver:
    """Turns an open stream into video and audio samples on the host's clock."""

    def __init__(
        self, stream: CameraStream, clock: Callable[[], float], batch_s: float, *, with_audio: bool
    ) -> None:
        self._stream, self._clock, self._batch_s = stream, clock, batch_s
        codec = stream.video.codec_context
        self._parser = BitstreamParser(codec.name, stream.video) if codec.name in COPYABLE else None
        self._decoder, self._encoder = PacketDecoder(codec), H264Encoder(stream.step_s)
        self._shown_s = float("-inf")
        self._audio: AudioConverter | None = None
        self.audio_error: str | None = None
        if with_audio:
            self._start_audio()
        self.has_audio = self._audio is not None

    def receive(self) -> Iterator[VideoSample | AudioSample]:
        """Yields samples until the stream ends, and then raises `SourceError`."""
        arrivals = self._arrivals()
        opening, error = _take_opening(arrivals)
        if opening:
            yield from self._stamp(_with_decode_times(opening, self._stream.step_s), arrivals)
        if error:
            raise error

    def _arrivals(self) -> Iterator[_Arrival]:
        """Reads and times each packet at once, but yields them in batches.

        Python that runs after every wait finds the CPU's caches cold, and costs several times as much.
        """
        batch: list[tuple[av.Packet[Any], float]] = []
        yielded_s, hold_s = -math.inf, self._batch_s - self._stream.step_s
        try:
            for packet in self._stream.packets():
                batch.append((packet, now_s := self._clock()))
                if abs(now_s - yielded_s) >= hold_s or len(batch) >= _MAX_BATCH_PACKETS:
                    yield from self._describe(batch)
                    batch, yielded_s = [], now_s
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
        times = [(each.source_s, each.now_s) for each in opening if each.is_video]
        mapper = PtsMapper(self._stream.step_s, times)
        latest: tuple[_Arrival, SampleTiming] | None = None
        for arrival in chain(opening, rest):
            if arrival.is_video:
                is_keyframe = self._parser is None or arrival.packet.is_keyframe
                if self._stream.has_timestamps:
                    timing = mapper.stamp_packet(arrival.source_s, arrival.show_s, arrival.now_s, is_keyframe)
                else:
                    timing = mapper.stamp_arrival(arrival.now_s, is_keyframe)
                latest = arrival, timing
                yield from self._video_samples(arrival.packet, timing)
            elif latest is not None:
                yield from self._audio_samples(arrival, *latest)

    def _video_samples(self, packet: "av.Packet[Any]", timing: SampleTiming) -> Iterator[VideoSample]:
        if self._parser is not None:
            yield from self._parser.samples(packet, timing)
            return
        if timing.is_break:
            self._encoder.restart()
            self._shown_s = float("-inf")
        for frame in self._decoder.decode(packet):
            # Frames leave a decoder in order, at the pace at which packets enter it.
            self._shown_s = max(timing.decode_s, self._shown_s + 0.001)
            aspect = pixel_aspect(
                frame.width, frame.height, self._stream.video.codec_context.sample_aspect_ratio
            )
            for sample in self._encoder.encode(frame, self._shown_s, pixel_aspect=aspect):
                yield replace(sample, timing=replace(sample.timing, is_break=timing.is_break))

    def _start_audio(self) -> None:
        if self._stream.audio is None or self._stream.audio.codec_context is None:
            self._set_audio_error("the camera sends none that can be decoded")
        else:
            self._audio = AudioConverter(self._stream.audio.codec_context)

    def _audio_samples(self, audio: _Arrival, video: _Arrival, timing: SampleTiming) -> list[AudioSample]:
        """Converts an audio packet. It is timed from the latest frame, to follow the video's corrections."""
        audio_s, video_s = audio.source_s, video.source_s
        if audio_s is None or video_s is None or abs(audio_s - video_s) > _MAX_AUDIO_SKEW_S:
            audio_s, video_s = audio.now_s, video.now_s
        assert self._audio is not None
        try:
            return list(self._audio.convert(audio.packet, timing.decode_s + audio_s - video_s))
        except (av.FFmpegError, ValueError):
            self._set_audio_error("some of it is damaged")
            self._start_audio()
            return []

    def _set_audio_error(self, cause: str) -> None:
        self.audio_error = f"sound is missing from the recording: {cause}"


def _take_opening(arrivals: Iterator[_Arrival]) -> tuple[list[_Arrival], SourceError | None]:
    """Returns the opening packets, from the first frame on, and the error if the stream failed."""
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
    """Fills in the decoding times that FFmpeg omits from the first packets of a stream with B-frames."""
    filled, next_s = [], None
    for arrival in reversed(opening):
        if arrival.is_video:
            if arrival.decode_s is None and next_s is not None:
                arrival = replace(arrival, decode_s=next_s - step_s)
            next_s = arrival.decode_s
        filled.append(arrival)
    return filled[::-1]


class PtsMapper:
    """Gives one connection's frames Unix times, spaced by the camera's clock and anchored to the host's.

    The times always increase, except at a break, where they follow a step of the host's clock.
    """

    def __init__(self, step_s: float, opening: Iterable[tuple[float | None, float]]) -> None:
        """`opening` has the source time and the arrival time of the first packets, not yet stamped.

        Those often arrive in a burst from a buffer, so the least delayed one dates the first frame.
        """
        self._max_gap_s = max(_MAX_GAP_S, 3 * step_s)
        self._clock = TimestampNormalizer(step_s, self._max_gap_s)
        scratch = TimestampNormalizer(step_s, self._max_gap_s)
        times = [(scratch.stamp(source_s), now_s) for source_s, now_s in opening]
        self._at_s = min(now_s - elapsed_s for elapsed_s, now_s in times)
        self._elapsed_s = 0.0
        self._now_s = self._window_from_s = times[0][1]
        self._min_lag_s = math.inf
        self._pending_s = 0.0
        # How far the host's clock has stepped since the last keyframe. A break must wait for a keyframe.
        self._stepped_s = 0.0

    def stamp_packet(
        self, decode_s: float | None, show_s: float | None, now_s: float, is_keyframe: bool
    ) -> SampleTiming:
        """Stamps a packet that has the source's timestamps, or some of them."""
        now_s = self._steady(now_s, max_pause_s=math.inf)
        elapsed_s = self._clock.stamp(decode_s)
        gap_s, self._elapsed_s = elapsed_s - self._elapsed_s, elapsed_s
        slew_s = min(max(self._pending_s, -_MAX_SLEW * gap_s), _MAX_SLEW * gap_s)
        self._pending_s -= slew_s
        at_s = self._at_s + gap_s + slew_s
        self._at_s = at_s if at_s <= now_s + _MAX_AHEAD_S else max(now_s, self._at_s + _MIN_STEP_S)
        self._steer(now_s)
        delay_s = 0.0 if decode_s is None or show_s is None else show_s - decode_s
        return self._timing(delay_s if 0 < delay_s < _MAX_REORDER_S else 0.0, is_keyframe)

    def stamp_arrival(self, now_s: float, is_keyframe: bool) -> SampleTiming:
        """Stamps a packet of a source that has no timestamps."""
        self._at_s = max(self._steady(now_s, self._max_gap_s), self._at_s + _MIN_STEP_S)
        return self._timing(0.0, is_keyframe)

    def _steady(self, now_s: float, max_pause_s: float) -> float:
        """Returns the host's time, without any step that has not been applied yet."""
        passed_s = now_s - self._stepped_s - self._now_s
        if -_MAX_AHEAD_S <= passed_s <= max_pause_s:
            self._now_s += passed_s
        else:
            self._stepped_s += passed_s
        return self._now_s

    def _steer(self, now_s: float) -> None:
        """Measures the offset from the host's clock over a window, and schedules its correction."""
        if self._min_lag_s == math.inf:
            self._window_from_s = now_s
        self._min_lag_s = min(self._min_lag_s, now_s - self._at_s - self._pending_s)
        if now_s - self._window_from_s < _WINDOW_S:
            return
        lag_s, self._min_lag_s = self._min_lag_s, math.inf
        if lag_s > _MAX_SLEWED_S:
            self._stepped_s += lag_s
            self._now_s -= lag_s
        elif abs(lag_s) > _TOLERANCE_S:
            self._pending_s += lag_s

    def _timing(self, delay_s: float, is_keyframe: bool) -> SampleTiming:
        is_break = is_keyframe and self._stepped_s != 0
        if is_break:
            self._at_s += self._stepped_s
            self._now_s += self._stepped_s
            self._stepped_s, self._min_lag_s = 0.0, math.inf
        return SampleTiming(self._at_s + delay_s, self._at_s, is_break)
