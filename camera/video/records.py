"""Reads two containers of cheap cameras and recorders for FFmpeg, going on past damaged bytes.

Xiongmai (XMEye) `.h264` exports have no FFmpeg demuxer. HXVS `.264` and `.265` files have one, which fails at
the index that ends every file, and loses all that follows any damage.
"""

import io
import re
import struct
from datetime import UTC, datetime
from pathlib import Path
from typing import ClassVar

_MAX_RECORD_BYTES = 16 * 2**20
_SEARCH_BYTES = 65_536


class RecordReader(io.RawIOBase):
    """A file of records, each a header and a payload, as a stream that FFmpeg can read."""

    MARK: ClassVar[re.Pattern[bytes]]
    """The first four bytes of a record."""

    format: str | None = None
    """FFmpeg's name for the stream."""
    frames_per_s: int | None = None
    """Set if the stream has no timestamps."""
    recorder_time: datetime | None = None
    """The recorder's local time at the first frame, labelled as UTC."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self._pending = memoryview(b"")
        self.has_skipped_damage = False

    def close(self) -> None:
        self._file.close()
        super().close()

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        while not self._pending and (record := self._next_record()):
            self._pending = memoryview(self._passed_on(*record))
        size = len(self._pending) if size < 0 else size
        taken, self._pending = self._pending[:size], self._pending[size:]
        return bytes(taken)

    def _read_header(self, mark: bytes) -> tuple[bytes, int] | None:
        """The whole header that begins with `mark`, and its payload's size. None at the end of the video."""
        raise NotImplementedError

    def _passed_on(self, header: bytes, payload: bytes) -> bytes:
        raise NotImplementedError

    def _next_record(self) -> tuple[bytes, bytes] | None:
        while len(mark := self._file.read(4)) == 4:
            position = self._file.tell() - 4
            if self.MARK.match(mark):
                if (found := self._read_header(mark)) is None:
                    self._file.seek(0, io.SEEK_END)
                    return None
                header, size = found
                if size <= _MAX_RECORD_BYTES:
                    payload = self._file.read(size)
                    self.has_skipped_damage |= len(payload) < size
                    return header, payload
            self._file.seek(position + 1)
            block = self._file.read(_SEARCH_BYTES)
            later = self.MARK.search(block)
            # Recorders fill the unused end of a file with zeros.
            self.has_skipped_damage |= bool(later or block.strip(b"\0"))
            self._file.seek(position + 1 + (later.start() if later else _SEARCH_BYTES - 3))
        return None


class _Hxvs(RecordReader):
    """Passes on the file's header and its video records."""

    MARK = re.compile(rb"HX(?:VF|AF|FI)")
    format = "hxvs"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._pending = memoryview(self._file.read(16))

    def _read_header(self, mark: bytes) -> tuple[bytes, int] | None:
        header = mark + self._file.read(12).ljust(12, b"\0")
        return None if mark == b"HXFI" else (header, int.from_bytes(header[4:8], "little"))

    def _passed_on(self, header: bytes, payload: bytes) -> bytes:
        is_video = header.startswith(b"HXVF") and len(payload) >= 4
        return header[:4] + struct.pack("<I", len(payload)) + header[8:] + payload if is_video else b""


class _Xiongmai(RecordReader):
    """Passes on bare Annex B video from the first keyframe, whose header has the codec, rate and time."""

    MARK = re.compile(rb"\0\0\x01[\xf9\xfa\xfc\xfd]")
    _KEYFRAME, _FRAME = 0xFC, 0xFD

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        while record := self._next_record():
            header, payload = record
            if header[3] == self._KEYFRAME:
                self.format = {2: "h264", 3: "hevc"}.get(header[4] & 15)
                self.frames_per_s = header[5] & 63 or 25
                self.recorder_time = _unpack_time(int.from_bytes(header[8:12], "little"))
                self._pending = memoryview(payload)
                break

    def _read_header(self, mark: bytes) -> tuple[bytes, int]:
        rest_bytes = 12 if mark[3] == self._KEYFRAME else 4
        header = mark + self._file.read(rest_bytes).ljust(rest_bytes, b"\0")
        size_bytes = 4 if mark[3] in (self._KEYFRAME, self._FRAME) else 2
        return header, int.from_bytes(header[-size_bytes:], "little")

    def _passed_on(self, header: bytes, payload: bytes) -> bytes:
        return payload if header[3] in (self._KEYFRAME, self._FRAME) else b""


def open_records(path: Path, head: bytes) -> RecordReader | None:
    """None unless the file, which begins with `head`, is in one of these containers."""
    if head.startswith((b"HXVS", b"HXVT")):
        return _Hxvs(path)
    return _Xiongmai(path) if _Xiongmai.MARK.match(head) else None


def _unpack_time(bits: int) -> datetime | None:
    try:
        day = (2000 + (bits >> 26), bits >> 22 & 15, bits >> 17 & 31)
        return datetime(*day, bits >> 12 & 31, bits >> 6 & 63, bits & 63, tzinfo=UTC)
    except ValueError:
        return None
