"""Dates the presence of a creature that fidgeted in one place, too faint to detect, and then walked off."""

from dataclasses import dataclass

from camera.box import Box
from camera.motion import Motion
from camera.tracking.tracklet import Tracklet

LONGEST_PAUSE_S = 5.0
MAX_STIRRINGS = 64


@dataclass(frozen=True, slots=True)
class Stirring:
    box: Box
    since_s: float
    until_s: float


class Stirrings:
    def __init__(self) -> None:
        self._recent: list[Stirring] = []

    def add(self, scrap: Tracklet) -> None:
        """Notes a nameless tracklet that ended without going anywhere."""
        box = scrap.path[0].box
        stirring = Stirring(box, self._since_s(box, scrap.start_s), scrap.present_s)
        self._recent = [*self._recent[1 - MAX_STIRRINGS :], stirring]

    def check_departure(self, tracklet: Tracklet, motion: Motion) -> None:
        """Once a tracklet is clear of its birthplace, a gap in the scene there shows that it had been resting."""
        birth = tracklet.path[0]
        if tracklet.rested_since_s is not None or tracklet.box.shared_area(birth.box):
            return
        left_a_gap = not birth.box.touches_edge and motion.foreground_share(birth.box) > 0.15
        tracklet.rested_since_s = self._since_s(birth.box, birth.at_s) if left_a_gap else birth.at_s

    def _since_s(self, box: Box, at_s: float) -> float:
        place = box.grown(0.5)
        earlier = (
            s for s in self._recent if at_s - s.until_s <= LONGEST_PAUSE_S and s.box.shared_area(place)
        )
        return min([at_s, *(stirring.since_s for stirring in earlier)])
