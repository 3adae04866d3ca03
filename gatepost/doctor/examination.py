"""Runs each examination in turn, and makes those of the machine, the store and the cameras."""

import importlib
import logging
import os
import platform
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import closing

import vlm_engine
from agent.results import CameraStatus
from gatepost.control.address import find_listener
from gatepost.doctor import access, alerts, database, engines, models
from gatepost.doctor.check import Check
from gatepost.errors import OPENCV_REMEDY, CommandError, explain, opencv_failure
from gatepost.local import LocalService
from gatepost.service import ChildrenRequest, ChildStatus
from gatepost.settings import Settings, host_zone

GB = 10**9
LOW_DISK = 5 * GB
FULL_DISK = GB // 5
REINSTALL = "Install Gatepost again, in a new virtual environment."
NEED_DATABASE = ("store", "storage", "cameras", "alerts", "dashboard")

log = logging.getLogger(__name__)


def examine(settings: Settings) -> list[Check]:
    # The engine goes before anything that could import MLX, which must load after the fast BLAS.
    examinations: list[tuple[str, Callable[[Settings], Iterator[Check]], str]] = [
        ("platform", _platform, REINSTALL),
        ("engine", _engine, REINSTALL),
        ("OpenCV", _opencv, REINSTALL),
        ("time zone", _zone, "Set GATEPOST_TIMEZONE."),
        ("data folder", _data_folder, "Set GATEPOST_DATA to a folder that you own."),
        ("database", database.database, "Mend the cause, or correct GATEPOST_DATABASE_URL."),
        ("store", _store, "Mend the cause, or restore the data folder from a backup."),
        ("storage", _storage, "Mend the cause, or restore the data folder from a backup."),
        ("cameras", _cameras, "Mend the cause, or add the cameras again."),
        ("alerts", alerts.alerts, "Mend the cause, or restore the data folder from a backup."),
        ("dashboard", access.admins, "Mend the cause, or restore the data folder from a backup."),
        ("engines", engines.engines, "Mend that file, or move it away and add the engines again."),
        ("VLM", models.vlm, "Run gatepost models use auto, and unset GATEPOST_MODEL."),
        (
            "large VLM",
            models.large_vlm,
            "Run gatepost models use none --large, and unset GATEPOST_LARGE_MODEL.",
        ),
        ("embeddings", models.embeddings, REINSTALL),
        ("detector", models.detector, "Unset GATEPOST_DETECTOR to use the built-in detector."),
        ("serve", _serve, "Restart gatepost serve."),
    ]
    checks: list[Check] = []
    for name, examination, remedy in examinations:
        if name in NEED_DATABASE and any(c.name == "database" and c.status == "fault" for c in checks):
            checks.append(Check(name, "note", "not examined", "Mend the database, and run this again."))
            continue
        try:
            checks.extend(examination(settings))
        except Exception as error:  # One broken part must not hide the state of the others.
            log.debug("Examining %s failed", name, exc_info=True)
            if opencv_failure(error):
                checks.append(Check(name, "note", "not examined", "Mend OpenCV, and run this again."))
            else:
                checks.append(Check(name, "fault", str(explain(error)), remedy))
    return checks


def _platform(_: Settings) -> Iterator[Check]:
    detail = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    if sys.platform == "darwin" and platform.machine() != "arm64":
        yield Check("platform", "fault", detail, "On a Mac, use an arm64 Python on Apple Silicon.")
    else:
        yield Check("platform", "ok", detail)


def _engine(_: Settings) -> Iterator[Check]:
    for finding in vlm_engine.diagnose():
        if finding.ok:
            yield Check(finding.name, "ok", finding.detail)
        elif finding.name == "backend":
            yield Check(finding.name, "fault", finding.detail, REINSTALL)
        elif finding.name == "Metal kernels":
            yield Check(finding.name, "note", finding.detail, "Please report this line to the project.")
        else:
            remedy = "Unset GATEPOST_KERNELS if it is set; otherwise add a C compiler and reinstall."
            yield Check(finding.name, "note", finding.detail, remedy)


def _opencv(_: Settings) -> Iterator[Check]:
    try:
        yield Check("OpenCV", "ok", importlib.import_module("cv2").__version__)
    except ImportError as error:
        yield Check("OpenCV", "fault", str(error), f"Run: {OPENCV_REMEDY}")


