"""Finds the narrowest keys and values that leave a model's own logits all but unchanged."""

import json
import logging
import math
import random
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from metal.codec import Widths
from vlm_engine import scheduler
from vlm_engine.backends.base import KVCache, Logits
from vlm_engine.backends.model import RuntimeModel
from vlm_engine.backends.prompts import PromptText
from vlm_engine.config import KvBits
from vlm_engine.errors import Cancelled, ModelError, WeightsLost
from vlm_engine.hub.models import Checkpoint

log = logging.getLogger(__name__)

MAX_DIVERGENCE = 0.02
SENSITIVE_SHARE = 0.25

_FORMAT = 3  # Raise this when the codec or the method changes.
_LOG_TOKENS, _COPIED_TOKENS = 640, 192
_NEEDED_TOKENS = 2 * _LOG_TOKENS
_SETTINGS = ((3, 3, True), (4, 3, True), (4, 4, False), (4, 4, True), (8, 4, True))
"""Bits of keys, of values, and whether sensitive layers get more. The smallest first.

Two bits can pass so short a test, and still lose facts from a long prompt.
"""
_FINE, _ROUGH = (8, 8), (2, 2)
_WORDS = (
    ("porch", "drive", "garden", "gate", "garage", "lane"),
    ("red", "blue", "green", "grey", "white", "black", "yellow"),
    ("van", "car", "bicycle", "dog", "cat", "lorry", "pram"),
    ("arrived", "left", "stopped", "passed", "turned round", "waited"),
)


def calibrate_kv(model: RuntimeModel, checkpoint: Checkpoint, weight_bits: int | None) -> KvBits:
    """Measured once for each version of a model."""

    def measure(folder: Path) -> None:
        log.warning("Measuring how far the cache of %s can be compressed. This happens once.", model.name)
        (folder / "setting.json").write_text(json.dumps(_narrowest(model)))

    def read(folder: Path) -> KvBits:
        keys, values, sensitive = json.loads((folder / "setting.json").read_text())
        return KvBits(keys, values, tuple(sensitive))

    if (model.context_tokens or _NEEDED_TOKENS) < _NEEDED_TOKENS // 2:  # Too short to judge, or to matter.
        return KvBits(*_FINE)
    try:
        return checkpoint.derive(
            f"kv-{model.backend.name}-{weight_bits}", [_FORMAT, _room(model)], measure, read
        )
    except (Cancelled, WeightsLost):
        raise
    except ModelError as error:
        log.warning("The cache of %s will be measured at each load: %s", model.name, error)
        return _narrowest(model)


def synthetic_log(lines: int, seed: int = 0) -> list[str]:
    chance = random.Random(seed)
    minutes = sorted(chance.randrange(24 * 60) for _ in range(lines))
    return [
        "{:02}:{:02} {}: a {} {} {}.".format(*divmod(m, 60), *map(chance.choice, _WORDS)) for m in minutes
    ]


def kl_divergence(expected: NDArray[np.float32], got: NDArray[np.float32]) -> float:
    """The mean KL divergence between rows of logits. A row at a time, since one may take a megabyte."""
    pairs = ((log_softmax(a), log_softmax(b)) for a, b in zip(expected, got, strict=True))
    return float(np.mean([(np.exp(p) * (p - q)).sum() for p, q in pairs]))


def _narrowest(model: RuntimeModel) -> KvBits:
    backend, layers = model.backend, model.backend.full_attention_layers
    context, copy = _read_log(model)

    def logits(tokens: list[int], widths: Widths) -> Logits:
        scheduler.preemption_point()
        return backend.score_each(context, tokens, widths)

    # Eight bits stand in for the plain cache, from which they differ by far less than the bound.
    fine, probe = logits(copy, (_FINE,) * layers), copy[: len(copy) // 3]

    def harm(layer: int) -> float:
        widths = tuple(_ROUGH if each == layer else _FINE for each in range(layers))
        return kl_divergence(fine[: len(probe)], logits(probe, widths))

    worst = sorted(range(layers), key=harm, reverse=True)[: math.ceil(SENSITIVE_SHARE * layers)]
    for keys, values, widens in _SETTINGS:
        bits = KvBits(keys, values, tuple(sorted(worst)) if widens else ())
        # Judged on other tokens than those that chose the layers.
        if (
            kl_divergence(fine[len(probe) :], logits(copy, bits.widths(layers))[len(probe) :])
            <= MAX_DIVERGENCE
        ):
            return bits
    return KvBits(*_FINE)


def _room(model: RuntimeModel) -> int:
    return min(_LOG_TOKENS, (model.context_tokens or _NEEDED_TOKENS) // 2)


def _read_log(model: RuntimeModel) -> tuple[KVCache, list[int]]:
    """The model is to give a log's lines in another order, so it must tell each from others like it."""
    tokenizer, text = model.prompt_encoder.tokenizer, "\n".join(synthetic_log(_LOG_TOKENS // 4))
    lines = tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)[: _room(model)]).splitlines()[
        :-1
    ]
    prompt = model.prompt_encoder.encode(PromptText("\n".join([*lines, "Copy out that log."])), [])
    context = model.backend.new_cache((_FINE,) * model.backend.full_attention_layers)
    for _ in model.backend.read(context, prompt, prompt.ids.size):
        scheduler.preemption_point()
    random.Random(0).shuffle(lines)
    return context, tokenizer.encode("\n".join(lines), add_special_tokens=False)[:_COPIED_TOKENS]
