"""What watching a camera yields. Times are seconds on the source's clock."""

from dataclasses import dataclass
from typing import Literal

from camera.box import Box
from camera.labels import Label


@dataclass(frozen=True, slots=True)
class Sighting:
    at_s: float
    box: Box


@dataclass(frozen=True, slots=True)
class Picture:
    at_s: float
    jpeg: bytes


@dataclass(frozen=True, slots=True)
class Stay:
    """One spell in a zone."""

    zone: str
    start_s: float
    end_s: float


@dataclass(frozen=True, slots=True)
class Crossing:
    line: str
    at_s: float
    direction: Literal["in", "out"]


@dataclass(frozen=True, slots=True)
class Track:
    """One individual that moved."""

    label: Label
    confidence: float
    start_s: float
    end_s: float
    path: tuple[Sighting, ...]
    crops: tuple[Picture, ...]
    """A few close views, the clearest first."""
    stays: tuple[Stay, ...] = ()
    crossings: tuple[Crossing, ...] = ()


@dataclass(frozen=True, slots=True)
class Activity:
    """One stretch of activity on one camera."""

    start_s: float
    end_s: float
    tracks: tuple[Track, ...]
    frames: tuple[Picture, ...]
    """A few whole frames. The first shows the activity best, and is its snapshot."""
