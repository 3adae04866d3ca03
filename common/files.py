"""Writes files so that a kill or a power cut leaves either the old content or the new."""

import errno
import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from common.drafts import draft_folder

log = logging.getLogger(__name__)

_UNSUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL)


@contextmanager
def atomic_write(target: Path, *, sync: bool = True, linked_from: Path | None = None) -> Iterator[Path]:
    """Yields a path to write to. If the block succeeds, that file replaces `target` in one step.

    The path is in a private folder that the block may also use for other temporary files.
    Without `sync` the file survives a kill but not a power cut, which is enough for a cache.
    `linked_from` is passed to `draft_folder`.
    """
    with draft_folder(target.parent, linked_from=linked_from) as folder:
        draft = folder / f"draft{target.suffix}"
        yield draft
        if sync:
            fsync_path(draft)
        draft.replace(target)
    if sync:
        fsync_folder(target.parent)


def write_private(target: Path, content: bytes) -> None:
    """Replaces `target` atomically with a file that only its owner can read. Readers need no lock."""
    with atomic_write(target) as draft:
        draft.touch(mode=0o600)
        draft.write_bytes(content)


def make_private_folder(folder: Path) -> None:
    """Makes a folder that only its owner can enter, or warns if it exists and is open to others."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not folder.stat().st_mode & 0o077:
        return
    # A folder that already holds something may serve other people too, so its mode is not ours to change.
    if folder.stat().st_uid == os.getuid() and not any(folder.iterdir()):
        folder.chmod(0o700)
    else:
        log.warning("Other users can list the data folder %s; `chmod 700` would close it", folder)


def fsync(descriptor: int) -> None:
    """Returns once an open file's or folder's content is on the disk itself.

    On a Mac, `os.fsync` stops at the drive's cache, and only `F_FULLFSYNC` empties that. Network shares and
    some other file systems do not offer it, and there `os.fsync` is all that can be done.
    """
    if (full_sync := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
    os.fsync(descriptor)


def fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fsync(descriptor)
    finally:
        os.close(descriptor)


def fsync_folder(folder: Path) -> None:
    """Makes a folder's list of names durable where that is possible. Some network shares cannot."""
    try:
        fsync_path(folder)
    except OSError as error:
        log.debug("Cannot sync %s: %s", folder, error.strerror)
