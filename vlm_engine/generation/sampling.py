"""Chooses from logits."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from string import ascii_uppercase
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from numpy.typing import NDArray

from vlm_engine.backends.base import Logits
from vlm_engine.backends.prompts import PromptEncoder, PromptText
from vlm_engine.errors import BadRequest, ModelError
from vlm_engine.types import Choice, Question, Sampling, TokenScore

Scores = NDArray[np.float32]

MOST_CHARS = 256_000
MOST_NESTING = 1500
"""The number of references, times the depth. Far past this, llguidance's stack overflows."""

# MERGED
# Chooses a token from its scores.


class Sampler:
    """For one answer. It has random numbers of its own, so a seed holds whatever else is being written."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._chance = np.random.default_rng(None if sampling.seed is None else sampling.seed % 2**64)
        self._uses: Counter[int] = Counter()

    def __call__(self, logits: Scores) -> int:
        logits, chosen = self._adjusted(logits), self._sampling
        if chosen.temperature:
            weights = np.exp((logits.astype(np.float64) - logits.max()) / max(chosen.temperature, 1e-6))
            tokens = candidates(weights, chosen)
            sums = weights[tokens].cumsum()
            token = int(tokens[sums.searchsorted(self._chance.random() * sums[-1])])
        else:
            token = int(logits.argmax())
        self._uses[token] += 1
        return token

    def _adjusted(self, logits: Scores) -> Scores:
        chosen = self._sampling
        if not (chosen.logit_bias or chosen.presence_penalty or chosen.frequency_penalty):
            return logits
        if not all(0 <= token < len(logits) for token in chosen.logit_bias):
            raise BadRequest(f"logit_bias takes the tokens from 0 to {len(logits) - 1}")
        logits = logits.copy()
        logits[list(chosen.logit_bias)] += list(chosen.logit_bias.values())
        logits[list(self._uses)] -= [
            chosen.presence_penalty + uses * chosen.frequency_penalty for uses in self._uses.values()
        ]
        return logits


def candidates(weights: NDArray[np.float64], sampling: Sampling) -> NDArray[np.intp]:
    """The likeliest has a weight of 1, and is always among them."""
    # Those under the second bound weigh less together than the nucleus leaves out, so they need no sorting.
    least = max(sampling.min_p, (1 - sampling.top_p) * weights.sum() / len(weights), 1e-300)
    tokens = np.flatnonzero(weights >= min(least, 1))
    if not sampling.top_k and sampling.top_p == 1:
        return tokens
    tokens = tokens[np.argsort(-weights[tokens], kind="stable")][: sampling.top_k or None]
    return tokens[: weights[tokens].cumsum().searchsorted(sampling.top_p * weights.sum()) + 1]


def score(logits: Scores, token: int, num_rivals: int, spell: Callable[[int], bytes]) -> TokenScore:
    logs = logits.astype(np.float64) - logits.max()
    logs -= np.log(np.exp(logs).sum())
    top = np.argpartition(-logs, num_rivals)[:num_rivals]
    rivals = (TokenScore(spell(int(each)), float(logs[each])) for each in top[np.argsort(-logs[top])])
    return TokenScore(spell(token), float(logs[token]), tuple(rivals))


# MERGED
# Holds an answer to a JSON schema, by forbidding every token that would break it.


def compile_schema(schema: Mapping[str, Any], *, is_lenient: bool = False) -> str:
    """If it `is_lenient`, a keyword that cannot be enforced is passed over, and not refused."""
    # Left free to indent, a small model can spend all its tokens on white space.
    layout: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    layout |= {"lenient": is_lenient, "coerce_one_of": is_lenient}
    try:
        text, targets = json.dumps(schema), set[str]()
        if len(text) > MOST_CHARS:
            raise ValueError(f"it has more than {MOST_CHARS:,} characters")
        if _depth(schema, targets) * (len(targets) + 1) > MOST_NESTING:
            raise ValueError("it has too many references")
        grammar = LLMatcher.grammar_from_json_schema(text, overrides=layout)
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRequest(f"The schema cannot be used: {error}") from error
    if fault := LLMatcher.validate_grammar(grammar):
        raise BadRequest(f"The schema cannot be used: {fault[:300]}")
    return grammar


def _depth(part: object, targets: set[str]) -> int:
    """On the way, it adds each reference to `targets`."""
    if isinstance(part, Mapping):
        targets.update([str(part["$ref"])] if "$ref" in part else [])
        part = list(part.values())
    return (
        1 + max((_depth(each, targets) for each in part), default=0) if isinstance(part, list | tuple) else 0
    )


def index_vocabulary(prompt_encoder: PromptEncoder) -> LLTokenizer:
    return from_tokenizer(prompt_encoder.tokenizer, eos_token=prompt_encoder.end_tokens)


class GrammarMatcher:
    def __init__(self, vocabulary: LLTokenizer, grammar: str) -> None:
        self._matcher = LLMatcher(vocabulary, grammar, log_level=0)

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def pick(self, logits: Logits, choose: Callable[[Logits], Any] = np.argmax) -> int:
        """Chooses among the tokens that the schema allows."""
        allowed = np.flatnonzero(np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)])
        masked = np.full_like(logits, -np.inf)
        masked[allowed] = logits[allowed]
        token = int(choose(masked)) if allowed.size else None
        if token is None or not self._matcher.consume_token(token) or self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0][:200]
            raise BadRequest(f"The answer cannot be held to the schema: {cause}")
        return token


# MERGED
# Words a closed question, and reads its answer from the scores of the very next token.


def word(question: Question, system: str | None) -> PromptText:
    if not question.options:
        # Told to "answer yes or no", a small model says yes to most things.
        return PromptText(f"{question.text}\nGive a very brief answer.", system)
    listed = "".join(f"\n{letter}. {option}" for option, letter in _labels(question).items())
    return PromptText(f"{question.text}{listed}\nAnswer with the letter.", system, lead="Answer:")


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
