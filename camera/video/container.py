"""Opens a file as video, or says why it is not one."""

import io
import logging
import re
import stat
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import ClassVar

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from camera.errors import VideoError
from camera.ffmpeg import DECODER_LIMITS, LENIENT_TAGS, MAX_SIDE, frame_interval_s

log = logging.getLogger(__name__)

_MAX_RECORD_BYTES = 16 * 2**20
_SEARCH_BYTES = 65_536

# Playlists are left out because they make FFmpeg read other files. Audio formats are allowed only so that the
# error can say that a file is audio.
_FORMATS = (
    "mov,matroska,avi,asf,flv,mpegts,mpeg,dhav,hxvs,ifv,mxf,nut,ogg,dv,ivf,yuv4mpegpipe,"
    "h264,hevc,m4v,mpegvideo,obu,mjpeg,mpjpeg,"
    "mp3,wav,flac,aac,aiff,amr"
)
# Joined or interrupted streams are common in these, and their headers only guess at a duration.
_STREAM_FORMATS = frozenset(
    {"mpegts", "mpeg", "dhav", "hxvs", "h264", "hevc", "m4v", "mpegvideo", "obu", "mjpeg", "mpjpeg"}
)
# A recorder that writes only on motion leaves real gaps of hours; a 33-bit clock that wraps leaves a day.
_MAX_GAP_IN_STREAM_S, _MAX_GAP_IN_FILE_S = 10.0, 12 * 3600.0
_MAX_FAILED_READS = 100
_SIGNATURES = (
    (
        rb"(\xef\xbb\xbf)?\s*(#EXTM3U|ffconcat|\[playlist\]|v=0\s|<\?xml.*<MPD)",
        "it is a playlist, not a video",
    ),
    (
        rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|BM....\0{4}|II\*\0|MM\0\*|RIFF....WEBP|....ftyp(avif|hei[cx]|mif1)",
        "it is a picture, not a video",
    ),
    (rb"....(ftyp|mdat)", "the MP4 is cut short or damaged: its index is missing or unreadable"),
    (
        rb"\x1a\x45\xdf\xa3|RIFF....AVI |FLV\x01",
        "the video is cut short or damaged: its header is unreadable",
    ),
)


class RecordReader(io.RawIOBase):
    """Presents a recorder's own container to FFmpeg as a stream, and skips damaged bytes.

    Each record is a header and a payload. Xiongmai (XMEye) `.h264` exports have no FFmpeg demuxer. HXVS
    `.264` and `.265` files have one, but it fails at the index that ends every file, and stops at any damage.
    """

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
            self._pending = memoryview(self._output(*record))
        size = len(self._pending) if size < 0 else size
        taken, self._pending = self._pending[:size], self._pending[size:]
        return bytes(taken)

    def _read_header(self, mark: bytes) -> tuple[bytes, int] | None:
        """Returns the header that begins with `mark` and its payload's size, or None at the video's end."""
        raise NotImplementedError

    def _output(self, header: bytes, payload: bytes) -> bytes:
        """Returns the bytes to give FFmpeg for one record."""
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

    def _output(self, header: bytes, payload: bytes) -> bytes:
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

    def _output(self, header: bytes, payload: bytes) -> bytes:
        return payload if header[3] in (self._KEYFRAME, self._FRAME) else b""


def _open_records(path: Path, head: bytes) -> RecordReader | None:
    """Returns a reader if the file, which begins with `head`, is in one of these containers."""
    if head.startswith((b"HXVS", b"HXVT")):
        return _Hxvs(path)
    return _Xiongmai(path) if _Xiongmai.MARK.match(head) else None


def _unpack_time(bits: int) -> datetime | None:
    try:
        day = (2000 + (bits >> 26), bits >> 22 & 15, bits >> 17 & 31)
        return datetime(*day, bits >> 12 & 31, bits >> 6 & 63, bits & 63, tzinfo=UTC)
    except ValueError:
        return None


