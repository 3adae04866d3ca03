"""A bounded disk cache of the clips and images that are made on demand."""

import hashlib
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

from pydantic import TypeAdapter, ValidationError

from agent.db.media_folder import MediaFolder
from agent.errors import NotFound, StoreError
from camera.config import CameraRegistry
from camera.errors import CameraConfigError
from camera.names import camera_key
from camera.recording.segments import masks_tag
from common.drafts import remove_dead_drafts
from common.files import atomic_write

log = logging.getLogger(__name__)

MAX_BYTES = 512 * 2**20
MAX_IDLE_S = 3600.0
IN_USE_S = 10.0
"""A file that was requested this recently may be about to be opened, so it is not evicted for size."""
ORIGINS_FOLDER = "cache-origins"
_MAX_ENCODERS = 4


@dataclass(frozen=True, slots=True)
class CacheOrigin:
    """What a cached file shows: a camera under certain masks, and the events that may appear in it."""

    camera: str
    masks_tag: str
    event_ids: tuple[int, ...]


_ORIGINS = TypeAdapter(list[CacheOrigin])


class ClipCache:
    """Caches files with a record of their origins, so that deleting an event or changing a mask evicts them.

    The record is written before the file. A file that has no record is removed.
    """

    def __init__(self, media: MediaFolder) -> None:
        self._data, self._registry = media.data, CameraRegistry(media.data)
        self._folder, self._records = media.data / "cache", media.data / ORIGINS_FOLDER
        self._encoders = threading.Semaphore(_MAX_ENCODERS)
        # One lock for each file, because a browser requests the same clip several times at once.
        self._file_locks, self._lock = WeakValueDictionary[Path, threading.Semaphore](), threading.Lock()
        self._checked_masks: dict[str, str] = {}

    def get(
        self, key: object, suffix: str, make: Callable[[Path], object], origins: Sequence[CacheOrigin]
    ) -> Path:
        """Returns the cached file, calling `make` with a temporary path to write it if it is missing.

        The repr of `key` is the cache key, so it must hold everything that the content depends on.
        """
        path = self.path(key, suffix)
        try:
            if not (path.exists() and self._record_of(path).exists()):
                with self._lock:
                    file_lock = self._file_locks.setdefault(path, threading.Semaphore())
                with file_lock, self._encoders:
                    self._make(path, make, origins)
        except OSError as error:
            raise StoreError(f"cannot write to {self._folder}: {error.strerror}") from error
        return self.touch(path)

    def path(self, key: object, suffix: str) -> Path:
        return self._folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}{suffix}"

    def touch(self, path: Path) -> Path:
        """Marks a file as just used."""
        try:
            # The modification time stays, because a browser's later ranges are matched against it.
            os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
        except FileNotFoundError:
            raise NotFound("that footage has just been deleted or masked: ask for it again") from None
        except OSError as error:
            raise StoreError(f"cannot write to {self._folder}: {error.strerror}") from error
        return path

    def origins(self, path: Path) -> list[CacheOrigin] | None:
        """Returns a file's origins, or None if it has no readable record."""
        try:
            return _ORIGINS.validate_json(self._record_of(path).read_bytes())
        except (OSError, ValidationError) as error:
            log.debug("%s has no record of its origins: %s", path, error)
            return None

    def remove(self, path: Path) -> None:
        try:
            path.unlink(missing_ok=True)
            self._record_of(path).unlink(missing_ok=True)
        except OSError as error:
            raise StoreError(f"cannot delete {path}: {error.strerror}") from error

    def remove_if(self, is_stale: Callable[[CacheOrigin], bool]) -> None:
        """Removes the files that have a stale origin, including any that are still being made."""
        for path in map(self._folder.joinpath, _names(self._folder) | _names(self._records)):
            if (origins := self.origins(path)) is None or any(map(is_stale, origins)):
                self.remove(path)

    def trim(self) -> None:
        """Removes files that are idle, over the size limit, made under other masks, or left by a kill."""
        remove_dead_drafts(self._folder)
        remove_dead_drafts(self._data)
        self._remove_outdated_masks()
        self._enforce_bounds()

    def _make(self, path: Path, make: Callable[[Path], object], origins: Sequence[CacheOrigin]) -> None:
        for folder in (self._folder, self._records):
            folder.mkdir(mode=0o700, exist_ok=True)
        if not (record := self._record_of(path)).exists() or not path.exists():
            with atomic_write(record, sync=False) as draft:  # `remove_if` may read it at any moment.
                draft.write_bytes(_ORIGINS.dump_json(list(origins)))
        if not path.exists():
            try:
                with atomic_write(path, sync=False) as draft:
                    make(draft)
            except BaseException:
                self.remove(path)
                raise
            self._enforce_bounds()

    def _enforce_bounds(self) -> None:
        names, records, files = _names(self._folder), _names(self._records), []
        for name in names - records:
            self.remove(self._folder / name)
        for name in records:
            with suppress(FileNotFoundError):  # Another thread is trimming too.
                found = (self._folder / name if name in names else self._records / name).stat()
                idle_s = time.time() - max(found.st_atime, found.st_mtime)
                if name in names or idle_s > MAX_IDLE_S:  # A new record without a file is still being made.
                    files.append((idle_s, found.st_size, self._folder / name))
        total_bytes = 0
        for idle_s, size_bytes, path in sorted(files):
            total_bytes += size_bytes
            if idle_s > MAX_IDLE_S or (total_bytes > MAX_BYTES and idle_s > IN_USE_S):
                self.remove(path)

    def _remove_outdated_masks(self) -> None:
        """Removes the files made under old masks. Any process can change masks, so this polls for changes."""
        try:
            masks = {camera.key: masks_tag(camera.layout.privacy) for camera in self._registry.cameras()}
        except CameraConfigError as error:
            log.debug("The cache's masks are not checked, and nothing is served from it: %s", error)
            return
        if masks != self._checked_masks:
            self.remove_if(lambda each: masks.get(camera_key(each.camera), each.masks_tag) != each.masks_tag)
            self._checked_masks = masks

    def _record_of(self, path: Path) -> Path:
        return self._records / path.name


def _names(folder: Path) -> set[str]:
    """Lists a folder's files, without the hidden draft folders."""
    return {path.name for path in folder.glob("[!.]*")}
