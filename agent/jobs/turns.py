"""A semaphore that is granted by priority, and in order of arrival within one."""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Turns:
    def __init__(self, most: Callable[[], int] = lambda: 1) -> None:
        self._most = most
        self._changed = threading.Condition()
        self._arrivals = itertools.count()
        self._waiting: set[tuple[int, int]] = set()
        self._taken = 0

    @contextmanager
    def take(self, priority: int) -> Iterator[None]:
        """Waits until a turn is free and nobody with a lower number wants it."""
        with self._changed:
            ticket = (priority, next(self._arrivals))
            self._waiting.add(ticket)
            try:
                self._changed.wait_for(lambda: self._taken < self._most() and min(self._waiting) == ticket)
                self._taken += 1
            finally:
                # A waiter that is interrupted must not hold up those behind it.
                self._waiting.remove(ticket)
                self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._taken -= 1
                self._changed.notify_all()
