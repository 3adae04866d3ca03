"""Turns finished tracklets into individuals: joins the broken ones, and drops the doubles."""

import math
from collections.abc import Sequence

from camera.labels import VEHICLES, Label, family, is_rider_and_ride
from camera.tracking.appearance import likeness
from camera.tracking.tracklet import Tracklet

MAX_GAP_S = 8.0
"""The longest that something may be hidden and come out as the same individual."""
MAX_ABSENCE_S = 1.5
"""The same, for something that left the picture. Any longer, and it may well be the next visitor."""
MAX_OVERLAP_S = 1.0


def find_individuals(tracklets: Sequence[Tracklet]) -> list[list[Tracklet]]:
    """Chains of tracklets, each in time order."""
    whole = [t for t in tracklets if not any(_belongs_to(t, other) for other in tracklets)]
    links = [(link_cost(a, b), a, b) for a in whole for b in whole if _may_follow(a, b)]
    successor: dict[Tracklet, Tracklet] = {}
    followers: set[Tracklet] = set()
    for cost, earlier, later in sorted(links, key=lambda link: link[0]):
        if cost < 1 and earlier not in successor and later not in followers:
            successor[earlier] = later
            followers.add(later)
    chains = [[tracklet] for tracklet in whole if tracklet not in followers]
    for chain in chains:
        while chain[-1] in successor:
            chain.append(successor[chain[-1]])
    return chains


def longest_gap_s(tracklet: Tracklet) -> float:
    """How long after its end something could still turn out to continue it."""
    return MAX_ABSENCE_S if tracklet.box_at(tracklet.end_s).touches_edge else MAX_GAP_S


def _belongs_to(part: Tracklet, whole: Tracklet) -> bool:
    """Whether it spent its life on or in the other: a second box, a shadow, a driver behind a windscreen."""
    if part is whole or part.start_s > whole.end_s or part.end_s < whole.start_s:
        return False
    is_driver = part.label == Label.PERSON and whole.label in VEHICLES
    if not is_driver:
        if _evidence(part) >= _evidence(whole):
            return False
        if is_rider_and_ride(part.label, whole.label) or (
            part.sure_detections >= 2 and part.label not in family(whole.label)
        ):
            return False
    margin = 0.0 if part.sure_detections else 0.25
    life = [sighting for sighting in part.path if sighting.at_s <= part.end_s]
    together = sum(
        whole.start_s - 0.5 <= s.at_s <= whole.end_s + 0.5
        and s.box.inside(whole.box_at(s.at_s).grown(margin)) > (0.8 if part.sure_detections >= 3 else 0.5)
        for s in life
    )
    return together > 0.7 * len(life)


def _evidence(tracklet: Tracklet) -> tuple[int, float]:
    return tracklet.sure_detections, tracklet.end_s - tracklet.start_s


def _may_follow(earlier: Tracklet, later: Tracklet) -> bool:
    if not (earlier.start_s < later.start_s and earlier.end_s < later.end_s):
        return False
    is_guess = min(earlier.sure_detections, later.sure_detections) < 2
    if later.label not in family(earlier.label) and not is_guess:
        return False
    gap_s = later.start_s - earlier.end_s
    has_left = earlier.box_at(earlier.end_s).touches_edge or later.path[0].box.touches_edge
    if has_left and earlier.label in VEHICLES:
        # Vehicles do not turn on the spot: what comes in where one went out is another.
        return abs(gap_s) <= MAX_OVERLAP_S and _heading_agrees(earlier, later)
    return -MAX_OVERLAP_S <= gap_s <= (MAX_ABSENCE_S if has_left else MAX_GAP_S)


def link_cost(earlier: Tracklet, later: Tracklet) -> float:
    """Under 1 when the later one begins about where the earlier was going, and looks like it."""
    gap_s = max(later.start_s - earlier.end_s, 0.0)
    last, first = earlier.box_at(min(earlier.end_s, later.start_s)), later.path[0].box
    size = max(last.size, later.box_at(later.start_s + 0.5).size, 1e-3)
    vx, vy = _velocity(earlier, earlier.end_s - 1, earlier.end_s)
    coasted = last.shifted(vx * gap_s, vy * gap_s)
    # A person may have stopped behind the obstacle or gone on; traffic goes on.
    guesses = [coasted] if earlier.label in VEHICLES else [coasted, last]
    miss = min(math.hypot(*guess.offset_to(first)) for guess in guesses) / size
    cost = miss / (1.0 + 0.4 * min(gap_s, 3.0)) + 0.3 * gap_s / MAX_GAP_S
    if earlier.appearance is not None and later.appearance is not None:
        cost += (2.5 + gap_s) * max(0.85 - likeness(earlier.appearance, later.appearance), 0.0)
    if later.label not in family(earlier.label):
        cost += 0.5
    return cost


def _heading_agrees(earlier: Tracklet, later: Tracklet) -> bool:
    ax, ay = _velocity(earlier, earlier.end_s - 1, earlier.end_s)
    bx, by = _velocity(later, later.start_s, later.start_s + 1)
    return ax * bx + ay * by > 0


def _velocity(tracklet: Tracklet, from_s: float, to_s: float) -> tuple[float, float]:
    from_s, to_s = max(from_s, tracklet.path[0].at_s), min(to_s, tracklet.path[-1].at_s)
    if to_s <= from_s:
        return 0.0, 0.0
    (x0, y0), (x1, y1) = tracklet.box_at(from_s).centre, tracklet.box_at(to_s).centre
    return (x1 - x0) / (to_s - from_s), (y1 - y0) / (to_s - from_s)
