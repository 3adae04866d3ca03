"""Keys and values, in pages. A full page never changes, so a fork shares it and growth copies nothing."""

from __future__ import annotations

import math
import mmap
from collections.abc import Iterator
from ctypes import c_void_p
from typing import Any

import numpy as np

from metal.codec import BLOCK_TOKENS, SINK_TOKENS, Codec, Widths, blocks_to_pack
from metal.cpu import abi
from metal.cpu.kernels import Kernels
from metal.cpu.weights import Bytes, Halves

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
    """With widths, pages are packed as they grow old."""

    def __init__(self, kernels: Kernels, shape: Shape, widths: Widths) -> None:
        if len(widths) not in (0, shape[0]):
            raise ValueError(f"A cache of {shape[0]} layers cannot have {len(widths)} widths")
        self.shape = shape
        self.codecs = tuple(Codec(shape[2], *each) for each in widths)
        self._widths = widths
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
        if not self.codecs:
            return self.fork(self.length)
        twin = self._sharing(len(self._pages), self.length)
        twin._pack(len(self._pages))
        return twin

    def recoded(self, widths: Widths) -> KVCache:
        """A fork of a compressed cache, with what is packed rounded again to other widths."""
        twin, fork = KVCache(self._kernels, self.shape, widths), self.fork(self.length)
        twin.length, twin._num_packed, twin._sinks = fork.length, fork._num_packed, fork._sinks
        twin._pages = [twin._new_packed_page() for _ in range(fork._num_packed)] + fork._pages[
            fork._num_packed :
        ]
        plain = self._new_page().entries[0]
        for old, new in zip(fork._pages[: fork._num_packed], twin._pages, strict=False):
            for (before, source), (after, target) in zip(self._layers(old), twin._layers(new), strict=True):
                if before == after:
                    target[:] = source
                else:
                    self._kernels.unpack(before, plain, source, PAGE_TOKENS)
                    self._kernels.pack(after, plain, target, PAGE_TOKENS)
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
        twin = KVCache(self._kernels, self.shape, self._widths)
        twin.length, twin._pages, twin._num_packed = length, self._pages[:pages], min(pages, self._num_packed)
        twin._sinks = self._sinks if twin._num_packed else None
        return twin

    def _new_page(self) -> _Page:
        depth, key_heads, head_size = self.shape
        return _Page(np.float16, depth, key_heads, 2, PAGE_TOKENS, head_size)

    def _new_packed_page(self) -> _Page:
        return _Page(np.uint8, self.shape[1] * sum(codec.block_bytes for codec in self.codecs))

    def _layers(self, packed: _Page) -> Iterator[tuple[Codec, Bytes]]:
        rest, key_heads = packed.entries, self.shape[1]
        for codec in self.codecs:
            size = key_heads * codec.block_bytes
            yield codec, rest[:size].reshape(key_heads, -1)
            rest = rest[size:]

    def _pack(self, pages: int) -> None:
        while self.codecs and self._num_packed < pages:
            index, packed = self._num_packed, self._new_packed_page()
            plain, tokens = self._pages[index].entries, min(PAGE_TOKENS, self.length - index * PAGE_TOKENS)
            for layer, (codec, blocks) in zip(plain, self._layers(packed), strict=True):
                self._kernels.pack(codec, layer, blocks, tokens)
            if index == 0:
                self._sinks = plain[..., :SINK_TOKENS, :].copy()
            self._pages[index], self._num_packed = packed, index + 1

    def _plain_copy(self, index: int, tokens: int) -> _Page:
        page, source = self._new_page(), self._pages[index]
        if index < self._num_packed:
            for layer, (codec, blocks) in zip(page.entries, self._layers(source), strict=True):
                self._kernels.unpack(codec, layer, blocks, tokens)
            if index == 0:
                page.entries[..., :SINK_TOKENS, :] = self._sinks
        else:
            page.entries[..., :tokens, :] = source.entries[..., :tokens, :]
        return page
