"""The data folder's lock: whoever holds it is the only writer."""

import fcntl
import os
from pathlib import Path

from agent.errors import FolderBusy, StoreError
from camera.live.data_folder import make_private

LOCK_NAME = "gatepost.lock"


class FolderLock:
    """Held from construction until `release`. The kernel lets go of it when the holder dies."""

    def __init__(self, folder: Path) -> None:
        try:
            make_private(folder)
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
