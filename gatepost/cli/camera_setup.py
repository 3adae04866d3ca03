"""Tests cameras, edits their layouts and lists them, for the `camera` commands."""

import getpass
import ipaddress
import logging
import queue
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import fields, replace
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError
from rich.table import Table
from rich.text import Text

from agent.cameras.service import CameraUpdate, StoredCamera, validate_new_name
from agent.schemas import CameraStatus
from camera.config import CameraConfig, CameraRegistry
from camera.layout import Area, Line, Point
from camera.names import camera_key, fold, is_plain_text
from camera.sources import SourceError
from camera.sources.certificates import PinStore
from camera.sources.probe import ProbeResult, StreamInfo, draw_layout_overlay, probe_camera
from camera.sources.url import MAX_URL_CHARS
from camera.video import VideoError, find_videos
from common.text import format_count
from gatepost.app import App
from gatepost.cli import terminal
from gatepost.cli.common import LayoutPart
from gatepost.errors import FAILED, CommandError, explain
from gatepost.instance import find_server
from gatepost.rpc.messages import HealthRequest
from gatepost.settings import Settings

log = logging.getLogger(__name__)

_CODEC_NAMES = {"h264": "H.264", "hevc": "H.265", "mjpeg": "JPEG", "rawvideo": "uncompressed"}
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png")

LayoutShape = Area | Line

T = TypeVar("T")

STATUS_TIMEOUT_S = 5.0

_STATE_STYLES = {
    "watching": ("watching", "green"),
    "not_analysed": ("not analysed", "yellow"),
    "down": ("not running", "yellow"),
}


def read_target(target: str, update: CameraUpdate, data: Path) -> list[CameraConfig]:
    """Returns the configurations to test: of the camera with that name, or else of one at that address."""
    registry = CameraRegistry(data)
    if camera := registry.find(target):
        return update.applied_to(camera, data)
    if not any(sign in target for sign in ":/@") and not Path(target[:255]).is_dir():
        registry.get(validate_new_name(target))
    return replace(update, url=target).applied_to(CameraConfig(name="The camera", url=""), data)


def read_interface(text: str) -> str:
    try:
        return str(ipaddress.IPv4Address(text))
    except ValueError:
        raise CommandError(f"--interface: {text!r} is not an address such as 192.168.1.10") from None


def read_password(option: str | None) -> str | None:
    """Returns the password. For "-", it is read from a prompt or from stdin."""
    if option != "-":
        return option
    return getpass.getpass() if sys.stdin.isatty() else sys.stdin.readline(MAX_URL_CHARS + 2).rstrip("\r\n")


def probe_before_saving(candidates: Sequence[CameraConfig], data: Path) -> tuple[CameraConfig, bool]:
    """Tests a camera, and returns the configuration to save and whether it works. A failure is a warning."""
    camera = candidates[0]
    if camera.is_folder:
        found = _check_folder(camera)
        _report("Folder", found)
        return camera, not isinstance(found, SourceError)
    probe = probe_camera(candidates, PinStore(data))
    for title, outcome in _outcomes(probe).items():
        _report(title, outcome if isinstance(outcome, SourceError) else _describe_stream(outcome))
    if isinstance(probe.main, SourceError) and len(candidates) > 1:
        terminal.warn("the password may or may not be percent-encoded; if it is refused later, set it again")
    if isinstance(probe.main, StreamInfo) and camera.audio and probe.main.audio is None:
        terminal.warn("the camera sends no sound, so only video is recorded")
    return probe.camera, isinstance(probe.main, StreamInfo)


