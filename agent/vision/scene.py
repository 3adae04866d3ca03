"""One frame, its camera's background, and the objects in it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from agent.errors import BadInput
from camera.detection import Detector
from camera.snapshots import FRAME_SIDE_PX, Rgb, crop_image, square_around
from camera.types import FULL_FRAME, Box, Label
from camera.video import VideoError, VideoFile
from vlm_engine.types import MAX_IMAGE_SIDE

LEAST_OTHERS = 5
"""Frames, from which a median can tell what stays from what passes."""
_WIDTH = 320
_MOST_CHANGES = 4
_SMALL = 0.25
"""Of the picture's side. The detector gets a closer look at a change that is smaller."""

NUM_OTHERS = 15
NEARBY_S = 300.0
"""The others come from this near, since the light changes."""
_LONGEST_SIDE = 3 * FRAME_SIDE_PX // 2
_STILLS = ("JPEG", "PNG", "WEBP", "BMP")

# MERGED
# One frame, what its camera usually shows, and the things that stand out in it.


@dataclass(frozen=True, slots=True)
class SceneObject:
    box: Box
    label: Label | None
    """None for a change that the detector cannot name."""
    is_sure: bool
    is_new: bool
    """Whether it lies where the picture differs from the usual."""


def median_background(frames: Sequence[Rgb], shape: tuple[int, ...] | None = None) -> Rgb | None:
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
    def background(self) -> Rgb | None:
        return median_background(self._others(), self.rgb.shape)

    @cached_property
    def objects(self) -> list[SceneObject]:
        """The largest first."""
        detector, changes = self._detector(), self._changes
        found = self._detect(detector, FULL_FRAME)
        for change in changes:
            if change.size < _SMALL and not any(
                each.box.overlap(change) > 0.5 and each.is_sure for each in found
            ):
                closer = self._detect(detector, square_around(change, self.rgb.shape, 1.0))
                new = [each for each in closer if each.box.overlap(change) > 0.5]
                found = [
                    old for old in found if old.is_sure or all(old.box.iou(each.box) < 0.3 for each in new)
                ]
                found += [each for each in new if all(old.box.iou(each.box) < 0.3 for old in found)]
        unnamed = (
            c for c in changes if not any(each.is_sure and each.box.overlap(c) > 0.5 for each in found)
        )
        found += [SceneObject(change, None, is_sure=False, is_new=True) for change in unnamed]
        return sorted(found, key=lambda thing: -thing.box.area)

    def _detect(self, detector: Detector, region: Box) -> list[SceneObject]:
        found = []
        for each in detector.detect(crop_image(self.rgb, region)):
            box = each.box.from_region(region)
            is_new = any(box.overlap(change) > 0.5 for change in self._changes)
            if each.label:
                found.append(SceneObject(box, each.label, each.score >= detector.sure_score, is_new))
        return found

    @cached_property
    def _changes(self) -> list[Box]:
        """The strongest first."""
        if self.background is None:
            return []
        now, usual = (_small(each) for each in (self.rgb, self.background))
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


# MERGED
# A moment of a video file, or a picture, as a scene.


def scene_in_file(path: Path, at_s: float, detector: Callable[[], Detector]) -> Scene:
    if not 0 <= at_s < float("inf"):
        raise BadInput(f"the moment must be 0 seconds or later, not {at_s}")
    try:
        video = VideoFile(path)
    except VideoError as error:
        if (still := _still(path)) is None:
            raise BadInput(str(error)) from error
        return Scene(still, tuple, detector)
    if (rgb := _frame_at(video, at_s)) is None:
        raise BadInput(f"{path} ends before {at_s:g} s")
    return Scene(rgb, lambda: _others(video, at_s), detector)


def _others(video: VideoFile, at_s: float) -> list[Rgb]:
    first, last = max(0.0, at_s - NEARBY_S), min(video.expected_seconds or at_s, at_s + NEARBY_S)
    frames = (_frame_at(video, each) for each in np.linspace(first, last, NUM_OTHERS, endpoint=False))
    return [each for each in frames if each is not None]


def _frame_at(video: VideoFile, at_s: float) -> Rgb | None:
    try:
        with video:
            frame = next(video.frames(at_s), None)
    except VideoError as error:
        raise BadInput(str(error)) from error
    return _bounded(frame.rgb()) if frame else None


def _still(path: Path) -> Rgb | None:
    too_large = f"{path}: each side of a picture may be at most {MAX_IMAGE_SIDE} pixels"
    try:
        with Image.open(path, formats=_STILLS) as image:
            if max(image.size) > MAX_IMAGE_SIDE:
                raise BadInput(too_large)
            return _bounded(np.asarray(ImageOps.exif_transpose(image).convert("RGB")))
    except Image.DecompressionBombError:
        raise BadInput(too_large) from None
    except (UnidentifiedImageError, OSError, SyntaxError):
        return None  # The caller has the video reader's account of what is wrong with it.


def _bounded(rgb: Rgb) -> Rgb:
    if (scale := _LONGEST_SIDE / max(rgb.shape)) >= 1:
        return rgb
    size = max(1, round(rgb.shape[1] * scale)), max(1, round(rgb.shape[0] * scale))
    return np.asarray(cv2.resize(rgb, size, interpolation=cv2.INTER_AREA), np.uint8)
