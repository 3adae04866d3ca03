"""One frame, what its camera usually shows, and the things that stand out in it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from camera.box import WHOLE_PICTURE, Box
from camera.detection import Detector
from camera.labels import Label
from camera.pictures import Rgb, cut, surround

LEAST_OTHERS = 5
"""Frames, from which a median can tell what stays from what passes."""
_WIDTH = 320
_MOST_CHANGES = 4
_SMALL = 0.25
"""Of the picture's side. The detector gets a closer look at a change that is smaller."""


@dataclass(frozen=True, slots=True)
class Thing:
    box: Box
    label: Label | None
    """None for a change that the detector cannot name."""
    is_sure: bool
    is_new: bool
    """Whether it lies where the picture differs from the usual."""


def usual_of(frames: Sequence[Rgb], shape: tuple[int, ...] | None = None) -> Rgb | None:
    """Their median, which is empty even if none of them is."""
    if len(frames) < LEAST_OTHERS:
        return None
    size = (shape or frames[0].shape)[1::-1]
    stack = np.stack([cv2.resize(each, size, interpolation=cv2.INTER_AREA) for each in frames])
    stack.partition(len(stack) // 2, axis=0)
    return np.array(stack[len(stack) // 2], np.uint8)


class Scene:
    """Each part is worked out when a question first needs it."""

    def __init__(
        self, rgb: Rgb, others: Callable[[], Sequence[Rgb]], detector: Callable[[], Detector]
    ) -> None:
        """`others` are frames of the same view at other times."""
        self.rgb = rgb
        self._others, self._detector = others, detector

    @cached_property
    def usual(self) -> Rgb | None:
        return usual_of(self._others(), self.rgb.shape)

    @cached_property
    def things(self) -> list[Thing]:
        """The largest first."""
        detector, changes = self._detector(), self._changes
        found = self._detect(detector, WHOLE_PICTURE)
        for change in changes:
            if change.size < _SMALL and not any(
                each.box.overlap(change) > 0.5 and each.is_sure for each in found
            ):
                closer = self._detect(detector, surround(change, self.rgb.shape, 1.0))
                new = [each for each in closer if each.box.overlap(change) > 0.5]
                found = [
                    old for old in found if old.is_sure or all(old.box.iou(each.box) < 0.3 for each in new)
                ]
                found += [each for each in new if all(old.box.iou(each.box) < 0.3 for old in found)]
        unnamed = (
            c for c in changes if not any(each.is_sure and each.box.overlap(c) > 0.5 for each in found)
        )
        found += [Thing(change, None, is_sure=False, is_new=True) for change in unnamed]
        return sorted(found, key=lambda thing: -thing.box.area)

    def _detect(self, detector: Detector, region: Box) -> list[Thing]:
        found = []
        for each in detector.detect(cut(self.rgb, region)):
            box = each.box.within(region)
            is_new = any(box.overlap(change) > 0.5 for change in self._changes)
            if each.label:
                found.append(Thing(box, each.label, each.score >= detector.sure_score, is_new))
        return found

    @cached_property
    def _changes(self) -> list[Box]:
        """The strongest first."""
        if self.usual is None:
            return []
        now, usual = (_small(each) for each in (self.rgb, self.usual))
        # A camera's exposure follows what is in view, so the light as a whole is taken out.
        gain = np.median((now + 8) / (usual + 8), axis=(0, 1))
        difference = np.abs(now - ((usual + 8) * gain - 8)).max(axis=2)
        differs = (difference > max(6 * float(np.median(difference)), 10)).astype(np.uint8)
        joined = cv2.morphologyEx(differs, cv2.MORPH_CLOSE, np.ones((7, 7), np.uint8))
        _, regions, stats, _ = cv2.connectedComponentsWithStats(joined)
        strengths = np.bincount(regions.ravel(), (difference * differs).ravel())
        strongest = [each for each in np.argsort(-strengths) if each and stats[each, cv2.CC_STAT_AREA] >= 24]
        height, width = differs.shape
        return [
            Box(left / width, top / height, (left + across) / width, (top + down) / height)
            for left, top, across, down, _ in stats[strongest[:_MOST_CHANGES]].tolist()
        ]


def _small(rgb: Rgb) -> np.ndarray:
    size = _WIDTH, max(1, round(_WIDTH * rgb.shape[0] / rgb.shape[1]))
    return cv2.GaussianBlur(cv2.resize(rgb, size, interpolation=cv2.INTER_AREA).astype(np.float32), (0, 0), 1)
