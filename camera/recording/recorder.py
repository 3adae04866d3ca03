"""Records every camera that is set up."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from camera.config import CameraConfig, CameraRegistry
from camera.errors import CameraConfigError
from camera.ffmpeg import substream_pixel_aspect
from camera.layout import Area, Layout
from camera.recording.codec import AudioSample, H264Encoder, Transcoder, VideoFormat, VideoSample
from camera.recording.connection import CONNECTING, RecorderOptions, StreamConnection
from camera.recording.feed import FeedPacket, FeedServer, StreamStart
from camera.recording.segments import remove_empty_segments
from camera.recording.writer import SegmentMetadata, SegmentWriter
from camera.sources.certificates import PinStore
from camera.sources.jpeg import PhoneSources
from camera.types import HEARTBEAT_S, ConnectionReport

log = logging.getLogger(__name__)

# A substream that is silent for this long gives way to the main stream.
_SUBSTREAM_PATIENCE_S = 4.0

_HANG_UP_S = 0.3
_CLOSING_S = 10.0

# MERGED
# One camera in the recorder: its streams, and where their samples go.


def _burnt_in(camera: CameraConfig) -> tuple[Area, ...]:
    return camera.layout.privacy if camera.mask_recording else ()


def needs_reconnecting(old: CameraConfig, new: CameraConfig) -> bool:
    """Starting or ending the masking does, because it can only begin at a keyframe."""

    def connection(camera: CameraConfig) -> CameraConfig:
        unused = {"name": "", "record": "continuous", "layout": Layout()}
        return camera.model_copy(update=unused | {"mask_recording": bool(_burnt_in(camera))})

    return old is not new and connection(old) != connection(new)


class CameraRecorder:
    """Works from construction until `close`."""

    def __init__(
        self,
        camera: CameraConfig,
        data: Path,
        feed: FeedServer,
        tuning: RecorderOptions,
        pins: PinStore,
        on_change: Callable[[], None],
    ) -> None:
        self.camera, self._key, self._tuning = camera, camera.key, tuning
        self._substream: StreamConnection | None = None
        feeding = _Feeding(feed, self._key, lambda: not self._substream or bool(self._substream_fault()))
        if camera.substream_url:
            smaller = _Feeding(feed, self._key, self._main_has_been_tried, main=feeding)
            self._substream = StreamConnection(camera, smaller, tuning, pins, on_change, substream=True)
        writer = SegmentWriter(data, self._key, tuning.segment_s)
        self._recording = _Recording(camera, writer, feeding, on_change)
        self._main = StreamConnection(camera, self._recording, tuning, pins, on_change, substream=False)
        self._links = [link for link in (self._main, self._substream) if link]
        for link in self._links:
            link.thread.start()

    def update(self, camera: CameraConfig) -> None:
        """For a change that needs no reconnecting."""
        self.camera = self._recording.camera = camera

    def close(self, patience_s: float) -> None:
        """Finishes the open segment, then gives the threads a moment to hang up."""
        for link in self._links:
            link.stop()
        self._recording.close()
        for link in self._links:
            link.thread.join(patience_s / len(self._links))

    def report(self) -> ConnectionReport:
        fault = self._main.fault(self._tuning.stale_s)
        fallback, recording_error = self._main.audio_fault, self._recording.writer.fault
        # The thread that reads the camera also writes, so a disk that hangs looks like a silent camera.
        if fault and self._recording.blocked_s > self._tuning.stale_s / 2:
            fault, recording_error = None, "the recordings' disk is not answering"
        if cause := self._substream_fault():
            fallback = f"the main stream is being watched, because the substream failed: {cause}"
        return ConnectionReport(
            camera=self._key,
            at_s=self._tuning.clock(),
            is_online=fault is None,
            received_until_s=self._main.received_until_s,
            error=fault or fallback,
            recording_error=recording_error,
        )

    def _main_has_been_tried(self) -> bool:
        """The substream waits a moment for the main stream, whose shape it takes."""
        return self._main.fault(_SUBSTREAM_PATIENCE_S) != CONNECTING

    def _substream_fault(self) -> str | None:
        fault = self._substream.fault(_SUBSTREAM_PATIENCE_S) if self._substream else None
        return None if fault == CONNECTING else fault


class _Feeding:
    """Passes a stream on to perception, while it is the one that is wanted."""

    def __init__(
        self, feed: FeedServer, key: str, is_wanted: Callable[[], bool], main: "_Feeding | None" = None
    ) -> None:
        self._feed, self._key, self._is_wanted, self._main = feed, key, is_wanted, main
        self._run: tuple[VideoFormat, StreamStart] | None = None
        self.shape: float | None = None
        """The latest picture's width divided by its height, as it is shown."""

    def connected(self, step_s: float, *, has_audio: bool) -> None:
        self._run = None

    def take(self, piece: VideoSample | AudioSample) -> None:
        if isinstance(piece, AudioSample):
            return
        now = piece.format
        self.shape = now.width * now.pixel_aspect / now.height
        if not self._is_wanted():
            return
        main_shape = self._main.shape if self._main else None
        aspect = substream_pixel_aspect(now.width, now.height, now.pixel_aspect, main_shape)
        if (
            self._run is None
            or now is not self._run[0]
            or piece.timing.is_break
            or (piece.is_keyframe and aspect != self._run[1].pixel_aspect)
        ):
            self._run = now, StreamStart(now.codec, now.parameter_sets, now.width, now.height, aspect)
        timing = piece.timing
        packet = FeedPacket(piece.data, timing.at_s, piece.is_keyframe, timing.at_s - timing.decode_s)
        self._feed.publish(self._key, self._run[1], packet)

    def disconnected(self) -> None:
        self._run = None


