"""Streams experts on MLX. Slots are MLX's own arrays, so mlx-vlm's own module computes from them."""

from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_unflatten

from vlm_engine.experts.cache import ExpertCache, slots_within
from vlm_engine.experts.disk import Bytes, Disk
from vlm_engine.experts.layout import PROJECTIONS
from vlm_engine.hub.checkpoint import Checkpoint
from vlm_engine.runtime.mixtures.stock import DTYPES, take_stock
from vlm_engine.runtime.mixtures.wiring import Foresight, Mixture
from vlm_engine.runtime.modules import module_at, put_at


class StreamedExperts:
    def __init__(self, checkpoint: Checkpoint, mixture: Mixture, bits: int | None, cache_bytes: int) -> None:
        """Takes the experts out of a lazily loaded network."""
        stock, self._mixture = take_stock(checkpoint, mixture, bits, for_kernels=False), mixture
        slots = slots_within(stock.layout, cache_bytes)
        self._slots = {p.name: mx.zeros((slots, *p.shape), DTYPES[p.dtype]) for p in stock.layout.parts}
        self.cache = ExpertCache(Disk(stock.layout, is_direct=True), list(map(_memory, self._slots.values())))
        self._block = module_at(mixture.layers[0], mixture.wiring.experts)
        if stock.quantization and not mixture.quantization:
            for name in PROJECTIONS:
                self._block[name] = self._block[name].to_quantized(stock.quantization.group, bits)
        self._use(self._slots)
        for index, layer in enumerate(mixture.layers):
            put_at(layer, mixture.wiring.experts, partial(self._run, index))
        self._foresight: Foresight | None = None
        self._latest: mx.array | None = None

    def look_ahead(self) -> None:
        """Call it once the other weights are in, since it hides some of them from the network."""
        self._foresight = Foresight(self._mixture)

    def _run(self, layer: int, x: mx.array, indices: mx.array) -> mx.array:
        picks = indices.reshape(-1, indices.shape[-1]).astype(mx.int32)
        guesses = self._foresight.after(layer) if self._foresight else None
        # The layer's one wait. After it nothing is reading the slots, so they may be written.
        mx.eval(picks, guesses, self._latest)
        self.cache.request(layer, np.asarray(picks), None if guesses is None else np.asarray(guesses))
        slots = self.cache.collect_all()[np.asarray(picks)]
        arrays, floats = (
            self._slots,
            [name for name, a in self._slots.items() if mx.issubdtype(a.dtype, mx.floating)],
        )
        if len(picks) > 1 or any(arrays[name].dtype != x.dtype for name in floats):
            # MLX batches by expert only where there are few of them, and would cast every slot.
            needed, slots = np.unique(slots, return_inverse=True)
            arrays = {name: array[mx.array(needed)] for name, array in arrays.items()}
            arrays |= {name: arrays[name].astype(x.dtype) for name in floats}
        self._use(arrays)
        y: mx.array = self._block(x, mx.array(slots.astype(np.uint32)).reshape(indices.shape))
        self._use(self._slots)
        self._latest = y
        return y

    def _use(self, arrays: dict[str, mx.array]) -> None:
        self._block.update(tree_unflatten(list(arrays.items())))


def _memory(array: Any) -> Bytes:
    """The array's own buffer, a row for each slot. On a Mac the GPU shares it."""
    mx.eval(array)
    return np.asarray(array.view(mx.uint8)).reshape(len(array), -1)
