"""Fits Granite's mixture of experts to the CPU path. Its four multipliers become the gains of matrices."""

import math
from dataclasses import replace
from typing import Any

from metal.cpu.kernels import Kernels
from metal.cpu.transformer import Transformer
from metal.cpu.weights import HEAD_SIZES
from vlm_engine.backends.cpu import weights as on_cpu
from vlm_engine.backends.cpu import weights as quantized
from vlm_engine.backends.cpu.backend import MIXTURE_CHUNK_TOKENS, CpuBackend, head_size
from vlm_engine.backends.mlx.moe import find_moe
from vlm_engine.config import Options
from vlm_engine.hub.models import Checkpoint
from vlm_engine.moe.cache import ExpertCache

_ROOT = "language_model.model"


def why_unsupported(network: Any) -> str | None:
    if network.config.rope_scaling:
        return "there is no CPU kernel for scaled rotary positions"
    if head_size(network.config) not in HEAD_SIZES:
        return f"there is no CPU kernel for attention heads of {head_size(network.config)}"
    return on_cpu.why_experts_unsupported(find_moe(network)) or quantized.why_not_convertible(
        network, _dense(network)
    )


def accelerate(
    checkpoint: Checkpoint, network: Any, kernels: Kernels, options: Options
) -> tuple[CpuBackend, ExpertCache | None]:
    config, mixture, layers = network.config, find_moe(network), []
    experts, cache = on_cpu.open_experts(checkpoint, mixture, kernels, options, config.residual_multiplier)
    weights = quantized.quantized_weights(checkpoint, _dense(network), options)
    query_gain = config.attention_multiplier * math.sqrt(head_size(config))
    for at in (f"{_ROOT}.layers.{index}" for index in range(config.num_hidden_layers)):
        layer = weights.llama_layer(at, config.rms_norm_eps, weights.matrix(f"{at}.{mixture.wiring.router}"))
        output = replace(layer.output, gain=config.residual_multiplier)
        layers.append(replace(layer, query=replace(layer.query, gain=query_gain), output=output))
    table = weights.matrix(f"{_ROOT}.embed_tokens")
    head = table if config.tie_word_embeddings else weights.matrix("language_model.lm_head")
    path = CpuBackend(
        kernels,
        embed_prompt=None,
        embeddings=replace(table, gain=config.embedding_multiplier),
        decoder=Transformer(kernels, layers, head_size(config), config.rope_theta, experts),
        final_norm=weights.norm(f"{_ROOT}.norm", config.rms_norm_eps),
        head=replace(head, gain=1 / config.logits_scaling),
        chunk_tokens=MIXTURE_CHUNK_TOKENS,
    )
    return path, cache


def _dense(network: Any) -> list[str]:
    return [path for path in quantized.paths_with_weights(network) if ".switch_mlp." not in path]
