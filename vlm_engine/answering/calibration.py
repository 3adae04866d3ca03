"""Finds the narrowest keys and values that leave a model's own logits all but unchanged."""

import bisect
import json
import logging
import random
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from vlm_engine.hub.checkpoint import Checkpoint
from vlm_engine.options import KvBits
from vlm_engine.runtime.model import Model
from vlm_engine.runtime.prompts import Message

log = logging.getLogger(__name__)

MOST_DIVERGENCE = 0.02
SETTINGS = tuple(KvBits(*each) for each in ((2, 2), (3, 2), (3, 3), (4, 3), (4, 4), (8, 4), (8, 8)))
"""The smallest first. Keys suffer more than values do."""

_FORMAT = 1  # Raise this when the codec or the method changes.
_LOG_TOKENS, _SCORED_TOKENS = 640, 96
_WORDS = (
    ("porch", "drive", "garden", "gate", "garage", "lane"),
    ("red", "blue", "green", "grey", "white", "black", "yellow"),
    ("van", "car", "bicycle", "dog", "cat", "lorry", "pram"),
    ("arrived", "left", "stopped", "passed", "turned round", "waited"),
)


def calibrated(model: Model, checkpoint: Checkpoint, weight_bits: int | None) -> KvBits | None:
    """Measured once for each version of a model. None if every setting strays too far."""

    def measure(folder: Path) -> None:
        log.warning("Measuring how far the cache of %s can be compressed. This happens once.", model.name)
        (folder / "setting.json").write_text(json.dumps(_narrowest(model)))

    def read(folder: Path) -> KvBits | None:
        found = json.loads((folder / "setting.json").read_text())
        return KvBits(*found) if found else None

    return checkpoint.derive(f"kv-{model.backend.name}-{weight_bits}", _FORMAT, measure, read)


def day_log(lines: int, seed: int = 0) -> list[str]:
    chance = random.Random(seed)
    minutes = sorted(chance.randrange(24 * 60) for _ in range(lines))
    return [
        "{:02}:{:02} {}: a {} {} {}.".format(*divmod(m, 60), *map(chance.choice, _WORDS)) for m in minutes
    ]


def divergence(expected: NDArray[np.float32], got: NDArray[np.float32]) -> float:
    """The mean KL divergence between rows of logits."""
    p, q = log_softmax(expected, axis=-1), log_softmax(got, axis=-1)
    return float((np.exp(p) * (p - q)).sum(axis=-1).mean())


def _narrowest(model: Model) -> KvBits | None:
    """The model copies out the start of a log, which it can do only by reading its oldest keys and values."""
    tokenizer, text = model.prompter.tokenizer, "\n".join(day_log(_LOG_TOKENS // 4))
    room = min(_LOG_TOKENS, (model.context_tokens or 2 * _LOG_TOKENS) // 2)
    lines = tokenizer.encode(text, add_special_tokens=False)[:room]
    prompt = model.prompter.encode(Message(f"{tokenizer.decode(lines)}\nCopy out that log."), [])

    def logits(bits: KvBits | None) -> NDArray[np.float32]:
        context = model.backend.new_context(bits)
        for _ in model.backend.read(context, prompt, prompt.ids.size):
            pass
        batch = model.backend.batch([context])
        return np.concatenate([batch.advance([[token]]) for token in lines[:_SCORED_TOKENS]])

    plain = logits(None)
    place = bisect.bisect_left(
        SETTINGS, True, key=lambda bits: divergence(plain, logits(bits)) <= MOST_DIVERGENCE
    )
    return SETTINGS[place] if place < len(SETTINGS) else None
