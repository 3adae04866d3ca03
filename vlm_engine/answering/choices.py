"""Words a closed question, and reads its answer from the scores of the very next token."""

from collections import Counter
from string import ascii_uppercase
from typing import Any

import numpy as np

from vlm_engine.errors import ModelError
from vlm_engine.generation import Choice, Question
from vlm_engine.runtime.backend import Logits
from vlm_engine.runtime.prompts import Message


def word(question: Question, system: str | None) -> Message:
    if not question.options:
        # Told to "answer yes or no", a small model says yes to most things.
        return Message(f"{question.text}\nGive a very brief answer.", system)
    listed = "".join(f"\n{letter}. {option}" for option, letter in _labels(question).items())
    return Message(f"{question.text}{listed}\nAnswer with the letter.", system, lead="Answer:")


def read_choice(question: Question, logits: Logits, tokenizer: Any) -> Choice:
    starts = {option: _first_tokens(label, tokenizer) for option, label in _labels(question).items()}
    uses = Counter(token for tokens in starts.values() for token in tokens)
    own = {option: [token for token in tokens if uses[token] == 1] for option, tokens in starts.items()}
    if not all(own.values()):
        raise ModelError("This model's tokens cannot tell the options apart")
    scores = logits.astype(np.float64)
    logs = np.array([np.logaddexp.reduce(scores[tokens]) for tokens in own.values()])
    total = np.logaddexp.reduce(logs)
    if not np.isfinite(total):
        raise FloatingPointError("its output is not a number")
    probabilities = dict(zip(own, np.exp(logs - total).tolist(), strict=True))
    coverage = float(np.exp(total - scores.max()) / np.exp(scores - scores.max()).sum())
    return Choice(max(probabilities, key=probabilities.__getitem__), probabilities, min(coverage, 1.0))


def _labels(question: Question) -> dict[str, str]:
    """What the model would write for each option."""
    return dict(zip(question.options, ascii_uppercase, strict=False)) or {"yes": "yes", "no": "no"}


def _first_tokens(label: str, tokenizer: Any) -> set[int]:
    spellings = [space + case for space in ("", " ") for case in {label, label.capitalize()}]
    firsts = {tokenizer.encode(spelling, add_special_tokens=False)[0] for spelling in spellings}
    return {token for token in firsts if tokenizer.decode([token]).strip()}
