"""Named arrays in one file, written one at a time and read in one piece or mapped.

Safetensors would need every array in memory at once to write, and does not align them to cache lines.
"""

import json
import math
import mmap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]

_ALIGNMENT = 64


def write_arrays(folder: Path, arrays: Iterable[tuple[str, NDArray[Any]]]) -> None:
    index = {}
    with (folder / "arrays.bin").open("wb") as file:
        for name, array in arrays:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            index[name] = array.dtype.str, array.shape, file.tell()
            file.write(np.ascontiguousarray(array).data)
    (folder / "index.json").write_text(json.dumps(index))


def read_arrays(folder: Path, *, is_mapped: bool) -> Arrays:
    """Raises OSError or ValueError if a file is missing or cut short."""
    index = json.loads((folder / "index.json").read_bytes())
    with (folder / "arrays.bin").open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if not is_mapped:
            memory = mmap.mmap(-1, len(memory), mmap.MAP_PRIVATE)
            if file.readinto(memory) != len(memory):
                raise OSError(f"{file.name} is cut short")
    return {
        name: np.frombuffer(memory, dtype, math.prod(shape), offset).reshape(shape)
        for name, (dtype, shape, offset) in index.items()
    }
