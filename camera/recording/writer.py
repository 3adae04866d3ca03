"""Writes one camera's samples into segment files, and waits out a disk that is full or gone."""

import logging
import math
import os
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import BinaryIO

import av

from camera.layout import Area
from camera.recording.coding.muxing import Tracks
from camera.recording.coding.samples import Sample, Sound
from camera.recording.disk import disk_fault
from camera.recording.segments import MASKS_TAG, NAME_TAG, masks_tag, segment_path, whole_bytes
from common.files import fsync, fsync_folder
from common.locks import lock_open_file

log = logging.getLogger(__name__)

# The muxer keeps a fragment in memory until the next begins, so these bound what a crash loses.
_MUXER = {
    "movflags": "empty_moov+default_base_moof+frag_keyframe+skip_trailer",
    "frag_duration": "250000",
    "max_interleave_delta": "100000",
    "flush_packets": "1",
}


@dataclass(frozen=True, slots=True)
class Label:
    """What a segment says about itself."""

    camera_name: str
    burnt_in: tuple[Area, ...]
    has_audio: bool


class SegmentWriter:
    def __init__(self, data: Path, key: str, segment_s: float) -> None:
        self._data, self._key, self._segment_s = data, key, segment_s
        self._file: _SegmentFile | None = None
        self.fault: str | None = None
        """Why nothing is being written. Each keyframe is another try."""

    def write(self, sample: Sample, label: Label, step_s: float) -> None:
        try:
            if sample.is_keyframe:
                self._turn_over(sample, label)
            if self._file is not None:
                self._file.add_video(sample, step_s)
                if self.fault and self._file.has_video:
                    self._set_fault(None)
        except (OSError, av.FFmpegError) as error:
            self._set_fault(f"cannot write a recording: {error.strerror}")
            self.close()

    def add_sound(self, sound: Sound) -> None:
        if self._file is not None:
            self._file.tracks.add_sound(sound)

    def close(self) -> None:
        """Ends the open segment, if any. The next keyframe starts another."""
        file, self._file = self._file, None
        try:
            if file is not None:
                file.close()
        except (OSError, av.FFmpegError) as error:
            self._set_fault(self.fault or f"cannot finish a recording: {error.strerror}")

    def _turn_over(self, keyframe: Sample, label: Label) -> None:
        if fault := disk_fault(self._data):
            self._set_fault(fault)
        if fault or (self._file and not self._file.takes(keyframe, label, self._segment_s)):
            self.close()
        if not fault and self._file is None:
            self._file = _SegmentFile(self._data, self._key, keyframe, label)

    def _set_fault(self, fault: str | None) -> None:
        if fault and fault != self.fault:
            log.warning("Not recording %s: %s", self._key, fault)
        elif self.fault and not fault:
            log.info("Recording %s again", self._key)
        self.fault = fault


class _SegmentFile:
    def __init__(self, data: Path, key: str, first: Sample, label: Label) -> None:
        self._first, self._label = first, label
        self._last_s: float | None = None
        self._gaps_s: deque[float] = deque(maxlen=2)
        self._path, self._file = _create(data, key, first.timing.at_s)
        self._header_bytes = math.inf
        with ExitStack() as opened:
            opened.callback(self._finish_file)
            self._output = av.open(self._file, "w", format="mp4", container_options=_MUXER)
            opened.callback(self._output.close)
            self._output.metadata[NAME_TAG] = label.camera_name
            if label.burnt_in:
                self._output.metadata[MASKS_TAG] = masks_tag(label.burnt_in)
            self.tracks = Tracks(self._output, first, has_audio=label.has_audio)
            self._output.start_encoding()
            self._file.flush()
            self._header_bytes = self._file.tell()
            opened.callback(self.tracks.write_sounds_before, math.inf)
            self.close = opened.pop_all().close

    @property
    def has_video(self) -> bool:
        """Whether any has reached the disk."""
        return os.fstat(self._file.fileno()).st_size > self._header_bytes

    def takes(self, keyframe: Sample, label: Label, segment_s: float) -> bool:
        return (
            keyframe.format is self._first.format
            and label == self._label
            and not keyframe.timing.is_break
            and keyframe.timing.at_s - self._first.timing.at_s < segment_s - 0.01
        )

    def add_video(self, sample: Sample, step_s: float) -> None:
        if self._last_s is not None:
            self._gaps_s.append(sample.timing.decode_s - self._last_s)
        self._last_s = sample.timing.decode_s
        # Should it be the last, it is taken to be as long as those before it, a single pause aside.
        self.tracks.add_video(sample, min(self._gaps_s, default=step_s))
        self._file.flush()

    def _has_whole_fragment(self) -> bool:
        try:
            return whole_bytes(self._path) > 0
        except FileNotFoundError:  # Its disk has been taken away, and nothing there is ours to remove.
            return True

    def _finish_file(self) -> None:
        with self._file:
            try:
                self._file.flush()
                fsync(self._file.fileno())
            finally:
                if not self._has_whole_fragment():
                    self._path.unlink(missing_ok=True)
        for folder in self._path.parents[:3]:
            fsync_folder(folder)


def _create(data: Path, key: str, start_s: float) -> tuple[Path, BinaryIO]:
    """A new, private, locked file. If the clock was set back onto a name in use, it takes the next."""
    for taken in count():
        path = segment_path(data, key, start_s + taken / 1000)
        for folder in (path.parent.parent, path.parent):
            folder.mkdir(mode=0o700, exist_ok=True)
        with suppress(FileExistsError):
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            break
    file = os.fdopen(descriptor, "wb")
    try:
        lock_open_file(descriptor)
    except OSError:
        file.close()
        path.unlink()
        raise
    return path, file
