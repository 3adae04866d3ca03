"""Finds each expert's bytes in a checkpoint, and reads them past the page cache."""

from __future__ import annotations

import errno
import fcntl
import logging
import math
import mmap
import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from metal.cpu.weights import Bytes
from vlm_engine.errors import ModelError, WeightsLost
from vlm_engine.hub.files import TensorInfo, list_shards, list_tensors

log = logging.getLogger(__name__)

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
ITEM_BYTES = {"U8": 1, "U32": 4, "F16": 2, "BF16": 2, "F32": 4}

_TENSOR_NAME = re.compile(
    r"(?!.*(?:mtp|vision|visual|audio))(?:.*\.)?layers\.(?P<layer>\d+)\."
    r"(?:.*\.)?(?:switch_mlp|switch_glu|experts|block_sparse_moe)\.(?:(?P<expert>\d+)\.)?"
    r"(?P<matrix>(?:gate|up|down|gate_up)_proj|(?:input|output)_linear)(?:[._](?P<kind>\w+))?"
)
_FUSED = {"gate_up_proj": PROJECTIONS[:2], "input_linear": PROJECTIONS[:2], "output_linear": PROJECTIONS[2:]}

ALIGNMENT = max(4096, mmap.PAGESIZE)
"""A direct read starts and ends on such a boundary, in the file and in memory."""


