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

from camera.ffmpeg import TICKS_PER_S, packet_of
from camera.layout import Area
from camera.recording import codec
from camera.recording.codec import AudioSample, BitstreamParser, SampleTiming, VideoSample
from camera.recording.feed import FeedPacket, StreamStart, read_feed
from camera.recording.segments import MASKS_TAG, NAME_TAG, disk_error, masks_tag, segment_path, whole_bytes
from common.files import fsync, fsync_folder
from common.locks import lock_open_file

log = logging.getLogger(__name__)

_VIDEO_TICK, _AUDIO_TICK = Fraction(1, TICKS_PER_S), Fraction(1, codec.AUDIO_RATE)
_MAX_QUEUED_AUDIO = 512

# The muxer keeps a fragment in memory until the next begins, so these bound what a crash loses.
_MUXER = {
    "movflags": "empty_moov+default_base_moof+frag_keyframe+skip_trailer",
    "frag_duration": "250000",
    "max_interleave_delta": "100000",
    "flush_packets": "1",
}

RESTREAM_TIMEOUT_S = 10
_RESTREAM_OPTIONS = {
    "movflags": "empty_moov+default_base_moof+skip_trailer",
    "frag_duration": "200000",
    "flush_packets": "1",
}


class Mp4Muxer:
    """Writes a video track, and optionally an audio track, with timestamps that FFmpeg always accepts.

    The file's time zero is when `first` is shown.
    """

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
        self._queued_audio: deque[AudioSample] = deque(maxlen=_MAX_QUEUED_AUDIO)
        self._last_dts: int | None = None
        self._audio_end = 0

    def add_video(self, sample: VideoSample, duration_s: float, shift_s: float = 0.0) -> None:
        """Writes a frame, `shift_s` before its own time. `duration_s` matters only for the last frame."""
        origin_s = self._origin_s + shift_s
        dts = round((sample.timing.decode_s - origin_s) * TICKS_PER_S)
        dts = self._last_dts = dts if self._last_dts is None else max(dts, self._last_dts + 1)
        packet = packet_of(sample.data)
        packet.dts, packet.pts = dts, max(dts, round((sample.timing.at_s - origin_s) * TICKS_PER_S))
        packet.duration = max(1, round(duration_s * TICKS_PER_S))
        packet.is_keyframe, packet.stream, packet.time_base = sample.is_keyframe, self._video, _VIDEO_TICK
        self._output.mux_one(packet)
        self.write_audio_before(sample.timing.decode_s - shift_s)

    def add_audio(self, sample: AudioSample) -> None:
        """Queues audio until the video passes it. Otherwise it could end a fragment on a guessed duration."""
        if self._audio is not None:
            self._queued_audio.append(sample)

    def write_audio_before(self, until_s: float) -> None:
        while self._audio is not None and self._queued_audio and self._queued_audio[0].at_s < until_s:
            sample = self._queued_audio.popleft()
            ticks = round((sample.at_s - self._origin_s) * codec.AUDIO_RATE)
            if ticks < self._audio_end - codec.AUDIO_FRAME_SAMPLES:
                continue
            packet = packet_of(sample.data)
            packet.pts = packet.dts = ticks = max(ticks, self._audio_end)
            packet.duration, self._audio_end = codec.AUDIO_FRAME_SAMPLES, ticks + codec.AUDIO_FRAME_SAMPLES
            packet.is_keyframe, packet.stream, packet.time_base = True, self._audio, _AUDIO_TICK
            self._output.mux_one(packet)


@dataclass(frozen=True, slots=True)
class SegmentMetadata:
    camera_name: str
    masks: tuple[Area, ...]
    has_audio: bool


class SegmentWriter:
    """Writes one camera's samples into segment files, and resumes after a full or missing disk."""

    def __init__(self, data: Path, key: str, segment_s: float) -> None:
        self._data, self._key, self._segment_s = data, key, segment_s
        self._file: _SegmentFile | None = None
        self.error: str | None = None
        """Why nothing is being written. Writing is retried at each keyframe."""

    def write(self, sample: VideoSample, metadata: SegmentMetadata, step_s: float) -> None:
        try:
            if sample.is_keyframe:
                self._rotate(sample, metadata)
            if self._file is not None:
                self._file.add_video(sample, step_s)
                if self.error and self._file.has_video:
                    self._set_error(None)
        except (OSError, av.FFmpegError) as error:
            self._set_error(f"cannot write a recording: {error.strerror}")
            self.close()

    def add_audio(self, sample: AudioSample) -> None:
        if self._file is not None:
            self._file.muxer.add_audio(sample)

    def close(self) -> None:
        """Ends the open segment, if any. The next keyframe starts another."""
        file, self._file = self._file, None
        try:
            if file is not None:
                file.close()
        except (OSError, av.FFmpegError) as error:
            self._set_error(self.error or f"cannot finish a recording: {error.strerror}")

    def _rotate(self, keyframe: VideoSample, metadata: SegmentMetadata) -> None:
        """At a keyframe, closes the segment if it must end, and starts one if none is open."""
        if error := disk_error(self._data):
            self._set_error(error)
        if error or (self._file and not self._file.can_add(keyframe, metadata, self._segment_s)):
            self.close()
        if not error and self._file is None:
            self._file = _SegmentFile(self._data, self._key, keyframe, metadata)

    def _set_error(self, error: str | None) -> None:
        if error and error != self.error:
            log.warning("Not recording %s: %s", self._key, error)
        elif self.error and not error:
            log.info("Recording %s again", self._key)
        self.error = error


