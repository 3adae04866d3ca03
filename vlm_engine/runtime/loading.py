"""Loads a checkpoint through mlx-vlm, and picks the path that runs it."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_vlm.utils import load, load_config

from metal.cpu.kernels import Kernels
from vlm_engine.answering.calibration import calibrated
from vlm_engine.errors import ModelError
from vlm_engine.experts.cache import ExpertCache
from vlm_engine.families import package_of
from vlm_engine.hub.checkpoint import Checkpoint
from vlm_engine.options import KvBits, Options, read_kv
from vlm_engine.planning.checkpoint import read_shape
from vlm_engine.runtime.backend import Backend, Reuse
from vlm_engine.runtime.cpu import grafts, granite, smolvlm
from vlm_engine.runtime.cpu.path import CpuPath
from vlm_engine.runtime.mixtures.wiring import find_mixture
from vlm_engine.runtime.mlx.mending import mend
from vlm_engine.runtime.mlx.opening import open_path
from vlm_engine.runtime.model import Model
from vlm_engine.runtime.prompts import Prompter

log = logging.getLogger(__name__)

_WHOLLY_IN_KERNELS = {"granitemoe": granite, "idefics3": smolvlm, "smolvlm": smolvlm}


def load_model(checkpoint: Checkpoint, kernels: Kernels | None, options: Options) -> Model:
    model = _open(checkpoint, kernels, options)
    model = replace(model, kv=_kv_bits(model, checkpoint, options))
    if options.context_bytes is None:
        return model
    is_wide = not isinstance(model.backend, CpuPath) and mx.default_device().type == mx.DeviceType.cpu
    room = read_shape(checkpoint.folder).tokens_within(options.context_bytes, 4 if is_wide else 2, model.kv)
    if room >= (model.context_tokens or room):
        return model
    log.warning("With its cache at %s, %s has room for %d tokens", model.kv or "full width", model.name, room)
    return replace(model, context_tokens=max(1, room))


def _kv_bits(model: Model, checkpoint: Checkpoint, options: Options) -> KvBits | None:
    if options.kv == "off":
        return None
    if model.drafter or model.backend.reuse is Reuse.NOTHING:
        log.warning("The cache of %s stays uncompressed, since mlx-vlm's own loop runs it", model.name)
        return None
    bits = read_kv(options.kv) or calibrated(model, checkpoint, options.weight_bits)
    bits.widths(model.backend.growing_layers)  # Refuses layers that it does not have.
    return bits


def _open(checkpoint: Checkpoint, kernels: Kernels | None, options: Options) -> Model:
    network, processor = load(str(checkpoint.folder), lazy=True, trust_remote_code=False)
    limits = (_context_tokens(checkpoint.folder), options.context_tokens)
    context_tokens = min(filter(None, limits), default=None)
    prompter = Prompter(processor, network.config, options.picture_side)
    mend(network)
    if options.expert_cache_bytes:
        options = _for_streaming(checkpoint.name, network, options)
    if kernels and (opened := _accelerate(checkpoint, network, kernels, options)):
        if isinstance(opened[0], CpuPath) and prompter.takes_pictures:
            smolvlm.resize_once(processor)
        return Model(checkpoint.name, prompter, opened[0], context_tokens, experts=opened[1])
    backend, drafter, experts = open_path(checkpoint, network, options)
    return Model(checkpoint.name, prompter, backend, context_tokens, drafter, experts=experts)


def release_buffers() -> None:
    mx.clear_cache()


def _for_streaming(name: str, network: Any, options: Options) -> Options:
    try:
        find_mixture(network)
    except ModelError as error:
        raise ModelError(f"Cannot stream {name}: {error}") from error
    if options.draft_model:  # Checking a draft reads the experts of all its tokens, right or wrong.
        log.warning("%s runs without its drafter, since its experts are streamed", name)
    return replace(options, draft_model=None)


def _accelerate(
    checkpoint: Checkpoint, network: Any, kernels: Kernels, options: Options
) -> tuple[Backend, ExpertCache | None] | None:
    obstacle: str | None = "a draft model needs the MLX path"
    if not options.draft_model:
        way = _WHOLLY_IN_KERNELS.get(package_of(network), grafts)
        try:
            if (obstacle := way.find_obstacle(network)) is None:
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
