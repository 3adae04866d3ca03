"""Experts that lie in slots, for the kernels: all of them, or those that a supply has at hand."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from metal.cpu import abi
from metal.cpu.kernels import Kernels
from metal.cpu.weights import Floats, Matrix, Mlp, check

Picks = NDArray[np.int32]
"""[rows, active]: the experts of each row."""


class Supply(Protocol):
    def request(self, layer: int, picks: Picks, guesses: Picks | None) -> None:
        """`guesses` are for the next layer, the likeliest first. Any slot may be filled again from now."""

    def collect(self) -> Sequence[tuple[int, int]]:
        """Waits for more of those that were picked, and gives each once with its slot. Empty at the end."""


class Experts:
    def __init__(
        self,
        kernels: Kernels,
        stacked: Sequence[Matrix],
        shape: tuple[int, int, int],
        supply: Supply | None = None,
        *,
        uses_gelu: bool = False,
    ) -> None:
        """`stacked` are the gate, up and down matrices of every slot, one slot's rows after another's.

        `shape` is the layers, the experts in each, and how many a row picks. With no supply, there is a slot
        for every expert, layer by layer.
        """
        gate, up, down = stacked
        self.layers, self.count, self.active = shape
        self.width, slots = up.inputs, up.outputs // down.inputs
        fits = gate.outputs == up.outputs and down.outputs == slots * self.width
        if not fits or not 0 < self.active <= self.count or (not supply and slots < self.layers * self.count):
            raise ValueError("The experts' slots do not fit their shape")
        self._kernels, self._stacked = kernels, stacked  # Owns the arrays that the struct points into.
        self._relay = _Relay(supply, self.active) if supply else None
        gate, up, down = (matrix.first(matrix.outputs // slots) for matrix in stacked)
        self.struct = abi.Experts(abi.mlp(Mlp(gate, up, down, uses_gelu)), self.count, self.active)
        if self._relay:
            self.struct.request = abi.Request(self._relay.request)
            self.struct.collect = abi.Collect(self._relay.collect)

    def run(self, layer: int, x: Floats, picks: Picks, guesses: Picks | None = None) -> Floats:
        """Each pick's output for its row, unweighted: [rows, active, width]."""
        check(x, np.float32, len(x), self.width)
        for each in (picks, picks if guesses is None else guesses):
            check(each, np.int32, len(x), self.active)
        if not (0 <= layer < self.layers and picks.min() >= 0 and picks.max() < self.count):
            raise ValueError("There is no such expert")
        y = np.empty((*picks.shape, self.width), np.float32)
        with self.raising():
            self._kernels.experts(self.struct, layer, x, picks, guesses, y)
        return y

    @contextmanager
    def raising(self) -> Iterator[None]:
        """Raises what the supply raised, which cannot pass through C."""
        try:
            yield
        except MemoryError:
            if self._relay and self._relay.errors:
                raise self._relay.errors.pop() from None
            raise


class _Relay:
    def __init__(self, supply: Supply, active: int) -> None:
        self._supply, self._active = supply, active
        self.errors: list[BaseException] = []

    def request(self, layer: int, picks: int, guesses: int | None, rows: int) -> int:
        def copy(address: int) -> Picks:
            data = ctypes.string_at(address, 4 * rows * self._active)
            return np.frombuffer(data, np.int32).reshape(rows, -1)

        def work() -> int:
            self._supply.request(layer, copy(picks), copy(guesses) if guesses else None)
            return 1

        return self._guarded(work)

    def collect(self, arrivals: Any) -> int:
        def work() -> int:
            found = self._supply.collect()
            for place, arrival in enumerate(found):
                arrivals[place] = arrival
            return len(found)

        return self._guarded(work)

    def _guarded(self, work: Callable[[], int]) -> int:
        try:
            return work()
        except BaseException as error:  # noqa: BLE001 - `raising` raises it.
            self.errors.append(error)
            return -1