class ExpertPart(NamedTuple):
    """One of the arrays of an expert, such as "up_proj.scales"."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return ITEM_BYTES[self.dtype] * math.prod(self.shape)


class Shard(NamedTuple):
    """A weights file as it was when it was indexed. Offsets into any other version of it would be wrong."""

    path: Path
    size: int
    changed_ns: int

    @classmethod
    def of(cls, path: Path) -> Shard:
        found = path.stat()
        return cls(path, found.st_size, found.st_mtime_ns)


@dataclass(frozen=True)
class ExpertLayout:
    """Where each part of each expert is stored."""

    parts: tuple[ExpertPart, ...]
    shards: tuple[Shard, ...]
    locations: NDArray[np.int64]
    """[layers, experts, parts, 2]: the index of a shard, and an offset into it."""

    @property
    def layers(self) -> int:
        return len(self.locations)

    @property
    def count(self) -> int:
        """The number of experts in each layer."""
        return int(self.locations.shape[1])

    @property
    def expert_bytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


def find_layout(folder: Path, layers: int, count: int, shapes: Mapping[str, tuple[int, ...]]) -> ExpertLayout:
    """Indexes the experts of a checkpoint, however it names and groups them.

    `shapes` has the shape of each part of one expert, as the network expects it.
    """
    names, dtypes = list(shapes), dict[str, str]()
    locations = np.full((layers, count, len(names), 2), -1, np.int64)
    try:
        shards = tuple(map(Shard.of, list_shards(folder)))
        for index, shard in enumerate(shards):
            for tensor in list_tensors(shard.path):
                for layer, expert, name, offset in _split_tensor(tensor, layers, count, shapes):
                    if dtypes.setdefault(name, tensor.dtype) != tensor.dtype:
                        raise ValueError(
                            f"{tensor.name} has another type than the same part of other experts"
                        )
                    if locations[layer, expert, names.index(name), 0] >= 0:
                        raise ValueError(f"{tensor.name} is in two of its files")
                    locations[layer, expert, names.index(name)] = index, offset
        if (locations < 0).any():
            layer, expert, part, _ = np.argwhere(locations < 0)[0]
            raise ValueError(f"no tensor holds {names[part]} of expert {expert} in layer {layer}")
    except (OSError, ValueError, LookupError) as error:
        raise ModelError(f"Cannot find the experts in {folder}: {error}") from error
    return ExpertLayout(
        tuple(ExpertPart(name, dtypes[name], shapes[name]) for name in names), shards, locations
    )


def _split_tensor(
    tensor: TensorInfo, layers: int, count: int, shapes: Mapping[str, tuple[int, ...]]
) -> Iterator[tuple[int, int, str, int]]:
    """Yields the layer, expert, part and offset of all that a tensor holds.

    A fused matrix has the gate's rows first.
    """
    found = _TENSOR_NAME.fullmatch(tensor.name)
    if not found or (layer := int(found["layer"])) >= layers:
        return
    names = [f"{each}.{found['kind'] or 'weight'}" for each in _FUSED.get(found["matrix"], [found["matrix"]])]
    experts = [int(found["expert"])] if found["expert"] else range(count)
    if names[0] not in shapes or tensor.dtype not in ITEM_BYTES:
        raise ValueError(f"{tensor.name}, of type {tensor.dtype}, is of a kind that cannot be streamed")
    (rows, *rest), size = shapes[names[0]], ExpertPart(names[0], tensor.dtype, shapes[names[0]]).nbytes
    expected = (*(() if found["expert"] else (count,)), len(names) * rows, *rest)
    if tensor.shape != expected or tensor.stop - tensor.start != len(experts) * len(names) * size:
        raise ValueError(f"{tensor.name} has the shape {tensor.shape}, and not {expected}")
    for position, (expert, name) in enumerate((expert, name) for expert in experts for name in names):
        yield layer, expert, name, tensor.start + position * size


def aligned_bytes(size: int) -> Bytes:
    """Allocates a page-aligned buffer, which takes no memory until it is written."""
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)


def why_no_direct_reads(path: Path) -> str | None:
    """Returns why this file cannot be read past the page cache, or None if it can."""
    try:
        with open_descriptor(path, is_direct=True) as descriptor:
            os.preadv(descriptor, [aligned_bytes(ALIGNMENT).data], 0)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY):
            raise
        return f"the file system of {path.parent} refuses direct reads"
    return None


class ExpertReader:
    """Reads experts from their files. Any thread may call it."""

    def __init__(self, layout: ExpertLayout, *, is_direct: bool) -> None:
        """Direct reads keep the system from caching the experts again, in memory that no plan counts."""
        self.layout = layout
        with _as_weights_lost(layout.shards[0]):
            self._was_refused = is_direct and (why := why_no_direct_reads(layout.shards[0].path)) is not None
        if self._was_refused:
            log.warning("Experts pass through the page cache, which takes more memory: %s", why)
        self.is_direct = is_direct and not self._was_refused
        self._thread_local = threading.local()

    def read(self, layer: int, expert: int, targets: Sequence[Bytes]) -> None:
        """Reads each part of an expert into its target, or raises `WeightsLost`.

        No file stays open, so the disk can be unmounted.
        """
        for index, runs in _contiguous_runs(self.layout.locations[layer, expert].tolist(), targets).items():
            shard = self.layout.shards[index]
            with _as_weights_lost(shard), open_descriptor(shard.path, is_direct=self.is_direct) as descriptor:
                for offset, buffers in runs:
                    self._read_run(descriptor, offset, buffers)
                after = os.fstat(descriptor)
                if (after.st_size, after.st_mtime_ns) != (shard.size, shard.changed_ns):
                    raise OSError("it has changed since the model was loaded")

    def _read_run(self, descriptor: int, offset: int, buffers: list[Bytes]) -> None:
        size = sum(each.size for each in buffers)
        bounds = [offset, *(number for each in buffers for number in (each.ctypes.data, each.size))]
        if not self.is_direct or not any(each % ALIGNMENT for each in bounds):
            _read_into(descriptor, offset, buffers, size)
            if self._was_refused and sys.platform == "linux":
                os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)
            return
        # Safetensors puts tensors at any offset, so the blocks around them are read, and copied from.
        if not hasattr(self._thread_local, "blocks"):
            self._thread_local.blocks = aligned_bytes(self.layout.expert_bytes + 2 * ALIGNMENT)
        start = offset % ALIGNMENT
        blocks = self._thread_local.blocks[: -(-(start + size) // ALIGNMENT) * ALIGNMENT]
        _read_into(descriptor, offset - start, [blocks], start + size)
        for buffer in buffers:
            buffer[:] = blocks[start : start + buffer.size]
            start += buffer.size


def _contiguous_runs(
    locations: list[list[int]], targets: Sequence[Bytes]
) -> dict[int, list[tuple[int, list[Bytes]]]]:
    """Groups the reads by shard, joining parts that follow each other so that they take one call."""
    runs: dict[int, list[tuple[int, list[Bytes]]]] = {}
    end = None
    for (shard, offset), target in sorted(zip(locations, targets, strict=True), key=lambda pair: pair[0]):
        if (shard, offset) == end:
            runs[shard][-1][1].append(target)
        else:
            runs.setdefault(shard, []).append((offset, [target]))
        end = shard, offset + target.size
    return runs


def _read_into(descriptor: int, offset: int, buffers: list[Bytes], min_bytes: int) -> None:
    """Raises if the read is short, which happens only at the end of a file or before an error."""
    if (got := os.preadv(descriptor, [each.data for each in buffers], offset)) < min_bytes:
        raise OSError(f"a read at byte {offset:,} gave {got:,} bytes of {min_bytes:,}")


@contextmanager
def open_descriptor(path: Path, *, is_direct: bool) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | (getattr(os, "O_DIRECT", 0) if is_direct else 0))
    try:
        if sys.platform == "darwin" and is_direct:
            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _as_weights_lost(shard: Shard) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WeightsLost(f"Cannot read experts from {shard.path}: {error.strerror or error}") from error