def show_probe(
    candidates: Sequence[CameraConfig],
    watch_s: float,
    snapshot: Path | None,
    data: Path,
    *,
    as_json: bool,
) -> bool:
    """Tests a camera, prints what it sends, and returns whether it works."""
    if snapshot and candidates[0].is_folder:
        raise CommandError("--snapshot needs a live camera, not a folder")
    if snapshot and snapshot.suffix.lower() not in _IMAGE_SUFFIXES:
        raise CommandError(f"--snapshot: the name must end in one of {', '.join(_IMAGE_SUFFIXES)}")
    if candidates[0].is_folder:
        return _show_outcomes(candidates[0], {"Folder": _check_folder(candidates[0])}, as_json=as_json)
    with_sound = [camera.model_copy(update={"audio": True}) for camera in candidates]
    probe = probe_camera(with_sound, PinStore(data, read_only=True), watch_s=watch_s)
    if snapshot and isinstance(probe.main, StreamInfo):
        _save_snapshot(probe.main, probe.camera, snapshot)
    return _show_outcomes(probe.camera, dict(_outcomes(probe)), as_json=as_json)


def _show_outcomes(
    camera: CameraConfig, outcomes: dict[str, StreamInfo | SourceError | str], *, as_json: bool
) -> bool:
    for title, outcome in outcomes.items():
        if isinstance(outcome, SourceError):
            terminal.show_error(f"substream: {outcome}" if title == "Substream" else str(outcome))
        elif not as_json:
            words = outcome if isinstance(outcome, str) else _describe_stream(outcome)
            terminal.show_line(f"{title}: {words}")
    works = not any(isinstance(outcome, SourceError) for outcome in outcomes.values())
    if as_json:
        parts = {title.lower(): _as_json(outcome) for title, outcome in outcomes.items()}
        terminal.show_json({"ok": works, "url": camera.url} | parts)
    return works


def _outcomes(probe: ProbeResult) -> dict[str, StreamInfo | SourceError]:
    return {"Stream": probe.main} | ({"Substream": probe.substream} if probe.substream else {})


def _report(title: str, outcome: str | SourceError) -> None:
    if isinstance(outcome, SourceError):
        terminal.warn(f"{outcome}. The {title.lower()} is saved anyway, and will be tried again.")
    else:
        terminal.note(f"{title}: {outcome}")


def _check_folder(camera: CameraConfig) -> str | SourceError:
    try:
        count = len(find_videos(camera.folder))
    except VideoError as error:
        return SourceError("path", str(error))
    return f"{format_count(count, 'video')} in it now"


def _describe_stream(found: StreamInfo) -> str:
    parts = [
        _CODEC_NAMES.get(found.codec, found.codec),
        f"{found.width} x {found.height}",
        f"{found.fps:g} fps",
    ]
    if found.pixel_aspect != 1:
        parts.insert(2, f"shown as {round(found.width * found.pixel_aspect)} x {found.height}")
    if found.keyframe_interval_s is not None:
        parts.append(f"a keyframe every {found.keyframe_interval_s:g} s")
    if found.audio:
        parts.append(f"sound ({found.audio})")
    return ", ".join(parts)


def _as_json(outcome: StreamInfo | SourceError | str) -> dict[str, object]:
    if isinstance(outcome, SourceError):
        return {"fault": outcome.kind, "message": str(outcome)}
    if isinstance(outcome, str):
        return {"message": outcome}
    return {
        field.name: getattr(outcome, field.name)
        for field in fields(outcome)
        if field.name not in ("frame", "pixel_aspect")
    }


def _save_snapshot(found: StreamInfo, camera: CameraConfig, target: Path) -> None:
    if found.frame is None:
        raise CommandError("no complete frame arrived in time for a snapshot; try again", FAILED)
    try:
        draw_layout_overlay(found.frame, camera.layout).save(target, quality=90)
    except OSError as error:
        raise CommandError(f"cannot write {target}: {error.strerror or error}") from error
    terminal.note(f"Saved {target}")


