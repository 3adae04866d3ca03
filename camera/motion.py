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

# MERGED
# What changed in the picture, and where it went.


Levels = NDArray[np.float32]

CELL = 8
"""Light is estimated on cells of this many pixels a side."""
WINDOW_CELLS = 15
"""A change must fill half of a window this wide to count as light; anything smaller may be an object."""
BLACK_LEVEL = 16.0
"""Added before taking ratios, which are otherwise all noise in the dark."""
STEPS_PER_LOG = 200.0

Mask = NDArray[np.bool_]

MIN_PIXELS = 20
"""Anything smaller is a speck, and too small for any model to name."""
MAX_BLOBS = 48
BRIDGE = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (7, 7))

SEE_THROUGH = 0.6
"""Foreground this transparent is only light or shade."""
LEAST_GRAIN = 0.004
"""A surface with less fine detail than this, in log levels, is too plain to be recognised under a shadow."""

Shift = tuple[float, float]

POINTS_PER_BOX = 32
MIN_POINTS = 4
MAX_ROUND_TRIP_PX = 1.0

MAX_CORNERS = 60
AGREE_PX = 0.8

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

# MERGED
# Carries a change of exposure or lighting over to the background, so that it is not taken for motion.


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


# MERGED
# Groups changed pixels into blobs.


@dataclass(frozen=True, slots=True)
class Blob:
    box: Box
    is_moving: bool
    """False for something at rest, and for the gap that a departed thing leaves in the background."""


