"""Remembers on disk what a graph gave for a text."""

import hashlib
import logging
import os
import uuid
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

log = logging.getLogger(__name__)

_MAX_VECTORS = 4096


class VectorCache:
    """One small file for each text. Past the bound, the oldest go, and those of older versions with them."""

    def __init__(self, folder: Path, version: str, width: int) -> None:
        self._folder, self._version, self._width = folder, version, width

    def get(self, text: str) -> NDArray[np.float32] | None:
        try:
            stored = self._path(text).read_bytes()
        except OSError as error:
            log.debug("No stored vector: %s", error)
            return None
        vector = stored[: self._width * np.float32().nbytes]
        return np.frombuffer(vector, np.float32) if vector and stored == _with_checksum(vector) else None

    def put(self, text: str, vector: NDArray[np.float32]) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            draft = self._folder / f"{uuid.uuid4().hex}.draft"
            draft.write_bytes(_with_checksum(vector.tobytes()))
            draft.replace(self._path(text))
            files = list(self._folder.iterdir())
            if len(files) > _MAX_VECTORS:
                for file in sorted(files, key=os.path.getmtime)[: len(files) // 2]:
                    file.unlink(missing_ok=True)
        except OSError as error:
            log.warning(
                "Cannot keep a text's vector in %s, so it will be computed again: %s", self._folder, error
            )

    def _path(self, text: str) -> Path:
        return self._folder / hashlib.sha256(f"{self._version} {text!a}".encode()).hexdigest()


def _with_checksum(data: bytes) -> bytes:
    return data + b"%08x" % zlib.crc32(data)
