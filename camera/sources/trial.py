"""Tries a camera, to learn what it sends and which spelling of its password it takes."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import av

from camera.live.config import CameraConfig
from camera.pictures import snapshot
from camera.shape import pixel_aspect, substream_pixel_aspect
from camera.sources.address import ONVIF_SCHEMES, Address
from camera.sources.certificates import CertificateChecker, PinStore
from camera.sources.errors import SourceError
from camera.sources.opening import open_stream
from camera.sources.stream import TIMEOUT_S, Stream
from camera.sources.webcam import lasting_name
from camera.video.frame import Frame

log = logging.getLogger(__name__)

PREVIEW_STEP_S = 0.25


@dataclass(frozen=True, slots=True)
class Findings:
    codec: str
    width: int
    height: int
    fps: float
    audio: str | None
    keyframe_interval_s: float | None = None
    """Unknown unless two keyframes came while it was watched."""
    frame: Frame | None = None
    pixel_aspect: float = 1.0


@dataclass(frozen=True, slots=True)
class Trial:
    camera: CameraConfig
    """With the password that worked, the streams that ONVIF named, and a webcam's name."""
    main: Findings | SourceError
    substream: Findings | SourceError | None = None


def try_camera(spellings: Sequence[CameraConfig], pins: PinStore, *, watch_s: float = 0.0) -> Trial:
    """`spellings` differ in their password. If none works, the first that was not refused stands."""
    failed = []
    pins.forget_unused()
    for camera in spellings:
        trial = _try(camera, pins, watch_s)
        if isinstance(trial.main, Findings):
            return trial
        if trial.main.kind in ("unreachable", "certificate"):
            return trial
        failed.append((trial.main.kind == "password", trial))
    return min(failed, key=lambda failure: failure[0])[1]


def watch_camera(
    camera: CameraConfig, seconds: float, pins: PinStore | None = None, main: Findings | None = None
) -> Iterator[bytes]:
    """A few JPEGs a second, from the smaller stream if there are two, in the shape of `main`."""
    deadline, due_s = time.monotonic() + seconds, 0.0
    with open_stream(camera, substream=camera.substream_url is not None, pins=pins) as stream:
        aspect = _pixel_aspect(stream, main)
        for packet in stream.packets():
            if (now_s := time.monotonic()) > deadline:
                return
            try:
                frames = stream.video.codec_context.decode(packet) if packet.stream is stream.video else []
            except av.FFmpegError as error:
                log.debug("A preview skips a picture: %s", error.strerror)
                continue
            if frames and now_s >= due_s:
                due_s = now_s + PREVIEW_STEP_S
                yield snapshot(Frame(0, frames[-1], aspect).rgb(), 0).jpeg


def _try(camera: CameraConfig, pins: PinStore, watch_s: float) -> Trial:
    try:
        camera = _resolved(camera, pins)
    except SourceError as error:
        return Trial(camera, error)
    main = _examine(camera, pins, watch_s)
    if isinstance(main, SourceError) or camera.substream_url is None:
        return Trial(camera, main)
    return Trial(camera, main, _examine(camera, pins, watch_s, main))


def _resolved(camera: CameraConfig, pins: PinStore) -> CameraConfig:
    """With the addresses to store: a webcam's name, or the streams of an ONVIF camera."""
    address = Address(camera.url, camera.user, camera.password)
    if address.scheme == "webcam":
        return camera.model_copy(update={"url": f"webcam:{lasting_name(camera.url.removeprefix('webcam:'))}"})
    if address.scheme not in ONVIF_SCHEMES:
        return camera
    from camera.sources.onvif import find_streams

    main, sub = find_streams(address, TIMEOUT_S, CertificateChecker(pins, camera.name))
    substream_url = camera.substream_url or (sub.url if sub else None)
    return camera.model_copy(
        update={"url": main.url, "substream_url": substream_url, "user": main.user, "password": main.password}
    )


def _pixel_aspect(stream: Stream, main: Findings | None) -> float:
    width, height = stream.video.width, stream.video.height
    own = pixel_aspect(width, height, stream.video.sample_aspect_ratio)
    main_shape = main.width * main.pixel_aspect / main.height if main and main.height else None
    return substream_pixel_aspect(width, height, own, main_shape)


def _examine(
    camera: CameraConfig, pins: PinStore, watch_s: float, main: Findings | None = None
) -> Findings | SourceError:
    """Examines the main stream or, given what was found of that, the substream."""
    try:
        with open_stream(camera, substream=main is not None, pins=pins) as stream:
            video, sound = stream.video, stream.audio.codec.canonical_name if stream.audio else None
            fps = round(1 / stream.step_s, 1)
            findings = Findings(
                video.codec.canonical_name,
                video.width,
                video.height,
                fps,
                sound,
                pixel_aspect=_pixel_aspect(stream, main),
            )
            return _watch(stream, findings, watch_s) if watch_s else findings
    except SourceError as error:
        return error


def _watch(stream: Stream, findings: Findings, watch_s: float) -> Findings:
    """Until the second keyframe. Frames are counted, since the first packets may have no times."""
    deadline = time.monotonic() + watch_s
    since_keyframe: int | None = None
    keyframe = None
    for packet in stream.packets():
        if packet.stream is not stream.video:
            continue
        if since_keyframe is not None:
            since_keyframe += 1
        if packet.is_keyframe and since_keyframe:
            findings = replace(findings, keyframe_interval_s=round(since_keyframe * stream.step_s, 2))
            break
        if packet.is_keyframe:
            keyframe, since_keyframe = packet, 0
        if time.monotonic() > deadline:
            break
    if keyframe is None:
        return findings
    decoder = stream.video.codec_context
    try:
        pictures = [*decoder.decode(keyframe), *decoder.decode(None)]
    except av.FFmpegError as error:
        log.warning("The camera's keyframe cannot be decoded: %s", error.strerror)
        return findings
    frame = Frame(time.time(), pictures[0], findings.pixel_aspect) if pictures else None
    return replace(findings, frame=frame)
