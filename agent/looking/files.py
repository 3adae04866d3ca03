"""A moment of a video file, or a picture, as a scene."""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from agent.errors import BadInput
from agent.looking.scene import Scene
from camera.detection import Detector
from camera.pictures import FRAME_SIDE_PX, Rgb
from camera.video import VideoError, VideoFile
from vlm_engine.answering.limits import MAX_PICTURE_SIDE

NUM_OTHERS = 15
NEARBY_S = 300.0
"""The others come from this near, since the light changes."""
_LONGEST_SIDE = 3 * FRAME_SIDE_PX // 2
_STILLS = ("JPEG", "PNG", "WEBP", "BMP")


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
    too_large = f"{path}: each side of a picture may be at most {MAX_PICTURE_SIDE} pixels"
    try:
        with Image.open(path, formats=_STILLS) as image:
            if max(image.size) > MAX_PICTURE_SIDE:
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
