"""Decides when and where to run the detector, and runs it on that region."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import combinations

from camera.detection import Detector
from camera.layout import Area
from camera.snapshots import Rgb, centred_window, crop_image
from camera.tracking.association import FrameDetection
from camera.tracking.tracklet import Tracklet, colour_signature
from camera.types import FULL_FRAME, Box
from camera.zones import stands_in

CROWDED_S = 0.3
"""The detection interval while objects are close enough to be mixed up."""
UNCONFIRMED_S = 0.4
"""The detection interval while an object is not yet confirmed."""
MOVING_S = 0.8
"""The detection interval while confirmed objects move apart from each other."""
STILL_S = 2.0
"""The detection interval while confirmed objects stand still."""
MAX_INTERVAL_S = 4.0
"""Detection backs off to this interval while it finds nothing in the motion."""
STORM_MISSES, STORM_S = 12, 1.0
"""After this many empty detections, as in snow, even moving objects are detected only at this interval."""
ZOOM_INTERVAL_S = 0.5
"""The shortest interval between zoomed detections."""

REGION_SIZES = (1 / 4, 1 / 3, 1 / 2, 2 / 3)
"""The sizes that a region may have, as shares of the frame's sides."""
MIN_REGION_PX = 180
"""A region with fewer rows than this is only blur when it is enlarged for the detector."""
GRID = 24
"""Regions snap to a grid, so that a parked car gets the same box in each detection."""

REGION_MARGIN = 0.005
"""A box this close to a side of its region touches that side."""


class RegionSelector:
    def __init__(self) -> None:
        self._detected_s = -math.inf
        self._zoomed_s = -math.inf
        self._num_empty = 0

    def select(self, tracklets: Sequence[Tracklet], at_s: float, height_px: int) -> Box | None:
        """Returns the region that holds every object of interest, or None if no detection is due."""
        subjects = [t for t in tracklets if t.is_labelled or t.displacement.steps >= 2]
        if not subjects or at_s - self._detected_s < self._interval_s(subjects, at_s) - 1e-3:
            return None
        if at_s - self._detected_s > 2 * MAX_INTERVAL_S:
            self._num_empty = 0
        self._detected_s = at_s
        return _region_around(reduce(Box.union, (t.box.expanded(0.4).clipped() for t in subjects)), height_px)

    def select_zoom(
        self, tracklets: Sequence[Tracklet], region: Box, at_s: float, height_px: int
    ) -> Box | None:
        """Returns a much smaller region around a moving object that may have been too small in `region`."""
        missed = [
            tracklet
            for tracklet in tracklets
            if tracklet.has_moved and not tracklet.is_confirmed and tracklet.num_zooms < 4
        ]
        if not missed or at_s - self._zoomed_s < (2 * STORM_S if self._in_storm else ZOOM_INTERVAL_S):
            return None
        subject = min(missed, key=lambda tracklet: (tracklet.num_zooms, -tracklet.box.area))
        window = _region_around(subject.box.expanded(0.7).clipped(), height_px)
        if window.height > 0.6 * region.height:
            return None
        subject.num_zooms += 1
        self._zoomed_s = at_s
        return window

    def record_result(self, found_object: bool) -> None:
        self._num_empty = 0 if found_object else min(self._num_empty + 1, 16)

    @property
    def _in_storm(self) -> bool:
        return self._num_empty >= STORM_MISSES

    def _interval_s(self, subjects: Sequence[Tracklet], at_s: float) -> float:
        moving = [t for t in subjects if at_s - t.moved_s < 1 and (t.is_labelled or t.has_moved)]
        if not any(t.is_labelled for t in subjects) and self._in_storm:
            return STORM_S if moving else MAX_INTERVAL_S
        if any(a.box.expanded(0.5).intersection_area(b.box) for a, b in combinations(moving, 2)):
            return CROWDED_S
        if any(not t.is_confirmed and t.misses < 4 for t in moving):
            return UNCONFIRMED_S
        if moving or any(t.is_labelled and at_s - t.in_motion_s < 1 for t in subjects):
            return MOVING_S
        if any(t.is_labelled for t in subjects):
            return STILL_S if all(t.is_confirmed for t in subjects) else MOVING_S
        return min(UNCONFIRMED_S * 1.4**self._num_empty, MAX_INTERVAL_S)


def _region_around(box: Box, height_px: int) -> Box:
    for zoom in REGION_SIZES:
        if zoom >= max(box.width, box.height) + 1 / GRID and zoom * height_px >= MIN_REGION_PX:
            exact = centred_window(box, zoom, zoom)
            left, top = round(exact.left * GRID) / GRID, round(exact.top * GRID) / GRID
            return Box(left, top, left + zoom, top + zoom).clipped()
    return FULL_FRAME


def detect_region(detector: Detector, rgb: Rgb, region: Box, ignore: Sequence[Area]) -> list[FrameDetection]:
    """Runs the detector on part of a frame, and returns the objects to track, in frame coordinates."""
    detections = []
    for found in detector.detect(crop_image(rgb, region)):
        box = found.box.from_region(region)
        if found.label is None or box.area <= 0 or _is_cut_by(region, box):
            continue
        if not any(stands_in(area, box) for area in ignore):
            is_sure = found.score >= detector.sure_score
            detections.append(
                FrameDetection(found.label, found.score, box, is_sure, colour_signature(rgb, box))
            )
    return detections


def _is_cut_by(region: Box, box: Box) -> bool:
    """Whether the box touches a side of the region that is not a side of the frame."""
    return (
        (region.left > 0 and box.left < region.left + REGION_MARGIN)
        or (region.top > 0 and box.top < region.top + REGION_MARGIN)
        or (region.right < 1 - REGION_MARGIN and box.right > region.right - REGION_MARGIN)
        or (region.bottom < 1 - REGION_MARGIN and box.bottom > region.bottom - REGION_MARGIN)
    )
