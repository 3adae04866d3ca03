"""Checks the machine, the store, the cameras, alerts, users and the running server."""

import importlib
import os
import platform
import shlex
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Literal

import vlm_engine
from agent.db.database import DATABASE_NAME, OlderFormat, check_store, open_postgres
from agent.db.media_folder import media_folder
from agent.health.checks import clock_problems
from agent.health.report import HealthReport, Problem
from camera.config import CameraConfig, CameraRegistry
from camera.recording.segments import RESERVE_BYTES, recordings_folder
from common.text import GB, format_datetime, format_size
from gatepost.app import App
from gatepost.errors import OPENCV_REMEDY, CommandError
from gatepost.instance import ChildStatus, find_server
from gatepost.ops import service
from gatepost.ops.service import run_command
from gatepost.rpc.client import SocketClient
from gatepost.rpc.messages import ChildrenRequest, HealthRequest
from gatepost.settings import Settings, host_zone

LOW_DISK_BYTES = 5 * GB
SET_TIME_ZONE = "Set your zone, for example with: gatepost settings set timezone Europe/London"
REINSTALL = "Install Gatepost again, in a new virtual environment."

_NAME_OF_COMPONENT = {"service": "serve", "disk": "storage", "backlog": "jobs", "destinations": "alerts"}
_NAME_OF_KIND = {"disk_full": "disk", "disk_missing": "disk", "mqtt_failing": "MQTT"}

MAX_PARALLEL_PROBES = 16


@dataclass(frozen=True, slots=True)
class CheckResult:
    """One line of the doctor's report. The field names are its JSON keys."""

    name: str
    status: Literal["ok", "note", "fault"]
    """With a note, Gatepost works but could work better. With a fault, it does not work."""
    detail: str
    remedy: str | None = None


def check_platform(_: Settings) -> Iterator[CheckResult]:
    detail = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    if sys.platform == "darwin" and platform.machine() != "arm64":
        yield CheckResult("platform", "fault", detail, "On a Mac, use an arm64 Python on Apple Silicon.")
    else:
        yield CheckResult("platform", "ok", detail)


def check_kernels(_: Settings) -> Iterator[CheckResult]:
    for finding in vlm_engine.diagnose():
        if finding.ok:
            yield CheckResult(finding.name, "ok", finding.detail)
        elif finding.name == "backend":
            yield CheckResult(finding.name, "fault", finding.detail, REINSTALL)
        elif finding.name == "Metal kernels":
            yield CheckResult(finding.name, "note", finding.detail, "Please report this line to the project.")
        else:
            remedy = "Unset the kernels setting if it is set. Otherwise add a C compiler and reinstall."
            yield CheckResult(finding.name, "note", finding.detail, remedy)


def check_opencv(_: Settings) -> Iterator[CheckResult]:
    try:
        yield CheckResult("OpenCV", "ok", importlib.import_module("cv2").__version__)
    except ImportError as error:
        yield CheckResult("OpenCV", "fault", str(error), f"Run: {OPENCV_REMEDY}")


def check_time_zone(settings: Settings) -> Iterator[CheckResult]:
    if "timezone" in settings.model_fields_set or host_zone():
        yield CheckResult("time zone", "ok", str(settings.timezone))
    else:
        yield CheckResult(
            "time zone", "note", "UTC, because this machine has no time zone set", SET_TIME_ZONE
        )


def check_clock(settings: Settings) -> Iterator[CheckResult]:
    now = datetime.now(settings.timezone)
    detail, remedy = format_datetime(now, zone=True), "Run: sudo timedatectl set-ntp true"
    if problems := list(clock_problems(settings.data, now)):
        yield from map(result_from_problem, problems)
    elif run_command("timedatectl", "show", "--property=NTPSynchronized", "--value").stdout.strip() == "no":
        yield CheckResult(
            "clock", "note", f"{detail}; it is not synchronized, so recorded times will drift", remedy
        )
    else:
        yield CheckResult("clock", "ok", detail)


