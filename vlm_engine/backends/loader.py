"""Loads a checkpoint through mlx-vlm, and picks the backend that runs it.

On Linux, the CPU kernels run all of an architecture that they know, and the matrices and experts of some
others. Everything else, and everything on a Mac, runs on MLX.
"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_vlm.utils import load, load_config

from metal.cpu.kernels import Kernels
from vlm_engine.backends.base import Drafter, ModelBackend, PrefixReuse, RuntimeModel
from vlm_engine.backends.calibration import calibrate_kv
from vlm_engine.backends.cpu import granite, hybrid, smolvlm
from vlm_engine.backends.cpu.backend import CpuBackend
from vlm_engine.backends.mlx.backend import MlxBackend
from vlm_engine.backends.mlx.cache import ForwardPass
from vlm_engine.backends.mlx.generic import GenericBackend, Interleaver, load_drafter
from vlm_engine.backends.mlx.moe import StreamedExperts, find_moe
from vlm_engine.backends.mlx.network import apply_patches, is_on_gpu, load_weights, quantize_weights
from vlm_engine.backends.prompts import PromptEncoder
from vlm_engine.config import KvBits, MlxLimits, Options, find_family, model_type_of, parse_kv
from vlm_engine.errors import ModelError
from vlm_engine.hub.models import Checkpoint
from vlm_engine.moe.cache import ExpertCache
from vlm_engine.planning.spec import read_spec

log = logging.getLogger(__name__)

_CPU_ARCHITECTURES = {"granitemoe": granite, "idefics3": smolvlm, "smolvlm": smolvlm}
"""The architectures whose layers all run in the CPU kernels, and the module that builds each backend."""

_are_limits_set = False


def load_model(checkpoint: Checkpoint, kernels: Kernels | None, options: Options) -> RuntimeModel:
    """Loads a model. Dropping the result frees all of it."""
    model = _load_network(checkpoint, kernels, options)
    model = replace(model, kv=_choose_kv_bits(model, checkpoint, options))
    if options.context_bytes is None:
        return model
    is_fp32 = not isinstance(model.backend, CpuBackend) and mx.default_device().type == mx.DeviceType.cpu
    tokens = read_spec(checkpoint.folder).tokens_within(options.context_bytes, 4 if is_fp32 else 2, model.kv)
    if tokens >= (model.context_tokens or tokens):
        return model
    log.warning(
        "With its cache at %s, %s has room for %d tokens", model.kv or "full width", model.name, tokens
    )
    return replace(model, context_tokens=max(1, tokens))


def _choose_kv_bits(model: RuntimeModel, checkpoint: Checkpoint, options: Options) -> KvBits | None:
    if options.kv == "off":
        return None
    if model.drafter or model.backend.prefix_reuse is PrefixReuse.NONE:
        log.warning("The cache of %s stays uncompressed, since mlx-vlm's own loop runs it", model.name)
        return None
    bits = parse_kv(options.kv) or calibrate_kv(model, checkpoint, options.weight_bits)
    bits.widths(model.backend.full_attention_layers)  # Raises if it names a layer that the model lacks.
    return bits


def _load_network(checkpoint: Checkpoint, kernels: Kernels | None, options: Options) -> RuntimeModel:
    network, processor = load(str(checkpoint.folder), lazy=True, trust_remote_code=False)
    limits = (_max_positions(checkpoint.folder), options.context_tokens)
    context_tokens = min(filter(None, limits), default=None)
    encoder = PromptEncoder(processor, network.config, options.picture_side)
    apply_patches(network)
    if options.expert_cache_bytes:
        options = _options_for_streaming(checkpoint.name, network, options)
    drafter = None
    if kernels and (built := _build_on_cpu(checkpoint, network, kernels, options)):
        backend, experts = built
        if isinstance(backend, CpuBackend) and encoder.takes_images:
            smolvlm.resize_once(processor)
    else:
        backend, experts, drafter = _build_on_mlx(checkpoint, network, options)
    return RuntimeModel(checkpoint.name, encoder, backend, context_tokens, drafter, experts=experts)


def _max_positions(folder: Path) -> int | None:
    config = load_config(folder)
    text_config = config.get("text_config") or config.get("llm_config") or {}
    tokens = text_config.get("max_position_embeddings") or config.get("max_position_embeddings")
    return int(tokens) if tokens else None


def _options_for_streaming(name: str, network: Any, options: Options) -> Options:
    try:
        find_moe(network)
    except ModelError as error:
        raise ModelError(f"Cannot stream {name}: {error}") from error
    if options.draft_model:  # Checking a draft would read the experts of all its tokens, right or wrong.
        log.warning("%s runs without its drafter, since its experts are streamed", name)
    return replace(options, draft_model=None)


def _build_on_cpu(
    checkpoint: Checkpoint, network: Any, kernels: Kernels, options: Options
) -> tuple[ModelBackend, ExpertCache | None] | None:
    """Returns None, and logs why, if the CPU kernels cannot run this model."""
    reason: str | None = "a draft model needs the MLX path"
    if not options.draft_model:
        builder = _CPU_ARCHITECTURES.get(model_type_of(network), hybrid)
        try:
            if (reason := builder.why_unsupported(network)) is None:
                return builder.build_backend(checkpoint, network, kernels, options)  # type: ignore[no-any-return]
        except ModelError as error:  # Such as a cache folder that is full or read-only.
            if type(error) is not ModelError or options.expert_cache_bytes:
                raise
            reason = str(error)
    log.warning("%s is on the slow path, plain MLX on the CPU: %s", checkpoint.name, reason)
    return None


def _build_on_mlx(
    checkpoint: Checkpoint, network: Any, options: Options
) -> tuple[ModelBackend, ExpertCache | None, Drafter | None]:
    streamed = None
    _set_limits(options.mlx_limits)
    if options.expert_cache_bytes:
        bits = options.weight_bits if is_on_gpu() else None  # Quantized weights are slow on a CPU.
        streamed = StreamedExperts(checkpoint, find_moe(network), bits, options.expert_cache_bytes)
    if options.weight_bits is not None:
        quantize_weights(network, checkpoint, options.weight_bits, "dense" if streamed else "weights")
    drafter = load_drafter(options.draft_model, checkpoint.name, network) if options.draft_model else None
    load_weights(network)
    if streamed:
        streamed.enable_prefetch()
    if family := find_family(network):
        backend = MlxBackend(ForwardPass(network, family), streams_experts=bool(streamed))
        return backend, streamed.cache if streamed else None, drafter
    log.warning("%s runs without the prefix cache or batching: its architecture is untested", checkpoint.name)
    return GenericBackend(drafter.interleaver if drafter else Interleaver(network)), None, drafter


def _set_limits(limits: MlxLimits | None) -> None:
    """Sets MLX's memory limits for the whole process.

    With no `limits`, it keeps those already set, or else wires as much memory as mlx-vlm would.
    """
    global _are_limits_set
    if _are_limits_set and limits is None:
        return
    _are_limits_set = True
    mx.synchronize()  # The wired limit must not change while a paused request's last step is still running.
    # Only Metal has a working set, and it refuses to wire more than that.
    working_set = int(mx.device_info().get("max_recommended_working_set_size", 0))
    if limits:
        mx.set_memory_limit(limits.memory)
        mx.set_cache_limit(limits.cache)
    if working_set:
        mx.set_wired_limit(min(limits.wired, working_set) if limits else working_set)
