"""mlx-vlm's own compressed caches, for the table in kv.py.

Reading 8,000 tokens through each would take MLX hours on a CPU. So each is made from a plain cache that the
CPU path has filled, which is how mlx-vlm converts one, and spares it the errors that build up in a prompt.
"""

import time
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_vlm.models.cache import KVCache
from mlx_vlm.turboquant import TurboQuantKVCache
from mlx_vlm.utils import load_model

from vlm_engine.backends.calibration import kl_divergence
from vlm_engine.backends.mlx.network import apply_patches

TIMED_TOKENS = 3
PEERS = {
    "mlx-vlm affine 4-bit": lambda cache: cache.to_quantized(64, 4),
    "mlx-vlm TurboQuant 4-bit": lambda cache: TurboQuantKVCache.from_cache(cache, 4),
    "mlx-vlm TurboQuant 3.5-bit": lambda cache: TurboQuantKVCache.from_cache(cache, 3.5),
}


@dataclass(frozen=True)
class Outcome:
    bytes_a_token: float
    divergence: float
    decode_share: float
    """As a share of the speed of mlx-vlm's own uncompressed cache."""


def measure(folder: Path, context, tokens: list[int]) -> dict[str, Outcome]:
    """`context` has read all that comes before `tokens`, which are scored."""
    network = load_model(folder, lazy=True)
    apply_patches(network)
    network.set_dtype(mx.float32)
    entries = np.concatenate([page.entries for page in context._pages], axis=3)[..., : context.length, :]

    def plain(layer: np.ndarray, dtype: mx.Dtype) -> KVCache:
        cache = KVCache()
        cache.state = [mx.array(layer[None, :, half]).astype(dtype) for half in (0, 1)]
        return cache

    def run(convert) -> tuple[np.ndarray, float]:
        caches, times_s = [convert(plain(layer, mx.float32)) for layer in entries], []
        logits = np.array(network.language_model(mx.array([tokens]), cache=caches).logits[0])
        for token in tokens[:TIMED_TOKENS]:
            started = time.perf_counter()
            mx.eval(network.language_model(mx.array([[token]]), cache=caches).logits)
            times_s.append(time.perf_counter() - started)
        return logits, min(times_s)

    (expected, plain_s), outcomes = run(lambda cache: cache), {}
    for name, convert in PEERS.items():
        logits, token_s = run(convert)
        held = tree_flatten(convert(plain(entries[0], mx.float16)).state)  # As on a Mac, with no spare room.
        size = len(entries) * sum(array.nbytes for _, array in held) / context.length
        outcomes[name] = Outcome(size, kl_divergence(expected, logits), plain_s / token_s)
    return outcomes
