"""Labels moving objects that the detector misses, by running a classifier on a crop of each."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from camera.snapshots import Rgb, crop_image, square_around
from camera.tracking.tracklet import Tracklet, colour_signature
from camera.types import Box, Label, family
from camera.video import Frame

MAX_CLASSIFICATIONS = 7
"""The most classifier calls for one tracklet."""
ENOUGH_CLASSIFICATIONS = 3
"""A tracklet that the classifier has labelled needs no more calls than this."""
MIN_INTERVAL_S = 0.3
MAX_INTERVAL_S = 1.5
"""Calls that find nothing back off to this interval, because snow or an escalator never stops moving."""
MIN_SIDE_PX = 16
"""A model cannot tell anything smaller from a moth or a snowflake."""
HISTORY_STEP_S = 1.5
HISTORY_FRAMES = 4
"""This many recent frames are kept, `HISTORY_STEP_S` apart, to find one without the object."""


class CropClassifier(Protocol):
    """The model that `CropRecogniser` runs."""

    def classify(self, crop: Rgb, before: Rgb) -> Mapping[Label, float]:
        """Returns the probability that each kind of object is in `crop` and not in `before`.

        `before` shows the same place without the object. The remainder up to 1 is the probability that there
        is no object: a shadow, a light, leaves or rain.
        """
        ...


class CropRecogniser:
    """Decides which tracklet to classify and when, and adds the results to its label votes."""

    def __init__(self, classifier: CropClassifier) -> None:
        self._classifier = classifier
        self._history: deque[Frame] = deque(maxlen=HISTORY_FRAMES)
        self._called_s = -math.inf
        self._interval_s = MIN_INTERVAL_S

    def process(self, tracklets: Sequence[Tracklet], frame: Frame) -> Tracklet | None:
        """Classifies the tracklet that needs it most, if a call is due, and returns that tracklet."""
        if not self._history or frame.at_s - self._history[-1].at_s >= HISTORY_STEP_S:
            self._history.append(frame)
        waiting = [tracklet for tracklet in tracklets if _needs_classifying(tracklet, tracklets, frame)]
        if not waiting or frame.at_s - self._called_s < self._interval_s:
            return None
        was_idle = frame.at_s - self._called_s > 2 * MAX_INTERVAL_S
        subject = min(waiting, key=lambda tracklet: (len(tracklet.classifications), -tracklet.box.area))
        self._called_s = subject.classified_s = frame.at_s
        others = [other.box for other in tracklets if other.is_confirmed and other is not subject]
        before = self._scene_without(subject)
        probabilities = self._classifier.classify(
            *_with_and_without(subject.box.clipped(), others, frame.rgb(), before)
        )
        subject.classifications.append(probabilities)
        _add_votes(subject, probabilities)
        should_back_off = sum(probabilities.values()) < 0.2 and not was_idle
        self._interval_s = min(1.2 * self._interval_s, MAX_INTERVAL_S) if should_back_off else MIN_INTERVAL_S
        subject.record_appearance(colour_signature(frame.rgb(), subject.box.clipped()))
        return subject

    def _scene_without(self, subject: Tracklet) -> Rgb:
        """Returns the scene without the object.

        This is the recent frame in which it was farthest from where it is now, with the object painted out.
        """
        earlier = min(reversed(self._history), key=lambda past: _overlap_at(subject, past.at_s))
        rgb = earlier.rgb().copy()
        if _overlap_at(subject, earlier.at_s):
            place = subject.box_at(earlier.at_s)
            rgb[place.pixels(rgb.shape)] = np.median(crop_image(rgb, place.expanded(0.5)), axis=(0, 1))
        return rgb


def _overlap_at(tracklet: Tracklet, at_s: float) -> float:
    """Returns how much of its current box the object covered at `at_s`, even if it was not yet tracked."""
    box = tracklet.box_at(at_s)
    has_entered = at_s >= tracklet.start_s - 0.25 or not box.touches_edge
    return box.intersection_area(tracklet.box) if has_entered else 0.0


def _with_and_without(subject: Box, others: Sequence[Box], rgb: Rgb, before: Rgb) -> tuple[Rgb, Rgb]:
    """Returns two crops that differ only in the subject's box, which the second takes from `before`."""
    region = square_around(subject, rgb.shape, margin=0.3)
    canvas, fill = rgb.copy(), np.median(crop_image(rgb, region), axis=(0, 1))
    # Other objects are painted out, so that a mop is not labelled as the person who holds it.
    for box in others:
        canvas[box.expanded(0.1).pixels(rgb.shape)] = fill
    place = subject.expanded(0.1).pixels(rgb.shape)
    canvas[place] = rgb[place]
    crop = crop_image(canvas, region).copy()
    canvas[place] = before[place] if before.shape == rgb.shape else fill
    # Night images use few grey levels, and models do better when the contrast is stretched.
    darkest, brightest = np.percentile(crop, (0.5, 99.5))
    gain = min(max(160 / max(brightest - darkest, 1), 1), 4)
    black = darkest * (1 - 1 / gain)
    return _stretch_contrast(crop, black, gain), _stretch_contrast(crop_image(canvas, region), black, gain)


def _stretch_contrast(rgb: Rgb, black: float, gain: float) -> Rgb:
    return np.asarray(np.clip((rgb.astype(np.float32) - black) * gain, 0, 255), np.uint8)


def _needs_classifying(tracklet: Tracklet, tracklets: Sequence[Tracklet], frame: Frame) -> bool:
    """Whether the tracklet is moving, the detector has missed it, and another result would help."""
    at_s = frame.at_s
    if tracklet.box.clipped().area * frame.width * frame.height < MIN_SIDE_PX**2:
        return False
    if tracklet.sure_detections >= 2 or not tracklet.has_moved or at_s - tracklet.moved_s > 0.5:
        return False
    limit = ENOUGH_CLASSIFICATIONS if tracklet.is_classified else MAX_CLASSIFICATIONS
    if len(tracklet.classifications) >= limit or not tracklet.misses:
        return False
    # Waiting longer each time, and longer still for an object half in view, gives different views.
    wait_s = 0.15 * 2 ** len(tracklet.classifications) * (1.5 if tracklet.box.touches_edge else 1)
    if at_s - tracklet.classified_s < wait_s:
        return False
    # Motion on a confirmed object is probably its shadow or a swinging bag.
    return not any(
        other.is_confirmed
        and other is not tracklet
        and tracklet.box.fraction_inside(other.box.expanded(0.3)) > 0.5
        for other in tracklets
    )


def _add_votes(tracklet: Tracklet, probabilities: Mapping[Label, float]) -> None:
    """Adds a result to the votes. One good result labels a tracklet, until later ones contradict it."""
    for label, probability in probabilities.items():
        tracklet.votes[label] += probability
    num_results = len(tracklet.classifications)
    related = family(tracklet.label)
    support = sorted(sum(result.get(label, 0.0) for label in related) for result in tracklet.classifications)
    is_outlier = num_results >= ENOUGH_CLASSIFICATIONS and support[-2] < 0.2
    tracklet.is_classified = sum(support) >= min(max(0.25 * num_results, 0.5), 1.0) and not is_outlier
    any_object = sum(sum(result.values()) for result in tracklet.classifications)
    if (
        not tracklet.is_classified
        and num_results >= ENOUGH_CLASSIFICATIONS
        and any_object / num_results >= 0.5
    ):
        # The results agree that there is an object, but not on its label.
        tracklet.votes[Label.UNKNOWN] += any_object
        tracklet.is_classified = True
