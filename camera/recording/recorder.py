"""Records every camera that is set up, and follows changes to `cameras.json`."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from camera.config import CameraConfig, CameraRegistry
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

# If a substream is silent for this long, the main stream is analysed instead.
_SUBSTREAM_TIMEOUT_S = 4.0
_DISCONNECT_TIMEOUT_S = 0.3
_CLOSE_TIMEOUT_S = 10.0


def _recording_masks(camera: CameraConfig) -> tuple[Area, ...]:
    """Returns the masks to black out of the recording."""
    return camera.layout.privacy if camera.mask_recording else ()


def _needs_reconnecting(old: CameraConfig, new: CameraConfig) -> bool:
    """Whether a change of settings needs a new connection.

    Turning `mask_recording` on or off does, because masking can only begin at a keyframe.
    """

    def connection(camera: CameraConfig) -> CameraConfig:
        unused = {"name": "", "record": "continuous", "layout": Layout()}
        return camera.model_copy(update=unused | {"mask_recording": bool(_recording_masks(camera))})

    return old is not new and connection(old) != connection(new)


class CameraRecorder:
    """Records one camera and publishes its packets, from construction until `close`."""

    def __init__(
        self,
        camera: CameraConfig,
        data: Path,
        feed: FeedServer,
        options: RecorderOptions,
        pins: PinStore,
        on_change: Callable[[], None],
    ) -> None:
        self.camera, self._key, self._options = camera, camera.key, options
        self._substream: StreamConnection | None = None
        feed_sink = _FeedSink(feed, self._key, lambda: not self._substream or bool(self._substream_error()))
        if camera.substream_url:
            substream_sink = _FeedSink(feed, self._key, self._main_has_been_tried, main=feed_sink)
            self._substream = StreamConnection(
                camera, substream_sink, options, pins, on_change, substream=True
            )
        writer = SegmentWriter(data, self._key, options.segment_s)
        self._segment_sink = _SegmentSink(camera, writer, feed_sink, on_change)
        self._main = StreamConnection(camera, self._segment_sink, options, pins, on_change, substream=False)
        self._connections = [each for each in (self._main, self._substream) if each]
        for each in self._connections:
            each.thread.start()

    def update(self, camera: CameraConfig) -> None:
        """Applies a change of settings that needs no new connection."""
        self.camera = self._segment_sink.camera = camera

    def close(self, timeout_s: float) -> None:
        """Finishes the open segment, then waits up to `timeout_s` for the threads to disconnect."""
        for each in self._connections:
            each.stop()
        self._segment_sink.close()
        for each in self._connections:
            each.thread.join(timeout_s / len(self._connections))

    def report(self) -> ConnectionReport:
        error = self._main.error(self._options.stale_s)
        fallback, recording_error = self._main.audio_error, self._segment_sink.writer.error
        # The thread that reads the camera also writes, so a disk that hangs looks like a silent camera.
        if error and self._segment_sink.blocked_s > self._options.stale_s / 2:
            error, recording_error = None, "the recordings' disk is not answering"
        if cause := self._substream_error():
            fallback = f"the main stream is being watched, because the substream failed: {cause}"
        return ConnectionReport(
            camera=self._key,
            at_s=self._options.clock(),
            is_online=error is None,
            received_until_s=self._main.received_until_s,
            error=error or fallback,
            recording_error=recording_error,
        )

    def _main_has_been_tried(self) -> bool:
        """Whether the substream may be published. It waits briefly for the main stream, to take its shape."""
        return self._main.error(_SUBSTREAM_TIMEOUT_S) != CONNECTING

    def _substream_error(self) -> str | None:
        error = self._substream.error(_SUBSTREAM_TIMEOUT_S) if self._substream else None
        return None if error == CONNECTING else error


class _FeedSink:
    """Publishes a stream on the feed while `is_wanted` returns True."""

    def __init__(
        self, feed: FeedServer, key: str, is_wanted: Callable[[], bool], main: "_FeedSink | None" = None
    ) -> None:
        self._feed, self._key, self._is_wanted, self._main = feed, key, is_wanted, main
        self._current: tuple[VideoFormat, StreamStart] | None = None
        self.shape: float | None = None
        """The latest frame's displayed width divided by its height."""

    def connected(self, step_s: float, *, has_audio: bool) -> None:
        self._current = None

    def write(self, sample: VideoSample | AudioSample) -> None:
        if isinstance(sample, AudioSample):
            return
        video = sample.format
        self.shape = video.width * video.pixel_aspect / video.height
        if not self._is_wanted():
            return
        main_shape = self._main.shape if self._main else None
        aspect = substream_pixel_aspect(video.width, video.height, video.pixel_aspect, main_shape)
        if (
            self._current is None
            or video is not self._current[0]
            or sample.timing.is_break
            or (sample.is_keyframe and aspect != self._current[1].pixel_aspect)
        ):
            self._current = (
                video,
                StreamStart(video.codec, video.parameter_sets, video.width, video.height, aspect),
            )
        timing = sample.timing
        packet = FeedPacket(sample.data, timing.at_s, sample.is_keyframe, timing.at_s - timing.decode_s)
        self._feed.publish(self._key, self._current[1], packet)

    def disconnected(self) -> None:
        self._current = None


