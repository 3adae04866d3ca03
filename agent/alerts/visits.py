"""Whether two tracks are one visit, or one false alarm twice. It is policy only.

To join two visitors would lose an alert, so a doubt keeps them apart.
"""

from datetime import datetime, timedelta

import numpy as np

from agent.results import Result
from camera.box import Box
from camera.labels import Label, family
from camera.tracking.appearance import likeness

LONGEST_GAP = timedelta(seconds=60)
CUT = timedelta(seconds=1)
"""A long event is stored in parts that follow each other this closely."""
ACROSS_CAMERAS, IN_ONE_VIEW, CLOSE = 0.5, 0.6, 0.8
"""Shares of colours in common."""
CONFIDENT = 0.7


class Look(Result):
    """Where a track was, and its colours."""

    label: Label
    confidence: float
    start: datetime
    end: datetime
    first: Box
    middle: Box
    last: Box
    colours: list[float]
    """Empty if it has no picture."""


def continues(earlier: Look, later: Look, *, is_same_camera: bool) -> bool:
    """On one camera, it must go on from where the other was lost. Whoever walked out may be anyone next."""
    gap = later.start - earlier.end
    if later.label not in family(earlier.label) or gap > LONGEST_GAP or later.end < earlier.start:
        return False
    if not is_same_camera:
        return _alike(earlier, later) >= ACROSS_CAMERAS
    if earlier.last.overlap(later.first) < 0.5:
        return False
    was_lost = not (earlier.last.touches_edge or later.first.touches_edge)
    return abs(gap) <= CUT or (was_lost and _alike(earlier, later) >= IN_ONE_VIEW)


def is_confident_person(look: Look) -> bool:
    return look.label is Label.PERSON and look.confidence >= CONFIDENT


def is_quieted_by(wrong: Look, new: Look) -> bool:
    if is_confident_person(new):
        return False
    return (
        new.label in family(wrong.label)
        and wrong.middle.iou(new.middle) >= 0.5
        and _alike(wrong, new) >= CLOSE
    )


def _alike(first: Look, second: Look) -> float:
    if not (first.colours and second.colours):
        return 0
    return likeness(np.array(first.colours, np.float32), np.array(second.colours, np.float32))
