"""Locks that keep two processes from the same job. The kernel frees one when its holder dies."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

RETRY_S = 0.02


@contextmanager
def holding(path: Path, give_up: Callable[[], bool]) -> Iterator[bool]:
    """Waits for the lock, and yields whether it was got before `give_up` said so."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        while not (is_held := _try(descriptor)) and not give_up():
            time.sleep(RETRY_S)
        yield is_held
    finally:
        os.close(descriptor)


def _try(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
