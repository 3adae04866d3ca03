"""A full-attention layer's KV cache on MLX, quantized with TurboQuant.

Its arrays never change, so forks share them.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
from mlx_vlm.models.base import scaled_dot_product_attention

from metal import reference
from metal.codec import BLOCK_TOKENS, SINK_TOKENS, KVCodec, blocks_to_pack
from metal.gpu.dispatch import launcher_for
from metal.reference import PackedBlocks


@dataclass(frozen=True)
class _StoredKV:
    """One sequence's keys and values, all rotated: packed blocks, and the unpacked first and latest tokens.

    `sinks` and `recent` are [2, key heads, tokens, size].
    """

    codec: KVCodec
    length: int
    packed: PackedBlocks | None
    sinks: mx.array
    recent: mx.array

    @property
    def arrays(self) -> list[mx.array]:
        return [*(self.packed or ()), self.sinks, self.recent]

    @property
    def num_blocks(self) -> int:
        return self.packed.num_blocks if self.packed else 0

    def with_packed(self, blocks: int) -> _StoredKV:
        """Returns it with `blocks` blocks packed in all. A short last block is filled with its last token."""
        tokens = (blocks - self.num_blocks) * BLOCK_TOKENS
        if tokens <= 0:
            return self
        keys, values = self.recent[:, :, mx.minimum(mx.arange(tokens), self.recent.shape[2] - 1)]
        launcher = launcher_for(self.codec, 1, keys.dtype)
        new = (
            PackedBlocks(*launcher.pack(keys, values))
            if launcher
            else reference.pack(self.codec, keys, values)
        )
        recent = mx.contiguous(self.recent[:, :, tokens:])
        if self.packed is None:
            return replace(
                self, packed=new, sinks=mx.contiguous(self.recent[:, :, :SINK_TOKENS]), recent=recent
            )
        joined = (mx.concatenate(list(pair), axis=1) for pair in zip(self.packed, new, strict=True))
        return replace(self, packed=PackedBlocks(*joined), recent=recent)

    def truncated(self, length: int) -> _StoredKV:
        full, rest = divmod(length, BLOCK_TOKENS)
        if self.packed is None or full >= self.num_blocks:
            kept = self.recent[:, :, : length - self.num_blocks * BLOCK_TOKENS]
            return replace(self, length=length, recent=mx.contiguous(kept))
        unpacked = reference.unpack(self.codec, self.packed.blocks(full, full + 1))
        recent = mx.stack(list(unpacked)).astype(self.recent.dtype)
        if full == 0:
            recent = mx.concatenate([self.sinks, recent[:, :, self.sinks.shape[2] :]], axis=2)
            return _StoredKV(
                self.codec, length, None, self.sinks[:, :, :0], mx.contiguous(recent[:, :, :rest])
            )
        packed = self.packed.blocks(0, full).map(mx.contiguous)
        return _StoredKV(self.codec, length, packed, self.sinks, mx.contiguous(recent[:, :, :rest]))

    def attend(self, queries: mx.array, scale: float, mask: mx.array | None) -> mx.array:
        """Attention for the last L tokens, causal if there is no mask. `queries` are [heads, L, size]."""
        (heads, L, D), H, rotation = queries.shape, self.recent.shape[1], mx.array(self.codec.rotation)
        query = (queries.astype(mx.float32) @ rotation * scale).reshape(H, -1, D)
        keys, values = mx.concatenate([self.sinks, self.recent], axis=2)
        if L == 1 and self.packed and (launcher := launcher_for(self.codec, heads // H, keys.dtype)):
            out: mx.array = launcher.attend(query, self.packed, keys, values)
        else:
            new = mx.tri(L, L, 0, mx.bool_) if mask is None else mask.reshape(L, -1)[:, -L:]
            visible = mx.concatenate([mx.ones((L, keys.shape[1] - L), mx.bool_), new], axis=1)
            out = reference.attend(
                self.codec, query, self.packed, keys, values, mx.tile(visible, (heads // H, 1))
            )
        return (out.reshape(heads, L, D) @ rotation.T).astype(queries.dtype)


@dataclass(frozen=True)
class _KVView:
    """What the model gets in place of keys and values. Gemma 4 passes it on to the layers that share it."""

    rows: list[_StoredKV | None]
    counts: list[int]
    shape: tuple[int, ...]


class QuantizedLayerCache:
    """The cache of one layer of one sequence, with the interface of an mlx-vlm cache."""

    def __init__(self, bits: tuple[int, int], stored: _StoredKV | None = None) -> None:
        self.bits_each = bits  # Not `bits`: mlx-vlm takes a cache with that attribute for its own kind.
        self.stored = stored

    @property
    def offset(self) -> int:
        return self.stored.length if self.stored else 0

    @property
    def state(self) -> list[mx.array]:
        return self.stored.arrays if self.stored else []

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.state)

    def make_mask(self, count: int, return_array: bool = False, window_size: int | None = None) -> Any:
        return mx.tri(count, self.offset + count, self.offset, mx.bool_) if return_array else "causal"

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[_KVView, _KVView]:
        visible = self.add(keys[0], values[0])
        view = _KVView([visible], [keys.shape[2]], (*keys.shape[:2], self.offset, keys.shape[3]))
        return view, view

    def add(self, keys: mx.array, values: mx.array) -> _StoredKV:
        """Adds tokens, and returns what they attend to, in which they are not yet packed."""
        codec = KVCodec(keys.shape[2], *self.bits_each)
        new = (mx.stack([keys, values]).astype(mx.float32) @ mx.array(codec.rotation)).astype(keys.dtype)
        stored = self.stored or _StoredKV(codec, 0, None, new[:, :, :0], new[:, :, :0])
        visible = replace(
            stored, length=stored.length + keys.shape[1], recent=mx.concatenate([stored.recent, new], axis=2)
        )
        self.stored = visible.with_packed(blocks_to_pack(visible.length))
        return visible

    def fork(self, length: int) -> QuantizedLayerCache:
        return QuantizedLayerCache(self.bits_each, self.stored and self.stored.truncated(length))

    def requantize(self, bits: tuple[int, int]) -> None:
        """Quantizes the packed blocks again, to other widths."""
        if self.stored and bits != self.bits_each:
            old, codec = self.stored, KVCodec(self.stored.codec.size, *bits)
            packed = old.packed and reference.pack(codec, *reference.unpack(old.codec, old.packed))
            self.stored = replace(old, codec=codec, packed=packed)
        self.bits_each = bits

    def pack_all(self) -> None:
        """Packs even the newest tokens. After this, it must be forked before it is used."""
        self.stored = self.stored and self.stored.with_packed(-(-self.stored.length // BLOCK_TOKENS))


class QuantizedRows:
    """One layer's caches for a batch. The rows go through the weights together, and attend one by one."""

    def __init__(self, caches: Sequence[QuantizedLayerCache]) -> None:
        self._caches = list(caches)
        self._counts = [0] * len(caches)

    @property
    def offset(self) -> mx.array:
        return mx.array([cache.offset for cache in self._caches])

    @property
    def state(self) -> list[list[mx.array]]:
        return [cache.state for cache in self._caches]

    def set_counts(self, counts: list[int]) -> None:
        self._counts = counts

    def make_mask(self, count: int, return_array: bool = False, window_size: int | None = None) -> str:
        return "causal"

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[_KVView, _KVView]:
        rows = [
            cache.add(keys[row, :, :count], values[row, :, :count]) if count else None
            for row, (cache, count) in enumerate(zip(self._caches, self._counts, strict=True))
        ]
        longest = max(cache.offset for cache in self._caches)
        view = _KVView(rows, self._counts, (*keys.shape[:2], longest, keys.shape[3]))
        return view, view

    def row(self, row: int) -> QuantizedLayerCache:
        return self._caches[row]


