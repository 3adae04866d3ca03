"""Runs mlx-vlm's own generation loop: for speculative decoding, and for architectures that have no other backend."""

from __future__ import annotations

import weakref
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import mlx.core as mx
from mlx_vlm.generate.ar import generate_step
from mlx_vlm.speculative.drafters import load_drafter, validate_drafter_compatibility

from metal.codec import Widths
from vlm_engine import hub
from vlm_engine.backends.base import DecodeBatch, KVCache, Logits, PrefixReuse, check_rows
from vlm_engine.backends.mlx.cache import LayerCache, make_caches, to_numpy
from vlm_engine.backends.prompts import EncodedPrompt
from vlm_engine.errors import ModelError

# A module is a dict of its arrays and containers, and keeps its other attributes in the usual place.
_Attributes = list[tuple[Any, dict[str, Any], dict[str, Any]]]

_ENDLESS = -1

# MERGED
# Lets several runs of mlx-vlm's own loop take turns on one model.
#
# That loop keeps part of a request's state in attributes of the model (M-RoPE's positions, a drafter's cache),
# and each architecture names its own. So all attributes are put aside when a run is interrupted by another.


class InterleavedRun:
    """One greedy generation."""

    def __init__(self, turns: Interleaver, steps: Generator[Any, None, None]) -> None:
        self._turns = turns
        self._steps = steps
        self.put_aside: _Attributes = []

    def __iter__(self) -> InterleavedRun:
        return self

    def __next__(self) -> int:
        self._turns.give_to(self)
        token, _ = next(self._steps)
        return int(token)

    def close(self) -> None:
        self._steps.close()


class Interleaver:
    def __init__(self, network: Any, draft: Any = None) -> None:
        self.network = network
        self._models = [network] if draft is None else [network, draft]
        self._holder: weakref.ref[InterleavedRun] | None = None

    def start(self, prompt: EncodedPrompt, **settings: Any) -> InterleavedRun:
        """`settings` are those of `generate_step`. Nothing is computed until the first token is asked for."""
        steps = generate_step(
            prompt.ids, self.network, prompt.pixels, prompt.mask, temperature=0, **settings, **prompt.extras
        )
        return InterleavedRun(self, steps)

    def give_to(self, run: InterleavedRun) -> None:
        holder = self._holder() if self._holder else None
        if holder is run:
            return
        if holder is not None:
            modules = (module for model in self._models for module in model.modules())
            holder.put_aside = [(module, dict(module), dict(vars(module))) for module in modules]
        for module, items, others in run.put_aside:
            _refill(module, items)
            _refill(module.__dict__, others)
        run.put_aside = []
        self._holder = weakref.ref(run)


def _refill(attributes: dict[str, Any], saved: dict[str, Any]) -> None:
    dict.clear(attributes)  # A module has methods of its own by these names.
    dict.update(attributes, saved)


# MERGED
# The backend for every other architecture: mlx-vlm's own loop, which reuses nothing.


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
    prompt: EncodedPrompt
    caches: list[LayerCache]
    steering: _Steering
    run: InterleavedRun
    guess: int | None
    """The answer's first token, which the loop has read before the caller could choose it."""


class GenericKVCache:
    """It is its own batch of one."""

    def __init__(self, turns: Interleaver) -> None:
        self._turns = turns
        self._reading: _Reading | None = None
        self.length = 0

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in self._reading.caches) if self._reading else 0

    def fork(self, length: int) -> KVCache:
        raise ValueError("This architecture's contexts cannot be forked")

    def shelve(self) -> KVCache:
        return self.fork(self.length)

    def begin(self, prompt: EncodedPrompt, first: int | None = None) -> Logits:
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

    def close(self) -> list[KVCache]:
        return [self]


class GenericBackend:
    name = "mlx"
    forks_share = False
    reuse = PrefixReuse.NOTHING
    full_attention_layers = 0

    def __init__(self, turns: Interleaver) -> None:
        self._turns = turns

    def new_cache(self, widths: Widths = ()) -> GenericKVCache:
        return GenericKVCache(self._turns)

    def score_each(self, context: KVCache, tokens: Sequence[int], widths: Widths) -> Logits:
        raise ValueError("This architecture's contexts cannot be compressed")

    def read(self, context: KVCache, prompt: EncodedPrompt, end: int) -> Generator[None, None, Logits]:
        if context.length or end != prompt.ids.size:
            raise ValueError("This architecture reads only whole prompts, into new contexts")
        yield  # The only pause: mlx-vlm's loop makes none between its chunks.
        return cast(GenericKVCache, context).begin(prompt)

    def batch(self, contexts: Sequence[KVCache]) -> DecodeBatch:
        if len(contexts) != 1:
            raise ValueError("This architecture's contexts share no batch")
        return cast(GenericKVCache, contexts[0])

    def greedy(self, context: KVCache, token: int) -> Generator[int, None, None]:
        ours = cast(GenericKVCache, context)
        for likeliest in ours.take(token).run:
            ours.length += 1
            yield likeliest


# MERGED
# Speculative decoding: a small model drafts tokens, and the large one checks several in one pass.


@dataclass(frozen=True)
class Drafter:
    turns: Interleaver
    draft: Any
    kind: str

    def speculate(self, prompt: EncodedPrompt, max_tokens: int) -> tuple[InterleavedRun, list[LayerCache]]:
        """The greedy answer from its first token, and the caches that it fills.

        It reads the whole prompt afresh, without a pause. Other requests may run between its tokens.
        """
        caches = make_caches(self.turns.network)
        run = self.turns.start(
            prompt, max_tokens=max_tokens, prompt_cache=caches, draft_model=self.draft, draft_kind=self.kind
        )
        return run, caches


def load_draft(draft_name: str, name: str, network: Any) -> tuple[Any, str]:
    """A drafter that suits the network, and which of mlx-vlm's methods it uses."""
    folder = hub.fetch(draft_name)
    try:
        draft, kind = load_drafter(str(folder), lazy=True)
        validate_drafter_compatibility(network, draft, kind)
    except Exception as error:  # mlx-vlm raises every kind.
        raise ModelError(f"Model {draft_name} cannot draft for {name}: {str(error)[:300]}") from error
    if not type(draft).__module__.startswith("mlx_vlm.speculative."):
        raise ModelError(
            f"Model {draft_name} cannot draft for {name}: it is a model in its own right, and mlx-vlm takes "
            "only a drafter trained for this one (MTP, DFlash or EAGLE-3)"
        )
    return draft, kind
