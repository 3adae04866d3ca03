"""Dates the presence of a creature that fidgeted in one place, too faint to detect, and then walked off."""

from dataclasses import dataclass

from camera.box import Box
from camera.motion import Motion
from camera.tracking.tracklet import Tracklet

LONGEST_PAUSE_S = 5.0
DEPARTURE_S = 3.0
"""The gap that a departure leaves in the scene has been absorbed by then."""
MAX_STIRRINGS = 48


@dataclass(slots=True)
class Stirring:
    box: Box
    since_s: float
    at_s: float


class Stirrings:
    def __init__(self) -> None:
        self._recent: list[Stirring] = []

    def watch(self, tracklet: Tracklet, motion: Motion, at_s: float) -> None:
        if not tracklet.travels and not tracklet.is_confirmed:
            if motion.moving_share(tracklet.box) > 0:
                self._add(tracklet.box, at_s)
        elif tracklet.rested_since_s is None and at_s - tracklet.start_s <= DEPARTURE_S:
            birthplace = tracklet.path[0].box
            if _has_left_a_gap(tracklet, birthplace, motion) and (stirring := self._find(birthplace, at_s)):
                tracklet.rested_since_s = stirring.since_s

    def _add(self, box: Box, at_s: float) -> None:
        if stirring := self._find(box, at_s):
            stirring.at_s = at_s
        else:
            self._recent = [*self._recent[1 - MAX_STIRRINGS :], Stirring(box, at_s, at_s)]

    def _find(self, box: Box, at_s: float) -> Stirring | None:
        """The oldest stirring at that place that has not died down."""
        place = box.grown(0.5)
        return next(
            (s for s in self._recent if at_s - s.at_s <= LONGEST_PAUSE_S and s.box.shared_area(place)), None
        )


def _has_left_a_gap(tracklet: Tracklet, birthplace: Box, motion: Motion) -> bool:
    """A still patch where it began shows that it had been part of the scene, and did not just come out."""
    return not birthplace.touches_edge and any(
        not blob.is_moving
        and blob.box.shared_area(birthplace.grown(0.5))
        and not blob.box.shared_area(tracklet.box)
        and blob.box.area > 0.1 * tracklet.box.area
        for blob in motion.blobs
    )
