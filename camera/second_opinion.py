"""Asks another model about motion that travels like an object and that the detector cannot explain."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Protocol

from camera.labels import Label, family
from camera.pictures import Rgb, cut, surround
from camera.tracking.tracklet import Tracklet
from camera.video import Frame

MAX_OPINIONS = 4
"""For one tracklet."""
BETWEEN_OPINIONS_S = 0.3
HISTORY_STEP_S = 1.5
HISTORY_FRAMES = 4


class SecondOpinion(Protocol):
    def judge(self, crop: Rgb, before: Rgb) -> Mapping[Label, float]:
        """The odds that each kind of thing is in `crop` and was not in `before`, the same place earlier.

        What is left of 1 is the chance that nothing came: a shadow, a light, leaves, rain.
        """
        ...


class Consultation:
    def __init__(self, second_opinion: SecondOpinion) -> None:
        self._second_opinion = second_opinion
        self._history: deque[Frame] = deque(maxlen=HISTORY_FRAMES)
        self._asked_s = -math.inf

    def consult(self, tracklets: Sequence[Tracklet], frame: Frame) -> Tracklet | None:
        """Asks about the tracklet that most needs it, if any does, and returns that one."""
        if not self._history or frame.at_s - self._history[-1].at_s >= HISTORY_STEP_S:
            self._history.append(frame)
        waiting = [tracklet for tracklet in tracklets if _needs_opinion(tracklet, tracklets, frame.at_s)]
        if not waiting or frame.at_s - self._asked_s < BETWEEN_OPINIONS_S:
            return None
        subject = min(waiting, key=lambda tracklet: (len(tracklet.opinions), -tracklet.box.area))
        self._asked_s = subject.opinion_s = frame.at_s
        region = surround(subject.box.clipped(), (frame.height, frame.width), margin=0.35)
        earlier = [past for past in self._history if past.at_s <= subject.start_s] or [self._history[0]]
        odds = self._second_opinion.judge(cut(frame.rgb(), region), cut(earlier[-1].rgb(), region))
        subject.opinions.append(odds)
        _weigh(subject, odds)
        return subject


def _needs_opinion(tracklet: Tracklet, everything: Sequence[Tracklet], at_s: float) -> bool:
    if tracklet.sure_detections >= 2 or not tracklet.travels or at_s - tracklet.moved_s > 0.5:
        return False
    if len(tracklet.opinions) >= MAX_OPINIONS or not tracklet.misses:
        return False
    # Waiting longer each time, and longer still for a thing half in view, gets different views of it.
    wait_s = 0.3 * len(tracklet.opinions) * (2 if tracklet.box.touches_edge else 1)
    if at_s - tracklet.opinion_s < wait_s:
        return False
    # A crop of a shadow or a swinging bag would show its owner, and be named after them.
    return not any(
        other.is_named and other is not tracklet and tracklet.box.inside(other.box.grown(0.3)) > 0.5
        for other in everything
    )


def _weigh(tracklet: Tracklet, odds: Mapping[Label, float]) -> None:
    """One strong opinion vouches for a tracklet, and so do two fair ones that agree."""
    for label, chance in odds.items():
        tracklet.votes[label] += chance
    kin = family(tracklet.label)
    support = sum(
        chance for opinion in tracklet.opinions for label, chance in opinion.items() if label in kin
    )
    if support >= 0.85 and support / len(tracklet.opinions) >= 0.4:
        tracklet.is_vouched_for = True
