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

from camera.live.reports import LinkReport, Report, SightReport

LOOK_EVERY_S = 5.0
RECORDER_LIMIT_S = 30.0
"""For the recorder to report on any camera, which it should do every 2 s."""
PERCEPTION_LIMIT_S = 120.0
"""For perception to report on any online camera, and for each of its threads to take one step."""
ENGINE_IDLE_LIMIT_S = 300.0
"""For an engine that holds a request to take a step, or else to use `MIN_ENGINE_CPU_S`."""
MIN_ENGINE_CPU_S = 0.5
ENGINE_STEP_LIMIT_S = 1800.0
"""For an engine that uses the CPU to take a step. Converting a large model is one step."""
BUSY_IDLE_SHARE = 0.05
"""Where threads cannot be inspected, a machine with less idle time than this is taken to be overloaded,"""
BUSY_USABLE_SHARE = 0.1
"""and this share of its time still counts, so that a deadlock there is found in the end."""

log = logging.getLogger(__name__)

State = Literal["runnable", "held", "asleep", "unknown"]


@dataclass(frozen=True, slots=True)
class Usage:
    """What the system says of one process. Times and reads are running totals."""

    state: State
    """`held` is stopped by a signal, or waiting for a disk. Only Linux tells runnable from asleep."""
    cpu_s: float = 0.0
    num_reads: int = 0
    machine_idle_s: float = 0.0
    """The idle time of the average core."""

    def usable_s(self, before: "Usage", elapsed_s: float) -> float:
        """How much of the time since `before` the process could use."""
        used_s = min(max(self.cpu_s - before.cpu_s, 0.0), elapsed_s)
        has_read = self.num_reads > before.num_reads
        if self.state == "runnable" or (self.state == "held" and (used_s > 0 or has_read)):
            return used_s
        is_machine_busy = self.machine_idle_s - before.machine_idle_s < BUSY_IDLE_SHARE * elapsed_s
        if self.state == "unknown" and (is_machine_busy or has_read):
            return max(used_s, BUSY_USABLE_SHARE * elapsed_s)
        return elapsed_s


def read_usage(pid: int) -> Usage:
    try:
        process = psutil.Process(pid)
        cpu_s = sum(process.cpu_times()[:2])
        if sys.platform == "linux":
            return Usage(_linux_state(pid), cpu_s, _bytes_read(process))
        state: State = "held" if process.status() == psutil.STATUS_STOPPED else "unknown"
        idle_s = psutil.cpu_times().idle / (psutil.cpu_count() or 1)
        return Usage(state, cpu_s, getattr(process.memory_info(), "pageins", 0), idle_s)
    except (psutil.Error, OSError) as error:
        log.debug("Process %d cannot be inspected, so all its time counts: %s", pid, error)
        return Usage("asleep")


def _linux_state(pid: int) -> State:
    states = set()
    for thread in Path(f"/proc/{pid}/task").iterdir():
        try:
            states.add((thread / "stat").read_bytes().rpartition(b")")[2].split()[0])
        except (FileNotFoundError, ProcessLookupError):
            continue  # The thread has just ended.
    if b"R" in states:
        return "runnable"
    return "held" if states & {b"D", b"T", b"t"} else "asleep"


def _bytes_read(process: psutil.Process) -> int:
    """Swapping in counts too. Some kernels do not keep the figure."""
    return process.io_counters().read_bytes if hasattr(process, "io_counters") else 0


@dataclass(slots=True)
class StallTimer:
    """Adds up the time since a process last did what it should."""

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
        """It is overdue, and was kept waiting for most of the time."""
        return self.elapsed_s > max(self.limit_s, 2 * self.usable_s)


@dataclass(frozen=True, slots=True)
class Sample:
    pid: int
    usage: Usage
    progress: int = 0
    """From the child's heartbeat. It changes whenever the work moves on."""


@dataclass(frozen=True, slots=True)
class Look:
    has_cameras: bool
    is_engine_asked: bool
    running: Mapping[str, Sample]
    """By the child's name."""


class Stalls:
    """Finds children that answer but do no work. It counts looks, so a host's sleep blames nobody."""

    def __init__(self) -> None:
        self._link = StallTimer(RECORDER_LIMIT_S)
        self._sight, self._watching = StallTimer(PERCEPTION_LIMIT_S), StallTimer(PERCEPTION_LIMIT_S)
        self._engine_idle, self._engine_step = (
            StallTimer(ENGINE_IDLE_LIMIT_S),
            StallTimer(ENGINE_STEP_LIMIT_S),
        )
        self._timers = {
            "recorder": [self._link],
            "perception": [self._sight, self._watching],
            "engine": [self._engine_idle, self._engine_step],
        }
        self._last: Mapping[str, Sample] = {}
        self._engine_cpu_s = 0.0
        self._is_online: dict[str, bool] = {}
        """For each camera that the recorder has reported on since the last look."""

    def hear(self, report: Report) -> None:
        if isinstance(report, LinkReport):
            self._link.reset()
            self._is_online[report.camera] = report.is_online
        elif isinstance(report, SightReport):
            self._sight.reset()

    def is_starved(self, name: str) -> bool:
        return any(timer.is_starved for timer in self._timers[name])

    def find(self, look: Look) -> list[str]:
        """The names of the children to restart. Call it every `LOOK_EVERY_S`."""
        usable_s, advanced = {}, set()
        for name, now in look.running.items():
            if (before := self._last.get(name)) and before.pid == now.pid:
                usable_s[name] = now.usage.usable_s(before.usage, LOOK_EVERY_S)
                if now.progress != before.progress:
                    advanced.add(name)
        self._last = look.running
        if "engine" in usable_s:
            # It may be waiting for a model that perception is converting for them both.
            usable_s["engine"] = min(usable_s["engine"], usable_s.get("perception", LOOK_EVERY_S))
        for name, timers in self._timers.items():
            for timer in timers:
                if name in usable_s:
                    timer.add(LOOK_EVERY_S, usable_s[name])
                else:
                    timer.reset()
        self._reset_where_nothing_is_owed(look, advanced)
        return [name for name, timers in self._timers.items() if any(timer.is_hung for timer in timers)]

    def _reset_where_nothing_is_owed(self, look: Look, advanced: set[str]) -> None:
        is_online, self._is_online = self._is_online, {}
        if not look.has_cameras:
            self._link.reset()
        if not any(is_online.copy().values()):
            self._sight.reset()
        if "perception" in advanced:
            self._watching.reset()
        is_engine_well = "engine" in advanced or not look.is_engine_asked
        if is_engine_well:
            self._engine_step.reset()
        cpu_s = look.running["engine"].usage.cpu_s if "engine" in look.running else 0.0
        if is_engine_well or abs(cpu_s - self._engine_cpu_s) >= MIN_ENGINE_CPU_S:
            self._engine_idle.reset()
            self._engine_cpu_s = cpu_s
