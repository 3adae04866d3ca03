"""Whole checkpoints with random weights, small enough to make in each test run."""

import json

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_vlm.utils import get_model_and_args, update_module_configs
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONTEXT = 700
SPECIAL = [
    *("<end>", "<image>", "<fake_token_around_image>", "<global-img>"),
    *("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"),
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


def make_checkpoint(folder, family, *, seed=0, dtype=mx.float32, bits=None, **overrides):
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": family, "eos_token_id": SPECIAL.index("<end>"), **CONFIGS[family], **overrides}
    mx.random.seed(seed)
    architecture, _ = get_model_and_args(config)
    parsed = architecture.ModelConfig.from_dict(config)
    network = architecture.Model(update_module_configs(parsed, architecture, config, ["text", "vision"]))
    _enliven(network)
    network.set_dtype(dtype)
    if bits:
        nn.quantize(network.language_model, 32, bits)
        config["quantization"] = {"group_size": 32, "bits": bits}
    mx.save_safetensors(
        str(folder / "model.safetensors"), dict(tree_flatten(network.parameters())), {"format": "mlx"}
    )
    for name, content in {"config.json": config, **PROCESSOR_FILES.get(family, {})}.items():
        (folder / name).write_text(json.dumps(content))
    _write_tokenizer(
        folder, "<image>" if family == "smolvlm" else "<|vision_start|><|image_pad|><|vision_end|>"
    )
    return folder


def _enliven(network):
    """Fresh norms are all alike and fresh attention is flat, so a wrong wire would change nothing."""
    network.apply(lambda array: array + 0.2 * mx.random.normal(array.shape) if array.ndim == 1 else array * 3)


def _write_tokenizer(folder, picture):
    vocabulary = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<end>",
        "chat_template": TEMPLATE.replace("PICTURE", picture),
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
