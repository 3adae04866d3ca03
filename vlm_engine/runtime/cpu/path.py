"""Runs a model's layers in the C kernels, a whole stack to a call."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from metal.codec import Widths
from metal.cpu.cache import KVCache
from metal.cpu.kernels import Kernels
from metal.cpu.transformer import Transformer
from metal.cpu.weights import Floats, Matrix, Norm
from vlm_engine.runtime.backend import Batch, Context, Logits, Reuse, check_rows, checked, stretch_to_read
from vlm_engine.runtime.prompts import Prompt

CHUNK_TOKENS = 128
"""The most that go through the weights at once. It bounds working memory, and an urgent request's wait."""
MIXTURE_CHUNK_TOKENS = 512
"""A chunk needs nearly every expert, each for only a few of its tokens."""


def head_size(config: Any) -> int:
    return int(config.hidden_size // config.num_attention_heads)


@dataclass(frozen=True)
class CpuPath:
    kernels: Kernels
    embed_prompt: Callable[[Prompt], Generator[None, None, Floats]] | None
    """For a prompt with pictures."""
    embeddings: Matrix
    decoder: Transformer
    final_norm: Norm
    head: Matrix
    chunk_tokens: int = CHUNK_TOKENS
    reuse: Reuse = Reuse.ANY_PREFIX
    forks_share: bool = True

    @property
    def name(self) -> str:
        return self.kernels.variant

    @property
    def growing_layers(self) -> int:
        return self.decoder.depth

    def new_context(self, widths: Widths = ()) -> KVCache:
        return self.decoder.new_cache(widths)

    def score_each(self, context: Context, tokens: Sequence[int], widths: Widths) -> Logits:
        rounded = cast(KVCache, context).recoded(widths)
        return self.score(self.decoder.decode(self.embeddings.rows(list(tokens)), rounded))

    def read(self, context: Context, prompt: Prompt, end: int) -> Generator[None, None, Logits]:
        stretch, embedded = stretch_to_read(context, prompt, end), None
        if self.embed_prompt and prompt.pictures and prompt.pictures.start in stretch:
            embedded = yield from self.embed_prompt(prompt)
        # Of equal length, since each chunk pays for unpacking all the weights, however short it is.
        for chunk in np.array_split(np.array(stretch), -(-len(stretch) // self.chunk_tokens)):
            yield
            cut = slice(chunk[0], chunk[-1] + 1)
            rows = self.embeddings.rows(prompt.tokens[cut]) if embedded is None else embedded[cut]
            hidden = self.decoder.decode(rows, cast(KVCache, context))
        return cast(Logits, self.score(hidden[-1:])[0])

    def batch(self, contexts: Sequence[Context]) -> Batch:
        return _CpuBatch(self, cast(list[KVCache], list(contexts)))

    def greedy(self, context: Context, token: int) -> Generator[int, None, None]:
        while True:
            hidden = self.decoder.decode(self.embeddings.rows([token]), cast(KVCache, context))
            token = int(self.score(hidden).argmax())
            yield token

    def score(self, hidden: Floats) -> Logits:
        return checked(self.kernels.linear(self.head, hidden, self.final_norm))


@dataclass(frozen=True)
class _CpuBatch:
    path: CpuPath
    caches: list[KVCache]

    def advance(self, tokens: Sequence[Sequence[int]]) -> Logits:
        check_rows(tokens, len(self.caches))
        rows = [self.path.embeddings.rows(list(each)) for each in tokens]
        hidden = self.path.decoder.decode_together(rows, self.caches)
        return self.path.score(np.stack([each[-1] for each in hidden]))

    def close(self) -> list[Context]:
        return list(self.caches)
