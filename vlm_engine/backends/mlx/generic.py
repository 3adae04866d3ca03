"""Runs mlx-vlm's own `generate_step`: for speculation, and for architectures with no other backend."""

from __future__ import annotations

import weakref
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import mlx.core as mx
from mlx_vlm.generate.ar import generate_step
from mlx_vlm.speculative import drafters

from metal.codec import Widths
from vlm_engine import hub, scheduler
from vlm_engine.backends.base import DecodeBatch, KVCache, Logits, PrefixReuse, check_finite, check_rows
from vlm_engine.backends.mlx.backend import CHUNK_TOKENS
from vlm_engine.backends.mlx.cache import make_layers, to_numpy
from vlm_engine.backends.mlx.network import load_weights
from vlm_engine.backends.prompts import EncodedPrompt
from vlm_engine.errors import ModelError
from vlm_engine.scheduler import Steps

_NO_TOKEN_LIMIT = -1

# An MLX module is a dict of its arrays and containers, and keeps its other attributes in `__dict__`.
_ModuleStates = list[tuple[Any, dict[str, Any], dict[str, Any]]]


class InterleavedRun:
    """One call of `generate_step`, which can be paused between tokens. It is a `Speculation`."""

    def __init__(self, interleaver: Interleaver, prompt: EncodedPrompt, **settings: Any) -> None:
        """`settings` are those of `generate_step`. Nothing is computed until the first token is asked for."""
        self._interleaver = interleaver
        self._layers = make_layers(interleaver.network)
        self._steps: Generator[Any, None, None] = generate_step(
            prompt.ids,
            interleaver.network,
            prompt.pixels,
            prompt.mask,
            temperature=0,
            prompt_cache=self._layers,
            prompt_cache_checkpoint=self._let_urgent_jobs_run,
            **settings,
            **prompt.extras,
        )
        self.saved_states: _ModuleStates = []

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self._layers)

    def next_token(self) -> int | None:
        self._interleaver.switch_to(self)
        step = next(self._steps, None)
        return None if step is None else int(step[0])

    def close(self) -> None:
        self._steps.close()

    def _let_urgent_jobs_run(self, _length: int, _layers: object) -> None:
        """`generate_step` calls this between two chunks, at each of `prompt_cache_checkpoint_lengths`."""
        scheduler.preemption_point(releases_resource=True)
        self._interleaver.switch_to(self)


class Interleaver:
    """Lets several runs of `generate_step` take turns on one model.

    That function keeps some of a request's state in attributes of the model, such as M-RoPE's positions and
    a drafter's cache, and each architecture has its own. So all attributes are saved when runs are switched.
    """

    def __init__(self, network: Any, draft_network: Any = None) -> None:
        self.network = network
        self._networks = [network] if draft_network is None else [network, draft_network]
        self._current: weakref.ref[InterleavedRun] | None = None

    def switch_to(self, run: InterleavedRun) -> None:
        current = self._current() if self._current else None
        if current is run:
            return
        if current is not None:
            modules = (module for network in self._networks for module in network.modules())
            current.saved_states = [(module, dict(module), dict(vars(module))) for module in modules]
        for module, items, attributes in run.saved_states:
            _replace_items(module, items)
            _replace_items(module.__dict__, attributes)
        run.saved_states = []
        self._current = weakref.ref(run)


def _replace_items(target: dict[str, Any], items: dict[str, Any]) -> None:
    dict.clear(target)  # A module has its own methods with these names.
    dict.update(target, items)


@dataclass(frozen=True)
class MlxDrafter:
    """A `Drafter` that uses mlx-vlm's speculative decoding."""

    interleaver: Interleaver
    network: Any
    kind: str
    """Which of mlx-vlm's methods it uses, such as "mtp"."""

    def speculate(self, prompt: EncodedPrompt, max_tokens: int) -> InterleavedRun:
        return InterleavedRun(
            self.interleaver,
            prompt,
            max_tokens=max_tokens,
            draft_model=self.network,
            draft_kind=self.kind,
            prompt_cache_checkpoint_lengths=range(CHUNK_TOKENS, prompt.ids.size, CHUNK_TOKENS),
        )


def load_drafter(draft_name: str, name: str, network: Any) -> MlxDrafter:
    """Loads a drafter. Raises `ModelError` unless it was trained for `network`, the model called `name`."""
    folder = hub.fetch(draft_name)
    try:
        draft_network, kind = drafters.load_drafter(str(folder), lazy=True)
        drafters.validate_drafter_compatibility(network, draft_network, kind)
    except Exception as error:  # mlx-vlm raises every kind.
        raise ModelError(f"Model {draft_name} cannot draft for {name}: {str(error)[:300]}") from error
    if not type(draft_network).__module__.startswith("mlx_vlm.speculative."):
        raise ModelError(
            f"Model {draft_name} cannot draft for {name}: it is an ordinary model, and mlx-vlm takes "
            "only a drafter trained for this one (MTP, DFlash or EAGLE-3)"
        )
    load_weights(draft_network)
    return MlxDrafter(Interleaver(network, draft_network), draft_network, kind)


