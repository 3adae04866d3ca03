"""Locks that keep two processes from the same job. The kernel frees one when its holder dies."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from camera.live.data_folder import make_private
from gatepost.errors import CommandError

SERVE_LOCK_NAME = "serve.lock"
RETRY_S = 0.02
DYING_S = 2.0
"""How long a `serve` that was just killed may still hold its lock."""


@contextmanager
def only_serve(data: Path, advice: str) -> Iterator[None]:
    """The store's own lock will not do, since an import may hold that for hours."""
    deadline = time.monotonic() + DYING_S
    with ExitStack() as stack:
        try:
            make_private(data)
            is_held = stack.enter_context(
                holding(data / SERVE_LOCK_NAME, lambda: time.monotonic() > deadline)
            )
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise CommandError(f"cannot use {data} as the data folder: {cause}") from error
        if not is_held:
            raise CommandError(f"gatepost serve is already running for {data}; {advice}")
        yield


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
