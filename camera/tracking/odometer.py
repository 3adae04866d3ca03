"""Tells travel from trembling."""

import math
from dataclasses import dataclass


@dataclass(slots=True)
class Odometer:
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
