"""A worker loop: a thread that calls one function repeatedly and survives its errors."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from agent.errors import AgentError

log = logging.getLogger(__name__)

STOP_WAIT_S = 5.0


class WorkerLoop:
    """`work` runs at once, then `every_s` after each round, or sooner if woken."""

    def __init__(
        self, name: str, work: Callable[[], None], interval_s: float, *, abandon_on_stop: bool = False
    ) -> None:
        """Work that `may_be_left` waits for a model, and is not waited for at the end."""
        self._patience_s = 0.2 if abandon_on_stop else STOP_WAIT_S
        self.name = name
        self._work = work
        self._every_s = interval_s
        self._woken = threading.Event()
        self.failure: str | None = None
        """What the last round raised, if it failed."""
        self._succeeded_s = time.monotonic()

    @property
    def since_success_s(self) -> float:
        """How long ago a round last ended well. It also grows while a round hangs."""
        return time.monotonic() - self._succeeded_s

    def wake(self) -> None:
        self._woken.set()

    @contextmanager
    def running(self, stop: threading.Event, last: Callable[[], None] | None = None) -> Iterator[None]:
        """Sets `stop` when the block ends. `last` then runs in the thread, so it cannot hold up an exit."""
        thread = threading.Thread(target=self._run, args=(stop, last), name=self.name, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            self.wake()
            thread.join(self._patience_s)
            if thread.is_alive() and self._patience_s == STOP_WAIT_S:
                log.warning("Stopping in the middle of %s", self.name)

    def _run(self, stop: threading.Event, last: Callable[[], None] | None) -> None:
        while not stop.is_set():
            self._try(self._work)
            self._woken.wait(self._every_s)
            self._woken.clear()
        if last:
            self._try(last)

    def _try(self, work: Callable[[], None]) -> None:
        """A fault that lasts is logged once."""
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
