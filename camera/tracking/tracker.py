"""Starts, updates and ends tracklets, and remembers stationary objects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from camera.motion import SEE_THROUGH, MotionResult
from camera.tracking.association import FrameDetection, follow, match, without_echoes
from camera.tracking.tracklet import Tracklet, vote
from camera.types import LIVING, Box, Label, family, top_label

SAME_PLACE_IOU = 0.65
MISSES_TO_FORGET = 3
MAX_FIXTURES = 256

LONGEST_PAUSE_S = 5.0
DEPARTURE_S = 3.0
"""The gap that a departure leaves in the scene has been absorbed by then."""
MAX_STIRRINGS = 48

MAX_NAMELESS = 24
SCRAP_S = 1.5
"""A nameless tracklet that gets nowhere for this long is dropped."""
VANISHED_S = 1.5
"""A named one ends when its place has looked empty for this long, and the detector agrees."""
UNSEEN_S = 20.0
"""Or when something is still there, but has neither moved nor been detected for this long."""
PARKED_S = 20.0
"""A vehicle that stands for this long has parked."""

# MERGED
# Remembers what the detector reports at rest: parked cars, statues, coats on hooks, someone asleep.


@dataclass(eq=False)
class StationaryObject:
    box: Box
    since_s: float
    votes: dict[Label, float] = field(default_factory=dict)
    misses: int = 0

    def could_be(self, label: Label) -> bool:
        """A still shape in poor light is a person in one look and a cat in the next."""
        return top_label(self.votes) in (LIVING if label in LIVING else family(label))


class StationaryObjects:
    def __init__(self) -> None:
        self._known: list[StationaryObject] = []

    def find(self, label: Label, box: Box, least_iou: float = SAME_PLACE_IOU) -> StationaryObject | None:
        near = (f for f in self._known if f.box.iou(box) >= least_iou and f.could_be(label))
        return max(near, key=lambda fixture: fixture.box.iou(box), default=None)

    def creature_around(self, box: Box) -> StationaryObject | None:
        """The person or animal at rest of whom the box may be a hand or a head."""
        around = (f for f in self._known if box.fraction_inside(f.box) > 0.7 and f.could_be(Label.PERSON))
        return next((fixture for fixture in around if sum(fixture.votes.values()) >= 1), None)

    def add(self, box: Box, since_s: float, votes: Mapping[Label, float]) -> None:
        """Adds a fixture, or votes to the one that is there."""
        fixture = self.find(top_label(votes), box)
        if fixture is None:
            fixture = StationaryObject(box, since_s)
            self._known = [*self._known[1 - MAX_FIXTURES :], fixture]
        for label, weight in votes.items():
            fixture.votes[label] = fixture.votes.get(label, 0.0) + weight

    def remove(self, fixture: StationaryObject) -> None:
        self._known.remove(fixture)

    def shift(self, dx: float, dy: float) -> None:
        for fixture in self._known:
            fixture.box = fixture.box.shifted(dx, dy)

    def take_roll(self, region: Box, seen: Sequence[Box], hiding: Sequence[Box]) -> None:
        """Forgets fixtures that keep being absent from a look at `region` with nothing in front of them."""
        for fixture in self._known:
            if any(fixture.box.iou(box) >= SAME_PLACE_IOU for box in seen):
                fixture.misses = 0
            elif fixture.box.fraction_inside(region) > 0.99 and not any(
                fixture.box.intersection_area(b) for b in hiding
            ):
                fixture.misses += 1
        self._known = [fixture for fixture in self._known if fixture.misses < MISSES_TO_FORGET]


# MERGED
# Dates the presence of a creature that fidgeted in one place, too faint to detect, and then walked off.


@dataclass(slots=True)
class _SmallMotion:
    box: Box
    since_s: float
    at_s: float


class PreMotionHistory:
    def __init__(self) -> None:
        self._recent: list[_SmallMotion] = []

    def watch(self, tracklet: Tracklet, motion: MotionResult, at_s: float) -> None:
        if not tracklet.travels and not tracklet.is_confirmed:
            if motion.moving_share(tracklet.box) > 0:
                self._add(tracklet.box, at_s)
        elif tracklet.rested_since_s is None and at_s - tracklet.start_s <= DEPARTURE_S:
            birthplace = tracklet.path[0].box
            if _has_left_a_gap(tracklet, birthplace, motion) and (stirring := self._find(birthplace, at_s)):
                tracklet.rested_since_s = stirring.since_s

    def _add(self, box: Box, at_s: float) -> None:
        if stirring := self._find(box, at_s):
            stirring.at_s = at_s
        else:
            self._recent = [*self._recent[1 - MAX_STIRRINGS :], _SmallMotion(box, at_s, at_s)]

    def _find(self, box: Box, at_s: float) -> _SmallMotion | None:
        """The oldest stirring at that place that has not died down."""
        place = box.expanded(0.5)
        return next(
            (s for s in self._recent if at_s - s.at_s <= LONGEST_PAUSE_S and s.box.intersection_area(place)),
            None,
        )


def _has_left_a_gap(tracklet: Tracklet, birthplace: Box, motion: MotionResult) -> bool:
    """A still patch where it began shows that it had been part of the scene, and did not just come out."""
    return not birthplace.touches_edge and any(
        not blob.is_moving
        and blob.box.intersection_area(birthplace.expanded(0.5))
        and not blob.box.intersection_area(tracklet.box)
        and blob.box.area > 0.1 * tracklet.box.area
        for blob in motion.blobs
    )


# MERGED
# Starts, updates and ends tracklets, from motion in every frame and detections in some.


class Tracker:
    def __init__(self) -> None:
        self.tracklets: list[Tracklet] = []
        self._fixtures = StationaryObjects()
        self._stirrings = PreMotionHistory()
        self._motion: MotionResult | None = None
        self._at_s = 0.0

    def occupied(self) -> list[Box]:
        """Places that the background must not learn from."""
        return [t.box for t in self.tracklets if t.is_named or t.travels]

    def advance(self, motion: MotionResult, at_s: float) -> None:
        before, elapsed_s = self._motion, at_s - self._at_s
        self._motion, self._at_s = motion, at_s
        if before is None or motion.is_upheaval:
            self.tracklets = [tracklet for tracklet in self.tracklets if tracklet.is_named]
            return
        unexplained, parts = follow(self.tracklets, before, motion, at_s, elapsed_s)
        self.tracklets = [tracklet for tracklet in self.tracklets if tracklet not in parts]
        room = max(MAX_NAMELESS - sum(not tracklet.is_named for tracklet in self.tracklets), 0)
        for blob in unexplained[:room]:
            self._start_on(blob.box, motion)
        for tracklet in self.tracklets:
            self._stirrings.watch(tracklet, motion, at_s)
        self._fixtures.shift(*motion.shake)

    def observe(
        self, candidates: Sequence[FrameDetection], region: Box, motion: MotionResult
    ) -> list[Tracklet]:
        """Takes in a look at `region` of the current frame. Returns the tracklets that it saw."""
        self._fixtures.take_roll(region, [c.box for c in candidates], [t.box for t in self.tracklets])
        candidates = [c for c in without_echoes(candidates) if not self._is_fixture(c, motion)]
        pairs = match([t for t in self.tracklets if t.box.intersection_area(region)], candidates)
        for candidate in candidates:
            if candidate not in pairs and candidate.is_sure and self._is_newcomer(candidate, pairs, motion):
                pairs[candidate] = Tracklet.appearing(candidate.box, self._at_s)
                self.tracklets.append(pairs[candidate])
        for tracklet in self.tracklets:
            if tracklet.box.clipped().fraction_inside(region) > 0.9:
                tracklet.misses += 1
        for candidate, tracklet in pairs.items():
            is_clear = _is_clear(candidate, list(pairs))
            self._record(tracklet, candidate, is_clear)
            tracklet.solid_detections += is_clear and candidate.is_sure and _stands_out(candidate.box, motion)
        return list(pairs.values())

    def retire(self) -> list[Tracklet]:
        """Removes the tracklets that are over, and returns the confirmed ones among them."""
        for tracklet in self.tracklets:
            tracklet.review()
        lost = [tracklet for tracklet in self.tracklets if self._is_lost(tracklet)]
        parked = [t for t in self.tracklets if t not in lost and self._has_parked(t)]
        for tracklet in parked:
            tracklet.end_s = max(tracklet.moved_s, tracklet.start_s)
        for tracklet in parked + [t for t in lost if t.is_waking and not t.travels]:
            if tracklet.votes:
                since_s = self._at_s if tracklet.rested_since_s is None else tracklet.rested_since_s
                self._fixtures.add(tracklet.box, since_s, tracklet.votes)
        over = lost + parked
        self.tracklets = [tracklet for tracklet in self.tracklets if tracklet not in over]
        return [tracklet for tracklet in over if tracklet.is_confirmed]

    def cut_short(self) -> list[Tracklet]:
        """Ends every confirmed tracklet now. Those still in sight go on as new ones."""
        ended = [tracklet for tracklet in self.tracklets if tracklet.is_confirmed]
        self.tracklets = [t.sequel(self._at_s) if t.is_confirmed else t for t in self.tracklets]
        for tracklet in ended:
            is_there = tracklet.present_s == self._at_s or not (tracklet.misses or tracklet.box.touches_edge)
            if tracklet.label in LIVING and is_there:
                tracklet.end_s = self._at_s
            elif tracklet.label not in LIVING and self._at_s - tracklet.moved_s > PARKED_S / 4:
                tracklet.end_s = max(tracklet.moved_s, tracklet.start_s)
        return ended

    def _start_on(self, box: Box, motion: MotionResult) -> None:
        """Someone at rest who moves a hand is followed whole, so that the detector is shown all of them."""
        sleeper = self._fixtures.creature_around(box)
        if sleeper is None or motion.transparency(box) >= SEE_THROUGH:
            self.tracklets.append(Tracklet.appearing(box, self._at_s))
        elif not any(t.is_named and t.box.overlap(sleeper.box) > 0.3 for t in self.tracklets):
            self.tracklets.append(tracklet := Tracklet.appearing(sleeper.box, self._at_s))
            tracklet.sure_detections = 1
            self._wake(sleeper, tracklet)

    def _wake(self, fixture: StationaryObject, tracklet: Tracklet) -> None:
        """Someone who sat still until now has been here all along."""
        tracklet.rested_since_s = fixture.since_s
        for label, weight in fixture.votes.items():
            tracklet.votes[label] += weight
        self._fixtures.remove(fixture)

    def _record(self, tracklet: Tracklet, candidate: FrameDetection, is_clear: bool) -> None:
        is_first_sight = not tracklet.is_named and candidate.is_sure and candidate.label in LIVING
        if is_first_sight and (fixture := self._fixtures.find(candidate.label, candidate.box, least_iou=0.4)):
            self._wake(fixture, tracklet)
        tracklet.record_detection(
            candidate.label, candidate.score, candidate.box, candidate.is_sure, self._at_s
        )
        if is_clear or tracklet.appearance is None:
            tracklet.record_appearance(candidate.appearance)

    def _is_fixture(self, candidate: FrameDetection, motion: MotionResult) -> bool:
        """Whether the detection is of a thing at rest, which is then remembered as such."""
        box = candidate.box
        named = [tracklet for tracklet in self.tracklets if tracklet.is_named]
        kin = [t for t in named if candidate.label in t.possible_labels]
        if self._fixtures.find(candidate.label, box) is not None:
            is_stirring = motion.moving_share(box) > 0.02 and not any(
                t.box.intersection_area(box) for t in named
            )
            if any(t.box.iou(box) > 0.7 for t in kin) or (candidate.label in LIVING and is_stirring):
                return False
        elif motion.foreground_share(box) > 0.03 or any(t.box.iou(box) > 0.3 for t in kin):
            return False
        self._fixtures.add(box, self._at_s, {candidate.label: vote(candidate.is_sure)})
        return True

    def _is_newcomer(
        self, candidate: FrameDetection, pairs: dict[FrameDetection, Tracklet], motion: MotionResult
    ) -> bool:
        kin = (other for other in pairs if other.label in family(candidate.label))
        if any(other.box.overlap(candidate.box) > 0.85 for other in kin):
            return False
        return motion.foreground_share(candidate.box) > 0.1

    def _is_lost(self, tracklet: Tracklet) -> bool:
        now = self._at_s
        if tracklet.box.clipped().area <= 0.1 * tracklet.box.area:
            return True
        if not tracklet.is_named:
            return now - tracklet.end_s > SCRAP_S or now - tracklet.present_s > SCRAP_S / 3
        if now - tracklet.present_s > VANISHED_S and (tracklet.misses or not tracklet.sure_detections):
            return True
        return now - tracklet.end_s > (UNSEEN_S if tracklet.is_confirmed else 2 * SCRAP_S)

    def _has_parked(self, tracklet: Tracklet) -> bool:
        """People and animals may stand for as long as they like, once they have shown that they can move."""
        if tracklet.is_confirmed and tracklet.label in LIVING:
            return False
        return self._at_s - tracklet.moved_s > (PARKED_S if tracklet.is_confirmed else PARKED_S / 4)


def _stands_out(box: Box, motion: MotionResult) -> bool:
    return motion.foreground_share(box) > 0.25 and motion.transparency(box) < SEE_THROUGH


def _is_clear(candidate: FrameDetection, others: Sequence[FrameDetection]) -> bool:
    return all(other is candidate or candidate.box.fraction_inside(other.box) < 0.15 for other in others)
