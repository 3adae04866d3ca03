"""A stack of layers that runs in one call."""

from collections.abc import Sequence
from contextlib import nullcontext
from ctypes import pointer

import numpy as np

from metal.codec import Widths
from metal.cpu import abi
from metal.cpu.cache import KVCache
from metal.cpu.experts import Experts
from metal.cpu.kernels import Kernels
from metal.cpu.weights import HEAD_SIZES, Floats, Layer, Mlp, check


class Transformer:
    def __init__(
        self,
        kernels: Kernels,
        layers: Sequence[Layer],
        head_size: int,
        rope_base: float = 0,
        experts: Experts | None = None,
    ) -> None:
        if len({layer.sizes for layer in layers}) != 1:
            raise ValueError("A stack needs layers, all of one shape")
        self._width, queries, keys, scores = layers[0].sizes
        if head_size not in HEAD_SIZES or keys % head_size or queries % keys:
            raise ValueError(f"No kernel for heads of {head_size} over {queries} queries and {keys} keys")
        routers = (len(layers), scores, self._width)
        if any(isinstance(layer.mlp, Mlp) == bool(experts) for layer in layers) or (
            experts and (experts.layers, experts.count, experts.width) != routers
        ):
            raise ValueError("A stack needs an MLP in each layer, or a router that fits its experts")
        self._kernels = kernels
        self._raising = experts.raising if experts else nullcontext
        self._layers = tuple(layers)  # Owns the arrays that the structs point into.
        self._cache_shape = len(layers), keys // head_size, head_size
        structs = (abi.Layer * len(layers))(*map(abi.layer, layers))
        self._stack = abi.Stack(
            structs, len(layers), head_size, rope_base, experts and pointer(experts.struct)
        )

    @property
    def depth(self) -> int:
        return len(self._layers)

    def new_cache(self, widths: Widths = ()) -> KVCache:
        """With `widths`, it is compressed."""
        return KVCache(self._kernels, self._cache_shape, widths)

    def encode(self, x: Floats) -> Floats:
        """Every row attends to every other."""
        y = x.copy()
        check(y, np.float32, len(x), self._width)
        with self._raising():
            self._kernels.encode(self._stack, y)
        return y

    def decode(self, x: Floats, cache: KVCache) -> Floats:
        """Each row attends to the cache and to the rows up to itself, and joins the cache."""
        return self.decode_together([x], [cache])[0]

    def decode_together(self, xs: Sequence[Floats], caches: Sequence[KVCache]) -> list[Floats]:
        """As `decode` for each, in one pass over the weights."""
        if len(set(map(id, caches))) != len(xs) or any(each.shape != self._cache_shape for each in caches):
            raise ValueError("Each sequence needs a cache of its own, made by this stack")
        [codecs] = {cache.codecs for cache in caches}
        y = np.concatenate(xs)
        check(y, np.float32, len(y), self._width)
        pairs = list(zip(caches, map(len, xs), strict=True))
        with self._raising():
            self._kernels.decode(self._stack, codecs, [cache.extended_by(rows) for cache, rows in pairs], y)
        for cache, rows in pairs:
            cache.took(rows)
        return np.split(y, np.cumsum([rows for _, rows in pairs[:-1]], dtype=int))
