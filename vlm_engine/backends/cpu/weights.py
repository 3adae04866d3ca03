"""Converts a checkpoint's weights to the format of the CPU kernels, once, and loads them from the cache."""

import json
import math
import mmap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx_vlm.utils import load_model
from numpy.typing import NDArray

from metal.cpu.kernels import Kernels
from metal.cpu.transformer import ExpertSlots
from metal.cpu.weights import BITS, GROUPS, Floats, Layer, Matrix, Mlp, Norm
from vlm_engine import scheduler
from vlm_engine.backends.mlx.moe import MoeLayers, prepare_expert_files
from vlm_engine.backends.mlx.network import module_at
from vlm_engine.config import CPU_WEIGHT_BITS, Options
from vlm_engine.hub.models import Checkpoint
from vlm_engine.moe.cache import ExpertCache, slots_within
from vlm_engine.moe.reader import PROJECTIONS, ExpertReader, aligned_bytes

Arrays = dict[str, NDArray[Any]]

_ALIGNMENT = 64

_FORMAT = 1  # Raise this when what is stored changes.
_SLICE_ROWS = 8192
_ROUTERS = (".router.layer", ".router.proj", ".mlp.gate", ".shared_expert_gate")
"""Routers always get 8 bits: they are small, and an error in one changes which experts run."""

_DTYPES = {"U32": np.uint32, "F16": np.float16, "BF16": np.uint16, "F32": np.float32}


def write_arrays(folder: Path, arrays: Iterable[tuple[str, NDArray[Any]]]) -> None:
    """Writes named arrays to one file, one at a time.

    Safetensors would need them all in memory at once, and does not align them to cache lines.
    """
    index = {}
    with (folder / "arrays.bin").open("wb") as file:
        for name, array in arrays:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            index[name] = array.dtype.str, array.shape, file.tell()
            file.write(np.ascontiguousarray(array).data)
    (folder / "index.json").write_text(json.dumps(index))


def read_arrays(folder: Path, *, is_mapped: bool) -> Arrays:
    """Maps or reads what `write_arrays` wrote. Raises OSError or ValueError if a file is missing or short."""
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


@dataclass(frozen=True)
class QuantizedWeights:
    """Converted weights, looked up by the path of their mlx-vlm module."""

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
    """Returns the weights of the modules at `paths`. Those that are already quantized keep their width."""
    width = options.weight_bits or CPU_WEIGHT_BITS
    arrays = checkpoint.derive(
        f"weights{width}",
        [_FORMAT, paths],
        lambda folder: write_arrays(folder, _convert(checkpoint.folder, paths, width)),
        # A streamed model must survive losing its disk, and reading a map of a lost file kills the process.
        partial(read_arrays, is_mapped=options.expert_cache_bytes is None),
    )
    return QuantizedWeights(arrays)


def paths_with_weights(network: Any) -> list[str]:
    modules = reversed(network.named_modules())  # MLX lists them last first.
    return [path for path, module in modules if "weight" in module]


def why_not_convertible(network: Any, paths: list[str]) -> str | None:
    """Returns why these modules cannot be converted, or None if they can. It reads no weights."""
    for path, module in ((path, module_at(network, path)) for path in paths):
        if "scales" in module:
            if module.mode != "affine" or module.bits not in BITS or module.group_size not in GROUPS:
                return f"{path} is {module.bits}-bit {module.mode} in groups of {module.group_size}"
        elif isinstance(module, Linear | Embedding) and module.weight.shape[1] % min(GROUPS):
            return f"{path} has {module.weight.shape[1]} inputs, which is no multiple of {min(GROUPS)}"
    return None


