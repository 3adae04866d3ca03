"""Runs a child process, and restarts it when it exits or hangs."""

import itertools
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar, TypeVarTuple

import psutil

from camera.types import AnalysisReport, CameraReport, ConnectionReport
from gatepost.rpc.messages import ChildStatus
from gatepost.server.child import ChildService, SendReport
from gatepost.server.ipc import Crashed, Heartbeat, InitChild, IpcChannel, LogLine, MethodCall, MethodResult

log = logging.getLogger(__name__)

CHECK_INTERVAL_S = 5.0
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

State = Literal["runnable", "held", "asleep", "unknown"]

W = TypeVar("W", bound=ChildService)
Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")

CHECKS_IN_A_SILENCE = 10

# MERGED
# Tells a child process that is hung from one that is only slow.
#
# Every limit here is in usable time: the time in which the process could have worked. Time spent waiting for
# the CPU or the disk does not count, since a restart would only add to the load.


@dataclass(frozen=True, slots=True)
class ProcessUsage:
    """What the system says of one process. Times and reads are running totals."""

    state: State
    """`held` is stopped by a signal, or waiting for a disk. Only Linux tells runnable from asleep."""
    cpu_s: float = 0.0
    num_reads: int = 0
    machine_idle_s: float = 0.0
    """The idle time of the average core."""

    def usable_s(self, before: "ProcessUsage", elapsed_s: float) -> float:
        """How much of the time since `before` the process could use."""
        used_s = min(max(self.cpu_s - before.cpu_s, 0.0), elapsed_s)
        has_read = self.num_reads > before.num_reads
        if self.state == "runnable" or (self.state == "held" and (used_s > 0 or has_read)):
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
        state: State = "held" if process.status() == psutil.STATUS_STOPPED else "unknown"
        idle_s = psutil.cpu_times().idle / (psutil.cpu_count() or 1)
        return ProcessUsage(state, cpu_s, getattr(process.memory_info(), "pageins", 0), idle_s)
    except (psutil.Error, OSError) as error:
        log.debug("Process %d cannot be inspected, so all its time counts: %s", pid, error)
        return ProcessUsage("asleep")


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
class ProcessSample:
    pid: int
    usage: ProcessUsage
    progress: int = 0
    """From the child's heartbeat. It changes whenever the work moves on."""


@dataclass(frozen=True, slots=True)
class ChildrenSample:
    has_cameras: bool
    engine_has_calls: bool
    running: Mapping[str, ProcessSample]
    """By the child's name."""


class Watchdog:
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
        self._last: Mapping[str, ProcessSample] = {}
        self._engine_cpu_s = 0.0
        self._is_online: dict[str, bool] = {}
        """For each camera that the recorder has reported on since the last look."""

    def on_report(self, report: CameraReport) -> None:
        if isinstance(report, ConnectionReport):
            self._link.reset()
            self._is_online[report.camera] = report.is_online
        elif isinstance(report, AnalysisReport):
            self._sight.reset()

    def is_starved(self, name: str) -> bool:
        return any(timer.is_starved for timer in self._timers[name])

    def find_hung(self, look: ChildrenSample) -> list[str]:
        """The names of the children to restart. Call it every `CHECK_INTERVAL_S`."""
        usable_s, advanced = {}, set()
        for name, now in look.running.items():
            if (before := self._last.get(name)) and before.pid == now.pid:
                usable_s[name] = now.usage.usable_s(before.usage, CHECK_INTERVAL_S)
                if now.progress != before.progress:
                    advanced.add(name)
        self._last = look.running
        if "engine" in usable_s:
            # It may be waiting for a model that perception is converting for them both.
            usable_s["engine"] = min(usable_s["engine"], usable_s.get("perception", CHECK_INTERVAL_S))
        for name, timers in self._timers.items():
            for timer in timers:
                if name in usable_s:
                    timer.add(CHECK_INTERVAL_S, usable_s[name])
                else:
                    timer.reset()
        self._reset_where_nothing_is_owed(look, advanced)
        return [name for name, timers in self._timers.items() if any(timer.is_hung for timer in timers)]

    def _reset_where_nothing_is_owed(self, look: ChildrenSample, advanced: set[str]) -> None:
        is_online, self._is_online = self._is_online, {}
        if not look.has_cameras:
            self._link.reset()
        if not any(is_online.copy().values()):
            self._sight.reset()
        if "perception" in advanced:
            self._watching.reset()
        is_engine_well = "engine" in advanced or not look.engine_has_calls
        if is_engine_well:
            self._engine_step.reset()
        cpu_s = look.running["engine"].usage.cpu_s if "engine" in look.running else 0.0
        if is_engine_well or abs(cpu_s - self._engine_cpu_s) >= MIN_ENGINE_CPU_S:
            self._engine_idle.reset()
            self._engine_cpu_s = cpu_s


