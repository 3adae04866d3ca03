"""Keeps one child process running, and carries calls to it and reports from it."""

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
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Generic, TypeVar, TypeVarTuple

from camera.live.reports import Report
from gatepost.requests.processes import ChildStatus
from gatepost.serving.child import SendReport, Work
from gatepost.serving.link import Answer, Begin, Call, Crashed, Heartbeat, Link, Logged
from gatepost.serving.stalls import Sample, StallTimer, Usage, read_usage

W = TypeVar("W", bound=Work)
Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")

CHECKS_IN_A_SILENCE = 10

log = logging.getLogger(__name__)


class CallFailed(Exception):
    """The child raised an error, whose message this has."""


class ChildLost(CallFailed):
    """The child ended before it answered, or is not running."""


@dataclass(frozen=True, slots=True)
class Patience:
    silence_s: float = 60.0
    """Loading a model can keep every other thread of a process waiting for many seconds.

    Time in which the process waits for the CPU or the disk does not count.
    """
    first_pause_s: float = 0.25
    longest_pause_s: float = 30.0
    steady_s: float = 20.0
    """After a life this long, the pauses start again from the first."""
    stop_s: float = 3.0

    def pause_after(self, last_pause_s: float, lived_s: float) -> float:
        if lived_s >= self.steady_s:
            return self.first_pause_s
        return min(max(2 * last_pause_s, self.first_pause_s), self.longest_pause_s)


class _Wait:
    """Times one wait for a child. It counts timeouts, so that a host waking from sleep blames nobody."""

    def __init__(self, pid: int, limit_s: float) -> None:
        self._pid = pid
        self._usage: Usage | None = None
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
        on_report: Callable[[Report], None],
        patience: Patience,
    ) -> None:
        self.status = ChildStatus(name=name, pid=None)
        self._name = name
        self._make_work = pickle.dumps(make_work)
        self._on_report = on_report
        self._patience = patience
        self._stopping = threading.Event()
        self._changed = threading.Condition()
        self._process: subprocess.Popen[bytes] | None = None
        self._link: Link | None = None
        self._cause: str | None = None
        self._progress = 0
        self._numbers = itertools.count()
        self._unanswered: dict[int, Future[Any]] = {}
        self._thread = threading.Thread(target=self._keep_running, name=name, daemon=True)

    @property
    def is_asked(self) -> bool:
        return bool(self._unanswered)

    def sample(self) -> Sample | None:
        """None while the child is not running."""
        pid = self.status.pid
        return Sample(pid, read_usage(pid), self._progress) if pid else None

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
            self._thread.join(self._patience.stop_s)
        if self._thread.is_alive():
            log.warning("The %s process did not stop in time, and was killed", self._name)
            self.kill("did not stop")
            self._thread.join(self._patience.stop_s)

    def kill(self, cause: str) -> None:
        with self._changed:
            if self._process:
                self._cause = self._cause or cause
                self._process.kill()

    def call(self, method: Callable[[W, *Arguments], T], *arguments: *Arguments) -> T:
        """Runs a method of the child's work there, on a thread of its own. Waits out a quick restart."""
        answer: Future[T] = Future()
        with self._changed:
            self._changed.wait_for(lambda: self._link or self._stopping.is_set(), self._patience.stop_s)
            if (link := self._link) is None or self._process is None:
                raise ChildLost(f"The {self._name} process is not running")
            number, wait = next(self._numbers), _Wait(self._process.pid, self._patience.silence_s)
            self._unanswered[number] = answer
        try:
            link.send(Call(number, method, arguments), wait.on_timeout)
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
            ours.settimeout(self._patience.silence_s / CHECKS_IN_A_SILENCE)
            self._follow(process, Link(ours))
            try:
                process.wait(self._patience.stop_s)
            except subprocess.TimeoutExpired:
                process.kill()
            return self._bury(process.wait())

    def _follow(self, process: subprocess.Popen[bytes], link: Link) -> None:
        steady_from_s = time.monotonic() + self._patience.steady_s
        try:
            begin = Begin(logging.getLogger().level, self._make_work)
            link.send(begin, _Wait(process.pid, self._patience.silence_s).on_timeout)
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

    def _receive(self, link: Link, pid: int) -> object:
        wait = _Wait(pid, self._patience.silence_s)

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
            case Answer(number, value, None):
                self._unanswered.pop(number).set_result(value)
            case Answer(number, _, failure):
                self._unanswered.pop(number).set_exception(CallFailed(failure))
            case Logged(logger, level, text):
                logging.getLogger(logger).log(level, "%s", text)
            case Crashed(cause):
                self._cause = f"crashed ({cause})"
            case _ if isinstance(message, Report):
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
                [sys.executable, "-P", "-m", "gatepost.serving.child", name, str(theirs.fileno())],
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
