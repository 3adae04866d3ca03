"""Tells a child process that is hung from one that is only slow.

Every limit here is in usable time: the time in which the process could have worked. Time spent waiting for
the CPU or the disk does not count, since a restart would only add to the load.
"""

import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from camera.types import AnalysisReport, CameraReport, ConnectionReport

CHECK_INTERVAL_S = 5.0
RECORDER_LIMIT_S = 30.0
"""The recorder must report on some camera within this. It should do so every 2 s."""
PERCEPTION_LIMIT_S = 120.0
"""Perception must report on some online camera, and each of its threads take a step, within this."""
ENGINE_IDLE_LIMIT_S = 300.0
"""An engine with a request must take a step, or use `MIN_ENGINE_CPU_S`, within this."""
MIN_ENGINE_CPU_S = 0.5
ENGINE_STEP_LIMIT_S = 1800.0
"""An engine that is using the CPU must take a step within this. Converting a large model is one step."""
BUSY_IDLE_SHARE = 0.05
"""Where threads cannot be inspected, a machine that is idle less than this counts as overloaded."""
BUSY_USABLE_SHARE = 0.1
"""This share of an overloaded machine's time is still usable, so that a deadlock is found in the end."""

ProcessState = Literal["runnable", "blocked", "asleep", "unknown"]

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ProcessUsage:
    """The operating system's view of one process. Times and reads are running totals."""

    state: ProcessState
    """`blocked` is stopped by a signal, or waiting for a disk. Only Linux tells runnable from asleep."""
    cpu_s: float = 0.0
    num_reads: int = 0
    machine_idle_s: float = 0.0
    """The idle time of the average core."""

    def usable_s(self, before: "ProcessUsage", elapsed_s: float) -> float:
        """Returns how much of the time since `before` the process could use."""
        used_s = min(max(self.cpu_s - before.cpu_s, 0.0), elapsed_s)
        has_read = self.num_reads > before.num_reads
        if self.state == "runnable" or (self.state == "blocked" and (used_s > 0 or has_read)):
            return used_s
        is_machine_busy = self.machine_idle_s - before.machine_idle_s < BUSY_IDLE_SHARE * elapsed_s
        if self.state == "unknown" and (is_machine_busy or has_read):
            return max(used_s, BUSY_USABLE_SHARE * elapsed_s)
        return elapsed_s


def read_usage(pid: int) -> ProcessUsage:
    try:
        process = psutil.Process(pid)
        cpu_s = sum(process.cpu_times()[:2])
        if sys.platform == "linux":
            return ProcessUsage(_linux_state(pid), cpu_s, _bytes_read(process))
        state: ProcessState = "blocked" if process.status() == psutil.STATUS_STOPPED else "unknown"
        idle_s = psutil.cpu_times().idle / (psutil.cpu_count() or 1)
        return ProcessUsage(state, cpu_s, getattr(process.memory_info(), "pageins", 0), idle_s)
    except (psutil.Error, OSError) as error:
        log.debug("Process %d cannot be inspected, so all its time counts: %s", pid, error)
        return ProcessUsage("asleep")


def _linux_state(pid: int) -> ProcessState:
    states = set()
    for thread in Path(f"/proc/{pid}/task").iterdir():
        try:
            states.add((thread / "stat").read_bytes().rpartition(b")")[2].split()[0])
        except (FileNotFoundError, ProcessLookupError):
            continue  # The thread has just ended.
    if b"R" in states:
        return "runnable"
    return "blocked" if states & {b"D", b"T", b"t"} else "asleep"


def _bytes_read(process: psutil.Process) -> int:
    """Returns the bytes read from disk, swapping included, or 0 if the kernel does not count them."""
    return process.io_counters().read_bytes if hasattr(process, "io_counters") else 0


