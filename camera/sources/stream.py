"""An open camera stream, and the FFmpeg helpers that every kind of source uses to make one."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import av
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.video.stream import VideoStream

from camera import errors
from camera.errors import SourceError
from camera.ffmpeg import DECODER_LIMITS, LENIENT_TAGS, MAX_SIDE, frame_interval_s

TIMEOUT_S = 8.0

_POLL_S = 0.005
# Most cameras describe their video on connecting. The rest do so only with each keyframe.
_QUICK_PROBE_S, LONG_PROBE_S = 0.5, 20.0
_PROBE_BYTES_PER_S = 4_000_000


@dataclass(frozen=True, slots=True)
class CameraStream:
    """An open camera of any kind."""

    video: VideoStream
    audio: AudioStream | None
    """Only if the camera is set to record sound."""
    packets: Callable[[], Iterator["av.Packet[Any]"]]
    """Yields video and audio packets as they arrive, none empty. It ends only by raising `SourceError`."""
    has_timestamps: bool
    """If not, a packet's time is when it arrives."""
    step_s: float
    """The nominal time between frames."""


def check_size(source: str, width: int, height: int) -> None:
    if max(width, height) > MAX_SIDE:
        raise SourceError(
            "unsupported", f"{source} sends {width} x {height} pixels; the limit is {MAX_SIDE} x {MAX_SIDE}"
        )


def probe_attempts(timeout_s: float) -> Iterator[tuple[dict[str, str], float]]:
    """Yields FFmpeg's options for each attempt to probe a stream, with that attempt's timeout."""
    for probe_s, wait_s in ((_QUICK_PROBE_S, timeout_s), (LONG_PROBE_S, LONG_PROBE_S + timeout_s)):
        limits = {
            "analyzeduration": str(round(probe_s * 1e6)),
            "probesize": str(round(probe_s * _PROBE_BYTES_PER_S)),
        }
        yield limits | {"fpsprobesize": "5"}, wait_s


def open_container(
    target: Any,
    demuxer: str,
    options: Mapping[str, str],
    timeout_s: float,
    protocols: str = "none",
    *,
    open_s: float | None = None,
) -> InputContainer | av.FFmpegError:
    """Opens a container, or returns FFmpeg's error.

    The error is returned so that it, and the password in it, stay out of the caller's exception chain.
    """
    try:
        container: InputContainer = av.open(
            target,
            "r",
            format=demuxer,
            options=DECODER_LIMITS,
            container_options={**options, "format_whitelist": demuxer, "protocol_whitelist": protocols},
            timeout=(open_s or timeout_s, timeout_s),
            **LENIENT_TAGS,
        )
    except av.FFmpegError as error:
        return error
    return container


def video_of(container: InputContainer, source: str) -> VideoStream:
    video = next((stream for stream in container.streams.video if stream.codec_context is not None), None)
    if video is None:
        raise SourceError("unsupported", f"{source} sends no video in any known codec")
    check_size(source, video.width, video.height)
    video.codec_context.options = dict(DECODER_LIMITS)
    return video


def stream_of(
    container: InputContainer, source: str, timeout_s: float, *, has_timestamps: bool, with_audio: bool = True
) -> CameraStream:
    video = video_of(container, source)
    audio_streams = container.streams.audio if with_audio else ()
    audio = next((stream for stream in audio_streams if stream.codec_context is not None), None)
    return CameraStream(
        video,
        audio,
        lambda: _packets(container, video, audio, source, timeout_s),
        has_timestamps,
        frame_interval_s(video),
    )


def _packets(
    container: InputContainer, video: VideoStream, audio: AudioStream | None, source: str, timeout_s: float
) -> Iterator["av.Packet[Any]"]:
    # PyAV's timeout is not enough. Audio may continue without video, and a read that times out first returns
    # the frame that the parser held, so that only the next read fails.
    waited_s, since = 0.0, time.monotonic()
    for packet in _reads(container, [video, audio] if audio else [video]):
        waited_s += time.monotonic() - since
        if waited_s >= timeout_s:
            raise errors.no_frames_error(source, timeout_s)
        if packet is not None and packet.size:
            if packet.stream is video:
                waited_s = 0.0
            yield packet
        since = time.monotonic()
    raise errors.stream_ended_error(source)


def _reads(container: InputContainer, streams: list[Any]) -> Iterator["av.Packet[Any] | None"]:
    """Yields packets, and None for a read that gave nothing, until the connection ends."""
    while True:
        try:
            yield from container.demux(streams)
            return
        except (BlockingIOError, TimeoutError, av.ExitError, av.InvalidDataError):
            time.sleep(_POLL_S)
        except (av.FFmpegError, IndexError):  # PyAV ends with the latter if a track began after opening.
            return
        yield None
