"""Turns one camera's frames into events: motion, regions, detection, tracking, recognisers, events.

Each stage costs more than the one before, and sees only what that one passes on. Live cameras and imported
files both use this pipeline.
"""

import math

from camera.detection import Detector
from camera.events import EventBuilder
from camera.layout import Layout
from camera.motion import MotionDetector, MotionResult
from camera.recognisers.crop_classifier import CropClassifier, CropRecogniser
from camera.recognisers.views import keep_best_views
from camera.regions import RegionSelector, detect_region
from camera.tracking.tracker import Tracker
from camera.tracking.tracklet import Tracklet
from camera.types import FULL_FRAME, Box, DetectedEvent
from camera.video import Frame

MIN_STEP_S = 0.075
"""Frames closer together than this are skipped. 10 to 13 a second are enough for tracking."""
IDLE_STEP_S = 0.19
"""The same limit while nothing moves."""
MOTION_PIXELS = 90_000
"""Motion is measured on a grey copy of the frame with about this many pixels."""
MIN_SCENE_SCAN_GAP_S = 1.0
"""The shortest time between two full-frame detections that follow a scene change."""


class CameraPipeline:
    def __init__(self, detector: Detector, classifier: CropClassifier, layout: Layout | None = None) -> None:
        self._layout = layout or Layout()
        self._motion = MotionDetector(self._layout.ignore + self._layout.privacy)
        self._regions = RegionSelector()
        self._detector = detector
        self._tracker = Tracker()
        self._crop_recogniser = CropRecogniser(classifier)
        self._events = EventBuilder(self._layout)
        self._latest_s = self._processed_s = self._scene_scanned_s = -math.inf

    def process(self, frame: Frame) -> list[DetectedEvent]:
        """Takes the next frame, and returns the events that have now ended."""
        self._latest_s = frame.at_s
        if frame.at_s - self._processed_s < (MIN_STEP_S if self._tracker.tracklets else IDLE_STEP_S):
            return []
        self._processed_s = frame.at_s
        frame = frame.masked(self._layout.privacy)

        motion = self._find_motion(frame)
        self._tracker.predict(motion, frame.at_s)
        seen = self._detect_in_regions(frame, motion)
        self._run_recognisers(frame, seen)
        return self._collect_events()

    def open_event(self) -> DetectedEvent | None:
        """Returns the event in progress, as it stands. It may still split into several."""
        return self._events.open_event(self._tracker.tracklets, self._latest_s)

    def finish(self) -> list[DetectedEvent]:
        """Ends every track at the last frame, and returns the events not yet reported."""
        self._events.add(self._tracker.end_all())
        return self._events.flush(self._latest_s)

    @property
    def is_tracking(self) -> bool:
        """Whether something in view, or something that has just left, may still be part of an event."""
        return self._events.has_pending or any(t.is_labelled or t.has_moved for t in self._tracker.tracklets)

    def _find_motion(self, frame: Frame) -> MotionResult:
        width = min(round(math.sqrt(MOTION_PIXELS * frame.width / frame.height)), frame.width)
        return self._motion.compare(frame.gray(width), frame.at_s, self._tracker.occupied())

    def _detect_in_regions(self, frame: Frame, motion: MotionResult) -> list[Tracklet]:
        """Runs the detector if it is due, and returns the tracklets that were seen in this frame."""
        if motion.is_scene_change and frame.at_s - self._scene_scanned_s > MIN_SCENE_SCAN_GAP_S:
            # Record the stationary objects of a new scene before anything passes in front of them.
            self._scene_scanned_s = frame.at_s
            return self._detect_and_track(frame, FULL_FRAME, motion)
        region = self._regions.select(self._tracker.tracklets, frame.at_s, frame.height)
        if region is None:
            return []
        seen = self._detect_and_track(frame, region, motion)
        missed = [t for t in self._tracker.tracklets if t not in seen or not t.is_labelled]
        if zoom := self._regions.select_zoom(missed, region, frame.at_s, frame.height):
            seen += self._detect_and_track(frame, zoom, motion)
        self._regions.record_result(found_object=any(tracklet.is_labelled for tracklet in seen))
        # The detector often misses a person who is lying down, and that is the view that matters most.
        return seen + [t for t in self._tracker.tracklets if t.is_confirmed and t.present_s == frame.at_s]

    def _detect_and_track(self, frame: Frame, region: Box, motion: MotionResult) -> list[Tracklet]:
        detections = detect_region(self._detector, frame.rgb(), region, self._layout.ignore)
        return self._tracker.update(detections, region, motion)

    def _run_recognisers(self, frame: Frame, seen: list[Tracklet]) -> None:
        """Calls each recogniser, which stores what it finds on the tracklets. Add a new one here."""
        if classified := self._crop_recogniser.process(self._tracker.tracklets, frame):
            seen = [*seen, classified]
        keep_best_views(seen, frame)

    def _collect_events(self) -> list[DetectedEvent]:
        self._events.add(self._tracker.remove_ended())
        if self._events.is_too_long(self._tracker.tracklets, self._latest_s):
            return self.finish()
        if self._events.is_over(self._tracker.tracklets, self._latest_s):
            return self._events.flush(self._latest_s)
        return []
