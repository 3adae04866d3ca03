"""The backend for families whose contexts can be forked, resumed and batched."""

from collections.abc import Generator, Sequence
from typing import cast

import mlx.core as mx

from metal.codec import Widths
from vlm_engine.runtime.backend import Batch, Context, Logits, Reuse
from vlm_engine.runtime.mlx import packed, prefill
from vlm_engine.runtime.mlx.batch import Alone, MlxBatch
from vlm_engine.runtime.mlx.caches import can_rewind, grows, make_caches
from vlm_engine.runtime.mlx.context import Forward, MlxContext, to_numpy
from vlm_engine.runtime.prompts import Prompt

CHUNK_TOKENS = 512
"""The most that go through the weights at once. It bounds working memory, and an urgent request's wait."""
STREAMED_CHUNK_TOKENS = 2048
"""Each chunk reads nearly every expert from the disk, and gives way between its layers."""
_MOST_SCORES = 2**24
"""For each head. MLX may hold a chunk's attention scores whole."""
_TOKENS_BETWEEN_SWEEPS = 256


class ResumingPath:
    forks_share = False

    def __init__(self, forward: Forward, name: str = "mlx", *, streams: bool = False) -> None:
        self.name = name
        self._chunk_tokens = STREAMED_CHUNK_TOKENS if streams else CHUNK_TOKENS
        self._forward, self._streams = forward, streams
        caches = make_caches(forward.network)
        self.reuse = Reuse.ANY_PREFIX if can_rewind(caches) else Reuse.CHECKPOINTS
        self.growing_layers = sum(map(grows, caches))

    def new_context(self, widths: Widths = ()) -> MlxContext:
        if widths:
            packed.teach(self._forward.network)
        return MlxContext(self._forward, widths)

    def score_each(self, context: Context, tokens: Sequence[int], widths: Widths) -> Logits:
        twin = cast(MlxContext, context).fork(context.length)
        for cache, bits in zip(filter(grows, twin.caches), widths, strict=True):
            cache.recode(bits)
        return to_numpy(self._forward.run_all(mx.array([list(tokens)]), twin.caches, [twin.position])[0])

    def read(self, context: Context, prompt: Prompt, end: int) -> Generator[None, None, Logits]:
        size = max(CHUNK_TOKENS, min(self._chunk_tokens, _MOST_SCORES // end))
        return prefill.read(cast(MlxContext, context), prompt, end, size)

    def batch(self, contexts: Sequence[Context]) -> Batch:
        ours = cast(Sequence[MlxContext], contexts)
        return Alone(ours[0], CHUNK_TOKENS) if len(ours) == 1 else MlxBatch(ours, CHUNK_TOKENS)

    def greedy(self, context: Context, token: int) -> Generator[int, None, None]:
        def launch(after: mx.array) -> mx.array:
            likeliest = cast(MlxContext, context).take(after).argmax(axis=-1, keepdims=True)
            mx.async_eval(likeliest)  # type: ignore[no-untyped-call]
            return likeliest

        current = launch(mx.array([[token]]))
        while self._streams:  # Its steps wait for the disk, so none is begun before it is wanted.
            yield cast(int, current.item())
            current = launch(current)
        while True:
            following = launch(current)  # Queued before the wait, so that the GPU never idles.
            yield cast(int, current.item())
            current = following
            if context.length % _TOKENS_BETWEEN_SWEEPS == 0:
                mx.clear_cache()  # A growing cache leaves its old buffers behind.
