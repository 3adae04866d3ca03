"""Sources that send separate JPEGs: MJPEG cameras, snapshot URLs and phones."""

import io
import queue
import re
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from camera import errors
from camera.errors import SourceError
from camera.ffmpeg import packet_of
from camera.sources.stream import TIMEOUT_S, CameraStream, open_container, video_of

_START = b"\xff\xd8\xff"
_START_OF_IMAGE, _END_OF_IMAGE = 0xD8, 0xD9
_FRAME_HEADERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
# After 0xFF, these are an escaped byte, padding or a restart, all of which belong to the compressed data.
_MARKER = re.compile(rb"\xff[^\x00\x01\xff\xd0-\xd7]")

_MIN_JPEG_STEP_S = 1 / 30

_MAX_WAITING_FRAMES = 4
_PHONE = "the phone"


@dataclass(frozen=True, slots=True)
class Jpeg:
    data: bytes = field(repr=False)
    width: int
    height: int


class JpegSplitter:
    """Finds JPEGs in a byte stream by their own markers, because cameras get multipart framing wrong.

    It skips each segment by its length, so an embedded thumbnail is not mistaken for a frame.
    """

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._position = 0
        """How far the JPEG at the start of the buffer has been read, or 0 between JPEGs."""
        self._size = (0, 0)

    def feed(self, chunk: bytes) -> Iterator[Jpeg]:
        self._buffer += chunk
        while (self._position or self._find_start()) and (at := self._next_marker()) is not None:
            code = self._buffer[at + 1]
            if code == _START_OF_IMAGE:  # The one before was cut short.
                self._drop(at)
            elif code == _END_OF_IMAGE:
                jpeg = Jpeg(bytes(self._buffer[: at + 2]), *self._size)
                self._drop(at + 2)
                if jpeg.width and jpeg.height:
                    yield jpeg
            elif not self._step_over(at, is_frame_header=code in _FRAME_HEADERS):
                return

    def _find_start(self) -> bool:
        start = self._buffer.find(_START)
        self._drop(start if start >= 0 else max(len(self._buffer) - len(_START), 0))
        self._position = 2 if start >= 0 else 0
        return start >= 0

    def _next_marker(self) -> int | None:
        found = _MARKER.search(self._buffer, self._position)
        self._position = found.start() if found else max(self._position, len(self._buffer) - 1)
        return self._position if found else None

    def _step_over(self, at: int, *, is_frame_header: bool) -> bool:
        if len(self._buffer) < at + (9 if is_frame_header else 4):
            return False
        if is_frame_header:
            height, width = struct.unpack_from(">HH", self._buffer, at + 5)
            self._size = width, height
        self._position = at + 2 + struct.unpack_from(">H", self._buffer, at + 2)[0]
        return True

    def _drop(self, count: int) -> None:
        del self._buffer[:count]
        self._position, self._size = 0, (0, 0)


@contextmanager
def open_jpeg_stream(jpegs: Iterator[Jpeg], source: str, timeout_s: float) -> Iterator[CameraStream]:
    """Makes a stream from JPEGs that arrive one by one."""
    # The frame rate is not declared, so the first three images are used to measure it.
    next(jpegs)
    since = time.monotonic()
    _, latest = next(jpegs), next(jpegs)
    step_s = max((time.monotonic() - since) / 2, _MIN_JPEG_STEP_S)
    opened = open_container(io.BytesIO(latest.data), "mjpeg", {}, timeout_s)
    if not isinstance(opened, InputContainer):
        raise SourceError("unsupported", f"{source} sends pictures that cannot be decoded")
    with opened:
        video = video_of(opened, source)
        packets = (_jpeg_packet(jpeg, video) for jpeg in chain([latest], jpegs))
        yield CameraStream(video, None, lambda: packets, has_timestamps=False, step_s=step_s)


def _jpeg_packet(jpeg: Jpeg, video: VideoStream) -> "av.Packet[Any]":
    packet = packet_of(jpeg.data)
    packet.stream = video
    packet.is_keyframe = True
    return packet


class PhoneSources:
    """Passes uploaded frames to each phone's stream. It drops them if that is closed or has fallen behind."""

    def __init__(self) -> None:
        self._waiting: dict[str, queue.Queue[Jpeg]] = {}

    def submit(self, key: str, jpeg: Jpeg) -> None:
        if waiting := self._waiting.get(key):
            with suppress(queue.Full):
                waiting.put_nowait(jpeg)

    @contextmanager
    def open(self, key: str, timeout_s: float = TIMEOUT_S) -> Iterator[CameraStream]:
        waiting = self._waiting[key] = queue.Queue(_MAX_WAITING_FRAMES)

        def jpegs() -> Iterator[Jpeg]:
            try:
                while True:
                    yield waiting.get(timeout=timeout_s)
            except queue.Empty:
                raise errors.no_frames_error(_PHONE, timeout_s) from None

        try:
            with open_jpeg_stream(jpegs(), _PHONE, timeout_s) as stream:
                yield stream
        finally:
            if self._waiting.get(key) is waiting:
                del self._waiting[key]
