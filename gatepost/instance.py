"""The sockets and locks by which a data folder's one running `serve` is found."""

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from common.files import make_private_folder
from common.locks import file_lock
from gatepost.errors import CommandError

SOCKET_NAME = "serve.sock"
MAX_SOCKET_PATH_BYTES = 103
"""Bytes in a socket's path on macOS. Linux allows four more."""
SHORT_ROOT = Path("/tmp")
"""Not TMPDIR, which may itself be too long."""
SHORT_PREFIX = "gatepost-"

SERVE_LOCK_NAME = "serve.lock"
DYING_S = 2.0
"""How long a `serve` that was just killed may still hold its lock."""

# MERGED
# Where a data folder's sockets are, and whether anyone listens on the control socket.


def find_server(data: Path) -> Path | None:
    """The socket of this folder's running `serve`. One left by a killed `serve` does not count."""
    path = (data / SOCKET_NAME).resolve()
    try:
        # A stale link could lead to a temporary name that someone else has since taken.
        return path if path.stat().st_uid == data.stat().st_uid and _is_listening(path) else None
    except OSError:
        return None


@contextmanager
def listen(data: Path) -> Iterator[socket.socket]:
    with socket_path(data, SOCKET_NAME) as path, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        path.chmod(0o600)  # Nobody can connect before listen(), so there is no moment of looser access.
        listener.listen()
        yield listener


@contextmanager
def socket_path(data: Path, name: str) -> Iterator[Path]:
    """A free path that is short enough to bind, and that `data / name` is or leads to.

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
            with suppress(OSError):  # A restart of the host may have cleared it away already.
                if not _is_listening(target):
                    target.unlink(missing_ok=True)
                    target.parent.rmdir()
    link.unlink(missing_ok=True)


def _is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(5)
        return probe.connect_ex(str(path)) == 0


# MERGED
# Locks that keep two processes from the same job. The kernel frees one when its holder dies.


@contextmanager
def serve_lock(data: Path, advice: str) -> Iterator[None]:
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
