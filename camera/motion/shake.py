"""Measures a shift of the whole picture, as when wind rocks the camera."""

import cv2
import numpy as np
from numpy.typing import NDArray

from camera.motion.flow import Shift, follow_points

MAX_CORNERS = 60
AGREE_PX = 0.8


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
