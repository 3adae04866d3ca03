"""Selects the best views of each tracked object."""

import math
from collections.abc import Sequence
from itertools import pairwise

from camera.tracking.tracklet import Tracklet
from camera.types import ObjectView

MAX_VIEWS = 8


def select_views(views: Sequence[ObjectView], most: int, least_gap_s: float = 0.0) -> list[ObjectView]:
    """Drops the poorer of the two views closest in time until few enough remain. The best always stays."""
    kept = sorted(views, key=lambda view: view.at_s)
    while len(kept) > 1:
        earlier, later = min(pairwise(kept), key=lambda pair: pair[1].at_s - pair[0].at_s)
        if len(kept) <= most and later.at_s - earlier.at_s >= least_gap_s:
            break
        poorer = min(later, earlier, key=lambda view: view.quality)
        kept = [view for view in kept if view is not poorer]
    return kept


def view_quality(tracklet: Tracklet, neighbours: Sequence[Tracklet], at_s: float) -> float:
    """A good view is large, whole, unobstructed, steady, and one that the detector was sure of."""
    box = tracklet.box.clipped()
    hidden = max(
        (box.fraction_inside(other.box) for other in neighbours if other is not tracklet), default=0.0
    )
    certainty = tracklet.scores[-1] ** 2 if tracklet.detected_s == at_s else 0.6
    steadiness = 1 / (1 + math.hypot(*tracklet.velocity))
    return box.size * certainty * steadiness * (0.5 if box.touches_edge else 1.0) * (1 - hidden / 2)
