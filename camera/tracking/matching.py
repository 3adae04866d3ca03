"""Decides which detection belongs to which tracklet."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from camera.box import Box
from camera.labels import LIVING, Label, family, is_rider_and_ride
from camera.tracking.appearance import Signature, likeness
from camera.tracking.tracklet import Tracklet


@dataclass(frozen=True, eq=False)
class Candidate:
    """A detection of something that Gatepost tracks, placed in the whole picture."""

    label: Label
    score: float
    box: Box
    is_sure: bool
    appearance: Signature


def without_echoes(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Drops boxes that mostly cover what likelier ones of their kind do, as a third box across a couple."""
    kept: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda candidate: -candidate.score):
        kin = (other for other in kept if other.label in family(candidate.label))
        if sum(candidate.box.inside(other.box) for other in kin) < (0.8 if candidate.is_sure else 0.5):
            kept.append(candidate)
    return kept


def match(tracklets: Sequence[Tracklet], candidates: Sequence[Candidate]) -> dict[Candidate, Tracklet]:
    """Sure detections choose first, and named tracklets before nameless ones."""
    pairs: dict[Candidate, Tracklet] = {}
    for is_sure, is_named, affinity in (
        (True, True, _affinity),
        (False, True, _affinity),
        (True, True, _affinity_after_a_lurch),
        (True, False, _affinity),
        (False, False, _affinity),
    ):
        rows = [t for t in tracklets if t.is_named == is_named and t not in pairs.values()]
        columns = [c for c in candidates if c.is_sure == is_sure and c not in pairs]
        if rows and columns:
            affinities = np.array([[affinity(t, c) for c in columns] for t in rows])
            for row, column in zip(*linear_sum_assignment(affinities, maximize=True), strict=True):
                if affinities[row, column] > 0:
                    pairs[columns[column]] = rows[row]
    return pairs


def _affinity_after_a_lurch(tracklet: Tracklet, candidate: Candidate) -> float:
    """A fall or a dash outruns the flow: someone vanishes in mid-picture, and their like turns up nearby."""
    if tracklet.label not in LIVING or candidate.label not in tracklet.possible_labels:
        return 0.0
    if tracklet.box.touches_edge or tracklet.misses > 2 or tracklet.appearance is None:
        return 0.0
    if likeness(tracklet.appearance, candidate.appearance) < 0.55:
        return 0.0
    return tracklet.box.grown(0.6).iou(candidate.box.grown(0.6))


def _affinity(tracklet: Tracklet, candidate: Candidate) -> float:
    """Above zero for a plausible pair."""
    box = tracklet.box.clipped()
    iou = box.iou(candidate.box)
    if (
        tracklet.is_named
        and tracklet.label != Label.UNKNOWN
        and candidate.label not in tracklet.possible_labels
    ):
        # The detector does change its mind about a thing, but a rider is not their bicycle.
        return 0.0 if is_rider_and_ride(tracklet.label, candidate.label) else max(iou - 0.6, 0.0)
    if tracklet.is_named and candidate.label not in family(tracklet.label):
        # A dog at its owner's feet is not a second thought about its owner.
        return max(iou - 0.25, 0.0)
    if not candidate.is_sure:
        return iou if iou > 0.35 else 0.0
    # Margins forgive a thin or fast thing for being a little off; overlap forgives a half-hidden one.
    nearness = max(box.grown(0.3).iou(candidate.box.grown(0.3)), 0.3 * box.overlap(candidate.box))
    if nearness < 0.15:
        return 0.0
    if tracklet.appearance is None:
        return nearness
    return nearness * likeness(tracklet.appearance, candidate.appearance) ** 3
