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

MIN_BACKGROUND_FRAMES = 5
"""With fewer, a median cannot separate the background from what passes through it."""
NUM_BACKGROUND_FRAMES = 15
BACKGROUND_WINDOW_S = 300.0
"""A file's background frames come from this close to the moment, since the light changes."""
_DIFFERENCE_WIDTH_PX = 320
_MAX_CHANGES = 4
_SMALL_CHANGE = 0.25
"""As a share of the frame's side. The detector is run again on a crop of any smaller change."""
_MAX_SIDE_PX = 3 * FRAME_SIDE_PX // 2
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP")


@dataclass(frozen=True, slots=True)
class SceneObject:
    box: Box
    label: Label | None
    """None for a change that the detector cannot name."""
    is_sure: bool
    is_new: bool
    """Whether it lies where the frame differs from the background."""


def median_background(frames: Sequence[Rgb], shape: tuple[int, ...] | None = None) -> Rgb | None:
    """Returns the median of each pixel. That removes passing objects, even if every frame has some."""
    if len(frames) < MIN_BACKGROUND_FRAMES:
        return None
    size = (shape or frames[0].shape)[1::-1]
    stack = np.stack([cv2.resize(each, size, interpolation=cv2.INTER_AREA) for each in frames])
    stack.partition(len(stack) // 2, axis=0)
    return np.array(stack[len(stack) // 2], np.uint8)


class Scene:
    """One frame. Its background and objects are computed when a question first needs them."""

    def __init__(
        self, rgb: Rgb, other_frames: Callable[[], Sequence[Rgb]], detector: Callable[[], Detector]
    ) -> None:
        """`other_frames` are frames of the same view at other times."""
        self.rgb = rgb
        self._other_frames, self._detector = other_frames, detector

    @cached_property
    def background(self) -> Rgb | None:
        return median_background(self._other_frames(), self.rgb.shape)

    @cached_property
    def objects(self) -> list[SceneObject]:
        """The detections, and the changes that no detection explains, largest first."""
        detector, changes = self._detector(), self._changes
        found = self._detect(detector, FULL_FRAME)
        for change in changes:
            if change.size < _SMALL_CHANGE and not any(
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
        return sorted(found, key=lambda each: -each.box.area)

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
        """The regions that differ from the background, strongest first."""
        if self.background is None:
            return []
        now, background = (_shrink_and_blur(each) for each in (self.rgb, self.background))
        # A camera's exposure changes with what is in view, so the overall gain is removed.
        gain = np.median((now + 8) / (background + 8), axis=(0, 1))
        difference = np.abs(now - ((background + 8) * gain - 8)).max(axis=2)
        differs = (difference > max(6 * float(np.median(difference)), 10)).astype(np.uint8)
        joined = cv2.morphologyEx(differs, cv2.MORPH_CLOSE, np.ones((7, 7), np.uint8))
        _, regions, stats, _ = cv2.connectedComponentsWithStats(joined)
        strengths = np.bincount(regions.ravel(), (difference * differs).ravel())
        strongest = [each for each in np.argsort(-strengths) if each and stats[each, cv2.CC_STAT_AREA] >= 24]
        height, width = differs.shape
        return [
            Box(left / width, top / height, (left + across) / width, (top + down) / height)
            for left, top, across, down, _ in stats[strongest[:_MAX_CHANGES]].tolist()
        ]


def _shrink_and_blur(rgb: Rgb) -> np.ndarray:
    size = _DIFFERENCE_WIDTH_PX, max(1, round(_DIFFERENCE_WIDTH_PX * rgb.shape[0] / rgb.shape[1]))
    return cv2.GaussianBlur(cv2.resize(rgb, size, interpolation=cv2.INTER_AREA).astype(np.float32), (0, 0), 1)


def scene_in_file(path: Path, at_s: float, detector: Callable[[], Detector]) -> Scene:
    """Returns the scene at one moment of a video file, or in an image file."""
    if not 0 <= at_s < float("inf"):
        raise BadInput(f"the moment must be 0 seconds or later, not {at_s}")
    try:
        video = VideoFile(path)
    except VideoError as error:
        if (image := _read_image(path)) is None:
            raise BadInput(str(error)) from error
        return Scene(image, tuple, detector)
    if (rgb := _frame_at(video, at_s)) is None:
        raise BadInput(f"{path} ends before {at_s:g} s")
    return Scene(rgb, lambda: _background_frames(video, at_s), detector)


def _background_frames(video: VideoFile, at_s: float) -> list[Rgb]:
    first_s = max(0.0, at_s - BACKGROUND_WINDOW_S)
    last_s = min(video.expected_seconds or at_s, at_s + BACKGROUND_WINDOW_S)
    times_s = np.linspace(first_s, last_s, NUM_BACKGROUND_FRAMES, endpoint=False)
    frames = (_frame_at(video, each) for each in times_s)
    return [each for each in frames if each is not None]


def _frame_at(video: VideoFile, at_s: float) -> Rgb | None:
    try:
        with video:
            frame = next(video.frames(at_s), None)
    except VideoError as error:
        raise BadInput(str(error)) from error
    return _limit_size(frame.rgb()) if frame else None


def _read_image(path: Path) -> Rgb | None:
    too_large = f"{path}: each side of a picture may be at most {MAX_IMAGE_SIDE} pixels"
    try:
        with Image.open(path, formats=_IMAGE_FORMATS) as image:
            if max(image.size) > MAX_IMAGE_SIDE:
                raise BadInput(too_large)
            return _limit_size(np.asarray(ImageOps.exif_transpose(image).convert("RGB")))
    except Image.DecompressionBombError:
        raise BadInput(too_large) from None
    except (UnidentifiedImageError, OSError, SyntaxError):
        return None  # The caller reports the video reader's error.


def _limit_size(rgb: Rgb) -> Rgb:
    if (scale := _MAX_SIDE_PX / max(rgb.shape)) >= 1:
        return rgb
    size = max(1, round(rgb.shape[1] * scale)), max(1, round(rgb.shape[0] * scale))
    return np.asarray(cv2.resize(rgb, size, interpolation=cv2.INTER_AREA), np.uint8)
