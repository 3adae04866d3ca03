"""Fits a picture to a model's input, and the model's boxes back to the picture."""

import math
from dataclasses import dataclass
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

STRIDE = 32
_PADDING_GREY = 114  # What YOLO models are trained with, and near enough the mean for the others.


@dataclass(frozen=True, slots=True)
class Fit:
    """A picture scaled to `inner`, in the middle of an input of size `outer`. Sizes are width and height."""

    inner: tuple[int, int]
    outer: tuple[int, int]

    @classmethod
    def to_area(cls, width: int, height: int, pixels: int) -> "Fit":
        """For a model that takes any size: about `pixels` in all, as near the aspect as the stride allows."""
        cells = pixels / STRIDE**2
        short = max(1, round(math.sqrt(cells * min(width, height) / max(width, height))))
        long = round(min(short * max(width, height) / min(width, height), 1.25 * cells / short))
        sides = (STRIDE * max(long, short), STRIDE * short)
        size = sides if width >= height else (sides[1], sides[0])
        return cls(size, size)

    @classmethod
    def within(cls, width: int, height: int, outer: tuple[int, int]) -> "Fit":
        """For a model of a fixed size: letterboxed."""
        scale = min(outer[0] / width, outer[1] / height)
        return cls((max(1, round(width * scale)), max(1, round(height * scale))), outer)

    def apply(self, rgb: NDArray[np.uint8]) -> NDArray[np.uint8]:
        shrinking = self.inner[0] < rgb.shape[1]
        scaled = cv2.resize(rgb, self.inner, interpolation=cv2.INTER_AREA if shrinking else cv2.INTER_LINEAR)
        if self.inner == self.outer:
            return cast(NDArray[np.uint8], scaled)
        left, top = self._margin
        padded = np.full((self.outer[1], self.outer[0], 3), _PADDING_GREY, np.uint8)
        padded[top : top + self.inner[1], left : left + self.inner[0]] = scaled
        return padded

    def undo(self, corners: NDArray[np.float32]) -> NDArray[np.float64]:
        """Boxes in fractions of the input, as fractions of the picture and trimmed to it."""
        pixels = corners.astype(np.float64) * np.tile(self.outer, 2) - np.tile(self._margin, 2)
        return np.asarray(pixels / np.tile(self.inner, 2), np.float64).clip(0, 1)

    @property
    def _margin(self) -> tuple[int, int]:
        return (self.outer[0] - self.inner[0]) // 2, (self.outer[1] - self.inner[1]) // 2
