"""Prepares an mlx-vlm network to run: replaces modules, works around bugs, and loads its weights."""

import logging
from functools import reduce
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn.layers.quantized import quantize
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_vlm.models.gemma4.language import Gemma4TextModel
from mlx_vlm.models.granitemoe.language import GraniteMoEModel
from mlx_vlm.models.qwen3_5.language import Qwen3_5GatedDeltaNet
from mlx_vlm.utils import skip_multimodal_module

from vlm_engine import scheduler
from vlm_engine.errors import ModelError
from vlm_engine.hub.models import Checkpoint

log = logging.getLogger(__name__)

_FORMAT = 2  # Raise this when what is stored changes.
_FILE = "weights.safetensors"
_GROUPS = (64, 32)


def module_at(root: Any, path: str) -> Any:
    """Returns the module at a dotted path."""
    return reduce(lambda m, name: m[int(name)] if name.isdigit() else getattr(m, name), path.split("."), root)


def replace_module(root: Any, path: str, replacement: object) -> None:
    """Replaces the module at a dotted path.

    If the replacement is not a `Module`, the old weights leave the network's parameters and are never read.
    """
    above, _, name = path.rpartition(".")
    parent = module_at(root, above) if above else root
    if isinstance(parent, list):
        parent[int(name)] = replacement
    else:
        setattr(parent, name, replacement)


def apply_patches(network: Any) -> None:
    """Swaps the classes of the network's modules that have bugs for the subclasses below."""
    for module in network.modules():
        if type(module) in _PATCHED_CLASSES:
            module.__class__ = _PATCHED_CLASSES[type(module)]


class _ScaledGranite(GraniteMoEModel):
    """Always scales the embeddings. mlx-vlm scales only those passed in, so token ids give nonsense."""

    def __call__(self, inputs: mx.array, cache: Any = None, inputs_embeds: mx.array | None = None) -> Any:
        embeddings = self.embed_tokens(inputs) if inputs_embeds is None else inputs_embeds
        return super().__call__(inputs, cache, embeddings)


class _ResumingGemma(Gemma4TextModel):
    """Lets an image's tokens attend to each other after a cached prefix. mlx-vlm silently does not."""

    def _apply_blockwise_bidirectional_overlay(
        self, base_mask: mx.array, mm_token_type_ids: mx.array
    ) -> mx.array:
        cached = base_mask.shape[-1] - base_mask.shape[-2]
        new = super()._apply_blockwise_bidirectional_overlay(base_mask[..., cached:], mm_token_type_ids)
        old = mx.broadcast_to(base_mask[..., :cached], (*new.shape[:-1], cached))
        return mx.concatenate([old, new], axis=-1)


class _EagerDeltaNet(Qwen3_5GatedDeltaNet):
    """Evaluates its state at once. A lazy state keeps every layer's inputs alive until the chunk ends."""

    def __call__(self, inputs: mx.array, mask: mx.array | None = None, cache: Any = None) -> mx.array:
        output = super().__call__(inputs, mask, cache)
        if cache is not None and inputs.shape[1] > 1:
            mx.async_eval(cache.state)  # type: ignore[no-untyped-call]
        return output


_PATCHED_CLASSES: dict[type, type] = {
    GraniteMoEModel: _ScaledGranite,
    Gemma4TextModel: _ResumingGemma,
    Qwen3_5GatedDeltaNet: _EagerDeltaNet,
}


def quantize_weights(network: Any, checkpoint: Checkpoint, bits: int, kind: str) -> None:
    """Replaces the weights with quantized ones, which are made once and kept in the cache as `kind`."""
    name = checkpoint.name
    if any("scales" in module for module in network.modules()):
        return
    if not is_on_gpu():
        log.warning("%s keeps its full weights: on a CPU, MLX is many times slower with %d bits", name, bits)
        return
    _quantize(network, bits)
    try:
        network.load_weights(list(_cached_weights(network, checkpoint, f"mlx-{kind}{bits}").items()))
    except ModelError as error:  # The cache is full or read-only.
        log.warning("%s is quantized again at each load: %s", name, error)


def load_weights(network: Any) -> None:
    """Reads the weights into memory."""
    if mx.default_device().type == mx.DeviceType.cpu:
        network.set_dtype(mx.float32)  # Only fp32 reaches BLAS, and bf16 experts crash on a CPU.
    _evaluate_one_by_one(network)


def is_on_gpu() -> bool:
    return mx.default_device().type == mx.DeviceType.gpu


def _quantize(network: Any, bits: int) -> None:
    """Quantizes lazily, reading nothing. As in mlx-vlm's conversions, the vision encoder stays in floats."""
    choose = getattr(network, "quant_predicate", None) or (lambda path, module: True)
    may_halve = getattr(network, "cast_predicate", None) or (lambda path: True)

    def halve(path: str, array: mx.array) -> mx.array:
        return array.astype(mx.bfloat16) if array.dtype == mx.float32 and may_halve(path) else array

    def layout(path: str, module: Any) -> dict[str, Any] | bool:
        if skip_multimodal_module(path) or not hasattr(module, "to_quantized"):
            return False
        choice = choose(path, module)  # Some architectures keep their routers wider.
        widths = module.weight.shape[1:]  # Both of an expert's, so that its groups match a streamed one's.
        group = next((group for group in _GROUPS if not any(width % group for width in widths)), None)
        if not choice or not group:
            return False
        return {"group_size": group, "bits": choice.get("bits", bits) if isinstance(choice, dict) else bits}

    network.update(tree_map_with_path(halve, network.parameters()))
    quantize(network, class_predicate=layout)


def _cached_weights(network: Any, checkpoint: Checkpoint, kind: str) -> dict[str, mx.array]:
    def save(folder: Path) -> None:
        _evaluate_one_by_one(network)
        try:
            mx.save_safetensors(str(folder / _FILE), dict(tree_flatten(network.parameters())))
        except RuntimeError as error:  # How MLX reports a full disk.
            raise OSError(str(error)) from error

    return checkpoint.derive(kind, [_FORMAT, version("mlx-vlm")], save, _read)


def _read(folder: Path) -> dict[str, mx.array]:
    arrays = mx.load(str(folder / _FILE))
    assert isinstance(arrays, dict)
    return arrays


def _evaluate_one_by_one(network: Any) -> None:
    """Evaluates the weights so that only one original at a time is in memory beside its converted form."""
    for array in dict(tree_flatten(network.parameters())).values():
        scheduler.preemption_point()
        mx.eval(array)
        mx.clear_cache()
