"""Decides when and where to run the detector, and runs it on that region."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import combinations

from camera.detection import Detector
from camera.layout import Area
from camera.snapshots import Rgb, crop_image, window_at
from camera.tracking.association import FrameDetection
from camera.tracking.tracklet import Tracklet, colour_signature
from camera.types import FULL_FRAME, Box
from camera.zones import stands_in

CROWDED_S = 0.3
"""Seconds between looks while things are close enough to be mixed up,"""
UNSURE_S = 0.4
"""while something is not yet confirmed,"""
MOVING_S = 0.8
"""while confirmed things move in the clear,"""
STILL_S = 2.0
"""and while they stand."""
FRUITLESS_S = 4.0
"""Motion that keeps turning out to be nothing is looked at less and less, down to once in this long."""
STORM_LOOKS, STORM_S = 12, 1.0
"""After this many fruitless looks, even what travels is looked at only once in this long."""
CLOSE_LOOK_S = 0.5

ZOOMS = (1 / 4, 1 / 3, 1 / 2, 2 / 3)
LEAST_WINDOW_PX = 180
"""Enlarging fewer rows than this shows the detector only blur."""
GRID = 24
"""Windows snap to a grid, so that a parked car gets the same box from one look to the next."""

SLACK = 0.005

# MERGED
# Decides when the detector is worth running, and on which part of the picture.


class RegionSelector:
    def __init__(self) -> None:
        self._looked_s = -math.inf
        self._looked_close_s = -math.inf
        self._fruitless_looks = 0

    def choose_region(self, tracklets: Sequence[Tracklet], at_s: float, height_px: int) -> Box | None:
        """The window that holds everything of interest, if a look is due."""
        subjects = [t for t in tracklets if t.is_named or t.odometer.steps >= 2]
        if not subjects or at_s - self._looked_s < self._interval_s(subjects, at_s) - 1e-3:
            return None
        if at_s - self._looked_s > 2 * FRUITLESS_S:
            self._fruitless_looks = 0
        self._looked_s = at_s
        return _window(reduce(Box.union, (t.box.expanded(0.4).clipped() for t in subjects)), height_px)

    def choose_close_look(
        self, tracklets: Sequence[Tracklet], region: Box, at_s: float, height_px: int
    ) -> Box | None:
        """A much tighter window on something that travels, and may have been too small to see in `region`."""
        missed = [
            tracklet
            for tracklet in tracklets
            if tracklet.travels and not tracklet.is_confirmed and tracklet.close_looks < 4
        ]
        if not missed or at_s - self._looked_close_s < (2 * STORM_S if self._in_storm else CLOSE_LOOK_S):
            return None
        subject = min(missed, key=lambda tracklet: (tracklet.close_looks, -tracklet.box.area))
        window = _window(subject.box.expanded(0.7).clipped(), height_px)
        if window.height > 0.6 * region.height:
            return None
        subject.close_looks += 1
        self._looked_close_s = at_s
        return window

    def learn(self, found_something: bool) -> None:
        self._fruitless_looks = 0 if found_something else min(self._fruitless_looks + 1, 16)

    @property
    def _in_storm(self) -> bool:
        return self._fruitless_looks >= STORM_LOOKS

    def _interval_s(self, subjects: Sequence[Tracklet], at_s: float) -> float:
        moving = [t for t in subjects if at_s - t.moved_s < 1 and (t.is_named or t.travels)]
        if not any(t.is_named for t in subjects) and self._in_storm:
            return STORM_S if moving else FRUITLESS_S
        if any(a.box.expanded(0.5).intersection_area(b.box) for a, b in combinations(moving, 2)):
            return CROWDED_S
        if any(not t.is_confirmed and t.misses < 4 for t in moving):
            return UNSURE_S
        if moving or any(t.is_named and at_s - t.busy_s < 1 for t in subjects):
            return MOVING_S
        if any(t.is_named for t in subjects):
            return STILL_S if all(t.is_confirmed for t in subjects) else MOVING_S
        return min(UNSURE_S * 1.4**self._fruitless_looks, FRUITLESS_S)


def _window(box: Box, height_px: int) -> Box:
    for zoom in ZOOMS:
        if zoom >= max(box.width, box.height) + 1 / GRID and zoom * height_px >= LEAST_WINDOW_PX:
            exact = window_at(box, zoom, zoom)
            left, top = round(exact.left * GRID) / GRID, round(exact.top * GRID) / GRID
            return Box(left, top, left + zoom, top + zoom).clipped()
    return FULL_FRAME


# MERGED
# Points the detector at part of a frame, and places what it finds in the whole picture.


def detect_region(detector: Detector, rgb: Rgb, region: Box, ignore: Sequence[Area]) -> list[FrameDetection]:
    candidates = []
    for found in detector.detect(crop_image(rgb, region)):
        box = found.box.from_region(region)
        if found.label is None or box.area <= 0 or _is_cut_by(region, box):
            continue
        if not any(stands_in(area, box) for area in ignore):
            is_sure = found.score >= detector.sure_score
            candidates.append(
                FrameDetection(found.label, found.score, box, is_sure, colour_signature(rgb, box))
            )
    return candidates


def _is_cut_by(region: Box, box: Box) -> bool:
    """Whether the box runs into a side of the window that is not a side of the picture."""
    return (
        (region.left > 0 and box.left < region.left + SLACK)
        or (region.top > 0 and box.top < region.top + SLACK)
        or (region.right < 1 - SLACK and box.right > region.right - SLACK)
        or (region.bottom < 1 - SLACK and box.bottom > region.bottom - SLACK)
    )
