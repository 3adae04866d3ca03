"""Measures how far the contents of boxes moved between two frames, by optical flow."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from camera.box import Box
from camera.motion.change import Motion

Shift = tuple[float, float]

POINTS_PER_BOX = 32
MIN_POINTS = 4
MAX_ROUND_TRIP_PX = 1.0


def measure_shifts(
    before: Motion, after: Motion, boxes: Sequence[Box], guesses: Sequence[Shift]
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


def _foreground_points(motion: Motion, box: Box) -> NDArray[np.float32]:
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
