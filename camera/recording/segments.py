"""Segment files: their paths, their metadata, and the disk that holds them."""

import hashlib
import logging
import os
import re
import shutil
import stat
import struct
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from heapq import merge
from pathlib import Path

import av
from av.container import InputContainer

from camera.ffmpeg import LENIENT_TAGS
from camera.layout import Area
from common.locks import is_locked

log = logging.getLogger(__name__)

_KEY = re.compile(r"[a-z0-9-]+")
_DAY = re.compile(r"\d{4}-\d\d-\d\d")
_NAME = re.compile(r"\d{8}T\d{6}\.\d{3}Z\.mp4")
_BOX = struct.Struct("!I4s")
_EPOCH = datetime.fromtimestamp(0, UTC)
_MAX_HEADER_BYTES = 4096
NAME_TAG, MASKS_TAG = "title", "comment"

TMUTIL = "/usr/bin/tmutil"
TMUTIL_TIMEOUT_S = 30
# Kept free for the database and the logs, in case they share the disk.
RESERVE_BYTES = 128 << 20
_FORGET_COMMAND = "gatepost reindex --forget-missing"
_MEDIA_MARKER = ".gatepost"
_DATA_MARKER = "media.marked"


class SegmentError(Exception):
    """A segment cannot be read. The message is one line that names the file and the cause."""


@dataclass(frozen=True, slots=True)
class Segment:
    path: Path
    key: str
    camera_name: str
    start_s: float
    end_s: float
    size_bytes: int
    width: int
    height: int
    codec: str
    """Either "h264" or "hevc"."""
    is_masked: bool
    """Whether privacy masks were blacked out before it was written."""


def recordings_folder(data: Path) -> Path:
    return data.absolute() / "media" / "recordings"


def segment_path(data: Path, key: str, start_s: float) -> Path:
    start = _EPOCH + timedelta(milliseconds=round(start_s * 1000))
    name = f"{start:%Y%m%dT%H%M%S}.{start.microsecond // 1000:03}Z.mp4"
    return recordings_folder(data) / key / f"{start:%Y-%m-%d}" / name


def start_of(path: Path) -> float:
    """Returns a segment's start time from its file name."""
    try:
        if _NAME.fullmatch(path.name):
            return datetime.fromisoformat(path.stem).timestamp()
    except ValueError as error:
        raise SegmentError(f"{path}: its name is not a time") from error
    raise SegmentError(f"{path}: it is not named like a segment")


def segment_paths(data: Path, key: str | None = None, since_s: float | None = None) -> Iterator[Path]:
    """Yields the segments that start at or after `since_s`, oldest first. No file is opened."""
    root = recordings_folder(data)
    first = segment_path(data, "", max(since_s or 0, 0))
    keys = _names(root, _KEY) if key is None else [key]
    return merge(*(_paths_from(root / each, first) for each in keys), key=lambda path: path.name)


def _paths_from(folder: Path, first: Path) -> Iterator[Path]:
    for day in _names(folder, _DAY):
        if day >= first.parent.name:
            yield from (folder / day / name for name in _names(folder / day, _NAME) if name >= first.name)


def _names(folder: Path, pattern: re.Pattern[str]) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entry.name for entry in entries if pattern.fullmatch(entry.name))
    except (FileNotFoundError, NotADirectoryError):
        return []


def is_being_written(path: Path) -> bool:
    """Whether the recorder holds the file's lock. The kernel releases that if the recorder dies."""
    return is_locked(path)


def masks_tag(privacy: tuple[Area, ...]) -> str:
    """Returns a tag for a set of masks, so that an export can tell which ones a segment already has."""
    outlines = repr(sorted(area.corners for area in privacy))
    return f"masked {hashlib.sha256(outlines.encode()).hexdigest()[:16]}"


def whole_bytes(path: Path) -> int:
    """Returns the length of the file's whole fragments. FFmpeg refuses a file that ends inside a header."""
    whole = at = 0
    with path.open("rb", buffering=0) as file:
        file_bytes = os.fstat(file.fileno()).st_size
        while len(header := os.pread(file.fileno(), _BOX.size, at)) == _BOX.size:
            box_bytes, kind = _BOX.unpack(header)
            at += box_bytes
            if box_bytes < _BOX.size or at > file_bytes:
                break
            if kind == b"mdat":
                whole = at
    return whole


def remove_empty_segments(data: Path, before_s: float) -> None:
    """Removes the files with no frame that a crash or a power cut left before `before_s`."""
    try:
        for key in _names(recordings_folder(data), _KEY):
            for path in segment_paths(data, key):
                with suppress(FileNotFoundError):  # Retention has just removed it.
                    if _is_empty(path, before_s):
                        path.unlink()
                        log.info("Removed %s, which was cut off before its first frame", path)
    except OSError as error:
        log.warning("Could not look for empty recordings: %s", error)


