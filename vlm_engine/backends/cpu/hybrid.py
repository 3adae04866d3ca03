"""Builds an MLX backend whose matrices and experts run in the CPU kernels. The rest stays mlx-vlm's code.

On a CPU, MLX multiplies quantized weights tens of times more slowly than the kernels do.
"""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.quantized import QuantizedEmbedding, QuantizedLinear

from metal.cpu.kernels import Kernels
from metal.cpu.weights import Matrix
from vlm_engine import scheduler
from vlm_engine.backends.cpu.weights import (
    KernelLayer,
    as_rows,
    open_experts,
    paths_with_weights,
    quantized_weights,
    why_experts_unsupported,
    why_not_convertible,
)
from vlm_engine.backends.mlx.backend import MlxBackend
from vlm_engine.backends.mlx.cache import ForwardPass
from vlm_engine.backends.mlx.moe import RouterLookahead, find_moe, has_experts
from vlm_engine.backends.mlx.network import load_weights, module_at, replace_module
from vlm_engine.config import Options, find_family
from vlm_engine.hub.models import Checkpoint
from vlm_engine.moe.cache import ExpertCache


def why_unsupported(network: Any) -> str | None:
    """Returns why the kernels cannot help this model, or None if they can. BLAS suits dense floats better."""
    quantized_paths = list(_matrix_paths(network, QuantizedLinear, QuantizedEmbedding))
    if not find_family(network) or not (quantized_paths or has_experts(network)):
        return f"there are no CPU kernels for the {network.config.model_type} architecture"
    reason = why_experts_unsupported(find_moe(network)) if has_experts(network) else None
    tables = [
        path
        for path in _matrix_paths(network, Linear, Embedding)
        if type(module_at(network, path)) is Embedding
    ]
    return reason or why_not_convertible(network, quantized_paths + tables)


def build_backend(
    checkpoint: Checkpoint, network: Any, kernels: Kernels, options: Options
) -> tuple[MlxBackend, ExpertCache | None]:
    """Takes over a lazily loaded network."""
    family, moe = find_family(network), find_moe(network) if has_experts(network) else None
    assert family
    # What can fail comes before any change to the network, so that plain MLX can still run it.
    experts, cache = open_experts(checkpoint, moe, kernels, options) if moe else (None, None)
    _replace_matrices(checkpoint, network, kernels, options)

    def run_experts(layer: int, x: mx.array, indices: mx.array) -> mx.array:
        assert experts
        picks = np.ascontiguousarray(indices, np.int32).reshape(-1, experts.active)
        predictions = lookahead.after(layer) if lookahead else None
        y = experts.run(
            layer, as_rows(x), picks, None if predictions is None else np.ascontiguousarray(predictions)
        )
        return mx.array(y).reshape(*indices.shape, -1)

    if moe:
        moe.replace_experts(run_experts)
    load_weights(network)
    lookahead = RouterLookahead(moe) if moe and cache else None
    backend = MlxBackend(ForwardPass(network, family), f"mlx+{kernels.variant}", streams_experts=bool(cache))
    return backend, cache


def _replace_matrices(checkpoint: Checkpoint, network: Any, kernels: Kernels, options: Options) -> None:
    if floats := list(_matrix_paths(network, Linear, Embedding)):
        converted = quantized_weights(checkpoint, floats, options)
        for path in floats:
            replace_module(network, path, KernelLayer(kernels, converted.matrix(path)))
    for path in list(_matrix_paths(network, QuantizedLinear, QuantizedEmbedding)):
        scheduler.preemption_point()
        replace_module(network, path, KernelLayer(kernels, _wrap_quantized(module_at(network, path))))


def _matrix_paths(network: Any, linear: type, table: type) -> Iterator[str]:
    """Yields the paths of the modules of these two types that are worth replacing.

    Gemma 4's audio encoder is never used, and a vision encoder's table of positions is small.
    """
    for path in paths_with_weights(network):
        module = module_at(network, path)
        is_token_table = type(module) is table and path.startswith("language_model.")
        if is_token_table or (type(module) is linear and "audio" not in path):
            yield path


def _wrap_quantized(module: Any) -> Matrix:
    """Returns a `Matrix` on the module's own buffers, without copying them."""
    scales, offsets = (
        np.asarray(each.view(mx.uint16) if each.dtype == mx.bfloat16 else each)
        for each in (module.scales, module.biases)
    )
    bias = np.asarray(module.bias.astype(mx.float32)) if "bias" in module else None
    return Matrix(np.asarray(module.weight), scales, offsets, module.bits, bias)
