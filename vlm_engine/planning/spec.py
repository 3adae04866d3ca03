"""A model's dimensions, read from its config.json and the headers of its weights."""

import bisect
import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from metal.codec import BLOCK_TOKENS, SINK_TOKENS, KVCodec, blocks_to_pack
from vlm_engine.config import KvBits
from vlm_engine.errors import ModelError
from vlm_engine.hub.files import list_shards, list_tensors

GROUP_SIZE = 64
"""Quantized weights share a 16-bit scale and offset in groups of this many."""

ModelConfig = Mapping[str, Any]

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_DEFAULT_CONTEXT = 8192
_MAX_LAYERS = 10_000

_VISION_WORDS = ("vision", "visual", "connector", "projector")


class UnknownModelSpec(ModelError):
    """The planner cannot size this model, although mlx-vlm may be able to run it."""


def quantized_bytes(parameters: int, bits: int) -> int:
    """Returns the size of quantized weights, with their scales and offsets."""
    return parameters * bits // 8 + parameters * 4 // GROUP_SIZE


@dataclass(frozen=True)
class AttentionSpec:
    """A group of attention layers whose keys and values have the same size."""

    layers: int
    kv_heads: int
    head_size: int
    window: int | None = None

    def bytes(self, tokens: int, bytes_per_value: int, bits: KvBits | None) -> int:
        """Returns the size of these layers' KV cache, compressed to `bits` if that is given."""
        unpacked, packed = min(tokens, self.window or tokens), 0
        if bits and self.window is None and (blocks := blocks_to_pack(tokens)):
            packed = blocks * sum(
                KVCodec(self.head_size, *each).block_bytes for each in bits.widths(self.layers)
            )
            unpacked = 2 * BLOCK_TOKENS + SINK_TOKENS  # The most that are ever waiting to be packed.
        return self.kv_heads * (packed + self.layers * 2 * unpacked * self.head_size * bytes_per_value)


@dataclass(frozen=True)
class ExpertsSpec:
    """The experts of a mixture-of-experts model. Each token uses `active` of a layer's `count`."""

    layers: int
    count: int
    active: int
    parameters_each: int

    @property
    def parameters(self) -> int:
        return self.layers * self.count * self.parameters_each

    @property
    def idle_parameters(self) -> int:
        """The parameters of the experts that one token does not use."""
        return self.layers * (self.count - self.active) * self.parameters_each


