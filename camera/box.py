"""A rectangle in a picture, in fractions of its width and height."""

import math
from dataclasses import dataclass

EDGE = 0.01
"""A side this close to the edge of the picture is on it."""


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
        return min(self.left, self.top, 1 - self.right, 1 - self.bottom) < EDGE

    @property
    def centre(self) -> tuple[float, float]:
        return (self.left + self.right) / 2, (self.top + self.bottom) / 2

    def offset_to(self, other: "Box") -> tuple[float, float]:
        """How far the other box has moved as a whole. One edge moving alone is growth, and counts as zero."""
        return (
            _agreed(other.left - self.left, other.right - self.right),
            _agreed(other.top - self.top, other.bottom - self.bottom),
        )

    def shared_area(self, other: "Box") -> float:
        width = min(self.right, other.right) - max(self.left, other.left)
        height = min(self.bottom, other.bottom) - max(self.top, other.top)
        return max(width, 0.0) * max(height, 0.0)

    def iou(self, other: "Box") -> float:
        shared = self.shared_area(other)
        return shared / (self.area + other.area - shared) if shared else 0.0

    def inside(self, other: "Box") -> float:
        """The share of this box that lies within the other."""
        return self.shared_area(other) / self.area if self.area else 0.0

    def overlap(self, other: "Box") -> float:
        """The share of the smaller box that lies within the larger."""
        return max(self.inside(other), other.inside(self))

    def union(self, other: "Box") -> "Box":
        return Box(
            min(self.left, other.left),
            min(self.top, other.top),
            max(self.right, other.right),
            max(self.bottom, other.bottom),
        )

    def shifted(self, dx: float, dy: float) -> "Box":
        return Box(self.left + dx, self.top + dy, self.right + dx, self.bottom + dy)

    def grown(self, share: float) -> "Box":
        """With a margin of `share` of its size on every side."""
        dx, dy = self.width * share, self.height * share
        return Box(self.left - dx, self.top - dy, self.right + dx, self.bottom + dy)

    def clipped(self) -> "Box":
        """The part that is in the picture."""
        return Box(*(min(max(edge, 0.0), 1.0) for edge in (self.left, self.top, self.right, self.bottom)))

    def within(self, region: "Box") -> "Box":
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


WHOLE_PICTURE = Box(0.0, 0.0, 1.0, 1.0)
