"""Cuts and joins MP4 clips that a browser can play."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, dropwhile
from pathlib import Path
from typing import Self

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from av.video.stream import VideoStream
from numpy.typing import NDArray

from camera.errors import VideoError
from camera.ffmpeg import TICKS_PER_S
from camera.layout import Area
from camera.video.container import VideoContainer, file_url, open_video
from camera.video.file import FrameDecoder, PacketIndex, VideoFile, scan_packets
from camera.video.frame import Frame
from camera.zones import black_out
from common.files import atomic_write

log = logging.getLogger(__name__)

# Every phone decodes this much in hardware, and it keeps encoding faster than the video plays.
_MAX_PIXELS = 1920 * 1088
_BT709 = 1
_HEADER_BYTES = 64

# A copy must start at a keyframe. With more unwanted video than this, it is better to re-encode.
_MAX_EXTRA_S = 5.0

_MAX_CURSORS = 4

# File names give whole seconds, so files that seem to overlap by less than one do not repeat any footage.
ROUNDING_S = 1.0


@dataclass(frozen=True, slots=True)
class Clip:
    """The span that a clip really covers, on the clock of its source's frames."""

    start_s: float
    end_s: float


def cut_clip(source: Path, start_s: float, end_s: float, target: Path) -> Clip:
    """Writes one clip. For several from one file, use a `ClipCutter`."""
    with ClipCutter(source) as cutter:
        return cutter.cut(start_s, end_s, target)


class ClipCutter:
    """Cuts any number of clips from one file, with the `privacy` areas blacked out.

    Some formats can only be read from the start. For those it keeps its place between cuts, so clips
    asked for in order of time cost one pass over the file, or two if neighbours overlap.
    """

    def __init__(self, source: Path, privacy: tuple[Area, ...] = ()) -> None:
        self._video = VideoFile(source)
        self._privacy = privacy
        self._cursors: list[_Cursor] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._cursors.clear()
        self._video.close()

    def cut(self, start_s: float, end_s: float, target: Path) -> Clip:
        """Writes H.264 without sound, whole or not at all. The span is trimmed to the video's length."""
        if not start_s < end_s or end_s <= 0:
            raise ValueError(f"There is no video between {start_s} s and {end_s} s")
        if target.resolve() == self._video.path.resolve():
            raise VideoError.about(target, "a clip cannot replace the video that it is cut from")
        start_s = max(start_s, 0.0)
        with replacing(target) as draft:
            copied = None if self._privacy else self._try_copy(start_s, end_s, draft)
            return copied or self._encode(start_s, end_s, draft)

    def _try_copy(self, start_s: float, end_s: float, draft: Path) -> Clip | None:
        try:
            clip = _copy_span(self._video.path, start_s, end_s, draft)
        except av.FFmpegError as error:
            log.warning("Re-encoding a clip of %s, because copying failed: %s", self._video.path, error)
            return None
        # A browser stops at the first bad packet, where FFmpeg would conceal it and go on.
        if clip and not plays_cleanly(draft):
            log.warning("Re-encoding a clip of %s, because a copy does not play cleanly", self._video.path)
            return None
        return clip

    def _encode(self, start_s: float, end_s: float, draft: Path) -> Clip:
        cursor = self._cursor_at(start_s)
        if cursor.frame is None:
            raise VideoError.about(
                self._video.path, f"it ends before {start_s:.1f} s, where a clip was to start"
            )
        length_s = encode_mp4(cursor.play(start_s, end_s), draft, self._privacy)
        return Clip(start_s, round(start_s + length_s, 6))

    def _cursor_at(self, start_s: float) -> "_Cursor":
        if scan_packets(self._video.path).index is not None:
            return _Cursor(self._video, start_s)
        behind = [cursor for cursor in self._cursors if cursor.shown_s <= start_s]
        if not behind:
            behind = [_Cursor(self._video, start_s)]
            self._cursors = [*self._cursors, *behind][-_MAX_CURSORS:]
        cursor = max(behind, key=lambda cursor: cursor.shown_s)
        while cursor.frame is not None and cursor.until_s <= start_s:
            cursor.advance()
        return cursor


class _Cursor:
    """A position in a video: `frame` is shown from `shown_s` until `until_s`, or is None past the end."""

    def __init__(self, video: VideoFile, start_s: float) -> None:
        self._video = video
        self._frames = video.frames(start_s)
        self._next = next(self._frames, None)
        self.frame: Frame | None = None
        self.shown_s = self.until_s = start_s
        self.advance()

    def advance(self) -> None:
        self.frame, self.shown_s = self._next, self.until_s
        if self.frame is not None:
            self._next = next(self._frames, None)
            self.until_s = self._video.seconds if self._next is None else self._next.at_s

    def play(self, start_s: float, end_s: float) -> Iterator[tuple[Frame, float]]:
        """Yields each frame of the span, with the time from the span's start at which the frame ends."""
        while self.frame is not None:
            yield self.frame, min(self.until_s, end_s) - start_s
            if self.until_s >= end_s:
                return
            self.advance()


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a temporary file that replaces `target` on success. Raises `VideoError` if writing fails."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(target) as draft:
            yield draft
    except (OSError, av.FFmpegError) as error:
        raise VideoError.about(target, f"the clip cannot be written ({error.strerror})") from error