def _zone(settings: Settings) -> Iterator[Check]:
    if "timezone" in settings.model_fields_set or host_zone():
        yield Check("time zone", "ok", str(settings.timezone))
    else:
        remedy = "Set GATEPOST_TIMEZONE to a name such as Europe/London."
        yield Check("time zone", "note", "UTC, because this machine names no zone", remedy)


def _data_folder(settings: Settings) -> Iterator[Check]:
    data = settings.data
    nearest = next(folder for folder in (data, *data.parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise CommandError(f"{nearest} is not a folder that you can write to")
    yield Check("data folder", "ok", f"{data}" if nearest == data else f"{data} (not made yet)")
    free = shutil.disk_usage(nearest).free
    detail = f"{free / GB:.1f} GB free"
    if free >= LOW_DISK:
        yield Check("disk", "ok", detail)
    else:
        remedy = "Free some space, or set GATEPOST_DATA to a folder on a larger disk."
        yield Check("disk", "fault" if free < FULL_DISK else "note", detail, remedy)


def _store(settings: Settings) -> Iterator[Check]:
    with closing(LocalService(settings)) as service:
        cameras, backlog = service.agent.cameras(), service.agent.backlog()
    yield Check("store", "ok", f"readable; cameras: {', '.join(cameras) or 'none yet'}")
    detail = f"{backlog.pending} waiting, {backlog.failed} failed"
    if backlog.last_error:
        remedy = "Mend that cause, then analyse the file again."
        yield Check("jobs", "note", f"{detail}; last error: {backlog.last_error}", remedy)
    elif backlog.pending and not find_listener(settings.data):
        yield Check("jobs", "note", detail, "Run gatepost serve, which works through them.")
    else:
        yield Check("jobs", "ok", detail)


def _storage(settings: Settings) -> Iterator[Check]:
    with closing(LocalService(settings)) as service:
        storage = service.agent.storage()
    for fault in storage.faults:  # Each ends with its own remedy.
        yield Check("storage", "note", fault)
    if not storage.faults:
        yield Check("storage", "ok", f"{storage.used_bytes / GB:.1f} GB of recordings and events")


def _cameras(settings: Settings) -> Iterator[Check]:
    with closing(LocalService(settings)) as service:
        cameras = service.agent.camera_status()
    if cameras and not find_listener(settings.data):
        names = ", ".join(camera.name for camera in cameras)
        yield Check("cameras", "note", f"nobody is watching {names}", "Run gatepost serve.")
    else:
        yield from map(_camera, cameras)


def _camera(camera: CameraStatus) -> Check:
    name = f"camera {camera.name}"
    detail = "; ".join([camera.state.replace("_", " "), *camera.faults])
    if camera.state in ("offline", "down"):
        return Check(name, "fault", detail, f"Run: gatepost camera test {shlex.quote(camera.name)}")
    if camera.state != "watching":
        return Check(name, "fault", detail, "Look at its picture on the dashboard's Live page.")
    if camera.decoding == "keyframes":
        remedy = "Give it a substream, or raise GATEPOST_DECODE_SHARE, to notice things sooner."
        return Check(name, "note", f"{detail}; keyframes only while nothing moves", remedy)
    return Check(name, "note" if camera.faults else "ok", detail)


def _serve(settings: Settings) -> Iterator[Check]:
    from gatepost.control.client import RemoteService

    socket = find_listener(settings.data)
    yield Check("serve", "ok", "running" if socket else "not running")
    if socket:
        for child in RemoteService(socket).call(ChildrenRequest()).children:
            yield _child(child, settings)


def _child(child: ChildStatus, settings: Settings) -> Check:
    name = f"{child.name} process"
    if child.failed_at is None:
        return Check(name, "ok", f"pid {child.pid}" if child.pid else "starting")
    times = "once" if child.restarts == 1 else f"{child.restarts} times"
    when = f"{child.failed_at.astimezone(settings.timezone):%a %Y-%m-%d %H:%M:%S}"
    detail = f"restarted {times}; on {when} it {child.last_failure}"
    remedy = "If it keeps happening, run gatepost serve with GATEPOST_LOG=debug."
    return Check(name, "note" if child.pid else "fault", detail, remedy)
