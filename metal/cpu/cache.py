"""Keys and values, in pages. A full page never changes, so a fork shares it and growth copies nothing."""

from __future__ import annotations

import math
import mmap
from ctypes import c_void_p

import numpy as np

from metal.cpu import abi

PAGE_TOKENS = 64

Shape = tuple[int, int, int]
"""Layers, key heads, and the size of a head."""


class _Page:
    def __init__(self, shape: Shape) -> None:
        depth, key_heads, head_size = shape
        layout = (depth, key_heads, 2, PAGE_TOKENS, head_size)
        # Mapped, so that a dropped page goes back to the system, and not to the allocator's spare heap.
        memory = mmap.mmap(-1, 2 * math.prod(layout), mmap.MAP_PRIVATE)
        self.entries = np.frombuffer(memory, np.float16).reshape(layout)
        self.address = self.entries.ctypes.data


class KVCache:
    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.length = 0
        self._pages: list[_Page] = []

    @property
    def nbytes(self) -> int:
        return sum(page.entries.nbytes for page in self._pages)

    def fork(self, length: int) -> KVCache:
        """Its first `length` tokens. Adding to either leaves the other as it was."""
        if not 0 <= length <= self.length:
            raise ValueError(f"A cache of {self.length} tokens cannot be forked at {length}")
        full, rest = divmod(length, PAGE_TOKENS)
        twin = KVCache(self.shape)
        twin.length, twin._pages = length, self._pages[:full]
        if rest:
            twin._pages.append(_Page(self.shape))
            twin._pages[full].entries[..., :rest, :] = self._pages[full].entries[..., :rest, :]
        return twin

    def extended_by(self, rows: int) -> abi.Sequence:
        """Makes room for more rows, and tells the kernels where."""
        while len(self._pages) * PAGE_TOKENS < self.length + rows:
            self._pages.append(_Page(self.shape))
        addresses = (c_void_p * len(self._pages))(*(page.address for page in self._pages))
        return abi.Sequence(addresses, self.length, rows)
