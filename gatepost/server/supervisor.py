"""Keeps one child process running, and carries calls to it and reports from it."""

import itertools
import logging
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Generic, TypeVar, TypeVarTuple

from camera.types import CameraReport
from gatepost.instance import ChildStatus
from gatepost.server.child import ChildService, SendReport
from gatepost.server.ipc import (
    DISCONNECTED,
    Crashed,
    Heartbeat,
    InitChild,
    IpcChannel,
    IpcMessage,
    LogLine,
    MethodCall,
    MethodResult,
    SetLogLevel,
)
from gatepost.server.watchdog import ProcessSample, ProcessUsage, StallTimer, read_usage

CHECKS_PER_TIMEOUT = 10

ServiceT = TypeVar("ServiceT", bound=ChildService)
Args = TypeVarTuple("Args")
T = TypeVar("T")

log = logging.getLogger(__name__)


class CallFailed(Exception):
    """The method raised an error in the child. This has its message."""


class ChildLost(CallFailed):
    """The child ended before it answered, or is not running."""


@dataclass(frozen=True, slots=True)
class RestartPolicy:
    timeout_s: float = 60.0
    """How long a child may be silent. Loading a model can block its other threads for many seconds.

    Time in which the process waits for the CPU or the disk does not count.
    """
    first_pause_s: float = 0.25
    max_pause_s: float = 30.0
    stable_after_s: float = 20.0
    """After a child has run this long, the next pause is `first_pause_s` again."""
    stop_timeout_s: float = 3.0

    def pause_after(self, last_pause_s: float, uptime_s: float) -> float:
        if uptime_s >= self.stable_after_s:
            return self.first_pause_s
        return min(max(2 * last_pause_s, self.first_pause_s), self.max_pause_s)


