"""Examines the cameras: as `serve` sees them, or by trying each if it is not running."""

import shlex
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from agent.results import CameraStatus
from camera.live.config import CameraConfig
from camera.live.roster import Roster
from gatepost.autostart.launchd import LOCAL_NETWORK_ADVICE
from gatepost.control.address import find_listener
from gatepost.doctor.check import Check
from gatepost.local import LocalService
from gatepost.settings import Settings

TRIED_AT_ONCE = 16


def cameras(settings: Settings) -> Iterator[Check]:
    if find_listener(settings.data):
        with closing(LocalService(settings)) as service:
            yield from map(_watched, service.agent.camera_status())
    elif listed := Roster(settings.data).cameras():
        names = ", ".join(camera.name for camera in listed)
        yield Check("cameras", "note", f"nobody is watching {names}", "Run gatepost serve.")
        with ThreadPoolExecutor(TRIED_AT_ONCE) as threads:
            yield from threads.map(_tried, [each for each in listed if not (each.is_folder or each.is_phone)])


def _tried(camera: CameraConfig) -> Check:
    from camera.sources import SourceError
    from camera.sources.trial import try_camera

    trial, name, quoted = try_camera([camera]), f"camera {camera.name}", shlex.quote(camera.name)
    if not (
        fault := next((each for each in (trial.main, trial.substream) if isinstance(each, SourceError)), None)
    ):
        return Check(name, "ok", "it answers")
    remedies = {
        "password": f"Run: gatepost camera set {quoted} --user USER --password -",
        "unreachable": "Check its power and its cable, and that the router has not given it another address.",
    }
    other = f"Find its stream's address in its own settings, and run: gatepost camera set {quoted} --url URL"
    return Check(name, "fault", str(fault), remedies.get(fault.kind, other))


def _watched(camera: CameraStatus) -> Check:
    name = f"camera {camera.name}"
    detail = "; ".join([camera.state.replace("_", " "), *camera.faults])
    if camera.state in ("offline", "down"):
        remedy = f"Run: gatepost camera test {shlex.quote(camera.name)}"
        if sys.platform == "darwin":
            remedy = f"{LOCAL_NETWORK_ADVICE} {remedy}"
        return Check(name, "fault", detail, remedy)
    if camera.state != "watching":
        return Check(name, "fault", detail, "Look at its picture on the dashboard's Live page.")
    if camera.decoding == "keyframes":
        remedy = "Give it a substream, or raise GATEPOST_DECODE_SHARE, to notice things sooner."
        return Check(name, "note", f"{detail}; keyframes only while nothing moves", remedy)
    return Check(name, "note" if camera.faults else "ok", detail)
