"""Writes and checks MP4 files for browsers."""

from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from itertools import chain
from pathlib import Path

import av
from av.container import OutputContainer
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from av.video.stream import VideoStream

from camera.layout import Area
from camera.masks import black_out
from camera.video.container import file_url, open_source
from camera.video.errors import VideoError
from camera.video.frame import Frame

_TICKS_PER_S = 90_000
# Every phone decodes this much in hardware, and it keeps encoding faster than the video plays.
_MAX_PIXELS = 1920 * 1088
_BT709 = 1
_HEADER_BYTES = 64


def create(target: Path) -> OutputContainer:
    """The index goes first, so that playing starts before the download ends."""
    # PyAV never closes a file whose header found no room on the disk, so that room is taken first.
    target.write_bytes(bytes(_HEADER_BYTES))
    options = {"movflags": "+faststart", "truncate": "0"}
    return av.open(file_url(target), "w", format="mp4", container_options=options)


def encode(frames: Iterator[tuple[Frame, float]], target: Path, privacy: tuple[Area, ...] = ()) -> float:
    """Encodes frames, each given with the time at which it gives way, and returns the length in seconds."""
    first = next(frames)
    converter = VideoReformatter()
    durations: deque[int] = deque()
    pts = 0
    with create(target) as output:
        stream = _add_h264(output, first[0])

        def write(picture: av.VideoFrame | None) -> None:
            for packet in stream.encode(picture):
                packet.duration = durations.popleft()  # Without B-frames, packets keep the frames' order.
                output.mux(packet)

        for frame, until_s in chain([first], frames):
            rgb = black_out(frame.rgb().copy(), privacy) if privacy else frame.rgb()
            picture = converter.reformat(
                av.VideoFrame.from_numpy_buffer(rgb, format="rgb24"),
                stream.width,
                stream.height,
                "yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
                threads=1,
            )
            picture.pts, picture.time_base = pts, Fraction(1, _TICKS_PER_S)
            durations.append(max(round(until_s * _TICKS_PER_S) - pts, 1))
            pts += durations[-1]
            write(picture)
        write(None)
    return pts / _TICKS_PER_S


def plays_cleanly(path: Path) -> bool:
    """Whether every packet decodes, with nothing concealed, to a picture of the size in the header."""
    try:
        with open_source(path) as source:
            stream = source.stream
            size = (stream.width, stream.height)
            sound = sum(
                not (frame.is_corrupt or frame.interlaced_frame) and (frame.width, frame.height) == size
                for frame in source.container.decode(stream)
            )
            return sound == stream.frames
    except (av.FFmpegError, VideoError):
        return False


def _add_h264(output: OutputContainer, first: Frame) -> VideoStream:
    stream = output.add_stream("h264", options={"preset": "superfast", "crf": "24", "bf": "0", "g": "60"})
    scale = min(1.0, (_MAX_PIXELS / (first.width * first.height)) ** 0.5)
    # 4:2:0 needs even sides.
    stream.width, stream.height = (max(2, int(side * scale) // 2 * 2) for side in (first.width, first.height))
    stream.pix_fmt = "yuv420p"
    codec = stream.codec_context
    stream.time_base = codec.time_base = Fraction(1, _TICKS_PER_S)
    codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
    codec.color_range = ColorRange.MPEG
    return stream