@dataclass(frozen=True, slots=True)
class VideoContainer:
    """An open file's video stream."""

    path: Path
    container: InputContainer
    stream: VideoStream
    records: RecordReader | None = None

    @property
    def format(self) -> str:
        return self.container.format.name.split(",")[0]

    @property
    def tick_s(self) -> float:
        """The unit of the stream's timestamps."""
        return float(self.stream.time_base or 0)

    @property
    def step_s(self) -> float:
        rate = self.records.frames_per_s if self.records else None
        return 1 / rate if rate else frame_interval_s(self.stream)

    @property
    def recorder_time(self) -> datetime | None:
        """The recorder's local time at the first frame, labelled as UTC, in formats that store it."""
        if self.format == "dhav" and self.stream.start_time is not None:
            return datetime.fromtimestamp(self.stream.start_time * self.tick_s, UTC)
        return self.records.recorder_time if self.records else None

    def seconds_of(self, ticks: int | None) -> float | None:
        """Converts a timestamp. It returns None where frames must be counted, as in an XMEye export."""
        is_counted = self.records is not None and self.records.frames_per_s is not None
        return None if ticks is None or is_counted else ticks * self.tick_s

    @property
    def max_gap_s(self) -> float:
        if self.format in _STREAM_FORMATS:
            return max(_MAX_GAP_IN_STREAM_S, 3 * self.step_s)
        return _MAX_GAP_IN_FILE_S

    @property
    def declared_seconds(self) -> float | None:
        """The video's length as its header states it, in formats whose header is reliable."""
        if self.format in _STREAM_FORMATS:
            return None
        # FFmpeg shortens a cut AVI's duration to fit the file, but leaves its count of frames.
        if ticks := self.stream.frames if self.format == "avi" else self.stream.duration:
            return ticks * self.tick_s
        start_s = (self.stream.start_time or 0) * self.tick_s
        if tag := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", self.stream.metadata.get("DURATION", "")):
            return int(tag[1]) * 3600 + int(tag[2]) * 60 + float(tag[3]) - start_s
        if self.container.duration and len(self.container.streams) == 1:
            return self.container.duration / av.time_base - start_s
        return None

    def packets(self, on_failure: Callable[[], None] | None = None) -> Iterator["av.Packet[VideoStream]"]:
        """Yields every packet that can be read, and calls `on_failure` for each that cannot."""
        failures = 0
        while failures < _MAX_FAILED_READS:
            try:
                for packet in self.container.demux(self.stream):
                    failures = 0
                    if packet.size:  # An empty packet would tell the decoder that the stream has ended.
                        yield packet
                return
            except av.FFmpegError as error:
                failures += 1
                log.debug("Skipped an unreadable packet of %s: %s", self.path, error.strerror)
                if on_failure:
                    on_failure()

    def check_size(self, width: int, height: int) -> None:
        if max(width, height) > MAX_SIDE:
            limit = f"the limit is {MAX_SIDE} x {MAX_SIDE}"
            raise VideoError.about(self.path, f"its frames are {width} x {height} pixels; {limit}")


@contextmanager
def open_video(path: Path) -> Iterator[VideoContainer]:
    head = _read_head(path)
    with ExitStack() as opened:
        if records := _open_records(path, head):
            opened.enter_context(records)
        try:
            container = av.open(
                records or file_url(path),
                "r",
                format=records.format if records else None,
                options=DECODER_LIMITS,
                container_options={"format_whitelist": _FORMATS, "protocol_whitelist": "file"},
                **LENIENT_TAGS,
            )
        except av.FFmpegError as error:
            causes = (cause for signature, cause in _SIGNATURES if re.match(signature, head, re.DOTALL))
            raise VideoError.about(path, next(causes, "it is not a video in any known format")) from error
        opened.enter_context(container)
        source = VideoContainer(path, container, _video_stream(path, container), records)
        source.check_size(source.stream.width, source.stream.height)
        source.stream.codec_context.options = dict(DECODER_LIMITS)
        yield source


def file_url(path: Path) -> str:
    """Returns FFmpeg's URL for a file. Without it, a name such as "12:30.mp4" is taken for a protocol."""
    return f"file:{path.absolute()}"


def _read_head(path: Path) -> bytes:
    try:
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):  # Opening a pipe would wait for ever.
            raise VideoError.about(
                path, "it is a folder" if stat.S_ISDIR(mode) else "it is not a regular file"
            )
        with path.open("rb") as file:
            head = file.read(512)
    except FileNotFoundError as error:
        raise VideoError.about(path, "no such file") from error
    except OSError as error:
        raise VideoError.about(path, f"it cannot be read ({error.strerror})") from error
    if not head:
        raise VideoError.about(path, "the file is empty")
    return head


def _video_stream(path: Path, container: InputContainer) -> VideoStream:
    streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    if not streams:
        cause = "it holds audio only, no video" if container.streams.audio else "it holds no video"
        raise VideoError.about(path, cause)
    decodable = [stream for stream in streams if stream.codec_context is not None]
    if not decodable:
        raise VideoError.about(path, "its video is in an unknown codec")
    # Some recorders store a small preview beside the main video.
    return max(decodable, key=lambda stream: stream.width * stream.height)
