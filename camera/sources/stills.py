"""Makes a stream of JPEG pictures that come one by one."""

import io
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from camera.sources.demuxing import open_container, video_of
from camera.sources.errors import SourceError
from camera.sources.jpegs import Jpeg
from camera.sources.stream import Stream

_LEAST_STEP_S = 1 / 30


@contextmanager
def as_stream(pictures: Iterator[Jpeg], place: str, timeout_s: float) -> Iterator[Stream]:
    # Nothing states the rate, so the first pictures are spent on timing it.
    next(pictures)
    since = time.monotonic()
    _, latest = next(pictures), next(pictures)
    step_s = max((time.monotonic() - since) / 2, _LEAST_STEP_S)
    opened = open_container(io.BytesIO(latest.data), "mjpeg", {}, timeout_s)
    if not isinstance(opened, InputContainer):
        raise SourceError("unsupported", f"{place} sends pictures that cannot be decoded")
    with opened:
        video = video_of(opened, place)
        packets = (_packet(picture, video) for picture in chain([latest], pictures))
        yield Stream(video, None, lambda: packets, has_timestamps=False, step_s=step_s)


def _packet(picture: Jpeg, video: VideoStream) -> "av.Packet[Any]":
    # Allocated by FFmpeg, for the padding that its decoders read into.
    packet: av.Packet[Any] = av.Packet(len(picture.data))
    packet.update(picture.data)
    packet.stream = video
    packet.is_keyframe = True
    return packet
