"""Makes written data survive a power cut. It repeats `camera.durable`, which this package cannot import."""

import errno
import fcntl
import os
from pathlib import Path

_UNSUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL)


def sync_path(path: Path) -> None:
    """Returns once a file's content, or a folder's list of names, is on the disk itself.

    On a Mac only `F_FULLFSYNC` empties the drive's cache. Where a file system lacks it, `fsync` has to do.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if (full_sync := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
            try:
                fcntl.fcntl(descriptor, full_sync)
                return
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
