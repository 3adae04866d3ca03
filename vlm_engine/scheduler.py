"""The priority queue, and the one thread, that run all the model work of a process.

A job is a generator. After each step, the job with the lowest priority number takes the next one. A long
step can also call `preemption_point` from deep inside a model, to let more urgent jobs run.

There is one thread because a lazy MLX array can be evaluated only on the thread that made it, and models hold
such arrays. Unlike a ThreadPoolExecutor's thread, it never ends: MLX aborts the process if its thread-local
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
"""Work that yields wherever it may be paused or cancelled, and returns its result."""

MAX_JOBS = 256
MAINTENANCE_PRIORITY = -sys.maxsize
"""The priority of freeing memory, which goes before any request and is never refused."""


class EngineJob(Generic[T]):
    """Work in the queue, and the handle with which a caller waits for it or cancels it."""

    def __init__(self, steps: Steps[T], priority: int, resource: Hashable, *, is_batched: bool) -> None:
        self.priority = priority
        self.resource = resource
        """What it needs to itself during a step, such as a model."""
        self.is_batched = is_batched
        """Whether it shares a batch with other jobs of its priority and resource. See `rotate_batch`."""
        self.future: Future[T] = Future()
        self.is_cancelled = False
        self.is_shielded = False
        self.holds_resource = True
        """Whether it keeps its resource while it is preempted. Each preemption point sets it."""
        self.preempted_s = 0.0
        """The time that other jobs have run inside its steps."""
        self._steps = steps

    def result(self) -> T:
        """Waits for the result. If the wait is interrupted, as by Ctrl-C, the job is cancelled."""
        try:
            return self.future.result()
        finally:
            self.cancel()

    def cancel(self) -> None:
        """Stops the job at its next pause. It then raises `Cancelled`, unless it had already finished."""
        self.is_cancelled = True

    def step(self) -> Callable[[], None] | None:
        """Runs one step. If the job has ended, returns the function that completes its future."""
        try:
            if self.is_cancelled:
                self._steps.close()
                raise Cancelled("The request was cancelled")
            next(self._steps)
        except StopIteration as end:
            value = end.value
            return lambda: self.future.set_result(value)
        except BaseException as error:  # noqa: BLE001 - The caller raises it.
            failure = error
            _clear_frames(error)
            return lambda: self.future.set_exception(failure)
        return None


def _clear_frames(error: BaseException | None) -> None:
    """Clears the variables in a traceback, which would keep a model in memory as long as the error lived."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


_jobs: list[EngineJob[Any]] = []  # In order of arrival, except as `rotate_batch` changes it.
_in_step: list[EngineJob[Any]] = []  # A stack: each job was preempted by the next, and the last is running.
_num_steps = 0
_changed = threading.Condition()
_thread = threading.Thread(target=lambda: _serve(), name="models", daemon=True)


def submit(
    steps: Steps[T], priority: int, resource: Hashable = None, *, is_batched: bool = False
) -> EngineJob[T]:
    """Queues a job. Raises `EngineBusy` if the queue is full."""
    job = EngineJob(steps, priority, resource, is_batched=is_batched)
    with _changed:
        if len(_jobs) >= MAX_JOBS and priority != MAINTENANCE_PRIORITY:
            raise EngineBusy(f"The engine has {MAX_JOBS} requests waiting already")
        if _thread.ident is None:
            _thread.start()
            atexit.register(_shut_down)
        _jobs.append(job)
        _changed.notify()
    return job


def call(work: Callable[[], T], priority: int, resource: Hashable = None) -> T:
    """Runs `work` as a job of one step, and waits for its result."""

    def steps() -> Steps[T]:
        yield from ()
        return work()

    return submit(steps(), priority, resource).result()


def preemption_point(*, releases_resource: bool = False) -> None:
    """From inside a step, runs the more urgent jobs whose resources are free.

    With `releases_resource`, that includes this job's own resource, which must be ready for another user.
    Raises `Cancelled` if this job was cancelled.
    """
    if threading.current_thread() is not _thread:
        return
    _count_step()
    job = _in_step[-1]
    job.holds_resource = not releases_resource
    busy = {each.resource for each in _in_step if each.holds_resource}
    while job.is_shielded or not job.is_cancelled:
        with _changed:
            urgent = [each for each in _jobs if each.priority < job.priority and each.resource not in busy]
        if not urgent:
            return
        start_s = time.perf_counter()
        _step(min(urgent, key=lambda each: each.priority))
        job.preempted_s += time.perf_counter() - start_s
    raise Cancelled("The request was cancelled")


def rotate_batch() -> None:
    """From inside a step, lets the other jobs of this job's batch run before its next step.

    They only swap places among themselves. So other work of the same priority keeps its place in the
    queue, and does not run between every two tokens.
    """
    job = _in_step[-1]
    with _changed:
        places = [
            place
            for place, each in enumerate(_jobs)
            if each is job
            or (each.is_batched and (each.priority, each.resource) == (job.priority, job.resource))
        ]
        others = [_jobs[place] for place in places if _jobs[place] is not job]
        for place, each in zip(places, [*others, job], strict=True):
            _jobs[place] = each


@contextmanager
def shielded() -> Iterator[None]:
    """Delays this job's cancellation, for a part of a step that does other jobs' work too."""
    job = _in_step[-1]
    job.is_shielded = True
    try:
        yield
    finally:
        job.is_shielded = False


def job_clock_s() -> float:
    """A clock that stops while the running job is preempted."""
    return time.perf_counter() - (_in_step[-1].preempted_s if _in_step else 0)


def num_jobs() -> int:
    """The number of jobs that are waiting or running."""
    return len(_jobs)


def num_steps() -> int:
    """The number of steps and preemption points so far. It rises unless the thread is idle or stuck."""
    return _num_steps


def _count_step() -> None:
    global _num_steps
    _num_steps += 1


def _serve() -> None:
    while True:
        _step_most_urgent()  # In its own function, so that no variable keeps a finished job alive.


def _step_most_urgent() -> None:
    with _changed:
        _changed.wait_for(lambda: _jobs)
        job = min(_jobs, key=lambda each: (not each.is_cancelled, each.priority))
    _step(job)


def _step(job: EngineJob[Any]) -> None:
    _in_step.append(job)
    complete = job.step()
    _count_step()
    _in_step.pop()
    if complete:
        with _changed:
            _jobs.remove(job)
        complete()


def _shut_down() -> None:
    """Cancels every job, and waits for the running step to leave native code before the interpreter exits."""
    with _changed:
        for job in _jobs:
            job.cancel()
    call(lambda: None, MAINTENANCE_PRIORITY)
