"""Finds the experts of a mixture-of-experts network, and streams them from disk on MLX."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten
from mlx_vlm.models.switch_layers import SwitchGLU

from vlm_engine import scheduler
from vlm_engine.backends.mlx.network import module_at, replace_module
from vlm_engine.config import model_type_of
from vlm_engine.errors import ModelError
from vlm_engine.hub.models import Checkpoint
from vlm_engine.moe.cache import ExpertCache, slots_within
from vlm_engine.moe.reader import (
    ALIGNMENT,
    PROJECTIONS,
    Bytes,
    ExpertLayout,
    ExpertPart,
    ExpertReader,
    Shard,
    find_layout,
)

log = logging.getLogger(__name__)

DTYPES = {"U8": mx.uint8, "U32": mx.uint32, "F16": mx.float16, "BF16": mx.bfloat16, "F32": mx.float32}

_FORMAT = 1  # Raise this when what is stored changes.
_FILE = "experts.bin"

# MERGED
# Finds the routed experts and their routers in mlx-vlm's networks.


def _ranked(picks: mx.array, shares: mx.array) -> mx.array:
    return mx.take_along_axis(picks, mx.argsort(-shares, axis=-1), axis=-1)


def _guess_granite(layer: Any, h: mx.array, _: int) -> mx.array:
    return _ranked(*layer.block_sparse_moe.router(layer.post_attention_layernorm(h)))


def _guess_qwen(layer: Any, h: mx.array, active: int) -> mx.array:
    return mx.argsort(-layer.mlp.gate(layer.post_attention_layernorm(h)), axis=-1)[..., :active]


@dataclass(frozen=True)
class MoeArchitecture:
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
    "granitemoe": MoeArchitecture(
        "block_sparse_moe.switch_mlp",
        "block_sparse_moe.router.layer",
        "post_attention_layernorm",
        _guess_granite,
    ),
    "qwen3_5_moe": MoeArchitecture("mlp.switch_mlp", "mlp.gate", "post_attention_layernorm", _guess_qwen),
    "gemma4": MoeArchitecture(
        "experts.switch_glu",
        "router.proj",
        "pre_feedforward_layernorm_2",
        lambda layer, h, _: _ranked(*layer.router(h)),
        "top_k_experts",
        uses_gelu=True,
    ),
}


@dataclass(frozen=True)
class ExpertQuantization:
    bits: int
    group: int
    mode: str = "affine"


@dataclass(frozen=True)
class MoeLayers:
    wiring: MoeArchitecture
    layers: list[Any]
    count: int
    active: int
    shapes: dict[str, tuple[int, ...]]
    """Of the parts of one expert, as the checkpoint has them."""
    quantization: ExpertQuantization | None

    @property
    def widths(self) -> tuple[int, int]:
        """Of an expert's input, and of its hidden layer."""
        return self.shapes["down_proj.weight"][0], self.shapes["up_proj.weight"][0]


def has_experts(network: Any) -> bool:
    return any(isinstance(module, SwitchGLU) for module in network.modules())


def find_moe(network: Any) -> MoeLayers:
    """Raises `ModelError`, with the reason, unless its experts can be taken out of it."""
    if not has_experts(network):
        raise ModelError("it has no experts")
    if (wiring := _WIRINGS.get(model_type_of(network))) is None:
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
    return MoeLayers(wiring, layers, blocks[0].num_experts, active, shapes[0], kinds.pop())


class RouterLookahead:
    """Asks each layer's router early, with the residual stream of the layer before."""

    def __init__(self, mixture: MoeLayers) -> None:
        self._mixture = mixture
        self._stream = mx.array(0)
        for layer in mixture.layers:
            replace_module(layer, mixture.wiring.norm, self._tapped(module_at(layer, mixture.wiring.norm)))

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


def _quantization(projection: Any) -> ExpertQuantization | None:
    is_quantized = "scales" in projection
    return (
        ExpertQuantization(projection.bits, projection.group_size, projection.mode) if is_quantized else None
    )


# MERGED
# The files that a model's experts are read from: its own, or a quantized copy that is made once.


@dataclass(frozen=True)
class ExpertFiles:
    layout: ExpertLayout
    quantization: ExpertQuantization | None


def prepare_expert_files(
    checkpoint: Checkpoint, mixture: MoeLayers, bits: int | None, *, for_kernels: bool
) -> ExpertFiles:
    """`bits` are for experts that are not quantized. With none, they are read as they are."""
    own = find_layout(checkpoint.folder, len(mixture.layers), mixture.count, mixture.shapes)
    if mixture.quantization or not bits:
        return ExpertFiles(own, mixture.quantization)
    # Each is rounded just as it would be if it were resident on the same path.
    stored = own.parts[0].dtype
    working, kept = ("F32", "F16") if for_kernels else ("BF16" if stored == "F32" else stored,) * 2
    quantization = ExpertQuantization(bits, 32 if any(width % 64 for width in mixture.widths) else 64)
    parts = _quantized_parts(own, quantization, kept)

    def convert(folder: Path) -> None:
        log.warning("Quantizing the experts of %s to %d bits. This happens once.", checkpoint.name, bits)
        _convert(own, parts, quantization, DTYPES[working], folder / _FILE)

    layout = checkpoint.derive(
        f"experts{bits}", [_FORMAT, working, ALIGNMENT], convert, lambda at: _records(own, parts, at / _FILE)
    )
    return ExpertFiles(layout, quantization)


