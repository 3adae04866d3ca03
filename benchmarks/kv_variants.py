"""What each part of the codec is worth, and what was left out. It runs on the CPU path.

A plain cache is filled once. Each variant replaces its contents with what that variant would decode, and the
text that follows is scored, in one chunk that stays uncompressed.
"""

import sys
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.kv import manual
from gatepost.ops.bench.results import describe_hardware
from metal.codec import lloyd_max, rotation
from vlm_engine import Engine, Options

TOKENS, SCORED_TOKENS = 2048, 256


@dataclass(frozen=True)
class Variant:
    key_bits: int = 3
    value_bits: int = 3
    centre: str = "block"
    corrects_norm: bool = True
    sinks: int = 4
    recent: int = 32
    qjl: bool = False
    wide_layers: tuple[int, ...] = ()


OURS = Variant()
VARIANTS = {
    "k3v3, as it is": OURS,
    "no key centring": replace(OURS, centre="none"),
    "one mean for all keys": replace(OURS, centre="all"),
    "no norm correction": replace(OURS, corrects_norm=False),
    "no plain first tokens": replace(OURS, sinks=0),
    "no plain recent tokens": replace(OURS, recent=0),
    "QJL for one of the keys' bits": replace(OURS, key_bits=2, qjl=True),
    "a bit more in the 2 first and 2 last layers": replace(OURS, wide_layers=(0, 1, -2, -1)),
    "a bit more in every fourth layer": replace(OURS, wide_layers=tuple(range(1, 32, 4))),
}


def main() -> int:
    model = Engine(options=Options(kv="auto"))._get_runner().model
    from vlm_engine.backends.calibration import kl_divergence

    path, text = model.backend, manual()
    tokenizer = model.prompt_encoder.tokenizer
    rows = path.embeddings.rows([tokenizer.bos_token_id, *tokenizer.encode(f"User: {text}")])
    cache = path.new_cache()
    path.decoder.decode(rows[:TOKENS], cache)
    original = np.stack([page.entries for page in cache._pages]).astype(np.float32)

    def logits(entries: np.ndarray) -> np.ndarray:
        for page, new in zip(cache._pages, entries, strict=True):
            page.entries[:] = new
        return path.logits(path.decoder.decode(rows[TOKENS : TOKENS + SCORED_TOKENS], cache.fork(TOKENS)))

    plain = logits(original)
    print(describe_hardware())
    calibrated = {"a bit more in the layers that auto found": replace(OURS, wide_layers=model.kv.sensitive)}
    for name, variant in (VARIANTS | calibrated).items():
        print(f"KL {kl_divergence(plain, logits(decoded(original, variant))):.4f}  {name}", flush=True)
    return 0


def decoded(entries: np.ndarray, variant: Variant) -> np.ndarray:
    """Entries are [page, layer, head, keys or values, token, size]."""
    out, depth = entries.copy(), entries.shape[1]
    for layer in range(depth):
        more = layer in variant.wide_layers or layer - depth in variant.wide_layers
        keys, values = entries[:, layer, :, 0], entries[:, layer, :, 1]
        axes = {"block": (2,), "all": (0, 2)}.get(variant.centre)
        mean = keys.mean(axis=axes, keepdims=True) if axes else 0
        rough = quantized(keys - mean, variant.key_bits + more, variant.corrects_norm and not variant.qjl)
        out[:, layer, :, 0] = mean + rough + (sketched(keys - mean - rough) if variant.qjl else 0)
        out[:, layer, :, 1] = quantized(values, variant.value_bits + more, variant.corrects_norm)
    out[0, ..., : variant.sinks, :] = entries[0, ..., : variant.sinks, :]
    if variant.recent:
        out[-1, ..., -variant.recent :, :] = entries[-1, ..., -variant.recent :, :]
    return out


def quantized(x: np.ndarray, bits: int, corrects_norm: bool) -> np.ndarray:
    size, norms = x.shape[-1], np.linalg.norm(x, axis=-1, keepdims=True) + 1e-9
    levels = lloyd_max(size, bits)
    turned = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, x / norms @ rotation(size))]
    if corrects_norm:
        turned /= np.linalg.norm(turned, axis=-1, keepdims=True)
    return turned @ rotation(size).T * norms


def sketched(residual: np.ndarray) -> np.ndarray:
    """The paper's unbiased estimate, from the signs of a Gaussian projection."""
    size = residual.shape[-1]
    projection = np.random.default_rng(0).standard_normal((size, size))
    norms = np.linalg.norm(residual, axis=-1, keepdims=True)
    return np.sign(residual @ projection.T) @ projection * norms * np.sqrt(np.pi / 2) / size


if __name__ == "__main__":
    sys.exit(main())
