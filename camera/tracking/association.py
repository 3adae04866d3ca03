"""Associates motion blobs and detections with tracklets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from camera.motion import SEE_THROUGH, Blob, MotionResult, Shift, measure_shifts
from camera.tracking.tracklet import Signature, Tracklet, colour_similarity
from camera.types import EDGE_MARGIN, LIVING, Box, Label, family, is_rider_pair

TRUST_DETECTION_S = 1.2
"""For this long a detected box beats a blob, which takes in shadows and neighbours."""
JITTER_PX = 0.25
BUSY = 0.1
"""With this share of its box in motion a thing is up to something, wherever the flow says that it went."""
ADVANCE = 0.2
"""A thing has got somewhere each time it covers this share of its size."""

Homes = dict[Tracklet, Blob | None]

# MERGED
# Carries tracklets from one frame to the next on motion alone, between the detector's looks.


def follow(
    tracklets: Sequence[Tracklet], before: MotionResult, now: MotionResult, at_s: float, elapsed_s: float
) -> tuple[list[Blob], list[Tracklet]]:
    """Moves the tracklets. Returns the moving blobs that none explains, and the tracklets that are scraps."""
    origins = {tracklet: tracklet.box.shifted(*now.shake) for tracklet in tracklets}
    shifts = _shift(tracklets, before, now, elapsed_s)
    homes = {tracklet: _home(tracklet, now.blobs) for tracklet in shifts}
    scraps = [t for t in homes if any(_is_part_of(t, other, homes) for other in homes)]
    for tracklet, home in homes.items():
        shift = shifts[tracklet]
        if home and home.is_moving:
            is_alone = all(o is tracklet or o in scraps or homes[o] is not home for o in homes)
            if is_alone and _fits(tracklet, home, at_s):
                tracklet.box = home.box
                shift = shift or origins[tracklet].offset_to(home.box)
            else:
                tracklet.box = _emerging(origins[tracklet], tracklet.box, home.box)
        _account(tracklet, shift, now, at_s, elapsed_s)
    unexplained = [
        blob
        for blob in now.blobs
        if blob.is_moving
        and blob not in homes.values()
        and not any(blob.box.fraction_inside(t.box.expanded(0.1)) > 0.6 for t in tracklets)
    ]
    return unexplained, scraps


def _shift(
    tracklets: Sequence[Tracklet], before: MotionResult, now: MotionResult, elapsed_s: float
) -> dict[Tracklet, Shift | None]:
    """Moves each box by its flow, or else by its speed. Returns the flow of those that are not hidden."""
    guesses = {t: (t.velocity[0] * elapsed_s, t.velocity[1] * elapsed_s) for t in tracklets}
    visible = [t for t in tracklets if not any(_is_behind(t, other) for other in tracklets)]
    measured = measure_shifts(before, now, [t.box for t in visible], [guesses[t] for t in visible])
    shifts = dict(zip(visible, measured, strict=True))
    for tracklet in tracklets:
        tracklet.box = tracklet.box.shifted(*(shifts.get(tracklet) or guesses[tracklet])).shifted(*now.shake)
    return shifts


def _is_behind(tracklet: Tracklet, other: Tracklet) -> bool:
    """Whether the motion in its place is the other's."""
    if tracklet is other or not tracklet.is_named or is_rider_pair(tracklet.label, other.label):
        return False
    if tracklet.is_waking and not tracklet.travels:
        return (other.travels or other.is_confirmed) and tracklet.box.overlap(other.box) > 0.1
    is_overlooked = other.is_named and other.detected_s > tracklet.detected_s
    return is_overlooked and tracklet.box.fraction_inside(other.box.expanded(0.15)) > 0.3


def _home(tracklet: Tracklet, blobs: Sequence[Blob]) -> Blob | None:
    """The blob that the tracklet lies on."""
    reach = tracklet.box.expanded(0.25)
    near = (blob for blob in blobs if blob.box.overlap(reach) > 0.3)
    return max(near, key=lambda blob: blob.box.iou(reach) * (2 if blob.is_moving else 1), default=None)


def _fits(tracklet: Tracklet, blob: Blob, at_s: float) -> bool:
    """Whether the blob is a better outline of the thing than the box that it has."""
    if not tracklet.is_named:
        return True
    if at_s - tracklet.detected_s <= TRUST_DETECTION_S or (tracklet.sure_detections and not tracklet.misses):
        return False
    return 0.3 < blob.box.area / max(tracklet.box.clipped().area, 1e-6) < 3


def _emerging(origin: Box, moved: Box, blob: Box) -> Box:
    """More of a thing comes into view as it enters, so a side that was on the picture's edge stays behind."""
    return Box(
        min(moved.left, max(blob.left, origin.left)) if origin.left < EDGE_MARGIN else moved.left,
        min(moved.top, max(blob.top, origin.top)) if origin.top < EDGE_MARGIN else moved.top,
        max(moved.right, min(blob.right, origin.right)) if origin.right > 1 - EDGE_MARGIN else moved.right,
        max(moved.bottom, min(blob.bottom, origin.bottom))
        if origin.bottom > 1 - EDGE_MARGIN
        else moved.bottom,
    )


