"""A checkpoint's weights as the CPU kernels want them: converted once into the cache, then mapped."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx_vlm.utils import load_model
from numpy.typing import NDArray

from metal.cpu.weights import BITS, GROUPS, Matrix, Norm
from vlm_engine.hub.checkpoint import Checkpoint
from vlm_engine.runtime.cpu.array_file import Arrays, map_arrays, write_arrays

_FORMAT = 1  # Raise this when what is stored changes.
_DEFAULT_BITS = 8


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


def quantized_weights(checkpoint: Checkpoint, parts: tuple[str, ...], bits: int | None) -> QuantizedWeights:
    """The weights of the modules whose paths start with one of `parts`. Quantized ones keep their width."""
    width = bits or _DEFAULT_BITS
    arrays = checkpoint.derive(
        f"weights{width}",
        [_FORMAT, parts],
        lambda folder: write_arrays(folder, _convert(checkpoint.folder, parts, width)),
        map_arrays,
    )
    return QuantizedWeights(arrays)


def find_obstacle(network: Any, parts: tuple[str, ...]) -> str | None:
    """Why these modules cannot be converted, if they cannot. Reads no weights."""
    for path, module in _modules_with_weights(network, parts):
        if "scales" in module:
            if module.mode != "affine" or module.bits not in BITS or module.group_size not in GROUPS:
                return f"{path} is {module.bits}-bit {module.mode} in groups of {module.group_size}"
        elif isinstance(module, Linear | Embedding) and module.weight.shape[1] % min(GROUPS):
            return f"{path} has {module.weight.shape[1]} inputs, which is no multiple of {min(GROUPS)}"
    return None


def _modules_with_weights(network: Any, parts: tuple[str, ...]) -> list[tuple[str, Any]]:
    modules = reversed(network.named_modules())  # MLX lists them last first.
    return [(path, module) for path, module in modules if path.startswith(parts) and "weight" in module]


def _convert(folder: Path, parts: tuple[str, ...], bits: int) -> Iterator[tuple[str, NDArray[Any]]]:
    """Empties its own lazy copy of the model as it goes, so one original at a time is in memory."""
    for path, module in _modules_with_weights(load_model(folder, lazy=True), parts):
        for part, array in _convert_module(module, bits).items():
            yield f"{path}.{part}", np.asarray(array)
        module.clear()
        mx.clear_cache()


def _convert_module(module: Any, bits: int) -> dict[str, mx.array]:
    bias = {"bias": module.bias.astype(mx.float32)} if "bias" in module else {}
    if "scales" in module:
        codes, scales, offsets, bits = module.weight, module.scales, module.biases, module.bits
    elif isinstance(module, Linear | Embedding):
        group = 32 if module.weight.shape[1] % 64 else 64
        codes, scales, offsets = mx.quantize(module.weight.astype(mx.float32), group, bits)
    else:
        return {"weight": module.weight.astype(mx.float32), **bias}
    halves = {"scales": scales.astype(mx.float16), "offsets": offsets.astype(mx.float16)}
    return {"codes": codes, "bits": mx.array(bits), **halves, **bias}
