"""Puts a model's experts into slots for the CPU kernels."""

from dataclasses import replace

import numpy as np

from metal.cpu.experts import Experts
from metal.cpu.kernels import Kernels
from metal.cpu.weights import BITS, GROUPS, Matrix
from vlm_engine import scheduler
from vlm_engine.experts.cache import ExpertCache, slots_within
from vlm_engine.experts.disk import Disk, aligned_bytes
from vlm_engine.experts.layout import PROJECTIONS
from vlm_engine.hub.checkpoint import Checkpoint
from vlm_engine.options import CPU_WEIGHT_BITS, Options
from vlm_engine.runtime.mixtures.stock import take_stock
from vlm_engine.runtime.mixtures.wiring import Mixture

_DTYPES = {"U32": np.uint32, "F16": np.float16, "BF16": np.uint16, "F32": np.float32}


def find_obstacle(mixture: Mixture) -> str | None:
    if (kind := mixture.quantization) and (
        kind.mode != "affine" or kind.bits not in BITS or kind.group not in GROUPS
    ):
        return f"its experts are {kind.bits}-bit {kind.mode} in groups of {kind.group}"
    if any(width % min(GROUPS) for width in mixture.widths):
        return f"the widths of its experts are no multiples of {min(GROUPS)}"
    return None


def open_experts(
    checkpoint: Checkpoint, mixture: Mixture, kernels: Kernels, options: Options, gain: float = 1
) -> tuple[Experts, ExpertCache | None]:
    """Streamed if the options bound their cache, and otherwise all read now. `gain` scales their outputs."""
    stock = take_stock(checkpoint, mixture, options.weight_bits or CPU_WEIGHT_BITS, for_kernels=True)
    layout, bound = stock.layout, options.expert_cache_bytes
    assert stock.quantization
    slots = slots_within(layout, bound) if bound else layout.layers * layout.count
    arrays = [aligned_bytes(slots * part.nbytes).reshape(slots, -1) for part in layout.parts]
    disk = Disk(layout, is_direct=bool(bound))
    cache = ExpertCache(disk, arrays) if bound else None
    if cache is None:
        for slot in range(slots):
            scheduler.give_way()
            disk.read(*divmod(slot, layout.count), [array[slot] for array in arrays])
    typed = {
        part.name: array.view(_DTYPES[part.dtype]).reshape(-1, part.shape[1])
        for part, array in zip(layout.parts, arrays, strict=True)
    }
    gate, up, down = (
        Matrix(
            typed[f"{name}.weight"], typed[f"{name}.scales"], typed[f"{name}.biases"], stock.quantization.bits
        )
        for name in PROJECTIONS
    )
    shape, stacked = (layout.layers, layout.count, mixture.active), (gate, up, replace(down, gain=gain))
    return Experts(kernels, stacked, shape, cache, uses_gelu=mixture.wiring.uses_gelu), cache
