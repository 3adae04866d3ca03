"""Makes a checkpoint of Qwen3.6-35B-A3B's shape with RANDOM weights, asks it about a picture, and removes it.

What it writes is nonsense. Its memory is that of the real model, less a real tokenizer's.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.frame import open_frame
from benchmarks.hardware import report
from benchmarks.llama import in_subprocess
from vlm_engine.diagnosis import prepare_host

MIN_BYTES, MAX_RSS_MB = 16e9, 3000
SHARD_BYTES = 2e9
BITS, GROUP = 4, 64
TEXT = {
    "num_hidden_layers": 40,
    "hidden_size": 2048,
    "vocab_size": 248_320,
    "max_position_embeddings": 262_144,
    "num_attention_heads": 16,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "rope_parameters": {
        "type": "default",
        "mrope_section": [11, 11, 10],
        "rope_theta": 10_000_000,
        "partial_rotary_factor": 0.25,
    },
}
VISION = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "out_hidden_size": 2048,
    "num_heads": 16,
    "num_position_embeddings": 2304,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--within", default=Path.home(), help="a folder on a real disk; default: home")
    within = parser.parse_args().within
    if shutil.disk_usage(within).free < 1.5 * MIN_BYTES:
        sys.exit(f"{within} needs {1.5 * MIN_BYTES / 1e9:.0f} GB free")
    with tempfile.TemporaryDirectory(dir=within, prefix="gatepost-huge-") as name:
        folder = Path(name)
        size = in_subprocess(make_checkpoint, folder / "model")
        said = ask(folder)
    rows = {
        "checkpoint": f"{size / 1e9:.1f} GB of random weights",
        "peak RSS": f"{said['peak_rss_mb']:.0f} MB",
        "prompt": f"{said['prompt_tokens']} tokens at {said['prefill_tps']:.1f} a second, "
        f"reading {said['prompt_experts']['read_bytes'] / 1e9:.1f} GB",
        "answer": f"{len(said['tokens'])} tokens at {said['decode_tps']:.2f} a second, "
        f"reading {said['experts']['bytes_per_token'] / 1e6:.0f} MB for each",
    }
    met = size >= MIN_BYTES and said["peak_rss_mb"] < MAX_RSS_MB
    return report(rows, f"{MIN_BYTES / 1e9:.0f} GB answers in under {MAX_RSS_MB} MB", met=met)


def ask(folder: Path) -> dict:
    """Runs one request through the command line, as the model's first use."""
    open_frame(None).save(folder / "frame.jpg")
    command = [sys.executable, "-m", "gatepost", "generate", "What is in this picture?", "--json"]
    options = {"model": folder / "model", "image": folder / "frame.jpg", "expert-cache-mb": 460}
    command += ["--max-tokens=16", *(f"--{name}={value}" for name, value in options.items())]
    own = {"GATEPOST_DATA": str(folder / "data"), "GATEPOST_CACHE": str(folder / "cache")}
    return json.loads(subprocess.check_output(command, env=os.environ | own))


def make_checkpoint(folder: Path) -> int:
    """Writes a checkpoint like mlx-community's: 4-bit text, a bfloat16 encoder and stacked experts."""
    prepare_host()  # Before MLX is imported.
    import mlx.core as mx
    import mlx.nn as nn
    from mlx.utils import tree_flatten

    from tests.support import tiny_configs, tiny_models

    config = tiny_configs.varied("qwen3_5_moe", text=TEXT, vision=VISION)
    config |= {"quantization": {"group_size": GROUP, "bits": BITS}}
    network = tiny_models.start_checkpoint(folder, "qwen3_5_moe", config)
    (folder / "preprocessor_config.json").write_text(json.dumps({"patch_size": 16, "max_pixels": 2**24}))
    nn.quantize(network.language_model, GROUP, BITS)  # Lazily: only the names and shapes are used.
    shard, index = {}, 0
    for name, lazy in (everything := tree_flatten(network.parameters())):
        values = mx.array(random_values(name, lazy.shape, is_packed=lazy.dtype == mx.uint32))
        shard[name] = values if lazy.dtype == mx.uint32 else values.astype(mx.bfloat16)
        mx.eval(shard[name])
        if sum(each.nbytes for each in shard.values()) > SHARD_BYTES or name == everything[-1][0]:
            mx.save_safetensors(str(folder / f"model-{index:02}.safetensors"), shard, {"format": "mlx"})
            shard, index = {}, index + 1
    os.sync()
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def random_values(name: str, shape: tuple[int, ...], *, is_packed: bool) -> np.ndarray:
    """Returns weights that keep activations finite and make tokens pick different experts."""
    rng, step = np.random.default_rng(list(name.encode())), 0.004
    if is_packed:
        return rng.bit_generator.random_raw(np.prod(shape) // 2).view(np.uint32).reshape(shape)
    if name.endswith((".scales", ".biases")):
        return np.full(shape, step if name.endswith(".scales") else -7.5 * step, np.float32)
    if len(shape) == 1:
        return np.full(shape, name.endswith(".weight"), np.float32)
    return 0.02 * rng.standard_normal(shape, np.float32)


if __name__ == "__main__":
    sys.exit(main())
