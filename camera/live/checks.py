"""Cheap checks of a camera every second or two: motion, a covered lens and a frozen image.

Sizes in pixels are for a grey image about 320 wide, and grey levels run from 0 to 255.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np
from numpy.typing import NDArray

from camera.layout import Layout
from camera.motion import SHADOW_TRANSPARENCY, GrayLevels, Mask, MotionDetector, ema_weight
from camera.video import Frame
from camera.zones import covered_pixels

TamperState = Literal["clear", "frozen", "covered"]
Gray = NDArray[np.uint8]

FINE_PX, COARSE_PX = 1.2, 2.4
"""An edge is the difference between two blurs. Finer than these is noise, and coarser is light and shade."""
HALO_PX = 8
"""How far those blurs, and the blocks of a video codec, spread an edge."""
BORDER_PX = 5
"""This much of the image's border is left out, because there the blurs turn shading into an edge."""
MIN_EDGE_LEVELS = 1.0
"""A sharp step of 6 levels gives this. Compression leaves smaller steps on a plain surface."""
MIN_EDGE_CONTRAST = 0.02
"""As a share of the range of brightness. Light through a cloth has a wide range, and no sharp step."""
NOISE_MEDIANS = 6.0
"""An edge must be this many times the median. That is four standard deviations of the noise."""
SURE_EDGE_LEVELS = 12.0
"""No noise is this strong after blurring. It caps the threshold, so an all-texture image has edges."""
TEXT_LEVELS = 3.0
"""Text is made to be read, so its edges are at least this strong."""
MAX_TEXT_HEIGHT, MAX_TEXT_WIDTH = 0.2, 0.9
"""Shares of the image's sides: two lines of large text, and narrower than a horizon."""
MIN_TEXT_ASPECT = 1.5
"""Text is wider than it is tall, and a lamp is not."""

COVERED_S = 10.0
"""Longer than someone takes to pass in front of the lens, or a camera to switch to infrared."""
TYPICAL_DETAIL_S = 600.0
"""The time constant of the typical amount of detail. It follows dusk, but not a cloth over the lens."""
BLANK_SHARE = 0.002
"""With a smaller share of edge pixels, an image shows less than the outline of one small object."""
SPARSE_SHARE, LOST_DETAIL = 0.03, 0.2
"""An image is covered if its share of edges is under `SPARSE_SHARE` and `LOST_DETAIL` of the typical."""

FROZEN_S = 30.0
"""An image is frozen if two keyframes this far apart match. Sensor noise makes live ones differ."""
SAME_SHARE = 0.1
"""Keyframes match if at most this share of their edge pixels differ.

Even faint noise changes about half of them. An on-screen clock changes only a few, through the codec.
"""
NEW_SHARE, NEW_KEYFRAMES = 0.25, 3
"""The image is live once this many keyframes in a row differ this much from all earlier ones.

One alone may be the encoder changing its quality.
"""
MAX_KEYFRAMES, KEYFRAME_STEP_S = 32, 1.9
"""How many keyframes are kept, and their shortest spacing: together about twice `FROZEN_S`."""
CHANGE_LEVELS = 40
"""A change this large is a clock's digit or a movement, and not compression."""
MAX_CLOCK_SHARE = 0.04
"""An on-screen clock changes no more than this share of the pixels, in no more rows than text fills."""

WIDTH_PX = 320
"""Frames are shrunk to at most this width for the checks."""


