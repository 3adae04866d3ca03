"""Locks that keep two processes from the same job. The kernel frees one when its holder dies."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from common.files import make_private_folder
from common.locks import file_lock
from gatepost.errors import CommandError

SERVE_LOCK_NAME = "serve.lock"
DYING_S = 2.0
"""How long a `serve` that was just killed may still hold its lock."""


@contextmanager
def only_serve(data: Path, advice: str) -> Iterator[None]:
    """The store's own lock will not do, since an import may hold that for hours."""
    lock = file_lock(data / SERVE_LOCK_NAME)
    try:
        make_private_folder(data)
        lock.acquire(timeout=DYING_S)
    except TimeoutError:
        raise CommandError(f"gatepost serve is already running for {data}; {advice}") from None
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise CommandError(f"cannot use {data} as the data folder: {cause}") from error
    try:
        yield
    finally:
        lock.release()
