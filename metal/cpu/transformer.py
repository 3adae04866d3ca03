"""A stack of layers that runs in one call, and its key-value cache."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from metal.cpu import abi
from metal.cpu.kernels import Kernels
from metal.cpu.weights import HEAD_SIZES, Floats, Layer, check

_GROWTH_TOKENS = 256


class KVCache:
    def __init__(self, depth: int, key_heads: int, head_size: int) -> None:
        self.length = 0
        self.entries: NDArray[np.float16] = np.empty((2, depth, key_heads, 0, head_size), np.float16)
        """Keys, then values."""

    @property
    def capacity(self) -> int:
        return int(self.entries.shape[3])

    def reserve(self, tokens: int) -> None:
        """Makes room for this many more."""
        needed = self.length + tokens
        if needed > self.capacity:
            capacity = -(-needed // _GROWTH_TOKENS) * _GROWTH_TOKENS
            *outer, _, head_size = self.entries.shape
            grown = np.empty((*outer, capacity, head_size), np.float16)
            grown[..., : self.length, :] = self.entries[..., : self.length, :]
            self.entries = grown


class Transformer:
    def __init__(
        self, kernels: Kernels, layers: Sequence[Layer], head_size: int, rope_base: float = 0
    ) -> None:
        if len({layer.sizes for layer in layers}) != 1:
            raise ValueError("A stack needs layers, all of one shape")
        self._width, queries, keys, _ = layers[0].sizes
        if head_size not in HEAD_SIZES or keys % head_size or queries % keys:
            raise ValueError(f"No kernel for heads of {head_size} over {queries} queries and {keys} keys")
        self._kernels = kernels
        self._layers = tuple(layers)  # Owns the arrays that the structs point into.
        self._cache_shape = len(layers), keys // head_size, head_size
        structs = (abi.Layer * len(layers))(*map(abi.layer, layers))
        self._stack = abi.Stack(structs, len(layers), head_size, rope_base)

    def new_cache(self) -> KVCache:
        return KVCache(*self._cache_shape)

    def encode(self, x: Floats) -> Floats:
        """Every row attends to every other."""
        return self._run(x, None)

    def decode(self, x: Floats, cache: KVCache) -> Floats:
        """Each row attends to the cache and to the rows up to itself, and joins the cache."""
        cache.reserve(len(x))
        depth, key_heads, head_size = self._cache_shape
        check(cache.entries, np.float16, 2, depth, key_heads, cache.capacity, head_size)
        y = self._run(x, abi.Cache(*map(abi.address, cache.entries), cache.capacity, cache.length))
        cache.length += len(x)
        return y

    def _run(self, x: Floats, cache: abi.Cache | None) -> Floats:
        y = x.copy()
        check(y, np.float32, len(x), self._width)
        self._kernels.transform(self._stack, cache, y)
        return y
