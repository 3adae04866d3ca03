"""Chooses from logits: sampling, JSON grammars, log probabilities and closed questions."""

from collections import Counter
from collections.abc import Callable
from string import ascii_uppercase
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from vlm_engine.backends.base import Logits
from vlm_engine.errors import BadRequest, ModelError
from vlm_engine.types import Choice, PromptText, Question, Sampling, TokenScore


class Sampler:
    """Samples one sequence's tokens, with its own random generator so that a seed works in any batch."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._rng = np.random.default_rng(None if sampling.seed is None else sampling.seed % 2**64)
        self._counts: Counter[int] = Counter()

    def __call__(self, logits: Logits) -> int:
        logits, temperature = self._apply_biases(logits), self._sampling.temperature
        if temperature:
            weights = np.exp((logits.astype(np.float64) - logits.max()) / max(temperature, 1e-6))
            tokens = _filter_tokens(weights, self._sampling)
            sums = weights[tokens].cumsum()
            token = int(tokens[sums.searchsorted(self._rng.random() * sums[-1])])
        else:
            token = int(logits.argmax())
        self._counts[token] += 1
        return token

    def _apply_biases(self, logits: Logits) -> Logits:
        sampling = self._sampling
        if not (sampling.logit_bias or sampling.presence_penalty or sampling.frequency_penalty):
            return logits
        if not all(0 <= token < len(logits) for token in sampling.logit_bias):
            raise BadRequest(f"logit_bias takes the tokens from 0 to {len(logits) - 1}")
        logits = logits.copy()
        logits[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        logits[list(self._counts)] -= [
            sampling.presence_penalty + count * sampling.frequency_penalty for count in self._counts.values()
        ]
        return logits


def _filter_tokens(weights: NDArray[np.float64], sampling: Sampling) -> NDArray[np.intp]:
    """The tokens that pass `min_p`, `top_k` and `top_p`. The most likely has weight 1, and always passes."""
    # The tokens under the second bound weigh less in all than `top_p` leaves out, so they need no sorting.
    floor = max(sampling.min_p, (1 - sampling.top_p) * weights.sum() / len(weights), 1e-300)
    tokens = np.flatnonzero(weights >= min(floor, 1))
    if not sampling.top_k and sampling.top_p == 1:
        return tokens
    tokens = tokens[np.argsort(-weights[tokens], kind="stable")][: sampling.top_k or None]
    return tokens[: weights[tokens].cumsum().searchsorted(sampling.top_p * weights.sum()) + 1]


def score_token(logits: Logits, token: int, num_top: int, bytes_of: Callable[[int], bytes]) -> TokenScore:
    """The log probability of `token`, with those of the `num_top` most likely tokens."""
    logprobs = logits.astype(np.float64) - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    top = np.argpartition(-logprobs, num_top)[:num_top]
    ranked = (
        TokenScore(bytes_of(int(each)), float(logprobs[each])) for each in top[np.argsort(-logprobs[top])]
    )
    return TokenScore(bytes_of(token), float(logprobs[token]), tuple(ranked))


class GrammarMatcher:
    """Keeps one sequence inside a grammar, by masking every token that would break it."""

    def __init__(self, vocabulary: LLTokenizer, grammar: str) -> None:
        self._matcher = LLMatcher(vocabulary, grammar, log_level=0)

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def sample(self, logits: Logits, sampler: Sampler) -> int:
        """Samples among the tokens that the grammar allows, and moves past the one chosen."""
        allowed = np.flatnonzero(np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)])
        masked = np.full_like(logits, -np.inf)
        masked[allowed] = logits[allowed]
        token = sampler(masked) if allowed.size else None
        if token is None or not self._matcher.consume_token(token) or self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0][:200]
            raise BadRequest(f"The answer cannot be made to fit the schema: {cause}")
        return token


def question_prompt(question: Question, system: str | None) -> PromptText:
    """Words a closed question so that the very next token is its answer."""
    if not question.options:
        # If it is told to "answer yes or no", a small model says yes to most things.
        return PromptText(f"{question.text}\nGive a very brief answer.", system)
    listed = "".join(f"\n{letter}. {option}" for option, letter in _labels(question).items())
    return PromptText(f"{question.text}{listed}\nAnswer with the letter.", system, answer_prefix="Answer:")


def score_options(question: Question, logits: Logits, tokenizer: Any) -> Choice:
    """Sums the probabilities of the tokens that can start each option's label, and no other's."""
    starts = {option: _first_tokens(label, tokenizer) for option, label in _labels(question).items()}
    counts = Counter(token for tokens in starts.values() for token in tokens)
    unique = {option: [each for each in tokens if counts[each] == 1] for option, tokens in starts.items()}
    if not all(unique.values()):
        raise ModelError("This model's tokens cannot tell the options apart")
    scores = logits.astype(np.float64)
    option_scores = np.array([np.logaddexp.reduce(scores[tokens]) for tokens in unique.values()])
    total = np.logaddexp.reduce(option_scores)
    if not np.isfinite(total):
        raise FloatingPointError("its output is not a number")
    probabilities = dict(zip(unique, np.exp(option_scores - total).tolist(), strict=True))
    coverage = float(np.exp(total - scores.max()) / np.exp(scores - scores.max()).sum())
    return Choice(max(probabilities, key=probabilities.__getitem__), probabilities, min(coverage, 1.0))


def _labels(question: Question) -> dict[str, str]:
    """The text that the model would answer with, for each option."""
    return dict(zip(question.options, ascii_uppercase, strict=False)) or {"yes": "yes", "no": "no"}


def _first_tokens(label: str, tokenizer: Any) -> set[int]:
    spellings = [space + case for space in ("", " ") for case in {label, label.capitalize()}]
    firsts = {tokenizer.encode(spelling, add_special_tokens=False)[0] for spelling in spellings}
    return {token for token in firsts if tokenizer.decode([token]).strip()}
