"""Asks another model about motion that travels like an object and that the detector cannot explain."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from camera.snapshots import Rgb, crop_image, square_around
from camera.tracking.tracklet import Tracklet
from camera.types import Box, Label, family
from camera.video import Frame

MAX_OPINIONS = 7
ENOUGH_OPINIONS = 3
"""For one tracklet: the most, and as many as settle it when they vouch for it."""
BETWEEN_OPINIONS_S = 0.3
IN_A_STORM_S = 1.5
"""Snow or an escalator always has something travelling, so opinions that find nothing grow this far apart."""
LEAST_SIDE_PX = 16
"""Anything smaller is a moth or a snowflake as far as a model can tell."""
HISTORY_STEP_S = 1.5
HISTORY_FRAMES = 4


class CropClassifier(Protocol):
    def classify(self, crop: Rgb, before: Rgb) -> Mapping[Label, float]:
        """The odds that each kind of thing is in `crop` and not in `before`, the same place without it.

        What is left of 1 is the chance that nothing came: a shadow, a light, leaves, rain.
        """
        ...


class CropRecogniser:
    def __init__(self, second_opinion: CropClassifier) -> None:
        self._second_opinion = second_opinion
        self._history: deque[Frame] = deque(maxlen=HISTORY_FRAMES)
        self._asked_s = -math.inf
        self._pause_s = BETWEEN_OPINIONS_S

    def consult(self, tracklets: Sequence[Tracklet], frame: Frame) -> Tracklet | None:
        """Asks about the tracklet that most needs it, if any does, and returns that one."""
        if not self._history or frame.at_s - self._history[-1].at_s >= HISTORY_STEP_S:
            self._history.append(frame)
        waiting = [tracklet for tracklet in tracklets if _needs_opinion(tracklet, tracklets, frame)]
        if not waiting or frame.at_s - self._asked_s < self._pause_s:
            return None
        is_afresh = frame.at_s - self._asked_s > 2 * IN_A_STORM_S
        subject = min(waiting, key=lambda tracklet: (len(tracklet.opinions), -tracklet.box.area))
        self._asked_s = subject.opinion_s = frame.at_s
        others = [other.box for other in tracklets if other.is_confirmed and other is not subject]
        before = self._scene_without(subject)
        odds = self._second_opinion.classify(
            *_with_and_without(subject.box.clipped(), others, frame.rgb(), before)
        )
        subject.opinions.append(odds)
        _weigh(subject, odds)
        is_fruitless = sum(odds.values()) < 0.2 and not is_afresh
        self._pause_s = min(1.2 * self._pause_s, IN_A_STORM_S) if is_fruitless else BETWEEN_OPINIONS_S
        return subject

    def _scene_without(self, subject: Tracklet) -> Rgb:
        """The recent frame in which the thing was least in its present place, with it painted out."""
        earlier = min(reversed(self._history), key=lambda past: _presence(subject, past.at_s))
        rgb = earlier.rgb().copy()
        if _presence(subject, earlier.at_s):
            place = subject.box_at(earlier.at_s)
            rgb[place.pixels(rgb.shape)] = np.median(crop_image(rgb, place.expanded(0.5)), axis=(0, 1))
        return rgb


def _presence(tracklet: Tracklet, at_s: float) -> float:
    """How much of its present place the thing filled then, perhaps at rest and not yet followed."""
    box = tracklet.box_at(at_s)
    has_entered = at_s >= tracklet.start_s - 0.25 or not box.touches_edge
    return box.intersection_area(tracklet.box) if has_entered else 0.0


def _with_and_without(subject: Box, others: Sequence[Box], rgb: Rgb, before: Rgb) -> tuple[Rgb, Rgb]:
    """Two crops that differ only in the subject's box, which the second takes from `before`."""
    region = square_around(subject, rgb.shape, margin=0.3)
    canvas, fill = rgb.copy(), np.median(crop_image(rgb, region), axis=(0, 1))
    # Known things are painted out, so that a mop is not named after the man who holds it.
    for box in others:
        canvas[box.expanded(0.1).pixels(rgb.shape)] = fill
    place = subject.expanded(0.1).pixels(rgb.shape)
    canvas[place] = rgb[place]
    crop = crop_image(canvas, region).copy()
    canvas[place] = before[place] if before.shape == rgb.shape else fill
    # Night pictures use a few grey levels, and models see them better spread out.
    darkest, brightest = np.percentile(crop, (0.5, 99.5))
    gain = min(max(160 / max(brightest - darkest, 1), 1), 4)
    black = darkest * (1 - 1 / gain)
    return _stretch(crop, black, gain), _stretch(crop_image(canvas, region), black, gain)


def _stretch(rgb: Rgb, black: float, gain: float) -> Rgb:
    return np.asarray(np.clip((rgb.astype(np.float32) - black) * gain, 0, 255), np.uint8)


def _needs_opinion(tracklet: Tracklet, everything: Sequence[Tracklet], frame: Frame) -> bool:
    at_s = frame.at_s
    if tracklet.box.clipped().area * frame.width * frame.height < LEAST_SIDE_PX**2:
        return False
    if tracklet.sure_detections >= 2 or not tracklet.travels or at_s - tracklet.moved_s > 0.5:
        return False
    if (
        len(tracklet.opinions) >= (ENOUGH_OPINIONS if tracklet.is_vouched_for else MAX_OPINIONS)
        or not tracklet.misses
    ):
        return False
    # Waiting longer each time, and longer still for a thing half in view, gets different views of it.
    wait_s = 0.15 * 2 ** len(tracklet.opinions) * (1.5 if tracklet.box.touches_edge else 1)
    if at_s - tracklet.opinion_s < wait_s:
        return False
    # A shadow or a swinging bag is explained by its owner.
    return not any(
        other.is_confirmed
        and other is not tracklet
        and tracklet.box.fraction_inside(other.box.expanded(0.3)) > 0.5
        for other in everything
    )


def _weigh(tracklet: Tracklet, odds: Mapping[Label, float]) -> None:
    """One fair opinion vouches for a tracklet, until later ones fail to bear it out."""
    for label, chance in odds.items():
        tracklet.votes[label] += chance
    asked = len(tracklet.opinions)
    kin = family(tracklet.label)
    support = sorted(sum(opinion.get(label, 0.0) for label in kin) for opinion in tracklet.opinions)
    is_fluke = asked >= ENOUGH_OPINIONS and support[-2] < 0.2
    tracklet.is_vouched_for = sum(support) >= min(max(0.25 * asked, 0.5), 1.0) and not is_fluke
    something = sum(sum(opinion.values()) for opinion in tracklet.opinions)
    if not tracklet.is_vouched_for and asked >= ENOUGH_OPINIONS and something / asked >= 0.5:
        # The opinions agree that something came, but not on what.
        tracklet.votes[Label.UNKNOWN] += something
        tracklet.is_vouched_for = True
