"""Where each tensor of a checkpoint lies, from the headers of its safetensors files. No weight is read."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_MOST_HEADER_BYTES = 100 * 10**6  # The format's own limit.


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
    try:
        indexed = set(
            json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"].values()
        )
    except (OSError, ValueError, LookupError):
        return present
    return [each for each in present if each.name in indexed] or present


def tensors_in(file: Path) -> Iterator[Tensor]:
    """Raises `OSError`, or `ValueError` for a file of another kind or one that is cut short."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if not 0 < length <= min(_MOST_HEADER_BYTES, size):
            raise ValueError(f"{file.name} is not a safetensors file")
        header = json.loads(stream.read(length))
    for name, entry in header.items():
        if name != "__metadata__":
            start, stop = (8 + length + int(each) for each in entry["data_offsets"])
            if not 8 + length <= start <= stop <= size:
                raise ValueError(f"{file.name} is cut short, at {size:,} bytes")
            yield Tensor(name, str(entry["dtype"]), tuple(map(int, entry["shape"])), file, start, stop)
