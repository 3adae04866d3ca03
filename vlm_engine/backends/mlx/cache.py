"""KV caches on MLX, for one sequence and for a batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_vlm.models.cache import ArraysCache, KVCache, RotatingKVCache, make_prompt_cache

from metal.codec import Widths
from vlm_engine.backends import base
from vlm_engine.backends.base import Logits, check_finite, check_rows
from vlm_engine.backends.mlx.quantized_cache import QuantizedLayerCache, QuantizedRows
from vlm_engine.config import ModelFamily

LayerCache = Any
"""A KVCache or PackedCache (full attention), a RotatingKVCache (a window) or an ArraysCache (recurrent)."""
Contents = Any
"""Arrays, or a whole PackedCache."""

_SPARE_COLUMNS = 64

# MERGED
# Makes mlx-vlm's caches, one for each layer that keeps anything, and copies what they hold.


def make_caches(network: Any, widths: Widths = ()) -> list[LayerCache]:
    """Every context, fork and batch gets its caches here."""
    caches, bits = make_prompt_cache(network.language_model), iter(widths)
    return [
        QuantizedLayerCache(next(bits)) if widths and is_full_attention(cache) else cache for cache in caches
    ]


def is_full_attention(cache: LayerCache) -> bool:
    return isinstance(cache, KVCache | QuantizedLayerCache)


def can_rewind(caches: list[LayerCache]) -> bool:
    return all(map(is_full_attention, caches))


def window_of(cache: LayerCache) -> int | None:
    return int(cache.max_size) if isinstance(cache, RotatingKVCache) else None


def contents(cache: LayerCache, length: int) -> Contents:
    """What a layer needs to go on after `length` tokens: its recurrent state, or keys and values in order."""
    if isinstance(cache, QuantizedLayerCache):
        return cache.fork(length)
    if isinstance(cache, ArraysCache):
        return list(cache.state)
    if isinstance(cache, RotatingKVCache):
        ordered = (cache._temporal_order(ring) for ring in (cache.keys, cache.values))  # type: ignore[no-untyped-call]
        return [array[:, :, -cache.max_size :] for array in ordered]
    return [array[:, :, :length] for array in cache.state]


def fill(cache: LayerCache, arrays: Contents, length: int) -> None:
    """Puts `contents` into a new cache. A slice is copied, or it would keep its whole buffer alive."""
    if isinstance(cache, QuantizedLayerCache):
        cache.held = arrays.held
        return
    cache.state = [mx.contiguous(array) for array in arrays]
    if isinstance(cache, RotatingKVCache):
        cache.meta_state = (cache.keep, cache.max_size, length, arrays[0].shape[2])


def evaluate_caches(caches: list[LayerCache]) -> None:
    """Computes what the caches hold, and no more: logits that nobody asks for are never computed."""
    mx.eval([cache.state for cache in caches])


# MERGED
# What a model on MLX remembers, and the one call that adds to it.


@dataclass(frozen=True)
class ForwardPass:
    """The forward pass of a network's language model."""

    network: Any
    family: ModelFamily

    def run(
        self, ids: mx.array, caches: list[LayerCache], positions: Sequence[int], **inputs: Any
    ) -> mx.array:
        """Lazy logits after each row of `ids`. Unless `inputs` say otherwise, rows start at `positions`."""
        return self.run_all(ids, caches, positions, logits_to_keep=1, **inputs)[:, -1]

    def run_all(
        self, ids: mx.array, caches: list[LayerCache], positions: Sequence[int], **inputs: Any
    ) -> mx.array:
        """As `run`, but after every token."""
        if self.family.grid_positions and "position_ids" not in inputs:
            # Left to itself, mlx-vlm would go by what the last prompt, anyone's, left on the model.
            rows = mx.array(list(positions))[:, None] + mx.arange(ids.shape[1])
            inputs["position_ids"] = mx.broadcast_to(rows, (3, *ids.shape))
        logits: mx.array = self.network.language_model(ids, cache=caches, **inputs).logits
        return logits


