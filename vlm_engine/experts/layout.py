"""Where the bytes of each expert lie, however a checkpoint names and groups them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlm_engine.errors import ModelError
from vlm_engine.hub.tensors import Tensor, shards_of, tensors_in

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
ITEM_BYTES = {"U8": 1, "U32": 4, "F16": 2, "BF16": 2, "F32": 4}

_NAME = re.compile(
    r"(?!.*(?:mtp|vision|visual|audio))(?:.*\.)?layers\.(?P<layer>\d+)\."
    r"(?:.*\.)?(?:switch_mlp|switch_glu|experts|block_sparse_moe)\.(?:(?P<expert>\d+)\.)?"
    r"(?P<matrix>(?:gate|up|down|gate_up)_proj|(?:input|output)_linear)(?:[._](?P<kind>\w+))?"
)
_HOLDS = {"gate_up_proj": PROJECTIONS[:2], "input_linear": PROJECTIONS[:2], "output_linear": PROJECTIONS[2:]}


class Part(NamedTuple):
    """One of the arrays of an expert, such as "up_proj.scales"."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return ITEM_BYTES[self.dtype] * math.prod(self.shape)


class Shard(NamedTuple):
    """A file as it was when it was indexed. Offsets into any other version of it would give wrong numbers."""

    path: Path
    size: int
    changed_ns: int

    @classmethod
    def of(cls, path: Path) -> Shard:
        found = path.stat()
        return cls(path, found.st_size, found.st_mtime_ns)


@dataclass(frozen=True)
class Layout:
    parts: tuple[Part, ...]
    shards: tuple[Shard, ...]
    places: NDArray[np.int64]
    """[layers, experts, parts, 2]: the index of a shard, and an offset into it."""

    @property
    def layers(self) -> int:
        return len(self.places)

    @property
    def count(self) -> int:
        """In each layer."""
        return int(self.places.shape[1])

    @property
    def expert_bytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


def find_layout(folder: Path, layers: int, count: int, shapes: Mapping[str, tuple[int, ...]]) -> Layout:
    """`shapes` has each part of one expert, as the network expects it."""
    names, dtypes = list(shapes), dict[str, str]()
    places = np.full((layers, count, len(names), 2), -1, np.int64)
    try:
        shards = tuple(map(Shard.of, shards_of(folder)))
        for index, shard in enumerate(shards):
            for tensor in tensors_in(shard.path):
                for layer, expert, name, offset in _pieces(tensor, layers, count, shapes):
                    if dtypes.setdefault(name, tensor.dtype) != tensor.dtype:
                        raise ValueError(f"{tensor.name} is of another type than its fellows")
                    if places[layer, expert, names.index(name), 0] >= 0:
                        raise ValueError(f"{tensor.name} is in two of its files")
                    places[layer, expert, names.index(name)] = index, offset
        if (places < 0).any():
            layer, expert, part, _ = np.argwhere(places < 0)[0]
            raise ValueError(f"no tensor holds {names[part]} of expert {expert} in layer {layer}")
    except (OSError, ValueError, LookupError) as error:
        raise ModelError(f"Cannot find the experts in {folder}: {error}") from error
    return Layout(tuple(Part(name, dtypes[name], shapes[name]) for name in names), shards, places)


def _pieces(
    tensor: Tensor, layers: int, count: int, shapes: Mapping[str, tuple[int, ...]]
) -> Iterator[tuple[int, int, str, int]]:
    """The layer, expert, part and offset of all that it holds. A fused matrix has the gate's rows first."""
    found = _NAME.fullmatch(tensor.name)
    if not found or (layer := int(found["layer"])) >= layers:
        return
    names = [f"{each}.{found['kind'] or 'weight'}" for each in _HOLDS.get(found["matrix"], [found["matrix"]])]
    experts = [int(found["expert"])] if found["expert"] else range(count)
    if names[0] not in shapes or tensor.dtype not in ITEM_BYTES:
        raise ValueError(f"{tensor.name}, of type {tensor.dtype}, is of a kind that cannot be streamed")
    (rows, *rest), size = shapes[names[0]], Part(names[0], tensor.dtype, shapes[names[0]]).nbytes
    expected = (*(() if found["expert"] else (count,)), len(names) * rows, *rest)
    if tensor.shape != expected or tensor.stop - tensor.start != len(experts) * len(names) * size:
        raise ValueError(f"{tensor.name} has the shape {tensor.shape}, and not {expected}")
    for place, (expert, name) in enumerate((expert, name) for expert in experts for name in names):
        yield layer, expert, name, tensor.start + place * size