def create_mp4(target: Path) -> OutputContainer:
    """Opens an MP4 for writing, with its index first so that it can play while it downloads."""
    # PyAV never closes a file whose header found no room on the disk, so that room is taken first.
    target.write_bytes(bytes(_HEADER_BYTES))
    options = {"movflags": "+faststart", "truncate": "0"}
    return av.open(file_url(target), "w", format="mp4", container_options=options)


def encode_mp4(frames: Iterator[tuple[Frame, float]], target: Path, privacy: tuple[Area, ...] = ()) -> float:
    """Encodes frames, each given with the time at which it ends. Returns the length in seconds."""
    first = next(frames)
    converter = VideoReformatter()
    durations: deque[int] = deque()
    pts = 0
    with create_mp4(target) as output:
        stream = _add_h264(output, first[0])

        def write(image: av.VideoFrame | None) -> None:
            for packet in stream.encode(image):
                packet.duration = durations.popleft()  # Without B-frames, packets keep the frames' order.
                output.mux(packet)

        for frame, until_s in chain([first], frames):
            rgb = black_out(frame.rgb().copy(), privacy) if privacy else frame.rgb()
            image = converter.reformat(
                av.VideoFrame.from_numpy_buffer(rgb, format="rgb24"),
                stream.width,
                stream.height,
                "yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
                threads=1,
            )
            image.pts, image.time_base = pts, Fraction(1, TICKS_PER_S)
            durations.append(max(round(until_s * TICKS_PER_S) - pts, 1))
            pts += durations[-1]
            write(image)
        write(None)
    return pts / TICKS_PER_S


def plays_cleanly(path: Path) -> bool:
    """Whether every packet decodes without error concealment, at the size that the header gives."""
    try:
        with open_video(path) as source:
            stream = source.stream
            size = (stream.width, stream.height)
            num_clean = sum(
                not (frame.is_corrupt or frame.interlaced_frame) and (frame.width, frame.height) == size
                for frame in source.container.decode(stream)
            )
            return num_clean == stream.frames
    except (av.FFmpegError, VideoError):
        return False


