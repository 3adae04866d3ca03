"""The data folder's lock: whoever holds it is the only writer."""

from pathlib import Path

from agent.errors import FolderBusy, StoreError
from common.files import make_private_folder
from common.locks import file_lock

LOCK_NAME = "gatepost.lock"


class FolderLock:
    """Held from construction until `release`. The kernel lets go of it when the holder dies."""

    def __init__(self, folder: Path) -> None:
        self._lock = file_lock(folder / LOCK_NAME)
        try:
            make_private_folder(folder)
            self._lock.acquire(blocking=False)
        except TimeoutError:
            raise FolderBusy(f"another Gatepost process is writing to {folder}") from None
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise StoreError(f"cannot use {folder} as the data folder: {cause}") from error

    def release(self) -> None:
        self._lock.release()
