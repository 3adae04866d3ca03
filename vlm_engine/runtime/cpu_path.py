"""Runs a model's layers in the C kernels, a whole stack to a call."""

from collections.abc import Callable, Generator
from dataclasses import dataclass

import numpy as np

from metal.cpu.kernels import Kernels
from metal.cpu.transformer import KVCache, Transformer
from metal.cpu.weights import Floats, Matrix, Norm
from vlm_engine.runtime.backend import Step
from vlm_engine.runtime.prompts import Prompt

# Bounds the scratch memory of a long prompt.
_PREFILL_TOKENS = 512


@dataclass(frozen=True)
class CpuPath:
    kernels: Kernels
    embed_prompt: Callable[[Prompt], Floats]
    embeddings: Matrix
    decoder: Transformer
    final_norm: Norm
    head: Matrix

    @property
    def name(self) -> str:
        return self.kernels.variant

    def stream(self, prompt: Prompt, max_tokens: int) -> Generator[Step, None, None]:
        cache = self.decoder.new_cache()
        rows = self.embed_prompt(prompt)
        for _ in range(max_tokens):
            token = int(self.next_logits(rows, cache).argmax())
            yield Step(token, cache.entries.nbytes)
            rows = self.embeddings.rows([token])

    def next_logits(self, rows: Floats, cache: KVCache) -> Floats:
        """Adds embeddings to the cache, and scores the token that follows them."""
        cache.reserve(len(rows))
        for start in range(0, len(rows), _PREFILL_TOKENS):
            hidden = self.decoder.decode(rows[start : start + _PREFILL_TOKENS], cache)
        logits = self.kernels.linear(self.head, hidden[-1:], self.final_norm).ravel()
        if not np.isfinite(logits).all():
            raise FloatingPointError("its output is not a number; the weights may be damaged")
        return logits
