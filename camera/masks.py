"""Turns drawn areas into pixels, and blacks them out."""

from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray

from camera.layout import Area


@lru_cache(maxsize=32)
def covered_pixels(areas: tuple[Area, ...], height: int, width: int) -> NDArray[np.bool_]:
    """True wherever an area touches a pixel. The array is shared, and read-only."""
    canvas = np.zeros((height, width), np.uint8)
    for area in areas:
        outline = np.rint(np.array(area.corners) * (width, height) - 0.5).astype(np.int32)
        # One at a time, or overlaps would cancel out.
        cv2.fillPoly(canvas, [outline], 1)
    covered = canvas.view(np.bool_)
    covered.flags.writeable = False
    return covered


def black_out(pixels: NDArray[np.uint8], areas: tuple[Area, ...]) -> NDArray[np.uint8]:
    """Blacks the areas out of an upright RGB or grey picture, in place, and returns it."""
    if areas:
        pixels[covered_pixels(areas, *pixels.shape[:2])] = 0
    return pixels
