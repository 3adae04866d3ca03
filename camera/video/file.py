"""Finds video files, and reads one as a sequence of frames."""

import logging
import os
import re
from array import array
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Self
from weakref import WeakSet

import av
import numpy as np
from av.video.stream import VideoStream
from numpy.typing import NDArray

from camera.errors import VideoError
from camera.ffmpeg import MAX_SIDE, TimestampNormalizer, pixel_aspect
from camera.video.container import VideoContainer, open_video
from camera.video.frame import Frame

log = logging.getLogger(__name__)

_MAX_REORDERED_FRAMES = 16

# A file that ends this much sooner than its header says is reported as cut short.
_SHORTFALL_S = 1.0

# Recorders invent their own suffixes, so only those known to be something else are left out.
_NOT_VIDEO = frozenset(
    suffix
    for kind in (
        "jpg jpeg png gif bmp webp heic heif avif tif tiff svg ico thm dng",
        "mp3 wav flac aac m4a opus wma aiff amr",
        "txt md json xml yaml yml toml ini cfg conf csv log nfo html htm pdf doc docx xls xlsx",
        "srt vtt ass sub smi idx xmp aae lrv lrf m3u m3u8 mpd md5 sha1 sha256",
        "db db-wal db-shm sqlite sqlite3 zip gz tar 7z rar exe dll bat sh py lnk url lock",
        "part partial crdownload tmp",
    )
    for suffix in kind.split()
)
_NOT_FOOTAGE = frozenset({"@eaDir", "#recycle", "$RECYCLE.BIN", "System Volume Information", "lost+found"})
SUBSTREAM_WORD = r"(?: sub | extra ) (?: [-_\ ]? stream )? \d?"
"""How recorders mark the smaller of two streams in a path, as a verbose pattern."""
_IN_SUBSTREAM_PATH = re.compile(rf"(?<![a-z]) {SUBSTREAM_WORD} (?![a-z])", re.IGNORECASE | re.VERBOSE)
_NOTES = frozenset({"README", "LICENSE", "LICENCE"})


def find_videos(folder: Path) -> list[Path]:
    """Returns every likely video under a folder, sorted by path. Links to folders are not followed.

    Substreams come last, because of two streams of one recording, the first to be imported is kept.
    """

    def report(error: OSError) -> None:
        if Path(error.filename) == folder:
            raise VideoError.about(folder, f"the folder cannot be read ({error.strerror})") from error
        log.warning("Skipped the folder %s: %s", error.filename, error.strerror)

    found: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=report):
        folders[:] = [name for name in folders if not name.startswith(".") and name not in _NOT_FOOTAGE]
        found += (Path(parent, name) for name in names if may_be_video(name))
    return sorted(
        found, key=lambda path: (bool(_IN_SUBSTREAM_PATH.search(str(path.relative_to(folder)))), path)
    )


def may_be_video(name: str) -> bool:
    return not (name.startswith(".") or name in _NOTES or Path(name).suffix[1:].lower() in _NOT_VIDEO)


@dataclass(frozen=True, slots=True)
class PacketIndex:
    """The packets of a file whose timestamps need no repair, so that seeking in it is reliable."""

    pts: NDArray[np.int64]
    """In the order stored."""
    keyframes: NDArray[np.int64]
    """Positions in `pts`."""

    def keyframe_before(self, pts: int) -> int:
        """Returns the position of the last keyframe at or before `pts`, or else of the first keyframe."""
        after = int(np.searchsorted(self.pts[self.keyframes], pts, side="right"))
        return int(self.keyframes[max(after - 1, 0)])


@dataclass(frozen=True, slots=True)
class PacketScan:
    """What a file's packets say about its timing. Reading them costs about a hundredth of decoding them."""

    seconds: float
    index: PacketIndex | None
    keyframe_times: tuple[tuple[float, int], ...]
    """The rough time of each keyframe, and how many packets come before it."""


