"""Writes samples as MP4: into segment files, and as a live stream for browsers."""

import io
import logging
import math
import os
import threading
from collections import deque
from collections.abc import Generator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import BinaryIO

import av
from av.container import OutputContainer

from camera.layout import Area
from camera.recording import codec
from camera.recording.codec import (
    TICKS_PER_S,
    AudioSample,
    BitstreamParser,
    SampleTiming,
    VideoSample,
    packet_of,
)
from camera.recording.feed import FeedPacket, StreamStart, read_feed
from camera.recording.segments import MASKS_TAG, NAME_TAG, disk_error, masks_tag, segment_path, whole_bytes
from common.files import fsync, fsync_folder
from common.locks import lock_open_file

log = logging.getLogger(__name__)

_VIDEO_TICK, _AUDIO_TICK = Fraction(1, TICKS_PER_S), Fraction(1, codec.AUDIO_RATE)
_MAX_WAITING_SOUNDS = 512

# The muxer keeps a fragment in memory until the next begins, so these bound what a crash loses.
_MUXER = {
    "movflags": "empty_moov+default_base_moof+frag_keyframe+skip_trailer",
    "frag_duration": "250000",
    "max_interleave_delta": "100000",
    "flush_packets": "1",
}

RESTREAM_TIMEOUT_S = 10
_OPTIONS = {
    "movflags": "empty_moov+default_base_moof+skip_trailer",
    "frag_duration": "200000",
    "flush_packets": "1",
}

# MERGED
# Puts samples into an MP4, with timestamps that its muxer always accepts.


class Mp4Muxer:
    """The video track, and perhaps the audio track, of a file whose time zero is when `first` is shown."""

    def __init__(self, output: OutputContainer, first: VideoSample, *, has_audio: bool) -> None:
        self._output = output
        self._origin_s = first.timing.at_s
        self._video = output.add_stream_from_template(first.format.template, opaque=True)
        self._video.time_base = _VIDEO_TICK
        if first.format.pixel_aspect != 1:  # The copied video may not say so itself.
            aspect = Fraction(first.format.pixel_aspect).limit_denominator(1000)
            self._video.codec_context.sample_aspect_ratio = aspect
        if first.format.codec == "hevc":
            self._video.codec_context.codec_tag = "hvc1"  # Apple's players refuse the default, hev1.
        self._audio = (
            output.add_stream("aac", codec.AUDIO_RATE, layout=codec.AUDIO_LAYOUT) if has_audio else None
        )
        self._sounds: deque[AudioSample] = deque(maxlen=_MAX_WAITING_SOUNDS)
        self._last_dts: int | None = None
        self._audio_end = 0

    def add_video(self, sample: VideoSample, duration_s: float, shift_s: float = 0.0) -> None:
        """The duration counts only if no sample follows. The sample is put `shift_s` before its time."""
        origin_s = self._origin_s + shift_s
        dts = round((sample.timing.decode_s - origin_s) * TICKS_PER_S)
        dts = self._last_dts = dts if self._last_dts is None else max(dts, self._last_dts + 1)
        packet = packet_of(sample.data)
        packet.dts, packet.pts = dts, max(dts, round((sample.timing.at_s - origin_s) * TICKS_PER_S))
        packet.duration = max(1, round(duration_s * TICKS_PER_S))
        packet.is_keyframe, packet.stream, packet.time_base = sample.is_keyframe, self._video, _VIDEO_TICK
        self._output.mux_one(packet)
        self.write_sounds_before(sample.timing.decode_s - shift_s)

    def add_sound(self, sound: AudioSample) -> None:
        """It waits for the video to pass it, or it could end a fragment on a guessed duration."""
        if self._audio is not None:
            self._sounds.append(sound)

    def write_sounds_before(self, until_s: float) -> None:
        while self._audio is not None and self._sounds and self._sounds[0].at_s < until_s:
            sound = self._sounds.popleft()
            ticks = round((sound.at_s - self._origin_s) * codec.AUDIO_RATE)
            if ticks < self._audio_end - codec.AUDIO_FRAME_SAMPLES:
                continue
            packet = packet_of(sound.data)
            packet.pts = packet.dts = ticks = max(ticks, self._audio_end)
            packet.duration, self._audio_end = codec.AUDIO_FRAME_SAMPLES, ticks + codec.AUDIO_FRAME_SAMPLES
            packet.is_keyframe, packet.stream, packet.time_base = True, self._audio, _AUDIO_TICK
            self._output.mux_one(packet)


# MERGED
# Writes one camera's samples into segment files, and waits out a disk that is full or gone.


@dataclass(frozen=True, slots=True)
class SegmentMetadata:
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

    def write(self, sample: VideoSample, label: SegmentMetadata, step_s: float) -> None:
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

    def add_sound(self, sound: AudioSample) -> None:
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

    def _turn_over(self, keyframe: VideoSample, label: SegmentMetadata) -> None:
        if fault := disk_error(self._data):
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
    def __init__(self, data: Path, key: str, first: VideoSample, label: SegmentMetadata) -> None:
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
            self.tracks = Mp4Muxer(self._output, first, has_audio=label.has_audio)
            self._output.start_encoding()
            self._file.flush()
            self._header_bytes = self._file.tell()
            opened.callback(self.tracks.write_sounds_before, math.inf)
            self.close = opened.pop_all().close

    @property
    def has_video(self) -> bool:
        """Whether any has reached the disk."""
        return os.fstat(self._file.fileno()).st_size > self._header_bytes

    def takes(self, keyframe: VideoSample, label: SegmentMetadata, segment_s: float) -> bool:
        return (
            keyframe.format is self._first.format
            and label == self._label
            and not keyframe.timing.is_break
            and keyframe.timing.at_s - self._first.timing.at_s < segment_s - 0.01
        )

    def add_video(self, sample: VideoSample, step_s: float) -> None:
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


# MERGED
# Wraps a camera's feed as a fragmented MP4 that a browser plays as it comes. Nothing is decoded.


def restream(feed: Path, key: str) -> Generator[bytes, None, None]:
    """It has no privacy masks. It ends when the stream breaks or stops, and gives b"" while it waits."""
    written, tracks, last_s = _Outlet(), None, 0.0
    with (
        closing(_live_samples(feed, key)) as samples,
        av.open(written, "w", format="mp4", container_options=_OPTIONS) as output,
    ):
        for sample in samples:
            if sample:
                tracks = tracks or Mp4Muxer(output, sample, has_audio=False)
                tracks.add_video(sample, min(sample.timing.decode_s - last_s, 0.2))
                last_s = sample.timing.decode_s
            if (piece := written.take()) or not sample:
                yield piece


def _live_samples(feed: Path, key: str) -> Generator[VideoSample | None, None, None]:
    """Of one format, with None for each second of silence."""
    framer, sets, aspect, silent_s = None, b"", 1.0, 0
    for item in read_feed(feed, key, threading.Event()):
        if isinstance(item, StreamStart):
            if framer:
                return
            framer, sets, aspect = BitstreamParser(item.codec), item.extradata, item.pixel_aspect
        elif isinstance(item, FeedPacket) and framer:
            packet, sets, silent_s = packet_of(sets + item.data), b"", 0
            packet.is_keyframe = item.is_keyframe
            for sample in framer.samples(packet, SampleTiming(item.at_s, item.at_s - item.delay_s)):
                yield replace(sample, format=replace(sample.format, pixel_aspect=aspect))
        elif (silent_s := silent_s + 1) > RESTREAM_TIMEOUT_S:
            return
        else:
            yield None


class _Outlet(io.RawIOBase):
    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self._pieces.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)