class _Hooks:
    """Takes the logits out of `generate_step`, and makes it use our tokens in place of its own."""

    def __init__(self, first_token: int | None) -> None:
        self._first_token = first_token
        self.forced_token: int | None = None
        self.logits: list[mx.array] = []
        """The latest two. `generate_step` is always one step ahead of the token that it yields."""

    def record_logits(self, _tokens: mx.array, logits: mx.array) -> mx.array:
        self.logits = [*self.logits[-1:], logits]
        return logits

    def sample(self, logprobs: mx.array) -> mx.array:
        first, self._first_token = self._first_token, None
        return logprobs.argmax(axis=-1) if first is None else mx.array([first])

    def pop_forced_token_id(self) -> int | None:
        """`generate_step` calls this on its thinking budget before it runs each token but the first."""
        token, self.forced_token = self.forced_token, None
        return token


@dataclass
class _Prefilled:
    prompt: EncodedPrompt
    hooks: _Hooks
    run: InterleavedRun
    first_token: int | None
    """The token that `generate_step` ran before the caller could choose one. None once the caller has."""


class GenericKVCache:
    """A sequence inside `generate_step`: a `KVCache` that cannot be forked, and its own batch of one."""

    def __init__(self, interleaver: Interleaver) -> None:
        self._interleaver = interleaver
        self._prefilled: _Prefilled | None = None
        self.length = 0

    @property
    def nbytes(self) -> int:
        return self._prefilled.run.nbytes if self._prefilled else 0

    def fork(self, length: int) -> KVCache:
        raise ValueError("This architecture's caches cannot be forked")

    def snapshot(self) -> KVCache:
        return self.fork(self.length)

    def prefill(self, prompt: EncodedPrompt, first_token: int | None = None) -> Logits:
        """Starts again with this prompt, and returns the logits after it."""
        self._prefilled = None
        hooks = _Hooks(first_token)
        run = InterleavedRun(
            self._interleaver,
            prompt,
            max_tokens=_NO_TOKEN_LIMIT,
            sampler=hooks.sample,
            logits_processors=[hooks.record_logits],
            thinking_budget_criteria=hooks,
        )
        self._prefilled = _Prefilled(prompt, hooks, run, run.next_token())
        self.length = prompt.ids.size
        return check_finite(to_numpy(hooks.logits[0][0]))

    def advance(self, tokens: Sequence[Sequence[int]]) -> Logits:
        check_rows(tokens, 1)
        for token in tokens[0]:
            prefilled = self._add(token)
        return to_numpy(prefilled.hooks.logits[-1])

    def decode_greedy(self, token: int) -> int:
        """`generate_step` always looks ahead, so only the first token needs to be given to it."""
        if self._prefilled and self._prefilled.first_token is None:
            run, self.length = self._prefilled.run, self.length + 1
        else:
            run = self._add(token).run
        return cast(int, run.next_token())

    def close(self) -> list[KVCache]:
        return [self]

    def _add(self, token: int) -> _Prefilled:
        if self._prefilled is None:
            raise ValueError("No prompt has been prefilled")
        if self._prefilled.first_token is None:
            self._prefilled.hooks.forced_token = token
            self._prefilled.run.next_token()
        elif self._prefilled.first_token != token:
            self.prefill(self._prefilled.prompt, token)  # Not every kind of cache can take a token back.
        self._prefilled.first_token = None
        self.length += 1
        return self._prefilled


class GenericBackend:
    """The backend for any other architecture that mlx-vlm can load. It runs one sequence at a time."""

    name = "mlx"
    forks_share_memory = False
    prefix_reuse = PrefixReuse.NONE
    full_attention_layers = 0

    def __init__(self, interleaver: Interleaver) -> None:
        self._interleaver = interleaver

    def new_cache(self, widths: Widths = ()) -> GenericKVCache:
        return GenericKVCache(self._interleaver)

    def prefill(self, cache: KVCache, prompt: EncodedPrompt, end: int) -> Steps[Logits]:
        if cache.length or end != prompt.ids.size:
            raise ValueError("This architecture prefills only whole prompts, into empty caches")
        yield  # The only pause: `generate_step` does not yield between its chunks.
        return cast(GenericKVCache, cache).prefill(prompt)

    def batch(self, caches: Sequence[KVCache]) -> DecodeBatch:
        if len(caches) != 1:
            raise ValueError("This architecture's sequences cannot share a batch")
        return cast(GenericKVCache, caches[0])

    def decode_greedy(self, cache: KVCache, token: int, *, look_ahead: bool) -> int:
        return cast(GenericKVCache, cache).decode_greedy(token)

    def logits_with_widths(self, cache: KVCache, tokens: Sequence[int], widths: Widths) -> Logits:
        raise ValueError("This architecture's caches cannot be quantized")
