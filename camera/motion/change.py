"""How one frame differs from the empty scene."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from camera.box import Box
from camera.motion.blobs import Blob, Mask
from camera.motion.light import BLACK_LEVEL, Levels

SEE_THROUGH = 0.6
"""Foreground this transparent is only light or shade."""
LEAST_GRAIN = 0.004
"""A surface with less fine detail than this, in log levels, is too plain to be recognised under a shadow."""


@dataclass(frozen=True)
class Motion:
    gray: NDArray[np.uint8]
    scene: Levels
    """The empty scene as it would look now."""
    foreground: Mask
    """Pixels that differ from the empty scene."""
    moving: Mask
    """Pixels that differ from the frame before."""
    blobs: list[Blob]
    shake: tuple[float, float] = (0.0, 0.0)
    """How far the whole picture has shifted since the frame before, in fractions of its size."""
    is_upheaval: bool = False
    """The scene was learnt anew from this frame, so the masks are empty."""

    def foreground_share(self, box: Box) -> float:
        return float(self.foreground[box.pixels(self.gray.shape)].mean())

    def moving_share(self, box: Box) -> float:
        return float(self.moving[box.pixels(self.gray.shape)].mean())

    def transparency(self, box: Box) -> float:
        """How much of the scene's fine detail shows through the foreground in the box, from 0 to 1.

        A beam or a shadow leaves the detail in place. An object hides it.
        """
        now, before = self._changed_grain(box)
        if len(now) == 0:
            return 1.0
        textured = np.abs(before) > LEAST_GRAIN
        if textured.mean() < 0.1:
            return 0.0
        # Signs alone, so that neither the outline of a shadow nor one bright line has the only say.
        agreement = float(np.mean(np.sign(now[textured]) == np.sign(before[textured])))
        return max(2 * agreement - 1, 0.0)

    def holds_something(self, box: Box) -> bool:
        """Whether the box has foreground with an outline of its own, and not just a change of light."""
        if self.foreground_share(box) < 0.1:
            return False
        now, before = self._changed_grain(box)
        return bool(np.mean(np.abs(now - before) > 2 * LEAST_GRAIN) > 0.04)

    def _changed_grain(self, box: Box) -> tuple[Levels, Levels]:
        """The fine detail of the box's foreground pixels, in the frame and in the empty scene."""
        window = box.grown(0.1).pixels(self.gray.shape)
        changed = self.foreground[window]
        return _grain(smooth(self.gray[window]))[changed], _grain(self.scene[window])[changed]


def smooth(gray: NDArray[np.uint8]) -> Levels:
    return np.asarray(cv2.GaussianBlur(gray.astype(np.float32), (5, 5), 1.0), np.float32)


def _grain(image: Levels) -> Levels:
    log = np.log(image + BLACK_LEVEL)
    return np.asarray(log - cv2.blur(log, (3, 3)), np.float32)
