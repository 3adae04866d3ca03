"""Runs one camera's frames through motion, detection and tracking, and reports each finished activity."""

import math
from collections.abc import Sequence

from camera.detection import Detector
from camera.events import EVENT_GAP_S, EventBuilder, longest_gap_s
from camera.layout import Layout
from camera.motion import MotionDetector, MotionResult
from camera.recognisers.crop_classifier import CropClassifier, CropRecogniser
from camera.recognisers.views import MAX_VIEWS, select_views, view_quality
from camera.regions import RegionSelector, detect_region
from camera.snapshots import take_crop, take_snapshot
from camera.tracking.tracker import Tracker
from camera.tracking.tracklet import LEAD_IN_S, Tracklet, colour_signature
from camera.types import FULL_FRAME, Box, DetectedEvent, ObjectView
from camera.video import Frame

LEAST_STEP_S = 0.075
"""Frames closer together than this are skipped: 10 to 13 a second are enough to follow anything."""
IDLE_STEP_S = 0.19
"""The same while nothing moves."""
MOTION_PIXELS = 90_000
LONGEST_ACTIVITY_S = 300.0
MOST_TRACKLETS = 150
"""A scene that never rests is reported in parts, which bounds memory."""


class CameraPipeline:
    def __init__(
        self, detector: Detector, second_opinion: CropClassifier, layout: Layout | None = None
    ) -> None:
        self._layout = layout or Layout()
        self._detector = detector
        self._background = MotionDetector(self._layout.ignore + self._layout.privacy)
        self._tracker = Tracker()
        self._attention = RegionSelector()
        self._consultation = CropRecogniser(second_opinion)
        self._finished: list[Tracklet] = []
        self._surveyed_s = -math.inf
        self._watched_s = -math.inf
        self._latest_s = -math.inf
        self._reported_s = -math.inf

    def process(self, frame: Frame) -> list[DetectedEvent]:
        """Takes the next frame, and returns the activities that are now known to be over."""
        self._latest_s = frame.at_s
        if frame.at_s - self._watched_s < (LEAST_STEP_S if self._tracker.tracklets else IDLE_STEP_S):
            return []
        self._watched_s = frame.at_s
        frame = frame.masked(self._layout.privacy)
        width = min(round(math.sqrt(MOTION_PIXELS * frame.width / frame.height)), frame.width)
        motion = self._background.compare(frame.gray(width), frame.at_s, self._tracker.occupied())
        self._tracker.advance(motion, frame.at_s)
        seen = self._look(frame, motion)
        if judged := self._consultation.consult(self._tracker.tracklets, frame):
            judged.record_appearance(colour_signature(frame.rgb(), judged.box.clipped()))
            seen.append(judged)
        self._photograph(seen, frame)
        self._finished += self._tracker.retire()
        if self._is_overlong():
            return self.finish()
        return self._report() if self._has_settled() else []

    @property
    def is_tracking(self) -> bool:
        """Whether anything in view, or lately gone, is or may well become a track."""
        return bool(self._finished) or any(t.is_named or t.travels for t in self._tracker.tracklets)

    def open_event(self) -> DetectedEvent | None:
        """All that is confirmed and not yet over, as it stands. It may yet turn out to be several."""
        return self._grouping().as_one(self._confirmed())

    def finish(self) -> list[DetectedEvent]:
        """Ends every track at the last frame seen, and returns the activities not yet reported."""
        self._finished += self._tracker.cut_short()
        return self._report()

    def _look(self, frame: Frame, motion: MotionResult) -> list[Tracklet]:
        if motion.is_upheaval and frame.at_s - self._surveyed_s > 1:
            # Learn what stands in a new scene before anything passes in front of it.
            self._surveyed_s = frame.at_s
            return self._detect(frame, FULL_FRAME, motion)
        region = self._attention.choose_region(self._tracker.tracklets, frame.at_s, frame.height)
        if region is None:
            return []
        seen = self._detect(frame, region, motion)
        unseen = [t for t in self._tracker.tracklets if t not in seen or not t.is_named]
        if closer := self._attention.choose_close_look(unseen, region, frame.at_s, frame.height):
            seen += self._detect(frame, closer, motion)
        self._attention.learn(found_something=any(tracklet.is_named for tracklet in seen))
        # Someone lying down is often missed by the detector, and is the picture that matters most.
        return seen + [t for t in self._tracker.tracklets if t.is_confirmed and t.present_s == frame.at_s]

    def _detect(self, frame: Frame, region: Box, motion: MotionResult) -> list[Tracklet]:
        candidates = detect_region(self._detector, frame.rgb(), region, self._layout.ignore)
        return self._tracker.observe(candidates, region, motion)

    def _photograph(self, seen: Sequence[Tracklet], frame: Frame) -> None:
        if not seen:
            return
        whole = take_snapshot(frame.rgb(), frame.at_s)
        for tracklet in dict.fromkeys(seen):
            crop = take_crop(frame.rgb(), tracklet.box.clipped(), frame.at_s)
            view = ObjectView(view_quality(tracklet, seen, frame.at_s), whole, crop)
            tracklet.views = select_views([*tracklet.views, view], MAX_VIEWS)

    def _has_settled(self) -> bool:
        """Whether nothing now in view, or yet to appear, could continue the finished tracklets."""
        if not self._finished:
            return False
        horizon_s = max(t.end_s + max(longest_gap_s(t), EVENT_GAP_S) for t in self._finished)
        # Leaves tremble all day, so what is nameless and goes nowhere is waited for only briefly.
        is_recent = self._latest_s < horizon_s + LEAD_IN_S
        return self._latest_s > horizon_s and not any(
            t.start_s <= horizon_s and (is_recent or t.is_named or t.travels) for t in self._tracker.tracklets
        )

    def _confirmed(self) -> list[Tracklet]:
        return self._finished + [tracklet for tracklet in self._tracker.tracklets if tracklet.is_confirmed]

    def _grouping(self) -> EventBuilder:
        return EventBuilder(self._layout, self._reported_s, self._latest_s)

    def _is_overlong(self) -> bool:
        began_s = min((tracklet.start_s for tracklet in self._confirmed()), default=self._latest_s)
        return self._latest_s - began_s > LONGEST_ACTIVITY_S or len(self._finished) >= MOST_TRACKLETS

    def _report(self) -> list[DetectedEvent]:
        activities = self._grouping().split(self._finished)
        self._finished = []
        if activities:
            self._reported_s = activities[-1].end_s
        return activities
