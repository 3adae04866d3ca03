"""Keys and values, in pages. A full page never changes, so a fork shares it and growth copies nothing."""

from __future__ import annotations

import math
import mmap
from ctypes import c_void_p
from typing import Any

import numpy as np

from metal.codec import BLOCK_TOKENS, SINK_TOKENS, Codec, blocks_to_pack
from metal.cpu import abi
from metal.cpu.kernels import Kernels
from metal.cpu.weights import Halves

PAGE_TOKENS = BLOCK_TOKENS

Shape = tuple[int, int, int]
"""Layers, key heads, and the size of a head."""


class _Page:
    def __init__(self, dtype: type, *layout: int) -> None:
        # Mapped, so that a dropped page goes back to the system, and not to the allocator's spare heap.
        memory = mmap.mmap(-1, np.dtype(dtype).itemsize * math.prod(layout), mmap.MAP_PRIVATE)
        self.entries: Any = np.frombuffer(memory, dtype).reshape(layout)
        self.address = self.entries.ctypes.data


class KVCache:
    """With a codec, pages are packed as they grow old."""

    def __init__(self, kernels: Kernels, shape: Shape, codec: Codec | None) -> None:
        self.shape = shape
        self.codec = codec
        self.length = 0
        self._kernels = kernels
        self._pages: list[_Page] = []
        self._num_packed = 0
        self._sinks: Halves | None = None

    @property
    def nbytes(self) -> int:
        return sum(page.entries.nbytes for page in self._pages) + (
            0 if self._sinks is None else self._sinks.nbytes
        )

    def fork(self, length: int) -> KVCache:
        """Its first `length` tokens. Adding to either leaves the other as it was."""
        if not 0 <= length <= self.length:
            raise ValueError(f"A cache of {self.length} tokens cannot be forked at {length}")
        full, rest = divmod(length, PAGE_TOKENS)
        twin = self._sharing(full, length)
        if rest:
            twin._pages.append(self._plain_copy(full, rest))
        return twin

    def shelve(self) -> KVCache:
        """A fork that is as small as may be, with even its newest tokens packed. It is only for forking."""
        if self.codec is None:
            return self.fork(self.length)
        twin = self._sharing(len(self._pages), self.length)
        twin._pack(len(self._pages))
        return twin

    def extended_by(self, rows: int) -> abi.Sequence:
        """Makes room for more rows, and tells the kernels where."""
        if self._num_packed * PAGE_TOKENS > self.length:
            raise ValueError("A shelved cache must be forked before it is used")
        while len(self._pages) * PAGE_TOKENS < self.length + rows:
            self._pages.append(self._new_page())
        addresses = (c_void_p * len(self._pages))(*(page.address for page in self._pages))
        return abi.Sequence(addresses, self.length, rows, self._num_packed, abi.address(self._sinks))

    def took(self, rows: int) -> None:
        self.length += rows
        self._pack(blocks_to_pack(self.length))

    def _sharing(self, pages: int, length: int) -> KVCache:
        twin = KVCache(self._kernels, self.shape, self.codec)
        twin.length, twin._pages, twin._num_packed = length, self._pages[:pages], min(pages, self._num_packed)
        twin._sinks = self._sinks if twin._num_packed else None
        return twin

    def _new_page(self) -> _Page:
        depth, key_heads, head_size = self.shape
        return _Page(np.float16, depth, key_heads, 2, PAGE_TOKENS, head_size)

    def _pack(self, pages: int) -> None:
        while self.codec and self._num_packed < pages:
            index, packed = (
                self._num_packed,
                _Page(np.uint8, self.shape[0] * self.shape[1], self.codec.block_bytes),
            )
            plain, tokens = self._pages[index].entries, min(PAGE_TOKENS, self.length - index * PAGE_TOKENS)
            self._kernels.pack(self.codec, plain, packed.entries, tokens)
            if index == 0:
                self._sinks = plain[..., :SINK_TOKENS, :].copy()
            self._pages[index], self._num_packed = packed, index + 1

    def _plain_copy(self, index: int, tokens: int) -> _Page:
        page, source = self._new_page(), self._pages[index].entries
        if self.codec and index < self._num_packed:
            self._kernels.unpack(self.codec, page.entries, source, tokens)
            if index == 0:
                page.entries[..., :SINK_TOKENS, :] = self._sinks
        else:
            page.entries[..., :tokens, :] = source[..., :tokens, :]
        return page
