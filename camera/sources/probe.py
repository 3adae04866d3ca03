"""Tests a camera: which password works, what it sends, and a preview with its layout drawn on."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from PIL import Image, ImageDraw, ImageFont

from camera.config import CameraConfig
from camera.errors import SourceError
from camera.ffmpeg import PacketDecoder, pixel_aspect, substream_pixel_aspect
from camera.layout import Layout, Line, Point
from camera.snapshots import take_snapshot
from camera.sources import open_stream
from camera.sources.certificates import CertificateChecker, PinStore
from camera.sources.stream import TIMEOUT_S, CameraStream
from camera.sources.url import ONVIF_SCHEMES, CameraUrl
from camera.sources.webcam import stable_name
from camera.video.frame import Frame
from camera.zones import black_out

PREVIEW_STEP_S = 0.25

_MIN_OVERLAY_WIDTH_PX = 960  # Smaller, and the labels would hide the scene.
_GRID, _ZONE, _LINE, _IGNORE, _PRIVACY = "#ffffff60", "#30e070", "#ffd030", "#ff6050", "#80b0ff"


@dataclass(frozen=True, slots=True)
class StreamInfo:
    codec: str
    width: int
    height: int
    fps: float
    audio: str | None
    keyframe_interval_s: float | None = None
    """None unless two keyframes arrived during the test."""
    frame: Frame | None = None
    pixel_aspect: float = 1.0


@dataclass(frozen=True, slots=True)
class ProbeResult:
    camera: CameraConfig
    """The camera with the password that worked, the streams that ONVIF listed, and a webcam's stable name."""
    main: StreamInfo | SourceError
    substream: StreamInfo | SourceError | None = None


def probe_camera(variants: Sequence[CameraConfig], pins: PinStore, *, watch_s: float = 0.0) -> ProbeResult:
    """Tests variants of one camera that differ in the password, and returns the first that works.

    If none works, it returns the first whose login was not refused. `watch_s` is how long to wait for two
    keyframes.
    """
    failed = []
    pins.forget_unused()
    for camera in variants:
        result = _probe(camera, pins, watch_s)
        if isinstance(result.main, StreamInfo) or result.main.kind in ("unreachable", "certificate"):
            return result
        failed.append((result.main.kind == "password", result))
    return min(failed, key=lambda failure: failure[0])[1]


def preview_camera(camera: CameraConfig, seconds: float, pins: PinStore, main: StreamInfo) -> Iterator[bytes]:
    """Yields a few JPEGs a second, from the smaller stream if there are two, in the shape of `main`."""
    deadline, due_s = time.monotonic() + seconds, 0.0
    with open_stream(camera, substream=camera.substream_url is not None, pins=pins) as stream:
        aspect, decoder = _pixel_aspect(stream, main), PacketDecoder(stream.video.codec_context)
        for packet in stream.packets():
            if (now_s := time.monotonic()) > deadline:
                return
            frames = decoder.decode(packet) if packet.stream is stream.video else []
            if frames and now_s >= due_s:
                due_s = now_s + PREVIEW_STEP_S
                yield take_snapshot(Frame(0, frames[-1], aspect).rgb(), 0).jpeg


def _probe(camera: CameraConfig, pins: PinStore, watch_s: float) -> ProbeResult:
    try:
        camera = _resolved(camera, pins)
    except SourceError as error:
        return ProbeResult(camera, error)
    main = _probe_stream(camera, pins, watch_s)
    if isinstance(main, SourceError) or camera.substream_url is None:
        return ProbeResult(camera, main)
    return ProbeResult(camera, main, _probe_stream(camera, pins, watch_s, main))


def _resolved(camera: CameraConfig, pins: PinStore) -> CameraConfig:
    """Returns the camera with the URLs to store: a webcam's stable name, or an ONVIF camera's streams."""
    address = CameraUrl(camera.url, camera.user, camera.password)
    if address.scheme == "webcam":
        return camera.model_copy(update={"url": f"webcam:{stable_name(camera.url.removeprefix('webcam:'))}"})
    if address.scheme not in ONVIF_SCHEMES:
        return camera
    from camera.sources.onvif import find_streams

    main, sub = find_streams(address, TIMEOUT_S, CertificateChecker(pins, camera.name))
    substream_url = camera.substream_url or (sub.url if sub else None)
    return camera.model_copy(
        update={"url": main.url, "substream_url": substream_url, "user": main.user, "password": main.password}
    )


def _pixel_aspect(stream: CameraStream, main: StreamInfo | None) -> float:
    width, height = stream.video.width, stream.video.height
    own = pixel_aspect(width, height, stream.video.sample_aspect_ratio)
    main_shape = main.width * main.pixel_aspect / main.height if main and main.height else None
    return substream_pixel_aspect(width, height, own, main_shape)


