"""Keeps the best views of each tracked object, for recognisers, descriptions and the event's snapshot."""

import math
from collections.abc import Sequence
from itertools import pairwise

from camera.snapshots import take_crop, take_snapshot
from camera.tracking.tracklet import Tracklet
from camera.types import ObjectView
from camera.video import Frame

MAX_VIEWS = 8
"""For each tracklet."""


def keep_best_views(seen: Sequence[Tracklet], frame: Frame) -> None:
    """Adds this frame's view to each tracklet, and drops the poorest view of any that has too many."""
    if not seen:
        return
    snapshot = take_snapshot(frame.rgb(), frame.at_s)
    for tracklet in dict.fromkeys(seen):
        crop = take_crop(frame.rgb(), tracklet.box.clipped(), frame.at_s)
        view = ObjectView(_quality(tracklet, seen, frame.at_s), snapshot, crop)
        tracklet.views = select_views([*tracklet.views, view], MAX_VIEWS)


def select_views(views: Sequence[ObjectView], max_views: int, min_gap_s: float = 0.0) -> list[ObjectView]:
    """Returns at most `max_views` views, in time order and at least `min_gap_s` apart.

    It repeatedly drops the poorer of the two views that are closest in time, so the best always stays.
    """
    kept = sorted(views, key=lambda view: view.at_s)
    while len(kept) > 1:
        earlier, later = min(pairwise(kept), key=lambda pair: pair[1].at_s - pair[0].at_s)
        if len(kept) <= max_views and later.at_s - earlier.at_s >= min_gap_s:
            break
        poorer = min(later, earlier, key=lambda view: view.quality)
        kept = [view for view in kept if view is not poorer]
    return kept


def _quality(tracklet: Tracklet, neighbours: Sequence[Tracklet], at_s: float) -> float:
    """Scores a view. A good one is large, whole, unobstructed, steady and confidently detected."""
    box = tracklet.box.clipped()
    hidden = max(
        (box.fraction_inside(other.box) for other in neighbours if other is not tracklet), default=0.0
    )
    certainty = tracklet.scores[-1] ** 2 if tracklet.detected_s == at_s else 0.6
    steadiness = 1 / (1 + math.hypot(*tracklet.velocity))
    return box.size * certainty * steadiness * (0.5 if box.touches_edge else 1.0) * (1 - hidden / 2)
