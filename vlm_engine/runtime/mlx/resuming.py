"""The backend for families whose contexts can be forked, resumed and batched."""

from collections.abc import Generator, Sequence
from typing import cast

import mlx.core as mx

from vlm_engine.options import KvBits
from vlm_engine.runtime.backend import Batch, Context, Logits, Reuse
from vlm_engine.runtime.mlx import packed, prefill
from vlm_engine.runtime.mlx.batch import Alone, MlxBatch
from vlm_engine.runtime.mlx.caches import can_rewind, make_caches
from vlm_engine.runtime.mlx.context import MlxContext, Reader
from vlm_engine.runtime.prompts import Prompt

CHUNK_TOKENS = 512
"""The most that go through the weights at once. It bounds working memory, and an urgent request's wait."""
_TOKENS_BETWEEN_SWEEPS = 256


class ResumingPath:
    name = "mlx"
    forks_share = False

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.reuse = Reuse.ANY_PREFIX if can_rewind(make_caches(reader.network)) else Reuse.CHECKPOINTS

    def new_context(self, bits: KvBits | None = None) -> MlxContext:
        if bits:
            packed.teach(self._reader.network)
        return MlxContext(self._reader, bits)

    def read(self, context: Context, prompt: Prompt, end: int) -> Generator[None, None, Logits]:
        return prefill.read(cast(MlxContext, context), prompt, end, CHUNK_TOKENS)

    def batch(self, contexts: Sequence[Context]) -> Batch:
        ours = cast(Sequence[MlxContext], contexts)
        return Alone(ours[0], CHUNK_TOKENS) if len(ours) == 1 else MlxBatch(ours, CHUNK_TOKENS)

    def greedy(self, context: Context, token: int) -> Generator[int, None, None]:
        def launch(after: mx.array) -> mx.array:
            likeliest = cast(MlxContext, context).take(after).argmax(axis=-1, keepdims=True)
            mx.async_eval(likeliest)  # type: ignore[no-untyped-call]
            return likeliest

        current = launch(mx.array([[token]]))
        while True:
            following = launch(current)  # Queued before the wait, so that the GPU never idles.
            yield cast(int, current.item())
            current = following
            if context.length % _TOKENS_BETWEEN_SWEEPS == 0:
                mx.clear_cache()  # A growing cache leaves its old buffers behind.
