"""Wraps a camera's feed as a fragmented MP4 that a browser plays as it comes. Nothing is decoded."""

import io
import threading
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import av

from camera.recording.coding.framing import Framer
from camera.recording.coding.muxing import Tracks
from camera.recording.coding.samples import Sample, Timing, packet_of
from camera.recording.feed import FeedPacket, StreamStart, read_feed

PATIENCE_S = 10
_OPTIONS = {
    "movflags": "empty_moov+default_base_moof+skip_trailer",
    "frag_duration": "200000",
    "flush_packets": "1",
}


def relay(feed: Path, key: str) -> Generator[bytes, None, None]:
    """It has no privacy masks. It ends when the stream breaks or stops, and gives b"" while it waits."""
    written, tracks, last_s = _Outlet(), None, 0.0
    with (
        closing(_samples(feed, key)) as samples,
        av.open(written, "w", format="mp4", container_options=_OPTIONS) as output,
    ):
        for sample in samples:
            if sample:
                tracks = tracks or Tracks(output, sample, has_audio=False)
                tracks.add_video(sample, min(sample.timing.decode_s - last_s, 0.2))
                last_s = sample.timing.decode_s
            if (piece := written.take()) or not sample:
                yield piece


def _samples(feed: Path, key: str) -> Generator[Sample | None, None, None]:
    """Of one format, with None for each second of silence."""
    framer, sets, aspect, silent_s = None, b"", 1.0, 0
    for item in read_feed(feed, key, threading.Event()):
        if isinstance(item, StreamStart):
            if framer:
                return
            framer, sets, aspect = Framer(item.codec), item.extradata, item.pixel_aspect
        elif isinstance(item, FeedPacket) and framer:
            packet, sets, silent_s = packet_of(sets + item.data), b"", 0
            packet.is_keyframe = item.is_keyframe
            for sample in framer.samples(packet, Timing(item.at_s, item.at_s - item.delay_s)):
                yield replace(sample, format=replace(sample.format, pixel_aspect=aspect))
        elif (silent_s := silent_s + 1) > PATIENCE_S:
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
