"""Locks between processes. The kernel releases one when its holder dies, so none is ever stale.

`filelock` is imported at the first use, because it would add a tenth to the start of every command.
"""

import fcntl
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from filelock import BaseFileLock


POLL_INTERVAL_S = 0.02


def file_lock(path: Path) -> "BaseFileLock":
    """Returns a lock on `path`, not yet acquired. Make one for each holder: it is re-entrant.

    If `acquire` gives up it raises `TimeoutError`, which is an `OSError`.
    """
    from filelock import FileLock

    # The fallback is a marker file, which would outlive a killed holder.
    return FileLock(
        path, mode=0o600, thread_local=False, poll_interval=POLL_INTERVAL_S, fallback_to_soft=False
    )


def lock_open_file(descriptor: int, *, wait: bool = True) -> bool:
    """Locks a file until it is closed. Returns False if another holder has it and `wait` is off."""
    from filelock import lock_descriptor

    return lock_descriptor(descriptor, blocking=wait, poll_interval=POLL_INTERVAL_S)


def is_locked(path: Path) -> bool:
    """Returns whether a process holds the file's lock. A missing file is not locked.

    The test takes a shared lock, which `filelock` lacks, so that two tests at once do not see each other.
    """
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    return False
