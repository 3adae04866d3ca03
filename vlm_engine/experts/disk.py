"""Reads one expert from its files, past the page cache. Any thread may call it."""

import errno
import fcntl
import logging
import mmap
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vlm_engine.errors import WeightsLost
from vlm_engine.experts.layout import Layout, Shard

log = logging.getLogger(__name__)

Bytes = NDArray[np.uint8]

ALIGNMENT = max(4096, mmap.PAGESIZE)
"""A direct read starts and ends on such a boundary, in the file and in memory."""


def aligned_bytes(size: int) -> Bytes:
    """They take no memory until they are written."""
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)


def refusal(path: Path) -> str | None:
    """Why this file cannot be read past the page cache, if it cannot."""
    try:
        with opened(path, is_direct=True) as descriptor:
            os.preadv(descriptor, [aligned_bytes(ALIGNMENT).data], 0)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY):
            raise
        return f"the file system of {path.parent} refuses direct reads"
    return None


class Disk:
    def __init__(self, layout: Layout, *, is_direct: bool) -> None:
        """Direct reads keep the system from caching the experts again, in memory that no plan counts."""
        self.layout = layout
        with _explained(layout.shards[0]):
            self._was_refused = is_direct and (why := refusal(layout.shards[0].path)) is not None
        if self._was_refused:
            log.warning("Experts pass through the page cache, which takes more memory: %s", why)
        self.is_direct = is_direct and not self._was_refused
        self._own = threading.local()

    def read(self, layer: int, expert: int, targets: Sequence[Bytes]) -> None:
        """Fills a target for each part, or raises `WeightsLost`. No file stays open, so a disk can leave."""
        for index, runs in _runs(self.layout.places[layer, expert].tolist(), targets).items():
            shard = self.layout.shards[index]
            with _explained(shard), opened(shard.path, is_direct=self.is_direct) as descriptor:
                for offset, buffers in runs:
                    self._read_run(descriptor, offset, buffers)
                after = os.fstat(descriptor)
                if (after.st_size, after.st_mtime_ns) != (shard.size, shard.changed_ns):
                    raise OSError("it has changed since the model was loaded")

    def _read_run(self, descriptor: int, offset: int, buffers: list[Bytes]) -> None:
        size = sum(each.size for each in buffers)
        bounds = [offset, *(number for each in buffers for number in (each.ctypes.data, each.size))]
        if not self.is_direct or not any(each % ALIGNMENT for each in bounds):
            _fill(descriptor, offset, buffers, size)
            if self._was_refused and sys.platform == "linux":
                os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)
            return
        # Safetensors puts tensors at any offset, so the blocks around them are read, and copied from.
        if not hasattr(self._own, "blocks"):
            self._own.blocks = aligned_bytes(self.layout.expert_bytes + 2 * ALIGNMENT)
        start = offset % ALIGNMENT
        blocks = self._own.blocks[: -(-(start + size) // ALIGNMENT) * ALIGNMENT]
        _fill(descriptor, offset - start, [blocks], start + size)
        for buffer in buffers:
            buffer[:] = blocks[start : start + buffer.size]
            start += buffer.size


def _runs(places: list[list[int]], targets: Sequence[Bytes]) -> dict[int, list[tuple[int, list[Bytes]]]]:
    """For each shard, its stretches to read. Parts that follow each other take one call."""
    runs: dict[int, list[tuple[int, list[Bytes]]]] = {}
    end = None
    for (shard, offset), target in sorted(zip(places, targets, strict=True), key=lambda pair: pair[0]):
        if (shard, offset) == end:
            runs[shard][-1][1].append(target)
        else:
            runs.setdefault(shard, []).append((offset, [target]))
        end = shard, offset + target.size
    return runs


def _fill(descriptor: int, offset: int, buffers: list[Bytes], least: int) -> None:
    """A file gives less than it was asked for only at its end, or before an error."""
    if (got := os.preadv(descriptor, [each.data for each in buffers], offset)) < least:
        raise OSError(f"a read at byte {offset:,} gave {got:,} bytes of {least:,}")


@contextmanager
def opened(path: Path, *, is_direct: bool) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | (getattr(os, "O_DIRECT", 0) if is_direct else 0))
    try:
        if sys.platform == "darwin" and is_direct:
            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _explained(shard: Shard) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WeightsLost(f"Cannot read experts from {shard.path}: {error.strerror or error}") from error
