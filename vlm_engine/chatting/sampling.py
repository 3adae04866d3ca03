"""Chooses a token from its scores."""

from collections import Counter
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from vlm_engine.chat import Sampling
from vlm_engine.errors import BadRequest
from vlm_engine.generation import TokenScore

Scores = NDArray[np.float32]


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
