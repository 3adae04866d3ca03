"""Runs a model's layers in the C kernels, a whole stack to a call."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from metal.codec import Widths
from metal.cpu.kernels import Kernels
from metal.cpu.transformer import PagedKVCache, Transformer
from metal.cpu.weights import Floats, Matrix, Norm
from vlm_engine.backends.base import (
    DecodeBatch,
    KVCache,
    Logits,
    PrefixReuse,
    check_finite,
    check_rows,
    prefill_range,
)
from vlm_engine.backends.prompts import EncodedPrompt

CHUNK_TOKENS = 128
"""The most that go through the weights at once. It bounds working memory, and an urgent request's wait."""
MIXTURE_CHUNK_TOKENS = 512
"""A chunk needs nearly every expert, each for only a few of its tokens."""


def head_size(config: Any) -> int:
    return int(config.hidden_size // config.num_attention_heads)


@dataclass(frozen=True)
class CpuBackend:
    kernels: Kernels
    embed_prompt: Callable[[EncodedPrompt], Generator[None, None, Floats]] | None
    """For a prompt with pictures."""
    embeddings: Matrix
    decoder: Transformer
    final_norm: Norm
    head: Matrix
    chunk_tokens: int = CHUNK_TOKENS
    reuse: PrefixReuse = PrefixReuse.ANY_PREFIX
    forks_share: bool = True

    @property
    def name(self) -> str:
        return self.kernels.variant

    @property
    def full_attention_layers(self) -> int:
        return self.decoder.depth

    def new_cache(self, widths: Widths = ()) -> PagedKVCache:
        return self.decoder.new_cache(widths)

    def score_each(self, context: KVCache, tokens: Sequence[int], widths: Widths) -> Logits:
        rounded = cast(PagedKVCache, context).recoded(widths)
        return self.score(self.decoder.decode(self.embeddings.rows(list(tokens)), rounded))

    def read(self, context: KVCache, prompt: EncodedPrompt, end: int) -> Generator[None, None, Logits]:
        stretch, embedded = prefill_range(context, prompt, end), None
        if self.embed_prompt and prompt.pictures and prompt.pictures.start in stretch:
            embedded = yield from self.embed_prompt(prompt)
        # Of equal length, since each chunk pays for unpacking all the weights, however short it is.
        for chunk in np.array_split(np.array(stretch), -(-len(stretch) // self.chunk_tokens)):
            yield
            cut = slice(chunk[0], chunk[-1] + 1)
            rows = self.embeddings.rows(prompt.tokens[cut]) if embedded is None else embedded[cut]
            hidden = self.decoder.decode(rows, cast(PagedKVCache, context))
        return cast(Logits, self.score(hidden[-1:])[0])

    def batch(self, contexts: Sequence[KVCache]) -> DecodeBatch:
        return _CpuBatch(self, cast(list[PagedKVCache], list(contexts)))

    def greedy(self, context: KVCache, token: int) -> Generator[int, None, None]:
        while True:
            hidden = self.decoder.decode(self.embeddings.rows([token]), cast(PagedKVCache, context))
            token = int(self.score(hidden).argmax())
            yield token

    def score(self, hidden: Floats) -> Logits:
        return check_finite(self.kernels.linear(self.head, hidden, self.final_norm))


@dataclass(frozen=True)
class _CpuBatch:
    path: CpuBackend
    caches: list[PagedKVCache]

    def advance(self, tokens: Sequence[Sequence[int]]) -> Logits:
        check_rows(tokens, len(self.caches))
        rows = [self.path.embeddings.rows(list(each)) for each in tokens]
        hidden = self.path.decoder.decode_together(rows, self.caches)
        return self.path.score(np.stack([each[-1] for each in hidden]))

    def close(self) -> list[KVCache]:
        return list(self.caches)
