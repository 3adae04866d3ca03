"""Finds JPEG pictures in a run of bytes by their own markers, since cameras get multipart framing wrong."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

_START = b"\xff\xd8\xff"
_NEW_PICTURE, _END = 0xD8, 0xD9
_FRAME_HEADERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
# After 0xFF, these are an escaped byte, padding or a restart, all of which belong to the compressed data.
_MARKER = re.compile(rb"\xff[^\x00\x01\xff\xd0-\xd7]")


@dataclass(frozen=True, slots=True)
class Jpeg:
    data: bytes = field(repr=False)
    width: int
    height: int


class JpegSplitter:
    """Steps over each segment by its length, so that a thumbnail inside a picture is not taken for one."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._position = 0
        """How far the picture at the head of the buffer has been read, or 0 between pictures."""
        self._size = (0, 0)

    def feed(self, chunk: bytes) -> Iterator[Jpeg]:
        self._buffer += chunk
        while (self._position or self._find_start()) and (at := self._next_marker()) is not None:
            code = self._buffer[at + 1]
            if code == _NEW_PICTURE:  # The one before was cut short.
                self._drop(at)
            elif code == _END:
                picture = Jpeg(bytes(self._buffer[: at + 2]), *self._size)
                self._drop(at + 2)
                if picture.width and picture.height:
                    yield picture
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
