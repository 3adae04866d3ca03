"""Measures one request's steps, and not the turns that others take between them."""

import time
from contextlib import closing
from typing import TypeVar

from vlm_engine.errors import ModelError
from vlm_engine.experts.cache import ExpertCache
from vlm_engine.experts.trace import Trace
from vlm_engine.experts.use import ExpertUse
from vlm_engine.scheduler import Steps, own_clock_s

T = TypeVar("T")


class Meter:
    def __init__(self, cache: ExpertCache | None, trace: Trace | None = None) -> None:
        if trace and not cache:
            raise ModelError("A trace shows streamed experts, and this model streams none")
        self._cache, self._trace = cache, trace
        self._zero_s, self._zero_use = 0.0, ExpertUse()

    def seconds(self) -> float:
        return own_clock_s() - self._zero_s

    def experts(self) -> ExpertUse | None:
        return self._cache.use - self._zero_use if self._cache else None

    def measure(self, steps: Steps[T]) -> Steps[T]:
        spent_s, used = 0.0, ExpertUse()
        with closing(steps):
            while True:
                self._zero_s = own_clock_s() - spent_s
                if self._cache:
                    self._zero_use, self._cache.trace = self._cache.use - used, self._trace
                try:
                    next(steps)
                except StopIteration as end:
                    result: T = end.value
                    return result
                finally:
                    if self._cache:
                        self._cache.trace = None
                spent_s, used = self.seconds(), self.experts() or used
                yield


class WallMeter(Meter):
    """For a request in a batch, whose work is done in others' steps too. It counts no experts."""

    def __init__(self) -> None:
        super().__init__(None)
        self._began_s = time.perf_counter()

    def seconds(self) -> float:
        return time.perf_counter() - self._began_s
