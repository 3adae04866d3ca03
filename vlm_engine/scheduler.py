"""The one queue, and the one thread, that do a process's model work.

A job is a generator. After each of its steps, the job with the lowest priority number takes the next.
A long step may also `give_way` from deep inside a model, to jobs that use some other model.

A lazy MLX array can be evaluated only on the thread that made it, and models hold such arrays.
The thread never ends, unlike a ThreadPoolExecutor's: MLX aborts the process when its thread-local
state is torn down while the interpreter is finalizing.
"""

import atexit
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from vlm_engine.errors import Cancelled, EngineBusy

T = TypeVar("T")
Steps = Generator[None, None, T]

MAX_JOBS = 256
MAINTENANCE_PRIORITY = -sys.maxsize
"""The priority of freeing memory, which goes before any request and is never refused."""


class EngineJob(Generic[T]):
    def __init__(self, steps: Steps[T], priority: int, owner: Hashable = None) -> None:
        self.priority = priority
        self.owner = owner
        """What it must have to itself during a step."""
        self.future: Future[T] = Future()
        self.is_cancelled = False
        self.is_shielded = False
        self.lent_s = 0.0
        self._steps = steps

    def result(self) -> T:
        """Waits for it. A wait that is interrupted, as by Ctrl-C, cancels the job."""
        try:
            return self.future.result()
        finally:
            self.cancel()

    def cancel(self) -> None:
        """It stops at its next pause, and raises `Cancelled` unless it has already finished."""
        self.is_cancelled = True

    def step(self) -> Callable[[], None] | None:
        """When it is over, returns what hands over its outcome."""
        try:
            if self.is_cancelled:
                self._steps.close()
                raise Cancelled("The request was cancelled")
            next(self._steps)
        except StopIteration as end:
            value = end.value
            return lambda: self.future.set_result(value)
        except BaseException as error:  # noqa: BLE001 - the caller raises it.
            failure = error
            _release_frames(error)
            return lambda: self.future.set_exception(failure)
        return None


def _release_frames(error: BaseException | None) -> None:
    """Their variables would keep a model in memory for as long as anyone held the error."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


_jobs: list[EngineJob[Any]] = []  # In order of arrival, but for those that stepped back.
_stepping: list[EngineJob[Any]] = []  # Each has given way to the next.
_num_steps = 0
_changed = threading.Condition()
_thread = threading.Thread(target=lambda: _serve(), name="models", daemon=True)


def submit(steps: Steps[T], priority: int, owner: Hashable = None) -> EngineJob[T]:
    job = EngineJob(steps, priority, owner)
    with _changed:
        if len(_jobs) >= MAX_JOBS and priority != MAINTENANCE_PRIORITY:
            raise EngineBusy(f"The engine has {MAX_JOBS} requests waiting already")
        if _thread.ident is None:
            _thread.start()
            atexit.register(_wind_down)
        _jobs.append(job)
        _changed.notify()
    return job


def call(work: Callable[[], T], priority: int, owner: Hashable = None) -> T:
    """Runs `work` as a job of one step, and returns or raises what it does."""

    def steps() -> Steps[T]:
        yield from ()
        return work()

    return submit(steps(), priority, owner).result()


def preemption_point() -> None:
    """Runs the more urgent jobs of other owners, from inside a step. Raises if this job was cancelled."""
    if threading.current_thread() is not _thread:
        return
    _count_step()
    job, busy = _stepping[-1], {each.owner for each in _stepping}
    while job.is_shielded or not job.is_cancelled:
        with _changed:
            urgent = [each for each in _jobs if each.priority < job.priority and each.owner not in busy]
        if not urgent:
            return
        began = time.perf_counter()
        _step(min(urgent, key=lambda each: each.priority))
        job.lent_s += time.perf_counter() - began
    raise Cancelled("The request was cancelled")


def requeue() -> None:
    """From inside a step: the other jobs of its priority go before its next."""
    with _changed:
        _jobs.remove(_stepping[-1])
        _jobs.append(_stepping[-1])


@contextmanager
def shielded() -> Iterator[None]:
    """For part of a step that does other jobs' work too, and so must end even if this one is cancelled."""
    job = _stepping[-1]
    job.is_shielded = True
    try:
        yield
    finally:
        job.is_shielded = False


def job_clock_s() -> float:
    """A clock that stands still while the job in hand gives way."""
    return time.perf_counter() - (_stepping[-1].lent_s if _stepping else 0)


def num_jobs() -> int:
    """Those that are waiting or under way."""
    return len(_jobs)


def num_steps() -> int:
    """How often a job has finished a step or paused in one. It stands still only when idle or stuck."""
    return _num_steps


def _count_step() -> None:
    global _num_steps
    _num_steps += 1


def _serve() -> None:
    while True:
        _step_most_urgent()  # In a frame of its own, so that nothing of a finished job stays alive.


def _step_most_urgent() -> None:
    with _changed:
        _changed.wait_for(lambda: _jobs)
        job = min(_jobs, key=lambda each: (not each.is_cancelled, each.priority))
    _step(job)


def _step(job: EngineJob[Any]) -> None:
    _stepping.append(job)
    finish = job.step()
    _count_step()
    _stepping.pop()
    if finish:
        with _changed:
            _jobs.remove(job)
        finish()


def _wind_down() -> None:
    """Lets the step in hand leave native code before the interpreter goes."""
    with _changed:
        for job in _jobs:
            job.cancel()
    call(lambda: None, MAINTENANCE_PRIORITY)
