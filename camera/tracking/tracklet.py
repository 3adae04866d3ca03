"""A tracklet: one unbroken track of one object, with the evidence about what it is."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from camera.types import LIVING, Box, Label, ObjectView, TrackPoint, family, top_label

Signature = NDArray[np.float32]

BANDS = 3
LEVELS = 4

PATH_STEP_S = 0.19
LEAD_IN_S = 2.0

# MERGED
# A cheap signature of a thing's colours, to keep individuals apart when their paths cross.


def colour_signature(rgb: NDArray[np.uint8], box: Box) -> Signature:
    """Colour histograms of the top, middle and bottom of the box, less its sides, which are mostly scene."""
    core = Box(box.left + box.width / 5, box.top, box.right - box.width / 5, box.bottom)
    patch = cv2.resize(rgb[core.pixels(rgb.shape)], (12, 12 * BANDS), interpolation=cv2.INTER_AREA)
    # Square roots spread out the dark colours that most coats have.
    levels = np.sqrt(patch.reshape(BANDS, -1, 3) / np.float32(255)) * (LEVELS - 1)
    weights = np.maximum(1 - np.abs(levels[..., None] - np.arange(LEVELS)), 0)
    counts = np.einsum("bpi,bpj,bpk->bijk", weights[:, :, 0], weights[:, :, 1], weights[:, :, 2])
    return np.asarray(counts.ravel() / counts.sum(), np.float32)


def colour_similarity(first: Signature, second: Signature) -> float:
    """The share of their colours that two signatures have in common, from 0 to 1."""
    return float(np.minimum(first, second).sum())


# MERGED
# Tells travel from trembling.


@dataclass(slots=True)
class Displacement:
    """Sums a thing's measured shifts. Leaves and flickers go to and fro; objects get somewhere."""

    x: float = 0.0
    y: float = 0.0
    reach: float = 0.0
    """The farthest that it has been from where it began."""
    length: float = 0.0
    steps: int = 0
    _marker: tuple[float, float] = (0.0, 0.0)

    def add(self, dx: float, dy: float) -> None:
        self.x += dx
        self.y += dy
        self.length += math.hypot(dx, dy)
        self.steps += 1
        self.reach = max(self.reach, math.hypot(self.x, self.y))

    def has_advanced(self, distance: float) -> bool:
        """Whether it is that far from where this was last true."""
        if math.dist(self._marker, (self.x, self.y)) < distance:
            return False
        self._marker = (self.x, self.y)
        return True

    @property
    def straightness(self) -> float:
        return self.reach / self.length if self.length else 0.0


# MERGED
# One unbroken stretch of following one thing, and the evidence about what it is.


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
    odometer: Displacement = field(default_factory=Displacement)
    path: list[TrackPoint] = field(default_factory=list)
    views: list[ObjectView] = field(default_factory=list)
    appearance: Signature | None = None

    votes: defaultdict[Label, float] = field(default_factory=lambda: defaultdict(float))
    scores: list[float] = field(default_factory=list)
    sure_detections: int = 0
    solid_detections: int = 0
    """Sure detections of it standing out from the empty scene, which a statue never does."""
    detected_s: float = -math.inf
    first_detected_box: Box | None = None
    standing: TrackPoint | None = None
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
        return cls(box, at_s, at_s, at_s, at_s, path=[TrackPoint(at_s, box)])

    def sequel(self, at_s: float) -> "Tracklet":
        """The same thing followed on from now, with all that is known of it but none of its past."""
        return replace(
            self,
            start_s=at_s,
            rested_since_s=at_s,
            path=[TrackPoint(at_s, self.box.clipped())],
            views=[],
            votes=self.votes.copy(),
            scores=self.scores[-3:],
        )

    @property
    def label(self) -> Label:
        return top_label(self.votes)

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
            self.path.append(TrackPoint(at_s, self.box.clipped()))

    def record_detection(self, label: Label, score: float, box: Box, is_sure: bool, at_s: float) -> None:
        if is_sure and not self.is_named and not self.travels:
            # What trembled here long before may have been a leaf that the newcomer has walked past.
            self.path = [s for s in self.path if s.at_s >= at_s - LEAD_IN_S] or [TrackPoint(at_s, box)]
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
                self.standing = TrackPoint(at_s, box)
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
