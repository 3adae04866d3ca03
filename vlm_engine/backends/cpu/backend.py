"""The backend that runs a model's layers in the C kernels, all of them in one call."""

from collections.abc import Callable, Sequence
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
from vlm_engine.scheduler import Steps

CHUNK_TOKENS = 128
"""The most tokens in one step of a prefill. It bounds working memory, and an urgent request's wait."""
MOE_CHUNK_TOKENS = 512
"""Larger for a mixture of experts: a chunk needs nearly every expert, each for only a few of its tokens."""


def head_size(config: Any) -> int:
    return int(config.hidden_size // config.num_attention_heads)


@dataclass(frozen=True)
class CpuBackend:
    """A `ModelBackend`, built for each architecture by a module such as `smolvlm.py`."""

    kernels: Kernels
    embed_prompt: Callable[[EncodedPrompt], Steps[Floats]] | None
    """Returns the embeddings of a prompt that has images. None for a text model."""
    embeddings: Matrix
    decoder: Transformer
    final_norm: Norm
    head: Matrix
    chunk_tokens: int = CHUNK_TOKENS
    prefix_reuse: PrefixReuse = PrefixReuse.ANY_PREFIX
    forks_share_memory: bool = True

    @property
    def name(self) -> str:
        return self.kernels.variant

    @property
    def full_attention_layers(self) -> int:
        return self.decoder.depth

    def new_cache(self, widths: Widths = ()) -> PagedKVCache:
        return self.decoder.new_cache(widths)

    def prefill(self, cache: KVCache, prompt: EncodedPrompt, end: int) -> Steps[Logits]:
        positions, embedded = prefill_range(cache, prompt, end), None
        if self.embed_prompt and prompt.image_span and prompt.image_span.start in positions:
            embedded = yield from self.embed_prompt(prompt)
        # Chunks are of equal length, since each pays for unpacking all the weights, however short it is.
        for chunk in np.array_split(np.array(positions), -(-len(positions) // self.chunk_tokens)):
            yield
            span = slice(chunk[0], chunk[-1] + 1)
            rows = self.embeddings.rows(prompt.tokens[span]) if embedded is None else embedded[span]
            hidden = self.decoder.decode(rows, cast(PagedKVCache, cache))
        return check_finite(self.logits(hidden[-1:])[0])

    def batch(self, caches: Sequence[KVCache]) -> DecodeBatch:
        return _CpuBatch(self, cast(list[PagedKVCache], list(caches)))

    def decode_greedy(self, cache: KVCache, token: int, *, look_ahead: bool) -> int:
        hidden = self.decoder.decode(self.embeddings.rows([token]), cast(PagedKVCache, cache))
        return int(check_finite(self.logits(hidden)).argmax())

    def logits_with_widths(self, cache: KVCache, tokens: Sequence[int], widths: Widths) -> Logits:
        copy = cast(PagedKVCache, cache).requantized(widths)
        return check_finite(self.logits(self.decoder.decode(self.embeddings.rows(list(tokens)), copy)))

    def logits(self, hidden: Floats) -> Logits:
        return self.kernels.linear(self.head, hidden, self.final_norm)


@dataclass(frozen=True)
class _CpuBatch:
    backend: CpuBackend
    caches: list[PagedKVCache]

    def advance(self, tokens: Sequence[Sequence[int]]) -> Logits:
        check_rows(tokens, len(self.caches))
        rows = [self.backend.embeddings.rows(list(each)) for each in tokens]
        hidden = self.backend.decoder.decode_batch(rows, self.caches)
        return self.backend.logits(np.stack([each[-1] for each in hidden]))

    def close(self) -> list[KVCache]:
        return list(self.caches)
