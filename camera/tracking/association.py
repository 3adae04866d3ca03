"""Associates motion blobs and detections with tracklets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from camera.motion import SHADOW_TRANSPARENCY, Blob, MotionResult, Shift, measure_shifts
from camera.tracking.tracklet import ColourSignature, Tracklet, colour_similarity
from camera.types import EDGE_MARGIN, LIVING, Box, Label, family, is_rider_pair

TRUST_DETECTION_S = 1.2
"""For this long a detected box is preferred to a blob, which includes shadows and neighbours."""
JITTER_PX = 0.25
IN_MOTION_SHARE = 0.1
"""An object is in motion if this share of its box is, whatever the optical flow says."""
ADVANCE_SHARE = 0.2
"""An object has advanced each time it moves by this share of its size."""

Assignments = dict[Tracklet, Blob | None]


def follow_motion(
    tracklets: Sequence[Tracklet], before: MotionResult, now: MotionResult, at_s: float, elapsed_s: float
) -> tuple[list[Blob], list[Tracklet]]:
    """Moves the tracklets to the next frame by motion alone.

    Returns the moving blobs that match no tracklet, and the tracklets that are only fragments of another.
    """
    origins = {tracklet: tracklet.box.shifted(*now.shake) for tracklet in tracklets}
    shifts = _shift(tracklets, before, now, elapsed_s)
    assigned = {tracklet: _blob_under(tracklet, now.blobs) for tracklet in shifts}
    fragments = [t for t in assigned if any(_is_part_of(t, other, assigned) for other in assigned)]
    for tracklet, own_blob in assigned.items():
        shift = shifts[tracklet]
        if own_blob and own_blob.is_moving:
            is_alone = all(o is tracklet or o in fragments or assigned[o] is not own_blob for o in assigned)
            if is_alone and _fits(tracklet, own_blob, at_s):
                tracklet.box = own_blob.box
                shift = shift or origins[tracklet].offset_to(own_blob.box)
            else:
                tracklet.box = _extend_to_edge(origins[tracklet], tracklet.box, own_blob.box)
        _record_move(tracklet, shift, now, at_s, elapsed_s)
    unexplained = [
        blob
        for blob in now.blobs
        if blob.is_moving
        and blob not in assigned.values()
        and not any(blob.box.fraction_inside(t.box.expanded(0.1)) > 0.6 for t in tracklets)
    ]
    return unexplained, fragments


def _shift(
    tracklets: Sequence[Tracklet], before: MotionResult, now: MotionResult, elapsed_s: float
) -> dict[Tracklet, Shift | None]:
    """Moves each box by its optical flow, or else by its velocity. Returns the flow of the visible ones."""
    guesses = {t: (t.velocity[0] * elapsed_s, t.velocity[1] * elapsed_s) for t in tracklets}
    visible = [t for t in tracklets if not any(_is_behind(t, other) for other in tracklets)]
    measured = measure_shifts(before, now, [t.box for t in visible], [guesses[t] for t in visible])
    shifts = dict(zip(visible, measured, strict=True))
    for tracklet in tracklets:
        tracklet.box = tracklet.box.shifted(*(shifts.get(tracklet) or guesses[tracklet])).shifted(*now.shake)
    return shifts


def _is_behind(tracklet: Tracklet, other: Tracklet) -> bool:
    """Whether the motion in the tracklet's box belongs to the other object."""
    if tracklet is other or not tracklet.is_labelled or is_rider_pair(tracklet.label, other.label):
        return False
    if tracklet.is_leaving_rest and not tracklet.has_moved:
        return (other.has_moved or other.is_confirmed) and tracklet.box.overlap(other.box) > 0.1
    was_missed = other.is_labelled and other.detected_s > tracklet.detected_s
    return was_missed and tracklet.box.fraction_inside(other.box.expanded(0.15)) > 0.3


def _blob_under(tracklet: Tracklet, blobs: Sequence[Blob]) -> Blob | None:
    """Returns the blob that the tracklet lies on."""
    search_box = tracklet.box.expanded(0.25)
    near = (blob for blob in blobs if blob.box.overlap(search_box) > 0.3)
    return max(near, key=lambda blob: blob.box.iou(search_box) * (2 if blob.is_moving else 1), default=None)


def _fits(tracklet: Tracklet, blob: Blob, at_s: float) -> bool:
    """Whether the blob is a better outline of the object than its current box."""
    if not tracklet.is_labelled:
        return True
    if at_s - tracklet.detected_s <= TRUST_DETECTION_S or (tracklet.sure_detections and not tracklet.misses):
        return False
    return 0.3 < blob.box.area / max(tracklet.box.clipped().area, 1e-6) < 3


def _extend_to_edge(origin: Box, moved: Box, blob: Box) -> Box:
    """Returns the moved box, keeping a side on the frame's edge while the object is still entering."""
    return Box(
        min(moved.left, max(blob.left, origin.left)) if origin.left < EDGE_MARGIN else moved.left,
        min(moved.top, max(blob.top, origin.top)) if origin.top < EDGE_MARGIN else moved.top,
        max(moved.right, min(blob.right, origin.right)) if origin.right > 1 - EDGE_MARGIN else moved.right,
        max(moved.bottom, min(blob.bottom, origin.bottom))
        if origin.bottom > 1 - EDGE_MARGIN
        else moved.bottom,
    )


