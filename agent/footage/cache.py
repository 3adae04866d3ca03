"""Clips and pictures that are made on demand, kept for a while within a bound."""

import hashlib
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from agent.errors import StoreError
from agent.store.media import Media

MAX_BYTES = 512 * 2**20
MAX_IDLE_S = 3600.0
IN_USE_S = 10.0
"""A file that was asked for this lately may be about to be opened."""
_MOST_ENCODERS = 4


class ClipCache:
    def __init__(self, media: Media) -> None:
        self._folder = media.data / "cache"
        self._encoders = threading.Semaphore(_MOST_ENCODERS)
        # A browser asks for one clip several times at once.
        self._turns, self._finding = WeakValueDictionary[Path, threading.Semaphore](), threading.Lock()

    def get(self, recipe: object, suffix: str, make: Callable[[Path], object]) -> Path:
        """`recipe`'s repr must hold all that the content depends on. `make` writes whole or not at all."""
        digest = hashlib.sha256(repr(recipe).encode())
        path = self._folder / f"{digest.hexdigest()[:32]}{suffix}"
        try:
            if not path.exists():
                with self._finding:
                    turn = self._turns.setdefault(path, threading.Semaphore())
                with turn, self._encoders:
                    self._folder.mkdir(mode=0o700, exist_ok=True)
                    if not path.exists():
                        make(path)
                        self.trim()
            # The modification time stays, because a browser's later ranges are matched against it.
            os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
        except OSError as error:
            raise StoreError(f"cannot write to {self._folder}: {error.strerror}") from error
        return path

    def trim(self) -> None:
        files = []
        for path in self._folder.glob("*"):
            with suppress(FileNotFoundError):  # Another thread is trimming too, or has finished a draft.
                found = path.stat()
                files.append((time.time() - max(found.st_atime, found.st_mtime), found.st_size, path))
        total_bytes = 0
        for idle_s, size_bytes, path in sorted(files):
            total_bytes += size_bytes
            if idle_s > MAX_IDLE_S or (total_bytes > MAX_BYTES and idle_s > IN_USE_S):
                path.unlink(missing_ok=True)
