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
from camera.ffmpeg import DECODER_LIMITS
from camera.recognisers.crop_classifier import CropClassifier
from camera.recording.feed import FeedPacket, StreamStart
from camera.snapshots import Rgb
from camera.types import Label
from camera.video import Frame

log = logging.getLogger(__name__)

LULL_S = 5.0
"""A camera that asks after this long without asking has new activity,"""
PRIORITY_CALLS = 4
"""and is favoured for as many looks as it takes to open an event."""
MAX_WAIT_S = 2.0
"""Whoever has waited this long goes next, whatever else is new."""

FIRST_RETRY_S, LAST_RETRY_S = 5.0, 300.0
LENDING_PATIENCE_S = 60.0
BLANK = np.zeros((64, 64, 3), np.uint8)

TICKS = 1_000_000
COST_OVER_S = 3.0
GUESSED_COST_A_PIXEL = 4e-8
"""On the low side for 15 frames a second, so that a camera that might fit gets measured."""

HEADROOM = 0.85
"""A camera goes back to full decoding only with room to spare, so that it does not flip to and fro."""

# MERGED
# Shares the models among cameras: newest activity first, and otherwise in turn.


@dataclass(eq=False, slots=True)
class DetectorClient:
    """One camera's place in the rota."""

    asked_s: float = -math.inf
    served_s: float = -math.inf
    active_since_s: float = -math.inf
    looks: int = 0

    def ask(self, now_s: float) -> None:
        if now_s - self.served_s > LULL_S:
            self.active_since_s, self.looks = now_s, 0
        self.asked_s = now_s

    def rank(self, now_s: float) -> tuple[int, float]:
        """Lowest goes first."""
        if now_s - self.asked_s >= MAX_WAIT_S:
            return 0, self.asked_s
        return (1, -self.active_since_s) if self.looks < PRIORITY_CALLS else (2, self.served_s)


