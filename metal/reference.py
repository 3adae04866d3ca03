"""TurboQuant in plain MLX. The kernels are checked against this, and it runs wherever they do not."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from metal.codec import BLOCK_TOKENS, SINK_TOKENS, UNIT_CODES, Codebook, KVCodec

SPAN_BLOCKS = 16
"""The most blocks that are unpacked at once."""
_MASKED = -1e30
_MAX_HALF = 65504


class PackedBlocks(NamedTuple):
    """Packed keys and values. Each array begins [key heads, blocks]; see `metal.codec` for the rest."""

    means: mx.array
    key_scales: mx.array
    value_scales: mx.array
    keys: mx.array
    values: mx.array

    @property
    def num_blocks(self) -> int:
        return self.means.shape[1]

    def map(self, change: Callable[[mx.array], mx.array]) -> PackedBlocks:
        return PackedBlocks(*map(change, self))

    def blocks(self, start: int, stop: int) -> PackedBlocks:
        return self.map(lambda array: array[:, start:stop])


def pack(codec: KVCodec, keys: mx.array, values: mx.array) -> PackedBlocks:
    """Packs whole blocks of rotated keys and values, each [key heads, tokens, size]."""
    H, _, D = keys.shape
    keys, values = (each.astype(mx.float32).reshape(H, -1, BLOCK_TOKENS, D) for each in (keys, values))
    means = keys.mean(axis=2).astype(mx.float16)
    key_codes, key_scales = _quantize(keys - means[:, :, None], codec.keys)
    value_codes, value_scales = _quantize(values, codec.values)
    key_words = _to_words(key_codes.swapaxes(2, 3), codec.key_bits)
    return PackedBlocks(means, key_scales, value_scales, key_words, _to_words(value_codes, codec.value_bits))


def unpack(codec: KVCodec, packed: PackedBlocks) -> tuple[mx.array, mx.array]:
    H, _, D = packed.means.shape
    key_codes = _to_codes(packed.keys, codec.key_bits)[:, :, :D].swapaxes(2, 3)
    keys = mx.array(codec.keys.levels)[key_codes] * packed.key_scales[..., None] + packed.means[:, :, None]
    values = mx.array(codec.values.levels)[_to_codes(packed.values, codec.value_bits)]
    return keys.reshape(H, -1, D), (values * packed.value_scales[..., None]).reshape(H, -1, D)


def attend(
    codec: KVCodec,
    queries: mx.array,
    packed: PackedBlocks | None,
    keys: mx.array,
    values: mx.array,
    mask: mx.array | None = None,
) -> mx.array:
    """Attention over packed and unpacked tokens. `queries` are scaled, and are [key heads, queries, size].

    The unpacked `keys` and `values` include the sinks, so those are masked in the packed blocks. `mask` is
    for the unpacked tokens.
    """
    queries = queries.astype(mx.float32)
    out, weight = _attend_to(queries, keys, values, mask)
    if packed is None:
        return out
    for start in range(0, packed.num_blocks, SPAN_BLOCKS):
        keys, values = unpack(codec, packed.blocks(start, start + SPAN_BLOCKS))
        more, more_weight = _attend_to(
            queries, keys, values, None if start else mx.arange(keys.shape[1]) >= SINK_TOKENS
        )
        total = mx.logaddexp(weight, more_weight)
        out, weight = out * mx.exp(weight - total) + more * mx.exp(more_weight - total), total
        if start + SPAN_BLOCKS < packed.num_blocks:
            mx.eval(out, weight)  # Or MLX could unpack every span before it finished with any.
    return out


def _attend_to(
    queries: mx.array, keys: mx.array, values: mx.array, mask: mx.array | None
) -> tuple[mx.array, mx.array]:
    """Returns the attention's output, and the logarithm of its softmax's sum."""
    scores = queries @ keys.swapaxes(1, 2)
    scores = scores if mask is None else mx.where(mask, scores, _MASKED)
    weight = mx.logsumexp(scores, axis=-1, keepdims=True)
    return mx.exp(scores - weight) @ values, weight


def _quantize(x: mx.array, book: Codebook) -> tuple[mx.array, mx.array]:
    norms, bounds = mx.linalg.norm(x, axis=-1, keepdims=True), mx.array(book.bounds)
    codes = mx.zeros(x.shape, mx.uint32)
    for bit in reversed(range(book.bits)):
        codes += (x > bounds[codes + (1 << bit) - 1] * norms).astype(mx.uint32) << bit
    scales = norms[..., 0] / mx.linalg.norm(mx.array(book.levels)[codes], axis=-1)
    return codes, mx.minimum(scales, _MAX_HALF).astype(mx.float16)


def _shifts(bits: int) -> mx.array:
    """The bit offset of each code in a word, as [plane, half, 1]."""
    return mx.array([[[plane * bits], [plane * bits + 16]] for plane in range(16 // bits)], mx.uint32)


def _to_words(codes: mx.array, bits: int) -> mx.array:
    """[H, N, codes, lanes] to [H, N, words, lanes]."""
    H, N, count, lanes = codes.shape
    codes = mx.pad(codes, [(0, 0), (0, 0), (0, -count % UNIT_CODES), (0, 0)]).reshape(-1, UNIT_CODES, lanes)
    whole = 16 // bits * bits * 2
    words = (codes[:, :whole].reshape(len(codes), bits, -1, 2, lanes) << _shifts(bits)).sum(axis=(2, 3))
    if whole < UNIT_CODES:
        each_bit = mx.arange(bits, dtype=mx.uint32)[:, None]
        for half in (0, 1):
            words |= (codes[:, None, whole + half] >> each_bit & 1) << (15 + 16 * half)
    return words.reshape(H, N, -1, lanes)


def _to_codes(words: mx.array, bits: int) -> mx.array:
    H, N, _, lanes = words.shape
    words = words.reshape(-1, bits, lanes)
    codes = (words[:, :, None, None] >> _shifts(bits) & (1 << bits) - 1).reshape(len(words), -1, lanes)
    if codes.shape[1] < UNIT_CODES:
        each_bit = mx.arange(bits, dtype=mx.uint32)[:, None]
        last = [((words >> shift & 1) << each_bit).sum(axis=1, keepdims=True) for shift in (15, 31)]
        codes = mx.concatenate([codes, *last], axis=1)
    return codes.reshape(H, N, -1, lanes)
