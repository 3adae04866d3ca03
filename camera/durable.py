"""Makes written data survive a power cut."""

import errno
import fcntl
import os

_UNSUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL)


def sync_to_disk(descriptor: int) -> None:
    """Returns once a file's or a folder's content is on the disk itself.

    On a Mac, `fsync` stops at the drive's cache, and only `F_FULLFSYNC` empties that. Network shares and
    some other file systems do not offer it, and there `fsync` is all that can be done.
    """
    if (full_sync := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
    os.fsync(descriptor)
