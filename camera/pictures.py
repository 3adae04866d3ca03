"""Takes crops and snapshots, and picks the few that are worth keeping."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import cv2
import numpy as np
from numpy.typing import NDArray

from camera.activity import Picture
from camera.box import Box

Rgb = NDArray[np.uint8]

FRAME_SIDE_PX = 1280
CROP_SIDE_PX = 512
CROP_MARGIN = 0.15
LEAST_CROP_PX = 40
JPEG_QUALITY = 88


@dataclass(frozen=True, slots=True)
class View:
    """One thing at one moment."""

    quality: float
    frame: Picture
    crop: Picture

    @property
    def at_s(self) -> float:
        return self.frame.at_s


def surround(box: Box, shape: tuple[int, ...], margin: float) -> Box:
    """A square of pixels around the box, slid into the picture, or as near square as fits."""
    height, width = shape[:2]
    side = max(max(box.width * width, box.height * height) * (1 + 2 * margin), LEAST_CROP_PX)
    return window_at(box, min(side / width, 1.0), min(side / height, 1.0))


def window_at(box: Box, width: float, height: float) -> Box:
    """A window of that size within the picture, as nearly centred on the box as it can be."""
    x, y = box.centre
    left, top = min(max(x - width / 2, 0.0), 1 - width), min(max(y - height / 2, 0.0), 1 - height)
    return Box(left, top, left + width, top + height)


def cut(rgb: Rgb, region: Box) -> Rgb:
    return np.ascontiguousarray(rgb[region.pixels(rgb.shape)])


def snapshot(rgb: Rgb, at_s: float) -> Picture:
    return Picture(at_s, _jpeg(rgb, FRAME_SIDE_PX))


def close_up(rgb: Rgb, box: Box, at_s: float) -> Picture:
    return Picture(at_s, _jpeg(cut(rgb, surround(box, rgb.shape, CROP_MARGIN)), CROP_SIDE_PX))


def thin(views: Sequence[View], most: int, least_gap_s: float = 0.0) -> list[View]:
    """Drops the poorer of the two views closest in time until few enough remain. The best always stays."""
    kept = sorted(views, key=lambda view: view.at_s)
    while len(kept) > 1:
        earlier, later = min(pairwise(kept), key=lambda pair: pair[1].at_s - pair[0].at_s)
        if len(kept) <= most and later.at_s - earlier.at_s >= least_gap_s:
            break
        poorer = min(later, earlier, key=lambda view: view.quality)
        kept = [view for view in kept if view is not poorer]
    return kept


def _jpeg(rgb: Rgb, longest_px: int) -> bytes:
    height, width = rgb.shape[:2]
    scale = min(longest_px / max(height, width), 1.0)
    size = (max(round(width * scale), 1), max(round(height * scale), 1))
    bgr = cv2.cvtColor(cv2.resize(rgb, size, interpolation=cv2.INTER_AREA), cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1].tobytes()
