"""The detector and the second opinion that all cameras share, loaded without holding anyone up."""

import logging
import threading
import time
from collections.abc import Callable, Mapping

import numpy as np

from camera.detection import Detection, Detector, DetectorError
from camera.labels import Label
from camera.perception.rota import FIRST_LOOKS, Rota, Seat
from camera.pictures import Rgb
from camera.second_opinion import SecondOpinion

log = logging.getLogger(__name__)

FIRST_RETRY_S, LAST_RETRY_S = 5.0, 300.0
LENDING_PATIENCE_S = 60.0
BLANK = np.zeros((64, 64, 3), np.uint8)


class SharedModels:
    def __init__(
        self,
        load_detector: Callable[[], Detector],
        second_opinion: SecondOpinion,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self._load_detector = load_detector
        self._unproven_opinion = second_opinion
        self.rota = Rota(on_progress=on_progress)
        self.detector: Detector | None = None
        self.second_opinion: SecondOpinion | None = None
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
                self._unproven_opinion.judge(BLANK, BLANK)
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
        return CameraModels(self, self.detector, Seat(served_s=time.monotonic(), looks=FIRST_LOOKS))

    def _announce(self, fault: str) -> None:
        with self._tried:
            self.fault = fault
            self._tried.notify_all()


class CameraModels:
    """One camera's use of the shared models. It is both a `Detector` and a `SecondOpinion`."""

    def __init__(self, shared: SharedModels, detector: Detector, seat: Seat | None = None) -> None:
        self._shared, self._detector = shared, detector
        self._seat = seat or Seat()

    @property
    def sure_score(self) -> float:
        return self._detector.sure_score

    def detect(self, rgb: Rgb) -> list[Detection]:
        with self._shared.rota.turn(self._seat):
            return self._detector.detect(rgb)

    def judge(self, crop: Rgb, before: Rgb) -> Mapping[Label, float]:
        """Without a second opinion, what the detector sees is still tracked."""
        if self._shared.second_opinion is None:
            return {}
        with self._shared.rota.turn(self._seat):
            return self._shared.second_opinion.judge(crop, before)
