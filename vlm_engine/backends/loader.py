"""Loads a checkpoint through mlx-vlm, and picks the backend that runs it."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_vlm.utils import load, load_config

from metal.cpu.kernels import Kernels
from vlm_engine.backends.base import ModelBackend, PrefixReuse
from vlm_engine.backends.calibration import calibrate_kv
from vlm_engine.backends.cpu import granite, hybrid, smolvlm
from vlm_engine.backends.cpu.backend import CpuBackend
from vlm_engine.backends.mlx import network as weights
from vlm_engine.backends.mlx.backend import MlxBackend
from vlm_engine.backends.mlx.cache import ForwardPass
from vlm_engine.backends.mlx.generic import Drafter, GenericBackend, Interleaver, load_draft
from vlm_engine.backends.mlx.moe import StreamedExperts, find_moe
from vlm_engine.backends.mlx.network import apply_patches
from vlm_engine.backends.model import RuntimeModel
from vlm_engine.backends.prompts import PromptEncoder
from vlm_engine.config import KvBits, MlxLimits, Options, find_family, model_type_of, parse_kv
from vlm_engine.errors import ModelError
from vlm_engine.hub.models import Checkpoint
from vlm_engine.moe.cache import ExpertCache
from vlm_engine.planning.spec import read_spec

log = logging.getLogger(__name__)

_WHOLLY_IN_KERNELS = {"granitemoe": granite, "idefics3": smolvlm, "smolvlm": smolvlm}

_are_set = False

# MERGED
# Loads a checkpoint through mlx-vlm, and picks the path that runs it.


def load_model(checkpoint: Checkpoint, kernels: Kernels | None, options: Options) -> RuntimeModel:
    model = _open(checkpoint, kernels, options)
    model = replace(model, kv=_kv_bits(model, checkpoint, options))
    if options.context_bytes is None:
        return model
    is_wide = not isinstance(model.backend, CpuBackend) and mx.default_device().type == mx.DeviceType.cpu
    room = read_spec(checkpoint.folder).tokens_within(options.context_bytes, 4 if is_wide else 2, model.kv)
    if room >= (model.context_tokens or room):
        return model
    log.warning("With its cache at %s, %s has room for %d tokens", model.kv or "full width", model.name, room)
    return replace(model, context_tokens=max(1, room))


def _kv_bits(model: RuntimeModel, checkpoint: Checkpoint, options: Options) -> KvBits | None:
    if options.kv == "off":
        return None
    if model.drafter or model.backend.reuse is PrefixReuse.NOTHING:
        log.warning("The cache of %s stays uncompressed, since mlx-vlm's own loop runs it", model.name)
        return None
    bits = parse_kv(options.kv) or calibrate_kv(model, checkpoint, options.weight_bits)
    bits.widths(model.backend.full_attention_layers)  # Refuses layers that it does not have.
    return bits


def _open(checkpoint: Checkpoint, kernels: Kernels | None, options: Options) -> RuntimeModel:
    network, processor = load(str(checkpoint.folder), lazy=True, trust_remote_code=False)
    limits = (_context_tokens(checkpoint.folder), options.context_tokens)
    context_tokens = min(filter(None, limits), default=None)
    prompt_encoder = PromptEncoder(processor, network.config, options.picture_side)
    apply_patches(network)
    if options.expert_cache_bytes:
        options = _for_streaming(checkpoint.name, network, options)
    if kernels and (opened := _accelerate(checkpoint, network, kernels, options)):
        if isinstance(opened[0], CpuBackend) and prompt_encoder.takes_pictures:
            smolvlm.resize_once(processor)
        return RuntimeModel(checkpoint.name, prompt_encoder, opened[0], context_tokens, experts=opened[1])
    backend, drafter, experts = open_path(checkpoint, network, options)
    return RuntimeModel(checkpoint.name, prompt_encoder, backend, context_tokens, drafter, experts=experts)


def release_buffers() -> None:
    mx.clear_cache()


def _for_streaming(name: str, network: Any, options: Options) -> Options:
    try:
        find_moe(network)
    except ModelError as error:
        raise ModelError(f"Cannot stream {name}: {error}") from error
    if options.draft_model:  # Checking a draft reads the experts of all its tokens, right or wrong.
        log.warning("%s runs without its drafter, since its experts are streamed", name)
    return replace(options, draft_model=None)


def _accelerate(
    checkpoint: Checkpoint, network: Any, kernels: Kernels, options: Options
) -> tuple[ModelBackend, ExpertCache | None] | None:
    obstacle: str | None = "a draft model needs the MLX path"
    if not options.draft_model:
        way = _WHOLLY_IN_KERNELS.get(model_type_of(network), hybrid)
        try:
            if (obstacle := way.why_unsupported(network)) is None:
                return way.accelerate(checkpoint, network, kernels, options)  # type: ignore[no-any-return]
        except ModelError as error:  # Such as a cache folder that is full or read-only.
            if type(error) is not ModelError or options.expert_cache_bytes:
                raise
            obstacle = str(error)
    log.warning("%s is on the slow path, plain MLX on the CPU: %s", checkpoint.name, obstacle)
    return None


def _context_tokens(folder: Path) -> int | None:
    config = load_config(folder)
    text_config = config.get("text_config") or config.get("llm_config") or {}
    tokens = text_config.get("max_position_embeddings") or config.get("max_position_embeddings")
    return int(tokens) if tokens else None


# MERGED
# Makes a network ready to run on MLX.


def open_path(
    checkpoint: Checkpoint, network: Any, options: Options
) -> tuple[MlxBackend | GenericBackend, Drafter | None, ExpertCache | None]:
    """`network` is lazily loaded. Dropping it and what this returns frees everything."""
    name, streamed = checkpoint.name, None
    set_limits(options.mlx_limits)
    if options.expert_cache_bytes:
        bits = options.weight_bits if weights.has_fast_quantized_matmul() else None
        streamed = StreamedExperts(checkpoint, find_moe(network), bits, options.expert_cache_bytes)
    if options.weight_bits is not None:
        weights.quantize_weights(network, checkpoint, options.weight_bits, "dense" if streamed else "weights")
    drafter = _open_drafter(name, network, options)
    weights.load_weights(network)
    if streamed:
        streamed.look_ahead()
    if family := find_family(network):
        path = MlxBackend(ForwardPass(network, family), streams=bool(streamed))
        return path, drafter, streamed.cache if streamed else None
    log.warning("%s reads every prompt afresh: reuse is not proved for its architecture", name)
    return GenericBackend(drafter.turns if drafter else Interleaver(network)), drafter, None


def _open_drafter(name: str, network: Any, options: Options) -> Drafter | None:
    if options.draft_model is None:  # The one switch for speculation.
        return None
    draft, kind = load_draft(options.draft_model, name, network)
    weights.load_weights(draft)
    return Drafter(Interleaver(network, draft), draft, kind)


# MERGED
# Tells MLX's allocator how much it may use.


def set_limits(limits: MlxLimits | None) -> None:
    """Binds the whole process. With none given, it keeps those in force, or else wires as mlx-vlm would."""
    global _are_set
    if _are_set and limits is None:
        return
    _are_set = True
    mx.synchronize()  # The wired limit must not change under a paused request's last step.
    # Only Metal has a working set, and it refuses to wire more than that.
    working_set = int(mx.device_info().get("max_recommended_working_set_size", 0))
    if limits:
        mx.set_memory_limit(limits.memory)
        mx.set_cache_limit(limits.cache)
    if working_set:
        mx.set_wired_limit(min(limits.wired, working_set) if limits else working_set)
