"""Remembers what the detector reports at rest: parked cars, statues, coats on hooks, someone asleep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from camera.box import Box
from camera.labels import LIVING, Label, elect, family

SAME_PLACE_IOU = 0.65
MISSES_TO_FORGET = 3
MAX_FIXTURES = 256


@dataclass(eq=False)
class Fixture:
    box: Box
    since_s: float
    votes: dict[Label, float] = field(default_factory=dict)
    misses: int = 0

    def could_be(self, label: Label) -> bool:
        """A still shape in poor light is a person in one look and a cat in the next."""
        return elect(self.votes) in (LIVING if label in LIVING else family(label))


class Fixtures:
    def __init__(self) -> None:
        self._known: list[Fixture] = []

    def find(self, label: Label, box: Box, least_iou: float = SAME_PLACE_IOU) -> Fixture | None:
        near = (f for f in self._known if f.box.iou(box) >= least_iou and f.could_be(label))
        return max(near, key=lambda fixture: fixture.box.iou(box), default=None)

    def creature_around(self, box: Box) -> Fixture | None:
        """The person or animal at rest of whom the box may be a hand or a head."""
        around = (f for f in self._known if box.inside(f.box) > 0.7 and f.could_be(Label.PERSON))
        return next((fixture for fixture in around if sum(fixture.votes.values()) >= 1), None)

    def add(self, box: Box, since_s: float, votes: Mapping[Label, float]) -> None:
        """Adds a fixture, or votes to the one that is there."""
        fixture = self.find(elect(votes), box)
        if fixture is None:
            fixture = Fixture(box, since_s)
            self._known = [*self._known[1 - MAX_FIXTURES :], fixture]
        for label, weight in votes.items():
            fixture.votes[label] = fixture.votes.get(label, 0.0) + weight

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
