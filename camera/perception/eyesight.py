"""Notices that a camera sends pictures and yet shows nothing: it is frozen or covered."""

from typing import Literal

import cv2
import numpy as np
from numpy.typing import NDArray

from camera.motion.background import rate

Sight = Literal["clear", "frozen", "covered"]

FROZEN_S = 30.0
"""Even a still scene has noise, so a live picture never stays exactly the same for this long."""
COVERED_S = 10.0
"""Longer than someone takes to pass in front of the lens, or a camera to find its infrared."""
USUAL_S = 600.0
"""How slowly the usual amount of detail is learnt: slowly enough to catch a cloth, yet follow dusk."""
BLANK, SPARSE = 0.001, 0.03
"""Shares of pixels on an edge. Under the first is blind; over the second, more than a clock shows."""


class Eyesight:
    def __init__(self) -> None:
        self._last: NDArray[np.uint8] = np.zeros((0, 0), np.uint8)
        self._at_s = self._changed_s = self._detailed_s = 0.0
        self._usual_detail: float | None = None

    def examine(self, gray: NDArray[np.uint8], at_s: float, masked: NDArray[np.bool_]) -> tuple[Sight, float]:
        """Takes a picture every second or two. Returns the verdict, and when a fault began."""
        if not self._last.size:
            self._at_s = self._detailed_s = at_s
        if not np.array_equal(gray, self._last):
            self._changed_s = at_s
        detail = _detail(gray, masked)
        usual = detail if self._usual_detail is None else self._usual_detail
        if detail >= max(min(usual / 5, SPARSE), BLANK):
            self._detailed_s = at_s
            self._usual_detail = usual + (detail - usual) * float(rate(at_s - self._at_s, USUAL_S))
        self._last, self._at_s = gray, at_s
        if at_s - self._detailed_s >= COVERED_S:
            return "covered", self._detailed_s
        if at_s - self._changed_s >= FROZEN_S:
            return "frozen", self._changed_s
        return "clear", at_s

    def interrupt(self) -> None:
        """Time without pictures says nothing about them. What the scene usually holds is kept."""
        self._last = np.zeros((0, 0), np.uint8)


def _detail(gray: NDArray[np.uint8], masked: NDArray[np.bool_]) -> float:
    smooth = cv2.GaussianBlur(gray, (5, 5), 1.2)
    spread = cv2.morphologyEx(smooth, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    # A mask's own outline is no detail.
    shown = cv2.dilate(masked.astype(np.uint8), np.ones((9, 9), np.uint8)) == 0
    if not shown.any():
        return 0.0
    return float(np.mean(spread[shown] > max(4.0, 0.05 * float(smooth[shown].mean()))))
