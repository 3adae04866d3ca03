"""The data folder's lock: whoever holds it is the only writer."""

import fcntl
import logging
import os
from pathlib import Path

from agent.errors import FolderBusy, StoreError

log = logging.getLogger(__name__)

LOCK_NAME = "gatepost.lock"


class FolderLock:
    """Held from construction until `release`. The kernel lets go of it when the holder dies."""

    def __init__(self, folder: Path) -> None:
        try:
            _make_private(folder)
            self._file = os.fdopen(os.open(folder / LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o600), "r+b")
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise StoreError(f"cannot use {folder} as the data folder: {cause}") from error
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self._file.close()
            if isinstance(error, BlockingIOError):
                raise FolderBusy(f"another Gatepost process is writing to {folder}") from None
            raise StoreError(f"cannot lock {folder}: {error.strerror}") from error

    def release(self) -> None:
        self._file.close()


def _make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not folder.stat().st_mode & 0o077:
        return
    # A folder that already holds something may serve other people too, so its mode is not ours to change.
    if folder.stat().st_uid == os.getuid() and not any(folder.iterdir()):
        folder.chmod(0o700)
    else:
        log.warning("Other users can list the data folder %s; `chmod 700` would close it", folder)
