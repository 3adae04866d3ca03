"""KV caches on MLX, for one sequence and for a batch, and the forward pass that adds to them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_vlm.models.cache import ArraysCache, RotatingKVCache, make_prompt_cache
from mlx_vlm.models.cache import KVCache as FullAttentionCache

from metal.codec import Widths
from vlm_engine.backends.base import KVCache, Logits, check_rows
from vlm_engine.backends.mlx.quantized_cache import QuantizedLayerCache, QuantizedRows
from vlm_engine.config import ModelFamily

LayerCache = Any
"""One layer's cache: full attention (quantized or not), a sliding window, or a recurrent state."""
LayerContents = Any
"""A list of arrays, or a whole `QuantizedLayerCache`."""

_SPARE_COLUMNS = 64
"""How many tokens a batch's arrays have room for, beyond what they hold, each time that they grow."""


@dataclass(frozen=True)
class ForwardPass:
    """The forward pass of a network's language model."""

    network: Any
    family: ModelFamily

    def last_logits(
        self, ids: mx.array, layers: list[LayerCache], positions: Sequence[int], **inputs: Any
    ) -> mx.array:
        """Returns lazy logits after each row of `ids`. Rows start at `positions`, or as `inputs` say."""
        return self.all_logits(ids, layers, positions, logits_to_keep=1, **inputs)[:, -1]

    def all_logits(
        self, ids: mx.array, layers: list[LayerCache], positions: Sequence[int], **inputs: Any
    ) -> mx.array:
        """Like `last_logits`, but after every token."""
        if self.family.uses_mrope and "position_ids" not in inputs:
            # Otherwise mlx-vlm would use the positions that any request's last prompt left on the model.
            rows = mx.array(list(positions))[:, None] + mx.arange(ids.shape[1])
            inputs["position_ids"] = mx.broadcast_to(rows, (3, *ids.shape))
        logits: mx.array = self.network.language_model(ids, cache=layers, **inputs).logits
        return logits


class MlxKVCache:
    """A `KVCache` made of mlx-vlm's caches, one for each layer that keeps state."""

    def __init__(self, forward: ForwardPass, widths: Widths) -> None:
        self.forward = forward
        self.widths = widths
        self.layers = make_layers(forward.network, widths)
        self.length = 0
        self.next_step: tuple[mx.array, mx.array] | None = None
        """The best token, and its logit, from a step that `decode_greedy` started early."""
        self._images_end = 0
        self._shift = 0

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    @property
    def position(self) -> int:
        """The rotary position of the next text token."""
        return self.length + (self._shift if self.length >= self._images_end else 0)

    def shift_positions(self, images_end: int, shift: int) -> None:
        """For M-RoPE: the position of each token from `images_end` on is its index plus `shift`."""
        self._images_end, self._shift = images_end, shift

    def fork(self, length: int) -> MlxKVCache:
        if not 0 <= length <= self.length or (0 < length < self.length and not can_rewind(self.layers)):
            raise ValueError(f"This cache of {self.length} tokens cannot be forked at {length}")
        fork = MlxKVCache(self.forward, self.widths)
        if length:
            fork.restore([layer_contents(layer, length) for layer in self.layers], length)
        if length >= self._images_end:
            fork.shift_positions(self._images_end, self._shift)
        return fork

    def snapshot(self) -> MlxKVCache:
        fork = self.fork(self.length)
        for layer in fork.layers:
            if isinstance(layer, QuantizedLayerCache):
                layer.pack_all()
        evaluate_layers(fork.layers)
        return fork

    def restore(self, contents: Sequence[LayerContents], length: int) -> None:
        """Replaces what it holds with the `layer_contents` of each layer."""
        self.layers, self.length = make_layers(self.forward.network, self.widths), length
        for layer, arrays in zip(self.layers, contents, strict=True):
            _fill_layer(layer, arrays, length)
        evaluate_layers(self.layers)

    def extend(self, ids: mx.array, **inputs: Any) -> mx.array:
        """Runs one row of tokens through the model, and returns lazy logits for the next."""
        logits = self.forward.last_logits(ids, self.layers, [self.position], **inputs)
        self.length += ids.shape[1]
        return logits