class _SegmentSink:
    """Publishes the main stream unchanged, and writes it to segments, masked if that is set."""

    def __init__(
        self, camera: CameraConfig, writer: SegmentWriter, feed_sink: _FeedSink, on_change: Callable[[], None]
    ) -> None:
        self.camera, self.writer, self._feed_sink, self._on_change = camera, writer, feed_sink, on_change
        # Lets another thread close the segment while this camera's thread waits for a packet.
        self._lock = threading.Lock()
        self._is_closed = False
        self._transcoder: Transcoder | None = None
        self._step_s, self._has_audio = 0.0, False
        self._writing_since_s: float | None = None

    @property
    def blocked_s(self) -> float:
        """How long the current write has taken."""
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
        self._transcoder = Transcoder(H264Encoder(step_s)) if _recording_masks(self.camera) else None

    def write(self, sample: VideoSample | AudioSample) -> None:
        self._feed_sink.write(sample)
        with self._writing():
            if self._is_closed:
                return
            if isinstance(sample, AudioSample):
                self.writer.add_audio(sample)
                return
            masks = _recording_masks(self.camera)
            self._write_video(
                self._transcoder.transcode(sample, masks) if self._transcoder else [sample], masks
            )

    def disconnected(self) -> None:
        with self._writing():
            try:
                if self._transcoder and not self._is_closed:
                    masks = _recording_masks(self.camera)
                    self._write_video(self._transcoder.drain(masks), masks)
            finally:
                self.writer.close()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self.writer.close()

    def _write_video(self, samples: Iterable[VideoSample], masks: tuple[Area, ...]) -> None:
        error = self.writer.error
        for sample in samples:
            self.writer.write(sample, SegmentMetadata(self.camera.name, masks, self._has_audio), self._step_s)
        if error != self.writer.error:
            self._on_change()


class Recorder:
    """The recorder process: one `CameraRecorder` for each camera, the feed, and the reports."""

    def __init__(
        self,
        data: Path,
        feed: Path,
        report: Callable[[ConnectionReport], None],
        options: RecorderOptions | None = None,
    ) -> None:
        """It serves `read_feed` on the socket `feed`. `report` may block or fail without harm."""
        self._data, self._feed_path, self._report = data, feed, report
        self.phones = PhoneSources()
        self._options = options or RecorderOptions()
        self._registry, self._pins = CameraRegistry(data), PinStore(data)
        # Replaced and never changed, because the reporting thread reads it.
        self._recorders: dict[str, CameraRecorder] = {}
        self._closing: list[threading.Thread] = []
        self._changed = threading.Event()

    def run(self, stop: threading.Event) -> None:
        """Records until `stop` is set, and returns once the open segments are on disk."""
        done = threading.Event()
        with FeedServer(self._feed_path) as feed:
            threading.Thread(target=self._keep_reporting, args=(done,), name="reports", daemon=True).start()
            cleanup = (self._data, time.time())
            threading.Thread(target=remove_empty_segments, args=cleanup, name="cleanup", daemon=True).start()
            try:
                while not stop.is_set():
                    self._apply_config(feed)
                    stop.wait(self._options.config_poll_s)
            finally:
                done.set()
                self._changed.set()
                self._keep_only({})
                deadline = time.monotonic() + _CLOSE_TIMEOUT_S
                for thread in self._closing:
                    thread.join(max(0, deadline - time.monotonic()))

    def _apply_config(self, feed: FeedServer) -> None:
        cameras = self._registry.live_cameras()
        recorders = {
            key: recorder
            for key, recorder in self._recorders.items()
            if key in cameras and not _needs_reconnecting(recorder.camera, cameras[key])
        }
        self._keep_only(dict(recorders))
        for key, camera in cameras.items():
            if key in recorders:
                recorders[key].update(camera)
            else:
                recorders[key] = CameraRecorder(
                    camera, self._data, feed, self._options_for(camera), self._pins, self._changed.set
                )
        if recorders != self._recorders:
            self._recorders = recorders
            self._changed.set()

    def _options_for(self, camera: CameraConfig) -> RecorderOptions:
        """Returns a camera's options. Waiting for a phone costs nothing, so it is retried almost at once."""
        if not camera.is_phone:
            return self._options
        return replace(
            self._options, open_stream=lambda camera, **_: self.phones.open(camera.key), retry_s=(0.1,)
        )

    def _keep_only(self, kept: dict[str, CameraRecorder]) -> None:
        """Closes all other recorders, each on its own thread, so that a slow write delays no other."""
        self._closing = [thread for thread in self._closing if thread.is_alive()]
        for key in self._recorders.keys() - kept.keys():
            close = self._recorders[key].close
            self._closing.append(threading.Thread(target=close, args=(_DISCONNECT_TIMEOUT_S,), daemon=True))
            self._closing[-1].start()
        self._recorders = kept

    def _keep_reporting(self, done: threading.Event) -> None:
        reported: dict[str, tuple[str | None, str | None]] = {}
        heartbeat_s = time.monotonic() + HEARTBEAT_S
        while True:
            self._changed.wait(max(0, heartbeat_s - time.monotonic()))
            self._changed.clear()
            if done.is_set():
                return
            if is_heartbeat := time.monotonic() >= heartbeat_s:
                heartbeat_s = time.monotonic() + HEARTBEAT_S
            for key, recorder in self._recorders.items():
                report = recorder.report()
                errors = report.error, report.recording_error
                if is_heartbeat or errors != reported.get(key, (CONNECTING, None)):
                    reported[key] = errors
                    self._send(report)

    def _send(self, report: ConnectionReport) -> None:
        try:
            self._report(report)
        except Exception:
            log.exception("A report on %s was lost", report.camera)
