"""Takes contexts of unequal lengths through the weights together.

mlx-vlm's own batch caches pad on the left, and given those Qwen3.5 reads each row in turn. Here every row
starts at column 0 and is padded on the right, where the causal mask hides the padding at no cost.
"""

from collections.abc import Sequence

import mlx.core as mx
from mlx_vlm.models.cache import ArraysCache

from vlm_engine.runtime.backend import Context, Logits, check_rows
from vlm_engine.runtime.mlx.caches import Cache, contents, settle, window_of
from vlm_engine.runtime.mlx.context import MlxContext, to_numpy
from vlm_engine.runtime.mlx.packed import PackedCache, PackedRows

_SPARE_COLUMNS = 64


class MlxBatch:
    def __init__(self, contexts: Sequence[MlxContext], chunk_tokens: int) -> None:
        self._contexts = list(contexts)
        self._columns = max(1, chunk_tokens // len(contexts))
        lengths = [context.length for context in contexts]
        by_layer = zip(*(context.caches for context in contexts), strict=True)
        self._layers = [_join(caches, lengths) for caches in by_layer]
        settle(self._layers)
        for context in contexts:
            context.caches = []

    def advance(self, tokens: Sequence[Sequence[int]]) -> Logits:
        check_rows(tokens, len(self._contexts))
        # The last tokens go by themselves, so that they line up and only they are scored.
        for start in range(0, max(map(len, tokens)) - 1, self._columns):
            self._run([row[:-1][start : start + self._columns] for row in tokens])
            settle(self._layers)
        return to_numpy(self._run([row[-1:] for row in tokens]))

    def close(self) -> list[Context]:
        for row, context in enumerate(self._contexts):
            if context.length:
                context.restore([layer.row(row) for layer in self._layers], context.length)
            else:
                self._contexts[row] = MlxContext(context.forward, context.widths)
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


class Alone:
    """A batch of one, which needs no copy of its context."""

    def __init__(self, context: MlxContext, chunk_tokens: int) -> None:
        self._context = context
        self._chunk_tokens = chunk_tokens

    def advance(self, tokens: Sequence[Sequence[int]]) -> Logits:
        check_rows(tokens, 1)
        *earlier, last = tokens[0]
        for start in range(0, len(earlier), self._chunk_tokens):
            self._context.take(mx.array([earlier[start : start + self._chunk_tokens]]))
            settle(self._context.caches)
        return to_numpy(self._context.take(mx.array([[last]])))

    def close(self) -> list[Context]:
        return [self._context]


class _RecurrentRows(ArraysCache):
    """A recurrent layer's state for every row. Padding leaves a row's state as it was."""

    def __init__(self, caches: Sequence[Cache]) -> None:
        super().__init__(len(caches[0].state))
        self.state = ArraysCache.merge(caches).state  # type: ignore[no-untyped-call]

    def expect(self, counts: list[int]) -> None:
        self.lengths = mx.array(counts) if len(set(counts)) > 1 else None

    def row(self, row: int) -> list[mx.array]:
        return [array[row : row + 1] for array in self.state]


class _AttentionRows:
    """An attention layer's keys and values for every row, with the face that mlx-vlm expects of a cache."""

    def __init__(self, caches: Sequence[Cache], lengths: list[int]) -> None:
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


def _join(caches: Sequence[Cache], lengths: list[int]) -> _RecurrentRows | _AttentionRows | PackedRows:
    if isinstance(caches[0], PackedCache):
        return PackedRows(caches)
    return _RecurrentRows(caches) if isinstance(caches[0], ArraysCache) else _AttentionRows(caches, lengths)


def _widen(array: mx.array, columns: int) -> mx.array:
    return mx.pad(array, [(0, 0), (0, 0), (0, columns - array.shape[2]), (0, 0)])
