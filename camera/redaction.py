"""Blacks privacy masks out of pictures that may have been taken before the masks were drawn."""

import io
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
from PIL import Image

from camera.activity import Activity, Picture, Track
from camera.box import Box
from camera.layout import Area
from camera.masks import covered_pixels
from camera.pictures import CROP_MARGIN, FRAME_SIDE_PX, JPEG_QUALITY, surround

_WHOLE = Box(0.0, 0.0, 1.0, 1.0)


def redact_frame(jpeg: bytes, privacy: tuple[Area, ...]) -> bytes:
    return _redact(jpeg, privacy, _shape(jpeg), [_WHOLE])


def redact_activity(activity: Activity, privacy: tuple[Area, ...]) -> Activity:
    if not privacy:
        return activity
    shape = _shape(activity.frames[0].jpeg) if activity.frames else (FRAME_SIDE_PX, FRAME_SIDE_PX)

    def redact_crop(crop: Picture, track: Track) -> Picture:
        # Where a crop was cut is not kept, so it is masked as at both the sightings around its moment.
        index = bisect_left(track.path, crop.at_s, key=lambda sighting: sighting.at_s)
        around = track.path[max(index - 1, 0) : index + 1]
        regions = [surround(sighting.box, shape, CROP_MARGIN) for sighting in around]
        return replace(crop, jpeg=_redact(crop.jpeg, privacy, shape, regions))

    return replace(
        activity,
        frames=tuple(replace(frame, jpeg=redact_frame(frame.jpeg, privacy)) for frame in activity.frames),
        tracks=tuple(
            replace(track, crops=tuple(redact_crop(crop, track) for crop in track.crops))
            for track in activity.tracks
        ),
    )


def _shape(jpeg: bytes) -> tuple[int, int]:
    with Image.open(io.BytesIO(jpeg)) as image:
        return image.height, image.width


def _redact(jpeg: bytes, privacy: tuple[Area, ...], shape: tuple[int, int], regions: Sequence[Box]) -> bytes:
    """The picture shows one of `regions` of a frame of that shape."""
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
