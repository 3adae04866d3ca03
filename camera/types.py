"""The values that this package passes around: boxes, labels, events and reports."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

EDGE_MARGIN = 0.01
"""A side this close to the edge of the picture is on it."""

HEARTBEAT_S = 2.0

# MERGED
# What watching a camera yields. Times are seconds on the source's clock.


@dataclass(frozen=True, slots=True)
class Snapshot:
    at_s: float
    jpeg: bytes


@dataclass(frozen=True, slots=True)
class ObjectView:
    """One thing at one moment."""

    quality: float
    frame: Snapshot
    crop: Snapshot

    @property
    def at_s(self) -> float:
        return self.frame.at_s


# MERGED
# A rectangle in a picture, in fractions of its width and height.


@dataclass(frozen=True, slots=True)
class Box:
    """Relative coordinates survive a change of resolution: (0, 0) is top left, (1, 1) bottom right."""

    left: float
    top: float
    right: float
    bottom: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def area(self) -> float:
        return self.width * self.height

    @property
    def size(self) -> float:
        """The side of a square of the same area: the yardstick for how far a thing has gone."""
        return math.sqrt(self.area)

    @property
    def touches_edge(self) -> bool:
        """Whether the picture may have cut off part of what the box holds."""
        return min(self.left, self.top, 1 - self.right, 1 - self.bottom) < EDGE_MARGIN

    @property
    def centre(self) -> tuple[float, float]:
        return (self.left + self.right) / 2, (self.top + self.bottom) / 2

    def offset_to(self, other: "Box") -> tuple[float, float]:
        """How far the other box has moved as a whole. One edge moving alone is growth, and counts as zero."""
        return (
            _agreed(other.left - self.left, other.right - self.right),
            _agreed(other.top - self.top, other.bottom - self.bottom),
        )

    def intersection_area(self, other: "Box") -> float:
        width = min(self.right, other.right) - max(self.left, other.left)
        height = min(self.bottom, other.bottom) - max(self.top, other.top)
        return max(width, 0.0) * max(height, 0.0)

    def iou(self, other: "Box") -> float:
        shared = self.intersection_area(other)
        return shared / (self.area + other.area - shared) if shared else 0.0

    def fraction_inside(self, other: "Box") -> float:
        """The share of this box that lies within the other."""
        return self.intersection_area(other) / self.area if self.area else 0.0

    def overlap(self, other: "Box") -> float:
        """The share of the smaller box that lies within the larger."""
        return max(self.fraction_inside(other), other.fraction_inside(self))

    def union(self, other: "Box") -> "Box":
        return Box(
            min(self.left, other.left),
            min(self.top, other.top),
            max(self.right, other.right),
            max(self.bottom, other.bottom),
        )

    def shifted(self, dx: float, dy: float) -> "Box":
        return Box(self.left + dx, self.top + dy, self.right + dx, self.bottom + dy)

    def expanded(self, share: float) -> "Box":
        """With a margin of `share` of its size on every side."""
        dx, dy = self.width * share, self.height * share
        return Box(self.left - dx, self.top - dy, self.right + dx, self.bottom + dy)

    def clipped(self) -> "Box":
        """The part that is in the picture."""
        return Box(*(min(max(edge, 0.0), 1.0) for edge in (self.left, self.top, self.right, self.bottom)))

    def from_region(self, region: "Box") -> "Box":
        """Where this box, found in a crop of `region`, lies in the whole picture."""
        return Box(
            region.left + self.left * region.width,
            region.top + self.top * region.height,
            region.left + self.right * region.width,
            region.top + self.bottom * region.height,
        )

    def pixels(self, shape: tuple[int, ...]) -> tuple[slice, slice]:
        """Rows and columns that index this box in an image of that shape; never empty."""
        height, width = shape[:2]
        top = min(max(round(self.top * height), 0), height - 1)
        left = min(max(round(self.left * width), 0), width - 1)
        bottom, right = round(self.bottom * height), round(self.right * width)
        return slice(top, max(bottom, top + 1)), slice(left, max(right, left + 1))


def _agreed(first: float, second: float) -> float:
    return min(first, second, key=abs) if first * second > 0 else 0.0


FULL_FRAME = Box(0.0, 0.0, 1.0, 1.0)

# MERGED
# The kinds of thing that Gatepost tracks.


class Label(StrEnum):
    PERSON = "person"
    CAR = "car"
    TRUCK = "truck"
    BUS = "bus"
    BICYCLE = "bicycle"
    MOTORCYCLE = "motorcycle"
    DOG = "dog"
    CAT = "cat"
    BIRD = "bird"
    ANIMAL = "animal"
    UNKNOWN = "unknown"
    """Something that moved like an object and could not be named."""


VEHICLES = frozenset({Label.CAR, Label.TRUCK, Label.BUS})
TWO_WHEELERS = frozenset({Label.BICYCLE, Label.MOTORCYCLE})
ANIMALS = frozenset({Label.DOG, Label.CAT, Label.BIRD, Label.ANIMAL})
LIVING = ANIMALS | {Label.PERSON}


def family(label: Label) -> frozenset[Label]:
    """The labels that models confuse with this one, itself included."""
    return next((kind for kind in (VEHICLES, TWO_WHEELERS, ANIMALS) if label in kind), frozenset({label}))


def is_rider_pair(first: Label, second: Label) -> bool:
    """Two things that rightly share one place."""
    return Label.PERSON in (first, second) and bool({first, second} & TWO_WHEELERS)


def top_label(votes: Mapping[Label, float]) -> Label:
    """The most voted label of the most voted family."""

    def standing(label: Label) -> tuple[float, float]:
        return sum(votes.get(kin, 0.0) for kin in family(label)), votes[label]

    return max(votes, key=standing, default=Label.UNKNOWN)


@dataclass(frozen=True, slots=True)
class TrackPoint:
    at_s: float
    box: Box


@dataclass(frozen=True, slots=True)
class ZoneVisit:
    """One spell in a zone."""

    zone: str
    start_s: float
    end_s: float


@dataclass(frozen=True, slots=True)
class LineCrossing:
    line: str
    at_s: float
    direction: Literal["in", "out"]


@dataclass(frozen=True, slots=True)
class TrackedObject:
    """One individual that moved."""

    label: Label
    confidence: float
    start_s: float
    end_s: float
    path: tuple[TrackPoint, ...]
    crops: tuple[Snapshot, ...]
    """A few close views, the clearest first."""
    stays: tuple[ZoneVisit, ...] = ()
    crossings: tuple[LineCrossing, ...] = ()


@dataclass(frozen=True, slots=True)
class DetectedEvent:
    """One stretch of activity on one camera."""

    start_s: float
    end_s: float
    tracks: tuple[TrackedObject, ...]
    frames: tuple[Snapshot, ...]
    """A few whole frames. The first shows the activity best, and is its snapshot."""


# MERGED
# What the recorder and perception tell the server. Each names its camera by key.


@dataclass(frozen=True, slots=True)
class ConnectionReport:
    """From the recorder, every heartbeat and at each change."""

    camera: str
    at_s: float
    is_online: bool
    received_until_s: float | None
    """The time of the newest packet, if any has come since the recorder started."""
    error: str | None = None
    """Why it is offline, in one line that holds no password."""
    recording_error: str | None = None
    """Why nothing is being written, such as a full disk. Watching goes on."""


@dataclass(frozen=True, slots=True)
class AnalysisReport:
    """From perception, every heartbeat while frames come. It says what was seen between the two times."""

    camera: str
    since_s: float
    until_s: float
    state: Literal["clear", "frozen", "covered", "unanalysed"]
    """A fault takes a while to be sure of, so its first report reaches back over time reported clear."""
    decoding: Literal["all", "keyframes"]
    error: str | None = None
    """Why it is unanalysed, or which fallback is in use."""
    is_overloaded: bool = False
    """The machine has lately been too slow for this camera, so frames or stretches of time are skipped."""


@dataclass(frozen=True, slots=True)
class EventReport:
    """A camera has at most one open event. A report replaces it or opens one, and a final one closes it."""

    camera: str
    event: DetectedEvent
    is_final: bool


CameraReport = ConnectionReport | AnalysisReport | EventReport
