"""Works out a model's shape from its config.json. What a family leaves unsaid is taken to be as in Llama."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from vlm_engine.planning.shape import Attention, Experts, Shape, Tower, quantized_bytes

Config = Mapping[str, Any]

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_UNSTATED_CONTEXT = 8192
_MOST_LAYERS = 10_000


def shape_of_config(config: Config, file_bytes: int | None = None) -> Shape:
    """Without `file_bytes`, the size is that of mlx-vlm's conversions, which leave the tower at 16 bits.

    Raises `ValueError`, `TypeError` or `AttributeError` for a config that describes no transformer.
    """
    text = config.get("text_config") or config.get("llm_config") or config.get("language_config") or config
    width, vocabulary = _number(text, "hidden_size"), _number({**config, **text}, "vocab_size")
    kinds, experts, tower = _layer_kinds(text), _experts(text), _tower(config, width)
    is_tied = config.get("tie_word_embeddings", text.get("tie_word_embeddings", False))
    # A tied table is also the output layer, so every token reads all of it.
    lookup = vocabulary * (0 if is_tied else width)
    lookup += vocabulary * len(kinds) * (text.get("hidden_size_per_layer_input") or 0)
    parameters = lookup + vocabulary * width + sum(_mixer_parameters(text, kind) for kind in kinds)
    parameters += len(kinds) * 3 * width * _dense_mlp_width(text) + (experts.parameters if experts else 0)
    bits = (config.get("quantization") or config.get("quantization_config") or {}).get("bits")
    if file_bytes is None:
        file_bytes = quantized_bytes(parameters, bits) if bits else 2 * parameters
        file_bytes += 2 * tower.parameters if tower else 0
    caching = Counter(kinds[: len(kinds) - (text.get("num_kv_shared_layers") or 0)])
    return Shape(
        architecture=str(config.get("model_type", "unknown")),
        width=width,
        mlp_width=_dense_mlp_width(text) + (experts.active * _expert_width(text) if experts else 0),
        vocabulary=vocabulary,
        max_context=_number({**config, **text}, "max_position_embeddings", default=_UNSTATED_CONTEXT),
        attention=tuple(_attention(text, kind, count) for kind, count in caching.items() if kind != _LINEAR),
        recurrent_bytes=caching[_LINEAR] and caching[_LINEAR] * _recurrent_bytes(text),
        experts=experts,
        tower=tower,
        text_parameters=parameters,
        lookup_parameters=lookup,
        file_bytes=file_bytes,
        stored_bits=int(bits) if bits else None,
    )


def _number(config: Config, *names: str, default: int | None = None) -> int:
    """Families have different names for the same thing."""
    value = next((config[name] for name in names if config.get(name)), default)
    if not isinstance(value, int) or value < 0:
        raise ValueError(f"it has no {names[0]}" if value is None else f"its {names[0]} is {value!r}")
    return value


def _layer_kinds(text: Config) -> list[str]:
    count = _number(text, "num_hidden_layers", "num_layers")
    if count > _MOST_LAYERS:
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


def _attention(text: Config, kind: str, layers: int) -> Attention:
    heads = _number(text, "num_attention_heads")
    kv_heads = _number(text, "num_key_value_heads", default=heads)
    size = _number(text, "head_dim", default=_number(text, "hidden_size") // heads)
    if kind == _SLIDING:
        return Attention(layers, kv_heads, size, _number(text, "sliding_window", default=0) or None)
    # Gemma 4's full layers differ from the rest, and newer configs say so layer by layer.
    own: Config = next(iter((text.get("per_layer_config") or {}).values()), {})
    kv_heads = _number(text, "num_global_key_value_heads", default=own.get("num_key_value_heads", kv_heads))
    return Attention(layers, kv_heads, _number(text, "global_head_dim", default=own.get("head_dim", size)))


def _linear_widths(text: Config) -> tuple[int, int]:
    return (
        _number(text, "linear_num_key_heads") * _number(text, "linear_key_head_dim"),
        _number(text, "linear_num_value_heads") * _number(text, "linear_value_head_dim"),
    )


def _recurrent_bytes(text: Config) -> int:
    """A gated delta layer keeps an fp32 matrix for each head, and the last inputs of its convolution."""
    keys, values = _linear_widths(text)
    recent = _number(text, "linear_conv_kernel_dim", default=4) - 1
    return 4 * values * _number(text, "linear_key_head_dim") + 2 * recent * (2 * keys + values)


def _mixer_parameters(text: Config, kind: str) -> int:
    width = _number(text, "hidden_size")
    if kind == _LINEAR:
        keys, values = _linear_widths(text)
        return width * (2 * keys + 3 * values)
    attention = _attention(text, kind, 1)
    is_gated = text.get("attn_output_gate", "linear_num_value_heads" in text)
    heads = _number(text, "num_attention_heads") * (3 if is_gated else 2) + 2 * attention.kv_heads
    return width * heads * attention.head_size


def _expert_width(text: Config) -> int:
    return _number(text, "moe_intermediate_size", "intermediate_size")


def _experts(text: Config) -> Experts | None:
    count = _number(text, "num_experts", "num_local_experts", "n_routed_experts", default=0)
    if not count:
        return None
    active = _number(text, "num_experts_per_tok", "top_k_experts", default=count)
    each = 3 * _number(text, "hidden_size") * _expert_width(text)
    return Experts(_number(text, "num_hidden_layers", "num_layers"), count, min(active, count), each)


def _dense_mlp_width(text: Config) -> int:
    """Gemma 4 keeps its dense layer beside the experts, and Qwen has one expert that every token uses."""
    if _experts(text) is None or text.get("enable_moe_block"):
        return _number(text, "intermediate_size", default=4 * _number(text, "hidden_size"))
    return _number(text, "shared_expert_intermediate_size", default=0)


def _tower(config: Config, text_width: int) -> Tower | None:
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
        merged, more = merge**2 * width, len(vision.get("deepstack_visual_indexes") or ())
        parameters += merged**2 + more * merged * (merged + text_width)
    elif tokens := _number({**vision, **config}, "vision_soft_tokens_per_image", default=0):
        parameters += layers * width * mlp_width  # Gemma 4's tower has gated layers.
        fixed = tokens * merge**2
    elif side := _number(vision, "image_size", default=0):
        fixed = (side // patch) ** 2
    return Tower(layers, width, mlp_width, patch, merge**2, parameters, fixed)
