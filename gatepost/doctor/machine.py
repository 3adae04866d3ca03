"""Examines the machine: its libraries, its kernels, its time and its disk."""

import importlib
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import vlm_engine
from agent.health.checks import clock_problems
from agent.store.media import media_folder
from camera.recording.disk import RESERVE_BYTES
from camera.recording.segments import recordings_folder
from gatepost.autostart.starter import ask
from gatepost.doctor.check import Check
from gatepost.doctor.health import as_check
from gatepost.errors import OPENCV_REMEDY, CommandError
from gatepost.settings import Settings, host_zone

GB = 10**9
LOW_DISK = 5 * GB
REINSTALL = "Install Gatepost again, in a new virtual environment."


def python(_: Settings) -> Iterator[Check]:
    detail = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    if sys.platform == "darwin" and platform.machine() != "arm64":
        yield Check("platform", "fault", detail, "On a Mac, use an arm64 Python on Apple Silicon.")
    else:
        yield Check("platform", "ok", detail)


def kernels(_: Settings) -> Iterator[Check]:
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


def opencv(_: Settings) -> Iterator[Check]:
    try:
        yield Check("OpenCV", "ok", importlib.import_module("cv2").__version__)
    except ImportError as error:
        yield Check("OpenCV", "fault", str(error), f"Run: {OPENCV_REMEDY}")


def zone(settings: Settings) -> Iterator[Check]:
    if "timezone" in settings.model_fields_set or host_zone():
        yield Check("time zone", "ok", str(settings.timezone))
    else:
        remedy = "Set GATEPOST_TIMEZONE to a name such as Europe/London."
        yield Check("time zone", "note", "UTC, because this machine names no zone", remedy)


def clock(settings: Settings) -> Iterator[Check]:
    now = datetime.now(settings.timezone)
    detail, remedy = f"{now:%a %Y-%m-%d %H:%M %Z}", "Run: sudo timedatectl set-ntp true"
    if problems := list(clock_problems(settings.data, now)):
        yield from map(as_check, problems)
    elif ask("timedatectl", "show", "--property=NTPSynchronized", "--value").stdout.strip() == "no":
        yield Check(
            "clock", "note", f"{detail}; no time server keeps it right, so footage's times drift", remedy
        )
    else:
        yield Check("clock", "ok", detail)


def data_folder(settings: Settings) -> Iterator[Check]:
    data = settings.data
    nearest = next(folder for folder in (data, *data.parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise CommandError(f"{nearest} is not a folder that you can write to")
    yield Check("data folder", "ok", f"{data}" if nearest == data else f"{data} (not made yet)")
    disks = {nearest.stat().st_dev: nearest}
    for folder in filter(Path.exists, (media_folder(data), recordings_folder(data))):
        disks.setdefault(folder.stat().st_dev, folder)
    for folder in disks.values():
        yield _disk(folder, is_named=len(disks) > 1)


def _disk(folder: Path, *, is_named: bool) -> Check:
    free = shutil.disk_usage(folder).free
    detail = f"{free / GB:.1f} GB free" + (f" in {folder}" if is_named else "")
    if free >= LOW_DISK:
        return Check("disk", "ok", detail)
    remedy = "Free some space, or set GATEPOST_DATA to a folder on a larger disk."
    return Check("disk", "fault" if free < RESERVE_BYTES else "note", detail, remedy)