def make_layers(network: Any, widths: Widths = ()) -> list[LayerCache]:
    """Returns an empty cache for each layer. With `widths`, those of full-attention layers are quantized."""
    layers, bits = make_prompt_cache(network.language_model), iter(widths)
    return [
        QuantizedLayerCache(next(bits)) if widths and is_full_attention(each) else each for each in layers
    ]


def is_full_attention(layer: LayerCache) -> bool:
    return isinstance(layer, FullAttentionCache | QuantizedLayerCache)


def can_rewind(layers: list[LayerCache]) -> bool:
    return all(map(is_full_attention, layers))


def window_of(layer: LayerCache) -> int | None:
    """The size of a layer's sliding window, if it has one."""
    return int(layer.max_size) if isinstance(layer, RotatingKVCache) else None


def layer_contents(layer: LayerCache, length: int) -> LayerContents:
    """What a layer needs to continue after `length` tokens: a recurrent state, or ordered keys and values."""
    if isinstance(layer, QuantizedLayerCache):
        return layer.fork(length)
    if isinstance(layer, ArraysCache):
        return list(layer.state)
    if isinstance(layer, RotatingKVCache):
        ordered = (layer._temporal_order(ring) for ring in (layer.keys, layer.values))  # type: ignore[no-untyped-call]
        return [array[:, :, -layer.max_size :] for array in ordered]
    return [array[:, :, :length] for array in layer.state]


def _fill_layer(layer: LayerCache, contents: LayerContents, length: int) -> None:
    """Puts `layer_contents` into an empty layer. A slice is copied, or it would keep its buffer alive."""
    if isinstance(layer, QuantizedLayerCache):
        layer.stored = contents.stored
        return
    layer.state = [mx.contiguous(array) for array in contents]
    if isinstance(layer, RotatingKVCache):
        layer.meta_state = (layer.keep, layer.max_size, length, contents[0].shape[2])


def evaluate_layers(layers: list[LayerCache]) -> None:
    """Computes what the caches hold, and no more, so logits that nobody asks for are never computed."""
    mx.eval([layer.state for layer in layers])


def to_numpy(logits: mx.array) -> Logits:
    return np.array(logits.astype(mx.float32))


