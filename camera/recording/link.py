"""Keeps one stream of one camera connected, on a thread of its own."""

import logging
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from camera.live.config import CameraConfig
from camera.recording.coding.samples import Sample, Sound
from camera.recording.receiving import Receiver
from camera.sources import SourceError, Stream, open_stream
from camera.sources.certificates import PinStore

log = logging.getLogger(__name__)

CONNECTING = "connecting"


class Opener(Protocol):
    def __call__(
        self, camera: CameraConfig, *, substream: bool = False, pins: PinStore | None = None
    ) -> AbstractContextManager[Stream]: ...


@dataclass(frozen=True, slots=True)
class Tuning:
    """What the recorder takes from its surroundings, and how patient it is."""

    open_stream: Opener = open_stream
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


class Sink(Protocol):
    def connected(self, step_s: float, *, has_audio: bool) -> None: ...
    def take(self, piece: Sample | Sound) -> None: ...
    def disconnected(self) -> None: ...


class Link:
    def __init__(
        self,
        camera: CameraConfig,
        sink: Sink,
        tuning: Tuning,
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
            receiver = Receiver(stream, self._tuning.clock, self._tuning.batch_s, with_audio=with_audio)
            self._step_s = stream.step_s
            self._sink.connected(stream.step_s, has_audio=receiver.has_audio)
            try:
                for piece in receiver.receive():
                    if self._stop.is_set():
                        return
                    if isinstance(piece, Sample):
                        self._hear(piece, receiver.audio_fault)
                    self._sink.take(piece)
            finally:
                self._sink.disconnected()

    def _hear(self, sample: Sample, audio_fault: str | None) -> None:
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
