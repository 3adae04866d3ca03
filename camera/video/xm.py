"""Reads the `.h264` and `.h265` exports of Xiongmai (XMEye) recorders, which FFmpeg has no demuxer for.

Each record is a start code, a type, a size and a payload. A keyframe's also has the codec, the frame rate and
the recorder's local time.
"""

import io
import re
import struct
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

_RECORD = re.compile(rb"\0\0\x01[\xf9\xfa\xfc\xfd]")
_KEYFRAME, _FRAME = 0xFC, 0xFD
_FORMATS = {2: "h264", 3: "hevc"}
_MAX_RECORD_BYTES = 16 * 2**20
_SEARCH_BYTES = 65_536


@dataclass(frozen=True, slots=True)
class XmHeader:
    format: str
    """FFmpeg's name for the bare video."""
    frames_per_s: int
    recorder_time: datetime | None
    """Local time, labelled as UTC."""


def read_xm_header(path: Path, head: bytes) -> XmHeader | None:
    """That of the first keyframe. None unless the file, which begins with `head`, is such an export."""
    if not _RECORD.match(head):
        return None
    with XmVideo(path) as video:
        while record := video.next_record():
            header, _ = record
            if header[3] == _KEYFRAME:
                name = _FORMATS.get(header[4] & 15)
                return XmHeader(name, header[5] & 63 or 25, _time(header)) if name else None
    return None


def _time(header: bytes) -> datetime | None:
    [bits] = struct.unpack_from("<I", header, 8)
    try:
        day = (2000 + (bits >> 26), bits >> 22 & 15, bits >> 17 & 31)
        return datetime(*day, bits >> 12 & 31, bits >> 6 & 63, bits & 63, tzinfo=UTC)
    except ValueError:
        return None


class XmVideo(io.RawIOBase):
    """The file's video as a bare Annex B stream, without headers or sound."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self._pending = memoryview(b"")

    def close(self) -> None:
        self._file.close()
        super().close()

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        while not self._pending and (record := self.next_record()):
            header, payload = record
            if header[3] in (_KEYFRAME, _FRAME):
                self._pending = memoryview(payload)
        size = len(self._pending) if size < 0 else size
        taken, self._pending = self._pending[:size], self._pending[size:]
        return bytes(taken)

    def next_record(self) -> tuple[bytes, bytes] | None:
        """A header and its payload. Damaged bytes between records are skipped."""
        while len(header := self._file.read(8)) == 8:
            position = self._file.tell() - 8
            if _RECORD.match(header):
                if header[3] == _KEYFRAME:
                    header += self._file.read(8).ljust(8, b"\0")
                size = int.from_bytes(header[-4 if header[3] in (_KEYFRAME, _FRAME) else -2 :], "little")
                if size <= _MAX_RECORD_BYTES:
                    return header, self._file.read(size)
            self._file.seek(position + 1)
            found = _RECORD.search(self._file.read(_SEARCH_BYTES))
            self._file.seek(position + 1 + (found.start() if found else _SEARCH_BYTES - 3))
        return None