# MERGED
# Keeps one child process running, and carries calls to it and reports from it.


class CallFailed(Exception):
    """The child raised an error, whose message this has."""


class ChildLost(CallFailed):
    """The child ended before it answered, or is not running."""


@dataclass(frozen=True, slots=True)
class RestartPolicy:
    timeout_s: float = 60.0
    """Loading a model can keep every other thread of a process waiting for many seconds.

    Time in which the process waits for the CPU or the disk does not count.
    """
    first_pause_s: float = 0.25
    max_pause_s: float = 30.0
    stable_after_s: float = 20.0
    """After a life this long, the pauses start again from the first."""
    stop_timeout_s: float = 3.0

    def pause_after(self, last_pause_s: float, lived_s: float) -> float:
        if lived_s >= self.stable_after_s:
            return self.first_pause_s
        return min(max(2 * last_pause_s, self.first_pause_s), self.max_pause_s)


class _Wait:
    """Times one wait for a child. It counts timeouts, so that a host waking from sleep blames nobody."""

    def __init__(self, pid: int, limit_s: float) -> None:
        self._pid = pid
        self._usage: ProcessUsage | None = None
        self.timer = StallTimer(limit_s)

    def on_timeout(self) -> None:
        elapsed_s, usage = self.timer.limit_s / CHECKS_IN_A_SILENCE, read_usage(self._pid)
        self.timer.add(elapsed_s, usage.usable_s(self._usage or usage, elapsed_s))
        self._usage = usage
        if self.timer.is_hung:
            raise TimeoutError