def find_blobs(foreground: Mask, stirred: Mask) -> list[Blob]:
    """The largest connected patches of foreground. Where part of one has `stirred` lately, that part."""
    if np.count_nonzero(foreground) < MIN_PIXELS:
        return []
    height, width = foreground.shape
    joined = cv2.morphologyEx(foreground.view(np.uint8), cv2.MORPH_CLOSE, BRIDGE)
    _, numbers, stats, _ = cv2.connectedComponentsWithStats(joined)
    blobs = []
    for number in 1 + np.argsort(-stats[1:, cv2.CC_STAT_AREA])[:MAX_BLOBS]:
        left, top, across, down, area = stats[number].tolist()
        window = np.s_[top : top + down, left : left + across]
        changed = (numbers[window] == number) & foreground[window]
        if np.count_nonzero(changed) < MIN_PIXELS:
            continue
        lively = changed & stirred[window]
        is_moving = bool(np.count_nonzero(lively) >= max(MIN_PIXELS // 2, 0.05 * area))
        if is_moving:
            x, y, across, down = cv2.boundingRect(lively.view(np.uint8))
            left, top = left + x, top + y
        blobs.append(
            Blob(Box(left / width, top / height, (left + across) / width, (top + down) / height), is_moving)
        )
    return blobs


# MERGED
# How one frame differs from the empty scene.


@dataclass(frozen=True)
class MotionResult:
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
        window = box.expanded(0.1).pixels(self.gray.shape)
        changed = self.foreground[window]
        return _grain(smooth(self.gray[window]))[changed], _grain(self.scene[window])[changed]


def smooth(gray: NDArray[np.uint8]) -> Levels:
    return np.asarray(cv2.GaussianBlur(gray.astype(np.float32), (5, 5), 1.0), np.float32)


def _grain(image: Levels) -> Levels:
    log = np.log(image + BLACK_LEVEL)
    return np.asarray(log - cv2.blur(log, (3, 3)), np.float32)


# MERGED
# Measures how far the contents of boxes moved between two frames, by optical flow.


def measure_shifts(
    before: MotionResult, after: MotionResult, boxes: Sequence[Box], guesses: Sequence[Shift]
) -> list[Shift | None]:
    """The median shift of each box's foreground less the camera's, or None where it could not be followed."""
    groups = [_foreground_points(before, box) for box in boxes]
    if before.gray.shape != after.gray.shape or not any(len(group) for group in groups):
        return [None] * len(boxes)
    size = np.array(after.gray.shape[::-1], np.float32)
    owners = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    start = np.concatenate(groups)
    expected = (np.array(guesses, np.float32)[owners] + np.array(after.shake, np.float32)) * size
    end, found = follow_points(before.gray, after.gray, start, start + expected)
    back, found_back = follow_points(after.gray, before.gray, end, end - expected)
    sound = found & found_back & (np.linalg.norm(back - start, axis=1) < MAX_ROUND_TRIP_PX)
    shifts: list[Shift | None] = []
    for number, group in enumerate(groups):
        moves = (end - start)[sound & (owners == number)]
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


def follow_points(
    source: NDArray[np.uint8],
    target: NDArray[np.uint8],
    points: NDArray[np.float32],
    guesses: NDArray[np.float32],
    window_px: int = 11,
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Where each point of `source` is in `target`, and whether it was found."""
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


# MERGED
# Measures a shift of the whole picture, as when wind rocks the camera.


def measure_shake(scene: NDArray[np.uint8], frame: NDArray[np.uint8], ignore: NDArray[np.bool_]) -> Shift:
    """In pixels. Zero unless most corners agree, all over the picture, which no passing lorry does."""
    size = np.array(scene.shape[::-1], np.float32)
    corners = cv2.goodFeaturesToTrack(scene, MAX_CORNERS, 0.01, size[0] / 16, mask=(~ignore).view(np.uint8))
    if corners is None:
        return 0.0, 0.0
    start = np.asarray(corners, np.float32).reshape(-1, 2)
    end, found = follow_points(scene, frame, start, start.copy(), window_px=15)
    if found.sum() < 8:
        return 0.0, 0.0
    moves = (end - start)[found]
    typical = np.median(moves, axis=0)
    agreeing = start[found][np.linalg.norm(moves - typical, axis=1) < AGREE_PX]
    if len(agreeing) < 0.5 * len(moves) or np.ptp(agreeing / size, axis=0).max() < 0.6:
        return 0.0, 0.0
    return float(typical[0]), float(typical[1])


def slide(image: NDArray[np.float32], dx: int, dy: int, beneath: NDArray[np.float32]) -> NDArray[np.float32]:
    """The image moved by whole pixels, with `beneath` showing in the strips that it uncovers."""
    moved = beneath.copy()
    matrix = np.array([[1, 0, dx], [0, 1, dy]], np.float32)
    cv2.warpAffine(image, matrix, image.shape[::-1], moved, cv2.INTER_NEAREST, cv2.BORDER_TRANSPARENT)
    return moved


# MERGED
# Learns the empty scene and how restless each pixel is, and reports what departs from it.


class MotionDetector:
    def __init__(self, unwatched: tuple[Area, ...] = ()) -> None:
        self._unwatched = unwatched
        nothing: Levels = np.zeros((0, 0), np.float32)
        self._scene = self._restlessness = self._last_residual = self._still_s = nothing
        self._misalignment_px = (0.0, 0.0)
        self._at_s = 0.0

    def compare(self, gray: NDArray[np.uint8], at_s: float, occupied: Sequence[Box] = ()) -> MotionResult:
        """Compares a frame with the scene, then learns from it everywhere but in the `occupied` boxes."""
        frame = smooth(gray)
        # A live clock can be set back.
        elapsed_s, self._at_s = max(at_s - self._at_s, 0.0), at_s
        if frame.shape != self._scene.shape:
            self._restlessness = np.zeros_like(frame)
            return self._start_anew(gray, frame)
        held = np.zeros(frame.shape, np.bool_)
        for box in occupied:
            held[box.expanded(0.1).pixels(frame.shape)] = True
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
        return MotionResult(gray, expected, foreground, moving, blobs, shake)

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

    def _start_anew(self, gray: NDArray[np.uint8], frame: Levels) -> MotionResult:
        self._scene, self._last_residual = frame, np.zeros_like(frame)
        self._still_s = np.full_like(frame, 2 * RECENT_S)
        self._misalignment_px = (0.0, 0.0)
        nothing = np.zeros(frame.shape, np.bool_)
        return MotionResult(gray, frame, nothing, nothing, [], is_upheaval=True)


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
