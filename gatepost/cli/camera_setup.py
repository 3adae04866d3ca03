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
from gatepost.app import App
from gatepost.cli import terminal
from gatepost.cli.common import LayoutPart
from gatepost.errors import FAILED, CommandError, explain
from gatepost.instance import find_server
from gatepost.rpc.messages import HealthRequest
from gatepost.settings import Settings

log = logging.getLogger(__name__)

__all__ = ["CameraUpdate", "read_interface", "read_password", "read_target", "validate_new_name"]

_CODEC_NAMES = {"h264": "H.264", "hevc": "H.265", "mjpeg": "JPEG", "rawvideo": "uncompressed"}
_PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png")

LayoutShape = Area | Line

T = TypeVar("T")

STATUS_TIMEOUT_S = 5.0

_STATES = {
    "watching": ("watching", "green"),
    "not_analysed": ("not analysed", "yellow"),
    "down": ("not running", "yellow"),
}

# MERGED
# Reads what only the command line takes about a camera: a name or an address, and an asked-for password.


def read_target(target: str, chosen: CameraUpdate, data: Path) -> list[CameraConfig]:
    """A camera by its name, or else one at that address."""
    roster = CameraRegistry(data)
    if camera := roster.find(target):
        return chosen.applied_to(camera, data)
    if not any(sign in target for sign in ":/@") and not Path(target[:255]).is_dir():
        roster.get(validate_new_name(target))
    return replace(chosen, url=target).applied_to(CameraConfig(name="The camera", url=""), data)


def read_interface(text: str) -> str:
    try:
        return str(ipaddress.IPv4Address(text))
    except ValueError:
        raise CommandError(f"--interface: {text!r} is not an address such as 192.168.1.10") from None


def read_password(typed: str | None) -> str | None:
    if typed != "-":
        return typed
    return getpass.getpass() if sys.stdin.isatty() else sys.stdin.readline(MAX_URL_CHARS + 2).rstrip("\r\n")


# MERGED
# Tries a camera, and tells the owner what came of it.


def probe_before_saving(spellings: Sequence[CameraConfig], data: Path) -> tuple[CameraConfig, bool]:
    """The set-up to store, and whether it works now. One that does not is only warned about."""
    camera = spellings[0]
    if camera.is_folder:
        found = _look_in(camera)
        _tell("Folder", found)
        return camera, not isinstance(found, SourceError)
    trial = probe_camera(spellings, PinStore(data))
    for title, outcome in _outcomes(trial).items():
        _tell(title, outcome if isinstance(outcome, SourceError) else _describe(outcome))
    if isinstance(trial.main, SourceError) and len(spellings) > 1:
        terminal.warn("the password may or may not be percent-encoded; if it is refused later, set it again")
    if isinstance(trial.main, StreamInfo) and camera.audio and trial.main.audio is None:
        terminal.warn("the camera sends no sound, so only video is recorded")
    return trial.camera, isinstance(trial.main, StreamInfo)


def show_probe(
    spellings: Sequence[CameraConfig],
    watch_s: float,
    snapshot: Path | None,
    data: Path,
    *,
    as_json: bool,
) -> bool:
    """Shows all that can be learnt about a camera, and returns whether it works."""
    if snapshot and spellings[0].is_folder:
        raise CommandError("--snapshot needs a live camera, not a folder")
    if snapshot and snapshot.suffix.lower() not in _PICTURE_SUFFIXES:
        raise CommandError(f"--snapshot: the name must end in one of {', '.join(_PICTURE_SUFFIXES)}")
    if spellings[0].is_folder:
        return _show(spellings[0], {"Folder": _look_in(spellings[0])}, as_json=as_json)
    with_sound = [camera.model_copy(update={"audio": True}) for camera in spellings]
    trial = probe_camera(with_sound, PinStore(data, read_only=True), watch_s=watch_s)
    if snapshot and isinstance(trial.main, StreamInfo):
        _save(trial.main, trial.camera, snapshot)
    return _show(trial.camera, dict(_outcomes(trial)), as_json=as_json)