class LayoutEditor:
    """Edits one camera's zones, or its lines, or its masks of one kind."""

    def __init__(self, data: Path, camera: str, part: LayoutPart, noun: str) -> None:
        self._registry, self._part, self._noun = CameraRegistry(data), part, noun
        self._camera = self._registry.get(validate_new_name(camera))

    def add(self, name: str, arguments: Sequence[str]) -> None:
        new = self._parse_shape(name, [_read_point(word) for text in arguments for word in text.split()])

        def with_new(shapes: list[LayoutShape]) -> list[LayoutShape]:
            if any(fold(shape.name) == fold(name) for shape in shapes):
                raise CommandError(
                    f"{self._camera.name} already has the {self._noun} {new.name}; remove it first"
                )
            return [*shapes, new]

        self._edit(with_new)
        if self._part == "privacy" and not self._camera.mask_recording and not self._camera.is_folder:
            terminal.note(
                "The recording on disk is not masked, unless the camera is set to --mask-recording."
            )

    def remove(self, name: str) -> None:
        def without(shapes: list[LayoutShape]) -> list[LayoutShape]:
            kept = [shape for shape in shapes if fold(shape.name) != fold(name)]
            if len(kept) == len(shapes):
                others = f"; there are: {', '.join(shape.name for shape in shapes)}" if shapes else ""
                raise CommandError(f"{self._camera.name} has no {self._noun} named {name}{others}")
            return kept

        self._edit(without)

    def show(self, *, as_json: bool) -> None:
        shapes = self._shapes_of(self._camera)
        if as_json:
            terminal.show_json({self._part: shapes})
        elif not shapes:
            terminal.show_line(f"{self._camera.name} has no {self._noun}s.")
        else:
            for shape in shapes:
                points = shape.corners if isinstance(shape, Area) else (shape.start, shape.end)
                terminal.show_line(f"{shape.name}  {' '.join(f'{x:g},{y:g}' for x, y in points)}")

    def _shapes_of(self, camera: CameraConfig) -> list[LayoutShape]:
        return list(getattr(camera.layout, self._part))

    def _edit(self, edit: Callable[[list[LayoutShape]], list[LayoutShape]]) -> None:
        def edited(camera: CameraConfig) -> CameraConfig:
            layout = camera.layout.model_copy(update={self._part: tuple(edit(self._shapes_of(camera)))})
            return camera.model_copy(update={"layout": layout})

        self._camera = self._registry.change(self._camera.name, edited)

    def _parse_shape(self, name: str, points: list[Point]) -> LayoutShape:
        if not is_plain_text(name) or not name.strip():
            raise CommandError(f"the {self._noun}'s name is empty, or is not plain text")
        if not name.strip("0123456789., ") and "," in name:
            raise CommandError(f"give the {self._noun} a name before its points")
        if self._part == "lines" and len(points) != 2:
            raise CommandError(f"a line has two points, its start and its end, not {len(points)}")
        if len(points) < 2:
            raise CommandError(f"the {self._noun} needs three or more corners, or two of a rectangle")
        try:
            if self._part == "lines":
                return Line(name=name, start=points[0], end=points[1])
            return Area(name=name, corners=_rectangle(*points) if len(points) == 2 else tuple(points))
        except ValidationError as error:
            first = error.errors()[0]
            limit = first.get("ctx", {}).get("max_length")
            what = "characters in its name" if first["loc"] == ("name",) else "corners"
            cause = f"it may have at most {limit} {what}" if limit else first["msg"]
            raise CommandError(
                f"cannot add the {self._noun}: {cause.removeprefix('Value error, ')}"
            ) from error


def _rectangle(one: Point, other: Point) -> tuple[Point, ...]:
    return one, (other[0], one[1]), other, (one[0], other[1])


def _read_point(text: str) -> Point:
    try:
        x, y = map(float, text.split(","))
    except ValueError:
        raise CommandError(f"{text!r} is not a point such as 0.25,0.8") from None
    if not (0 <= x <= 1 and 0 <= y <= 1):
        raise CommandError(f"{text} is outside the picture: give fractions from 0 to 1, not pixels")
    return x, y


def show_cameras_json(settings: Settings, just_tested: Mapping[str, bool] | None = None) -> None:
    """Prints the cameras. `just_tested` has test results, by key, that `serve` cannot know yet."""
    listed, (cameras, imported) = [], _load_cameras(settings)
    for camera, status in cameras:
        unknown = {"state": "unknown", "recording": False, "decoding": None, "last_seen": None, "faults": []}
        state = status.model_dump(mode="json") if status else {"online": False} | unknown
        online = (just_tested or {}).get(camera.key, state["online"])
        listed.append(camera.model_dump(mode="json", exclude={"password"}) | state | {"online": online})
    others = {"imported": imported} if imported else {}
    terminal.show_json({"cameras": listed} | others)


