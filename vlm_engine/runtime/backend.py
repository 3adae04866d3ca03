"""What the MLX path and the CPU path have in common. Everything here runs on the scheduler's thread."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from enum import Enum, auto
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from metal.codec import Widths
from vlm_engine.runtime.prompts import Prompt

Logits = NDArray[np.float32]
"""Scores for the next token: [vocabulary], or [contexts, vocabulary] from a batch."""


class Reuse(Enum):
    """How much of what a model has read can serve again."""

    NOTHING = auto()
    """A prompt is read whole into a new context, which is never forked and shares no batch."""
    CHECKPOINTS = auto()
    """A context forks only at its end, since recurrent layers and sliding windows cannot be wound back."""
    ANY_PREFIX = auto()


class Context(Protocol):
    """What a model remembers of the tokens that it has read."""

    @property
    def length(self) -> int: ...

    @property
    def nbytes(self) -> int:
        """All the memory that it keeps alive, shared or not."""

    def fork(self, length: int) -> Context:
        """Its first `length` tokens. Reading on in either leaves the other as it was."""

    def shelve(self) -> Context:
        """A fork of all of it, as small as may be. It is only for forking."""


class Batch(Protocol):
    """Contexts, of any lengths, that go through the weights together."""

    def advance(self, tokens: Sequence[Sequence[int]]) -> Logits:
        """Each context reads its own text tokens, one or more."""

    def close(self) -> list[Context]:
        """Ends the batch, and gives the contexts as they now stand."""


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def reuse(self) -> Reuse: ...

    @property
    def forks_share(self) -> bool:
        """Whether a fork costs little memory, however long it is."""

    @property
    def growing_layers(self) -> int:
        """Those with full attention, which alone are worth compressing."""

    def new_context(self, widths: Widths = ()) -> Context:
        """With widths for its growing layers, it is compressed."""

    def score_each(self, context: Context, tokens: Sequence[int], widths: Widths) -> Logits:
        """The scores after each token, from a compressed context's copy that is rounded to `widths`."""

    def read(self, context: Context, prompt: Prompt, end: int) -> Generator[None, None, Logits]:
        """Reads the prompt from `context.length` up to `end`, neither of which is inside `prompt.pictures`.

        The pictures are encoded only if they lie in that stretch. It pauses between chunks, and other
        contexts may use the backend meanwhile.
        """

    def batch(self, contexts: Sequence[Context]) -> Batch:
        """Takes the contexts over, until the batch is closed."""

    def greedy(self, context: Context, token: int) -> Generator[int, None, None]:
        """Reads `token`, yields the likeliest next one, reads that, and so on without end.

        It is a batch of one that need not wait for its caller to choose, which keeps a GPU busy. Once it
        is closed, the context holds `token` and some or all of those yielded: its `length` tells.
        """


def stretch_to_read(context: Context, prompt: Prompt, end: int) -> range:
    stretch = range(context.length, end)
    if not stretch or end > prompt.ids.size or any(at in prompt.pictures[1:] for at in (stretch.start, end)):
        raise ValueError(f"Cannot read from token {stretch.start} to {end} of {prompt.ids.size}")
    return stretch


def checked(logits: Logits) -> Logits:
    """Or damaged weights would write the vocabulary's first token without end."""
    if not np.isfinite(logits.max()):
        raise FloatingPointError("its output is not a number")
    return logits


def check_rows(tokens: Sequence[Sequence[int]], contexts: int) -> None:
    if len(tokens) != contexts or not all(map(len, tokens)):
        raise ValueError(f"Each of the batch's {contexts} contexts needs one token or more")
