"""The MLX backend for the architectures whose KV caches can be forked, resumed and batched."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import mlx.core as mx

from metal.codec import Widths
from vlm_engine.backends.base import DecodeBatch, KVCache, Logits, PrefixReuse, prefill_range
from vlm_engine.backends.mlx import quantized_cache
from vlm_engine.backends.mlx.cache import (
    ForwardPass,
    MlxBatch,
    MlxKVCache,
    SingleBatch,
    can_rewind,
    evaluate_caches,
    is_full_attention,
    make_caches,
    to_numpy,
)
from vlm_engine.backends.prompts import EncodedPrompt

CHUNK_TOKENS = 512
"""The most that go through the weights at once. It bounds working memory, and an urgent request's wait."""
STREAMED_CHUNK_TOKENS = 2048
"""Each chunk reads nearly every expert from the disk, and gives way between its layers."""
_MOST_SCORES = 2**24
"""For each head. MLX may hold a chunk's attention scores whole."""
_TOKENS_BETWEEN_SWEEPS = 256

# MERGED
# The backend for families whose contexts can be forked, resumed and batched.


class MlxBackend:
    forks_share = False

    def __init__(self, forward: ForwardPass, name: str = "mlx", *, streams: bool = False) -> None:
        self.name = name
        self._chunk_tokens = STREAMED_CHUNK_TOKENS if streams else CHUNK_TOKENS
        self._forward, self._streams = forward, streams
        caches = make_caches(forward.network)
        self.reuse = PrefixReuse.ANY_PREFIX if can_rewind(caches) else PrefixReuse.CHECKPOINTS
        self.full_attention_layers = sum(map(is_full_attention, caches))

    def new_cache(self, widths: Widths = ()) -> MlxKVCache:
        if widths:
            quantized_cache.patch_attention(self._forward.network)
        return MlxKVCache(self._forward, widths)

    def score_each(self, context: KVCache, tokens: Sequence[int], widths: Widths) -> Logits:
        twin = cast(MlxKVCache, context).fork(context.length)
        for cache, bits in zip(filter(is_full_attention, twin.caches), widths, strict=True):
            cache.recode(bits)
        return to_numpy(self._forward.run_all(mx.array([list(tokens)]), twin.caches, [twin.position])[0])

    def read(self, context: KVCache, prompt: EncodedPrompt, end: int) -> Generator[None, None, Logits]:
        size = max(CHUNK_TOKENS, min(self._chunk_tokens, _MOST_SCORES // end))
        return read(cast(MlxKVCache, context), prompt, end, size)

    def batch(self, contexts: Sequence[KVCache]) -> DecodeBatch:
        ours = cast(Sequence[MlxKVCache], contexts)
        return SingleBatch(ours[0], CHUNK_TOKENS) if len(ours) == 1 else MlxBatch(ours, CHUNK_TOKENS)

    def greedy(self, context: KVCache, token: int) -> Generator[int, None, None]:
        def launch(after: mx.array) -> mx.array:
            likeliest = cast(MlxKVCache, context).take(after).argmax(axis=-1, keepdims=True)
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


# MERGED
# Reads a stretch of a prompt into a context, a chunk at a time.


@dataclass(frozen=True)
class _Embedded:
    """A whole prompt, with its pictures encoded."""

    embeddings: mx.array
    features: dict[str, Any]
    """Positions, deepstack features and per-layer inputs. mlx-vlm cuts these to each chunk itself."""
    mutual: mx.array | None
    """Marks the tokens of pictures, where each attends to all the others of its picture."""

    def inputs(self, chunk: range) -> dict[str, Any]:
        cut = slice(chunk.start, chunk.stop)
        marks = {} if self.mutual is None else {"mm_token_type_ids": self.mutual[:, cut]}
        return {"inputs_embeds": self.embeddings[:, cut], **self.features, **marks}

    def can_split(self, place: int) -> bool:
        return self.mutual is None or not self.mutual[0, place - 1 : place + 1].all().item()


def read(
    context: MlxKVCache, prompt: EncodedPrompt, end: int, chunk_tokens: int
) -> Generator[None, None, Logits]:
    stretch, pictures = prefill_range(context, prompt, end), prompt.pictures
    embedded = None
    if pictures and pictures.start in stretch:
        embedded = _embed(context, prompt)
        yield
    for chunk in _chunks(stretch, chunk_tokens, embedded, context.forward.family.trims_logits):
        inputs = embedded.inputs(chunk) if embedded else {}
        logits = context.take(prompt.ids[:, chunk.start : chunk.stop], **inputs)
        if chunk.stop < end:
            evaluate_caches(context.caches)
            mx.clear_cache()  # Buffers are reused only at their own size, and each chunk's are longer.
            yield
    mx.eval(logits, [cache.state for cache in context.caches])
    return to_numpy(logits[0])


def _embed(context: MlxKVCache, prompt: EncodedPrompt) -> _Embedded:
    network = context.forward.network
    made = network.get_input_embeddings(prompt.ids, prompt.pixels, mask=prompt.mask, **prompt.extras)
    features = {name: value for name, value in made.to_dict().items() if value is not None}
    mx.eval(features)
    if context.forward.family.grid_positions:
        context.shift_positions(prompt.pictures.stop, features.pop("rope_deltas").item())
    mutual = getattr(network.config.text_config, "use_bidirectional_attention", None) == "vision"
    return _Embedded(
        features.pop("inputs_embeds"), features, prompt.extras["mm_token_type_ids"] if mutual else None
    )


def _chunks(stretch: range, size: int, embedded: _Embedded | None, trims_logits: bool) -> Iterator[range]:
    start = stretch.start
    while start < stretch.stop:
        stop = min(start + size, stretch.stop)
        if stop == stretch.stop and stop - start > 1 and not trims_logits:
            stop -= 1  # The last token goes alone, so that only it is projected onto the vocabulary.
        while embedded and stop < stretch.stop and not embedded.can_split(stop):
            stop += 1
        yield range(start, stop)
        start = stop
