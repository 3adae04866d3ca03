"""Starts, updates and ends tracklets, from motion in every frame and detections in some."""

from collections.abc import Sequence

from camera.box import Box
from camera.labels import LIVING, family
from camera.motion import SEE_THROUGH, Motion
from camera.tracking.fixtures import Fixture, Fixtures
from camera.tracking.follow import follow
from camera.tracking.matching import Candidate, match, without_echoes
from camera.tracking.stirrings import Stirrings
from camera.tracking.tracklet import Tracklet, vote

MAX_NAMELESS = 24
SCRAP_S = 1.5
"""A nameless tracklet that gets nowhere for this long is dropped."""
VANISHED_S = 1.5
"""A named one ends when its place has looked empty for this long, and the detector agrees."""
UNSEEN_S = 20.0
"""Or when something is still there, but has neither moved nor been detected for this long."""
PARKED_S = 20.0
"""A vehicle that stands for this long has parked."""


class Tracker:
    def __init__(self) -> None:
        self.tracklets: list[Tracklet] = []
        self._fixtures = Fixtures()
        self._stirrings = Stirrings()
        self._motion: Motion | None = None
        self._at_s = 0.0

    def occupied(self) -> list[Box]:
        """Places that the background must not learn from."""
        return [t.box for t in self.tracklets if t.is_named or t.travels]

    def advance(self, motion: Motion, at_s: float) -> None:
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

    def observe(self, candidates: Sequence[Candidate], region: Box, motion: Motion) -> list[Tracklet]:
        """Takes in a look at `region` of the current frame. Returns the tracklets that it saw."""
        self._fixtures.take_roll(region, [c.box for c in candidates], [t.box for t in self.tracklets])
        candidates = [c for c in without_echoes(candidates) if not self._is_fixture(c, motion)]
        pairs = match([t for t in self.tracklets if t.box.shared_area(region)], candidates)
        for candidate in candidates:
            if candidate not in pairs and candidate.is_sure and self._is_newcomer(candidate, pairs, motion):
                pairs[candidate] = Tracklet.appearing(candidate.box, self._at_s)
                self.tracklets.append(pairs[candidate])
        for tracklet in self.tracklets:
            if tracklet.box.clipped().inside(region) > 0.9:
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

    def _start_on(self, box: Box, motion: Motion) -> None:
        """Someone at rest who moves a hand is followed whole, so that the detector is shown all of them."""
        sleeper = self._fixtures.creature_around(box)
        if sleeper is None or motion.transparency(box) >= SEE_THROUGH:
            self.tracklets.append(Tracklet.appearing(box, self._at_s))
        elif not any(t.is_named and t.box.overlap(sleeper.box) > 0.3 for t in self.tracklets):
            self.tracklets.append(tracklet := Tracklet.appearing(sleeper.box, self._at_s))
            tracklet.sure_detections = 1
            self._wake(sleeper, tracklet)

    def _wake(self, fixture: Fixture, tracklet: Tracklet) -> None:
        """Someone who sat still until now has been here all along."""
        tracklet.rested_since_s = fixture.since_s
        for label, weight in fixture.votes.items():
            tracklet.votes[label] += weight
        self._fixtures.remove(fixture)

    def _record(self, tracklet: Tracklet, candidate: Candidate, is_clear: bool) -> None:
        is_first_sight = not tracklet.is_named and candidate.is_sure and candidate.label in LIVING
        if is_first_sight and (fixture := self._fixtures.find(candidate.label, candidate.box, least_iou=0.4)):
            self._wake(fixture, tracklet)
        tracklet.record_detection(
            candidate.label, candidate.score, candidate.box, candidate.is_sure, self._at_s
        )
        if is_clear or tracklet.appearance is None:
            tracklet.record_appearance(candidate.appearance)

    def _is_fixture(self, candidate: Candidate, motion: Motion) -> bool:
        """Whether the detection is of a thing at rest, which is then remembered as such."""
        box = candidate.box
        named = [tracklet for tracklet in self.tracklets if tracklet.is_named]
        kin = [t for t in named if candidate.label in t.possible_labels]
        if self._fixtures.find(candidate.label, box) is not None:
            is_stirring = motion.moving_share(box) > 0.02 and not any(t.box.shared_area(box) for t in named)
            if any(t.box.iou(box) > 0.7 for t in kin) or (candidate.label in LIVING and is_stirring):
                return False
        elif motion.foreground_share(box) > 0.03 or any(t.box.iou(box) > 0.3 for t in kin):
            return False
        self._fixtures.add(box, self._at_s, {candidate.label: vote(candidate.is_sure)})
        return True

    def _is_newcomer(self, candidate: Candidate, pairs: dict[Candidate, Tracklet], motion: Motion) -> bool:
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


def _stands_out(box: Box, motion: Motion) -> bool:
    return motion.foreground_share(box) > 0.25 and motion.transparency(box) < SEE_THROUGH


def _is_clear(candidate: Candidate, others: Sequence[Candidate]) -> bool:
    return all(other is candidate or candidate.box.inside(other.box) < 0.15 for other in others)