@dataclass(frozen=True)
class VisionSpec:
    """The vision encoder."""

    layers: int
    width: int
    mlp_width: int
    patch_side: int
    patches_per_token: int
    parameters: int
    fixed_patches: int | None = None
    """Set if the processor resizes every image to the same area."""

    @property
    def fixed_side(self) -> int | None:
        return self.fixed_patches and math.isqrt(self.fixed_patches) * self.patch_side

    def patches(self, side: int) -> int:
        return self.fixed_patches or (side // self.patch_side) ** 2

    def tokens(self, side: int) -> int:
        return self.patches(side) // self.patches_per_token

    def flops(self, side: int) -> int:
        patches = self.patches(side)
        return 2 * self.parameters * patches + 4 * self.layers * self.width * patches**2


@dataclass(frozen=True)
class ModelSpec:
    """The dimensions that decide a model's memory and speed, for any architecture."""

    architecture: str
    width: int
    mlp_width: int
    vocabulary: int
    max_context: int
    attention: tuple[AttentionSpec, ...]
    recurrent_bytes: int
    """The state of the linear-attention layers. It does not grow with the context."""
    experts: ExpertsSpec | None
    vision: VisionSpec | None
    text_parameters: int
    lookup_parameters: int
    """The parameters in embedding tables, of which a token reads only its own row."""
    file_bytes: int
    stored_bits: int | None
    """None for a checkpoint that is not quantized."""

    @property
    def parameters(self) -> int:
        return self.text_parameters + (self.vision.parameters if self.vision else 0)

    @property
    def active_parameters(self) -> int:
        """The parameters that are read for each token."""
        idle = self.experts.idle_parameters if self.experts else 0
        return self.text_parameters - self.lookup_parameters - idle

    def context_bytes(self, tokens: int, bytes_per_value: int = 2, bits: KvBits | None = None) -> int:
        return self.recurrent_bytes + sum(
            kind.bytes(tokens, bytes_per_value, bits) for kind in self.attention
        )

    def tokens_within(self, num_bytes: int, bytes_per_value: int, bits: KvBits | None) -> int:
        """Returns the longest context that fits in `num_bytes`."""
        lengths = range(1, self.max_context + 1)
        return bisect.bisect(lengths, num_bytes, key=lambda n: self.context_bytes(n, bytes_per_value, bits))


def spec_from_config(config: ModelConfig, file_bytes: int | None = None) -> ModelSpec:
    """Reads a model's config.json. What it does not state is assumed to be as in Llama.

    Without `file_bytes`, the size is estimated for an mlx-vlm conversion, which leaves the vision encoder at
    16 bits. Raises `ValueError`, `TypeError` or `AttributeError` if the config describes no transformer.
    """
    text = config.get("text_config") or config.get("llm_config") or config.get("language_config") or config
    width, vocabulary = _number(text, "hidden_size"), _number({**config, **text}, "vocab_size")
    kinds, experts, vision = _layer_kinds(text), _experts(text), _vision(config, width)
    is_tied = config.get("tie_word_embeddings", text.get("tie_word_embeddings", False))
    # A tied table is also the output layer, so every token reads all of it.
    lookup = vocabulary * (0 if is_tied else width)
    lookup += vocabulary * len(kinds) * (text.get("hidden_size_per_layer_input") or 0)
    parameters = lookup + vocabulary * width + sum(_mixer_parameters(text, kind) for kind in kinds)
    parameters += len(kinds) * 3 * width * _dense_mlp_width(text) + (experts.parameters if experts else 0)
    bits = (config.get("quantization") or config.get("quantization_config") or {}).get("bits")
    if file_bytes is None:
        file_bytes = quantized_bytes(parameters, bits) if bits else 2 * parameters
        file_bytes += 2 * vision.parameters if vision else 0
    cached_kinds = Counter(kinds[: len(kinds) - (text.get("num_kv_shared_layers") or 0)])
    return ModelSpec(
        architecture=str(config.get("model_type", "unknown")),
        width=width,
        mlp_width=_dense_mlp_width(text) + (experts.active * _expert_width(text) if experts else 0),
        vocabulary=vocabulary,
        max_context=_number({**config, **text}, "max_position_embeddings", default=_DEFAULT_CONTEXT),
        attention=tuple(
            _attention(text, kind, count) for kind, count in cached_kinds.items() if kind != _LINEAR
        ),
        recurrent_bytes=cached_kinds[_LINEAR] * _recurrent_bytes(text) if cached_kinds[_LINEAR] else 0,
        experts=experts,
        vision=vision,
        text_parameters=parameters,
        lookup_parameters=lookup,
        file_bytes=file_bytes,
        stored_bits=int(bits) if bits else None,
    )


def _number(config: ModelConfig, *names: str, default: int | None = None) -> int:
    """Returns the first of `names` that is set, since model families name the same thing differently."""
    value = next((config[name] for name in names if config.get(name)), default)
    if not isinstance(value, int) or value < 0:
        raise ValueError(f"it has no {names[0]}" if value is None else f"its {names[0]} is {value!r}")
    return value


def _layer_kinds(text: ModelConfig) -> list[str]:
    count = _number(text, "num_hidden_layers", "num_layers")
    if count > _MAX_LAYERS:
        raise ValueError(f"it claims {count} layers")
    has_state = "linear_num_value_heads" in text
    if kinds := text.get("layer_types"):
        # Any other kind is counted as full attention, which errs on the safe side.
        return [kind if kind == _SLIDING or (kind == _LINEAR and has_state) else _FULL for kind in kinds]
    if has_state:
        other, period = _LINEAR, _number(text, "full_attention_interval", default=4)
    else:
        other, period = _SLIDING, _number(text, "sliding_window_pattern", default=1)
    return [other if (index + 1) % period else _FULL for index in range(count)]


def _attention(text: ModelConfig, kind: str, layers: int) -> AttentionSpec:
    heads = _number(text, "num_attention_heads")
    kv_heads = _number(text, "num_key_value_heads", default=heads)
    size = _number(text, "head_dim", default=_number(text, "hidden_size") // heads)
    if kind == _SLIDING:
        return AttentionSpec(layers, kv_heads, size, _number(text, "sliding_window", default=0) or None)
    # Gemma 4's full layers differ from the rest, and newer configs say so layer by layer.
    per_layer: ModelConfig = next(iter((text.get("per_layer_config") or {}).values()), {})
    kv_heads = _number(
        text, "num_global_key_value_heads", default=per_layer.get("num_key_value_heads", kv_heads)
    )
    return AttentionSpec(
        layers, kv_heads, _number(text, "global_head_dim", default=per_layer.get("head_dim", size))
    )


def _linear_widths(text: ModelConfig) -> tuple[int, int]:
    return (
        _number(text, "linear_num_key_heads") * _number(text, "linear_key_head_dim"),
        _number(text, "linear_num_value_heads") * _number(text, "linear_value_head_dim"),
    )


def _recurrent_bytes(text: ModelConfig) -> int:
    """Returns a gated delta layer's state: an fp32 matrix per head, and its convolution's last inputs."""
    keys, values = _linear_widths(text)
    recent = _number(text, "linear_conv_kernel_dim", default=4) - 1
    return 4 * values * _number(text, "linear_key_head_dim") + 2 * recent * (2 * keys + values)


def _mixer_parameters(text: ModelConfig, kind: str) -> int:
    width = _number(text, "hidden_size")
    if kind == _LINEAR:
        keys, values = _linear_widths(text)
        return width * (2 * keys + 3 * values)
    attention = _attention(text, kind, 1)
    is_gated = text.get("attn_output_gate", "linear_num_value_heads" in text)
    heads = _number(text, "num_attention_heads") * (3 if is_gated else 2) + 2 * attention.kv_heads
    return width * heads * attention.head_size


def _expert_width(text: ModelConfig) -> int:
    return _number(text, "moe_intermediate_size", "intermediate_size")


def _experts(text: ModelConfig) -> ExpertsSpec | None:
    count = _number(text, "num_experts", "num_local_experts", "n_routed_experts", default=0)
    if not count:
        return None
    active = _number(text, "num_experts_per_tok", "top_k_experts", default=count)
    each = 3 * _number(text, "hidden_size") * _expert_width(text)
    return ExpertsSpec(_number(text, "num_hidden_layers", "num_layers"), count, min(active, count), each)


def _dense_mlp_width(text: ModelConfig) -> int:
    """Returns the width of the MLP that every token uses: Gemma 4's dense layer, or Qwen's shared expert."""
    if _experts(text) is None or text.get("enable_moe_block"):
        return _number(text, "intermediate_size", default=4 * _number(text, "hidden_size"))
    return _number(text, "shared_expert_intermediate_size", default=0)


def _vision(config: ModelConfig, text_width: int) -> VisionSpec | None:
    vision = config.get("vision_config")
    if not vision:
        return None
    width = _number(vision, "embed_dim", "hidden_size", default=768)
    layers = _number(vision, "depth", "num_hidden_layers", default=12)
    mlp_width = _number(vision, "intermediate_size", default=4 * width)
    patch = _number(vision, "patch_size", default=16)
    merge = _number(
        {**config, **vision}, "spatial_merge_size", "pooling_kernel_size", "scale_factor", default=1
    )
    parameters = layers * width * (4 * width + 2 * mlp_width) + merge**2 * width * text_width
    fixed = None
    if "spatial_merge_size" in vision:
        merged, num_deepstack = merge**2 * width, len(vision.get("deepstack_visual_indexes") or ())
        parameters += merged**2 + num_deepstack * merged * (merged + text_width)
    elif tokens := _number({**vision, **config}, "vision_soft_tokens_per_image", default=0):
        parameters += layers * width * mlp_width  # Gemma 4's encoder has gated layers.
        fixed = tokens * merge**2
    elif side := _number(vision, "image_size", default=0):
        fixed = (side // patch) ** 2
    return VisionSpec(layers, width, mlp_width, patch, merge**2, parameters, fixed)


def read_spec(folder: Path) -> ModelSpec:
    """Reads the dimensions of a model on disk, from its config and the headers of its weights."""
    try:
        files = list_shards(folder)
        config = json.loads((folder / "config.json").read_bytes())
        spec = spec_from_config(config, sum(file.stat().st_size for file in files))
        counts = [count for file in files for count in _parameter_counts(file, spec.stored_bits)]
    except (OSError, ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
        raise UnknownModelSpec(f"Cannot read the shape of the model in {folder}: {error}") from error
    vision_count = sum(count for name, count in counts if any(word in name for word in _VISION_WORDS))
    text_count = sum(count for _, count in counts) - vision_count
    # Counts from the headers are preferred, since the config's formulas are exact only for known families.
    idle = spec.text_parameters - spec.active_parameters
    return replace(
        spec,
        text_parameters=text_count if text_count > idle else spec.text_parameters,
        vision=replace(spec.vision, parameters=vision_count) if spec.vision and vision_count else spec.vision,
    )


def _parameter_counts(file: Path, bits: int | None) -> Iterator[tuple[str, int]]:
    for tensor in list_tensors(file):
        if not tensor.name.endswith((".scales", ".biases")):
            count = math.prod(tensor.shape)
            yield tensor.name, count * 32 // bits if bits and tensor.dtype == "U32" else count
