"""What a model on MLX remembers, and the one call that adds to it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from metal.codec import Widths
from vlm_engine.families import Family
from vlm_engine.runtime.backend import Logits, checked
from vlm_engine.runtime.mlx.caches import Cache, Contents, can_rewind, contents, fill, make_caches, settle
from vlm_engine.runtime.mlx.packed import PackedCache


@dataclass(frozen=True)
class Forward:
    """The forward pass of a network's language model."""

    network: Any
    family: Family

    def run(self, ids: mx.array, caches: list[Cache], positions: Sequence[int], **inputs: Any) -> mx.array:
        """Lazy logits after each row of `ids`. Unless `inputs` say otherwise, rows start at `positions`."""
        return self.run_all(ids, caches, positions, logits_to_keep=1, **inputs)[:, -1]

    def run_all(
        self, ids: mx.array, caches: list[Cache], positions: Sequence[int], **inputs: Any
    ) -> mx.array:
        """As `run`, but after every token."""
        if self.family.grid_positions and "position_ids" not in inputs:
            # Left to itself, mlx-vlm would go by what the last prompt, anyone's, left on the model.
            rows = mx.array(list(positions))[:, None] + mx.arange(ids.shape[1])
            inputs["position_ids"] = mx.broadcast_to(rows, (3, *ids.shape))
        logits: mx.array = self.network.language_model(ids, cache=caches, **inputs).logits
        return logits


class MlxContext:
    def __init__(self, forward: Forward, widths: Widths) -> None:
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

    def fork(self, length: int) -> MlxContext:
        if not 0 <= length <= self.length or (0 < length < self.length and not can_rewind(self.caches)):
            raise ValueError(f"This context of {self.length} tokens cannot be forked at {length}")
        twin = MlxContext(self.forward, self.widths)
        if length:
            twin.restore([contents(cache, length) for cache in self.caches], length)
        if length >= self._pictures_end:
            twin.shift_positions(self._pictures_end, self._shift)
        return twin

    def shelve(self) -> MlxContext:
        twin = self.fork(self.length)
        for cache in twin.caches:
            if isinstance(cache, PackedCache):
                cache.shelve()
        settle(twin.caches)
        return twin

    def restore(self, layers: Sequence[Contents], length: int) -> None:
        """Replaces what it holds with the `contents` of each layer."""
        self.caches, self.length = make_caches(self.forward.network, self.widths), length
        for cache, arrays in zip(self.caches, layers, strict=True):
            fill(cache, arrays, length)
        settle(self.caches)

    def take(self, ids: mx.array, **inputs: Any) -> mx.array:
        """Reads one row of tokens, and gives lazy logits for the next."""
        logits = self.forward.run(ids, self.caches, [self.position], **inputs)
        self.length += ids.shape[1]
        return logits


def to_numpy(logits: mx.array) -> Logits:
    return checked(np.array(logits.astype(mx.float32)))