def _quantized_parts(
    own: ExpertLayout, quantization: ExpertQuantization, numbers: str
) -> tuple[ExpertPart, ...]:
    shapes, parts = {part.name: part.shape for part in own.parts}, []
    for name in PROJECTIONS:
        outputs, inputs = shapes[f"{name}.weight"]
        parts.append(ExpertPart(f"{name}.weight", "U32", (outputs, inputs * quantization.bits // 32)))
        parts += [
            ExpertPart(f"{name}.{kind}", numbers, (outputs, inputs // quantization.group))
            for kind in ("scales", "biases")
        ]
    return tuple(parts)


def _record_bytes(parts: tuple[ExpertPart, ...]) -> int:
    """An expert's parts lie together and start on a boundary, so that it takes one direct read."""
    return -(-sum(part.nbytes for part in parts) // ALIGNMENT) * ALIGNMENT


def _records(own: ExpertLayout, parts: tuple[ExpertPart, ...], file: Path) -> ExpertLayout:
    shard, starts = Shard.of(file), np.arange(own.layers * own.count) * _record_bytes(parts)
    if shard.size != len(starts) * _record_bytes(parts):
        raise ValueError(f"{file.name} is cut short")
    offsets = starts.reshape(own.layers, own.count, 1) + np.cumsum([0, *(part.nbytes for part in parts[:-1])])
    return ExpertLayout(parts, (shard,), np.stack([np.zeros_like(offsets), offsets], axis=-1))


def _convert(
    own: ExpertLayout, parts: tuple[ExpertPart, ...], to: ExpertQuantization, working: mx.Dtype, file: Path
) -> None:
    """One expert at a time is in memory, however large the shards are."""
    disk, buffers = (
        ExpertReader(own, is_direct=False),
        [np.empty(part.nbytes, np.uint8) for part in own.parts],
    )
    sources = {part.name: (part, buffer) for part, buffer in zip(own.parts, buffers, strict=True)}
    with file.open("wb") as out:
        for layer, expert in np.ndindex(own.layers, own.count):
            scheduler.preemption_point()
            disk.read(layer, expert, buffers)
            arrays: list[mx.array] = []
            for part, buffer in (sources[f"{name}.weight"] for name in PROJECTIONS):
                weight = mx.array(buffer).view(DTYPES[part.dtype]).reshape(part.shape)
                arrays += mx.quantize(weight.astype(working), to.group, to.bits)
            for array, part in zip(arrays, parts, strict=True):
                out.write(np.asarray(array.astype(DTYPES[part.dtype]).view(mx.uint8)).data)
            out.write(bytes(-out.tell() % ALIGNMENT))


# MERGED
# Streams experts on MLX. Slots are MLX's own arrays, so mlx-vlm's own module computes from them.


class StreamedExperts:
    def __init__(
        self, checkpoint: Checkpoint, mixture: MoeLayers, bits: int | None, cache_bytes: int
    ) -> None:
        """Takes the experts out of a lazily loaded network."""
        stock, self._mixture = prepare_expert_files(checkpoint, mixture, bits, for_kernels=False), mixture
        slots = slots_within(stock.layout, cache_bytes)
        self._slots = {p.name: mx.zeros((slots, *p.shape), DTYPES[p.dtype]) for p in stock.layout.parts}
        self.cache = ExpertCache(
            ExpertReader(stock.layout, is_direct=True), list(map(_memory, self._slots.values()))
        )
        self._block = module_at(mixture.layers[0], mixture.wiring.experts)
        if stock.quantization and not mixture.quantization:
            for name in PROJECTIONS:
                self._block[name] = self._block[name].to_quantized(stock.quantization.group, bits)
        self._use(self._slots)
        for index, layer in enumerate(mixture.layers):
            replace_module(layer, mixture.wiring.experts, partial(self._run, index))
        self._foresight: RouterLookahead | None = None
        self._latest: mx.array | None = None

    def look_ahead(self) -> None:
        """Call it once the other weights are in, since it hides some of them from the network."""
        self._foresight = RouterLookahead(self._mixture)

    def _run(self, layer: int, x: mx.array, indices: mx.array) -> mx.array:
        picks = indices.reshape(-1, indices.shape[-1]).astype(mx.int32)
        guesses = self._foresight.after(layer) if self._foresight else None
        # The layer's one wait. After it nothing is reading the slots, so they may be written.
        mx.eval(picks, guesses, self._latest)
        self.cache.request(layer, np.asarray(picks), None if guesses is None else np.asarray(guesses))
        slots = self.cache.collect_all()[np.asarray(picks)]
        arrays, floats = (
            self._slots,
            [name for name, a in self._slots.items() if mx.issubdtype(a.dtype, mx.floating)],
        )
        if len(picks) > 1 or any(arrays[name].dtype != x.dtype for name in floats):
            # MLX batches by expert only where there are few of them, and would cast every slot.
            needed, slots = np.unique(slots, return_inverse=True)
            arrays = {name: array[mx.array(needed)] for name, array in arrays.items()}
            arrays |= {name: arrays[name].astype(x.dtype) for name in floats}
        self._use(arrays)
        y: mx.array = self._block(x, mx.array(slots.astype(np.uint32)).reshape(indices.shape))
        self._use(self._slots)
        self._latest = y
        return y

    def _use(self, arrays: dict[str, mx.array]) -> None:
        self._block.update(tree_unflatten(list(arrays.items())))


def _memory(array: Any) -> Bytes:
    """The array's own buffer, a row for each slot. On a Mac the GPU shares it."""
    mx.eval(array)
    return np.asarray(array.view(mx.uint8)).reshape(len(array), -1)
