"""USB and built-in cameras: AVFoundation on a Mac, Video4Linux elsewhere."""

import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import av
from av.container import Flags, InputContainer

from camera import errors
from camera.errors import SourceError
from camera.sources.stream import CameraStream, open_container, stream_of

# A blocking read of a device ignores PyAV's timeout. The flag has no name among FFmpeg's options.
_NON_BLOCKING = {"fflags": f"+{Flags.non_block.value}", "analyzeduration": "500000"}
_SCREEN = "Capture screen"
# What FFmpeg's avfoundation would read as an index, a screen, a keyword or a sound device, and not as a name.
_NOT_A_NAME = re.compile(rf"\s*[-+]?\d|{_SCREEN}|none|default|.*:")
_MAC_ADVICE = "check that it is there, and allowed under Privacy & Security > Camera"
_LINUX_NAMES = (Path("/dev/v4l/by-id"), Path("/dev/v4l/by-path"))
# PyAV lists a Mac's devices by changing FFmpeg's log level, which all threads share.
_listing = threading.Lock()


@dataclass(frozen=True, slots=True)
class WebcamDevice:
    demuxer: str
    target: str
    modes: tuple[dict[str, str], ...]
    """Options to try in turn, since a device refuses any mode that it lacks."""
    advice: str
    is_unchanged: Callable[[], bool] = lambda: True
    """Whether `target` still means the device that was looked up."""


def stable_name(name: str, platform: str = sys.platform) -> str:
    """Returns the name to store for a webcam, because its number changes when devices are plugged in."""
    if platform == "darwin":
        cameras = _mac_cameras()
        if (index := _mac_index(name, cameras)) is None:
            return name
        full_name = cameras[index].partition(":")[0]
        # Two cameras of one model have the same name, and only the number tells the second from the first.
        return full_name if full_name and _mac_index(full_name, cameras) == index else name
    device = Path(f"/dev/video{name}" if name.isdecimal() else name)
    if device.is_symlink():
        return name
    links = (link for folder in _LINUX_NAMES for link in sorted(folder.glob("*")))
    return next((str(link) for link in links if link.resolve() == device), name)


def _mac_cameras() -> list[str]:
    """Returns the cameras' names in the order of AVFoundation's indexes. Screens are numbered after them."""
    try:
        with _listing:
            devices = av.enumerate_input_devices("avfoundation")
    except (ValueError, av.FFmpegError) as error:
        raise SourceError("unsupported", f"this build of PyAV cannot list webcams ({error})") from error
    names = [device.description for device in devices if "video" in device.media_types]
    return [name for name in names if not name.startswith(_SCREEN)]


def _mac_index(name: str, cameras: list[str]) -> int | None:
    """Returns the index of the camera with that number or name, or else of the first with that prefix."""
    if name.isdecimal():
        return int(name) if int(name) < len(cameras) else None
    return cameras.index(name) if name in cameras else _first_starting_with(name, cameras)


def _first_starting_with(name: str, cameras: list[str]) -> int | None:
    return next((index for index, camera in enumerate(cameras) if camera.startswith(name)), None)


def _find_mac_device(name: str) -> WebcamDevice:
    cameras = _mac_cameras()
    if (index := _mac_index(name, cameras)) is None:
        present = f"the cameras are: {', '.join(cameras)}" if cameras else "this Mac has no camera connected"
        raise errors.unreachable_error(f"webcam:{name}", f"{present}; {_MAC_ADVICE}")
    # The rate must be one that the device lists, which FFmpeg's default of 29.97 seldom is.
    sizes: tuple[dict[str, str], ...] = ({"video_size": "1280x720"}, {})
    rates = ("30", "25", "15", "30000/1001", "60")
    modes = tuple({"framerate": rate, "pixel_format": "nv12"} | size for size in sizes for rate in rates)
    full_name = cameras[index]
    if not _NOT_A_NAME.match(full_name) and _first_starting_with(full_name, cameras) == index:
        return WebcamDevice("avfoundation", f"{full_name}:none", modes, _MAC_ADVICE)
    # FFmpeg would take "4K Webcam" for index 4. An index becomes a screen's if a camera is unplugged.
    return WebcamDevice(
        "avfoundation", f"{index}:none", modes, _MAC_ADVICE, lambda: _mac_cameras() == cameras
    )


def find_device(name: str, platform: str = sys.platform) -> WebcamDevice:
    """Returns the camera with that name or number, and never a screen. Raises `SourceError`."""
    if platform == "darwin":
        return _find_mac_device(name)
    # Uncompressed 720p is more than USB 2 carries at full rate. The driver picks the nearest size it has.
    modes: tuple[dict[str, str], ...] = ({"input_format": "mjpeg", "video_size": "1280x720"}, {})
    advice = "check that it is there, that nothing else uses it, and that you are in the video group"
    return WebcamDevice("v4l2", f"/dev/video{name}" if name.isdecimal() else name, modes, advice)


@contextmanager
def open_webcam(device: WebcamDevice, source: str, timeout_s: float) -> Iterator[CameraStream]:
    if not any(device.demuxer in names.split(",") for names in av.formats_available):
        raise SourceError("unsupported", f"this build of PyAV cannot read webcams ({device.demuxer})")
    cause = ""
    for mode in device.modes:
        opened = open_container(device.target, device.demuxer, mode | _NON_BLOCKING, timeout_s)
        if isinstance(opened, InputContainer):
            with opened:
                if not device.is_unchanged():
                    raise errors.unreachable_error(
                        source, "a camera was plugged in or out while it was opened"
                    )
                yield stream_of(opened, source, timeout_s, has_timestamps=False)
            return
        cause = str(opened.strerror).lower()
    raise errors.unreachable_error(source, f"{cause}; {device.advice}")