def _is_part_of(tracklet: Tracklet, other: Tracklet, assigned: Assignments) -> bool:
    """Whether an unlabelled tracklet has merged into a stronger one, and is not just passing it."""
    own_blob = assigned[tracklet]
    if tracklet.is_labelled or own_blob is None or own_blob is not assigned[other]:
        return False
    if _strength(tracklet) >= _strength(other):
        return False
    apart = math.dist(tracklet.velocity, other.velocity)
    return not tracklet.has_moved or apart < 0.5 * math.hypot(*tracklet.velocity)


def _strength(tracklet: Tracklet) -> tuple[bool, bool, float, float]:
    return tracklet.is_labelled, tracklet.has_moved, -tracklet.start_s, tracklet.box.area


def _is_solid_motion(box: Box, now: MotionResult) -> bool:
    return now.moving_share(box) > 0 and now.transparency(box) < SHADOW_TRANSPARENCY


def _record_move(
    tracklet: Tracklet, shift: Shift | None, now: MotionResult, at_s: float, elapsed_s: float
) -> None:
    """Updates the tracklet's velocity, displacement, times and path after a move."""
    height, width = now.gray.shape
    dx, dy = shift or (0.0, 0.0)
    blend = 1 - math.exp(-elapsed_s / (0.3 if shift else 0.6))
    vx, vy = tracklet.velocity
    tracklet.velocity = (vx + (dx / elapsed_s - vx) * blend, vy + (dy / elapsed_s - vy) * blend)
    if math.hypot(dx * width, dy * height) > JITTER_PX and _is_solid_motion(tracklet.box, now):
        tracklet.displacement.add(dx, dy)
        if tracklet.displacement.has_advanced(ADVANCE_SHARE * tracklet.box.size):
            tracklet.moved_s = tracklet.end_s = at_s
    if now.moving_share(tracklet.box) > IN_MOTION_SHARE:
        tracklet.in_motion_s = at_s
    if tracklet.box.clipped().area > 0.2 * tracklet.box.area and now.has_object(tracklet.box):
        tracklet.present_s = at_s
    tracklet.record_position(at_s)


@dataclass(frozen=True, eq=False)
class FrameDetection:
    """A detection of a tracked kind of object, in the coordinates of the whole frame."""

    label: Label
    score: float
    box: Box
    is_sure: bool
    appearance: ColourSignature


def drop_redundant(detections: Sequence[FrameDetection]) -> list[FrameDetection]:
    """Drops boxes that mostly cover likelier ones of the same family, such as a third box on a couple."""
    kept: list[FrameDetection] = []
    for detection in sorted(detections, key=lambda detection: -detection.score):
        related = (other for other in kept if other.label in family(detection.label))
        if sum(detection.box.fraction_inside(other.box) for other in related) < (
            0.8 if detection.is_sure else 0.5
        ):
            kept.append(detection)
    return kept


def match_detections(
    tracklets: Sequence[Tracklet], detections: Sequence[FrameDetection]
) -> dict[FrameDetection, Tracklet]:
    """Pairs detections with tracklets. Sure detections go first, and labelled tracklets before others."""
    pairs: dict[FrameDetection, Tracklet] = {}
    for is_sure, is_labelled, affinity in (
        (True, True, _affinity),
        (False, True, _affinity),
        (True, True, _affinity_after_jump),
        (True, False, _affinity),
        (False, False, _affinity),
    ):
        rows = [t for t in tracklets if t.is_labelled == is_labelled and t not in pairs.values()]
        columns = [c for c in detections if c.is_sure == is_sure and c not in pairs]
        if rows and columns:
            affinities = np.array([[affinity(t, c) for c in columns] for t in rows])
            for row, column in zip(*linear_sum_assignment(affinities, maximize=True), strict=True):
                if affinities[row, column] > 0:
                    pairs[columns[column]] = rows[row]
    return pairs


def _affinity_after_jump(tracklet: Tracklet, detection: FrameDetection) -> float:
    """Scores a pair after a fall or a dash, which is too fast for optical flow.

    The tracklet vanishes away from the frame's edge, and a similar object is detected nearby.
    """
    if tracklet.label not in LIVING or detection.label not in tracklet.possible_labels:
        return 0.0
    if tracklet.box.touches_edge or tracklet.misses > 2 or tracklet.appearance is None:
        return 0.0
    if colour_similarity(tracklet.appearance, detection.appearance) < 0.55:
        return 0.0
    return tracklet.box.expanded(0.6).iou(detection.box.expanded(0.6))


def _affinity(tracklet: Tracklet, detection: FrameDetection) -> float:
    """Scores a pair. It is above zero if the pair is plausible."""
    box = tracklet.box.clipped()
    iou = box.iou(detection.box)
    if (
        tracklet.is_labelled
        and tracklet.label != Label.UNKNOWN
        and detection.label not in tracklet.possible_labels
    ):
        # The detector may change an object's label, but a rider never matches their bicycle.
        return 0.0 if is_rider_pair(tracklet.label, detection.label) else max(iou - 0.6, 0.0)
    if tracklet.is_labelled and detection.label not in family(tracklet.label):
        # A dog at its owner's feet must not match the owner's tracklet.
        return max(iou - 0.25, 0.0)
    if not detection.is_sure:
        return iou if iou > 0.35 else 0.0
    # Margins allow for a thin or fast object being a little off, and overlap for a half-hidden one.
    nearness = max(box.expanded(0.3).iou(detection.box.expanded(0.3)), 0.3 * box.overlap(detection.box))
    if nearness < 0.15:
        return 0.0
    if tracklet.appearance is None:
        return nearness
    return nearness * colour_similarity(tracklet.appearance, detection.appearance) ** 3
