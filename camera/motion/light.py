"""Carries a change of exposure or lighting over to the background, so that it is not taken for motion."""

import cv2
import numpy as np
from numpy.typing import NDArray

Levels = NDArray[np.float32]

CELL = 8
"""Light is estimated on cells of this many pixels a side."""
WINDOW_CELLS = 15
"""A change must fill half of a window this wide to count as light; anything smaller may be an object."""
BLACK_LEVEL = 16.0
"""Added before taking ratios, which are otherwise all noise in the dark."""
STEPS_PER_LOG = 200.0


def relight(background: Levels, frame: Levels, ignore: NDArray[np.bool_]) -> tuple[Levels, Levels]:
    """The background at the frame's exposure, and the same under its local light, judged outside `ignore`."""
    height, width = frame.shape
    cells = (max(width // CELL, 1), max(height // CELL, 1))
    before, now, hidden = (
        cv2.resize(image, cells, interpolation=cv2.INTER_AREA)
        for image in (background, frame, ignore.astype(np.float32))
    )
    clear = hidden < 0.1
    if clear.sum() < max(clear.size // 8, 2):
        return background, background
    gain, offset = _exposure(before[clear], now[clear])
    expected = np.maximum(before * gain + offset, 0)
    log_ratio = np.where(clear, np.log((now + BLACK_LEVEL) / (expected + BLACK_LEVEL)), 0)
    steps = np.clip(np.rint(log_ratio * STEPS_PER_LOG) + 128, 0, 255).astype(np.uint8)
    local = np.exp((cv2.medianBlur(steps, WINDOW_CELLS).astype(np.float32) - 128) / STEPS_PER_LOG)
    local = cv2.resize(local, (width, height), interpolation=cv2.INTER_LINEAR)
    exposed = np.clip(background * gain + offset, 0, 255, dtype=np.float32)
    return exposed, np.clip((exposed + BLACK_LEVEL) * local - BLACK_LEVEL, 0, 255, dtype=np.float32)


def _exposure(before: NDArray[np.generic], now: NDArray[np.generic]) -> tuple[float, float]:
    """Gain and offset from `before` to `now`, fitted so that a minority of changed cells has no say."""
    x, y = before.astype(np.float64), now.astype(np.float64)
    plain_gain = float(np.median((y + 1) / (x + 1)))
    gain, offset = plain_gain, 0.0
    for _ in range(3):
        error = np.abs(y - gain * x - offset)
        agree = error <= 2.5 * np.median(error) + 0.5
        dx, dy = x[agree] - x[agree].mean(), y[agree] - y[agree].mean()
        # A featureless scene cannot tell gain from offset, so lean towards a plain gain.
        stiffness = 25.0
        gain = float(((dx * dy).mean() + stiffness * plain_gain) / ((dx * dx).mean() + stiffness))
        offset = float(y[agree].mean() - gain * x[agree].mean())
    return gain, offset
