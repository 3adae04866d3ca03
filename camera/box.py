"""A rectangle in a picture, in fractions of its width and height."""

from dataclasses import dataclass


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
    def centre(self) -> tuple[float, float]:
        return (self.left + self.right) / 2, (self.top + self.bottom) / 2

    def shared_area(self, other: "Box") -> float:
        width = min(self.right, other.right) - max(self.left, other.left)
        height = min(self.bottom, other.bottom) - max(self.top, other.top)
        return max(width, 0.0) * max(height, 0.0)

    def iou(self, other: "Box") -> float:
        shared = self.shared_area(other)
        return shared / (self.area + other.area - shared) if shared else 0.0
