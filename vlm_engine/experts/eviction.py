"""Which expert lies in which slot, and which gives its slot up. It is policy only.

Layers run in a cycle, so the expert that was used longest ago is in the layer that comes next: the worst one
to drop. Here the one goes that its own layer's router has lately picked least.
"""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

MEMORIES = (1, 16, 32, 200)
"""In tokens. An expert's worth is its share of the picks, averaged over about each of these spans."""
MOST_PROMPT_TOKENS = 4
"""A chunk of a prompt counts as no more, so that one picture does not undo what many answers have taught."""

_EMPTY = -1


class Slots:
    """An expert's key is its layer times the experts in a layer, plus its number there."""

    def __init__(self, layers: int, count: int, slots: int) -> None:
        self._count = count
        self._shares = np.zeros((layers, len(MEMORIES), count))
        self._tokens = np.zeros(layers)
        self._worth = np.zeros(layers * count + 1)
        self._worth[_EMPTY] = -1
        self._keys = np.full(slots, _EMPTY)
        self._slots: dict[int, int] = {}

    def note(self, layer: int, picks: NDArray[np.int32]) -> None:
        """`picks` has a row for each token."""
        shares = np.bincount(picks.ravel(), minlength=self._count) / len(picks)
        tokens = min(len(picks), MOST_PROMPT_TOKENS)
        self._tokens[layer] += tokens
        # Until a span has passed, it is the plain mean of what there has been.
        rates = np.minimum(tokens / np.minimum(MEMORIES, self._tokens[layer]), 1)[:, None]
        self._shares[layer] += rates * (shares - self._shares[layer])
        self._worth[layer * self._count : (layer + 1) * self._count] = self._shares[layer].sum(axis=0)

    def find(self, key: int) -> int | None:
        return self._slots.get(key)

    def admit(self, keys: list[int], busy: Collection[int]) -> list[int]:
        """Slots for as many of the keys as there are slots that are not `busy`."""
        if not (count := min(len(keys), len(self._keys) - len(busy))):
            return []
        worth = self._worth[self._keys]
        worth[list(busy)] = np.inf
        slots: list[int] = np.argpartition(worth, count - 1)[:count].tolist()
        for key, slot in zip(keys, slots, strict=False):
            self.empty(slot)
            self._keys[slot], self._slots[key] = key, slot
        return slots

    def empty(self, slot: int) -> None:
        self._slots.pop(int(self._keys[slot]), None)
        self._keys[slot] = _EMPTY
