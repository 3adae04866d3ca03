"""Builds the CPU backend for Granite's mixture of experts. Its four multipliers become gains of matrices."""

import math
from dataclasses import replace
from typing import Any

from metal.cpu.kernels import Kernels
from metal.cpu.transformer import Transformer
from metal.cpu.weights import HEAD_SIZES
from vlm_engine.backends.cpu.backend import MOE_CHUNK_TOKENS, CpuBackend, head_size
from vlm_engine.backends.cpu.weights import (
    open_experts,
    paths_with_weights,
    quantized_weights,
    why_experts_unsupported,
    why_not_convertible,
)
from vlm_engine.backends.mlx.moe import find_moe
from vlm_engine.config import Options
from vlm_engine.hub.models import Checkpoint
from vlm_engine.moe.cache import ExpertCache

_ROOT = "language_model.model"


def why_unsupported(network: Any) -> str | None:
    """Returns why the kernels cannot run this model, or None if they can."""
    if network.config.rope_scaling:
        return "there is no CPU kernel for scaled rotary positions"
    if head_size(network.config) not in HEAD_SIZES:
        return f"there is no CPU kernel for attention heads of {head_size(network.config)}"
    return why_experts_unsupported(find_moe(network)) or why_not_convertible(network, _dense_paths(network))


def build_backend(
    checkpoint: Checkpoint, network: Any, kernels: Kernels, options: Options
) -> tuple[CpuBackend, ExpertCache | None]:
    config, moe, layers = network.config, find_moe(network), []
    experts, cache = open_experts(checkpoint, moe, kernels, options, config.residual_multiplier)
    weights = quantized_weights(checkpoint, _dense_paths(network), options)
    query_gain = config.attention_multiplier * math.sqrt(head_size(config))
    for at in (f"{_ROOT}.layers.{index}" for index in range(config.num_hidden_layers)):
        layer = weights.llama_layer(
            at, config.rms_norm_eps, weights.matrix(f"{at}.{moe.architecture.router}")
        )
        output = replace(layer.output, gain=config.residual_multiplier)
        layers.append(replace(layer, query=replace(layer.query, gain=query_gain), output=output))
    table = weights.matrix(f"{_ROOT}.embed_tokens")
    head = table if config.tie_word_embeddings else weights.matrix("language_model.lm_head")
    backend = CpuBackend(
        kernels,
        embed_prompt=None,
        embeddings=replace(table, gain=config.embedding_multiplier),
        decoder=Transformer(kernels, layers, head_size(config), config.rope_theta, experts),
        final_norm=weights.norm(f"{_ROOT}.norm", config.rms_norm_eps),
        head=replace(head, gain=1 / config.logits_scaling),
        chunk_tokens=MOE_CHUNK_TOKENS,
    )
    return backend, cache


def _dense_paths(network: Any) -> list[str]:
    return [path for path in paths_with_weights(network) if ".switch_mlp." not in path]
