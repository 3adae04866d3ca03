"""The configs of the tiny models."""

CONTEXT = 700
SPECIAL = [
    *("<end>", "<image>", "<fake_token_around_image>", "<global-img>"),
    *("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"),
    *("<|image|>", "<|image>", "<image|>", "<|video|>", "<think>", "</think>"),
]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else 'PICTURE' }}{% endfor %}{% endif %}<end>{% endfor %}assistant:"
)
TEXT = {
    "hidden_size": 96,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000,
    "vocab_size": 256 + len(SPECIAL),
    "max_position_embeddings": CONTEXT,
    "tie_word_embeddings": False,
}
CONFIGS = {
    "llama": TEXT,
    "granitemoe": {
        **TEXT,
        "embedding_multiplier": 12,
        "attention_multiplier": 0.25,
        "residual_multiplier": 1,
        "logits_scaling": 6,
        "attention_bias": False,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
    "smolvlm": {
        "text_config": {**TEXT, "model_type": "llama"},
        "vision_config": {
            "model_type": "smolvlm_vision",
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": 48,
            "patch_size": 8,
        },
        "scale_factor": 2,
        "image_token_id": SPECIAL.index("<image>"),
    },
    "qwen3_5": {
        "text_config": {
            **TEXT,
            "model_type": "qwen3_5_text",
            "head_dim": 32,
            "full_attention_interval": 2,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 32,
            "linear_conv_kernel_dim": 4,
            "rope_parameters": {
                "type": "default",
                "mrope_section": [2, 1, 1],
                "rope_theta": 1000,
                "partial_rotary_factor": 0.25,
            },
        },
        "vision_config": {
            "model_type": "qwen3_5",
            "depth": 1,
            "hidden_size": 32,
            "intermediate_size": 64,
            "out_hidden_size": 96,
            "num_heads": 2,
            "patch_size": 16,
            "num_position_embeddings": 16,
            "spatial_merge_size": 2,
        },
        "image_token_id": SPECIAL.index("<|image_pad|>"),
        "video_token_id": SPECIAL.index("<|video_pad|>"),
        "vision_start_token_id": SPECIAL.index("<|vision_start|>"),
        "vision_end_token_id": SPECIAL.index("<|vision_end|>"),
    },
}
PROCESSOR_FILES = {
    "smolvlm": {
        "processor_config.json": {"image_seq_len": 9},
        "preprocessor_config.json": {
            "image_processor_type": "SmolVLMImageProcessor",
            "do_image_splitting": True,
            "size": {"longest_edge": 192},
            "max_image_size": {"longest_edge": 48},
        },
    },
    "qwen3_5": {"preprocessor_config.json": {"patch_size": 16, "min_pixels": 1024, "max_pixels": 16384}},
}
PROCESSOR_FILES["qwen3_5_moe"] = PROCESSOR_FILES["qwen3_vl"] = PROCESSOR_FILES["qwen3_5"]
PROCESSOR_FILES["gemma4"] = {
    "processor_config.json": {
        "image_processor": {"patch_size": 8, "max_soft_tokens": 12, "pooling_kernel_size": 2}
    }
}
PICTURE_MARKS = {"smolvlm": "<image>", "gemma4": "<|image|>"}
QWEN_MARK = "<|vision_start|><|image_pad|><|vision_end|>"


def varied(family, *, text=None, vision=None):
    config = CONFIGS[family]
    return {
        **config,
        "text_config": config["text_config"] | (text or {}),
        "vision_config": config["vision_config"] | (vision or {}),
    }


CONFIGS["qwen3_5_moe"] = varied(
    "qwen3_5",
    text={
        "model_type": "qwen3_5_moe_text",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
    vision={"model_type": "qwen3_5_moe"},
)
CONFIGS["qwen3_vl"] = {
    **varied("qwen3_5", vision={"model_type": "qwen3_vl", "depth": 2, "deepstack_visual_indexes": [0, 1]}),
    "text_config": {
        **TEXT,
        "model_type": "qwen3_vl_text",
        "head_dim": 32,
        "rope_scaling": {"type": "default", "mrope_section": [6, 5, 5]},
    },
}
CONFIGS["gemma4"] = {
    "text_config": {
        **TEXT,
        "model_type": "gemma4_text",
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "head_dim": 16,
        "global_head_dim": 32,
        "sliding_window": 24,  # Shorter than any prompt here.
        "sliding_window_pattern": 2,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": TEXT["vocab_size"],
        "use_bidirectional_attention": "vision",
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "vision_config": {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "patch_size": 8,
        "pooling_kernel_size": 2,
        "default_output_length": 12,
        "position_embedding_size": 32,
    },
    "tie_word_embeddings": False,
    "vision_soft_tokens_per_image": 12,
    "image_token_id": SPECIAL.index("<|image|>"),
}
# Drafters for "qwen3_5", one for each of two of mlx-vlm's methods.
CONFIGS["qwen3_5_mtp"] = {"text_config": CONFIGS["qwen3_5"]["text_config"] | {"mtp_num_hidden_layers": 1}}
CONFIGS["qwen3_dflash"] = {
    **TEXT,
    "model_type": "qwen3",
    "head_dim": 16,
    "block_size": 4,
    "num_target_layers": 2,
    "dflash_config": {"mask_token_id": 1, "target_layer_ids": [0, 1]},
}
