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

ColourSignature = NDArray[np.float32]

BANDS, LEVELS = 3, 4
"""A colour signature has this many horizontal bands, and this many levels of each colour."""

PATH_STEP_S = 0.19
"""The shortest time between two points of a path."""
LEAD_IN_S = 2.0
"""How much of its earlier path a stationary blob keeps when an object is first detected on it."""


def colour_signature(rgb: NDArray[np.uint8], box: Box) -> ColourSignature:
    """Returns colour histograms of the top, middle and bottom of the box, to tell objects apart.

    The sides of the box are left out, because they are mostly background.
    """
    core = Box(box.left + box.width / 5, box.top, box.right - box.width / 5, box.bottom)
    patch = cv2.resize(rgb[core.pixels(rgb.shape)], (12, 12 * BANDS), interpolation=cv2.INTER_AREA)
    # Square roots spread out the dark colours that most coats have.
    levels = np.sqrt(patch.reshape(BANDS, -1, 3) / np.float32(255)) * (LEVELS - 1)
    weights = np.maximum(1 - np.abs(levels[..., None] - np.arange(LEVELS)), 0)
    counts = np.einsum("bpi,bpj,bpk->bijk", weights[:, :, 0], weights[:, :, 1], weights[:, :, 2])
    return np.asarray(counts.ravel() / counts.sum(), np.float32)


def colour_similarity(first: ColourSignature, second: ColourSignature) -> float:
    """Returns the share of colours that two signatures have in common, from 0 to 1."""
    return float(np.minimum(first, second).sum())


@dataclass(slots=True)
class Displacement:
    """Sums an object's measured shifts, to tell travel from the back-and-forth of leaves and flicker."""

    x: float = 0.0
    y: float = 0.0
    max_distance: float = 0.0
    """The farthest that it has been from its start."""
    length: float = 0.0
    steps: int = 0
    _marker: tuple[float, float] = (0.0, 0.0)

    def add(self, dx: float, dy: float) -> None:
        self.x += dx
        self.y += dy
        self.length += math.hypot(dx, dy)
        self.steps += 1
        self.max_distance = max(self.max_distance, math.hypot(self.x, self.y))

    def has_advanced(self, distance: float) -> bool:
        """Whether it is `distance` away from where this last returned True."""
        if math.dist(self._marker, (self.x, self.y)) < distance:
            return False
        self._marker = (self.x, self.y)
        return True

    @property
    def straightness(self) -> float:
        return self.max_distance / self.length if self.length else 0.0


