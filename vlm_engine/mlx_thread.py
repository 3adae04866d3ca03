"""The one thread that does a process's MLX work.

A lazy MLX array can be evaluated only on the thread that made it, and models hold such arrays.
The thread never ends, unlike a ThreadPoolExecutor's: MLX aborts the process when its thread-local
state is torn down while the interpreter is finalizing.
"""

import atexit
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

# Each caller waits for its own result, so this holds at most one job for each thread.
_jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
_starting = threading.Lock()
_thread: threading.Thread | None = None


def call(work: Callable[[], T]) -> T:
    """Runs `work` there, after any that came earlier, and returns or raises what it does."""
    global _thread
    with _starting:
        if _thread is None:
            _thread = threading.Thread(target=_serve, name="mlx", daemon=True)
            _thread.start()
            atexit.register(call, lambda: None)  # Lets the job in hand leave native code.
    result: Future[T] = Future()
    _jobs.put((work, result))
    return result.result()


def _serve() -> None:
    while True:
        _run(*_jobs.get())


def _run(work: Callable[[], T], result: Future[T]) -> None:
    try:
        result.set_result(work())
    except BaseException as error:  # noqa: BLE001 - the caller raises it.
        result.set_exception(error)