class MlxBatch:
    """A `DecodeBatch` that copies its sequences' caches into shared arrays, and back when it is closed.

    mlx-vlm's own batch caches pad on the left, and with those Qwen3.5 runs each row in turn. Here every row
    starts at column 0 and is padded on the right, where the causal mask hides the padding at no cost.
    """

    def __init__(self, caches: Sequence[MlxKVCache], chunk_tokens: int) -> None:
        self._caches = list(caches)
        self._columns = max(1, chunk_tokens // len(caches))
        lengths = [cache.length for cache in caches]
        by_layer = zip(*(cache.layers for cache in caches), strict=True)
        self._layers = [_join(layers, lengths) for layers in by_layer]
        evaluate_layers(self._layers)
        for cache in caches:
            cache.layers = []

    def advance(self, tokens: Sequence[Sequence[int]]) -> Logits:
        check_rows(tokens, len(self._caches))
        # The last tokens go by themselves, so that they line up and only they are scored.
        for start in range(0, max(map(len, tokens)) - 1, self._columns):
            self._run([row[:-1][start : start + self._columns] for row in tokens])
            evaluate_layers(self._layers)
        return to_numpy(self._run([row[-1:] for row in tokens]))

    def close(self) -> list[KVCache]:
        for row, cache in enumerate(self._caches):
            if cache.length:
                cache.restore([layer.row(row) for layer in self._layers], cache.length)
            else:
                self._caches[row] = MlxKVCache(cache.forward, cache.widths)
        self._layers = []
        return list(self._caches)

    def _run(self, tokens: Sequence[Sequence[int]]) -> mx.array:
        counts = [len(row) for row in tokens]
        ids = mx.array([[*row, *[0] * (max(counts) - len(row))] for row in tokens])
        for layer in self._layers:
            layer.set_counts(counts)
        positions = [cache.position for cache in self._caches]
        logits = self._caches[0].forward.last_logits(ids, self._layers, positions)
        for cache, count in zip(self._caches, counts, strict=True):
            cache.length += count
        return logits


class SingleBatch:
    """A `DecodeBatch` of one sequence, which needs no copy of its cache."""

    def __init__(self, cache: MlxKVCache, chunk_tokens: int) -> None:
        self._cache = cache
        self._chunk_tokens = chunk_tokens

    def advance(self, tokens: Sequence[Sequence[int]]) -> Logits:
        check_rows(tokens, 1)
        *earlier, last = tokens[0]
        for start in range(0, len(earlier), self._chunk_tokens):
            self._cache.extend(mx.array([earlier[start : start + self._chunk_tokens]]))
            evaluate_layers(self._cache.layers)
        return to_numpy(self._cache.extend(mx.array([[last]])))

    def close(self) -> list[KVCache]:
        return [self._cache]


class _RecurrentRows(ArraysCache):
    """A recurrent layer's state for every row. Padding leaves a row's state unchanged."""

    def __init__(self, layers: Sequence[LayerCache]) -> None:
        super().__init__(len(layers[0].state))
        self.state = ArraysCache.merge(layers).state  # type: ignore[no-untyped-call]

    def set_counts(self, counts: list[int]) -> None:
        self.lengths = mx.array(counts) if len(set(counts)) > 1 else None

    def row(self, row: int) -> list[mx.array]:
        return [array[row : row + 1] for array in self.state]


class _AttentionRows:
    """An attention layer's keys and values for every row, with the interface of an mlx-vlm cache."""

    def __init__(self, layers: Sequence[LayerCache], lengths: list[int]) -> None:
        self._window = window_of(layers[0])
        self._lengths = lengths
        self._filled = [min(length, self._window or length) for length in lengths]
        self._counts = [0] * len(lengths)
        self.state: list[mx.array] = []
        stored: list[list[mx.array]] = [
            layer_contents(layer, length) if length else []
            for layer, length in zip(layers, lengths, strict=True)
        ]
        if any(stored):
            empty = [array[:, :, :0] for array in next(filter(None, stored))]
            width = max(self._filled) + _SPARE_COLUMNS
            self.state = [
                mx.concatenate([_pad_columns(array, width) for array in arrays])
                for arrays in zip(*(row or empty for row in stored), strict=True)
            ]

    @property
    def offset(self) -> mx.array:
        return mx.array(self._lengths)

    def set_counts(self, counts: list[int]) -> None:
        """Sets how many of each row's next tokens are not padding."""
        self._counts = counts

    def make_mask(self, count: int, return_array: bool = False, window_size: int | None = None) -> mx.array:
        distance = self._next_columns(count)[:, None, :, None] - mx.arange(max(self._filled) + count)
        return distance >= 0 if self._window is None else (distance >= 0) & (distance < self._window)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> list[mx.array]:
        rows, _, count, _ = keys.shape
        width = max(self._filled) + count
        self.state = self.state or [keys[:, :, :0], values[:, :, :0]]
        if width > self.state[0].shape[2]:
            self.state = [_pad_columns(array, width + _SPARE_COLUMNS) for array in self.state]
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
    layers: Sequence[LayerCache], lengths: list[int]
) -> _RecurrentRows | _AttentionRows | QuantizedRows:
    if isinstance(layers[0], QuantizedLayerCache):
        return QuantizedRows(layers)
    return _RecurrentRows(layers) if isinstance(layers[0], ArraysCache) else _AttentionRows(layers, lengths)


def _pad_columns(array: mx.array, columns: int) -> mx.array:
    return mx.pad(array, [(0, 0), (0, 0), (0, columns - array.shape[2]), (0, 0)])
