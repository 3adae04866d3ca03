"""The values that this package passes around: boxes, labels, events, and reports to the server.

A report names its camera by key, and its times are Unix seconds.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

EDGE_MARGIN = 0.01
"""A side of a box this close to the edge of the frame touches it."""

HEARTBEAT_S = 2.0
"""How often the state of each camera is reported to the server."""


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A JPEG of a frame or of a crop, and when it was taken."""

    at_s: float
    jpeg: bytes


@dataclass(frozen=True, slots=True)
class ObjectView:
    """One object at one moment: the whole frame, a crop, and a score for how well they show it."""

    quality: float
    frame: Snapshot
    crop: Snapshot

    @property
    def at_s(self) -> float:
        return self.frame.at_s


@dataclass(frozen=True, slots=True)
class Box:
    """A rectangle in fractions of the frame's size: (0, 0) is top left, and (1, 1) is bottom right."""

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
        """The side of a square with the same area. Distances that an object moves are measured in this."""
        return math.sqrt(self.area)

    @property
    def touches_edge(self) -> bool:
        """Whether the edge of the frame may have cut off part of the object."""
        return min(self.left, self.top, 1 - self.right, 1 - self.bottom) < EDGE_MARGIN

    @property
    def centre(self) -> tuple[float, float]:
        return (self.left + self.right) / 2, (self.top + self.bottom) / 2

    def offset_to(self, other: "Box") -> tuple[float, float]:
        """Returns how far the other box has moved as a whole. One side moving alone counts as zero."""
        return (
            _common_shift(other.left - self.left, other.right - self.right),
            _common_shift(other.top - self.top, other.bottom - self.bottom),
        )

    def intersection_area(self, other: "Box") -> float:
        width = min(self.right, other.right) - max(self.left, other.left)
        height = min(self.bottom, other.bottom) - max(self.top, other.top)
        return max(width, 0.0) * max(height, 0.0)

    def iou(self, other: "Box") -> float:
        shared = self.intersection_area(other)
        return shared / (self.area + other.area - shared) if shared else 0.0

    def fraction_inside(self, other: "Box") -> float:
        """Returns the share of this box that lies within the other."""
        return self.intersection_area(other) / self.area if self.area else 0.0

    def overlap(self, other: "Box") -> float:
        """Returns the share of the smaller box that lies within the larger."""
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
        """Returns the box with a margin of `share` of its size on every side."""
        dx, dy = self.width * share, self.height * share
        return Box(self.left - dx, self.top - dy, self.right + dx, self.bottom + dy)

    def clipped(self) -> "Box":
        """Returns the part that is inside the frame."""
        return Box(*(min(max(edge, 0.0), 1.0) for edge in (self.left, self.top, self.right, self.bottom)))

    def from_region(self, region: "Box") -> "Box":
        """Converts this box from the coordinates of a crop of `region` to those of the whole frame."""
        return Box(
            region.left + self.left * region.width,
            region.top + self.top * region.height,
            region.left + self.right * region.width,
            region.top + self.bottom * region.height,
        )

    def pixels(self, shape: tuple[int, ...]) -> tuple[slice, slice]:
        """Returns the rows and columns of this box in an image of that shape. They are never empty."""
        height, width = shape[:2]
        top = min(max(round(self.top * height), 0), height - 1)
        left = min(max(round(self.left * width), 0), width - 1)
        bottom, right = round(self.bottom * height), round(self.right * width)
        return slice(top, max(bottom, top + 1)), slice(left, max(right, left + 1))


def _common_shift(first: float, second: float) -> float:
    return min(first, second, key=abs) if first * second > 0 else 0.0


FULL_FRAME = Box(0.0, 0.0, 1.0, 1.0)


class Label(StrEnum):
    """The kinds of object that Gatepost tracks."""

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
    """Something that moved like an object, and that no model could label."""


VEHICLES = frozenset({Label.CAR, Label.TRUCK, Label.BUS})
TWO_WHEELERS = frozenset({Label.BICYCLE, Label.MOTORCYCLE})
ANIMALS = frozenset({Label.DOG, Label.CAT, Label.BIRD, Label.ANIMAL})
LIVING = ANIMALS | {Label.PERSON}


def family(label: Label) -> frozenset[Label]:
    """Returns the labels that models confuse with this one, itself included."""
    return next((kind for kind in (VEHICLES, TWO_WHEELERS, ANIMALS) if label in kind), frozenset({label}))


def is_rider_pair(first: Label, second: Label) -> bool:
    """Whether the labels are a person and a two-wheeler, whose boxes are expected to overlap."""
    return Label.PERSON in (first, second) and bool({first, second} & TWO_WHEELERS)


def top_label(votes: Mapping[Label, float]) -> Label:
    """Returns the label with the most votes, within the family with the most votes."""

    def rank(label: Label) -> tuple[float, float]:
        return sum(votes.get(related, 0.0) for related in family(label)), votes[label]

    return max(votes, key=rank, default=Label.UNKNOWN)


@dataclass(frozen=True, slots=True)
class TrackPoint:
    at_s: float
    box: Box


@dataclass(frozen=True, slots=True)
class ZoneVisit:
    """One unbroken period in a zone."""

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
    """One person, animal or vehicle that moved during an event."""

    label: Label
    confidence: float
    start_s: float
    end_s: float
    path: tuple[TrackPoint, ...]
    crops: tuple[Snapshot, ...]
    """A few close views, the clearest first."""
    stays: tuple[ZoneVisit, ...] = ()
    """Its zone visits. Sidecar files store this field's name."""
    crossings: tuple[LineCrossing, ...] = ()


@dataclass(frozen=True, slots=True)
class DetectedEvent:
    """One period of activity on one camera, before it is stored. Times are seconds on the source's clock."""

    start_s: float
    end_s: float
    tracks: tuple[TrackedObject, ...]
    frames: tuple[Snapshot, ...]
    """A few whole frames. The first shows the event best, and is its snapshot."""


@dataclass(frozen=True, slots=True)
class ConnectionReport:
    """The state of a camera's connection. The recorder sends it every heartbeat and at each change."""

    camera: str
    at_s: float
    is_online: bool
    received_until_s: float | None
    """The time of the newest packet, if any has come since the recorder started."""
    error: str | None = None
    """Why the camera is offline, or which fallback is in use. It is one line, and holds no password."""
    recording_error: str | None = None
    """Why nothing is being written, such as a full disk. Analysis continues."""


@dataclass(frozen=True, slots=True)
class AnalysisReport:
    """How the video between two times was analysed. It is sent every heartbeat while frames arrive."""

    camera: str
    since_s: float
    until_s: float
    state: Literal["clear", "frozen", "covered", "unanalysed"]
    """"frozen" and "covered" take time to confirm, so their first report overlaps time reported as clear."""
    decoding: Literal["all", "keyframes"]
    error: str | None = None
    """Why the video is unanalysed, or which fallback is in use."""
    is_overloaded: bool = False
    """The machine has recently been too slow for this camera, so frames or whole periods are skipped."""


@dataclass(frozen=True, slots=True)
class EventReport:
    """Opens or updates a camera's one open event. A final report closes it."""

    camera: str
    event: DetectedEvent
    is_final: bool


CameraReport = ConnectionReport | AnalysisReport | EventReport
