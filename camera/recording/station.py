"""One camera in the recorder: its streams, and where their samples go."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from camera.layout import Area, Layout
from camera.live.config import CameraConfig
from camera.live.reports import LinkReport
from camera.recording.coding.encoding import Encoder, Transcoder
from camera.recording.coding.samples import Format, Sample, Sound
from camera.recording.feed import FeedPacket, FeedServer, StreamStart
from camera.recording.link import CONNECTING, Link, Tuning
from camera.recording.writer import Label, SegmentWriter
from camera.shape import substream_pixel_aspect
from camera.sources.certificates import PinStore

# A substream that is silent for this long gives way to the main stream.
_SUBSTREAM_PATIENCE_S = 4.0


def _burnt_in(camera: CameraConfig) -> tuple[Area, ...]:
    return camera.layout.privacy if camera.mask_recording else ()


def needs_reconnecting(old: CameraConfig, new: CameraConfig) -> bool:
    """Starting or ending the masking does, because it can only begin at a keyframe."""

    def connection(camera: CameraConfig) -> CameraConfig:
        unused = {"name": "", "record": "continuous", "layout": Layout()}
        return camera.model_copy(update=unused | {"mask_recording": bool(_burnt_in(camera))})

    return old is not new and connection(old) != connection(new)


class Station:
    """Works from construction until `close`."""

    def __init__(
        self,
        camera: CameraConfig,
        data: Path,
        feed: FeedServer,
        tuning: Tuning,
        pins: PinStore,
        on_change: Callable[[], None],
    ) -> None:
        self.camera, self._key, self._tuning = camera, camera.key, tuning
        self._substream: Link | None = None
        feeding = _Feeding(feed, self._key, lambda: not self._substream or bool(self._substream_fault()))
        if camera.substream_url:
            smaller = _Feeding(feed, self._key, self._main_has_been_tried, main=feeding)
            self._substream = Link(camera, smaller, tuning, pins, on_change, substream=True)
        writer = SegmentWriter(data, self._key, tuning.segment_s)
        self._recording = _Recording(camera, writer, feeding, on_change)
        self._main = Link(camera, self._recording, tuning, pins, on_change, substream=False)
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

    def report(self) -> LinkReport:
        fault = self._main.fault(self._tuning.stale_s)
        fallback, recording_fault = self._main.audio_fault, self._recording.writer.fault
        # The thread that reads the camera also writes, so a disk that hangs looks like a silent camera.
        if fault and self._recording.blocked_s > self._tuning.stale_s / 2:
            fault, recording_fault = None, "the recordings' disk is not answering"
        if cause := self._substream_fault():
            fallback = f"the main stream is being watched, because the substream failed: {cause}"
        return LinkReport(
            camera=self._key,
            at_s=self._tuning.clock(),
            is_online=fault is None,
            received_until_s=self._main.received_until_s,
            fault=fault or fallback,
            recording_fault=recording_fault,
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
        self._run: tuple[Format, StreamStart] | None = None
        self.shape: float | None = None
        """The latest picture's width divided by its height, as it is shown."""

    def connected(self, step_s: float, *, has_audio: bool) -> None:
        self._run = None

    def take(self, piece: Sample | Sound) -> None:
        if isinstance(piece, Sound):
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
        self._transcoder = Transcoder(Encoder(step_s)) if _burnt_in(self.camera) else None

    def take(self, piece: Sample | Sound) -> None:
        self._feeding.take(piece)
        with self._writing():
            if self._is_closed:
                return
            if isinstance(piece, Sound):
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

    def _write(self, samples: Iterable[Sample], masks: tuple[Area, ...]) -> None:
        fault = self.writer.fault
        for sample in samples:
            self.writer.write(sample, Label(self.camera.name, masks, self._has_audio), self._step_s)
        if fault != self.writer.fault:
            self._on_change()
