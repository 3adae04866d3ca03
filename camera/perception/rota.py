"""Shares the models among cameras: newest activity first, and otherwise in turn."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

LULL_S = 5.0
"""A camera that asks after this long without asking has new activity,"""
FIRST_LOOKS = 4
"""and is favoured for as many looks as it takes to open an event."""
PATIENCE_S = 2.0
"""Whoever has waited this long goes next, whatever else is new."""


@dataclass(eq=False, slots=True)
class Seat:
    """One camera's place in the rota."""

    asked_s: float = -math.inf
    served_s: float = -math.inf
    active_since_s: float = -math.inf
    looks: int = 0

    def ask(self, now_s: float) -> None:
        if now_s - self.served_s > LULL_S:
            self.active_since_s, self.looks = now_s, 0
        self.asked_s = now_s

    def rank(self, now_s: float) -> tuple[int, float]:
        """Lowest goes first."""
        if now_s - self.asked_s >= PATIENCE_S:
            return 0, self.asked_s
        return (1, -self.active_since_s) if self.looks < FIRST_LOOKS else (2, self.served_s)


class Rota:
    """`on_progress` is called by a waiting thread each time that the queue moves."""

    def __init__(
        self, clock: Callable[[], float] = time.monotonic, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        self._clock, self._on_progress = clock, on_progress
        self._changed = threading.Condition()
        self._waiting: list[Seat] = []
        self._serving: Seat | None = None

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    @contextmanager
    def turn(self, seat: Seat) -> Iterator[None]:
        with self._changed:
            seat.ask(self._clock())
            self._waiting.append(seat)
            self._call_next()
            while self._serving is not seat:
                self._changed.wait()
                self._on_progress()
        try:
            yield
        finally:
            with self._changed:
                seat.served_s, seat.looks = self._clock(), seat.looks + 1
                self._serving = None
                self._on_progress()
                self._call_next()

    def _call_next(self) -> None:
        if self._serving is None and self._waiting:
            now_s = self._clock()
            self._serving = min(self._waiting, key=lambda seat: seat.rank(now_s))
            self._waiting.remove(self._serving)
            self._changed.notify_all()
