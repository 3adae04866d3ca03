"""The MLX backend for the architectures in `config.FAMILIES`, whose caches can be forked and batched."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import mlx.core as mx
import numpy as np

from metal.codec import Widths
from vlm_engine.backends.base import DecodeBatch, KVCache, Logits, PrefixReuse, check_finite, prefill_range
from vlm_engine.backends.mlx.cache import (
    ForwardPass,
    MlxBatch,
    MlxKVCache,
    SingleBatch,
    can_rewind,
    evaluate_layers,
    is_full_attention,
    make_layers,
    to_numpy,
)
from vlm_engine.backends.mlx.network import is_on_gpu
from vlm_engine.backends.mlx.quantized_cache import patch_attention
from vlm_engine.backends.prompts import EncodedPrompt
from vlm_engine.scheduler import Steps

CHUNK_TOKENS = 512
"""The most tokens in one step of a prefill. It bounds working memory, and an urgent request's wait."""
STREAMED_CHUNK_TOKENS = 2048
"""Larger with streamed experts: each chunk reads nearly all of them, and can be preempted between layers."""
_MAX_SCORES_PER_HEAD = 2**24
"""Shortens the chunks of a very long prompt, since MLX may hold all of a chunk's attention scores at once."""
_CLEAR_CACHE_EVERY_TOKENS = 256


class MlxBackend:
    forks_share_memory = False

    def __init__(self, forward: ForwardPass, name: str = "mlx", *, streams_experts: bool) -> None:
        self.name, self._forward = name, forward
        self._chunk_tokens = STREAMED_CHUNK_TOKENS if streams_experts else CHUNK_TOKENS
        # On a CPU, looking ahead is about a tenth slower. A step with streamed experts waits for the disk.
        self._can_look_ahead = is_on_gpu() and not streams_experts
        layers = make_layers(forward.network)
        self.prefix_reuse = PrefixReuse.ANY_PREFIX if can_rewind(layers) else PrefixReuse.CHECKPOINTS
        self.full_attention_layers = sum(map(is_full_attention, layers))

    def new_cache(self, widths: Widths = ()) -> MlxKVCache:
        if widths:
            patch_attention(self._forward.network)
        return MlxKVCache(self._forward, widths)

    def prefill(self, cache: KVCache, prompt: EncodedPrompt, end: int) -> Steps[Logits]:
        cache = cast(MlxKVCache, cache)
        positions, embedded = prefill_range(cache, prompt, end), None
        if prompt.image_span and prompt.image_span.start in positions:
            embedded = _embed(cache, prompt)
            yield
        size = max(CHUNK_TOKENS, min(self._chunk_tokens, _MAX_SCORES_PER_HEAD // end))
        for chunk in _chunks(positions, size, embedded, self._forward.family.trims_logits):
            inputs = embedded.inputs(chunk) if embedded else {}
            logits = cache.extend(prompt.ids[:, chunk.start : chunk.stop], **inputs)
            if chunk.stop < end:
                evaluate_layers(cache.layers)
                mx.clear_cache()  # MLX reuses a buffer only at its own size, and each chunk's are larger.
                yield
        mx.eval(logits, [layer.state for layer in cache.layers])
        return check_finite(to_numpy(logits[0]))

    def batch(self, caches: Sequence[KVCache]) -> DecodeBatch:
        rows = cast(Sequence[MlxKVCache], caches)
        return SingleBatch(rows[0], CHUNK_TOKENS) if len(rows) == 1 else MlxBatch(rows, CHUNK_TOKENS)

    def decode_greedy(self, cache: KVCache, token: int, *, look_ahead: bool) -> int:
        cache = cast(MlxKVCache, cache)
        best, logit = cache.next_step or _launch_greedy(cache, mx.array([[token]]))
        cache.next_step = None
        if look_ahead and self._can_look_ahead:
            cache.next_step = _launch_greedy(cache, best)  # Before the wait, so that the GPU never idles.
            if cache.length % _CLEAR_CACHE_EVERY_TOKENS == 0:
                mx.clear_cache()  # A growing KV cache leaves its old buffers behind.
        check_finite(np.array(logit))
        return cast(int, best.item())

    def logits_with_widths(self, cache: KVCache, tokens: Sequence[int], widths: Widths) -> Logits:
        copy = cast(MlxKVCache, cache).fork(cache.length)
        for layer, bits in zip(filter(is_full_attention, copy.layers), widths, strict=True):
            layer.requantize(bits)
        logits = self._forward.all_logits(mx.array([list(tokens)]), copy.layers, [copy.position])
        return check_finite(to_numpy(logits[0]))


def _launch_greedy(cache: MlxKVCache, token: mx.array) -> tuple[mx.array, mx.array]:
    """Adds a token, and starts computing the most likely next one and its logit, without waiting for them."""
    logits = cache.extend(token)
    step = logits.argmax(axis=-1, keepdims=True), logits.max().astype(mx.float32)
    mx.async_eval(step)  # type: ignore[no-untyped-call]
    return step


@dataclass(frozen=True)
class _EmbeddedPrompt:
    """The embeddings of a whole prompt, with its images encoded."""

    embeddings: mx.array
    features: dict[str, Any]
    """Positions, deepstack features and per-layer inputs. mlx-vlm slices these for each chunk itself."""
    image_mask: mx.array | None
    """Marks the image tokens, for a model in which the tokens of one image all attend to each other."""

    def inputs(self, chunk: range) -> dict[str, Any]:
        span = slice(chunk.start, chunk.stop)
        mask = {} if self.image_mask is None else {"mm_token_type_ids": self.image_mask[:, span]}
        return {"inputs_embeds": self.embeddings[:, span], **self.features, **mask}

    def can_split(self, position: int) -> bool:
        return self.image_mask is None or not self.image_mask[0, position - 1 : position + 1].all().item()


def _embed(cache: MlxKVCache, prompt: EncodedPrompt) -> _EmbeddedPrompt:
    network = cache.forward.network
    output = network.get_input_embeddings(prompt.ids, prompt.pixels, mask=prompt.mask, **prompt.extras)
    features = {name: value for name, value in output.to_dict().items() if value is not None}
    mx.eval(features)
    if cache.forward.family.uses_mrope:
        cache.shift_positions(prompt.image_span.stop, features.pop("rope_deltas").item())
    is_bidirectional = getattr(network.config.text_config, "use_bidirectional_attention", None) == "vision"
    image_mask = prompt.extras["mm_token_type_ids"] if is_bidirectional else None
    return _EmbeddedPrompt(features.pop("inputs_embeds"), features, image_mask)


def _chunks(
    positions: range, size: int, embedded: _EmbeddedPrompt | None, trims_logits: bool
) -> Iterator[range]:
    start = positions.start
    while start < positions.stop:
        stop = min(start + size, positions.stop)
        if stop == positions.stop and stop - start > 1 and not trims_logits:
            stop -= 1  # The last token goes alone, so that only it is projected onto the vocabulary.
        while embedded and stop < positions.stop and not embedded.can_split(stop):
            stop += 1
        yield range(start, stop)
        start = stop