class _Recording:
    """Feeds the main stream as it is, and writes it, masked if need be."""

    def __init__(
        self, camera: CameraConfig, writer: SegmentWriter, feeding: _Feeding, on_change: Callable[[], None]
    ) -> None:
        self.camera, self.writer, self._feeding, self._on_change = camera, writer, feeding, on_change
        # So that another thread can close the segment while this camera's own waits for a packet.
        self._lock = threading.Lock()
        self._is_closed = False
        self._transcoder: Transcoder | None = None
        self._step_s, self._has_audio = 0.0, False
        self._writing_since_s: float | None = None

    @property
    def blocked_s(self) -> float:
        """How long the write that is under way has taken."""
        return 0.0 if (since_s := self._writing_since_s) is None else time.monotonic() - since_s

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._lock:
            self._writing_since_s = time.monotonic()
            try:
                yield
            finally:
                self._writing_since_s = None

    def connected(self, step_s: float, *, has_audio: bool) -> None:
        self._step_s, self._has_audio = step_s, has_audio
        self._transcoder = Transcoder(H264Encoder(step_s)) if _burnt_in(self.camera) else None

    def take(self, piece: VideoSample | AudioSample) -> None:
        self._feeding.take(piece)
        with self._writing():
            if self._is_closed:
                return
            if isinstance(piece, AudioSample):
                self.writer.add_sound(piece)
                return
            masks = _burnt_in(self.camera)
            self._write(self._transcoder.transcode(piece, masks) if self._transcoder else [piece], masks)

    def disconnected(self) -> None:
        with self._writing():
            try:
                if self._transcoder and not self._is_closed:
                    masks = _burnt_in(self.camera)
                    self._write(self._transcoder.drain(masks), masks)
            finally:
                self.writer.close()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self.writer.close()

    def _write(self, samples: Iterable[VideoSample], masks: tuple[Area, ...]) -> None:
        fault = self.writer.fault
        for sample in samples:
            self.writer.write(sample, SegmentMetadata(self.camera.name, masks, self._has_audio), self._step_s)
        if fault != self.writer.fault:
            self._on_change()


# MERGED
# Records every camera on the roster, and follows changes to it.