def scan_packets(path: Path) -> PacketScan:
    """Scans a file's packets. The last few results are cached, so cutting many clips reads a file once."""
    try:
        status = path.stat()
    except OSError as error:
        raise VideoError.about(path, f"it cannot be read ({error.strerror})") from error
    return _scan_packets(path.absolute(), (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=4)
def _scan_packets(path: Path, _version: tuple[int, int, int]) -> PacketScan:
    with open_video(path) as source:
        step_s = source.step_s
        clock = TimestampNormalizer(step_s, source.max_gap_s)
        all_pts, keyframes = array("q"), array("q")
        seconds, all_stamped = 0.0, True
        keyframe_times = []
        for number, packet in enumerate(source.packets()):
            seconds = clock.stamp(source.seconds_of(packet.dts)) + step_s
            if packet.is_keyframe:
                keyframe_times.append((seconds - step_s, number))
            if packet.pts is None:
                all_stamped = False
                continue
            if packet.is_keyframe:
                keyframes.append(len(all_pts))
            all_pts.append(packet.pts)
        index = PacketIndex(np.array(all_pts), np.array(keyframes))
        can_seek = all_stamped and _can_seek(source, index)
        return PacketScan(seconds, index if can_seek else None, tuple(keyframe_times))


def _can_seek(source: VideoContainer, index: PacketIndex) -> bool:
    # AVI stores no presentation times, so FFmpeg's are guesses once frames are reordered.
    plain_avi = source.format == "avi" and not source.stream.codec_context.has_b_frames
    if not (source.format in ("mov", "matroska") or plain_avi) or not len(index.keyframes):
        return False
    order = np.argsort(index.pts)
    gaps_s = np.diff(index.pts[order]) * source.tick_s
    reordering = _MAX_REORDERED_FRAMES if source.stream.codec_context.has_b_frames else 0
    in_order = np.abs(order - np.arange(len(order))).max() <= reordering
    return bool(in_order and (gaps_s > 0).all() and (gaps_s <= source.max_gap_s).all())


class FrameDecoder:
    """One pass of decoding. It repairs the frames' times, and records any damage."""

    def __init__(self, source: VideoContainer) -> None:
        self._source = source
        self._codec = source.stream.codec_context
        self._tick_s, self._step_s, self._max_gap_s = source.tick_s, source.step_s, source.max_gap_s
        self._clock = TimestampNormalizer(self._step_s, self._max_gap_s)
        self._declared_size = (self._codec.width, self._codec.height)
        # These store no presentation times, and the ones that FFmpeg makes up are out of order.
        self._by_dts = source.format in ("avi", "asf") and self._codec.has_b_frames
        self._damage_s: float | None = None
        self._jump_s: float | None = None
        self.first_pts: int | None = None
        self.seconds = 0.0
        """Where the latest frame ends."""

    def frames(self, skipped_packets: int = 0) -> Iterator[Frame]:
        """Yields frames, timed from the first one after the `skipped_packets`."""
        for decoded in self._decoded(skipped_packets):
            if not self.seconds:
                self.first_pts = decoded.pts
            ticks = decoded.dts if self._by_dts else decoded.pts
            at_s = self._clock.stamp(self._source.seconds_of(ticks))
            if self._clock.jumps and self._jump_s is None:
                self._jump_s = at_s
            yield self._frame(at_s, decoded)

    def frames_from_keyframe(self, keyframe_pts: int, first_pts: int) -> Iterator[Frame]:
        """Seeks, and yields frames. The file must have a `PacketIndex`. `first_pts` is its first frame's."""
        self._source.container.seek(keyframe_pts, stream=self._source.stream)
        for decoded in self._decoded():
            if decoded.pts is not None and decoded.pts >= first_pts:
                yield self._frame(round((decoded.pts - first_pts) * self._tick_s, 6), decoded)

    def warnings(self) -> list[str]:
        """Returns what was wrong with the file. Call it once `frames` is exhausted."""
        found = []
        declared_s = self._source.declared_seconds
        if declared_s and declared_s - self.seconds > max(_SHORTFALL_S, 2 * self._step_s):
            found.append(
                f"cut short or damaged: only {self.seconds:.1f} s of {declared_s:.1f} s could be read"
            )
        elif self._damage_s is not None and self.seconds - self._damage_s < _SHORTFALL_S:
            found.append(f"cut short or damaged at the end: {self.seconds:.1f} s could be read")
        if self._damage_s is not None and self.seconds - self._damage_s >= _SHORTFALL_S:
            found.append(f"damaged, first at {self._damage_s:.1f} s: some frames are missing or spoilt")
        if not found and self._source.records and self._source.records.has_skipped_damage:
            found.append("cut short or damaged: some frames are missing")
        if self._jump_s is not None:
            found.append(f"timestamps jump, first at {self._jump_s:.1f} s: later times assume no break")
        if self._source.format in ("mjpeg", "mpjpeg"):
            found.append(f"no timestamps: times assume {1 / self._step_s:g} frames a second")
        return found

    def _decoded(self, skipped_packets: int = 0) -> Iterator[av.VideoFrame]:
        # Multipart JPEG has no end mark, so reading past its last frame always fails.
        on_failure = None if self._source.format == "mpjpeg" else self._note_damage
        for packet in islice(self._source.packets(on_failure), skipped_packets, None):
            yield from self._decode(packet)
        yield from self._decode(None)

    def _decode(self, packet: "av.Packet[VideoStream] | None") -> list[av.VideoFrame]:
        try:
            frames = self._codec.decode(packet)
        except av.FFmpegError:
            self._note_damage()
            return []
        # In MPEG-TS the mark is also set where two undamaged recordings were joined.
        is_partial = packet is not None and packet.is_corrupt and self._source.format != "mpegts"
        if is_partial or any(frame.is_corrupt for frame in frames):
            self._note_damage()
        return frames

    def _note_damage(self) -> None:
        if self._damage_s is None:
            self._damage_s = self.seconds

    def _frame(self, at_s: float, decoded: av.VideoFrame) -> Frame:
        frame = Frame(at_s, decoded, self._pixel_aspect(decoded))
        self._source.check_size(decoded.width, decoded.height)
        self._source.check_size(frame.width, frame.height)
        duration_s = self._source.seconds_of(decoded.duration) or 0.0
        self.seconds = round(at_s + (duration_s if 0 < duration_s <= self._max_gap_s else self._step_s), 6)
        return frame

    def _pixel_aspect(self, decoded: av.VideoFrame) -> float:
        # The container's value overrides the codec's, but applies only to the first resolution.
        as_declared = (decoded.width, decoded.height) == self._declared_size
        aspect = self._source.stream.sample_aspect_ratio if as_declared else self._codec.sample_aspect_ratio
        return pixel_aspect(decoded.width, decoded.height, aspect)


class VideoFile:
    """A video file. Opening it raises `VideoError` unless it holds at least two readable frames.

    `width` and `height` are those of the first frame; later frames may differ. `seconds` is how far reading
    has got, and `warnings` says what was wrong once the whole file has been read.
    """

    def __init__(self, path: Path) -> None:
        self.path = Path(path)
        self.seconds = 0.0
        self.warnings: list[str] = []
        self._readers: WeakSet[Generator[Frame]] = WeakSet()
        with open_video(self.path) as source:
            decoder = FrameDecoder(source)
            opening = list(islice(decoder.frames(), 2))
            if not opening:
                # FFmpeg reports a frame that is past its limit as it does a damaged one.
                causes = f"cut short, damaged or not a video, or its frames are past {MAX_SIDE} x {MAX_SIDE}"
                raise VideoError.about(self.path, f"it holds no readable video: it is {causes}")
            if len(opening) == 1:
                raise VideoError.about(self.path, "it holds a single readable picture, not a video")
            self.width, self.height = opening[0].width, opening[0].height
            self._declared_seconds = source.declared_seconds
            self._first_pts, self._tick_s = decoder.first_pts, source.tick_s

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends any reading that was left unfinished."""
        for reader in list(self._readers):
            reader.close()

    @property
    def expected_seconds(self) -> float | None:
        """The likely length, for showing progress."""
        return self._declared_seconds or scan_packets(self.path).seconds or None

    def frames(self, start_s: float = 0.0) -> Iterator[Frame]:
        """Yields frames from the one shown at `start_s`. Times begin at 0, and always increase."""
        reader = self._read_from(start_s) if start_s > 0 else self._read_all()
        self._readers.add(reader)
        return reader

    def frames_near(self, start_s: float) -> Iterator[Frame]:
        """Like `frames`, but quick in every format. In a recorder's stream, times may be a few frames out."""
        found = scan_packets(self.path)
        if found.index is not None or start_s <= 0:
            yield from self.frames(start_s)
            return
        keyframe_s, number = max((key for key in found.keyframe_times if key[0] <= start_s), default=(0.0, 0))
        with open_video(self.path) as source:
            for frame in FrameDecoder(source).frames(number):
                frame.at_s += keyframe_s
                if frame.at_s >= start_s:
                    yield frame

    def _read_all(self) -> Generator[Frame]:
        with open_video(self.path) as source:
            decoder = FrameDecoder(source)
            yield from self._with_progress(decoder, decoder.frames())
            self.warnings = decoder.warnings()

    def _with_progress(self, decoder: FrameDecoder, frames: Iterator[Frame]) -> Generator[Frame]:
        for frame in frames:
            self.seconds = decoder.seconds
            yield frame
        self.seconds = decoder.seconds  # Another reader may have had a turn since the last frame.

    def _read_from(self, start_s: float) -> Generator[Frame]:
        shown: list[Frame] = []
        frames = self._read_from_keyframe(start_s)
        for frame in frames:
            if frame.at_s > start_s:
                yield from chain(shown, [frame], frames)
                return
            shown = [frame]
        if start_s < self.seconds:
            yield from shown

    def _read_from_keyframe(self, start_s: float) -> Generator[Frame]:
        """Yields frames from `start_s` or earlier. If the file cannot seek, it starts at the beginning."""
        index = scan_packets(self.path).index
        if index is not None and self._first_pts is not None:
            start_pts = int(min(self._first_pts + start_s / self._tick_s, index.pts.max()))
            keyframe_pts = int(index.pts[index.keyframe_before(start_pts)])
            with open_video(self.path) as source:
                decoder = FrameDecoder(source)
                frames = decoder.frames_from_keyframe(keyframe_pts, self._first_pts)
                try:
                    first = next(frames, None)
                except av.FFmpegError as error:
                    log.debug("Seeking in %s: %s", self.path, error)
                    first = None
                if first is not None and first.at_s <= start_s + self._tick_s:
                    yield from self._with_progress(decoder, chain([first], frames))
                    return
            log.warning("Seeking to %.1f s in %s failed, so it is read from the start", start_s, self.path)
        yield from self._read_all()
