"""Whole checkpoints with random weights, small enough to make in each test run."""

import json

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_vlm.utils import get_model_and_args, update_module_configs
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.tiny_configs import CONFIGS, PICTURE_MARKS, PROCESSOR_FILES, QWEN_MARK, SPECIAL, TEMPLATE


def make_checkpoint(folder, family, *, seed=0, dtype=mx.float32, bits=None, **overrides):
    mx.random.seed(seed)
    quantization = {"quantization": {"group_size": 32, "bits": bits}} if bits else {}
    network = start_checkpoint(folder, family, CONFIGS[family] | overrides | quantization)
    _enliven(network, family)
    network.set_dtype(dtype)
    if bits:
        nn.quantize(network.language_model, 32, bits)
    mx.save_safetensors(
        str(folder / "model.safetensors"), dict(tree_flatten(network.parameters())), {"format": "mlx"}
    )
    return folder


def start_checkpoint(folder, family, config):
    """Writes all but the weights, and returns the network, of which nothing is evaluated yet."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": family, "eos_token_id": SPECIAL.index("<end>"), **config}
    architecture, _ = get_model_and_args(config)
    parsed = architecture.ModelConfig.from_dict(config)
    if "vision_config" in config:
        parsed = update_module_configs(parsed, architecture, config, ["text", "vision"])
    for name, content in {"config.json": config, **PROCESSOR_FILES.get(family, {})}.items():
        (folder / name).write_text(json.dumps(content))
    _write_tokenizer(folder, PICTURE_MARKS.get(family, QWEN_MARK))
    return architecture.Model(parsed)


def _enliven(network, family):
    """Fresh norms are all alike and fresh attention is flat, so a wrong wire would change nothing."""
    network.apply(lambda array: array + 0.2 * mx.random.normal(array.shape) if array.ndim == 1 else array * 3)
    for path, module in network.named_modules():
        # Or Qwen's few picture tokens would go unheard.
        if path.endswith(("merger.linear_fc2", "o_proj")) and family.startswith("qwen"):
            module.weight *= 4
        if path.endswith("embed_tokens") and family == "gemma4":  # Or it would only echo.
            module.weight /= 10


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
    if picture == PICTURE_MARKS["gemma4"]:
        marks = {"image_token": picture, "boi_token": "<|image>", "eoi_token": "<image|>"}
        settings["model_specific_special_tokens"] = marks
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
