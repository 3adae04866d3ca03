"""Finds the routed experts and their routers in mlx-vlm's networks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_vlm.models.switch_layers import SwitchGLU

from vlm_engine.errors import ModelError
from vlm_engine.experts.layout import PROJECTIONS
from vlm_engine.families import package_of
from vlm_engine.runtime.modules import module_at, put_at


def _ranked(picks: mx.array, shares: mx.array) -> mx.array:
    return mx.take_along_axis(picks, mx.argsort(-shares, axis=-1), axis=-1)


def _guess_granite(layer: Any, h: mx.array, _: int) -> mx.array:
    return _ranked(*layer.block_sparse_moe.router(layer.post_attention_layernorm(h)))


def _guess_qwen(layer: Any, h: mx.array, active: int) -> mx.array:
    return mx.argsort(-layer.mlp.gate(layer.post_attention_layernorm(h)), axis=-1)[..., :active]


@dataclass(frozen=True)
class Wiring:
    """Paths are within a decoder layer."""

    experts: str
    router: str
    norm: str
    """It takes the residual stream, just before the experts do."""
    guess: Callable[[Any, mx.array, int], mx.array]
    """What a layer would pick for this residual stream, the likeliest first."""
    active_name: str = "num_experts_per_tok"
    uses_gelu: bool = False


_WIRINGS = {
    "granitemoe": Wiring(
        "block_sparse_moe.switch_mlp",
        "block_sparse_moe.router.layer",
        "post_attention_layernorm",
        _guess_granite,
    ),
    "qwen3_5_moe": Wiring("mlp.switch_mlp", "mlp.gate", "post_attention_layernorm", _guess_qwen),
    "gemma4": Wiring(
        "experts.switch_glu",
        "router.proj",
        "pre_feedforward_layernorm_2",
        lambda layer, h, _: _ranked(*layer.router(h)),
        "top_k_experts",
        uses_gelu=True,
    ),
}


@dataclass(frozen=True)
class Quantization:
    bits: int
    group: int
    mode: str = "affine"


@dataclass(frozen=True)
class Mixture:
    wiring: Wiring
    layers: list[Any]
    count: int
    active: int
    shapes: dict[str, tuple[int, ...]]
    """Of the parts of one expert, as the checkpoint has them."""
    quantization: Quantization | None

    @property
    def widths(self) -> tuple[int, int]:
        """Of an expert's input, and of its hidden layer."""
        return self.shapes["down_proj.weight"][0], self.shapes["up_proj.weight"][0]


def has_experts(network: Any) -> bool:
    return any(isinstance(module, SwitchGLU) for module in network.modules())


def find_mixture(network: Any) -> Mixture:
    """Raises `ModelError`, with the reason, unless its experts can be taken out of it."""
    if not has_experts(network):
        raise ModelError("it has no experts")
    if (wiring := _WIRINGS.get(package_of(network))) is None:
        raise ModelError(f"the experts of the {network.config.model_type} architecture cannot be streamed")
    layers = list(network.language_model.model.layers)
    blocks = [module_at(layer, wiring.experts) for layer in layers]
    shapes = [
        {name: array.shape[1:] for name, array in dict(tree_flatten(b.parameters())).items()} for b in blocks
    ]
    kinds = {_quantization(block[name]) for block in blocks for name in PROJECTIONS}
    if len(kinds) > 1 or any(each != shapes[0] for each in shapes):
        raise ModelError("its experts are not all of one size and one width")
    active = getattr(getattr(network.config, "text_config", None) or network.config, wiring.active_name)
    return Mixture(wiring, layers, blocks[0].num_experts, active, shapes[0], kinds.pop())


class Foresight:
    """Asks each layer's router early, with the residual stream of the layer before."""

    def __init__(self, mixture: Mixture) -> None:
        self._mixture = mixture
        self._stream = mx.array(0)
        for layer in mixture.layers:
            put_at(layer, mixture.wiring.norm, self._tapped(module_at(layer, mixture.wiring.norm)))

    def after(self, layer: int) -> mx.array | None:
        """Lazy guesses for the next layer, as [rows, active]."""
        mixture = self._mixture
        if layer + 1 == len(mixture.layers):
            return None
        guesses = mixture.wiring.guess(mixture.layers[layer + 1], self._stream, mixture.active)
        return guesses.reshape(-1, mixture.active).astype(mx.int32)

    def _tapped(self, norm: Any) -> Callable[[mx.array], Any]:
        def tap(h: mx.array) -> Any:
            self._stream = h
            return norm(h)

        return tap


def _quantization(projection: Any) -> Quantization | None:
    is_quantized = "scales" in projection
    return Quantization(projection.bits, projection.group_size, projection.mode) if is_quantized else None
