"""Implements `kv="auto"`: finds the fewest KV cache bits that leave a model's logits almost unchanged."""

import json
import logging
import math
import random
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

from metal.codec import Widths
from vlm_engine import scheduler
from vlm_engine.backends.base import KVCache, Logits, RuntimeModel
from vlm_engine.config import KvBits
from vlm_engine.errors import Cancelled, ModelError, WeightsLost
from vlm_engine.hub.models import Checkpoint
from vlm_engine.types import PromptText

log = logging.getLogger(__name__)

MAX_DIVERGENCE = 0.02
"""The largest mean KL divergence, from an 8-bit cache, that a setting may cause."""
SENSITIVE_SHARE = 0.25
"""The share of the layers that may get more bits than the rest."""

_FORMAT = 3  # Raise this when the codec or the method changes.
_LOG_TOKENS, _COPIED_TOKENS = 640, 192
_SETTINGS = ((3, 3, True), (4, 3, True), (4, 4, False), (4, 4, True), (8, 4, True))
"""Key bits, value bits, and whether sensitive layers get more. The smallest is first.

Two bits are left out: they can pass so short a test, and still lose facts from a long prompt.
"""
_8_BITS, _2_BITS = (8, 8), (2, 2)
_LOG_WORDS = (
    ("porch", "drive", "garden", "gate", "garage", "lane"),
    ("red", "blue", "green", "grey", "white", "black", "yellow"),
    ("van", "car", "bicycle", "dog", "cat", "lorry", "pram"),
    ("arrived", "left", "stopped", "passed", "turned round", "waited"),
)


def calibrate_kv(model: RuntimeModel, checkpoint: Checkpoint, weight_bits: int | None) -> KvBits:
    """Returns the setting for this model. It is measured once for each version of the model, and saved."""

    def measure(folder: Path) -> None:
        log.warning("Measuring how far the cache of %s can be compressed. This happens once.", model.name)
        (folder / "setting.json").write_text(json.dumps(_find_smallest_setting(model)))

    def read(folder: Path) -> KvBits:
        keys, values, sensitive = json.loads((folder / "setting.json").read_text())
        return KvBits(keys, values, tuple(sensitive))

    if (model.context_tokens or _LOG_TOKENS) < _LOG_TOKENS:  # Too short to measure, or to matter.
        return KvBits(*_8_BITS)
    try:
        kind = f"kv-{model.backend.name}-{weight_bits}"
        return checkpoint.derive(kind, [_FORMAT, _log_tokens(model)], measure, read)
    except (Cancelled, WeightsLost):
        raise
    except ModelError as error:
        log.warning("The cache of %s will be measured at each load: %s", model.name, error)
        return _find_smallest_setting(model)


def synthetic_log(lines: int, seed: int = 0) -> list[str]:
    """Makes up a day's camera log, with lines such as "07:41 gate: a red van stopped."."""
    rng = random.Random(seed)
    minutes = sorted(rng.randrange(24 * 60) for _ in range(lines))
    return [
        "{:02}:{:02} {}: a {} {} {}.".format(*divmod(m, 60), *map(rng.choice, _LOG_WORDS)) for m in minutes
    ]


def kl_divergence(expected: Logits, got: Logits) -> float:
    """The mean KL divergence between rows of logits, computed a row at a time to save memory."""
    pairs = ((log_softmax(a), log_softmax(b)) for a, b in zip(expected, got, strict=True))
    return float(np.mean([(np.exp(p) * (p - q)).sum() for p, q in pairs]))


def _find_smallest_setting(model: RuntimeModel) -> KvBits:
    layers = model.backend.full_attention_layers
    cache, copied = _prefill_log(model)

    def logits(tokens: list[int], widths: Widths) -> Logits:
        scheduler.preemption_point()
        return model.backend.logits_with_widths(cache, tokens, widths)

    # Eight bits stand in for the unquantized cache, from which they differ by far less than the bound.
    reference, probe = logits(copied, (_8_BITS,) * layers), copied[: len(copied) // 3]

    def sensitivity(layer: int) -> float:
        widths = tuple(_2_BITS if each == layer else _8_BITS for each in range(layers))
        return kl_divergence(reference[: len(probe)], logits(probe, widths))

    sensitive = sorted(range(layers), key=sensitivity, reverse=True)[: math.ceil(SENSITIVE_SHARE * layers)]
    held_out = slice(len(probe), None)  # Settings are not judged on the tokens that chose the layers.
    for keys, values, widens in _SETTINGS:
        bits = KvBits(keys, values, tuple(sorted(sensitive)) if widens else ())
        got = logits(copied, bits.widths(layers))
        if kl_divergence(reference[held_out], got[held_out]) <= MAX_DIVERGENCE:
            return bits
    return KvBits(*_8_BITS)


def _log_tokens(model: RuntimeModel) -> int:
    return min(_LOG_TOKENS, model.context_tokens // 2) if model.context_tokens else _LOG_TOKENS


def _prefill_log(model: RuntimeModel) -> tuple[KVCache, list[int]]:
    """Prefills a log, and returns its cache and the tokens of its lines in another order.

    To predict those tokens, the model must tell each line from many others like it.
    """
    tokenizer, backend = model.prompt_encoder.tokenizer, model.backend
    tokens = tokenizer.encode("\n".join(synthetic_log(_LOG_TOKENS // 4)), add_special_tokens=False)
    lines = tokenizer.decode(tokens[: _log_tokens(model)]).splitlines()[:-1]
    prompt = model.prompt_encoder.encode(PromptText("\n".join([*lines, "Copy out that log."])), [])
    cache = backend.new_cache((_8_BITS,) * backend.full_attention_layers)
    for _ in backend.prefill(cache, prompt, prompt.ids.size):
        scheduler.preemption_point()
    random.Random(0).shuffle(lines)
    return cache, tokenizer.encode("\n".join(lines), add_special_tokens=False)[:_COPIED_TOKENS]
