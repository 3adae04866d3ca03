"""Where each tensor of a checkpoint lies, from the headers of its safetensors files. No weight is read."""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

_MOST_HEADER_BYTES = 100 * 10**6  # The format's own limit.
_NUMBERED_SHARD = re.compile(r"(.+)-\d{5}-of-(\d{5})\.safetensors")


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    file: Path
    start: int
    stop: int


def shards_of(folder: Path) -> list[Path]:
    """Those that mlx-vlm would load: the index's, or else all but what macOS leaves on a foreign disk."""
    present = sorted(
        each for each in folder.glob("[!.]*.safetensors") if each.name != "consolidated.safetensors"
    )
    indexed = _indexed_shards(folder)
    return [each for each in present if each.name in indexed] or present


def missing_shard(folder: Path) -> str | None:
    """The name of a shard that the model needs and the folder lacks.

    A converted model often keeps the index of its original. mlx-vlm ignores an index that it cannot read or
    that names no file that is there, so then the shards' own numbers tell how many there should be.
    """
    present, needed = {each.name for each in shards_of(folder)}, _indexed_shards(folder)
    if needed.isdisjoint(present):
        numbered = filter(None, map(_NUMBERED_SHARD.fullmatch, present))
        needed = {
            f"{name[1]}-{number:05}-of-{name[2]}.safetensors"
            for name in numbered
            for number in range(1, int(name[2]) + 1)
        }
        if len(needed) <= len(present):  # Some are numbered from zero.
            return None
    return min((name for name in needed if not (folder / name).is_file()), default=None)


def _indexed_shards(folder: Path) -> set[str]:
    try:
        index = json.loads((folder / "model.safetensors.index.json").read_bytes())
        return set(map(str, index["weight_map"].values()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return set()


def tensors_in(file: Path) -> list[Tensor]:
    """Raises `OSError`, or `ValueError` for a file of another kind, a damaged header or a file cut short."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if not 0 < length <= min(_MOST_HEADER_BYTES, size):
            raise ValueError(f"{file.name} is not a safetensors file")
        header = stream.read(length)
    try:
        entries = json.loads(header).items()
        tensors = [
            _tensor(name, entry, file, 8 + length) for name, entry in entries if name != "__metadata__"
        ]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"the header of {file.name} cannot be read ({error})") from error
    if any(tensor.stop > size for tensor in tensors):
        raise ValueError(f"{file.name} is cut short, at {size:,} bytes")
    return tensors


def _tensor(name: str, entry: dict[str, Any], file: Path, data_start: int) -> Tensor:
    dtype, shape = str(entry["dtype"]), tuple(map(int, entry["shape"]))
    start, stop = map(int, entry["data_offsets"])
    width = re.search(r"\d+", dtype)  # Every type but BOOL names its bits.
    if start < 0 or 8 * (stop - start) != math.prod(shape) * (int(width[0]) if width else 8):
        raise ValueError(f"the bytes of {name} do not fit its shape")
    return Tensor(name, dtype, shape, file, data_start + start, data_start + stop)
