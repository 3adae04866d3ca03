"""Makes mlx-vlm's caches, one for each layer that keeps anything, and copies what they hold."""

from typing import Any

import mlx.core as mx
from mlx_vlm.models.cache import ArraysCache, KVCache, RotatingKVCache, make_prompt_cache

from metal.codec import Widths
from vlm_engine.runtime.mlx.packed import PackedCache

Cache = Any
"""A KVCache or PackedCache (full attention), a RotatingKVCache (a window) or an ArraysCache (recurrent)."""
Contents = Any
"""Arrays, or a whole PackedCache."""


def make_caches(network: Any, widths: Widths = ()) -> list[Cache]:
    """Every context, fork and batch gets its caches here."""
    caches, bits = make_prompt_cache(network.language_model), iter(widths)
    return [PackedCache(next(bits)) if widths and grows(cache) else cache for cache in caches]


def grows(cache: Cache) -> bool:
    return isinstance(cache, KVCache | PackedCache)


def can_rewind(caches: list[Cache]) -> bool:
    return all(map(grows, caches))


def window_of(cache: Cache) -> int | None:
    return int(cache.max_size) if isinstance(cache, RotatingKVCache) else None


def contents(cache: Cache, length: int) -> Contents:
    """What a layer needs to go on after `length` tokens: its recurrent state, or keys and values in order."""
    if isinstance(cache, PackedCache):
        return cache.fork(length)
    if isinstance(cache, ArraysCache):
        return list(cache.state)
    if isinstance(cache, RotatingKVCache):
        ordered = (cache._temporal_order(ring) for ring in (cache.keys, cache.values))  # type: ignore[no-untyped-call]
        return [array[:, :, -cache.max_size :] for array in ordered]
    return [array[:, :, :length] for array in cache.state]


def fill(cache: Cache, arrays: Contents, length: int) -> None:
    """Puts `contents` into a new cache. A slice is copied, or it would keep its whole buffer alive."""
    if isinstance(cache, PackedCache):
        cache.held = arrays.held
        return
    cache.state = [mx.contiguous(array) for array in arrays]
    if isinstance(cache, RotatingKVCache):
        cache.meta_state = (cache.keep, cache.max_size, length, arrays[0].shape[2])


def settle(caches: list[Cache]) -> None:
    """Computes what the caches hold, and no more: logits that nobody asks for are never computed."""
    mx.eval([cache.state for cache in caches])