class _SegmentFile:
    def __init__(self, data: Path, key: str, first: VideoSample, metadata: SegmentMetadata) -> None:
        self._first, self._metadata = first, metadata
        self._last_s: float | None = None
        self._gaps_s: deque[float] = deque(maxlen=2)
        self._path, self._file = _create(data, key, first.timing.at_s)
        self._header_bytes = math.inf
        with ExitStack() as opened:
            opened.callback(self._finish_file)
            self._output = av.open(self._file, "w", format="mp4", container_options=_MUXER)
            opened.callback(self._output.close)
            self._output.metadata[NAME_TAG] = metadata.camera_name
            if metadata.masks:
                self._output.metadata[MASKS_TAG] = masks_tag(metadata.masks)
            self.muxer = Mp4Muxer(self._output, first, has_audio=metadata.has_audio)
            self._output.start_encoding()
            self._file.flush()
            self._header_bytes = self._file.tell()
            opened.callback(self.muxer.write_audio_before, math.inf)
            self.close = opened.pop_all().close

    @property
    def has_video(self) -> bool:
        """Whether any video has reached the file."""
        return os.fstat(self._file.fileno()).st_size > self._header_bytes

    def can_add(self, keyframe: VideoSample, metadata: SegmentMetadata, segment_s: float) -> bool:
        return (
            keyframe.format is self._first.format
            and metadata == self._metadata
            and not keyframe.timing.is_break
            and keyframe.timing.at_s - self._first.timing.at_s < segment_s - 0.01
        )

    def add_video(self, sample: VideoSample, step_s: float) -> None:
        if self._last_s is not None:
            self._gaps_s.append(sample.timing.decode_s - self._last_s)
        self._last_s = sample.timing.decode_s
        # If it is the last frame, it gets the length of those before it, ignoring a single pause.
        self.muxer.add_video(sample, min(self._gaps_s, default=step_s))
        self._file.flush()

    def _has_whole_fragment(self) -> bool:
        try:
            return whole_bytes(self._path) > 0
        except FileNotFoundError:  # Its disk was unmounted, so there is nothing of ours to remove.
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
    """Creates a private, locked segment file. If the name is in use, it takes the next millisecond's."""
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


def restream(feed: Path, key: str) -> Generator[bytes, None, None]:
    """Yields a camera's feed as a fragmented MP4 for live viewing, without decoding or privacy masks.

    It yields b"" while it waits, and ends when the stream breaks or stops.
    """
    written, muxer, last_s = _ChunkBuffer(), None, 0.0
    with (
        closing(_live_samples(feed, key)) as samples,
        av.open(written, "w", format="mp4", container_options=_RESTREAM_OPTIONS) as output,
    ):
        for sample in samples:
            if sample:
                muxer = muxer or Mp4Muxer(output, sample, has_audio=False)
                muxer.add_video(sample, min(sample.timing.decode_s - last_s, 0.2))
                last_s = sample.timing.decode_s
            if (chunk := written.take()) or not sample:
                yield chunk


def _live_samples(feed: Path, key: str) -> Generator[VideoSample | None, None, None]:
    """Yields samples until the format changes, and None for each second without a packet."""
    parser, sets, aspect, idle_s = None, b"", 1.0, 0
    for item in read_feed(feed, key, threading.Event()):
        if isinstance(item, StreamStart):
            if parser:
                return
            parser, sets, aspect = BitstreamParser(item.codec), item.extradata, item.pixel_aspect
        elif isinstance(item, FeedPacket) and parser:
            packet, sets, idle_s = packet_of(sets + item.data), b"", 0
            packet.is_keyframe = item.is_keyframe
            for sample in parser.samples(packet, SampleTiming(item.at_s, item.at_s - item.delay_s)):
                yield replace(sample, format=replace(sample.format, pixel_aspect=aspect))
        elif (idle_s := idle_s + 1) > RESTREAM_TIMEOUT_S:
            return
        else:
            yield None


class _ChunkBuffer(io.RawIOBase):
    """Collects what the muxer writes."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self._chunks.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)
