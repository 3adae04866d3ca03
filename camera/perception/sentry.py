"""A cheap look at a camera every second or two: has anything moved, and can it still see?"""

import math
from dataclasses import dataclass

from camera.layout import Layout
from camera.masks import covered_pixels
from camera.motion import SEE_THROUGH, Background
from camera.perception.eyesight import Eyesight, Sight
from camera.video import Frame

WIDTH_PX = 320


@dataclass(frozen=True, slots=True)
class Finding:
    has_motion: bool
    sight: Sight
    since_s: float


class Sentry:
    def __init__(self, layout: Layout) -> None:
        self._privacy = layout.privacy
        self._background = Background(layout.ignore + layout.privacy)
        self._eyesight = Eyesight()
        self._has_looked = False

    def check(self, frame: Frame, is_keyframe: bool) -> Finding:
        # Shrinking by a whole factor is several times faster.
        gray = frame.gray(frame.width // math.ceil(frame.width / WIDTH_PX))
        motion = self._background.compare(gray, frame.at_s)
        has_motion = (motion.is_upheaval and self._has_looked) or any(
            blob.is_moving and motion.transparency(blob.box) < SEE_THROUGH for blob in motion.blobs
        )
        self._has_looked = True
        masked = covered_pixels(self._privacy, *gray.shape)
        return Finding(has_motion, *self._eyesight.examine(gray, frame.at_s, masked, is_keyframe))

    def interrupt(self) -> None:
        self._eyesight.interrupt()
