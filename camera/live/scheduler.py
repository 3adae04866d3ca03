"""Shares the machine among cameras: model calls, and the CPU time for decoding."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import cast

import av
import numpy as np
from av.video.codeccontext import VideoCodecContext

from camera.detection import Detection, Detector, DetectorError
from camera.ffmpeg import DECODER_LIMITS, packet_of
from camera.recognisers.crop_classifier import CropClassifier
from camera.recording.feed import FeedPacket, StreamStart
from camera.snapshots import Rgb
from camera.types import Label
from camera.video import Frame

log = logging.getLogger(__name__)

NEW_ACTIVITY_S = 5.0
"""A camera that calls after this long without a call has new activity."""
PRIORITY_CALLS = 4
"""New activity has priority for this many calls, which is enough to open an event."""
MAX_WAIT_S = 2.0
"""A client that has waited this long goes next, before any new activity."""

FIRST_RETRY_S, MAX_RETRY_S = 5.0, 300.0
ACQUIRE_TIMEOUT_S = 60.0
BLANK_IMAGE = np.zeros((64, 64, 3), np.uint8)

US_PER_S = 1_000_000
COST_WINDOW_S = 3.0
ESTIMATED_COST_PER_PIXEL = 4e-8
"""A low estimate for 15 frames a second, so that a camera that might fit the budget gets measured."""

HEADROOM = 0.85
"""A camera returns to full decoding only with this margin, so that it does not switch back and forth."""


@dataclass(eq=False, slots=True)
class DetectorClient:
    """One camera's state in the scheduler."""

    requested_s: float = -math.inf
    served_s: float = -math.inf
    active_since_s: float = -math.inf
    num_calls: int = 0

    def request(self, now_s: float) -> None:
        if now_s - self.served_s > NEW_ACTIVITY_S:
            self.active_since_s, self.num_calls = now_s, 0
        self.requested_s = now_s

    def rank(self, now_s: float) -> tuple[int, float]:
        """Returns the sort key. The lowest goes first."""
        if now_s - self.requested_s >= MAX_WAIT_S:
            return 0, self.requested_s
        return (1, -self.active_since_s) if self.num_calls < PRIORITY_CALLS else (2, self.served_s)