def _show(
    camera: CameraConfig, outcomes: dict[str, StreamInfo | SourceError | str], *, as_json: bool
) -> bool:
    for title, outcome in outcomes.items():
        if isinstance(outcome, SourceError):
            terminal.show_error(f"substream: {outcome}" if title == "Substream" else str(outcome))
        elif not as_json:
            words = outcome if isinstance(outcome, str) else _describe(outcome)
            terminal.show(terminal.line(f"{title}: {words}"))
    works = not any(isinstance(outcome, SourceError) for outcome in outcomes.values())
    if as_json:
        parts = {title.lower(): _as_json(outcome) for title, outcome in outcomes.items()}
        terminal.show_json({"ok": works, "url": camera.url} | parts)
    return works


def _outcomes(trial: ProbeResult) -> dict[str, StreamInfo | SourceError]:
    return {"Stream": trial.main} | ({"Substream": trial.substream} if trial.substream else {})


def _tell(title: str, outcome: str | SourceError) -> None:
    if isinstance(outcome, SourceError):
        terminal.warn(f"{outcome}. The {title.lower()} is stored all the same, and will be tried again.")
    else:
        terminal.note(f"{title}: {outcome}")


def _look_in(camera: CameraConfig) -> str | SourceError:
    try:
        count = len(find_videos(camera.folder))
    except VideoError as error:
        return SourceError("path", str(error))
    return f"{count} video{'' if count == 1 else 's'} in it now"


def _describe(found: StreamInfo) -> str:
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


def _save(found: StreamInfo, camera: CameraConfig, target: Path) -> None:
    if found.frame is None:
        raise CommandError("no whole picture came in time for a snapshot; try again", FAILED)
    try:
        draw_layout_overlay(found.frame, camera.layout).save(target, quality=90)
    except OSError as error:
        raise CommandError(f"cannot write {target}: {error.strerror or error}") from error
    terminal.note(f"Saved {target}")


# MERGED
# Reads typed shapes, and edits one part of a camera's layout.


class LayoutEditor:
    """One camera's zones, or its lines, or its masks of one kind."""

    def __init__(self, data: Path, camera: str, part: LayoutPart, noun: str) -> None:
        self._roster, self._part, self._noun = CameraRegistry(data), part, noun
        self._camera = self._roster.get(validate_new_name(camera))

    def add(self, name: str, typed: Sequence[str]) -> None:
        new = self._read(name, [_read_point(word) for text in typed for word in text.split()])

        def with_new(shapes: list[LayoutShape]) -> list[LayoutShape]:
            if any(fold(shape.name) == fold(name) for shape in shapes):
                raise CommandError(
                    f"{self._camera.name} already has the {self._noun} {new.name}; remove it first"
                )
            return [*shapes, new]

        self._edit(with_new)
        if self._part == "privacy" and not self._camera.mask_recording and not self._camera.is_folder:
            terminal.note("The recording on disk stays whole, unless the camera is set to --mask-recording.")

    def remove(self, name: str) -> None:
        def without(shapes: list[LayoutShape]) -> list[LayoutShape]:
            kept = [shape for shape in shapes if fold(shape.name) != fold(name)]
            if len(kept) == len(shapes):
                others = f"; there are: {', '.join(shape.name for shape in shapes)}" if shapes else ""
                raise CommandError(f"{self._camera.name} has no {self._noun} named {name}{others}")
            return kept

        self._edit(without)

    def show(self, *, as_json: bool) -> None:
        shapes = self._of(self._camera)
        if as_json:
            terminal.show_json({self._part: [shape.model_dump(mode="json") for shape in shapes]})
        elif not shapes:
            terminal.show(terminal.line(f"{self._camera.name} has no {self._noun}s."))
        else:
            for shape in shapes:
                points = shape.corners if isinstance(shape, Area) else (shape.start, shape.end)
                terminal.show(terminal.line(f"{shape.name}  {' '.join(f'{x:g},{y:g}' for x, y in points)}"))

    def _of(self, camera: CameraConfig) -> list[LayoutShape]:
        return list(getattr(camera.layout, self._part))

    def _edit(self, edit: Callable[[list[LayoutShape]], list[LayoutShape]]) -> None:
        def edited(camera: CameraConfig) -> CameraConfig:
            layout = camera.layout.model_copy(update={self._part: tuple(edit(self._of(camera)))})
            return camera.model_copy(update={"layout": layout})

        self._camera = self._roster.change(self._camera.name, edited)

    def _read(self, name: str, points: list[Point]) -> LayoutShape:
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


