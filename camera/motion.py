"""Finds motion by comparing each frame with a background model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from camera.layout import Area
from camera.types import Box
from camera.zones import covered_pixels

GrayLevels = NDArray[np.float32]

CELL = 8
"""Lighting is estimated on square cells with this many pixels a side."""
WINDOW_CELLS = 15
"""A change must fill half of a window this wide to count as lighting. A smaller one may be an object."""
BLACK_LEVEL = 16.0
"""Added to grey levels before they are divided, because ratios are otherwise all noise in the dark."""
STEPS_PER_LOG = 200.0
"""Log ratios are scaled by this to fit in a byte, which OpenCV's wide median filter needs."""

Mask = NDArray[np.bool_]

MIN_PIXELS = 20
"""A smaller blob is too small for any model to label."""
MAX_BLOBS = 48
CLOSING_KERNEL = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (7, 7))

SHADOW_TRANSPARENCY = 0.6
"""Foreground at least this transparent is only light or shadow."""
MIN_TEXTURE = 0.004
"""A surface with less texture than this, in log levels, cannot be recognised under a shadow."""

Shift = tuple[float, float]

POINTS_PER_BOX = 32
MIN_POINTS = 4
MAX_ROUND_TRIP_PX = 1.0
"""A point that is followed forward and back must return this close to where it began."""

MAX_CORNERS = 60
SHAKE_TOLERANCE_PX = 0.8

ABSORB_S = 2.0
"""The time constant with which an untracked change becomes background."""
NOISE_S = 8.0
"""The time constant of each pixel's noise level, which is high for leaves, water or an on-screen clock."""
RECENT_S = 0.35
"""A blob is drawn around the pixels that moved within this time."""
EDGE_TOLERANCE_PX = 0.6
"""Edges may be this far out of place without being motion, as when a camera shakes or refocuses."""
SCENE_CHANGE_SHARE = 0.6
"""When this much of the frame changes, the camera has been turned or has switched to infrared."""


@dataclass(frozen=True, slots=True)
class Blob:
    box: Box
    is_moving: bool
    """False for an object at rest, and for the gap that an object leaves in the background when it goes."""


@dataclass(frozen=True)
class MotionResult:
    """How one frame differs from the background."""

    gray: NDArray[np.uint8]
    background: GrayLevels
    """The background under this frame's lighting."""
    foreground: Mask
    """Pixels that differ from the background."""
    moving: Mask
    """Pixels that differ from the frame before."""
    blobs: list[Blob]
    shake: tuple[float, float] = (0.0, 0.0)
    """How far the whole image has shifted since the frame before, in fractions of its size."""
    is_scene_change: bool = False
    """The background was reset to this frame, so the masks are empty."""

    def foreground_share(self, box: Box) -> float:
        return float(self.foreground[box.pixels(self.gray.shape)].mean())

    def moving_share(self, box: Box) -> float:
        return float(self.moving[box.pixels(self.gray.shape)].mean())

    def transparency(self, box: Box) -> float:
        """Returns how much background texture shows through the foreground in the box, from 0 to 1.

        A beam of light or a shadow leaves the texture in place. An object hides it.
        """
        now, before = self._changed_texture(box)
        if len(now) == 0:
            return 1.0
        textured = np.abs(before) > MIN_TEXTURE
        if textured.mean() < 0.1:
            return 0.0
        # Only signs are compared, so that a shadow's outline or one bright line cannot dominate.
        agreement = float(np.mean(np.sign(now[textured]) == np.sign(before[textured])))
        return max(2 * agreement - 1, 0.0)

    def has_object(self, box: Box) -> bool:
        """Whether the box has foreground with its own texture, and not just a change of light."""
        if self.foreground_share(box) < 0.1:
            return False
        now, before = self._changed_texture(box)
        return bool(np.mean(np.abs(now - before) > 2 * MIN_TEXTURE) > 0.04)

    def _changed_texture(self, box: Box) -> tuple[GrayLevels, GrayLevels]:
        """Returns the texture of the box's foreground pixels, in the frame and in the background."""
        window = box.expanded(0.1).pixels(self.gray.shape)
        changed = self.foreground[window]
        return _texture(_smooth(self.gray[window]))[changed], _texture(self.background[window])[changed]


