"""Carries tracklets from one frame to the next on motion alone, between the detector's looks."""

import math
from collections.abc import Sequence

from camera.motion import Blob, Motion
from camera.motion.flow import Shift, measure_shifts
from camera.tracking.tracklet import Tracklet

TRUST_DETECTION_S = 1.2
"""For this long a detected box beats a blob, which takes in shadows and neighbours."""
JITTER_PX = 0.25
ADVANCE = 0.2
"""A thing has got somewhere each time it covers this share of its size."""


def follow(
    tracklets: Sequence[Tracklet], before: Motion, now: Motion, at_s: float, elapsed_s: float
) -> tuple[list[Blob], list[Tracklet]]:
    """Moves the tracklets. Returns the moving blobs that none explains, and those that are parts of another."""
    guesses = [(t.velocity[0] * elapsed_s, t.velocity[1] * elapsed_s) for t in tracklets]
    shifts = measure_shifts(before, now, [t.box for t in tracklets], guesses)
    origins = [tracklet.box for tracklet in tracklets]
    for tracklet, shift, guess in zip(tracklets, shifts, guesses, strict=True):
        tracklet.box = tracklet.box.shifted(*(shift or guess))
    homes = {tracklet: _home(tracklet, now.blobs) for tracklet in tracklets}
    parts = [t for t in tracklets if any(_is_part_of(t, other, homes) for other in tracklets)]
    for tracklet, shift, origin in zip(tracklets, shifts, origins, strict=True):
        home = homes[tracklet]
        is_alone = not any(homes[o] is home and o is not tracklet and o not in parts for o in tracklets)
        if home and home.is_moving and is_alone and _fits(tracklet, home, at_s):
            tracklet.box = home.box
            shift = shift or origin.offset_to(home.box)
        _account(tracklet, shift, now, at_s, elapsed_s)
    claimed = list(homes.values())
    unexplained = [
        blob
        for blob in now.blobs
        if blob.is_moving
        and blob not in claimed
        and not any(blob.box.inside(t.box.grown(0.1)) > 0.6 for t in tracklets)
    ]
    return unexplained, parts


def _home(tracklet: Tracklet, blobs: Sequence[Blob]) -> Blob | None:
    """The blob that the tracklet lies on."""
    reach = tracklet.box.grown(0.25)
    near = (blob for blob in blobs if blob.box.overlap(reach) > 0.3)
    return max(near, key=lambda blob: blob.box.iou(reach) * (2 if blob.is_moving else 1), default=None)


def _fits(tracklet: Tracklet, blob: Blob, at_s: float) -> bool:
    """Whether the blob is a better outline of the thing than the box that it has."""
    if not tracklet.is_named:
        return True
    if at_s - tracklet.detected_s <= TRUST_DETECTION_S:
        return False
    return 0.3 < blob.box.area / max(tracklet.box.clipped().area, 1e-6) < 3


def _is_part_of(tracklet: Tracklet, other: Tracklet, homes: dict[Tracklet, Blob | None]) -> bool:
    """A nameless scrap that has run into a better-founded neighbour, and is not just passing it."""
    if (
        tracklet is other
        or tracklet.is_named
        or homes[tracklet] is None
        or homes[tracklet] is not homes[other]
    ):
        return False
    if _standing(tracklet) >= _standing(other):
        return False
    apart = math.dist(tracklet.velocity, other.velocity)
    return not tracklet.travels or apart < 0.5 * math.hypot(*tracklet.velocity)


def _standing(tracklet: Tracklet) -> tuple[bool, bool, float, float]:
    return tracklet.is_named, tracklet.travels, -tracklet.start_s, tracklet.box.area


def _account(tracklet: Tracklet, shift: Shift | None, now: Motion, at_s: float, elapsed_s: float) -> None:
    height, width = now.gray.shape
    dx, dy = shift or (0.0, 0.0)
    blend = 1 - math.exp(-elapsed_s / (0.2 if shift else 0.5))
    vx, vy = tracklet.velocity
    tracklet.velocity = (vx + (dx / elapsed_s - vx) * blend, vy + (dy / elapsed_s - vy) * blend)
    if math.hypot(dx * width, dy * height) > JITTER_PX and now.moving_share(tracklet.box) > 0:
        tracklet.odometer.add(dx, dy)
        if tracklet.odometer.has_advanced(ADVANCE * tracklet.box.size):
            tracklet.moved_s = tracklet.end_s = at_s
    if now.foreground_share(tracklet.box) > 0.1 and tracklet.box.clipped().area > 0.2 * tracklet.box.area:
        tracklet.present_s = at_s
    tracklet.record_position(at_s)
