"""What the MLX path and the CPU path have in common. Everything here runs on the scheduler's thread."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from enum import Enum, auto
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from metal.codec import Widths
from vlm_engine.backends.prompts import EncodedPrompt

Logits = NDArray[np.float32]
"""Scores for the next token: [vocabulary], or [contexts, vocabulary] from a batch."""


class PrefixReuse(Enum):
    """How much of what a model has read can serve again."""

    NOTHING = auto()
    """A prompt is read whole into a new context, which is never forked and shares no batch."""
    CHECKPOINTS = auto()
    """A context forks only at its end, since recurrent layers and sliding windows cannot be wound back."""
    ANY_PREFIX = auto()


class KVCache(Protocol):
    """What a model remembers of the tokens that it has read."""

    @property
    def length(self) -> int: ...

    @property
    def nbytes(self) -> int:
        """All the memory that it keeps alive, shared or not."""

    def fork(self, length: int) -> KVCache:
        """Its first `length` tokens. Reading on in either leaves the other as it was."""

    def shelve(self) -> KVCache:
        """A fork of all of it, as small as may be. It is only for forking."""


class DecodeBatch(Protocol):
    """Contexts, of any lengths, that go through the weights together."""

    def advance(self, tokens: Sequence[Sequence[int]]) -> Logits:
        """Each context reads its own text tokens, one or more."""

    def close(self) -> list[KVCache]:
        """Ends the batch, and gives the contexts as they now stand."""


class ModelBackend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def reuse(self) -> PrefixReuse: ...

    @property
    def forks_share(self) -> bool:
        """Whether a fork costs little memory, however long it is."""

    @property
    def full_attention_layers(self) -> int:
        """Those with full attention, which alone are worth compressing."""

    def new_cache(self, widths: Widths = ()) -> KVCache:
        """With widths for its growing layers, it is compressed."""

    def score_each(self, context: KVCache, tokens: Sequence[int], widths: Widths) -> Logits:
        """The scores after each token, from a compressed context's copy that is rounded to `widths`."""

    def read(self, context: KVCache, prompt: EncodedPrompt, end: int) -> Generator[None, None, Logits]:
        """Reads the prompt from `context.length` up to `end`, neither of which is inside `prompt.pictures`.

        The pictures are encoded only if they lie in that stretch. It pauses between chunks, and other
        contexts may use the backend meanwhile.
        """

    def batch(self, contexts: Sequence[KVCache]) -> DecodeBatch:
        """Takes the contexts over, until the batch is closed."""

    def greedy(self, context: KVCache, token: int) -> Generator[int, None, None]:
        """Reads `token`, yields the likeliest next one, reads that, and so on without end.

        It is a batch of one that need not wait for its caller to choose, which keeps a GPU busy. Once it
        is closed, the context holds `token` and some or all of those yielded: its `length` tells.
        """


def prefill_range(context: KVCache, prompt: EncodedPrompt, end: int) -> range:
    stretch = range(context.length, end)
    if not stretch or end > prompt.ids.size or any(at in prompt.pictures[1:] for at in (stretch.start, end)):
        raise ValueError(f"Cannot read from token {stretch.start} to {end} of {prompt.ids.size}")
    return stretch


def check_finite(logits: Logits) -> Logits:
    """Or damaged weights would write the vocabulary's first token without end."""
    if not np.isfinite(logits.max()):
        raise FloatingPointError("its output is not a number")
    return logits


def check_rows(tokens: Sequence[Sequence[int]], contexts: int) -> None:
    if len(tokens) != contexts or not all(map(len, tokens)):
        raise ValueError(f"Each of the batch's {contexts} contexts needs one token or more")
