"""Remembers what the detector reports although it never moves: parked cars, statues, coats on hooks."""

from collections.abc import Sequence
from dataclasses import dataclass

from camera.box import Box
from camera.labels import Label, family

SAME_PLACE_IOU = 0.65
MISSES_TO_FORGET = 3
MAX_FIXTURES = 256


@dataclass(eq=False)
class Fixture:
    label: Label
    box: Box
    since_s: float
    misses: int = 0


class Fixtures:
    def __init__(self) -> None:
        self._known: list[Fixture] = []

    def find(self, label: Label, box: Box, least_iou: float = SAME_PLACE_IOU) -> Fixture | None:
        near = (f for f in self._known if f.label in family(label) and f.box.iou(box) >= least_iou)
        return max(near, key=lambda fixture: fixture.box.iou(box), default=None)

    def add(self, label: Label, box: Box, at_s: float) -> None:
        if self.find(label, box) is None:
            self._known = [*self._known[1 - MAX_FIXTURES :], Fixture(label, box, at_s)]

    def remove(self, fixture: Fixture) -> None:
        self._known.remove(fixture)

    def shift(self, dx: float, dy: float) -> None:
        for fixture in self._known:
            fixture.box = fixture.box.shifted(dx, dy)

    def take_roll(self, region: Box, seen: Sequence[Box], hiding: Sequence[Box]) -> None:
        """Forgets fixtures that keep being absent from a look at `region` with nothing in front of them."""
        for fixture in self._known:
            if any(fixture.box.iou(box) >= SAME_PLACE_IOU for box in seen):
                fixture.misses = 0
            elif fixture.box.inside(region) > 0.99 and not any(fixture.box.shared_area(b) for b in hiding):
                fixture.misses += 1
        self._known = [fixture for fixture in self._known if fixture.misses < MISSES_TO_FORGET]
