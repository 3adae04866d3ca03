"""Learns the empty scene and how restless each pixel is, and reports what departs from it."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from camera.box import Box
from camera.layout import Area
from camera.masks import covered_pixels
from camera.motion.blobs import Mask, find_blobs
from camera.motion.change import Motion, smooth
from camera.motion.light import Levels, relight
from camera.motion.shake import measure_shake, slide

ABSORB_S = 2.0
"""How soon a change that nothing tracks becomes background."""
RESTLESS_S = 8.0
"""How long a pixel is remembered as restless: leaves, water, a clock on the screen."""
RECENT_S = 0.35
"""A blob is drawn around pixels that moved this lately."""
SLACK_PX = 0.6
"""Edges may be this far out of place, as they are when a camera trembles or refocuses."""
UPHEAVAL_SHARE = 0.6
"""When this much of the picture changes, the camera has been turned or has switched to infrared."""


class Background:
    def __init__(self, unwatched: tuple[Area, ...] = ()) -> None:
        self._unwatched = unwatched
        nothing: Levels = np.zeros((0, 0), np.float32)
        self._scene = self._restlessness = self._last_residual = self._still_s = nothing
        self._misalignment_px = (0.0, 0.0)
        self._at_s = 0.0

    def compare(self, gray: NDArray[np.uint8], at_s: float, occupied: Sequence[Box] = ()) -> Motion:
        """Compares a frame with the scene, then learns from it everywhere but in the `occupied` boxes."""
        frame = smooth(gray)
        # A live clock can be set back.
        elapsed_s, self._at_s = max(at_s - self._at_s, 0.0), at_s
        if frame.shape != self._scene.shape:
            self._restlessness = np.zeros_like(frame)
            return self._start_anew(gray, frame)
        held = np.zeros(frame.shape, np.bool_)
        for box in occupied:
            held[box.grown(0.1).pixels(frame.shape)] = True
        unwatched = covered_pixels(self._unwatched, *frame.shape)
        shake = self._follow_shake(frame, held | unwatched)
        # Only exposure is kept at once. Local light is a guess from neighbours, and would feed on itself.
        self._scene, expected = relight(self._scene, frame, held | unwatched)
        residual = frame - expected
        distance, step = np.abs(residual), np.abs(residual - self._last_residual)
        threshold = np.maximum(3 * self._restlessness, _least_visible_change(frame, distance))
        foreground = (distance > threshold + SLACK_PX * _slope(expected)) & ~unwatched
        moving = (step > threshold) & ~unwatched
        if np.count_nonzero(foreground & ~held) > UPHEAVAL_SHARE * np.count_nonzero(~unwatched):
            return self._start_anew(gray, frame)

        lesson = residual * ~(held & foreground) * rate(elapsed_s, ABSORB_S)
        self._scene = self._scene + lesson + (expected - self._scene) * rate(elapsed_s, ABSORB_S)
        self._last_residual = residual - lesson
        # Capped, so that one passer-by does not blind the pixels behind them.
        unrest = np.minimum(np.maximum(step, distance / 2), 2 * threshold)
        self._restlessness += (unrest - self._restlessness) * ~held * rate(elapsed_s, RESTLESS_S)
        self._still_s = (self._still_s + np.float32(elapsed_s)) * ~moving
        blobs = find_blobs(foreground, self._still_s <= RECENT_S)
        return Motion(gray, expected, foreground, moving, blobs, shake)

    def _follow_shake(self, frame: Levels, held: Mask) -> tuple[float, float]:
        """Slides all that is known of the scene under the frame. Returns the shift since the last frame."""
        dx = dy = 0.0
        if np.mean(np.abs(frame[::4, ::4] - self._scene[::4, ::4]) > 8) > 0.005:
            dx, dy = measure_shake(self._scene.clip(0, 255).astype(np.uint8), frame.astype(np.uint8), held)
        across, down = round(dx), round(dy)
        if across or down:
            self._scene = slide(self._scene, across, down, beneath=frame)
            self._restlessness, self._last_residual, self._still_s = (
                slide(image, across, down, beneath=image)
                for image in (self._restlessness, self._last_residual, self._still_s)
            )
        (was_x, was_y), self._misalignment_px = self._misalignment_px, (dx - across, dy - down)
        return (dx - was_x) / frame.shape[1], (dy - was_y) / frame.shape[0]

    def _start_anew(self, gray: NDArray[np.uint8], frame: Levels) -> Motion:
        self._scene, self._last_residual = frame, np.zeros_like(frame)
        self._still_s = np.full_like(frame, 2 * RECENT_S)
        self._misalignment_px = (0.0, 0.0)
        nothing = np.zeros(frame.shape, np.bool_)
        return Motion(gray, frame, nothing, nothing, [], is_upheaval=True)


def rate(elapsed_s: float, time_constant_s: float) -> np.float32:
    """The share of a difference that a running average takes in over that time."""
    return np.float32(1 - math.exp(-max(elapsed_s, 0.0) / time_constant_s))


def _slope(image: Levels) -> Levels:
    """Roughly the change in grey level from one pixel to the next."""
    spread = cv2.morphologyEx(image, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    return np.asarray(spread / 2, np.float32)


def _least_visible_change(frame: Levels, distance: Levels) -> float:
    """In grey levels: lower in the dark, where things are faint, and always above the sensor's noise."""
    brightness = float(frame[::8, ::8].mean())
    noise = float(np.median(distance[::8, ::8]))
    return max(min(0.12 * brightness, 14.0), 5.0, min(6 * noise, 30.0))