class TamperDetector:
    """Notices that a camera sends frames but shows nothing, because it is frozen or covered."""

    def __init__(self) -> None:
        self._at_s: float | None = None
        self._detailed_s = 0.0
        self._typical_detail: float | None = None
        self._is_keyframe_blank = False
        self._edges, self._freeze = _EdgeFinder(), _FreezeDetector()

    def examine(self, gray: Gray, at_s: float, masked: Mask, is_keyframe: bool) -> tuple[TamperState, float]:
        """Takes a frame every second or two. Returns the camera's state, and when that state began."""
        if self._at_s is None or at_s < self._at_s:
            self._at_s = self._detailed_s = at_s
            self._freeze = _FreezeDetector()
        edges, detail = self._edges.find(gray, masked, is_keyframe)
        typical = detail if self._typical_detail is None else self._typical_detail
        min_detail = max(min(LOST_DETAIL * typical, SPARSE_SHARE), BLANK_SHARE)
        if is_keyframe:
            self._is_keyframe_blank = detail < min_detail
        elif self._is_keyframe_blank:
            # Between keyframes, a codec turns noise into small blocks.
            min_detail = max(min_detail, SPARSE_SHARE)
        if detail >= min_detail:
            self._detailed_s = at_s
            weight = float(ema_weight(at_s - self._at_s, TYPICAL_DETAIL_S))
            self._typical_detail = typical + (detail - typical) * weight
        self._at_s = at_s
        self._freeze.update(gray, at_s, edges, is_keyframe)
        if at_s - self._detailed_s >= COVERED_S:
            return "covered", self._detailed_s
        if self._freeze.since_s is not None:
            return "frozen", self._freeze.since_s
        return "clear", at_s

    def interrupt(self) -> None:
        """Restarts the timers after a gap in the frames. The scene's typical detail is kept."""
        self._at_s = None


class _EdgeFinder:
    """Finds the edges of the scene itself: not noise, on-screen text or a mask's outline."""

    def __init__(self) -> None:
        self._last: GrayLevels | None = None
        self._last_keyframe: GrayLevels | None = None
        self._keyframe_noise = 0.0

    def find(self, gray: Gray, masked: Mask, is_keyframe: bool) -> tuple[Mask, float]:
        """Returns the edges, and their share of the image."""
        levels = gray.astype(np.float32)
        band = np.asarray(cv2.GaussianBlur(levels, (0, 0), FINE_PX), np.float32)
        band -= cv2.GaussianBlur(levels, (0, 0), COARSE_PX, dst=levels)
        shown = np.zeros_like(masked)
        shown[BORDER_PX:-BORDER_PX, BORDER_PX:-BORDER_PX] = True
        if masked.any():
            shown &= ~_widened(masked)
        sample = band[::4, ::4][shown[::4, ::4]]
        if not sample.size:
            return np.zeros_like(masked), 0.0
        darkest, brightest = np.percentile(gray[::4, ::4][shown[::4, ::4]], (5, 95))
        floor = max(MIN_EDGE_LEVELS, MIN_EDGE_CONTRAST * float(brightest - darkest))
        threshold = min(max(NOISE_MEDIANS * self._noise(sample, is_keyframe), floor), SURE_EDGE_LEVELS)
        strength = np.abs(band, out=band)
        edges = (strength > threshold) & shown
        _erase_text(edges, (strength > max(threshold, TEXT_LEVELS)) & shown)
        return edges, np.count_nonzero(edges) / np.count_nonzero(shown)

    def _noise(self, sample: GrayLevels, is_keyframe: bool) -> float:
        """Returns the median strength of what changes between frames. Gravel and grass do not change."""
        change, self._last = _median_change(sample, self._last), sample
        if is_keyframe:  # Between keyframes a codec may hold the noise still.
            before, self._last_keyframe = self._last_keyframe, sample
            self._keyframe_noise = 0.0 if before is None else _median_change(sample, before)
        return min(max(change, self._keyframe_noise), float(np.median(np.abs(sample))))


def _median_change(now: GrayLevels, before: GrayLevels | None) -> float:
    """Estimates the noise in one image from its difference to another. It is infinite if there is none."""
    if before is None or before.shape != now.shape:
        return math.inf
    return float(np.median(np.abs(now - before))) / math.sqrt(2)


