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

from metal.cpu.weights import Bytes
from vlm_engine import scheduler
from vlm_engine.backends.mlx.network import module_at, replace_module
from vlm_engine.config import model_type_of
from vlm_engine.errors import ModelError
from vlm_engine.hub.models import Checkpoint
from vlm_engine.moe.cache import ExpertCache, slots_within
from vlm_engine.moe.reader import (
    ALIGNMENT,
    PROJECTIONS,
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


def _ranked(picks: mx.array, scores: mx.array) -> mx.array:
    return mx.take_along_axis(picks, mx.argsort(-scores, axis=-1), axis=-1)


def _predict_granite(layer: Any, h: mx.array, _: int) -> mx.array:
    return _ranked(*layer.block_sparse_moe.router(layer.post_attention_layernorm(h)))


def _predict_qwen(layer: Any, h: mx.array, active: int) -> mx.array:
    return mx.argsort(-layer.mlp.gate(layer.post_attention_layernorm(h)), axis=-1)[..., :active]


@dataclass(frozen=True)
class MoeArchitecture:
    """Where an architecture keeps its experts and routers. The paths are within a decoder layer."""

    experts: str
    router: str
    norm: str
    """The norm that takes the residual stream just before the experts."""
    predict: Callable[[Any, mx.array, int], mx.array]
    """Returns the experts that a layer would pick for a residual stream, the most likely first."""
    top_k_key: str = "num_experts_per_tok"
    uses_gelu: bool = False


_ARCHITECTURES = {
    "granitemoe": MoeArchitecture(
        "block_sparse_moe.switch_mlp",
        "block_sparse_moe.router.layer",
        "post_attention_layernorm",
        _predict_granite,
    ),
    "qwen3_5_moe": MoeArchitecture("mlp.switch_mlp", "mlp.gate", "post_attention_layernorm", _predict_qwen),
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
    """A network's layers of experts. Each has `count` experts, of which a token uses `active`."""

    architecture: MoeArchitecture
    layers: list[Any]
    count: int
    active: int
    shapes: dict[str, tuple[int, ...]]
    """The shape of each part of one expert, as the checkpoint stores it."""
    quantization: ExpertQuantization | None

    @property
    def widths(self) -> tuple[int, int]:
        """The widths of an expert's input and of its hidden layer."""
        return self.shapes["down_proj.weight"][0], self.shapes["up_proj.weight"][0]

    def replace_experts(self, run: Callable[[int, mx.array, mx.array], mx.array]) -> None:
        """Makes each layer call `run` with its index, its input and its picks, in place of its experts."""
        for index, layer in enumerate(self.layers):
            replace_module(layer, self.architecture.experts, partial(run, index))


def has_experts(network: Any) -> bool:
    return any(isinstance(module, SwitchGLU) for module in network.modules())


def find_moe(network: Any) -> MoeLayers:
    """Finds a network's experts. Raises `ModelError`, with the reason, if they cannot be streamed."""
    if not has_experts(network):
        raise ModelError("it has no experts")
    if (architecture := _ARCHITECTURES.get(model_type_of(network))) is None:
        raise ModelError(f"the experts of the {network.config.model_type} architecture cannot be streamed")
    layers = list(network.language_model.model.layers)
    blocks = [module_at(layer, architecture.experts) for layer in layers]
    shapes = [
        {name: array.shape[1:] for name, array in dict(tree_flatten(b.parameters())).items()} for b in blocks
    ]
    kinds = {_quantization(block[name]) for block in blocks for name in PROJECTIONS}
    if len(kinds) > 1 or any(each != shapes[0] for each in shapes):
        raise ModelError("its experts are not all of one size and one width")
    active = getattr(getattr(network.config, "text_config", None) or network.config, architecture.top_k_key)
    return MoeLayers(architecture, layers, blocks[0].num_experts, active, shapes[0], kinds.pop())


class RouterLookahead:
    """Predicts the next layer's experts, by running its router on this layer's residual stream."""

    def __init__(self, moe: MoeLayers) -> None:
        """The weights must be loaded already, since this hides each layer's norm from the network."""
        self._moe = moe
        self._residual = mx.array(0)
        for layer in moe.layers:
            replace_module(
                layer, moe.architecture.norm, self._tapped(module_at(layer, moe.architecture.norm))
            )

    def after(self, layer: int) -> mx.array | None:
        """Returns lazy predictions for the layer after `layer`, as [rows, active]."""
        moe = self._moe
        if layer + 1 == len(moe.layers):
            return None
        predictions = moe.architecture.predict(moe.layers[layer + 1], self._residual, moe.active)
        return predictions.reshape(-1, moe.active).astype(mx.int32)

    def _tapped(self, norm: Any) -> Callable[[mx.array], Any]:
        def tap(h: mx.array) -> Any:
            self._residual = h
            return norm(h)

        return tap


def _quantization(projection: Any) -> ExpertQuantization | None:
    if "scales" not in projection:
        return None
    return ExpertQuantization(projection.bits, projection.group_size, projection.mode)


@dataclass(frozen=True)
class ExpertFiles:
    """The files that experts are read from: the checkpoint's own, or a quantized copy that is made once."""

    layout: ExpertLayout
    quantization: ExpertQuantization | None


def prepare_expert_files(
    checkpoint: Checkpoint, moe: MoeLayers, bits: int | None, *, for_kernels: bool
) -> ExpertFiles:
    """Indexes the experts. If they are not quantized and `bits` is given, it quantizes them first."""
    original = find_layout(checkpoint.folder, len(moe.layers), moe.count, moe.shapes)
    if moe.quantization or not bits:
        return ExpertFiles(original, moe.quantization)
    # Each is quantized exactly as the same backend would if it were not streamed.
    stored = original.parts[0].dtype
    half = "BF16" if stored == "F32" else stored
    working, kept = ("F32", "F16") if for_kernels else (half, half)
    quantization = ExpertQuantization(bits, 32 if any(width % 64 for width in moe.widths) else 64)
    parts = _quantized_parts(original, quantization, kept)

    def convert(folder: Path) -> None:
        log.warning("Quantizing the experts of %s to %d bits. This happens once.", checkpoint.name, bits)
        _convert(original, parts, quantization, DTYPES[working], folder / _FILE)

    layout = checkpoint.derive(
        f"experts{bits}",
        [_FORMAT, working, ALIGNMENT],
        convert,
        lambda at: _converted_layout(original, parts, at / _FILE),
    )
    return ExpertFiles(layout, quantization)


def _quantized_parts(
    original: ExpertLayout, quantization: ExpertQuantization, scale_dtype: str
) -> tuple[ExpertPart, ...]:
    shapes, parts = {part.name: part.shape for part in original.parts}, []
    for name in PROJECTIONS:
        outputs, inputs = shapes[f"{name}.weight"]
        parts.append(ExpertPart(f"{name}.weight", "U32", (outputs, inputs * quantization.bits // 32)))
        parts += [
            ExpertPart(f"{name}.{kind}", scale_dtype, (outputs, inputs // quantization.group))
            for kind in ("scales", "biases")
        ]
    return tuple(parts)


def _record_bytes(parts: tuple[ExpertPart, ...]) -> int:
    """The size of an expert in the quantized copy, which is aligned so that one direct read gets it."""
    return -(-sum(part.nbytes for part in parts) // ALIGNMENT) * ALIGNMENT


def _converted_layout(original: ExpertLayout, parts: tuple[ExpertPart, ...], file: Path) -> ExpertLayout:
    shard, starts = Shard.of(file), np.arange(original.layers * original.count) * _record_bytes(parts)
    if shard.size != len(starts) * _record_bytes(parts):
        raise ValueError(f"{file.name} is cut short")
    offsets = starts.reshape(original.layers, original.count, 1) + np.cumsum(
        [0, *(part.nbytes for part in parts[:-1])]
    )
    return ExpertLayout(parts, (shard,), np.stack([np.zeros_like(offsets), offsets], axis=-1))


def _convert(
    original: ExpertLayout,
    parts: tuple[ExpertPart, ...],
    to: ExpertQuantization,
    working: mx.Dtype,
    file: Path,
) -> None:
    """Writes the quantized copy. One expert at a time is in memory, however large the shards are."""
    reader = ExpertReader(original, is_direct=False)
    buffers = [np.empty(part.nbytes, np.uint8) for part in original.parts]
    sources = {part.name: (part, buffer) for part, buffer in zip(original.parts, buffers, strict=True)}
    with file.open("wb") as out:
        for layer, expert in np.ndindex(original.layers, original.count):
            scheduler.preemption_point()
            reader.read(layer, expert, buffers)
            arrays: list[mx.array] = []
            for part, buffer in (sources[f"{name}.weight"] for name in PROJECTIONS):
                weight = mx.array(buffer).view(DTYPES[part.dtype]).reshape(part.shape)
                arrays += mx.quantize(weight.astype(working), to.group, to.bits)
            for array, part in zip(arrays, parts, strict=True):
                out.write(np.asarray(array.astype(DTYPES[part.dtype]).view(mx.uint8)).data)
            out.write(bytes(-out.tell() % ALIGNMENT))


class StreamedExperts:
    """Streams experts on MLX. The slots are MLX arrays, so mlx-vlm's own module computes from them."""

    def __init__(self, checkpoint: Checkpoint, moe: MoeLayers, bits: int | None, cache_bytes: int) -> None:
        """Takes the experts out of a lazily loaded network."""
        files, self._moe = prepare_expert_files(checkpoint, moe, bits, for_kernels=False), moe
        slots = slots_within(files.layout, cache_bytes)
        self._slots = {p.name: mx.zeros((slots, *p.shape), DTYPES[p.dtype]) for p in files.layout.parts}
        self.cache = ExpertCache(
            ExpertReader(files.layout, is_direct=True), list(map(_as_bytes, self._slots.values()))
        )
        self._block = module_at(moe.layers[0], moe.architecture.experts)
        if files.quantization and not moe.quantization:
            for name in PROJECTIONS:
                self._block[name] = self._block[name].to_quantized(files.quantization.group, bits)
        self._set_weights(self._slots)
        moe.replace_experts(self._run)
        self._lookahead: RouterLookahead | None = None
        self._last_output: mx.array | None = None

    def enable_prefetch(self) -> None:
        """Starts predicting experts. Call it after the weights are loaded."""
        self._lookahead = RouterLookahead(self._moe)

    def _run(self, layer: int, x: mx.array, indices: mx.array) -> mx.array:
        picks = indices.reshape(-1, indices.shape[-1]).astype(mx.int32)
        predictions = self._lookahead.after(layer) if self._lookahead else None
        # The layer's only synchronization. After it nothing is reading the slots, so they may be written.
        mx.eval(picks, predictions, self._last_output)
        self.cache.request(layer, np.asarray(picks), None if predictions is None else np.asarray(predictions))
        slots = self.cache.collect_all()[np.asarray(picks)]
        arrays = self._slots
        floats = [name for name, array in arrays.items() if mx.issubdtype(array.dtype, mx.floating)]
        if len(picks) > 1 or any(arrays[name].dtype != x.dtype for name in floats):
            # MLX batches by expert only where there are few of them, and would cast every slot.
            needed, slots = np.unique(slots, return_inverse=True)
            arrays = {name: array[mx.array(needed)] for name, array in arrays.items()}
            arrays |= {name: arrays[name].astype(x.dtype) for name in floats}
        self._set_weights(arrays)
        y: mx.array = self._block(x, mx.array(slots.astype(np.uint32)).reshape(indices.shape))
        self._set_weights(self._slots)
        self._last_output = y
        return y

    def _set_weights(self, arrays: dict[str, mx.array]) -> None:
        self._block.update(tree_unflatten(list(arrays.items())))


def _as_bytes(array: Any) -> Bytes:
    """Returns the array's own buffer, with a row for each slot. On a Mac the GPU shares it."""
    mx.eval(array)
    return np.asarray(array.view(mx.uint8)).reshape(len(array), -1)