class Recorder:
    def __init__(
        self,
        data: Path,
        feed: Path,
        report: Callable[[ConnectionReport], None],
        tuning: RecorderOptions | None = None,
    ) -> None:
        """`feed` is where it listens for `read_feed`. `report` may block or fail without harm."""
        self._data, self._feed_path, self._report = data, feed, report
        self.phones = PhoneSources()
        self._tuning = tuning or RecorderOptions()
        self._roster, self._pins = CameraRegistry(data), PinStore(data)
        self._roster_fault: str | None = None
        # Replaced and never changed, because the reporting thread reads it.
        self._stations: dict[str, CameraRecorder] = {}
        self._closing: list[threading.Thread] = []
        self._changed = threading.Event()

    def run(self, stop: threading.Event) -> None:
        """Returns once `stop` is set and the open segments are on disk."""
        done = threading.Event()
        with FeedServer(self._feed_path) as feed:
            threading.Thread(target=self._keep_reporting, args=(done,), name="reports", daemon=True).start()
            tidying = (self._data, time.time())
            threading.Thread(target=remove_empty_segments, args=tidying, name="tidying", daemon=True).start()
            try:
                while not stop.is_set():
                    self._follow_roster(feed)
                    stop.wait(self._tuning.roster_poll_s)
            finally:
                done.set()
                self._changed.set()
                self._replace_stations({})
                deadline = time.monotonic() + _CLOSING_S
                for thread in self._closing:
                    thread.join(max(0, deadline - time.monotonic()))

    def _follow_roster(self, feed: FeedServer) -> None:
        try:
            cameras = {camera.key: camera for camera in self._roster.cameras() if not camera.is_folder}
        except CameraConfigError as error:
            if str(error) != self._roster_fault:
                log.warning("Going on with the cameras as they were, because %s", error)
            self._roster_fault = str(error)
            return
        self._roster_fault = None
        stations = {
            key: station
            for key, station in self._stations.items()
            if key in cameras and not needs_reconnecting(station.camera, cameras[key])
        }
        self._replace_stations(dict(stations))
        for key, camera in cameras.items():
            if key in stations:
                stations[key].update(camera)
            else:
                stations[key] = CameraRecorder(
                    camera, self._data, feed, self._tuned(camera), self._pins, self._changed.set
                )
        if stations != self._stations:
            self._stations = stations
            self._changed.set()

    def _tuned(self, camera: CameraConfig) -> RecorderOptions:
        """Waiting for a phone costs nothing, so there is no pause in which to miss it."""
        if not camera.is_phone:
            return self._tuning
        return replace(
            self._tuning, open_stream=lambda camera, **_: self.phones.open(camera.key), retry_s=(0.1,)
        )

    def _replace_stations(self, kept: dict[str, CameraRecorder]) -> None:
        """Each of the others closes on a thread of its own, so that one slow disk write holds up no other."""
        self._closing = [thread for thread in self._closing if thread.is_alive()]
        for key in self._stations.keys() - kept.keys():
            close = self._stations[key].close
            self._closing.append(threading.Thread(target=close, args=(_HANG_UP_S,), daemon=True))
            self._closing[-1].start()
        self._stations = kept

    def _keep_reporting(self, done: threading.Event) -> None:
        told: dict[str, tuple[str | None, str | None]] = {}
        beat_s = time.monotonic() + HEARTBEAT_S
        while True:
            self._changed.wait(max(0, beat_s - time.monotonic()))
            self._changed.clear()
            if done.is_set():
                return
            if is_beat := time.monotonic() >= beat_s:
                beat_s = time.monotonic() + HEARTBEAT_S
            for key, station in self._stations.items():
                report = station.report()
                faults = report.error, report.recording_error
                if is_beat or faults != told.get(key, (CONNECTING, None)):
                    told[key] = faults
                    self._send(report)

    def _send(self, report: ConnectionReport) -> None:
        try:
            self._report(report)
        except Exception:
            log.exception("A report on %s was lost", report.camera)