def patch_attention(network: Any) -> None:
    """Makes the network's attention accept quantized caches.

    mlx-vlm's own hook for that is lost where layers share keys.
    """
    for name in {type(module).__module__ for module in network.modules()}:
        if getattr(sys.modules[name], "scaled_dot_product_attention", None) is scaled_dot_product_attention:
            setattr(sys.modules[name], "scaled_dot_product_attention", _attention)  # noqa: B010


def _attention(
    queries: mx.array, keys: Any, values: Any, cache: Any, scale: float, mask: Any, **more: Any
) -> mx.array:
    if not isinstance(keys, _KVView):
        return scaled_dot_product_attention(queries, keys, values, cache, scale, mask, **more)
    mask = mask if isinstance(mask, mx.array) and len(keys.rows) == 1 else None
    outs = []
    skipped = max(keys.counts) - queries.shape[2]  # Gemma 4's last layers ask only for the last tokens.
    for query, stored, count in zip(queries, keys.rows, keys.counts, strict=True):
        out = (
            stored.attend(query[:, : count - skipped], scale, mask)
            if stored and count > skipped
            else query[:, :0]
        )
        outs.append(mx.pad(out, [(0, 0), (0, query.shape[1] - out.shape[1]), (0, 0)]))
    return mx.stack(outs)