class MlxKVCache:
    def __init__(self, forward: ForwardPass, widths: Widths) -> None:
        self.forward = forward
        self.widths = widths
        self.caches = make_caches(forward.network, widths)
        self.length = 0
        self._pictures_end = 0
        self._shift = 0

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in self.caches)

    @property
    def position(self) -> int:
        """Where the next text token stands."""
        return self.length + (self._shift if self.length >= self._pictures_end else 0)

    def shift_positions(self, pictures_end: int, shift: int) -> None:
        self._pictures_end, self._shift = pictures_end, shift

    def fork(self, length: int) -> MlxKVCache:
        if not 0 <= length <= self.length or (0 < length < self.length and not can_rewind(self.caches)):
            raise ValueError(f"This context of {self.length} tokens cannot be forked at {length}")
        twin = MlxKVCache(self.forward, self.widths)
        if length:
            twin.restore([contents(cache, length) for cache in self.caches], length)
        if length >= self._pictures_end:
            twin.shift_positions(self._pictures_end, self._shift)
        return twin

    def shelve(self) -> MlxKVCache:
        twin = self.fork(self.length)
        for cache in twin.caches:
            if isinstance(cache, QuantizedLayerCache):
                cache.shelve()
        evaluate_caches(twin.caches)
        return twin

    def restore(self, layers: Sequence[Contents], length: int) -> None:
        """Replaces what it holds with the `contents` of each layer."""
        self.caches, self.length = make_caches(self.forward.network, self.widths), length
        for cache, arrays in zip(self.caches, layers, strict=True):
            fill(cache, arrays, length)
        evaluate_caches(self.caches)

    def take(self, ids: mx.array, **inputs: Any) -> mx.array:
        """Reads one row of tokens, and gives lazy logits for the next."""
        logits = self.forward.run(ids, self.caches, [self.position], **inputs)
        self.length += ids.shape[1]
        return logits


def to_numpy(logits: mx.array) -> Logits:
    return check_finite(np.array(logits.astype(mx.float32)))


# MERGED
# Takes contexts of unequal lengths through the weights together.
#
# mlx-vlm's own batch caches pad on the left, and given those Qwen3.5 reads each row in turn. Here every row
# starts at column 0 and is padded on the right, where the causal mask hides the padding at no cost.


