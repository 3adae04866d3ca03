"""The mixed path: an architecture stays mlx-vlm's own code, and its matrices and experts go to the kernels.

On a CPU, MLX multiplies quantized weights tens of times more slowly than they do.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.quantized import QuantizedEmbedding, QuantizedLinear

from metal.cpu.kernels import Kernels
from metal.cpu.transformer import ExpertSlots
from metal.cpu.weights import Matrix
from vlm_engine import scheduler
from vlm_engine.backends.cpu import weights as on_cpu
from vlm_engine.backends.cpu import weights as quantized
from vlm_engine.backends.cpu.weights import KernelLayer, rows_of
from vlm_engine.backends.mlx import network as weights
from vlm_engine.backends.mlx.backend import MlxBackend
from vlm_engine.backends.mlx.cache import ForwardPass
from vlm_engine.backends.mlx.moe import MoeLayers, RouterLookahead, find_moe, has_experts
from vlm_engine.backends.mlx.network import module_at, replace_module
from vlm_engine.config import Options, find_family
from vlm_engine.hub.models import Checkpoint
from vlm_engine.moe.cache import ExpertCache


def why_unsupported(network: Any) -> str | None:
    """Dense weights in floats are better off with BLAS."""
    narrow = list(_matrices(network, QuantizedLinear, QuantizedEmbedding))
    if not find_family(network) or not (narrow or has_experts(network)):
        return f"there are no CPU kernels for the {network.config.model_type} architecture"
    obstacle = on_cpu.why_experts_unsupported(find_moe(network)) if has_experts(network) else None
    tables = [
        path for path in _matrices(network, Linear, Embedding) if type(module_at(network, path)) is Embedding
    ]
    return obstacle or quantized.why_not_convertible(network, narrow + tables)


def accelerate(
    checkpoint: Checkpoint, network: Any, kernels: Kernels, options: Options
) -> tuple[MlxBackend, ExpertCache | None]:
    """Takes over a lazily loaded network."""
    grafts, family = _Grafts(checkpoint, network, kernels, options), find_family(network)
    assert family
    weights.load_weights(network)
    grafts.look_ahead()
    path = MlxBackend(ForwardPass(network, family), f"mlx+{kernels.variant}", streams=bool(grafts.cache))
    return path, grafts.cache


class _Grafts:
    def __init__(self, checkpoint: Checkpoint, network: Any, kernels: Kernels, options: Options) -> None:
        """All that can fail comes before any change to the network."""
        self._mixture = find_moe(network) if has_experts(network) else None
        self._foresight: RouterLookahead | None = None
        self.cache: ExpertCache | None = None
        if self._mixture:
            experts, self.cache = on_cpu.open_experts(checkpoint, self._mixture, kernels, options)
        floats = list(_matrices(network, Linear, Embedding))
        converted = quantized.quantized_weights(checkpoint, floats, options) if floats else None
        for path in list(_matrices(network, QuantizedLinear, QuantizedEmbedding)):
            scheduler.preemption_point()
            replace_module(network, path, KernelLayer(kernels, _in_place(module_at(network, path))))
        for path in floats:
            assert converted
            replace_module(network, path, KernelLayer(kernels, converted.matrix(path)))
        if self._mixture:
            self._graft_experts(self._mixture, experts)

    def look_ahead(self) -> None:
        """Call it once the other weights are in, since it hides some of them from the network."""
        if self._mixture and self.cache:
            self._foresight = RouterLookahead(self._mixture)

    def _graft_experts(self, mixture: MoeLayers, experts: ExpertSlots) -> None:
        def run(layer: int, x: mx.array, indices: mx.array) -> mx.array:
            picks = np.ascontiguousarray(indices, np.int32).reshape(-1, mixture.active)
            guesses = self._foresight.after(layer) if self._foresight else None
            y = experts.run(
                layer, rows_of(x), picks, None if guesses is None else np.ascontiguousarray(guesses)
            )
            return mx.array(y).reshape(*indices.shape, -1)

        for index, layer in enumerate(mixture.layers):
            replace_module(layer, mixture.wiring.experts, partial(run, index))


def _matrices(network: Any, linear: type, table: type) -> Iterator[str]:
    """Gemma 4's ear is never used, and a tower's table of positions is small."""
    for path in quantized.paths_with_weights(network):
        module = module_at(network, path)
        is_words = type(module) is table and path.startswith("language_model.")
        if is_words or (type(module) is linear and "audio" not in path):
            yield path


def _in_place(module: Any) -> Matrix:
    """On the module's own buffers."""
    scales, offsets = (
        np.asarray(each.view(mx.uint16) if each.dtype == mx.bfloat16 else each)
        for each in (module.scales, module.biases)
    )
    bias = np.asarray(module.bias.astype(mx.float32)) if "bias" in module else None
    return Matrix(np.asarray(module.weight), scales, offsets, module.bits, bias)
