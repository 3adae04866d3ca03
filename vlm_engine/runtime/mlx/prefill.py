"""Reads a stretch of a prompt into a context, a chunk at a time."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from vlm_engine.runtime.backend import Logits, stretch_to_read
from vlm_engine.runtime.mlx.caches import settle
from vlm_engine.runtime.mlx.context import MlxContext, to_numpy
from vlm_engine.runtime.prompts import Prompt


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


def read(context: MlxContext, prompt: Prompt, end: int, chunk_tokens: int) -> Generator[None, None, Logits]:
    stretch, pictures = stretch_to_read(context, prompt, end), prompt.pictures
    embedded = None
    if pictures and pictures.start in stretch:
        embedded = _embed(context, prompt)
        yield
    for chunk in _chunks(stretch, chunk_tokens, embedded, context.forward.family.trims_logits):
        inputs = embedded.inputs(chunk) if embedded else {}
        logits = context.take(prompt.ids[:, chunk.start : chunk.stop], **inputs)
        if chunk.stop < end:
            settle(context.caches)
            mx.clear_cache()  # Buffers are reused only at their own size, and each chunk's are longer.
            yield
    mx.eval(logits, [cache.state for cache in context.caches])
    return to_numpy(logits[0])


def _embed(context: MlxContext, prompt: Prompt) -> _Embedded:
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
