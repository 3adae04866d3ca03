"""Which guesses at the next layer's experts are worth reading. It is policy only.

A wrong guess takes the disk from a read that is needed. How good guesses are differs by model, so each kind
of guess is scored as the model runs, whether or not it was followed.
"""

from collections.abc import Callable, Collection

import numpy as np
from numpy.typing import NDArray

LEAST_PRECISION = 0.8
_MEMORY = 500
"""In guesses of one kind."""
_SEVERAL_ROWS = -1


class Guesser:
    """A guess's kind is its rank, unless several tokens share it."""

    def __init__(self) -> None:
        self._records: dict[int, tuple[int, float]] = {}
        self._open: dict[int, int] = {}

    def choose(self, keys: NDArray[np.int32], is_absent: Callable[[int], bool]) -> list[int]:
        """Those to read, the surest first. `keys` has a row for each token, with its likeliest first."""
        for row in keys.tolist():
            for rank, key in enumerate(row):
                if is_absent(key):
                    self._open[key] = _SEVERAL_ROWS if key in self._open else rank
        sure = (key for key, kind in self._open.items() if self._precision(kind) >= LEAST_PRECISION)
        return sorted(sure, key=self._open.__getitem__)

    def learn(self, picked: Collection[int]) -> None:
        """What the router then chose."""
        for key, kind in self._open.items():
            seen, precision = self._records.get(kind, (0, 0.0))
            seen = min(seen + 1, _MEMORY)
            self._records[kind] = seen, precision + ((key in picked) - precision) / seen
        self._open.clear()

    def _precision(self, kind: int) -> float:
        return self._records.get(kind, (0, 0.0))[1]
