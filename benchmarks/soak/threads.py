"""Repeats a step in the background."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def repeating(step: Callable[[], None], pause_s: float) -> Iterator[None]:
    """A step that fails is raised when the block ends, so that no measurement stops unnoticed."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(pause_s):
            step()

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(repeat)
        try:
            yield
        finally:
            done.set()
    running.result()
