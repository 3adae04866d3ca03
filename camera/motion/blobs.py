"""Groups changed pixels into blobs."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from camera.box import Box

Mask = NDArray[np.bool_]

MIN_PIXELS = 20
"""Anything smaller is a speck, and too small for any model to name."""
MAX_BLOBS = 48
BRIDGE = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (7, 7))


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
