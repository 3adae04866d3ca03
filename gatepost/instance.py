"""The one `serve` that a data folder may have: its lock, its sockets and the status of its children."""

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from agent.schemas import Result, Timestamp
from common.files import make_private_folder
from common.locks import file_lock
from gatepost.errors import CommandError

SOCKET_NAME = "serve.sock"
MAX_SOCKET_PATH_BYTES = 103
"""The limit on macOS. Linux allows four more."""
SHORT_ROOT = Path("/tmp")
"""Where a socket goes if its path is too long. TMPDIR may itself be too long."""
SHORT_PREFIX = "gatepost-"

SERVE_LOCK_NAME = "serve.lock"
LOCK_TIMEOUT_S = 2.0
"""How long a `serve` that was just killed may still hold its lock."""


class ChildStatus(Result):
    name: str
    pid: int | None
    """None while it waits to be restarted."""
    restarts: int = 0
    last_failure: str | None = None
    failed_at: Timestamp | None = None
    down_since: Timestamp | None = None
    """When its current run of failures began. None once it is stable again."""
    is_starved: bool = False
    """It is late only because it is waiting for the CPU or the disk, so it is not restarted."""


def find_server(data: Path) -> Path | None:
    """Returns the socket of this folder's running `serve`, or None. A killed one's socket is ignored."""
    path = (data / SOCKET_NAME).resolve()
    try:
        # A stale link could lead to a temporary name that someone else has since taken.
        return path if path.stat().st_uid == data.stat().st_uid and _is_listening(path) else None
    except OSError:
        return None


@contextmanager
def listen(data: Path) -> Iterator[socket.socket]:
    """Opens `serve.sock`, to which only its owner can connect."""
    with socket_path(data, SOCKET_NAME) as path, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        path.chmod(0o600)  # This is in time, because nothing can connect before listen().
        listener.listen()
        yield listener


@contextmanager
def socket_path(data: Path, name: str) -> Iterator[Path]:
    """Yields a free path to bind: `data / name`, or a shorter one to which that is a link.

    Only the folder's one `serve` calls this, so whatever is already there is stale.
    """
    path = link = data / name
    _remove_stale(link)
    with ExitStack() as stack:
        stack.callback(link.unlink, missing_ok=True)
        if len(os.fsencode(link)) > MAX_SOCKET_PATH_BYTES:
            private = stack.enter_context(tempfile.TemporaryDirectory(prefix=SHORT_PREFIX, dir=SHORT_ROOT))
            path = Path(private) / name
            link.symlink_to(path)
        yield path


def _remove_stale(link: Path) -> None:
    if link.is_symlink():
        target = link.readlink()
        if target.parent.parent == SHORT_ROOT and target.parent.name.startswith(SHORT_PREFIX):
            # A copied data folder leads to the original's socket, which may be in use.
            with suppress(OSError):  # A restart of the host may have removed it already.
                if not _is_listening(target):
                    target.unlink(missing_ok=True)
                    target.parent.rmdir()
    link.unlink(missing_ok=True)


def _is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(5)
        return probe.connect_ex(str(path)) == 0


@contextmanager
def serve_lock(data: Path, advice: str) -> Iterator[None]:
    """Holds `serve.lock`, or fails with `advice` if a `serve` is running.

    It is separate from the store's lock, which an import may hold for hours.
    """
    lock = file_lock(data / SERVE_LOCK_NAME)
    try:
        make_private_folder(data)
        lock.acquire(timeout=LOCK_TIMEOUT_S)
    except TimeoutError:
        raise CommandError(f"gatepost serve is already running for {data}; {advice}") from None
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise CommandError(f"cannot use {data} as the data folder: {cause}") from error
    try:
        yield
    finally:
        lock.release()
