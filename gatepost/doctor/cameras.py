"""Examines the cameras: by trying each, unless `serve` is running and reports on them."""

import shlex
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from camera.live.config import CameraConfig
from camera.live.roster import Roster
from gatepost.control.address import find_listener
from gatepost.doctor.check import Check
from gatepost.settings import Settings

TRIED_AT_ONCE = 16


def cameras(settings: Settings) -> Iterator[Check]:
    if not find_listener(settings.data) and (listed := Roster(settings.data).cameras()):
        names = ", ".join(camera.name for camera in listed)
        yield Check("cameras", "note", f"nobody is watching {names}", "Run gatepost serve.")
        with ThreadPoolExecutor(TRIED_AT_ONCE) as threads:
            yield from threads.map(
                partial(_tried, settings.data),
                [each for each in listed if not (each.is_folder or each.is_phone)],
            )


def _tried(data: Path, camera: CameraConfig) -> Check:
    from camera.sources import SourceError
    from camera.sources.certificates import PinStore
    from camera.sources.trial import try_camera

    trial, name, quoted = (
        try_camera([camera], PinStore(data, read_only=True)),
        f"camera {camera.name}",
        shlex.quote(camera.name),
    )
    if not (
        fault := next((each for each in (trial.main, trial.substream) if isinstance(each, SourceError)), None)
    ):
        return Check(name, "ok", "it answers")
    remedies = {
        "certificate": f"If you changed the camera, run: gatepost camera trust {quoted}",
        "password": f"Run: gatepost camera set {quoted} --user USER --password -",
        "unreachable": "Check its power and its cable, and that the router has not given it another address.",
    }
    other = f"Find its stream's address in its own settings, and run: gatepost camera set {quoted} --url URL"
    return Check(name, "fault", str(fault), remedies.get(fault.kind, other))