@dataclass(slots=True)
class StallTimer:
    """Adds up the time since a process last made progress."""

    limit_s: float
    elapsed_s: float = 0.0
    usable_s: float = 0.0

    def add(self, elapsed_s: float, usable_s: float) -> None:
        self.elapsed_s += elapsed_s
        self.usable_s += usable_s

    def reset(self) -> None:
        self.elapsed_s = self.usable_s = 0.0

    @property
    def is_hung(self) -> bool:
        return self.usable_s > self.limit_s

    @property
    def is_starved(self) -> bool:
        """Whether it is overdue and was kept waiting for most of the time."""
        return self.elapsed_s > max(self.limit_s, 2 * self.usable_s)


@dataclass(frozen=True, slots=True)
class ProcessSample:
    pid: int
    usage: ProcessUsage
    progress: int = 0
    """From the child's heartbeat. It changes whenever the work moves on."""


class Watchdog:
    """Finds children that send heartbeats but do no work.

    It counts checks and does not read a clock, so time in which the host sleeps is not held against them.
    """

    def __init__(self) -> None:
        self._connection_reports = StallTimer(RECORDER_LIMIT_S)
        self._analysis_reports = StallTimer(PERCEPTION_LIMIT_S)
        self._perception_step = StallTimer(PERCEPTION_LIMIT_S)
        self._engine_idle = StallTimer(ENGINE_IDLE_LIMIT_S)
        self._engine_step = StallTimer(ENGINE_STEP_LIMIT_S)
        self._timers = {
            "recorder": [self._connection_reports],
            "perception": [self._analysis_reports, self._perception_step],
            "engine": [self._engine_idle, self._engine_step],
        }
        self._last: Mapping[str, ProcessSample] = {}
        self._engine_cpu_s = 0.0
        self._is_online: dict[str, bool] = {}
        """For each camera that the recorder has reported on since the last check."""

    def on_report(self, report: CameraReport) -> None:
        if isinstance(report, ConnectionReport):
            self._connection_reports.reset()
            self._is_online[report.camera] = report.is_online
        elif isinstance(report, AnalysisReport):
            self._analysis_reports.reset()

    def is_starved(self, name: str) -> bool:
        return any(timer.is_starved for timer in self._timers[name])

    def find_hung(
        self, running: Mapping[str, ProcessSample], *, has_cameras: bool, engine_has_calls: bool
    ) -> list[str]:
        """Takes the running children by name, and returns those to restart. Call every `CHECK_INTERVAL_S`."""
        usable_s, advanced = {}, set()
        for name, now in running.items():
            if (before := self._last.get(name)) and before.pid == now.pid:
                usable_s[name] = now.usage.usable_s(before.usage, CHECK_INTERVAL_S)
                if now.progress != before.progress:
                    advanced.add(name)
        self._last = running
        if "engine" in usable_s:
            # It may be waiting for a model that perception is converting for them both.
            usable_s["engine"] = min(usable_s["engine"], usable_s.get("perception", CHECK_INTERVAL_S))
        for name, timers in self._timers.items():
            for timer in timers:
                if name in usable_s:
                    timer.add(CHECK_INTERVAL_S, usable_s[name])
                else:
                    timer.reset()
        self._reset_timers_of_healthy(advanced, has_cameras, engine_has_calls)
        return [name for name, timers in self._timers.items() if any(timer.is_hung for timer in timers)]

    def _reset_timers_of_healthy(self, advanced: set[str], has_cameras: bool, engine_has_calls: bool) -> None:
        is_online, self._is_online = self._is_online, {}
        if not has_cameras:
            self._connection_reports.reset()
        if not any(is_online.copy().values()):  # A copy, because a report may be arriving.
            self._analysis_reports.reset()
        if "perception" in advanced:
            self._perception_step.reset()
        is_engine_healthy = "engine" in advanced or not engine_has_calls
        if is_engine_healthy:
            self._engine_step.reset()
        cpu_s = self._last["engine"].usage.cpu_s if "engine" in self._last else 0.0
        if is_engine_healthy or abs(cpu_s - self._engine_cpu_s) >= MIN_ENGINE_CPU_S:
            self._engine_idle.reset()
            self._engine_cpu_s = cpu_s