class DetectorScheduler:
    """`on_progress` is called by a waiting thread each time that the queue moves."""

    def __init__(
        self, clock: Callable[[], float] = time.monotonic, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        self._clock, self._on_progress = clock, on_progress
        self._changed = threading.Condition()
        self._waiting: list[DetectorClient] = []
        self._serving: DetectorClient | None = None

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    @contextmanager
    def turn(self, seat: DetectorClient) -> Iterator[None]:
        with self._changed:
            seat.ask(self._clock())
            self._waiting.append(seat)
            self._call_next()
            while self._serving is not seat:
                self._changed.wait()
                self._on_progress()
        try:
            yield
        finally:
            with self._changed:
                seat.served_s, seat.looks = self._clock(), seat.looks + 1
                self._serving = None
                self._on_progress()
                self._call_next()

    def _call_next(self) -> None:
        if self._serving is None and self._waiting:
            now_s = self._clock()
            self._serving = min(self._waiting, key=lambda seat: seat.rank(now_s))
            self._waiting.remove(self._serving)
            self._changed.notify_all()


# MERGED
# The detector and the second opinion that all cameras share, loaded without holding anyone up.


class SharedModels:
    def __init__(
        self,
        load_detector: Callable[[], Detector],
        second_opinion: CropClassifier,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self._load_detector = load_detector
        self._unproven_opinion = second_opinion
        self.rota = DetectorScheduler(on_progress=on_progress)
        self.detector: Detector | None = None
        self.second_opinion: CropClassifier | None = None
        self.fault: str | None = "the detector is loading"
        self._tried, self._is_wanted = threading.Condition(), threading.Event()

    def load(self, stop: threading.Event) -> None:
        """Keeps trying until both work. A first download takes minutes, so this has a thread of its own."""
        delay_s = FIRST_RETRY_S
        while self.second_opinion is None and not stop.is_set():
            self._is_wanted.clear()
            try:
                self.detector = self.detector or self._load_detector()
                self._announce("the second opinion is loading")
                self._unproven_opinion.classify(BLANK, BLANK)
                self.second_opinion, self.fault = self._unproven_opinion, None
            except Exception as error:
                missing = "second opinion" if self.detector else "detector"
                self._announce(f"there is no {missing}: {error}")
                log.warning("There is no %s; trying again in %.0f s: %s", missing, delay_s, error)
                log.debug("The failure in full", exc_info=True)
                self._is_wanted.wait(0 if stop.is_set() else delay_s)
                delay_s = min(2 * delay_s, LAST_RETRY_S)

    def lend(self) -> Detector:
        """For one look by someone who is no camera, and goes after them."""
        with self._tried:
            if self.detector is None:
                self._is_wanted.set()  # The owner may have just mended it, so the next try is now.
                self._tried.wait(LENDING_PATIENCE_S)
        if self.detector is None:
            raise DetectorError(self.fault)
        return CameraModels(
            self, self.detector, DetectorClient(served_s=time.monotonic(), looks=PRIORITY_CALLS)
        )

    def _announce(self, fault: str) -> None:
        with self._tried:
            self.fault = fault
            self._tried.notify_all()


class CameraModels:
    """One camera's use of the shared models. It is both a `Detector` and a `CropClassifier`."""

    def __init__(self, shared: SharedModels, detector: Detector, seat: DetectorClient | None = None) -> None:
        self._shared, self._detector = shared, detector
        self._seat = seat or DetectorClient()

    @property
    def sure_score(self) -> float:
        return self._detector.sure_score

    def detect(self, rgb: Rgb) -> list[Detection]:
        with self._shared.rota.turn(self._seat):
            return self._detector.detect(rgb)

    def classify(self, crop: Rgb, before: Rgb) -> Mapping[Label, float]:
        """Without a second opinion, what the detector sees is still tracked."""
        if self._shared.second_opinion is None:
            return {}
        with self._shared.rota.turn(self._seat):
            return self._shared.second_opinion.classify(crop, before)


# MERGED
# Decodes one camera's packets, all of them or a keyframe alone, and measures what all of them cost.


class LiveDecoder:
    def __init__(self, start: StreamStart, cost: float | None = None) -> None:
        self._pixel_aspect = start.pixel_aspect
        self._codec = cast(VideoCodecContext, av.CodecContext.create(start.codec, "r"))
        self._codec.extradata = start.extradata or None
        self._codec.options = dict(DECODER_LIMITS)
        # Cameras are parallel already. One thread also adds no delay, and its time can be measured.
        self._codec.thread_count = 1
        self._spent_s = 0.0
        self._since_s: float | None = None
        self.cost = start.width * start.height * GUESSED_COST_A_PIXEL if cost is None else cost
        """CPU-seconds a second: a guess, until enough has been decoded to tell."""

    def decode(self, packet: FeedPacket) -> list[Frame]:
        began_s = time.thread_time()
        frames = self._send(packet)
        self._spent_s += time.thread_time() - began_s
        if self._since_s is None:
            self._since_s = packet.at_s
        elif packet.at_s - self._since_s >= COST_OVER_S:
            cost = self._spent_s / (packet.at_s - self._since_s)
            self.cost = (self.cost + cost) / 2
            self._spent_s, self._since_s = 0.0, packet.at_s
        return frames

    def decode_alone(self, keyframe: FeedPacket) -> Frame | None:
        """Leaves the decoder ready for any keyframe."""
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
            coded = av.Packet(packet.data)
            coded.pts, coded.time_base = round(packet.at_s * TICKS), Fraction(1, TICKS)
        try:
            pictures = self._codec.decode(coded)
        except av.FFmpegError as error:
            # Networks lose packets. If no picture comes at all, the camera is reported as unanalysed.
            log.debug("A packet could not be decoded: %s", error)
            return []
        return [Frame(p.pts / TICKS, p, self._pixel_aspect) for p in pictures if p.pts is not None]


# MERGED
# Decides which cameras have every frame decoded.


@dataclass(frozen=True, slots=True)
class DecodeDemand:
    cost: float
    """CPU-seconds a second that decoding all its frames takes."""
    is_busy: bool
    """It has to be decoded whatever the budget says."""
    is_allowed: bool
    is_behind: bool = False
    """It has lately been unable to keep up, so the machine has less to spare than the budget supposes."""


def allocate_decoding(demands: Mapping[str, DecodeDemand], budget: float) -> set[str]:
    """The cameras that may go on decoding everything when idle: as many as fit beside the busy ones."""
    if any(demand.is_behind for demand in demands.values()):
        return set()
    left = budget - sum(demand.cost for demand in demands.values() if demand.is_busy)
    allowed = {key for key, demand in demands.items() if demand.is_busy and left > 0}
    idle = [(key, demand) for key, demand in demands.items() if not demand.is_busy]
    for key, demand in sorted(idle, key=lambda item: (_price(item[1]), item[0])):
        if _price(demand) < left:
            allowed.add(key)
            left -= demand.cost
    return allowed


def _price(demand: DecodeDemand) -> float:
    return demand.cost if demand.is_allowed else demand.cost / HEADROOM