class DetectorScheduler:
    """Runs one model call at a time: the newest activity first, and otherwise in turn.

    A waiting thread calls `on_progress` each time the queue moves.
    """

    def __init__(
        self, clock: Callable[[], float] = time.monotonic, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        self._clock, self._on_progress = clock, on_progress
        self._changed = threading.Condition()
        self._waiting: list[DetectorClient] = []
        self._serving: DetectorClient | None = None

    @contextmanager
    def turn(self, client: DetectorClient) -> Iterator[None]:
        with self._changed:
            client.request(self._clock())
            self._waiting.append(client)
            self._serve_next()
            while self._serving is not client:
                self._changed.wait()
                self._on_progress()
        try:
            yield
        finally:
            with self._changed:
                client.served_s, client.num_calls = self._clock(), client.num_calls + 1
                self._serving = None
                self._on_progress()
                self._serve_next()

    def _serve_next(self) -> None:
        if self._serving is None and self._waiting:
            now_s = self._clock()
            self._serving = min(self._waiting, key=lambda client: client.rank(now_s))
            self._waiting.remove(self._serving)
            self._changed.notify_all()


class SharedModels:
    """The detector and the crop classifier that all cameras share. Each is None until it has loaded."""

    def __init__(
        self,
        load_detector: Callable[[], Detector],
        classifier: CropClassifier,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self._load_detector = load_detector
        self._untested_classifier = classifier
        self.scheduler = DetectorScheduler(on_progress=on_progress)
        self.detector: Detector | None = None
        self.classifier: CropClassifier | None = None
        self.error: str | None = "the detector is loading"
        self._attempted, self._retry_now = threading.Condition(), threading.Event()

    def load(self, stop: threading.Event) -> None:
        """Retries until both models work. A first download takes minutes, so this runs on its own thread."""
        delay_s = FIRST_RETRY_S
        while self.classifier is None and not stop.is_set():
            self._retry_now.clear()
            try:
                self.detector = self.detector or self._load_detector()
                self._set_error("the crop classifier is loading")
                self._untested_classifier.classify(BLANK_IMAGE, BLANK_IMAGE)
                self.classifier, self.error = self._untested_classifier, None
            except Exception as error:
                missing = "crop classifier" if self.detector else "detector"
                self._set_error(f"there is no {missing}: {error}")
                log.warning("There is no %s; trying again in %.0f s: %s", missing, delay_s, error)
                log.debug("The failure in full", exc_info=True)
                self._retry_now.wait(0 if stop.is_set() else delay_s)
                delay_s = min(2 * delay_s, MAX_RETRY_S)

    def acquire(self) -> Detector:
        """Returns the detector for one call by a non-camera caller, at lower priority than cameras."""
        with self._attempted:
            if self.detector is None:
                self._retry_now.set()  # The owner may have just fixed the cause, so retry now.
                self._attempted.wait(ACQUIRE_TIMEOUT_S)
        if self.detector is None:
            raise DetectorError(self.error)
        return CameraModels(
            self, self.detector, DetectorClient(served_s=time.monotonic(), num_calls=PRIORITY_CALLS)
        )

    def _set_error(self, error: str) -> None:
        with self._attempted:
            self.error = error
            self._attempted.notify_all()


class CameraModels:
    """One camera's scheduled use of the shared models. It is both a `Detector` and a `CropClassifier`."""

    def __init__(
        self, shared: SharedModels, detector: Detector, client: DetectorClient | None = None
    ) -> None:
        self._shared, self._detector = shared, detector
        self._client = client or DetectorClient()

    @property
    def sure_score(self) -> float:
        return self._detector.sure_score

    def detect(self, rgb: Rgb) -> list[Detection]:
        with self._shared.scheduler.turn(self._client):
            return self._detector.detect(rgb)

    def classify(self, crop: Rgb, before: Rgb) -> Mapping[Label, float]:
        """Returns no labels while there is no classifier, so that detection works without it."""
        if self._shared.classifier is None:
            return {}
        with self._shared.scheduler.turn(self._client):
            return self._shared.classifier.classify(crop, before)


class LiveDecoder:
    """Decodes one camera's packets, or single keyframes, and measures the cost of decoding all of them."""

    def __init__(self, start: StreamStart, cost: float | None = None) -> None:
        self._pixel_aspect = start.pixel_aspect
        self._codec = cast(VideoCodecContext, av.CodecContext.create(start.codec, "r"))
        self._codec.extradata = start.extradata or None
        self._codec.options = dict(DECODER_LIMITS)
        # Cameras already run in parallel. One thread also adds no delay, and its CPU time can be measured.
        self._codec.thread_count = 1
        self._spent_s = 0.0
        self._since_s: float | None = None
        self.cost = start.width * start.height * ESTIMATED_COST_PER_PIXEL if cost is None else cost
        """CPU-seconds a second. It is an estimate until enough has been decoded to measure it."""

    def decode(self, packet: FeedPacket) -> list[Frame]:
        began_s = time.thread_time()
        frames = self._send(packet)
        self._spent_s += time.thread_time() - began_s
        if self._since_s is None:
            self._since_s = packet.at_s
        elif packet.at_s - self._since_s >= COST_WINDOW_S:
            cost = self._spent_s / (packet.at_s - self._since_s)
            self.cost = (self.cost + cost) / 2
            self._spent_s, self._since_s = 0.0, packet.at_s
        return frames

    def decode_alone(self, keyframe: FeedPacket) -> Frame | None:
        """Decodes one keyframe, and leaves the decoder ready for any other keyframe."""
        self.reset()
        frames = self._send(keyframe) + self._send(None)
        self.reset()
        return frames[-1] if frames else None

    def reset(self) -> None:
        self._codec.flush_buffers()
        self._spent_s, self._since_s = 0.0, None

    def _send(self, packet: FeedPacket | None) -> list[Frame]:
        coded = None
        if packet is not None:
            coded = packet_of(packet.data)
            coded.pts, coded.time_base = (
                round(packet.at_s * US_PER_S),
                Fraction(1, US_PER_S),
            )
        try:
            decoded = self._codec.decode(coded)
        except av.FFmpegError as error:
            # Networks lose packets. If no frame decodes at all, the camera is reported as unanalysed.
            log.debug("A packet could not be decoded: %s", error)
            return []
        return [Frame(p.pts / US_PER_S, p, self._pixel_aspect) for p in decoded if p.pts is not None]


@dataclass(frozen=True, slots=True)
class DecodeDemand:
    cost: float
    """The CPU-seconds a second that it takes to decode all the camera's frames."""
    is_busy: bool
    """The camera must be decoded whatever the budget is."""
    is_allowed: bool
    is_behind: bool = False
    """The camera has recently fallen behind, so the machine has less to spare than the budget assumes."""


def allocate_decoding(demands: Mapping[str, DecodeDemand], budget: float) -> set[str]:
    """Returns the cameras that may decode every frame without motion: as many as fit beside the busy ones."""
    if any(demand.is_behind for demand in demands.values()):
        return set()
    left = budget - sum(demand.cost for demand in demands.values() if demand.is_busy)
    allowed = {key for key, demand in demands.items() if demand.is_busy and left > 0}
    idle = [(key, demand) for key, demand in demands.items() if not demand.is_busy]
    for key, demand in sorted(idle, key=lambda item: (_cost_with_headroom(item[1]), item[0])):
        if _cost_with_headroom(demand) < left:
            allowed.add(key)
            left -= demand.cost
    return allowed


def _cost_with_headroom(demand: DecodeDemand) -> float:
    return demand.cost if demand.is_allowed else demand.cost / HEADROOM