class Supervisor(Generic[W]):
    """`make_work` is pickled and called in the child, with the function that sends a report."""

    def __init__(
        self,
        name: str,
        make_work: Callable[[SendReport], W],
        on_report: Callable[[CameraReport], None],
        patience: RestartPolicy,
    ) -> None:
        self.status = ChildStatus(name=name, pid=None)
        self._name = name
        self._make_work = pickle.dumps(make_work)
        self._on_report = on_report
        self._patience = patience
        self._stopping = threading.Event()
        self._changed = threading.Condition()
        self._process: subprocess.Popen[bytes] | None = None
        self._link: IpcChannel | None = None
        self._cause: str | None = None
        self._progress = 0
        self._numbers = itertools.count()
        self._unanswered: dict[int, Future[Any]] = {}
        self._thread = threading.Thread(target=self._keep_running, name=name, daemon=True)

    @property
    def has_pending_calls(self) -> bool:
        return bool(self._unanswered)

    def sample(self) -> ProcessSample | None:
        """None while the child is not running."""
        pid = self.status.pid
        return ProcessSample(pid, read_usage(pid), self._progress) if pid else None

    def start(self) -> None:
        self._thread.start()

    def ask_to_stop(self) -> None:
        with self._changed:
            self._stopping.set()
            self._changed.notify_all()
            if self._process:
                self._process.terminate()

    def stop(self) -> None:
        """Returns when the child has gone and its last report has been passed on."""
        self.ask_to_stop()
        if self._thread.is_alive():
            self._thread.join(self._patience.stop_timeout_s)
        if self._thread.is_alive():
            log.warning("The %s process did not stop in time, and was killed", self._name)
            self.kill("did not stop")
            self._thread.join(self._patience.stop_timeout_s)

    def kill(self, cause: str) -> None:
        with self._changed:
            if self._process:
                self._cause = self._cause or cause
                self._process.kill()

    def call(self, method: Callable[[W, *Arguments], T], *arguments: *Arguments) -> T:
        """Runs a method of the child's work there, on a thread of its own. Waits out a quick restart."""
        answer: Future[T] = Future()
        with self._changed:
            self._changed.wait_for(
                lambda: self._link or self._stopping.is_set(), self._patience.stop_timeout_s
            )
            if (link := self._link) is None or self._process is None:
                raise ChildLost(f"The {self._name} process is not running")
            number, wait = next(self._numbers), _Wait(self._process.pid, self._patience.timeout_s)
            self._unanswered[number] = answer
        try:
            link.send(MethodCall(number, method, arguments), wait.on_timeout)
        except TimeoutError:
            self.kill("stopped listening")
        except OSError as error:
            log.debug("The %s process has gone, so its calls will fail: %s", self._name, error)
        return answer.result()

    def _keep_running(self) -> None:
        # Children inherit this. Ctrl-C reaches the whole process group, and is the server's to act on.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        pause_s = 0.0
        while True:
            began = time.monotonic()
            cause = self._live_once()
            pause_s = self._patience.pause_after(pause_s, time.monotonic() - began)
            # A service manager signals the whole group, so the server may be about to stop too.
            if self._stopping.wait(self._patience.first_pause_s):
                return
            log.warning("The %s process %s, and is being restarted", self._name, cause)
            status, now = self.status, datetime.now(UTC)
            self._note(
                restarts=status.restarts + 1,
                last_failure=cause,
                failed_at=now,
                down_since=status.down_since or now,
            )
            if self._stopping.wait(pause_s - self._patience.first_pause_s):
                return

    def _live_once(self) -> str:
        """Returns how it ended."""
        try:
            process, ours = _spawn(self._name)
        except OSError as error:
            return f"could not be started ({error.strerror})"
        with ours:
            ours.settimeout(self._patience.timeout_s / CHECKS_IN_A_SILENCE)
            self._follow(process, IpcChannel(ours))
            try:
                process.wait(self._patience.stop_timeout_s)
            except subprocess.TimeoutExpired:
                process.kill()
            return self._bury(process.wait())

    def _follow(self, process: subprocess.Popen[bytes], link: IpcChannel) -> None:
        steady_from_s = time.monotonic() + self._patience.stable_after_s
        try:
            begin = InitChild(logging.getLogger().level, self._make_work)
            link.send(begin, _Wait(process.pid, self._patience.timeout_s).on_timeout)
            with self._changed:
                self._process, self._link, self._cause = process, link, None
                self._note(pid=process.pid)
                self._changed.notify_all()
                if self._stopping.is_set():
                    process.terminate()
            while True:
                self._take(self._receive(link, process.pid))
                if self.status.down_since and time.monotonic() >= steady_from_s:
                    self._note(down_since=None)
        except TimeoutError:
            self.kill("stopped responding")
        except OSError as error:
            log.debug("The %s process has closed its line: %s", self._name, error)
        except Exception as error:
            log.exception("A message from the %s process could not be handled", self._name)
            self.kill(f"sent what the server could not handle ({error})")

    def _receive(self, link: IpcChannel, pid: int) -> object:
        wait = _Wait(pid, self._patience.timeout_s)

        def on_timeout() -> None:
            wait.on_timeout()
            if wait.timer.is_starved and not self.status.is_starved:
                log.warning("The %s process is slow, because this machine is overloaded", self._name)
                self._note(is_starved=True)

        try:
            return link.receive(on_timeout)
        finally:
            if self.status.is_starved:
                self._note(is_starved=False)

    def _take(self, message: object) -> None:
        match message:
            case Heartbeat(progress):
                self._progress = progress
            case MethodResult(number, value, None):
                self._unanswered.pop(number).set_result(value)
            case MethodResult(number, _, failure):
                self._unanswered.pop(number).set_exception(CallFailed(failure))
            case LogLine(logger, level, text):
                logging.getLogger(logger).log(level, "%s", text)
            case Crashed(cause):
                self._cause = f"crashed ({cause})"
            case _ if isinstance(message, CameraReport):
                self._on_report(message)

    def _bury(self, status: int) -> str:
        with self._changed:
            cause = self._cause or ("was stopped" if self._stopping.is_set() else _ending(status))
            self._process = self._link = self._cause = None
            self._note(pid=None)
            while self._unanswered:
                lost = ChildLost(f"The {self._name} process {cause} before it had answered")
                self._unanswered.popitem()[1].set_exception(lost)
        return cause

    def _note(self, **changes: object) -> None:
        self.status = self.status.model_copy(update=changes)


def _spawn(name: str) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """The name is on the command line only so that `ps` shows it."""
    ours, theirs = socket.socketpair()
    with theirs:
        try:
            process = subprocess.Popen(
                # The child finds modules where the server does, and not in the working folder.
                [sys.executable, "-P", "-m", "gatepost.server.child", name, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # What a library prints must not mix with the server's JSON.
            )
        except OSError:
            ours.close()
            raise
    return process, ours


def _ending(status: int) -> str:
    return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