class MotionDetector:
    """Learns the background and each pixel's noise level, and reports what differs from them."""

    def __init__(self, ignored: tuple[Area, ...] = ()) -> None:
        self._ignored = ignored
        empty: GrayLevels = np.zeros((0, 0), np.float32)
        self._background = self._noise = self._last_residual = self._still_s = empty
        self._misalignment_px = (0.0, 0.0)
        self._at_s = 0.0

    def compare(self, gray: NDArray[np.uint8], at_s: float, occupied: Sequence[Box] = ()) -> MotionResult:
        """Compares a frame with the background, then updates that everywhere except in `occupied`."""
        frame = _smooth(gray)
        # A live clock can be set back.
        elapsed_s, self._at_s = max(at_s - self._at_s, 0.0), at_s
        if frame.shape != self._background.shape:
            self._noise = np.zeros_like(frame)
            return self._reset(gray, frame)
        is_occupied = np.zeros(frame.shape, np.bool_)
        for box in occupied:
            is_occupied[box.expanded(0.1).pixels(frame.shape)] = True
        ignored = covered_pixels(self._ignored, *frame.shape)
        shake = self._stabilise(frame, is_occupied | ignored)
        # Only exposure is applied at once. Local lighting is estimated from neighbours, so its errors would
        # accumulate.
        self._background, expected = _match_lighting(self._background, frame, is_occupied | ignored)
        residual = frame - expected
        distance, step = np.abs(residual), np.abs(residual - self._last_residual)
        threshold = np.maximum(3 * self._noise, _min_threshold(frame, distance))
        foreground = (distance > threshold + EDGE_TOLERANCE_PX * _slope(expected)) & ~ignored
        moving = (step > threshold) & ~ignored
        if np.count_nonzero(foreground & ~is_occupied) > SCENE_CHANGE_SHARE * np.count_nonzero(~ignored):
            return self._reset(gray, frame)

        update = residual * ~(is_occupied & foreground) * ema_weight(elapsed_s, ABSORB_S)
        self._background = (
            self._background + update + (expected - self._background) * ema_weight(elapsed_s, ABSORB_S)
        )
        self._last_residual = residual - update
        # Capped, so that one passer-by does not make the pixels behind them insensitive.
        change = np.minimum(np.maximum(step, distance / 2), 2 * threshold)
        self._noise += (change - self._noise) * ~is_occupied * ema_weight(elapsed_s, NOISE_S)
        self._still_s = (self._still_s + np.float32(elapsed_s)) * ~moving
        blobs = _find_blobs(foreground, self._still_s <= RECENT_S)
        return MotionResult(gray, expected, foreground, moving, blobs, shake)

    def _stabilise(self, frame: GrayLevels, is_occupied: Mask) -> tuple[float, float]:
        """Aligns the background with the frame, and returns the shift since the last frame."""
        dx = dy = 0.0
        if np.mean(np.abs(frame[::4, ::4] - self._background[::4, ::4]) > 8) > 0.005:
            dx, dy = _measure_shake(
                self._background.clip(0, 255).astype(np.uint8), frame.astype(np.uint8), is_occupied
            )
        across, down = round(dx), round(dy)
        if across or down:
            self._background = _shift_image(self._background, across, down, beneath=frame)
            self._noise, self._last_residual, self._still_s = (
                _shift_image(image, across, down, beneath=image)
                for image in (self._noise, self._last_residual, self._still_s)
            )
        (was_x, was_y), self._misalignment_px = self._misalignment_px, (dx - across, dy - down)
        return (dx - was_x) / frame.shape[1], (dy - was_y) / frame.shape[0]

    def _reset(self, gray: NDArray[np.uint8], frame: GrayLevels) -> MotionResult:
        self._background, self._last_residual = frame, np.zeros_like(frame)
        self._still_s = np.full_like(frame, 2 * RECENT_S)
        self._misalignment_px = (0.0, 0.0)
        empty = np.zeros(frame.shape, np.bool_)
        return MotionResult(gray, frame, empty, empty, [], is_scene_change=True)


def ema_weight(elapsed_s: float, time_constant_s: float) -> np.float32:
    """Returns the weight that an exponential moving average gives a new value after `elapsed_s`."""
    return np.float32(1 - math.exp(-max(elapsed_s, 0.0) / time_constant_s))


