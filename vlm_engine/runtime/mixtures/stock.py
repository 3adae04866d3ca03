"""The files that a model's experts are read from: its own, or a quantized copy that is made once."""

import logging
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np

from vlm_engine import scheduler
from vlm_engine.experts.disk import ALIGNMENT, Disk
from vlm_engine.experts.layout import PROJECTIONS, Layout, Part, Shard, find_layout
from vlm_engine.hub.checkpoint import Checkpoint
from vlm_engine.runtime.mixtures.wiring import Mixture, Quantization

log = logging.getLogger(__name__)

DTYPES = {"U8": mx.uint8, "U32": mx.uint32, "F16": mx.float16, "BF16": mx.bfloat16, "F32": mx.float32}

_FORMAT = 1  # Raise this when what is stored changes.
_FILE = "experts.bin"


@dataclass(frozen=True)
class Stock:
    layout: Layout
    quantization: Quantization | None


def take_stock(checkpoint: Checkpoint, mixture: Mixture, bits: int | None, *, for_kernels: bool) -> Stock:
    """`bits` are for experts that are not quantized. With none, they are read as they are."""
    own = find_layout(checkpoint.folder, len(mixture.layers), mixture.count, mixture.shapes)
    if mixture.quantization or not bits:
        return Stock(own, mixture.quantization)
    # Each is rounded just as it would be if it were resident on the same path.
    stored = own.parts[0].dtype
    working, kept = ("F32", "F16") if for_kernels else ("BF16" if stored == "F32" else stored,) * 2
    quantization = Quantization(bits, 32 if any(width % 64 for width in mixture.widths) else 64)
    parts = _quantized_parts(own, quantization, kept)

    def convert(folder: Path) -> None:
        log.warning("Quantizing the experts of %s to %d bits. This happens once.", checkpoint.name, bits)
        _convert(own, parts, quantization, DTYPES[working], folder / _FILE)

    layout = checkpoint.derive(
        f"experts{bits}", [_FORMAT, working, ALIGNMENT], convert, lambda at: _records(own, parts, at / _FILE)
    )
    return Stock(layout, quantization)


def _quantized_parts(own: Layout, quantization: Quantization, numbers: str) -> tuple[Part, ...]:
    shapes, parts = {part.name: part.shape for part in own.parts}, []
    for name in PROJECTIONS:
        outputs, inputs = shapes[f"{name}.weight"]
        parts.append(Part(f"{name}.weight", "U32", (outputs, inputs * quantization.bits // 32)))
        parts += [
            Part(f"{name}.{kind}", numbers, (outputs, inputs // quantization.group))
            for kind in ("scales", "biases")
        ]
    return tuple(parts)


def _record_bytes(parts: tuple[Part, ...]) -> int:
    """An expert's parts lie together and start on a boundary, so that it takes one direct read."""
    return -(-sum(part.nbytes for part in parts) // ALIGNMENT) * ALIGNMENT


def _records(own: Layout, parts: tuple[Part, ...], file: Path) -> Layout:
    shard, starts = Shard.of(file), np.arange(own.layers * own.count) * _record_bytes(parts)
    if shard.size != len(starts) * _record_bytes(parts):
        raise ValueError(f"{file.name} is cut short")
    offsets = starts.reshape(own.layers, own.count, 1) + np.cumsum([0, *(part.nbytes for part in parts[:-1])])
    return Layout(parts, (shard,), np.stack([np.zeros_like(offsets), offsets], axis=-1))


def _convert(own: Layout, parts: tuple[Part, ...], to: Quantization, working: mx.Dtype, file: Path) -> None:
    """One expert at a time is in memory, however large the shards are."""
    disk, buffers = Disk(own, is_direct=False), [np.empty(part.nbytes, np.uint8) for part in own.parts]
    sources = {part.name: (part, buffer) for part, buffer in zip(own.parts, buffers, strict=True)}
    with file.open("wb") as out:
        for layer, expert in np.ndindex(own.layers, own.count):
            scheduler.give_way()
            disk.read(layer, expert, buffers)
            arrays: list[mx.array] = []
            for part, buffer in (sources[f"{name}.weight"] for name in PROJECTIONS):
                weight = mx.array(buffer).view(DTYPES[part.dtype]).reshape(part.shape)
                arrays += mx.quantize(weight.astype(working), to.group, to.bits)
            for array, part in zip(arrays, parts, strict=True):
                out.write(np.asarray(array.astype(DTYPES[part.dtype]).view(mx.uint8)).data)
            out.write(bytes(-out.tell() % ALIGNMENT))
