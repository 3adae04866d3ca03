"""The interface between generation and the backends. Every method runs on the scheduler's thread."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from metal.codec import Widths
from vlm_engine.backends.prompts import EncodedPrompt, PromptEncoder
from vlm_engine.config import KvBits
from vlm_engine.moe.cache import ExpertCache
from vlm_engine.scheduler import Steps

Logits = NDArray[np.float32]
"""Scores for the next token: [vocabulary], or [sequences, vocabulary] from a batch."""


class PrefixReuse(Enum):
    """How much of a KV cache can be reused for another prompt."""

    NONE = auto()
    """Each prompt is prefilled whole, into a new cache that is never forked or batched."""
    CHECKPOINTS = auto()
    """A cache can be forked only at its end, since recurrent layers and sliding windows cannot be rewound."""
    ANY_PREFIX = auto()


class KVCache(Protocol):
    """The keys and values of one sequence, for all layers."""

    @property
    def length(self) -> int:
        """The number of tokens in it."""

    @property
    def nbytes(self) -> int:
        """All the memory that it keeps alive, shared or not."""

    def fork(self, length: int) -> KVCache:
        """Returns a cache with its first `length` tokens. Adding to either leaves the other unchanged."""

    def snapshot(self) -> KVCache:
        """Returns the smallest possible copy, for the prefix cache. It must be forked before it is used."""


class DecodeBatch(Protocol):
    """Sequences of any lengths that go through the model together."""

    def advance(self, tokens: Sequence[Sequence[int]]) -> Logits:
        """Adds one or more text tokens to each sequence, and returns the logits after each one's last.

        The caller checks each row with `check_finite`, so that one bad row does not fail the others.
        """

    def close(self) -> list[KVCache]:
        """Ends the batch, and returns each sequence's cache."""


class ModelBackend(Protocol):
    """Runs one model's forward passes."""

    @property
    def name(self) -> str: ...

    @property
    def prefix_reuse(self) -> PrefixReuse: ...

    @property
    def forks_share_memory(self) -> bool:
        """Whether a fork of a cache costs little memory, however long it is."""

    @property
    def full_attention_layers(self) -> int:
        """The number of layers whose cache grows with the sequence. Only those are worth quantizing."""

    def new_cache(self, widths: Widths = ()) -> KVCache:
        """Returns an empty cache. It is quantized if `widths` are given for the full-attention layers."""

    def prefill(self, cache: KVCache, prompt: EncodedPrompt, end: int) -> Steps[Logits]:
        """Adds the prompt's tokens from `cache.length` up to `end`, and returns the logits after them.

        Neither bound may lie inside `prompt.image_span`. The images are encoded only if they lie between
        the bounds. It yields between chunks, and other sequences may use the backend meanwhile.
        """

    def batch(self, caches: Sequence[KVCache]) -> DecodeBatch:
        """Starts a batch. The caches belong to it until it is closed."""

    def decode_greedy(self, cache: KVCache, token: int, *, look_ahead: bool) -> int:
        """Adds `token` to one sequence, and returns the most likely next token.

        With `look_ahead`, the backend may start on the step after that, which keeps a GPU busy. The cache
        is then good only for another call of this method, with the token that this call returned.
        """

    def logits_with_widths(self, cache: KVCache, tokens: Sequence[int], widths: Widths) -> Logits:
        """Returns the logits after each token, from a copy of a quantized cache requantized to `widths`."""


class Speculation(Protocol):
    """One greedy answer that is being decoded with a drafter."""

    @property
    def nbytes(self) -> int:
        """The size of its KV cache."""

    def next_token(self) -> int | None:
        """Returns the next token, or None if there are no more. The first call prefills the whole prompt."""

    def close(self) -> None: ...


class Drafter(Protocol):
    """Speculative decoding: a small model drafts tokens, and the large one checks several in one pass."""

    def speculate(self, prompt: EncodedPrompt, max_tokens: int) -> Speculation: ...


@dataclass(frozen=True)
class RuntimeModel:
    """A model that is loaded and ready to run."""

    name: str
    prompt_encoder: PromptEncoder
    backend: ModelBackend
    context_tokens: int | None
    drafter: Drafter | None = None
    kv: KvBits | None = None
    experts: ExpertCache | None = None
    """Set if experts are streamed."""

    def new_cache(self) -> KVCache:
        return self.backend.new_cache(self.kv.widths(self.backend.full_attention_layers) if self.kv else ())


def prefill_range(cache: KVCache, prompt: EncodedPrompt, end: int) -> range:
    """The positions that `ModelBackend.prefill` is to compute. Raises ValueError if it cannot."""
    positions = range(cache.length, end)
    splits_images = any(bound in prompt.image_span[1:] for bound in (positions.start, end))
    if not positions or end > prompt.ids.size or splits_images:
        raise ValueError(f"Cannot prefill from token {positions.start} to {end} of {prompt.ids.size}")
    return positions


def check_finite(logits: Logits) -> Logits:
    """Raises on NaN or infinity. Otherwise damaged weights would generate token 0 without end."""
    if not np.isfinite(logits.max()):
        raise FloatingPointError("its output is not a number")
    return logits


def check_rows(tokens: Sequence[Sequence[int]], batch_size: int) -> None:
    if len(tokens) != batch_size or not all(map(len, tokens)):
        raise ValueError(f"Each of the batch's {batch_size} sequences needs one token or more")
