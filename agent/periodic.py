"""A worker loop: a thread that calls one function repeatedly, and survives its errors.

It is timed by the monotonic clock, so alerts, retention and health checks keep running when the wall clock
is set back. Work that is due at a time of day belongs in `agent.schedules`.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from agent.errors import AgentError

log = logging.getLogger(__name__)

STOP_WAIT_S = 5.0


class WorkerLoop:
    """Calls `work` at once, and again `interval_s` after each call ends, or sooner if woken."""

    def __init__(
        self, name: str, work: Callable[[], None], interval_s: float, *, abandon_on_stop: bool = False
    ) -> None:
        """Use `abandon_on_stop` for work that may wait for a model, so that it cannot delay an exit."""
        self._stop_wait_s = 0.2 if abandon_on_stop else STOP_WAIT_S
        self.name = name
        self._work = work
        self._interval_s = interval_s
        self._woken = threading.Event()
        self.failure: str | None = None
        """The error of the last call, if it failed."""
        self._succeeded_s = time.monotonic()

    @property
    def since_success_s(self) -> float:
        """Seconds since a call last succeeded. It also grows while a call hangs."""
        return time.monotonic() - self._succeeded_s

    def wake(self) -> None:
        self._woken.set()

    @contextmanager
    def running(self, stop: threading.Event, last: Callable[[], None] | None = None) -> Iterator[None]:
        """Runs the thread until the block ends, and then sets `stop`.

        `last` is called in the thread after that, so that it cannot delay an exit for long.
        """
        thread = threading.Thread(target=self._run, args=(stop, last), name=self.name, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            self.wake()
            thread.join(self._stop_wait_s)
            if thread.is_alive() and self._stop_wait_s == STOP_WAIT_S:
                log.warning("Stopping in the middle of %s", self.name)

    def _run(self, stop: threading.Event, last: Callable[[], None] | None) -> None:
        while not stop.is_set():
            self._call(self._work)
            self._woken.wait(self._interval_s)
            self._woken.clear()
        if last:
            self._call(last)

    def _call(self, work: Callable[[], None]) -> None:
        """Calls `work`. An error that repeats is logged once."""
        try:
            work()
        except Exception as error:
            if (text := str(error) or type(error).__name__) != self.failure:
                if isinstance(error, AgentError | OSError):
                    log.warning("%s is held up: %s", self.name.capitalize(), error)
                else:
                    log.exception("%s failed", self.name.capitalize())
            self.failure = text
        else:
            self.failure, self._succeeded_s = None, time.monotonic()