def show_cameras(settings: Settings) -> None:
    rows, (cameras, imported) = Table.grid(padding=(0, 2)), _load_cameras(settings)
    for camera, status in cameras:
        rows.add_row(terminal.line(camera.name, "bold"), _state_text(status), terminal.line(camera.url))
        rows.add_row("", "", terminal.line(", ".join(_options(camera, status)), "dim"))
        for problem in status.faults if status else ():
            rows.add_row("", "", terminal.line(problem, "yellow"))
    for each in imported:
        events = f"{format_count(each.events, 'event')} from imported files"
        rows.add_row(terminal.line(each.name, "bold"), "imported", events)
    if not rows.rows:
        terminal.show("No cameras yet. Add one with: gatepost camera add NAME URL")
        return
    rows.columns[-1].overflow = "fold"
    terminal.show(rows)


def _state_text(status: CameraStatus | None) -> Text:
    state = status.state if status else "unknown"
    return terminal.line(*_STATE_STYLES.get(state, (state, "bold red")))


def _options(camera: CameraConfig, status: CameraStatus | None) -> list[str]:
    if camera.is_folder:
        return ["imports new files"]
    applies = {
        "keeps all footage": camera.record == "continuous",
        "keeps events only": camera.record == "events",
        "sound": camera.audio,
        "masked recording": camera.mask_recording,
        "substream": camera.substream_url is not None,
        "UDP": camera.transport == "udp",
        "decoding keyframes only": status is not None and status.decoding == "keyframes",
    }
    return [words for words, is_on in applies.items() if is_on]


def _load_cameras(
    settings: Settings,
) -> tuple[list[tuple[CameraConfig, CameraStatus | None]], list[StoredCamera]]:
    cameras = CameraRegistry(settings.data).cameras()
    found, stored = _read_status(settings)
    statuses = {camera_key(status.name): status for status in found}
    imported = [camera for camera in stored if not camera.removed]
    return [(camera, statuses.get(camera.key)) for camera in cameras], imported


def _read_status(settings: Settings) -> tuple[list[CameraStatus], list[StoredCamera]]:
    """Reads the status from the database, or else from `serve`, which may be unable to write it."""
    import agent.service  # noqa: F401  # This is slow, and must not count towards the timeout.

    def from_store() -> tuple[list[CameraStatus], list[StoredCamera]]:
        with closing(App(settings)) as service:
            return service.agent.camera_status(), service.agent.cameras.stored()

    answer = _with_timeout(from_store, "the database is locked or slow")
    found, stored = ([], []) if isinstance(answer, str) else answer
    is_in_doubt = isinstance(answer, str) or any(camera.state == "down" for camera in found)
    if is_in_doubt and (socket := find_server(settings.data)):
        from gatepost.rpc.client import SocketClient

        report = _with_timeout(lambda: SocketClient(socket).call(HealthRequest()), "serve is slow")
        if not isinstance(report, str):
            return report.cameras, stored
    if isinstance(answer, str):
        terminal.warn(f"the cameras' status is unknown: {answer}")
    return found, stored


def _with_timeout(read: Callable[[], T], timeout_message: str) -> T | str:
    """Returns the result of `read`, or why there is none. It runs on a thread that can be abandoned."""
    answers: queue.SimpleQueue[T | str] = queue.SimpleQueue()

    def run() -> None:
        try:
            answers.put(read())
        except Exception as error:
            log.debug("Reading the cameras' status failed", exc_info=True)
            answers.put(str(explain(error)))

    threading.Thread(target=run, name="camera-status", daemon=True).start()
    try:
        return answers.get(timeout=STATUS_TIMEOUT_S)
    except queue.Empty:
        return timeout_message
