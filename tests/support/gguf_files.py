"""Makes llama.cpp's two files from SmolVLM2's safetensors, once, and keeps them in the cache folder.

Run with a folder, it writes there the four files that `benchmarks.llama` needs.
"""

import json
import re
import sys
from pathlib import Path

import gguf
import numpy as np
from safetensors import safe_open

from vlm_engine import DEFAULT_MODEL, hub

ONE_TILE, NO_TILING = 512, 0


def gguf_files():
    """The paths of the language model and of its vision tower."""
    source, folder = hub.fetch(DEFAULT_MODEL), hub.cache_folder().with_name("gatepost-ci") / "gguf-1"
    folder.mkdir(parents=True, exist_ok=True)
    paths = folder / "model-Q8_0.gguf", folder / "mmproj-Q8_0.gguf"
    for path, write in zip(paths, (write_model, write_tower), strict=True):
        if not path.exists():
            write(source, draft := path.with_suffix(".part"))
            draft.replace(path)
    return paths


def write_model(source, path, form="Q8_0"):
    text = _read(source, "config.json")["text_config"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(text["num_hidden_layers"])
    writer.add_context_length(text["max_position_embeddings"])
    writer.add_embedding_length(text["hidden_size"])
    writer.add_feed_forward_length(text["intermediate_size"])
    writer.add_head_count(text["num_attention_heads"])
    writer.add_head_count_kv(text["num_key_value_heads"])
    writer.add_rope_freq_base(text["rope_theta"])
    writer.add_rope_dimension_count(text["head_dim"])
    writer.add_layer_norm_rms_eps(text["rms_norm_eps"])
    _add_vocabulary(writer, source)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, text["num_hidden_layers"])
    for name, weights in _tensors(source, r"lm_head|text_model"):
        if re.search(r"[qk]_proj", name):
            # The checkpoint rotates a head's two halves against each other, and llama.cpp its neighbours.
            halves = weights.reshape(-1, 2, text["head_dim"] // 2, weights.shape[1])
            weights = halves.transpose(0, 2, 1, 3).reshape(weights.shape)
        _add(writer, names.get_name(name.replace("text_model.", ""), (".weight",)), weights, form)
    _finish(writer, form)


def write_tower(source, path, form="Q8_0", longest_edge=ONE_TILE):
    config = _read(source, "config.json")
    vision, num_layers = config["vision_config"], 12
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_image_size(vision["image_size"])
    writer.add_vision_preproc_image_size(longest_edge)
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(4 * vision["hidden_size"])
    writer.add_vision_block_count(num_layers)
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, num_layers)
    for name, weights in _tensors(source, r"vision_model|connector"):
        _add(writer, names.get_name(name, (".weight", ".bias")), weights, form)
    _finish(writer, form)


def _add_vocabulary(writer, source):
    tokenizer = _read(source, "tokenizer.json")
    added = {each["content"]: each["id"] for each in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if t in added else gguf.TokenType.NORMAL for t in tokens])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(ids["<|im_start|>"])
    writer.add_eos_token_id(ids["<end_of_utterance>"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(_read(source, "chat_template.json")["chat_template"])


def _tensors(source, pattern):
    with safe_open(source / "model.safetensors", "np") as file:
        for name in filter(re.compile(pattern).search, file.keys()):
            yield name, file.get_tensor(name).astype(np.float32)


def _add(writer, name, weights, form):
    if weights.ndim == 2 and "position" not in name:
        kind = gguf.GGMLQuantizationType[form]
        writer.add_tensor(name, gguf.quantize(weights, kind), raw_dtype=kind)
    else:
        writer.add_tensor(name, weights)


def _finish(writer, form):
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{form}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _read(source, name):
    return json.loads((source / name).read_text())


if __name__ == "__main__":
    for form in ("Q8_0", "Q4_0"):
        write_model(hub.fetch(DEFAULT_MODEL), Path(sys.argv[1], f"model-{form}.gguf"), form)
        write_tower(hub.fetch(DEFAULT_MODEL), Path(sys.argv[1], f"mmproj-{form}.gguf"), form, NO_TILING)
