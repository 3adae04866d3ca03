"""One unbroken stretch of following one thing, and the evidence about what it is."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from camera.activity import Sighting
from camera.box import Box
from camera.labels import LIVING, Label, elect, family
from camera.pictures import View
from camera.tracking.appearance import Signature
from camera.tracking.odometer import Odometer

PATH_STEP_S = 0.19
LEAD_IN_S = 2.0


@dataclass(eq=False)
class Tracklet:
    box: Box
    start_s: float
    end_s: float
    """When it was last detected or last got somewhere."""
    moved_s: float
    """When it last got somewhere."""
    present_s: float
    """When the picture last held anything in its place."""
    busy_s: float = -math.inf
    """When much of it was last in motion."""
    rested_since_s: float | None = None
    """Since when it had been resting in the place where it was first followed, once that is known."""
    velocity: tuple[float, float] = (0.0, 0.0)
    odometer: Odometer = field(default_factory=Odometer)
    path: list[Sighting] = field(default_factory=list)
    views: list[View] = field(default_factory=list)
    appearance: Signature | None = None

    votes: defaultdict[Label, float] = field(default_factory=lambda: defaultdict(float))
    scores: list[float] = field(default_factory=list)
    sure_detections: int = 0
    solid_detections: int = 0
    """Sure detections of it standing out from the empty scene, which a statue never does."""
    detected_s: float = -math.inf
    first_detected_box: Box | None = None
    standing: Sighting | None = None
    """For a vehicle: where and when it was first detected in its present place."""
    detected_reach: float = 0.0
    """How far apart the detector has seen it, in its own sizes. A passer-by cannot drag this along."""
    close_looks: int = 0
    misses: int = 0

    opinions: list[Mapping[Label, float]] = field(default_factory=list)
    opinion_s: float = -math.inf
    is_vouched_for: bool = False
    is_detected_moving: bool = False

    @classmethod
    def appearing(cls, box: Box, at_s: float) -> "Tracklet":
        return cls(box, at_s, at_s, at_s, at_s, path=[Sighting(at_s, box)])

    def sequel(self, at_s: float) -> "Tracklet":
        """The same thing followed on from now, with all that is known of it but none of its past."""
        return replace(
            self,
            start_s=at_s,
            rested_since_s=at_s,
            path=[Sighting(at_s, self.box.clipped())],
            views=[],
            votes=self.votes.copy(),
            scores=self.scores[-3:],
        )

    @property
    def label(self) -> Label:
        return elect(self.votes)

    @property
    def possible_labels(self) -> frozenset[Label]:
        """What the detector may call it without meaning something else. Early on, creatures get mixed up."""
        return LIVING if self.label in LIVING and self.sure_detections < 3 else family(self.label)

    @property
    def is_waking(self) -> bool:
        """It was at rest, and has yet to show that it is no statue."""
        return self.rested_since_s is not None and not self.is_confirmed

    @property
    def is_named(self) -> bool:
        return self.sure_detections > 0 or self.is_vouched_for

    @property
    def is_confirmed(self) -> bool:
        """Whether it is known both to be something and to have moved. Opinions can be overturned."""
        return self.is_detected_moving or self.is_vouched_for

    @property
    def travels(self) -> bool:
        """Whether it has gone its own length, or a good way across the picture, without much dithering."""
        far = min(max(0.8 * self.box.size, 0.03), 0.15)
        return self.odometer.steps >= 3 and self.odometer.reach >= far and self.odometer.straightness >= 0.5

    def box_at(self, at_s: float) -> Box:
        index = bisect_left(self.path, at_s, key=lambda sighting: sighting.at_s)
        return min(self.path[max(index - 1, 0) : index + 1], key=lambda s: abs(s.at_s - at_s)).box

    def record_position(self, at_s: float) -> None:
        if at_s - self.path[-1].at_s >= PATH_STEP_S:
            self.path.append(Sighting(at_s, self.box.clipped()))

    def record_detection(self, label: Label, score: float, box: Box, is_sure: bool, at_s: float) -> None:
        if is_sure and not self.is_named and not self.travels:
            # What trembled here long before may have been a leaf that the newcomer has walked past.
            self.path = [s for s in self.path if s.at_s >= at_s - LEAD_IN_S] or [Sighting(at_s, box)]
            self.start_s = self.path[0].at_s
        self.votes[label] += vote(is_sure)
        self.scores.append(score)
        self.sure_detections += is_sure
        self.misses = 0
        self.box = box
        self.detected_s = self.end_s = self.present_s = at_s
        if self.label not in LIVING:
            if self.standing and _is_same_place(self.standing.box, box):
                # Whatever the flow has measured since was a passer-by or a beam of light.
                self.moved_s = min(self.moved_s, self.standing.at_s)
            else:
                self.standing = Sighting(at_s, box)
        first = self.first_detected_box = self.first_detected_box or box
        # Coming straight at the camera, a thing only grows.
        growth = abs(math.log(box.size / first.size))
        travel = math.hypot(*first.offset_to(box)) / min(box.size, first.size)
        self.detected_reach = max(self.detected_reach, travel, growth)

    def record_appearance(self, seen: Signature) -> None:
        self.appearance = seen if self.appearance is None else self.appearance * 0.75 + seen * 0.25

    def review(self) -> None:
        self.is_detected_moving = self.is_detected_moving or self._is_detected_and_moved()

    def _is_detected_and_moved(self) -> bool:
        if self.sure_detections < 1 or len(self.scores) < 2:
            return False
        if self.label in LIVING:
            # People and animals count even if they stay in one place, so long as they stir or have come.
            stirred = self.odometer.length >= 0.15 * self.box.size or self.odometer.steps >= 6
            return self.travels or (stirred and self.sure_detections >= 2) or self.solid_detections >= 3
        return self.detected_reach >= 0.3 and self.odometer.reach >= 0.2 * self.box.size


def vote(is_sure: bool) -> float:
    return 1.0 if is_sure else 0.25


def _is_same_place(earlier: Box, later: Box) -> bool:
    """Something in front of a vehicle cuts off one side of its box. Moving shifts or scales all of it."""
    if earlier.touches_edge or later.touches_edge:
        return earlier.iou(later) > 0.8
    scaled = min(abs(later.width / earlier.width - 1), abs(later.height / earlier.height - 1))
    return math.hypot(*earlier.offset_to(later)) < 0.1 * earlier.size and scaled < 0.1
