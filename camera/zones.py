"""Applies a layout: finds zone visits and line crossings, and blacks out masks.

An object's position is the middle of the bottom of its box, where it meets the ground.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray

from camera.layout import Area, Line, Point
from camera.types import Box, LineCrossing, TrackPoint, ZoneVisit

MIN_ABSENCE_S = 1.0
"""A shorter absence does not end a visit, because an object on a zone's border flickers in and out."""
MIN_LINE_DISTANCE = 0.1
"""How far past a line an object must get, in its own sizes, so that standing on the line counts nothing."""


def _ground_point(box: Box) -> Point:
    return box.centre[0], box.bottom


def stands_in(area: Area, box: Box) -> bool:
    return (
        cv2.pointPolygonTest(np.array(area.corners, np.float32), _ground_point(box), measureDist=False) >= 0
    )


def find_zone_visits(path: Sequence[TrackPoint], zones: Sequence[Area]) -> tuple[ZoneVisit, ...]:
    visits = (visit for zone in zones for visit in _visits(path, zone) if visit.end_s > visit.start_s)
    return tuple(sorted(visits, key=lambda visit: visit.start_s))


def find_crossings(path: Sequence[TrackPoint], lines: Sequence[Line]) -> tuple[LineCrossing, ...]:
    crossings = (crossing for line in lines for crossing in _crossings(path, line))
    return tuple(sorted(crossings, key=lambda crossing: crossing.at_s))


def _visits(path: Sequence[TrackPoint], zone: Area) -> Iterator[ZoneVisit]:
    visit: ZoneVisit | None = None
    for point in path:
        if stands_in(zone, point.box):
            visit = ZoneVisit(zone.name, visit.start_s if visit else point.at_s, point.at_s)
        elif visit and point.at_s - visit.end_s > MIN_ABSENCE_S:
            yield visit
            visit = None
    if visit:
        yield visit


def _crossings(path: Sequence[TrackPoint], line: Line) -> Iterator[LineCrossing]:
    side = 0.0
    passage: tuple[float, float] | None = None
    for before, now in zip((*path[:1], *path), path, strict=False):
        (was_along, was_off), (along, off) = _relative_to(line, before.box), _relative_to(line, now.box)
        if (was_off > 0) != (off > 0):
            share = was_off / (was_off - off)
            passage = before.at_s + share * (now.at_s - before.at_s), was_along + share * (along - was_along)
        if abs(off) >= MIN_LINE_DISTANCE * now.box.size:
            # Going around the end of the line is not a crossing.
            if side * off < 0 and passage and 0 <= passage[1] <= 1:
                yield LineCrossing(line.name, passage[0], "in" if off > 0 else "out")
            side = off


def _relative_to(line: Line, box: Box) -> tuple[float, float]:
    """Returns how far along the line the object is, from 0 to 1, and how far it is to the right of it."""
    (x0, y0), (x1, y1), (x, y) = line.start, line.end, _ground_point(box)
    dx, dy, length = x1 - x0, y1 - y0, math.dist(line.start, line.end)
    return ((x - x0) * dx + (y - y0) * dy) / length**2, ((y - y0) * dx - (x - x0) * dy) / length


@lru_cache(maxsize=32)
def covered_pixels(areas: tuple[Area, ...], height: int, width: int) -> NDArray[np.bool_]:
    """Returns a mask that is true wherever an area touches a pixel. The array is shared and read-only."""
    canvas = np.zeros((height, width), np.uint8)
    for area in areas:
        outline = np.rint(np.array(area.corners) * (width, height) - 0.5).astype(np.int32)
        # One at a time, or overlaps would cancel out.
        cv2.fillPoly(canvas, [outline], 1)
    covered = canvas.view(np.bool_)
    covered.flags.writeable = False
    return covered


def black_out(pixels: NDArray[np.uint8], areas: tuple[Area, ...]) -> NDArray[np.uint8]:
    """Blacks the areas out of an upright RGB or grey image, in place, and returns it."""
    if areas:
        pixels[covered_pixels(areas, *pixels.shape[:2])] = 0
    return pixels
