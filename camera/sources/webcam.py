"""USB and built-in cameras: AVFoundation on a Mac, Video4Linux elsewhere."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import av
from av.container import Flags, InputContainer

from camera.sources import errors
from camera.sources.demuxing import open_container, stream_of
from camera.sources.errors import SourceError
from camera.sources.stream import Stream

# A blocking read of a device ignores PyAV's timeout. The flag has no name among FFmpeg's options.
_NON_BLOCKING = {"fflags": f"+{Flags.non_block.value}", "analyzeduration": "500000"}


@dataclass(frozen=True, slots=True)
class Device:
    demuxer: str
    target: str
    modes: tuple[dict[str, str], ...]
    """Options to try in turn, since a device refuses any mode that it lacks."""
    advice: str


def find_device(name: str, platform: str = sys.platform) -> Device:
    if platform == "darwin":
        # The rate must be one that the device lists, which FFmpeg's default of 29.97 seldom is.
        sizes: tuple[dict[str, str], ...] = ({"video_size": "1280x720"}, {})
        rates = ("30", "25", "15", "30000/1001", "60")
        modes = tuple({"framerate": rate, "pixel_format": "nv12"} | size for size in sizes for rate in rates)
        advice = "check that it is there, and allowed under Privacy & Security > Camera"
        return Device("avfoundation", f"{name}:none", modes, advice)
    # Uncompressed 720p is more than USB 2 carries at full rate. The driver picks the nearest size it has.
    modes = ({"input_format": "mjpeg", "video_size": "1280x720"}, {})
    advice = "check that it is there, that nothing else uses it, and that you are in the video group"
    return Device("v4l2", f"/dev/video{name}" if name.isdecimal() else name, modes, advice)


@contextmanager
def open_webcam(device: Device, place: str, timeout_s: float) -> Iterator[Stream]:
    if not any(device.demuxer in names.split(",") for names in av.formats_available):
        raise SourceError("unsupported", f"this build of PyAV cannot read webcams ({device.demuxer})")
    cause = ""
    for mode in device.modes:
        opened = open_container(device.target, device.demuxer, mode | _NON_BLOCKING, timeout_s)
        if isinstance(opened, InputContainer):
            with opened:
                yield stream_of(opened, place, timeout_s, has_timestamps=False)
            return
        cause = str(opened.strerror).lower()
    raise errors.unreachable(place, f"{cause}; {device.advice}")
