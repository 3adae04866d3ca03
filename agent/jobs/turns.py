"""A lock that is granted by priority, and in order of arrival within one."""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._arrivals = itertools.count()
        self._waiting: set[tuple[int, int]] = set()
        self._taken = False

    @contextmanager
    def take(self, priority: int) -> Iterator[None]:
        """Waits until the turn is free and nobody with a lower number wants it."""
        with self._changed:
            ticket = (priority, next(self._arrivals))
            self._waiting.add(ticket)
            try:
                self._changed.wait_for(lambda: not self._taken and min(self._waiting) == ticket)
                self._taken = True
            finally:
                # A waiter that is interrupted must not hold up those behind it.
                self._waiting.remove(ticket)
                self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._taken = False
                self._changed.notify_all()
