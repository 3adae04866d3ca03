"""Lists the cameras that are set up and how they are doing, and those known only from imports."""

import logging
import queue
import threading
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import TypeVar

from rich.table import Table
from rich.text import Text

from agent.cameras.setup import StoredCamera
from agent.results import CameraStatus
from camera.live.config import CameraConfig
from camera.live.roster import Roster
from camera.names import camera_key
from gatepost.cli import terminal
from gatepost.control.address import find_listener
from gatepost.errors import explain
from gatepost.local import LocalService
from gatepost.requests.health import HealthRequest
from gatepost.settings import Settings

T = TypeVar("T")

PATIENCE_S = 5.0

log = logging.getLogger(__name__)

_STATES = {
    "watching": ("watching", "green"),
    "not_analysed": ("not analysed", "yellow"),
    "down": ("not running", "yellow"),
}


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
    cameras = Roster(settings.data).cameras()
    found, stored = _read_status(settings)
    statuses = {camera_key(status.name): status for status in found}
    imported = [camera for camera in stored if not camera.removed]
    return [(camera, statuses.get(camera.key)) for camera in cameras], imported


def _read_status(settings: Settings) -> tuple[list[CameraStatus], list[StoredCamera]]:
    """Asks `serve` too if the store has no heartbeat, since `serve` may be unable to write one."""
    import agent.service  # noqa: F401  # Slow, and no part of the wait.

    def from_store() -> tuple[list[CameraStatus], list[StoredCamera]]:
        with closing(LocalService(settings)) as service:
            return service.agent.camera_status(), service.agent.setup.stored()

    answer = _within_patience(from_store, "the database is locked or slow")
    found, stored = ([], []) if isinstance(answer, str) else answer
    is_in_doubt = isinstance(answer, str) or any(camera.state == "down" for camera in found)
    if is_in_doubt and (socket := find_listener(settings.data)):
        from gatepost.control.client import RemoteService

        report = _within_patience(lambda: RemoteService(socket).call(HealthRequest()), "serve is slow")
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
        return answers.get(timeout=PATIENCE_S)
    except queue.Empty:
        return if_late
