"""A checkpoint's weights as the CPU kernels want them: converted once into the cache, then mapped."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx_vlm.utils import load_model
from numpy.typing import NDArray

from metal.cpu.weights import BITS, GROUPS, Layer, Matrix, Mlp, Norm
from vlm_engine import scheduler
from vlm_engine.hub.checkpoint import Checkpoint
from vlm_engine.options import CPU_WEIGHT_BITS, Options
from vlm_engine.runtime.cpu.array_file import Arrays, read_arrays, write_arrays
from vlm_engine.runtime.modules import module_at

_FORMAT = 1  # Raise this when what is stored changes.
_SLICE_ROWS = 8192
_ROUTERS = (".router.layer", ".router.proj", ".mlp.gate", ".shared_expert_gate")
"""They are small, and an error there changes which experts run, so they get 8 bits."""


@dataclass(frozen=True)
class QuantizedWeights:
    """Weights by the path of their mlx-vlm module."""

    arrays: Arrays

    def matrix(self, path: str) -> Matrix:
        codes, scales, offsets, bits = (
            self.arrays[f"{path}.{part}"] for part in ("codes", "scales", "offsets", "bits")
        )
        return Matrix(codes, scales, offsets, bits.item(), self.arrays.get(f"{path}.bias"))

    def norm(self, path: str, epsilon: float) -> Norm:
        return Norm(self.arrays[f"{path}.weight"], self.arrays.get(f"{path}.bias"), epsilon)

    def llama_layer(self, at: str, epsilon: float, mlp: Mlp | Matrix) -> Layer:
        norms = (self.norm(f"{at}.{name}_layernorm", epsilon) for name in ("input", "post_attention"))
        query, key, value, output = (self.matrix(f"{at}.self_attn.{name}_proj") for name in "qkvo")
        return Layer(next(norms), next(norms), query, key, value, output, mlp)


def quantized_weights(checkpoint: Checkpoint, paths: list[str], options: Options) -> QuantizedWeights:
    """The weights of these modules. Quantized ones keep their width."""
    width = options.weight_bits or CPU_WEIGHT_BITS
    arrays = checkpoint.derive(
        f"weights{width}",
        [_FORMAT, paths],
        lambda folder: write_arrays(folder, _convert(checkpoint.folder, paths, width)),
        # A streamed model must outlive its disk, and touching the map of a lost file kills the process.
        partial(read_arrays, is_mapped=options.expert_cache_bytes is None),
    )
    return QuantizedWeights(arrays)


def paths_with_weights(network: Any) -> list[str]:
    modules = reversed(network.named_modules())  # MLX lists them last first.
    return [path for path, module in modules if "weight" in module]


def find_obstacle(network: Any, paths: list[str]) -> str | None:
    """Why these modules cannot be converted as they are, if they cannot. Reads no weights."""
    for path, module in ((path, module_at(network, path)) for path in paths):
        if "scales" in module:
            if module.mode != "affine" or module.bits not in BITS or module.group_size not in GROUPS:
                return f"{path} is {module.bits}-bit {module.mode} in groups of {module.group_size}"
        elif isinstance(module, Linear | Embedding) and module.weight.shape[1] % min(GROUPS):
            return f"{path} has {module.weight.shape[1]} inputs, which is no multiple of {min(GROUPS)}"
    return None


def _convert(folder: Path, paths: list[str], bits: int) -> Iterator[tuple[str, NDArray[Any]]]:
    """Empties its own lazy copy of the model as it goes, so one original at a time is in memory."""
    network = load_model(folder, lazy=True)
    for path, module in [(path, module_at(network, path)) for path in paths]:
        scheduler.give_way()
        for part, array in _convert_module(module, 8 if path.endswith(_ROUTERS) else bits).items():
            yield f"{path}.{part}", np.asarray(array)
        module.clear()
        mx.clear_cache()


def _convert_module(module: Any, bits: int) -> dict[str, mx.array]:
    bias = {"bias": module.bias.astype(mx.float32)} if "bias" in module else {}
    if "scales" in module:
        codes, scales, offsets, bits = module.weight, module.scales, module.biases, module.bits
    elif isinstance(module, Linear | Embedding):
        codes, scales, offsets = _quantize(module.weight, bits)
    else:
        return {"weight": module.weight.astype(mx.float32), **bias}
    halves = {"scales": scales.astype(mx.float16), "offsets": offsets.astype(mx.float16)}
    return {"codes": codes, "bits": mx.array(bits), **halves, **bias}


def _quantize(weight: mx.array, bits: int) -> list[mx.array]:
    """Inputs are padded to a whole group. A table goes in slices, since in fp32 it may take gigabytes."""
    group, slices = 32 if weight.shape[1] % 64 else 64, []
    for start in range(0, len(weight), _SLICE_ROWS):
        rows = weight[start : start + _SLICE_ROWS].astype(mx.float32)
        slices.append(mx.quantize(mx.pad(rows, [(0, 0), (0, -rows.shape[1] % group)]), group, bits))
        mx.eval(slices[-1])
    return [mx.concatenate(list(parts)) for parts in zip(*slices, strict=True)]
