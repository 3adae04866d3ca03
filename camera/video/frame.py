"""One decoded frame, converted to RGB or grey only on demand."""

import copy
import re
import threading
from typing import cast

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from numpy.typing import NDArray

from camera.ffmpeg import KNOWN_MATRICES
from camera.layout import Area
from camera.zones import black_out

# Pixel formats whose first plane is luma and nothing else.
_LUMA_FIRST = re.compile(r"(yuv[aj]?4\d\dp|gray)(\d+le)?|nv(12|16|21|24)")


class _PerThread(threading.local):
    """Holds one converter for each thread. A converter is slow to set up, and unsafe to share."""

    def __init__(self) -> None:
        self.converter = VideoReformatter()


_thread = _PerThread()


class Frame:
    """A frame that is upright, with square pixels and full-range levels, however it was stored."""

    def __init__(self, at_s: float, decoded: av.VideoFrame, pixel_aspect: float = 1.0) -> None:
        self.at_s = at_s
        self._decoded = decoded
        self._turns = round(decoded.rotation / 90) % 4
        self._rgb: NDArray[np.uint8] | None = None
        self._privacy: tuple[Area, ...] = ()
        self.width, self.height = self._turned(max(1, round(decoded.width * pixel_aspect)), decoded.height)

    def masked(self, privacy: tuple[Area, ...]) -> "Frame":
        """Returns the same frame with those areas black, in both `rgb` and `gray`."""
        if not privacy:
            return self
        masked = copy.copy(self)
        masked._rgb, masked._privacy = None, self._privacy + privacy
        return masked

    @property
    def is_transformed(self) -> bool:
        """Whether the stored image had to be rotated or stretched."""
        return self._turns != 0 or self.width != self._decoded.width

    def rgb(self) -> NDArray[np.uint8]:
        """Returns height x width x 3. Every call returns the same array, so copy it before drawing on it."""
        if self._rgb is None:
            width, height = self._turned(self.width, self.height)
            converted = _thread.converter.reformat(
                self._decoded,
                width,
                height,
                "rgb24",
                src_colorspace=None if self._decoded.colorspace in KNOWN_MATRICES else Colorspace.ITU601,
                src_color_range=ColorRange.JPEG if self._is_full_range() else ColorRange.MPEG,
                dst_color_range=ColorRange.JPEG,
                threads=1,
            )
            self._rgb = self._upright(cast(NDArray[np.uint8], converted.to_ndarray()))
        return self._rgb

    def gray(self, width: int) -> NDArray[np.uint8]:
        """Returns brightness from 0 to 255, scaled down to `width` columns with the aspect kept."""
        height = max(1, round(width * self.height / self.width))
        if not _LUMA_FIRST.fullmatch(self._decoded.format.name):
            small = cv2.resize(self.rgb(), (width, height), interpolation=cv2.INTER_AREA)
            return cast(NDArray[np.uint8], cv2.cvtColor(small, cv2.COLOR_RGB2GRAY))
        bits = self._decoded.format.components[0].bits
        plane = self._decoded.planes[0]
        raw = np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, -1)
        rows = raw if bits == 8 else raw.view(np.uint16)
        luma = cv2.resize(rows[:, : plane.width], self._turned(width, height), interpolation=cv2.INTER_AREA)
        black, white = (0, 2**bits - 1) if self._is_full_range() else (16 << bits - 8, 235 << bits - 8)
        levels = (luma.astype(np.float32) - black) * (255 / (white - black))
        return self._upright(levels.round().clip(0, 255).astype(np.uint8))

    def _is_full_range(self) -> bool:
        if self._decoded.color_range != ColorRange.UNSPECIFIED:
            return self._decoded.color_range == ColorRange.JPEG
        return self._decoded.format.is_rgb or self._decoded.format.name.startswith(("yuvj", "gray", "pal"))

    def _turned(self, width: int, height: int) -> tuple[int, int]:
        return (height, width) if self._turns % 2 else (width, height)

    def _upright(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        upright = np.rot90(pixels, self._turns)
        # A copy, since `pixels` may be the decoder's own.
        return black_out(upright.copy(), self._privacy) if self._privacy else np.ascontiguousarray(upright)
