"""Where a data folder's control socket is, and whether anyone listens on it."""

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

NAME = "serve.sock"
LONGEST_PATH = 103
"""Bytes in a socket's path on macOS. Linux allows four more."""


def find_listener(data: Path) -> Path | None:
    """The socket of this folder's running `serve`. One left by a killed `serve` does not count."""
    path = (data / NAME).resolve()
    try:
        # A stale link could lead to a temporary name that someone else has since taken.
        if path.stat().st_uid != data.stat().st_uid:
            return None
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(5)
            probe.connect(str(path))
    except OSError:
        return None
    return path


@contextmanager
def listen(data: Path) -> Iterator[socket.socket]:
    """Call with the folder's lock held, which proves that any socket already there is stale."""
    name = path = data / NAME
    name.unlink(missing_ok=True)
    with ExitStack() as stack:
        stack.callback(name.unlink, missing_ok=True)
        if len(os.fsencode(name)) > LONGEST_PATH:
            # Not TMPDIR, which may itself be too long.
            private = stack.enter_context(tempfile.TemporaryDirectory(prefix="gatepost-", dir="/tmp"))
            path = Path(private) / NAME
            name.symlink_to(path)
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(path))
        path.chmod(0o600)  # Nobody can connect before listen(), so there is no moment of looser access.
        listener.listen()
        yield listener