def _convert(folder: Path, paths: list[str], bits: int) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yields the converted arrays. It frees each original as it goes, so only one is in memory at a time."""
    network = load_model(folder, lazy=True)
    for path, module in [(path, module_at(network, path)) for path in paths]:
        scheduler.preemption_point()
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
    """Quantizes a matrix, padded to a whole group. It goes in slices, since in fp32 it may take gigabytes."""
    group, slices = 32 if weight.shape[1] % 64 else 64, []
    for start in range(0, len(weight), _SLICE_ROWS):
        rows = weight[start : start + _SLICE_ROWS].astype(mx.float32)
        slices.append(mx.quantize(mx.pad(rows, [(0, 0), (0, -rows.shape[1] % group)]), group, bits))
        mx.eval(slices[-1])
    return [mx.concatenate(list(parts)) for parts in zip(*slices, strict=True)]


class KernelLayer:
    """Replaces an MLX linear layer or embedding table with a matrix in the CPU kernels."""

    def __init__(self, kernels: Kernels, matrix: Matrix) -> None:
        self._kernels, self._matrix = kernels, matrix
        self.weight = mx.zeros((matrix.outputs, 0))  # Some models read their dtype from it.

    def __call__(self, x: mx.array) -> mx.array:
        if mx.issubdtype(x.dtype, mx.floating):
            return self.as_linear(x)
        return mx.array(self._matrix.rows(np.asarray(x).ravel().tolist())).reshape(*x.shape, -1)

    def as_linear(self, x: mx.array) -> mx.array:
        rows = as_rows(x)
        if padding := self._matrix.inputs - rows.shape[1]:
            rows = np.pad(rows, ((0, 0), (0, padding)))
        return mx.array(self._kernels.linear(self._matrix, rows)).reshape(*x.shape[:-1], -1)


def as_rows(x: mx.array) -> Floats:
    return np.ascontiguousarray(x.astype(mx.float32)).reshape(-1, x.shape[-1])


def why_experts_unsupported(moe: MoeLayers) -> str | None:
    """Returns why the kernels cannot run these experts, or None if they can."""
    if (kind := moe.quantization) and (
        kind.mode != "affine" or kind.bits not in BITS or kind.group not in GROUPS
    ):
        return f"its experts are {kind.bits}-bit {kind.mode} in groups of {kind.group}"
    if any(width % min(GROUPS) for width in moe.widths):
        return f"the widths of its experts are no multiples of {min(GROUPS)}"
    return None


def open_experts(
    checkpoint: Checkpoint, moe: MoeLayers, kernels: Kernels, options: Options, gain: float = 1
) -> tuple[ExpertSlots, ExpertCache | None]:
    """Puts the experts into slots for the kernels. `gain` scales their outputs.

    They are streamed if the options limit their cache, and otherwise all read now.
    """
    files = prepare_expert_files(checkpoint, moe, options.weight_bits or CPU_WEIGHT_BITS, for_kernels=True)
    layout, cache_bytes = files.layout, options.expert_cache_bytes
    assert files.quantization
    slots = slots_within(layout, cache_bytes) if cache_bytes else layout.layers * layout.count
    arrays = [aligned_bytes(slots * part.nbytes).reshape(slots, -1) for part in layout.parts]
    reader = ExpertReader(layout, is_direct=bool(cache_bytes))
    cache = ExpertCache(reader, arrays) if cache_bytes else None
    if cache is None:
        for slot in range(slots):
            scheduler.preemption_point()
            reader.read(*divmod(slot, layout.count), [array[slot] for array in arrays])
    typed = {
        part.name: array.view(_DTYPES[part.dtype]).reshape(-1, part.shape[1])
        for part, array in zip(layout.parts, arrays, strict=True)
    }
    gate, up, down = (
        Matrix(
            typed[f"{name}.weight"], typed[f"{name}.scales"], typed[f"{name}.biases"], files.quantization.bits
        )
        for name in PROJECTIONS
    )
    shape, stacked = (layout.layers, layout.count, moe.active), (gate, up, replace(down, gain=gain))
    return ExpertSlots(kernels, stacked, shape, cache, uses_gelu=moe.architecture.uses_gelu), cache