# MERGED
# Lists the cameras that are set up and how they are doing, and those known only from imports.


def show_cameras_json(settings: Settings, just_tried: Mapping[str, bool] | None = None) -> None:
    """`just_tried` says, by key, whether cameras answered that `serve` cannot have reported on yet."""
    listed, (cameras, imported) = [], _cameras(settings)
    for camera, status in cameras:
        unknown = {"state": "unknown", "recording": False, "decoding": None, "last_seen": None, "faults": []}
        doing = status.model_dump(mode="json") if status else {"online": False} | unknown
        online = (just_tried or {}).get(camera.key, doing["online"])
        listed.append(camera.model_dump(mode="json", exclude={"password"}) | doing | {"online": online})
    others = {"imported": [camera.model_dump(mode="json") for camera in imported]} if imported else {}
    terminal.show_json({"cameras": listed} | others)


def show_cameras(settings: Settings) -> None:
    rows, (cameras, imported) = Table.grid(padding=(0, 2)), _cameras(settings)
    for camera, status in cameras:
        rows.add_row(terminal.line(camera.name, "bold"), _state(status), terminal.line(camera.url))
        rows.add_row("", "", terminal.line(", ".join(_options(camera, status)), "dim"))
        for fault in status.faults if status else ():
            rows.add_row("", "", terminal.line(fault, "yellow"))
    for each in imported:
        events = f"{each.events:,} event{'' if each.events == 1 else 's'} from imported files"
        rows.add_row(terminal.line(each.name, "bold"), "imported", events)
    if not rows.rows:
        terminal.show("No cameras yet. Add one with: gatepost camera add NAME URL")
        return
    rows.columns[-1].overflow = "fold"
    terminal.show(rows)


def _state(status: CameraStatus | None) -> Text:
    state = status.state if status else "unknown"
    return terminal.line(*_STATES.get(state, (state, "bold red")))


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
    return [words for words, is_so in applies.items() if is_so]


def _cameras(settings: Settings) -> tuple[list[tuple[CameraConfig, CameraStatus | None]], list[StoredCamera]]:
    cameras = CameraRegistry(settings.data).cameras()
    found, stored = _read_status(settings)
    statuses = {camera_key(status.name): status for status in found}
    imported = [camera for camera in stored if not camera.removed]
    return [(camera, statuses.get(camera.key)) for camera in cameras], imported


def _read_status(settings: Settings) -> tuple[list[CameraStatus], list[StoredCamera]]:
    """Asks `serve` too if the store has no heartbeat, since `serve` may be unable to write one."""
    import agent.service  # noqa: F401  # Slow, and no part of the wait.

    def from_store() -> tuple[list[CameraStatus], list[StoredCamera]]:
        with closing(App(settings)) as service:
            return service.agent.camera_status(), service.agent.cameras.stored()

    answer = _within_patience(from_store, "the database is locked or slow")
    found, stored = ([], []) if isinstance(answer, str) else answer
    is_in_doubt = isinstance(answer, str) or any(camera.state == "down" for camera in found)
    if is_in_doubt and (socket := find_server(settings.data)):
        from gatepost.rpc.client import SocketClient

        report = _within_patience(lambda: SocketClient(socket).call(HealthRequest()), "serve is slow")
        if not isinstance(report, str):
            return report.cameras, stored
    if isinstance(answer, str):
        terminal.warn(f"how the cameras are doing is unknown: {answer}")
    return found, stored


def _within_patience(read: Callable[[], T], if_late: str) -> T | str:
    """Returns what was read, or why nothing was. It reads on a thread that can be left behind."""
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
        return if_late