def _erase_text(edges: Mask, strong: Mask) -> None:
    """Removes edges that are shaped like a clock, a caption or a logo."""
    words = cv2.dilate(strong.view(np.uint8), np.ones((3, 2 * HALO_PX + 1), np.uint8))
    rows, columns = edges.shape
    for outline in cv2.findContours(words, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        left, top, width, height = cv2.boundingRect(outline)
        is_wide = MIN_TEXT_ASPECT * height <= width - 2 * HALO_PX <= MAX_TEXT_WIDTH * columns
        if is_wide and height <= MAX_TEXT_HEIGHT * rows:
            edges[max(top - HALO_PX, 0) : top + height + HALO_PX, left : left + width] = False


def _widened(mask: Mask) -> Mask:
    return np.asarray(cv2.dilate(mask.astype(np.uint8), np.ones((2 * HALO_PX + 1,) * 2, np.uint8)) > 0)


class _FreezeDetector:
    """Compares keyframes, leaving out an on-screen clock. Other frames may repeat even in live video."""

    def __init__(self) -> None:
        self.since_s: float | None = None
        """When the image froze, if it is frozen."""
        self._keyframes: deque[tuple[float, Gray]] = deque(maxlen=MAX_KEYFRAMES)
        self._clock: Mask = np.zeros((0, 0), np.bool_)
        """The pixels that have changed strongly since the oldest keyframe."""
        self._num_new = 0

    def update(self, gray: Gray, at_s: float, edges: Mask, is_keyframe: bool) -> None:
        if self._keyframes and self._has_moved(gray):
            self._reset()
        last_s = self._keyframes[-1][0] if self._keyframes else -math.inf
        if not is_keyframe or at_s - last_s < KEYFRAME_STEP_S:
            return
        if self._keyframes:
            self._compare(gray, at_s, edges & ~_widened(self._clock) if self._clock.any() else edges)
        if not self._keyframes:
            self._clock = np.zeros(gray.shape, np.bool_)
        self._keyframes.append((at_s, gray))

    def _has_moved(self, gray: Gray) -> bool:
        if gray.shape != self._clock.shape:
            return True
        self._clock |= cv2.absdiff(gray, self._keyframes[-1][1]) > CHANGE_LEVELS
        num_rows = np.count_nonzero(self._clock.any(axis=1))
        is_large = np.count_nonzero(self._clock) > MAX_CLOCK_SHARE * gray.size
        return bool(is_large or num_rows > MAX_TEXT_HEIGHT * gray.shape[0])

    def _compare(self, gray: Gray, at_s: float, edges: Mask) -> None:
        """Compares a keyframe with the earlier ones, at edges only: plain black or white never changes."""
        indices = np.flatnonzero(edges)
        if not indices.size:
            self._reset()
            return
        levels = gray.take(indices)
        differences = [(then_s, np.mean(then.take(indices) != levels)) for then_s, then in self._keyframes]
        self._num_new = self._num_new + 1 if min(share for _, share in differences) > NEW_SHARE else 0
        if self._num_new >= NEW_KEYFRAMES:
            self._reset()
        elif self.since_s is None and differences[-1][1] <= SAME_SHARE:
            same_s = next(then_s for then_s, share in differences if share <= SAME_SHARE)
            if at_s - same_s >= FROZEN_S:
                self.since_s = same_s

    def _reset(self) -> None:
        self._keyframes.clear()
        self.since_s, self._num_new = None, 0


@dataclass(frozen=True, slots=True)
class FrameCheck:
    has_motion: bool
    state: TamperState
    since_s: float


class FrameChecker:
    """Checks a frame for motion and tampering, at far less cost than the pipeline."""

    def __init__(self, layout: Layout) -> None:
        self._privacy = layout.privacy
        self._motion = MotionDetector(layout.ignore + layout.privacy)
        self._tamper = TamperDetector()
        self._has_background = False

    def check(self, frame: Frame, is_keyframe: bool) -> FrameCheck:
        # Shrinking by a whole factor is several times faster.
        gray = frame.gray(frame.width // math.ceil(frame.width / WIDTH_PX))
        motion = self._motion.compare(gray, frame.at_s)
        has_motion = (motion.is_scene_change and self._has_background) or any(
            blob.is_moving and motion.transparency(blob.box) < SHADOW_TRANSPARENCY for blob in motion.blobs
        )
        self._has_background = True
        masked = covered_pixels(self._privacy, *gray.shape)
        return FrameCheck(has_motion, *self._tamper.examine(gray, frame.at_s, masked, is_keyframe))

    def interrupt(self) -> None:
        self._tamper.interrupt()