def _probe_stream(
    camera: CameraConfig, pins: PinStore, watch_s: float, main: StreamInfo | None = None
) -> StreamInfo | SourceError:
    """Tests the main stream. Given the main stream's result, it tests the substream."""
    try:
        with open_stream(camera, substream=main is not None, pins=pins) as stream:
            video, audio = stream.video, stream.audio.codec.canonical_name if stream.audio else None
            fps = round(1 / stream.step_s, 1)
            info = StreamInfo(
                video.codec.canonical_name,
                video.width,
                video.height,
                fps,
                audio,
                pixel_aspect=_pixel_aspect(stream, main),
            )
            return _read_keyframes(stream, info, watch_s) if watch_s else info
    except SourceError as error:
        return error


def _read_keyframes(stream: CameraStream, info: StreamInfo, watch_s: float) -> StreamInfo:
    """Reads until the second keyframe. It counts frames, because the first packets may have no times."""
    deadline = time.monotonic() + watch_s
    since_keyframe: int | None = None
    keyframe = None
    for packet in stream.packets():
        if packet.stream is not stream.video:
            continue
        if since_keyframe is not None:
            since_keyframe += 1
        if packet.is_keyframe and since_keyframe:
            info = replace(info, keyframe_interval_s=round(since_keyframe * stream.step_s, 2))
            break
        if packet.is_keyframe:
            keyframe, since_keyframe = packet, 0
        if time.monotonic() > deadline:
            break
    if keyframe is None:
        return info
    decoder = PacketDecoder(stream.video.codec_context)
    decoded = decoder.decode(keyframe) + decoder.decode(None)
    frame = Frame(time.time(), decoded[0], info.pixel_aspect) if decoded else None
    return replace(info, frame=frame)


def draw_layout_overlay(frame: Frame, layout: Layout) -> Image.Image:
    """Draws a camera's layout and a grid of coordinates over a frame, to help with placing zones."""
    image = Image.fromarray(black_out(frame.rgb().copy(), layout.privacy))
    if image.width < _MIN_OVERLAY_WIDTH_PX and image.height < _MIN_OVERLAY_WIDTH_PX:
        image = image.resize(
            (_MIN_OVERLAY_WIDTH_PX, max(round(image.height * _MIN_OVERLAY_WIDTH_PX / image.width), 1))
        )
    pen = _Pen(image)
    for tenth in (step / 10 for step in range(1, 10)):
        pen.stroke([(tenth, 0), (tenth, 1)], _GRID, thin=True)
        pen.stroke([(0, tenth), (1, tenth)], _GRID, thin=True)
        pen.write((tenth, 0.02), f"{tenth:g}", "white")
        pen.write((0.02, tenth), f"{tenth:g}", "white")
    for areas, colour in ((layout.zones, _ZONE), (layout.ignore, _IGNORE), (layout.privacy, _PRIVACY)):
        for area in areas:
            pen.stroke([*area.corners, area.corners[0]], colour)
            pen.write(_middle(area.corners), area.name, colour)
    for line in layout.lines:
        middle, inside = _middle((line.start, line.end)), _inside_of(line, image.width / image.height)
        pen.stroke([line.start, line.end], _LINE)
        pen.stroke([middle, inside], _LINE, thin=True)
        pen.write(inside, f"{line.name}: in", _LINE)
    return image


class _Pen:
    """Draws in relative coordinates."""

    def __init__(self, image: Image.Image) -> None:
        self._draw = ImageDraw.Draw(image, "RGBA")
        self._width, self._height = image.size
        self._unit = max(max(image.size) // 480, 1)
        self._font = ImageFont.load_default(8 * self._unit)

    def stroke(self, points: list[Point], colour: str, *, thin: bool = False) -> None:
        self._draw.line([self._pixel(point) for point in points], colour, 1 if thin else self._unit)

    def write(self, point: Point, text: str, colour: str) -> None:
        self._draw.text(
            self._pixel(point), text, colour, self._font, "mm", stroke_width=2, stroke_fill="black"
        )

    def _pixel(self, point: Point) -> tuple[float, float]:
        return point[0] * self._width, point[1] * self._height


def _middle(points: tuple[Point, ...]) -> Point:
    return sum(x for x, _ in points) / len(points), sum(y for _, y in points) / len(points)


def _inside_of(line: Line, aspect: float) -> Point:
    """Returns a point a little to the "in" side of the line's middle."""
    x, y = _middle((line.start, line.end))
    dx, dy = (line.end[0] - line.start[0]) * aspect, line.end[1] - line.start[1]
    reach = 0.08 / math.hypot(dx, dy)
    return x - dy * reach / aspect, y + dx * reach
