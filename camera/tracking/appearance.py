"""A cheap signature of a thing's colours, to keep individuals apart when their paths cross."""

import cv2
import numpy as np
from numpy.typing import NDArray

from camera.box import Box

Signature = NDArray[np.float32]

BANDS = 3
LEVELS = 4


def signature(rgb: NDArray[np.uint8], box: Box) -> Signature:
    """Colour histograms of the top, middle and bottom of the box, less its sides, which are mostly scene."""
    core = Box(box.left + box.width / 5, box.top, box.right - box.width / 5, box.bottom)
    patch = cv2.resize(rgb[core.pixels(rgb.shape)], (12, 12 * BANDS), interpolation=cv2.INTER_AREA)
    # Square roots spread out the dark colours that most coats have.
    levels = np.sqrt(patch.reshape(BANDS, -1, 3) / np.float32(255)) * (LEVELS - 1)
    weights = np.maximum(1 - np.abs(levels[..., None] - np.arange(LEVELS)), 0)
    counts = np.einsum("bpi,bpj,bpk->bijk", weights[:, :, 0], weights[:, :, 1], weights[:, :, 2])
    return np.asarray(counts.ravel() / counts.sum(), np.float32)


def likeness(first: Signature, second: Signature) -> float:
    """The share of their colours that two signatures have in common, from 0 to 1."""
    return float(np.minimum(first, second).sum())