def _add_h264(output: OutputContainer, first: Frame) -> VideoStream:
    stream = output.add_stream("h264", options={"preset": "superfast", "crf": "24", "bf": "0", "g": "60"})
    scale = min(1.0, (_MAX_PIXELS / (first.width * first.height)) ** 0.5)
    # 4:2:0 needs even sides.
    stream.width, stream.height = (max(2, int(side * scale) // 2 * 2) for side in (first.width, first.height))
    stream.pix_fmt = "yuv420p"
    codec = stream.codec_context
    stream.time_base = codec.time_base = Fraction(1, TICKS_PER_S)
    codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
    codec.color_range = ColorRange.MPEG
    return stream


def _copy_span(path: Path, start_s: float, end_s: float, target: Path) -> Clip | None:
    """Cuts a clip by copying packets, which is quick and loses no quality. Returns the span written.

    It returns None if a copy would not play in every browser, or would hold too much extra video.
    """
    index = scan_packets(path).index
    if index is None:
        return None
    with open_video(path) as source:
        first_pts = _first_pts_if_playable(source)
        if first_pts is None:
            return None
        tick_s = source.tick_s
        start_pts, end_pts = (first_pts + at_s / tick_s for at_s in (start_s, end_s))
        if start_pts > index.pts.max():
            return None
        pts = _packets_for(index, round(start_pts), end_pts)
        later = index.pts[index.pts > pts.max()]
        until_pts = int(later.min() if len(later) else pts.max() + max(1, round(source.step_s / tick_s)))
        from_s, until_s = (round((int(ticks) - first_pts) * tick_s, 6) for ticks in (pts[0], until_pts))
        is_whole = pts[0] == pts.min() and 0 <= from_s <= start_s + tick_s
        if not is_whole or max(start_s - from_s, until_s - end_s) > _MAX_EXTRA_S:
            return None
        return Clip(from_s, until_s) if _write_packets(source, pts, until_pts, target) else None


def _first_pts_if_playable(source: VideoContainer) -> int | None:
    stream = source.stream
    # yuvj420p is yuv420p at full range. H.264 in AVI is framed in another way than in MP4.
    if stream.name != "h264" or stream.pix_fmt not in ("yuv420p", "yuvj420p") or source.format == "avi":
        return None
    decoder = FrameDecoder(source)
    first = next(decoder.frames(), None)
    if first is None or first.is_transformed:
        return None
    return decoder.first_pts


def _packets_for(index: PacketIndex, start_pts: int, end_pts: float) -> NDArray[np.int64]:
    """Returns the timestamps from the keyframe before the start until the end and any reordered frames."""
    pts = index.pts[index.keyframe_before(start_pts) :]
    latest = np.maximum.accumulate(pts)
    earliest_to_come = np.minimum.accumulate(pts[::-1])[::-1][1:]
    stops = np.flatnonzero((earliest_to_come >= end_pts) & (earliest_to_come > latest[:-1]))
    return pts[: stops[0] + 1] if len(stops) else pts


def _write_packets(source: VideoContainer, pts: NDArray[np.int64], until_pts: int, target: Path) -> bool:
    shown = np.sort(pts) - pts[0]
    ranks = np.searchsorted(shown, pts - pts[0])
    durations = np.diff(shown, append=until_pts - pts[0])
    # Matroska stores no decoding times, so they are made: presentation times, delayed enough for reordering.
    delay = int((np.arange(len(pts)) - ranks).max())
    dts = np.concatenate([np.arange(-delay, 0) * durations[0], shown])
    source.container.seek(int(pts[0]), stream=source.stream)
    with create_mp4(target) as output:
        stream = output.add_stream_from_template(source.stream, opaque=True)
        for position, packet in enumerate(dropwhile(lambda packet: packet.pts != pts[0], source.packets())):
            if packet.pts != pts[position]:
                break
            packet.pts, packet.dts = int(shown[ranks[position]]), int(dts[position])
            packet.duration = int(durations[ranks[position]])
            packet.stream = stream
            output.mux(packet)
            if position == len(pts) - 1:
                return True
    return False


@dataclass(frozen=True, slots=True)
class ClipPart:
    """A clip that Gatepost cut, and the span that it covers on a clock that all parts share."""

    path: Path
    start_s: float
    end_s: float


@dataclass(frozen=True, slots=True)
class _Placed:
    path: Path
    offset_s: float
    """Where it begins in the joined clip."""
    length_s: float
    """How long it is shown. It is cut if it is longer, and its last frame is held if it is shorter."""
    is_cut: bool = False


def join_clips(parts: Sequence[ClipPart], target: Path) -> Clip:
    """Joins consecutive clips, whole or not at all. Packets are copied if all are encoded alike."""
    placed = _place(parts)
    with replacing(target) as draft:
        if len({_encoding(part.path) for part in placed}) == 1:
            _copy_parts(placed, draft)
        else:
            encode_mp4(_frames(placed), draft)
    start_s = min(part.start_s for part in parts)
    return Clip(start_s, round(start_s + placed[-1].offset_s + placed[-1].length_s, 6))


def _place(parts: Sequence[ClipPart]) -> list[_Placed]:
    first, *rest = sorted(parts, key=lambda part: (part.start_s, -part.end_s))
    placed, reached_s = [_Placed(first.path, 0.0, first.end_s - first.start_s)], first.end_s
    for part in rest:
        if part.end_s <= reached_s:
            continue
        last, offset_s = placed.pop(), part.start_s - first.start_s
        overlap_s = last.offset_s + last.length_s - offset_s
        if 0 < overlap_s <= ROUNDING_S:
            offset_s += overlap_s
        if offset_s > last.offset_s:
            placed.append(_Placed(last.path, last.offset_s, offset_s - last.offset_s, overlap_s > ROUNDING_S))
        placed.append(_Placed(part.path, offset_s, part.end_s - part.start_s))
        reached_s = part.end_s
    return placed


def _encoding(path: Path) -> tuple[bytes | None, int, int]:
    with open_video(path) as source:
        return source.stream.codec_context.extradata, source.stream.width, source.stream.height


def _copy_parts(placed: Sequence[_Placed], target: Path) -> None:
    last_dts: int | None = None
    with create_mp4(target) as output:
        with open_video(placed[0].path) as source:
            stream = output.add_stream_from_template(source.stream, opaque=True)
        stream.time_base = time_base = Fraction(1, TICKS_PER_S)
        for part in placed:
            with open_video(part.path) as source:
                scale, offset = source.tick_s * TICKS_PER_S, round(part.offset_s * TICKS_PER_S)
                for packet in source.packets():
                    pts, dts = (round((ticks or 0) * scale) for ticks in (packet.pts, packet.dts))
                    if part.is_cut and pts >= part.length_s * TICKS_PER_S:
                        break
                    # Parts may reorder their frames by different amounts, and decoding times must still rise.
                    last_dts = dts + offset if last_dts is None else max(dts + offset, last_dts + 1)
                    packet.pts, packet.dts = max(pts + offset, last_dts), last_dts
                    packet.duration = round((packet.duration or 0) * scale)
                    packet.stream, packet.time_base = stream, time_base
                    output.mux(packet)


def _frames(placed: Sequence[_Placed]) -> Iterator[tuple[Frame, float]]:
    """Yields each frame, with the time at which it ends."""
    for part in placed:
        with VideoFile(part.path) as video:
            frames = video.frames()
            shown = next(frames)
            for frame in frames:
                if frame.at_s >= part.length_s:
                    break
                yield shown, part.offset_s + frame.at_s
                shown = frame
            yield shown, part.offset_s + part.length_s