class MlxBatch:
    def __init__(self, contexts: Sequence[MlxKVCache], chunk_tokens: int) -> None:
        self._contexts = list(contexts)
        self._columns = max(1, chunk_tokens // len(contexts))
        lengths = [context.length for context in contexts]
        by_layer = zip(*(context.caches for context in contexts), strict=True)
        self._layers = [_join(caches, lengths) for caches in by_layer]
        evaluate_caches(self._layers)
        for context in contexts:
            context.caches = []

    def advance(self, tokens: Sequence[Sequence[int]]) -> Logits:
        check_rows(tokens, len(self._contexts))
        # The last tokens go by themselves, so that they line up and only they are scored.
        for start in range(0, max(map(len, tokens)) - 1, self._columns):
            self._run([row[:-1][start : start + self._columns] for row in tokens])
            evaluate_caches(self._layers)
        return to_numpy(self._run([row[-1:] for row in tokens]))

    def close(self) -> list[base.KVCache]:
        for row, context in enumerate(self._contexts):
            if context.length:
                context.restore([layer.row(row) for layer in self._layers], context.length)
            else:
                self._contexts[row] = MlxKVCache(context.forward, context.widths)
        self._layers = []
        return list(self._contexts)

    def _run(self, tokens: Sequence[Sequence[int]]) -> mx.array:
        counts = [len(row) for row in tokens]
        ids = mx.array([[*row, *[0] * (max(counts) - len(row))] for row in tokens])
        for layer in self._layers:
            layer.expect(counts)
        positions = [context.position for context in self._contexts]
        logits = self._contexts[0].forward.run(ids, self._layers, positions)
        for context, count in zip(self._contexts, counts, strict=True):
            context.length += count
        return logits


class SingleBatch:
    """A batch of one, which needs no copy of its context."""

    def __init__(self, context: MlxKVCache, chunk_tokens: int) -> None:
        self._context = context
        self._chunk_tokens = chunk_tokens

    def advance(self, tokens: Sequence[Sequence[int]]) -> Logits:
        check_rows(tokens, 1)
        *earlier, last = tokens[0]
        for start in range(0, len(earlier), self._chunk_tokens):
            self._context.take(mx.array([earlier[start : start + self._chunk_tokens]]))
            evaluate_caches(self._context.caches)
        return to_numpy(self._context.take(mx.array([[last]])))

    def close(self) -> list[base.KVCache]:
        return [self._context]


class _RecurrentRows(ArraysCache):
    """A recurrent layer's state for every row. Padding leaves a row's state as it was."""

    def __init__(self, caches: Sequence[LayerCache]) -> None:
        super().__init__(len(caches[0].state))
        self.state = ArraysCache.merge(caches).state  # type: ignore[no-untyped-call]

    def expect(self, counts: list[int]) -> None:
        self.lengths = mx.array(counts) if len(set(counts)) > 1 else None

    def row(self, row: int) -> list[mx.array]:
        return [array[row : row + 1] for array in self.state]


class _AttentionRows:
    """An attention layer's keys and values for every row, with the face that mlx-vlm expects of a cache."""

    def __init__(self, caches: Sequence[LayerCache], lengths: list[int]) -> None:
        self._window = window_of(caches[0])
        self._lengths = lengths
        self._filled = [min(length, self._window or length) for length in lengths]
        self._counts = [0] * len(lengths)
        self.state: list[mx.array] = []
        held: list[list[mx.array]] = [
            contents(cache, length) if length else [] for cache, length in zip(caches, lengths, strict=True)
        ]
        if any(held):
            nothing = [array[:, :, :0] for array in next(filter(None, held))]
            width = max(self._filled) + _SPARE_COLUMNS
            self.state = [
                mx.concatenate([_widen(array, width) for array in arrays])
                for arrays in zip(*(row or nothing for row in held), strict=True)
            ]

    @property
    def offset(self) -> mx.array:
        return mx.array(self._lengths)

    def expect(self, counts: list[int]) -> None:
        """How many of each row's next tokens are not padding."""
        self._counts = counts

    def make_mask(self, count: int, return_array: bool = False, window_size: int | None = None) -> mx.array:
        ago = self._next_columns(count)[:, None, :, None] - mx.arange(max(self._filled) + count)
        return ago >= 0 if self._window is None else (ago >= 0) & (ago < self._window)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> list[mx.array]:
        rows, _, count, _ = keys.shape
        width = max(self._filled) + count
        self.state = self.state or [keys[:, :, :0], values[:, :, :0]]
        if width > self.state[0].shape[2]:
            self.state = [_widen(array, width + _SPARE_COLUMNS) for array in self.state]
        for array, new in zip(self.state, (keys, values), strict=True):
            array[mx.arange(rows)[:, None], :, self._next_columns(count)] = new.transpose(0, 2, 1, 3)
        self._filled = [filled + added for filled, added in zip(self._filled, self._counts, strict=True)]
        self._lengths = [length + added for length, added in zip(self._lengths, self._counts, strict=True)]
        return [array[:, :, :width] for array in self.state]

    def row(self, row: int) -> list[mx.array]:
        end = self._filled[row]
        return [array[row : row + 1, :, max(0, end - (self._window or end)) : end] for array in self.state]

    def _next_columns(self, count: int) -> mx.array:
        return mx.array(self._filled)[:, None] + mx.arange(count)


def _join(
    caches: Sequence[LayerCache], lengths: list[int]
) -> _RecurrentRows | _AttentionRows | QuantizedRows:
    if isinstance(caches[0], QuantizedLayerCache):
        return QuantizedRows(caches)
    return _RecurrentRows(caches) if isinstance(caches[0], ArraysCache) else _AttentionRows(caches, lengths)


def _widen(array: mx.array, columns: int) -> mx.array:
    return mx.pad(array, [(0, 0), (0, 0), (0, columns - array.shape[2]), (0, 0)])