class Supervisor(Generic[ServiceT]):
    """Runs a service in a child process, and restarts it when it exits or falls silent.

    `make_service` is pickled, and called in the child with the function that sends a report.
    """

    def __init__(
        self,
        name: str,
        make_service: Callable[[SendReport], ServiceT],
        on_report: Callable[[CameraReport], None],
        policy: RestartPolicy,
    ) -> None:
        self.status = ChildStatus(name=name, pid=None)
        self._name = name
        self._make_service = pickle.dumps(make_service)
        self._on_report = on_report
        self._policy = policy
        self._stopping = threading.Event()
        self._changed = threading.Condition()
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: IpcChannel | None = None
        self._exit_cause: str | None = None
        self._progress = 0
        self._awaited_message: int | None = None
        """The number of the message that the reader is waiting for. None while it handles one."""
        self._call_ids = itertools.count()
        self._pending_calls: dict[int, Future[Any]] = {}
        self._thread = threading.Thread(target=self._keep_running, name=name, daemon=True)

    @property
    def has_pending_calls(self) -> bool:
        return bool(self._pending_calls)

    def sample(self) -> ProcessSample | None:
        """Returns what the watchdog needs, or None while the child is not running."""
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
        """Stops the child, and waits until its last report has been passed on."""
        self.ask_to_stop()
        if self._thread.is_alive():
            self._thread.join(self._policy.stop_timeout_s)
        if self._thread.is_alive():
            log.warning("The %s process did not stop in time, and was killed", self._name)
            self.kill("did not stop")
            self._thread.join(self._policy.stop_timeout_s)

    def kill(self, cause: str) -> None:
        with self._changed:
            if self._process:
                self._exit_cause = self._exit_cause or cause
                self._process.kill()

    def call(self, method: Callable[[ServiceT, *Args], T], *args: *Args) -> T:
        """Runs a method of the service in the child, on a thread of its own. It waits out a quick restart."""
        result: Future[T] = Future()
        with self._changed:
            self._changed.wait_for(
                lambda: self._channel or self._stopping.is_set(), self._policy.stop_timeout_s
            )
            if (channel := self._channel) is None:
                raise ChildLost(f"The {self._name} process is not running")
            call_id = next(self._call_ids)
            self._pending_calls[call_id] = result
        try:
            channel.send(MethodCall(call_id, method, args))
        except DISCONNECTED as error:
            log.debug("The %s process has gone, so its calls will fail: %s", self._name, error)
        return result.result()

    def _keep_running(self) -> None:
        # Children inherit this. Ctrl-C reaches the whole process group, and only the server should act on it.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        pause_s = 0.0
        while True:
            started_s = time.monotonic()
            cause = self._run_once()
            pause_s = self._policy.pause_after(pause_s, time.monotonic() - started_s)
            # A service manager signals the whole group, so the server may be about to stop too.
            if self._stopping.wait(self._policy.first_pause_s):
                return
            log.warning("The %s process %s, and is being restarted", self._name, cause)
            status, now = self.status, datetime.now(UTC)
            self._update_status(
                restarts=status.restarts + 1,
                last_failure=cause,
                failed_at=now,
                down_since=status.down_since or now,
            )
            if self._stopping.wait(pause_s - self._policy.first_pause_s):
                return

    def _run_once(self) -> str:
        """Runs the child until it ends, and returns how it ended."""
        try:
            process, channel = _spawn(self._name)
        except OSError as error:
            return f"could not be started ({error.strerror})"
        with closing(channel):
            with self._changed:
                self._process = process
            reader = threading.Thread(
                target=self._read, args=(process, channel), name=self._name, daemon=True
            )
            reader.start()
            self._kill_if_silent(process.pid, reader)
            try:
                process.wait(self._policy.stop_timeout_s)
            except subprocess.TimeoutExpired:
                process.kill()
            return self._on_exit(process.wait())

    def _kill_if_silent(self, pid: int, reader: threading.Thread) -> None:
        """Times the reader's waits until it ends. Killing the child also ends a blocked send or receive.

        It counts checks and does not read a clock, so time in which the host sleeps does not count.
        """
        interval_s, timer = self._policy.timeout_s / CHECKS_PER_TIMEOUT, StallTimer(self._policy.timeout_s)
        last_usage: ProcessUsage | None = None
        while reader.is_alive():
            awaited = self._awaited_message
            reader.join(interval_s)
            if awaited is not None and awaited == self._awaited_message:
                usage = read_usage(pid)
                timer.add(interval_s, usage.usable_s(last_usage or usage, interval_s))
                last_usage = usage
            else:
                timer.reset()
                last_usage = None
            if timer.is_hung:
                self.kill("stopped responding")
            elif timer.is_starved != self.status.is_starved:
                if timer.is_starved:
                    log.warning("The %s process is slow, because this machine is overloaded", self._name)
                self._update_status(is_starved=timer.is_starved)

    def _read(self, process: subprocess.Popen[bytes], channel: IpcChannel) -> None:
        """Initialises the child, and then handles its messages until it disconnects."""
        stable_from_s, log_level = time.monotonic() + self._policy.stable_after_s, logging.getLogger().level
        try:
            self._awaited_message = 0
            channel.send(InitChild(log_level, self._make_service))
            with self._changed:
                self._channel = channel
                self._update_status(pid=process.pid)
                self._changed.notify_all()
                if self._stopping.is_set():
                    process.terminate()
            for number in itertools.count(1):
                self._awaited_message = number
                if log_level != logging.getLogger().level:
                    log_level = logging.getLogger().level
                    channel.send(SetLogLevel(log_level))
                message = channel.receive()
                self._awaited_message = None
                self._handle(message)
                if self.status.down_since and time.monotonic() >= stable_from_s:
                    self._update_status(down_since=None)
        except DISCONNECTED as error:
            log.debug("The %s process has disconnected: %r", self._name, error)
        except Exception as error:
            log.exception("A message from the %s process could not be handled", self._name)
            self.kill(f"sent what the server could not handle ({error})")
        finally:
            self._awaited_message = None

    def _handle(self, message: IpcMessage) -> None:
        match message:
            case Heartbeat(progress):
                self._progress = progress
            case MethodResult(call_id, value, None):
                self._pending_calls.pop(call_id).set_result(value)
            case MethodResult(call_id, _, error):
                self._pending_calls.pop(call_id).set_exception(CallFailed(error))
            case LogLine(logger, level, text):
                logging.getLogger(logger).log(level, "%s", text)
            case Crashed(cause):
                self._exit_cause = f"crashed ({cause})"
            case _ if isinstance(message, CameraReport):
                self._on_report(message)

    def _on_exit(self, status: int) -> str:
        """Fails the pending calls, and returns how the child ended."""
        with self._changed:
            cause = self._exit_cause or ("was stopped" if self._stopping.is_set() else _describe_exit(status))
            self._process = self._channel = self._exit_cause = None
            self._update_status(pid=None, is_starved=False)
            while self._pending_calls:
                lost = ChildLost(f"The {self._name} process {cause} before it had answered")
                self._pending_calls.popitem()[1].set_exception(lost)
        return cause

    def _update_status(self, **changes: object) -> None:
        with self._changed:
            self.status = self.status.model_copy(update=changes)


def _spawn(name: str) -> tuple[subprocess.Popen[bytes], IpcChannel]:
    """Starts a child. Its name is on the command line only so that `ps` shows it."""
    ours, theirs = multiprocessing.Pipe()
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
    return process, IpcChannel(ours)


def _describe_exit(status: int) -> str:
    return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
