"""A full-attention layer's cache on MLX, compressed. Its arrays never change, so forks share them."""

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
class _Held:
    """One sequence's keys and values, all rotated. `sinks` and `recent` are [2, key heads, tokens, size]."""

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

    def with_packed(self, blocks: int) -> _Held:
        """With that many blocks packed in all. A last one that is short is filled with its last token."""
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

    def cut(self, length: int) -> _Held:
        full, rest = divmod(length, BLOCK_TOKENS)
        if self.packed is None or full >= self.num_blocks:
            kept = self.recent[:, :, : length - self.num_blocks * BLOCK_TOKENS]
            return replace(self, length=length, recent=mx.contiguous(kept))
        unpacked = reference.unpack(self.codec, self.packed.blocks(full, full + 1))
        recent = mx.stack(list(unpacked)).astype(self.recent.dtype)
        if full == 0:
            recent = mx.concatenate([self.sinks, recent[:, :, self.sinks.shape[2] :]], axis=2)
            return _Held(self.codec, length, None, self.sinks[:, :, :0], mx.contiguous(recent[:, :, :rest]))
        packed = self.packed.blocks(0, full).map(mx.contiguous)
        return _Held(self.codec, length, packed, self.sinks, mx.contiguous(recent[:, :, :rest]))

    def attend(self, queries: mx.array, scale: float, mask: mx.array | None) -> mx.array:
        """The queries, as [heads, L, size], are those of the last L tokens. With no mask it is causal."""
        (heads, L, D), H, turn = queries.shape, self.recent.shape[1], mx.array(self.codec.rotation)
        asked = (queries.astype(mx.float32) @ turn * scale).reshape(H, -1, D)
        keys, values = mx.concatenate([self.sinks, self.recent], axis=2)
        if L == 1 and self.packed and (launcher := launcher_for(self.codec, heads // H, keys.dtype)):
            out: mx.array = launcher.attend(asked, self.packed, keys, values)
        else:
            new = mx.tri(L, L, 0, mx.bool_) if mask is None else mask.reshape(L, -1)[:, -L:]
            seen = mx.concatenate([mx.ones((L, keys.shape[1] - L), mx.bool_), new], axis=1)
            out = reference.attend(
                self.codec, asked, self.packed, keys, values, mx.tile(seen, (heads // H, 1))
            )
        return (out.reshape(heads, L, D) @ turn.T).astype(queries.dtype)


@dataclass(frozen=True)
class _View:
    """What a model gets in place of keys and values. Gemma 4 passes it on to the layers that share it."""

    rows: list[_Held | None]
    counts: list[int]
    shape: tuple[int, ...]


class QuantizedLayerCache:
    def __init__(self, bits: tuple[int, int], held: _Held | None = None) -> None:
        self.bits_each = bits  # mlx-vlm takes any cache with `bits` for one of its own.
        self.held = held

    @property
    def offset(self) -> int:
        return self.held.length if self.held else 0

    @property
    def state(self) -> list[mx.array]:
        return self.held.arrays if self.held else []

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.state)

    def make_mask(self, count: int, return_array: bool = False, window_size: int | None = None) -> Any:
        return mx.tri(count, self.offset + count, self.offset, mx.bool_) if return_array else "causal"

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[_View, _View]:
        seen = self.add(keys[0], values[0])
        view = _View([seen], [keys.shape[2]], (*keys.shape[:2], self.offset, keys.shape[3]))
        return view, view

    def add(self, keys: mx.array, values: mx.array) -> _Held:
        """Returns what the new tokens attend to, in which they are not yet packed."""
        codec = KVCodec(keys.shape[2], *self.bits_each)
        new = (mx.stack([keys, values]).astype(mx.float32) @ mx.array(codec.rotation)).astype(keys.dtype)
        held = self.held or _Held(codec, 0, None, new[:, :, :0], new[:, :, :0])
        seen = replace(
            held, length=held.length + keys.shape[1], recent=mx.concatenate([held.recent, new], axis=2)
        )
        self.held = seen.with_packed(blocks_to_pack(seen.length))
        return seen

    def fork(self, length: int) -> QuantizedLayerCache:
        return QuantizedLayerCache(self.bits_each, self.held and self.held.cut(length))

    def recode(self, bits: tuple[int, int]) -> None:
        """Rounds what is packed again, to other widths."""
        if self.held and bits != self.bits_each:
            old, codec = self.held, KVCodec(self.held.codec.size, *bits)
            packed = old.packed and reference.pack(codec, *reference.unpack(old.codec, old.packed))
            self.held = replace(old, codec=codec, packed=packed)
        self.bits_each = bits

    def shelve(self) -> None:
        """Packs even its newest tokens. After this it is only for forking."""
        self.held = self.held and self.held.with_packed(-(-self.held.length // BLOCK_TOKENS))


class QuantizedRows:
    """The caches of a batch. Rows go through the weights together, and attend one by one."""

    def __init__(self, caches: Sequence[QuantizedLayerCache]) -> None:
        self._caches = list(caches)
        self._counts = [0] * len(caches)

    @property
    def offset(self) -> mx.array:
        return mx.array([cache.offset for cache in self._caches])

    @property
    def state(self) -> list[list[mx.array]]:
        return [cache.state for cache in self._caches]

    def expect(self, counts: list[int]) -> None:
        self._counts = counts

    def make_mask(self, count: int, return_array: bool = False, window_size: int | None = None) -> str:
        return "causal"

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[_View, _View]:
        rows = [
            cache.add(keys[row, :, :count], values[row, :, :count]) if count else None
            for row, (cache, count) in enumerate(zip(self._caches, self._counts, strict=True))
        ]
        longest = max(cache.offset for cache in self._caches)
        view = _View(rows, self._counts, (*keys.shape[:2], longest, keys.shape[3]))
        return view, view

    def row(self, row: int) -> QuantizedLayerCache:
        return self._caches[row]


def patch_attention(network: Any) -> None:
    """Has the network's attention take packed caches. mlx-vlm's own hook is lost where layers share keys."""
    for name in {type(module).__module__ for module in network.modules()}:
        if getattr(sys.modules[name], "scaled_dot_product_attention", None) is scaled_dot_product_attention:
            setattr(sys.modules[name], "scaled_dot_product_attention", _attention)  # noqa: B010


def _attention(
    queries: mx.array, keys: Any, values: Any, cache: Any, scale: float, mask: Any, **more: Any
) -> mx.array:
    if not isinstance(keys, _View):
        return scaled_dot_product_attention(queries, keys, values, cache, scale, mask, **more)
    mask = mask if isinstance(mask, mx.array) and len(keys.rows) == 1 else None
    outs = []
    skipped = max(keys.counts) - queries.shape[2]  # Gemma 4's last layers ask only for the last tokens.
    for asked, held, count in zip(queries, keys.rows, keys.counts, strict=True):
        out = (
            held.attend(asked[:, : count - skipped], scale, mask)
            if held and count > skipped
            else asked[:, :0]
        )
        outs.append(mx.pad(out, [(0, 0), (0, asked.shape[1] - out.shape[1]), (0, 0)]))
    return mx.stack(outs)