def _is_part_of(tracklet: Tracklet, other: Tracklet, homes: Homes) -> bool:
    """A nameless scrap that has run into a better-founded neighbour, and is not just passing it."""
    home = homes[tracklet]
    if tracklet.is_named or home is None or home is not homes[other]:
        return False
    if _standing(tracklet) >= _standing(other):
        return False
    apart = math.dist(tracklet.velocity, other.velocity)
    return not tracklet.travels or apart < 0.5 * math.hypot(*tracklet.velocity)


def _standing(tracklet: Tracklet) -> tuple[bool, bool, float, float]:
    return tracklet.is_named, tracklet.travels, -tracklet.start_s, tracklet.box.area


def _is_solid_motion(box: Box, now: MotionResult) -> bool:
    return now.moving_share(box) > 0 and now.transparency(box) < SEE_THROUGH


def _account(
    tracklet: Tracklet, shift: Shift | None, now: MotionResult, at_s: float, elapsed_s: float
) -> None:
    height, width = now.gray.shape
    dx, dy = shift or (0.0, 0.0)
    blend = 1 - math.exp(-elapsed_s / (0.3 if shift else 0.6))
    vx, vy = tracklet.velocity
    tracklet.velocity = (vx + (dx / elapsed_s - vx) * blend, vy + (dy / elapsed_s - vy) * blend)
    if math.hypot(dx * width, dy * height) > JITTER_PX and _is_solid_motion(tracklet.box, now):
        tracklet.odometer.add(dx, dy)
        if tracklet.odometer.has_advanced(ADVANCE * tracklet.box.size):
            tracklet.moved_s = tracklet.end_s = at_s
    if now.moving_share(tracklet.box) > BUSY:
        tracklet.busy_s = at_s
    if tracklet.box.clipped().area > 0.2 * tracklet.box.area and now.holds_something(tracklet.box):
        tracklet.present_s = at_s
    tracklet.record_position(at_s)


# MERGED
# Decides which detection belongs to which tracklet.


@dataclass(frozen=True, eq=False)
class FrameDetection:
    """A detection of something that Gatepost tracks, placed in the whole picture."""

    label: Label
    score: float
    box: Box
    is_sure: bool
    appearance: Signature


def without_echoes(candidates: Sequence[FrameDetection]) -> list[FrameDetection]:
    """Drops boxes that mostly cover what likelier ones of their kind do, as a third box across a couple."""
    kept: list[FrameDetection] = []
    for candidate in sorted(candidates, key=lambda candidate: -candidate.score):
        kin = (other for other in kept if other.label in family(candidate.label))
        if sum(candidate.box.fraction_inside(other.box) for other in kin) < (
            0.8 if candidate.is_sure else 0.5
        ):
            kept.append(candidate)
    return kept


def match(
    tracklets: Sequence[Tracklet], candidates: Sequence[FrameDetection]
) -> dict[FrameDetection, Tracklet]:
    """Sure detections choose first, and named tracklets before nameless ones."""
    pairs: dict[FrameDetection, Tracklet] = {}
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


def _affinity_after_a_lurch(tracklet: Tracklet, candidate: FrameDetection) -> float:
    """A fall or a dash outruns the flow: someone vanishes in mid-picture, and their like turns up nearby."""
    if tracklet.label not in LIVING or candidate.label not in tracklet.possible_labels:
        return 0.0
    if tracklet.box.touches_edge or tracklet.misses > 2 or tracklet.appearance is None:
        return 0.0
    if colour_similarity(tracklet.appearance, candidate.appearance) < 0.55:
        return 0.0
    return tracklet.box.expanded(0.6).iou(candidate.box.expanded(0.6))


def _affinity(tracklet: Tracklet, candidate: FrameDetection) -> float:
    """Above zero for a plausible pair."""
    box = tracklet.box.clipped()
    iou = box.iou(candidate.box)
    if (
        tracklet.is_named
        and tracklet.label != Label.UNKNOWN
        and candidate.label not in tracklet.possible_labels
    ):
        # The detector does change its mind about a thing, but a rider is not their bicycle.
        return 0.0 if is_rider_pair(tracklet.label, candidate.label) else max(iou - 0.6, 0.0)
    if tracklet.is_named and candidate.label not in family(tracklet.label):
        # A dog at its owner's feet is not a second thought about its owner.
        return max(iou - 0.25, 0.0)
    if not candidate.is_sure:
        return iou if iou > 0.35 else 0.0
    # Margins forgive a thin or fast thing for being a little off; overlap forgives a half-hidden one.
    nearness = max(box.expanded(0.3).iou(candidate.box.expanded(0.3)), 0.3 * box.overlap(candidate.box))
    if nearness < 0.15:
        return 0.0
    if tracklet.appearance is None:
        return nearness
    return nearness * colour_similarity(tracklet.appearance, candidate.appearance) ** 3
