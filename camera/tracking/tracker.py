"""Starts, updates and ends tracklets. Remembers stationary objects, so that they start no tracks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from camera.motion import SHADOW_TRANSPARENCY, MotionResult
from camera.tracking.association import FrameDetection, drop_redundant, follow_motion, match_detections
from camera.tracking.tracklet import Tracklet, vote_weight
from camera.types import LIVING, Box, Label, family, top_label

SAME_PLACE_IOU = 0.65
MISSES_TO_FORGET = 3
MAX_STATIONARY_OBJECTS = 256

MAX_PAUSE_S = 5.0
"""Small motions at one place belong together if the pauses between them are no longer than this."""
DEPARTURE_S = 3.0
"""By this time, the background has absorbed the gap that an object left."""
MAX_SMALL_MOTIONS = 48

MAX_UNLABELLED = 24
UNLABELLED_S = 1.5
"""An unlabelled tracklet that does not advance for this long is dropped."""
VANISHED_S = 1.5
"""A labelled tracklet ends when its box has been empty for this long, and the detector agrees."""
UNSEEN_S = 20.0
"""It also ends when something is still there, but has neither moved nor been detected for this long."""
PARKED_S = 20.0
"""A vehicle that stands for this long has parked."""


@dataclass(eq=False)
class StationaryObject:
    box: Box
    since_s: float
    votes: dict[Label, float] = field(default_factory=dict)
    misses: int = 0

    def could_be(self, label: Label) -> bool:
        """Whether the label fits. In poor light, one shape may be detected as a person, then a cat."""
        return top_label(self.votes) in (LIVING if label in LIVING else family(label))


class StationaryObjects:
    """What the detector has reported at rest."""

    def __init__(self) -> None:
        self._known: list[StationaryObject] = []

    def find(self, label: Label, box: Box, min_iou: float = SAME_PLACE_IOU) -> StationaryObject | None:
        near = (each for each in self._known if each.box.iou(box) >= min_iou and each.could_be(label))
        return max(near, key=lambda stationary: stationary.box.iou(box), default=None)

    def living_around(self, box: Box) -> StationaryObject | None:
        """Returns the person or animal at rest whose hand or head the box may be."""
        around = (
            each
            for each in self._known
            if box.fraction_inside(each.box) > 0.7 and each.could_be(Label.PERSON)
        )
        return next((stationary for stationary in around if sum(stationary.votes.values()) >= 1), None)

    def add(self, box: Box, since_s: float, votes: Mapping[Label, float]) -> None:
        """Adds an object, or adds the votes to the one that is already there."""
        stationary = self.find(top_label(votes), box)
        if stationary is None:
            stationary = StationaryObject(box, since_s)
            self._known = [*self._known[1 - MAX_STATIONARY_OBJECTS :], stationary]
        for label, weight in votes.items():
            stationary.votes[label] = stationary.votes.get(label, 0.0) + weight

    def remove(self, stationary: StationaryObject) -> None:
        self._known.remove(stationary)

    def shift(self, dx: float, dy: float) -> None:
        for stationary in self._known:
            stationary.box = stationary.box.shifted(dx, dy)

    def forget_missing(self, region: Box, seen: Sequence[Box], hiding: Sequence[Box]) -> None:
        """Forgets objects that several detections of `region` missed while nothing was in front of them."""
        for stationary in self._known:
            if any(stationary.box.iou(box) >= SAME_PLACE_IOU for box in seen):
                stationary.misses = 0
            elif stationary.box.fraction_inside(region) > 0.99 and not any(
                stationary.box.intersection_area(b) for b in hiding
            ):
                stationary.misses += 1
        self._known = [stationary for stationary in self._known if stationary.misses < MISSES_TO_FORGET]


@dataclass(slots=True)
class _SmallMotion:
    box: Box
    since_s: float
    at_s: float


class PreMotionHistory:
    """Backdates the start of a person or animal that fidgeted, too faintly to detect, and then walked off."""

    def __init__(self) -> None:
        self._recent: list[_SmallMotion] = []

    def update(self, tracklet: Tracklet, motion: MotionResult, at_s: float) -> None:
        if not tracklet.has_moved and not tracklet.is_confirmed:
            if motion.moving_share(tracklet.box) > 0:
                self._add(tracklet.box, at_s)
        elif tracklet.rested_since_s is None and at_s - tracklet.start_s <= DEPARTURE_S:
            start_box = tracklet.path[0].box
            if _has_left_a_gap(tracklet, start_box, motion) and (small_motion := self._find(start_box, at_s)):
                tracklet.rested_since_s = small_motion.since_s

    def _add(self, box: Box, at_s: float) -> None:
        if small_motion := self._find(box, at_s):
            small_motion.at_s = at_s
        else:
            self._recent = [*self._recent[1 - MAX_SMALL_MOTIONS :], _SmallMotion(box, at_s, at_s)]

    def _find(self, box: Box, at_s: float) -> _SmallMotion | None:
        """Returns the oldest small motion at that place that is still going on."""
        place = box.expanded(0.5)
        return next(
            (s for s in self._recent if at_s - s.at_s <= MAX_PAUSE_S and s.box.intersection_area(place)),
            None,
        )


def _has_left_a_gap(tracklet: Tracklet, start_box: Box, motion: MotionResult) -> bool:
    """Whether a still blob remains where the tracklet began, so that it was part of the background."""
    return not start_box.touches_edge and any(
        not blob.is_moving
        and blob.box.intersection_area(start_box.expanded(0.5))
        and not blob.box.intersection_area(tracklet.box)
        and blob.box.area > 0.1 * tracklet.box.area
        for blob in motion.blobs
    )


class Tracker:
    """Holds one camera's tracklets. Call `predict` for every frame, and `update` for every detector run."""

    def __init__(self) -> None:
        self.tracklets: list[Tracklet] = []
        self._stationary = StationaryObjects()
        self._pre_motion = PreMotionHistory()
        self._motion: MotionResult | None = None
        self._at_s = 0.0

    def occupied(self) -> list[Box]:
        """Returns the boxes that the background model must not learn from."""
        return [t.box for t in self.tracklets if t.is_labelled or t.has_moved]

    def predict(self, motion: MotionResult, at_s: float) -> None:
        """Moves the tracklets to a new frame by its motion, and starts one on each new moving blob."""
        before, elapsed_s = self._motion, at_s - self._at_s
        self._motion, self._at_s = motion, at_s
        if before is None or motion.is_scene_change:
            self.tracklets = [tracklet for tracklet in self.tracklets if tracklet.is_labelled]
            return
        unexplained, fragments = follow_motion(self.tracklets, before, motion, at_s, elapsed_s)
        self.tracklets = [tracklet for tracklet in self.tracklets if tracklet not in fragments]
        num_free = max(MAX_UNLABELLED - sum(not tracklet.is_labelled for tracklet in self.tracklets), 0)
        for blob in unexplained[:num_free]:
            self._start_on(blob.box, motion)
        for tracklet in self.tracklets:
            self._pre_motion.update(tracklet, motion, at_s)
        self._stationary.shift(*motion.shake)

    def update(
        self, detections: Sequence[FrameDetection], region: Box, motion: MotionResult
    ) -> list[Tracklet]:
        """Applies the detections from `region` of the current frame. Returns the tracklets that matched."""
        self._stationary.forget_missing(region, [d.box for d in detections], [t.box for t in self.tracklets])
        detections = [d for d in drop_redundant(detections) if not self._is_stationary(d, motion)]
        pairs = match_detections([t for t in self.tracklets if t.box.intersection_area(region)], detections)
        for detection in detections:
            if detection not in pairs and detection.is_sure and self._is_new_object(detection, pairs, motion):
                pairs[detection] = Tracklet.starting_at(detection.box, self._at_s)
                self.tracklets.append(pairs[detection])
        for tracklet in self.tracklets:
            if tracklet.box.clipped().fraction_inside(region) > 0.9:
                tracklet.misses += 1
        for detection, tracklet in pairs.items():
            is_unobstructed = _is_unobstructed(detection, list(pairs))
            self._record(tracklet, detection, is_unobstructed)
            if is_unobstructed and detection.is_sure and _is_foreground(detection.box, motion):
                tracklet.foreground_detections += 1
        return list(pairs.values())

    def remove_ended(self) -> list[Tracklet]:
        """Removes the tracklets that have ended, and returns the confirmed ones among them."""
        for tracklet in self.tracklets:
            tracklet.update_confirmation()
        lost = [tracklet for tracklet in self.tracklets if self._is_lost(tracklet)]
        parked = [t for t in self.tracklets if t not in lost and self._has_parked(t)]
        for tracklet in parked:
            tracklet.end_s = max(tracklet.moved_s, tracklet.start_s)
        for tracklet in parked + [t for t in lost if t.is_leaving_rest and not t.has_moved]:
            if tracklet.votes:
                since_s = self._at_s if tracklet.rested_since_s is None else tracklet.rested_since_s
                self._stationary.add(tracklet.box, since_s, tracklet.votes)
        over = lost + parked
        self.tracklets = [tracklet for tracklet in self.tracklets if tracklet not in over]
        return [tracklet for tracklet in over if tracklet.is_confirmed]

    def end_all(self) -> list[Tracklet]:
        """Ends and returns every confirmed tracklet. Each is replaced by its continuation."""
        ended = [tracklet for tracklet in self.tracklets if tracklet.is_confirmed]
        self.tracklets = [t.continuation(self._at_s) if t.is_confirmed else t for t in self.tracklets]
        for tracklet in ended:
            is_there = tracklet.present_s == self._at_s or not (tracklet.misses or tracklet.box.touches_edge)
            if tracklet.label in LIVING and is_there:
                tracklet.end_s = self._at_s
            elif tracklet.label not in LIVING and self._at_s - tracklet.moved_s > PARKED_S / 4:
                tracklet.end_s = max(tracklet.moved_s, tracklet.start_s)
        return ended

    def _start_on(self, box: Box, motion: MotionResult) -> None:
        """Starts a tracklet on a blob.

        If the blob is the hand of someone at rest, the tracklet covers the whole person, for the detector.
        """
        resting = self._stationary.living_around(box)
        if resting is None or motion.transparency(box) >= SHADOW_TRANSPARENCY:
            self.tracklets.append(Tracklet.starting_at(box, self._at_s))
        elif not any(t.is_labelled and t.box.overlap(resting.box) > 0.3 for t in self.tracklets):
            self.tracklets.append(tracklet := Tracklet.starting_at(resting.box, self._at_s))
            tracklet.sure_detections = 1
            self._take_over(resting, tracklet)

    def _take_over(self, stationary: StationaryObject, tracklet: Tracklet) -> None:
        """Gives a tracklet the start time and the votes of the stationary object that it was."""
        tracklet.rested_since_s = stationary.since_s
        for label, weight in stationary.votes.items():
            tracklet.votes[label] += weight
        self._stationary.remove(stationary)

    def _record(self, tracklet: Tracklet, detection: FrameDetection, is_unobstructed: bool) -> None:
        is_first_detection = not tracklet.is_labelled and detection.is_sure and detection.label in LIVING
        if is_first_detection and (
            stationary := self._stationary.find(detection.label, detection.box, min_iou=0.4)
        ):
            self._take_over(stationary, tracklet)
        tracklet.record_detection(
            detection.label, detection.score, detection.box, detection.is_sure, self._at_s
        )
        if is_unobstructed or tracklet.appearance is None:
            tracklet.record_appearance(detection.appearance)

    def _is_stationary(self, detection: FrameDetection, motion: MotionResult) -> bool:
        """Whether the detection is of a stationary object. If so, it is recorded as one."""
        box = detection.box
        labelled = [tracklet for tracklet in self.tracklets if tracklet.is_labelled]
        related = [t for t in labelled if detection.label in t.possible_labels]
        if self._stationary.find(detection.label, box) is not None:
            is_moving = motion.moving_share(box) > 0.02 and not any(
                t.box.intersection_area(box) for t in labelled
            )
            if any(t.box.iou(box) > 0.7 for t in related) or (detection.label in LIVING and is_moving):
                return False
        elif motion.foreground_share(box) > 0.03 or any(t.box.iou(box) > 0.3 for t in related):
            return False
        self._stationary.add(box, self._at_s, {detection.label: vote_weight(detection.is_sure)})
        return True

    def _is_new_object(
        self, detection: FrameDetection, pairs: dict[FrameDetection, Tracklet], motion: MotionResult
    ) -> bool:
        related = (other for other in pairs if other.label in family(detection.label))
        if any(other.box.overlap(detection.box) > 0.85 for other in related):
            return False
        return motion.foreground_share(detection.box) > 0.1

    def _is_lost(self, tracklet: Tracklet) -> bool:
        now = self._at_s
        if tracklet.box.clipped().area <= 0.1 * tracklet.box.area:
            return True
        if not tracklet.is_labelled:
            return now - tracklet.end_s > UNLABELLED_S or now - tracklet.present_s > UNLABELLED_S / 3
        if now - tracklet.present_s > VANISHED_S and (tracklet.misses or not tracklet.sure_detections):
            return True
        return now - tracklet.end_s > (UNSEEN_S if tracklet.is_confirmed else 2 * UNLABELLED_S)

    def _has_parked(self, tracklet: Tracklet) -> bool:
        """Whether it has stood for too long to track. Confirmed people and animals may stand for any time."""
        if tracklet.is_confirmed and tracklet.label in LIVING:
            return False
        return self._at_s - tracklet.moved_s > (PARKED_S if tracklet.is_confirmed else PARKED_S / 4)


def _is_foreground(box: Box, motion: MotionResult) -> bool:
    return motion.foreground_share(box) > 0.25 and motion.transparency(box) < SHADOW_TRANSPARENCY


def _is_unobstructed(detection: FrameDetection, others: Sequence[FrameDetection]) -> bool:
    return all(other is detection or detection.box.fraction_inside(other.box) < 0.15 for other in others)
