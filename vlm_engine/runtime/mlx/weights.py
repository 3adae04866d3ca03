"""Brings a lazily loaded network's weights into memory, in the form that suits the device."""

import logging
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn.layers.quantized import quantize
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_vlm.utils import skip_multimodal_module

from vlm_engine import scheduler
from vlm_engine.errors import ModelError
from vlm_engine.hub.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_FORMAT = 2  # Raise this when what is stored changes.
_FILE = "weights.safetensors"
_GROUPS = (64, 32)


def narrow(network: Any, checkpoint: Checkpoint, bits: int, kind: str) -> None:
    """Swaps the weights for quantized ones, which are made once and kept in the cache as `kind`."""
    name = checkpoint.name
    if any("scales" in module for module in network.modules()):
        return
    if not has_fast_narrow_weights():
        log.warning("%s keeps its full weights: on a CPU, MLX is many times slower with %d bits", name, bits)
        return
    _quantize(network, bits)
    try:
        network.load_weights(list(_stored(network, checkpoint, f"mlx-{kind}{bits}").items()))
    except ModelError as error:  # The cache is full or read-only.
        log.warning("%s is quantized again at each load: %s", name, error)


def bring_in(network: Any) -> None:
    if mx.default_device().type == mx.DeviceType.cpu:
        network.set_dtype(mx.float32)  # Only fp32 reaches BLAS, and bf16 experts crash on a CPU.
    _evaluate_singly(network)


def has_fast_narrow_weights() -> bool:
    return mx.default_device().type == mx.DeviceType.gpu


def _quantize(network: Any, bits: int) -> None:
    """Lazily, so that it reads nothing. As in mlx-vlm's own conversions, the vision tower stays in floats."""
    choose = getattr(network, "quant_predicate", None) or (lambda path, module: True)
    may_halve = getattr(network, "cast_predicate", None) or (lambda path: True)

    def halve(path: str, array: mx.array) -> mx.array:
        return array.astype(mx.bfloat16) if array.dtype == mx.float32 and may_halve(path) else array

    def layout(path: str, module: Any) -> dict[str, Any] | bool:
        if skip_multimodal_module(path) or not hasattr(module, "to_quantized"):
            return False
        choice = choose(path, module)  # Some architectures keep their routers wider.
        widths = module.weight.shape[1:]  # Both of an expert's, so that it is rounded as a streamed one is.
        group = next((group for group in _GROUPS if not any(width % group for width in widths)), None)
        if not choice or not group:
            return False
        return {"group_size": group, "bits": choice.get("bits", bits) if isinstance(choice, dict) else bits}

    network.update(tree_map_with_path(halve, network.parameters()))
    quantize(network, class_predicate=layout)


def _stored(network: Any, checkpoint: Checkpoint, kind: str) -> dict[str, mx.array]:
    def save(folder: Path) -> None:
        _evaluate_singly(network)
        try:
            mx.save_safetensors(str(folder / _FILE), dict(tree_flatten(network.parameters())))
        except RuntimeError as error:  # How MLX reports a full disk.
            raise OSError(str(error)) from error

    return checkpoint.derive(kind, [_FORMAT, version("mlx-vlm")], save, _read)


def _read(folder: Path) -> dict[str, mx.array]:
    arrays = mx.load(str(folder / _FILE))
    assert isinstance(arrays, dict)
    return arrays


def _evaluate_singly(network: Any) -> None:
    """So that only one original at a time is in memory beside what is made from it."""
    for array in dict(tree_flatten(network.parameters())).values():
        scheduler.give_way()
        mx.eval(array)
        mx.clear_cache()
