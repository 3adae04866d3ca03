"""The backend for every other architecture: mlx-vlm's own loop, which reuses nothing."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import cast

import mlx.core as mx

from metal.codec import Widths
from vlm_engine.runtime.backend import Batch, Context, Logits, Reuse, check_rows
from vlm_engine.runtime.mlx.caches import Cache, make_caches
from vlm_engine.runtime.mlx.context import to_numpy
from vlm_engine.runtime.mlx.turns import Run, Turns
from vlm_engine.runtime.prompts import Prompt

_ENDLESS = -1


class _Steering:
    """Hooks into mlx-vlm's loop, which otherwise chooses every token itself."""

    def __init__(self, first: int | None) -> None:
        self._first = first
        self.wanted: int | None = None
        self.logits: list[mx.array] = []
        """The latest two. The loop is always a step ahead of the token that it gives."""

    def note(self, _tokens: mx.array, logits: mx.array) -> mx.array:
        self.logits = [*self.logits[-1:], logits]
        return logits

    def sample(self, scores: mx.array) -> mx.array:
        first, self._first = self._first, None
        return scores.argmax(axis=-1) if first is None else mx.array([first])

    def pop_forced_token_id(self) -> int | None:
        """The loop asks this of a thinking budget before it reads each token but the first."""
        wanted, self.wanted = self.wanted, None
        return wanted


@dataclass
class _Reading:
    prompt: Prompt
    caches: list[Cache]
    steering: _Steering
    run: Run
    guess: int | None
    """The answer's first token, which the loop has read before the caller could choose it."""


class PlainContext:
    """It is its own batch of one."""

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self._reading: _Reading | None = None
        self.length = 0

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in self._reading.caches) if self._reading else 0

    def fork(self, length: int) -> Context:
        raise ValueError("This architecture's contexts cannot be forked")

    def shelve(self) -> Context:
        return self.fork(self.length)

    def begin(self, prompt: Prompt, first: int | None = None) -> Logits:
        self._reading = None
        caches, steering = make_caches(self._turns.network), _Steering(first)
        run = self._turns.start(
            prompt,
            max_tokens=_ENDLESS,
            prompt_cache=caches,
            sampler=steering.sample,
            logits_processors=[steering.note],
            thinking_budget_criteria=steering,
        )
        self._reading = _Reading(prompt, caches, steering, run, next(run))
        self.length = prompt.ids.size
        return to_numpy(steering.logits[0][0])

    def take(self, token: int) -> _Reading:
        if self._reading is None:
            raise ValueError("This context has read no prompt")
        if self._reading.guess is None:
            self._reading.steering.wanted = token
            next(self._reading.run)
        elif self._reading.guess != token:
            self.begin(self._reading.prompt, token)  # Not every cache can take a token back.
        self._reading.guess = None
        self.length += 1
        return self._reading

    def advance(self, tokens: Sequence[Sequence[int]]) -> Logits:
        check_rows(tokens, 1)
        for token in tokens[0]:
            reading = self.take(token)
        return to_numpy(reading.steering.logits[-1])

    def close(self) -> list[Context]:
        return [self]


class PlainPath:
    name = "mlx"
    forks_share = False
    reuse = Reuse.NOTHING
    growing_layers = 0

    def __init__(self, turns: Turns) -> None:
        self._turns = turns

    def new_context(self, widths: Widths = ()) -> PlainContext:
        return PlainContext(self._turns)

    def score_each(self, context: Context, tokens: Sequence[int], widths: Widths) -> Logits:
        raise ValueError("This architecture's contexts cannot be compressed")

    def read(self, context: Context, prompt: Prompt, end: int) -> Generator[None, None, Logits]:
        if context.length or end != prompt.ids.size:
            raise ValueError("This architecture reads only whole prompts, into new contexts")
        yield  # The only pause: mlx-vlm's loop makes none between its chunks.
        return cast(PlainContext, context).begin(prompt)

    def batch(self, contexts: Sequence[Context]) -> Batch:
        if len(contexts) != 1:
            raise ValueError("This architecture's contexts share no batch")
        return cast(PlainContext, contexts[0])

    def greedy(self, context: Context, token: int) -> Generator[int, None, None]:
        ours = cast(PlainContext, context)
        for likeliest in ours.take(token).run:
            ours.length += 1
            yield likeliest