def _is_empty(path: Path, before_s: float) -> bool:
    """Whether it holds nothing, zeros or a bare MP4 header. A file that is only damaged is not empty."""
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_HEADER_BYTES or status.st_ctime >= before_s:
        return False
    content = path.read_bytes().rstrip(b"\0")
    is_header = content[4:8] == b"ftyp" and b"mdat" not in content
    return (not content or is_header) and not is_being_written(path)


@contextmanager
def open_segment(path: Path) -> Iterator[InputContainer]:
    """Opens the fragments that are whole now, even if the file is still growing."""
    if not path.is_file():
        raise SegmentError(f"{path}: no such file")
    try:
        if not (size_bytes := whole_bytes(path)):
            raise SegmentError(f"{path}: it holds no video")
        # The header has all that is needed, so no frame is decoded.
        container = av.open(
            f"subfile:file:{path.absolute()}",
            format="mp4",
            options={"skip_frame": "all"},
            container_options={"probesize": "32", "end": str(size_bytes)},
            **LENIENT_TAGS,
        )
    except av.FFmpegError as error:
        raise SegmentError(f"{path}: it is not a readable MP4") from error
    except OSError as error:
        raise SegmentError(f"{path}: it cannot be read ({error.strerror})") from error
    with container:
        video = next(iter(container.streams.video), None)
        if video is None or video.codec_context is None or NAME_TAG not in container.metadata:
            raise SegmentError(f"{path}: it is not a recording of a camera")
        if not video.duration or not len(video.index_entries):
            raise SegmentError(f"{path}: it holds no video")
        yield container


def read_segment(path: Path) -> Segment:
    """Reads a segment's metadata. A growing or truncated file ends at its last whole fragment."""
    start_s = start_of(path)
    with open_segment(path) as container:
        try:
            size_bytes = path.stat().st_size
        except OSError as error:
            raise SegmentError(f"{path}: it cannot be read ({error.strerror})") from error
        video = container.streams.video[0]
        return Segment(
            path=path,
            key=path.parent.parent.name,
            camera_name=container.metadata[NAME_TAG],
            start_s=start_s,
            end_s=round(start_s + (video.duration or 0) * float(video.time_base or 0), 3),
            size_bytes=size_bytes,
            width=video.width,
            height=video.height,
            codec=video.codec_context.name,
            is_masked=MASKS_TAG in container.metadata,
        )


def mount_error(data: Path) -> str | None:
    """Returns why the media folder is unusable, or None. While it is, a missing file proves nothing.

    A mount point whose disk has gone looks like a new, empty folder. So the first call leaves one marker
    inside the media folder and another in the data folder. The second without the first means a missing disk.
    """
    recordings = recordings_folder(data)
    media, media_marker, data_marker = recordings.parent, recordings / _MEDIA_MARKER, data / _DATA_MARKER
    try:
        if not media_marker.exists():
            for folder in (media, recordings):
                if folder.is_symlink() and not folder.exists():
                    return f"{folder} is a link to a folder that is not there; is its disk mounted?"
            if data_marker.exists() and media.exists():
                return f"{media} has lost its recordings; mount its disk, or run `{_FORGET_COMMAND}`"
            forget_mount(data)
            media.mkdir(mode=0o700, exist_ok=True)
            recordings.mkdir(mode=0o700, exist_ok=True)
            media_marker.touch(mode=0o600)
        if not data_marker.exists():
            data_marker.touch(mode=0o600)
    except OSError as error:
        return f"cannot use {media}: {error.strerror}"
    return None


def forget_mount(data: Path) -> None:
    """Accepts the media folder as it is now, for a disk that is gone for good."""
    (data / _DATA_MARKER).unlink(missing_ok=True)


def disk_error(data: Path) -> str | None:
    """Returns why no video can be written now, or None."""
    if cause := mount_error(data):
        return cause
    folder = recordings_folder(data)
    try:
        is_full = shutil.disk_usage(folder).free < RESERVE_BYTES
    except OSError as error:
        return f"cannot use {folder}: {error.strerror}"
    return f"the disk that holds {folder} is full" if is_full else None


def exclude_from_time_machine(data: Path) -> None:
    """On a Mac, mark the recordings and the clip cache so that Time Machine does not back them up.

    Without `-p`, `tmutil` sets an attribute on each folder, which needs no root and moves with the folder.
    """
    if sys.platform == "darwin" and mount_error(data) is None:
        try:
            (cache := data / "cache").mkdir(mode=0o700, exist_ok=True)
            command = [TMUTIL, "addexclusion", str(recordings_folder(data).resolve()), str(cache.resolve())]
            subprocess.run(command, check=True, capture_output=True, timeout=TMUTIL_TIMEOUT_S)
        except (OSError, subprocess.SubprocessError) as error:
            log.warning(
                "Time Machine may back up the recordings (%s). Exclude %s in its options.",
                error,
                recordings_folder(data),
            )