@dataclass(eq=False)
class Tracklet:
    box: Box
    start_s: float
    end_s: float
    """When it was last detected or last advanced."""
    moved_s: float
    """When it last advanced."""
    present_s: float
    """When its box last held any foreground object."""
    in_motion_s: float = -math.inf
    """When much of its box was last in motion."""
    rested_since_s: float | None = None
    """Since when it had been stationary at the place where tracking began, if that is known."""
    velocity: tuple[float, float] = (0.0, 0.0)
    displacement: Displacement = field(default_factory=Displacement)
    path: list[TrackPoint] = field(default_factory=list)
    views: list[ObjectView] = field(default_factory=list)
    appearance: ColourSignature | None = None

    votes: defaultdict[Label, float] = field(default_factory=lambda: defaultdict(float))
    scores: list[float] = field(default_factory=list)
    sure_detections: int = 0
    foreground_detections: int = 0
    """Sure detections in which it differed from the background, which a statue never does."""
    detected_s: float = -math.inf
    first_detected_box: Box | None = None
    parked_at: TrackPoint | None = None
    """For a vehicle: where and when it was first detected at its current position."""
    detected_travel: float = 0.0
    """How far it has moved between detections, in its own sizes. A passer-by cannot affect this."""
    num_zooms: int = 0
    misses: int = 0

    classifications: list[Mapping[Label, float]] = field(default_factory=list)
    """The crop classifier's results."""
    classified_s: float = -math.inf
    is_classified: bool = False
    """Whether those results give it a label."""
    is_detected_moving: bool = False

    @classmethod
    def starting_at(cls, box: Box, at_s: float) -> "Tracklet":
        return cls(box, at_s, at_s, at_s, at_s, path=[TrackPoint(at_s, box)])

    def continuation(self, at_s: float) -> "Tracklet":
        """Returns a tracklet that continues this one from `at_s`, with its evidence but not its path."""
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
        """The labels that a detection of it may have. At first, people and animals are often confused."""
        return LIVING if self.label in LIVING and self.sure_detections < 3 else family(self.label)

    @property
    def is_leaving_rest(self) -> bool:
        """Whether it began as a stationary object, and is not yet confirmed to have moved."""
        return self.rested_since_s is not None and not self.is_confirmed

    @property
    def is_labelled(self) -> bool:
        return self.sure_detections > 0 or self.is_classified

    @property
    def is_confirmed(self) -> bool:
        """Whether it is known to be an object that moved. Later classifier results can undo this."""
        return self.is_detected_moving or self.is_classified

    @property
    def has_moved(self) -> bool:
        """Whether it has moved about its own size, or far across the frame, in a fairly straight line."""
        far = min(max(0.8 * self.box.size, 0.03), 0.15)
        return (
            self.displacement.steps >= 3
            and self.displacement.max_distance >= far
            and self.displacement.straightness >= 0.5
        )

    def box_at(self, at_s: float) -> Box:
        index = bisect_left(self.path, at_s, key=lambda point: point.at_s)
        return min(self.path[max(index - 1, 0) : index + 1], key=lambda s: abs(s.at_s - at_s)).box

    def record_position(self, at_s: float) -> None:
        if at_s - self.path[-1].at_s >= PATH_STEP_S:
            self.path.append(TrackPoint(at_s, self.box.clipped()))

    def record_detection(self, label: Label, score: float, box: Box, is_sure: bool, at_s: float) -> None:
        if is_sure and not self.is_labelled and not self.has_moved:
            # Earlier motion here may have been a leaf that the object has now walked past.
            self.path = [s for s in self.path if s.at_s >= at_s - LEAD_IN_S] or [TrackPoint(at_s, box)]
            self.start_s = self.path[0].at_s
        self.votes[label] += vote_weight(is_sure)
        self.scores.append(score)
        self.sure_detections += is_sure
        self.misses = 0
        self.box = box
        self.detected_s = self.end_s = self.present_s = at_s
        if self.label not in LIVING:
            if self.parked_at and _is_same_place(self.parked_at.box, box):
                # It has not moved, so the flow measured since then was a passer-by or a beam of light.
                self.moved_s = min(self.moved_s, self.parked_at.at_s)
            else:
                self.parked_at = TrackPoint(at_s, box)
        first = self.first_detected_box = self.first_detected_box or box
        # An object that comes straight at the camera only grows.
        growth = abs(math.log(box.size / first.size))
        travel = math.hypot(*first.offset_to(box)) / min(box.size, first.size)
        self.detected_travel = max(self.detected_travel, travel, growth)

    def record_appearance(self, seen: ColourSignature) -> None:
        self.appearance = seen if self.appearance is None else self.appearance * 0.75 + seen * 0.25

    def update_confirmation(self) -> None:
        self.is_detected_moving = self.is_detected_moving or self._is_detected_and_moved()

    def _is_detected_and_moved(self) -> bool:
        if self.sure_detections < 1 or len(self.scores) < 2:
            return False
        if self.label in LIVING:
            # People and animals count even in one place, if they fidget or differ from the background.
            has_fidgeted = self.displacement.length >= 0.15 * self.box.size or self.displacement.steps >= 6
            return (
                self.has_moved
                or (has_fidgeted and self.sure_detections >= 2)
                or self.foreground_detections >= 3
            )
        return self.detected_travel >= 0.3 and self.displacement.max_distance >= 0.2 * self.box.size


def vote_weight(is_sure: bool) -> float:
    return 1.0 if is_sure else 0.25


def _is_same_place(earlier: Box, later: Box) -> bool:
    """Whether a vehicle has stayed put. An obstacle moves one side of its box, and driving moves all."""
    if earlier.touches_edge or later.touches_edge:
        return earlier.iou(later) > 0.8
    scaled = min(abs(later.width / earlier.width - 1), abs(later.height / earlier.height - 1))
    return math.hypot(*earlier.offset_to(later)) < 0.1 * earlier.size and scaled < 0.1