def check_data_folder(settings: Settings) -> Iterator[CheckResult]:
    data = settings.data
    nearest = next(folder for folder in (data, *data.parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise CommandError(f"{nearest} is not a folder that you can write to")
    yield CheckResult("data folder", "ok", f"{data}" if nearest == data else f"{data} (not created yet)")
    disks = {nearest.stat().st_dev: nearest}
    for folder in filter(Path.exists, (media_folder(data), recordings_folder(data))):
        disks.setdefault(folder.stat().st_dev, folder)
    for folder in disks.values():
        yield _check_disk(folder, show_folder=len(disks) > 1)


def _check_disk(folder: Path, *, show_folder: bool) -> CheckResult:
    free = shutil.disk_usage(folder).free
    detail = f"{format_size(free)} free" + (f" in {folder}" if show_folder else "")
    if free >= LOW_DISK_BYTES:
        return CheckResult("disk", "ok", detail)
    remedy = "Free some space, or set GATEPOST_DATA to a folder on a larger disk."
    return CheckResult("disk", "fault" if free < RESERVE_BYTES else "note", detail, remedy)


def check_postgres(settings: Settings) -> Iterator[CheckResult]:
    """Checks the PostgreSQL server, if the store is on one."""
    if not settings.database:
        return
    with closing(open_postgres(settings.database, settings.data)) as server:
        detail, has_schema = f"{server.name}: {server.version()}", server.revision() is not None
        is_exposed = server.is_exposed()
    yield CheckResult("database", "ok", detail if has_schema else f"{detail}; empty so far")
    if is_exposed:
        remedy = "Give the server a certificate, and add ?sslmode=verify-full to the database_url setting."
        yield CheckResult("database", "note", "its connection crosses the network unencrypted", remedy)
    if (file := settings.data / DATABASE_NAME).exists():
        remedy = (
            "Move it away, so that a command run without database_url cannot act on its old rows."
            if has_schema
            else "Before anything writes to the new database, run: gatepost copy-store"
        )
        yield CheckResult("database", "note", f"{file} is not in use", remedy)


def check_store_opens(settings: Settings) -> Iterator[CheckResult]:
    """Checks that the store is readable. An older one is only reported, since opening it would migrate it."""
    try:
        check_store(settings.data, settings.database)
    except OlderFormat as error:
        yield CheckResult("store", "note", str(error), "Start gatepost serve, and run this again.")
        return
    with closing(App(settings)) as app:
        cameras = app.agent.camera_names()
    yield CheckResult("store", "ok", f"readable; cameras: {', '.join(cameras) or 'none yet'}")


def check_storage(settings: Settings) -> Iterator[CheckResult]:
    with closing(App(settings)) as app:
        backlog, storage = app.agent.backlog(), app.agent.storage()
    detail = f"{backlog.pending} waiting, {backlog.failed} failed"
    if backlog.pending and not backlog.last_error and not find_server(settings.data):
        yield CheckResult("jobs", "note", detail, "Run gatepost serve, which works through them.")
    else:
        yield CheckResult("jobs", "ok", detail)
    yield CheckResult("storage", "ok", f"{format_size(storage.used_bytes)} of recordings and events")


def check_server_health(settings: Settings) -> Iterator[CheckResult]:
    """Shows the running server's health report, as the System page does. It needs no database."""
    if socket := find_server(settings.data):
        report: HealthReport = SocketClient(socket).call(HealthRequest())
        yield from map(result_from_problem, report.problems)
        yield from (CheckResult(f"camera {camera.name}", "ok", "watching") for camera in report.cameras)
        if report.status == "ok":
            yield CheckResult("health", "ok", report.summary)


def check_stored_health(settings: Settings) -> Iterator[CheckResult]:
    """Shows the health report when no server is running. `check_cameras` covers the cameras."""
    if not find_server(settings.data):
        with closing(App(settings)) as app:
            problems = app.agent.health.report().problems
        yield from (result_from_problem(each) for each in problems if each.camera is None)


def result_from_problem(problem: Problem) -> CheckResult:
    name = _NAME_OF_KIND.get(problem.kind) or _NAME_OF_COMPONENT.get(problem.component, problem.component)
    remedy = problem.remedy
    if problem.camera and problem.kind == "offline":
        remedy += f" To find the cause, run: gatepost camera test {shlex.quote(problem.camera)}"
    return CheckResult(
        f"camera {problem.camera}" if problem.camera else name,
        "fault" if problem.level == "error" else "note",
        f"{problem.summary}. {problem.detail}".strip(),
        remedy or None,
    )


def check_cameras(settings: Settings) -> Iterator[CheckResult]:
    """Connects to each camera, unless a running server reports on them."""
    if not find_server(settings.data) and (listed := CameraRegistry(settings.data).cameras()):
        names = ", ".join(camera.name for camera in listed)
        yield CheckResult("cameras", "note", f"not being watched: {names}", "Run gatepost serve.")
        with ThreadPoolExecutor(MAX_PARALLEL_PROBES) as threads:
            yield from threads.map(
                partial(_probe, settings.data),
                [each for each in listed if not (each.is_folder or each.is_phone)],
            )


def _probe(data: Path, camera: CameraConfig) -> CheckResult:
    # Imported here, so that the other checks still run if OpenCV is broken.
    from camera.sources import SourceError
    from camera.sources.certificates import PinStore
    from camera.sources.probe import probe_camera

    name, quoted = f"camera {camera.name}", shlex.quote(camera.name)
    probe = probe_camera([camera], PinStore(data, read_only=True))
    error = next((each for each in (probe.main, probe.substream) if isinstance(each, SourceError)), None)
    if error is None:
        return CheckResult(name, "ok", "it answers")
    remedies = {
        "certificate": f"If you changed the camera, run: gatepost camera trust {quoted}",
        "password": f"Run: gatepost camera set {quoted} --user USER --password -",
        "unreachable": "Check its power and its cable, and that the router has not given it another address.",
    }
    other = f"Find its stream's address in its own settings, and run: gatepost camera set {quoted} --url URL"
    return CheckResult(name, "fault", str(error), remedies.get(error.kind, other))


def check_alerts(settings: Settings) -> Iterator[CheckResult]:
    """Lists where alerts are sent. Their failures are in the health report."""
    with closing(App(settings)) as app:
        destinations, (broker, _) = app.agent.destinations.all(), app.agent.destinations.broker()
    for each in destinations:
        yield CheckResult(
            "alerts", "ok", f"{each.label}: {each.pending} waiting, {each.failed} failed in the last week"
        )
    if broker:
        yield CheckResult("MQTT", "ok", broker)


def check_admins(settings: Settings) -> Iterator[CheckResult]:
    """Checks that someone can log in to the dashboard."""
    with closing(App(settings)) as app:
        names = [user.name for user in app.agent.users.all() if user.role == "admin"]
    if names:
        yield CheckResult("dashboard", "ok", f"admins: {', '.join(names)}")
    else:
        remedy = "Open the set-up link that gatepost serve prints, or run: gatepost user add NAME"
        yield CheckResult("dashboard", "note", "it has no admin yet, so nobody can log in", remedy)


def check_service(settings: Settings) -> Iterator[CheckResult]:
    """Checks that the system would start the server again after a power cut."""
    manager = service.service_manager()
    if not manager.serves(settings.data):
        if CameraRegistry(settings.data).cameras():
            detail = "none is installed, so watching would not resume after a power cut"
            yield CheckResult("service", "note", detail, "Run: gatepost service install")
    elif manager.is_running():
        yield CheckResult("service", "ok", str(manager.file))
    else:
        remedy = f"Run gatepost service start. If it stops again, see: {manager.console(settings.data)}"
        yield CheckResult("service", "fault", "it is installed, but not running", remedy)


def check_processes(settings: Settings) -> Iterator[CheckResult]:
    """Lists the server's child processes and their restarts."""
    socket = find_server(settings.data)
    yield CheckResult("serve", "ok", "running" if socket else "not running")
    if socket:
        for child in SocketClient(socket).call(ChildrenRequest()).children:
            yield _check_child(child, settings)


def _check_child(child: ChildStatus, settings: Settings) -> CheckResult:
    name = f"{child.name} process"
    if child.failed_at is None:
        return CheckResult(name, "ok", f"pid {child.pid}" if child.pid else "starting")
    times = "once" if child.restarts == 1 else f"{child.restarts} times"
    when = format_datetime(child.failed_at.astimezone(settings.timezone), seconds=True)
    detail = f"restarted {times}; on {when} it {child.last_failure}"
    remedy = "If it keeps happening, run gatepost serve with GATEPOST_LOG=debug."
    return CheckResult(name, "note" if child.pid else "fault", detail, remedy)
