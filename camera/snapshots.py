"""Takes JPEG snapshots and crops, and applies privacy masks to existing ones."""

import io
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from camera.layout import Area
from camera.types import FULL_FRAME, Box, DetectedEvent, Snapshot, TrackedObject
from camera.zones import covered_pixels

Rgb = NDArray[np.uint8]

FRAME_SIDE_PX = 1280
CROP_SIDE_PX = 512
CROP_MARGIN = 0.15
MIN_CROP_PX = 40
JPEG_QUALITY = 88


def square_around(box: Box, shape: tuple[int, ...], margin: float) -> Box:
    """Returns a square of pixels around the box, moved inside the frame, or as nearly square as fits."""
    height, width = shape[:2]
    side = max(max(box.width * width, box.height * height) * (1 + 2 * margin), MIN_CROP_PX)
    return centred_window(box, min(side / width, 1.0), min(side / height, 1.0))


def centred_window(box: Box, width: float, height: float) -> Box:
    """Returns a window of that size inside the frame, centred on the box as nearly as possible."""
    x, y = box.centre
    left, top = min(max(x - width / 2, 0.0), 1 - width), min(max(y - height / 2, 0.0), 1 - height)
    return Box(left, top, left + width, top + height)


def crop_image(rgb: Rgb, region: Box) -> Rgb:
    return np.ascontiguousarray(rgb[region.pixels(rgb.shape)])


def take_snapshot(rgb: Rgb, at_s: float) -> Snapshot:
    return Snapshot(at_s, _jpeg(rgb, FRAME_SIDE_PX))


def take_crop(rgb: Rgb, box: Box, at_s: float) -> Snapshot:
    return Snapshot(at_s, _jpeg(crop_image(rgb, square_around(box, rgb.shape, CROP_MARGIN)), CROP_SIDE_PX))


def _jpeg(rgb: Rgb, max_side_px: int) -> bytes:
    height, width = rgb.shape[:2]
    scale = min(max_side_px / max(height, width), 1.0)
    size = (max(round(width * scale), 1), max(round(height * scale), 1))
    bgr = cv2.cvtColor(cv2.resize(rgb, size, interpolation=cv2.INTER_AREA), cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1].tobytes()


def redact_frame(jpeg: bytes, privacy: tuple[Area, ...]) -> bytes:
    """Blacks privacy masks out of a JPEG of a whole frame."""
    return _redact(jpeg, privacy, _shape(jpeg), [FULL_FRAME])


def redact_event(event: DetectedEvent, privacy: tuple[Area, ...]) -> DetectedEvent:
    """Blacks privacy masks out of an event's images, which may be older than the masks."""
    if not privacy:
        return event
    shape = _shape(event.frames[0].jpeg) if event.frames else (FRAME_SIDE_PX, FRAME_SIDE_PX)

    def redact_crop(crop: Snapshot, track: TrackedObject) -> Snapshot:
        # A crop's position is not stored, so it is masked at the track points before and after it.
        index = bisect_left(track.path, crop.at_s, key=lambda point: point.at_s)
        around = track.path[max(index - 1, 0) : index + 1]
        regions = [square_around(point.box, shape, CROP_MARGIN) for point in around]
        return replace(crop, jpeg=_redact(crop.jpeg, privacy, shape, regions))

    return replace(
        event,
        frames=tuple(replace(frame, jpeg=redact_frame(frame.jpeg, privacy)) for frame in event.frames),
        tracks=tuple(
            replace(track, crops=tuple(redact_crop(crop, track) for crop in track.crops))
            for track in event.tracks
        ),
    )


def _shape(jpeg: bytes) -> tuple[int, int]:
    with Image.open(io.BytesIO(jpeg)) as image:
        return image.height, image.width


def _redact(jpeg: bytes, privacy: tuple[Area, ...], shape: tuple[int, int], regions: Sequence[Box]) -> bytes:
    """Masks a JPEG that shows one of `regions` of a frame of that shape."""
    covered = covered_pixels(privacy, *shape).view(np.uint8)
    parts = [part for region in regions if (part := covered[region.pixels(shape)]).any()]
    if not parts:
        return jpeg
    with Image.open(io.BytesIO(jpeg)) as image:
        pixels = np.array(image.convert("RGB"))
        for part in parts:
            pixels[cv2.resize(part, image.size, interpolation=cv2.INTER_NEAREST) > 0] = 0
    out = io.BytesIO()
    Image.fromarray(pixels).save(out, "JPEG", quality=JPEG_QUALITY)
    return out.getvalue()