def _slope(image: GrayLevels) -> GrayLevels:
    """Estimates the change in grey level from one pixel to the next."""
    spread = cv2.morphologyEx(image, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    return np.asarray(spread / 2, np.float32)


def _min_threshold(frame: GrayLevels, distance: GrayLevels) -> float:
    """Returns the motion threshold in grey levels. It is lower in the dark, and always above the noise."""
    brightness = float(frame[::8, ::8].mean())
    noise = float(np.median(distance[::8, ::8]))
    return max(min(0.12 * brightness, 14.0), 5.0, min(6 * noise, 30.0))


def _match_lighting(
    background: GrayLevels, frame: GrayLevels, ignore: NDArray[np.bool_]
) -> tuple[GrayLevels, GrayLevels]:
    """Adjusts the background to the frame's lighting, which is measured outside `ignore`.

    Returns the background at the frame's exposure, and the same with local lighting applied too.
    """
    height, width = frame.shape
    cells = (max(width // CELL, 1), max(height // CELL, 1))
    before, now, hidden = (
        cv2.resize(image, cells, interpolation=cv2.INTER_AREA)
        for image in (background, frame, ignore.astype(np.float32))
    )
    clear = hidden < 0.1
    if clear.sum() < max(clear.size // 8, 2):
        return background, background
    gain, offset = _fit_exposure(before[clear], now[clear])
    expected = np.maximum(before * gain + offset, 0)
    log_ratio = np.where(clear, np.log((now + BLACK_LEVEL) / (expected + BLACK_LEVEL)), 0)
    steps = np.clip(np.rint(log_ratio * STEPS_PER_LOG) + 128, 0, 255).astype(np.uint8)
    local = np.exp((cv2.medianBlur(steps, WINDOW_CELLS).astype(np.float32) - 128) / STEPS_PER_LOG)
    local = cv2.resize(local, (width, height), interpolation=cv2.INTER_LINEAR)
    exposed = np.clip(background * gain + offset, 0, 255, dtype=np.float32)
    return exposed, np.clip((exposed + BLACK_LEVEL) * local - BLACK_LEVEL, 0, 255, dtype=np.float32)


def _fit_exposure(before: NDArray[np.generic], now: NDArray[np.generic]) -> tuple[float, float]:
    """Fits a gain and an offset from `before` to `now`, ignoring a minority of changed cells."""
    x, y = before.astype(np.float64), now.astype(np.float64)
    plain_gain = float(np.median((y + 1) / (x + 1)))
    gain, offset = plain_gain, 0.0
    for _ in range(3):
        error = np.abs(y - gain * x - offset)
        agree = error <= 2.5 * np.median(error) + 0.5
        dx, dy = x[agree] - x[agree].mean(), y[agree] - y[agree].mean()
        # Gain and offset are ambiguous in a featureless scene, so the fit is biased towards gain alone.
        bias = 25.0
        gain = float(((dx * dy).mean() + bias * plain_gain) / ((dx * dx).mean() + bias))
        offset = float(y[agree].mean() - gain * x[agree].mean())
    return gain, offset


def _find_blobs(foreground: Mask, recently_moved: Mask) -> list[Blob]:
    """Returns the largest connected areas of foreground. If part of one moved recently, only that part."""
    if np.count_nonzero(foreground) < MIN_PIXELS:
        return []
    height, width = foreground.shape
    joined = cv2.morphologyEx(foreground.view(np.uint8), cv2.MORPH_CLOSE, CLOSING_KERNEL)
    _, numbers, stats, _ = cv2.connectedComponentsWithStats(joined)
    blobs = []
    for number in 1 + np.argsort(-stats[1:, cv2.CC_STAT_AREA])[:MAX_BLOBS]:
        left, top, across, down, area = stats[number].tolist()
        window = np.s_[top : top + down, left : left + across]
        changed = (numbers[window] == number) & foreground[window]
        if np.count_nonzero(changed) < MIN_PIXELS:
            continue
        moved = changed & recently_moved[window]
        is_moving = bool(np.count_nonzero(moved) >= max(MIN_PIXELS // 2, 0.05 * area))
        if is_moving:
            x, y, across, down = cv2.boundingRect(moved.view(np.uint8))
            left, top = left + x, top + y
        blobs.append(
            Blob(Box(left / width, top / height, (left + across) / width, (top + down) / height), is_moving)
        )
    return blobs


def _smooth(gray: NDArray[np.uint8]) -> GrayLevels:
    return np.asarray(cv2.GaussianBlur(gray.astype(np.float32), (5, 5), 1.0), np.float32)


def _texture(image: GrayLevels) -> GrayLevels:
    log = np.log(image + BLACK_LEVEL)
    return np.asarray(log - cv2.blur(log, (3, 3)), np.float32)


def measure_shifts(
    before: MotionResult, after: MotionResult, boxes: Sequence[Box], guesses: Sequence[Shift]
) -> list[Shift | None]:
    """Measures how far each box's foreground moved, by optical flow and without the camera's shake.

    The result is None for a box that could not be followed.
    """
    groups = [_foreground_points(before, box) for box in boxes]
    if before.gray.shape != after.gray.shape or not any(len(group) for group in groups):
        return [None] * len(boxes)
    size = np.array(after.gray.shape[::-1], np.float32)
    owners = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    start = np.concatenate(groups)
    expected = (np.array(guesses, np.float32)[owners] + np.array(after.shake, np.float32)) * size
    end, found = _optical_flow(before.gray, after.gray, start, start + expected)
    back, found_back = _optical_flow(after.gray, before.gray, end, end - expected)
    is_reliable = found & found_back & (np.linalg.norm(back - start, axis=1) < MAX_ROUND_TRIP_PX)
    shifts: list[Shift | None] = []
    for number, group in enumerate(groups):
        moves = (end - start)[is_reliable & (owners == number)]
        if len(moves) < max(MIN_POINTS, len(group) // 5):
            shifts.append(None)
        else:
            dx, dy = (np.median(moves, axis=0) / size - after.shake).tolist()
            shifts.append((dx, dy))
    return shifts


def _foreground_points(motion: MotionResult, box: Box) -> NDArray[np.float32]:
    rows, columns = box.pixels(motion.gray.shape)
    ys, xs = np.nonzero(motion.foreground[rows, columns])
    chosen = np.linspace(0, len(ys) - 1, min(len(ys), POINTS_PER_BOX)).astype(int)
    return np.stack([xs[chosen] + columns.start, ys[chosen] + rows.start], axis=1).astype(np.float32)


def _optical_flow(
    source: NDArray[np.uint8],
    target: NDArray[np.uint8],
    points: NDArray[np.float32],
    guesses: NDArray[np.float32],
    window_px: int = 11,
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Returns where each point of `source` is in `target`, and whether it was found."""
    moved, found, _ = cv2.calcOpticalFlowPyrLK(
        source,
        target,
        points,
        guesses,
        winSize=(window_px, window_px),
        maxLevel=2,
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
    )
    return np.asarray(moved, np.float32), np.asarray(found.ravel(), np.bool_)


def _measure_shake(
    background: NDArray[np.uint8], frame: NDArray[np.uint8], ignore: NDArray[np.bool_]
) -> Shift:
    """Measures a shift of the whole image in pixels, as when wind rocks the camera.

    It is zero unless most corners agree across the whole image, so a passing lorry does not count.
    """
    size = np.array(background.shape[::-1], np.float32)
    corners = cv2.goodFeaturesToTrack(
        background, MAX_CORNERS, 0.01, size[0] / 16, mask=(~ignore).view(np.uint8)
    )
    if corners is None:
        return 0.0, 0.0
    start = np.asarray(corners, np.float32).reshape(-1, 2)
    end, found = _optical_flow(background, frame, start, start.copy(), window_px=15)
    if found.sum() < 8:
        return 0.0, 0.0
    moves = (end - start)[found]
    typical = np.median(moves, axis=0)
    agreeing = start[found][np.linalg.norm(moves - typical, axis=1) < SHAKE_TOLERANCE_PX]
    if len(agreeing) < 0.5 * len(moves) or np.ptp(agreeing / size, axis=0).max() < 0.6:
        return 0.0, 0.0
    return float(typical[0]), float(typical[1])


def _shift_image(
    image: NDArray[np.float32], dx: int, dy: int, beneath: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Shifts the image by whole pixels, and fills the uncovered strips from `beneath`."""
    moved = beneath.copy()
    matrix = np.array([[1, 0, dx], [0, 1, dy]], np.float32)
    cv2.warpAffine(image, matrix, image.shape[::-1], moved, cv2.INTER_NEAREST, cv2.BORDER_TRANSPARENT)
    return moved
