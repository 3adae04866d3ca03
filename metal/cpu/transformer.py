"""A stack of transformer layers that runs in one call to C, with its KV cache and its experts."""

from __future__ import annotations

import ctypes
import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from ctypes import c_void_p, pointer
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from metal.codec import BLOCK_TOKENS, SINK_TOKENS, KVCodec, Widths, blocks_to_pack
from metal.cpu import abi
from metal.cpu.kernels import Kernels
from metal.cpu.weights import HEAD_SIZES, Bytes, Floats, Halves, Layer, Matrix, Mlp, check

PAGE_TOKENS = BLOCK_TOKENS

Shape = tuple[int, int, int]
"""Layers, key heads, and the size of a head."""

Picks = NDArray[np.int32]
"""[rows, active]: the experts of each row."""

# MERGED
# Keys and values, in pages. A full page never changes, so a fork shares it and growth copies nothing.


class _Page:
    def __init__(self, dtype: type, *layout: int) -> None:
        # Mapped, so that a dropped page goes back to the system, and not to the allocator's spare heap.
        memory = mmap.mmap(-1, np.dtype(dtype).itemsize * math.prod(layout), mmap.MAP_PRIVATE)
        self.entries: Any = np.frombuffer(memory, dtype).reshape(layout)
        self.address = self.entries.ctypes.data


class PagedKVCache:
    """With widths, pages are packed as they grow old."""

    def __init__(self, kernels: Kernels, shape: Shape, widths: Widths) -> None:
        if len(widths) not in (0, shape[0]):
            raise ValueError(f"A cache of {shape[0]} layers cannot have {len(widths)} widths")
        self.shape = shape
        self.codecs = tuple(KVCodec(shape[2], *each) for each in widths)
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

    def fork(self, length: int) -> PagedKVCache:
        """Its first `length` tokens. Adding to either leaves the other as it was."""
        if not 0 <= length <= self.length:
            raise ValueError(f"A cache of {self.length} tokens cannot be forked at {length}")
        full, rest = divmod(length, PAGE_TOKENS)
        twin = self._sharing(full, length)
        if rest:
            twin._pages.append(self._plain_copy(full, rest))
        return twin

    def shelve(self) -> PagedKVCache:
        """A fork that is as small as may be, with even its newest tokens packed. It is only for forking."""
        if not self.codecs:
            return self.fork(self.length)
        twin = self._sharing(len(self._pages), self.length)
        twin._pack(len(self._pages))
        return twin

    def recoded(self, widths: Widths) -> PagedKVCache:
        """A fork of a compressed cache, with what is packed rounded again to other widths."""
        twin, fork = PagedKVCache(self._kernels, self.shape, widths), self.fork(self.length)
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

    def extended_by(self, rows: int) -> abi.CSequence:
        """Makes room for more rows, and tells the kernels where."""
        if self._num_packed * PAGE_TOKENS > self.length:
            raise ValueError("A shelved cache must be forked before it is used")
        while len(self._pages) * PAGE_TOKENS < self.length + rows:
            self._pages.append(self._new_page())
        addresses = (c_void_p * len(self._pages))(*(page.address for page in self._pages))
        return abi.CSequence(addresses, self.length, rows, self._num_packed, abi.address(self._sinks))

    def took(self, rows: int) -> None:
        self.length += rows
        self._pack(blocks_to_pack(self.length))

    def _sharing(self, pages: int, length: int) -> PagedKVCache:
        twin = PagedKVCache(self._kernels, self.shape, self._widths)
        twin.length, twin._pages, twin._num_packed = length, self._pages[:pages], min(pages, self._num_packed)
        twin._sinks = self._sinks if twin._num_packed else None
        return twin

    def _new_page(self) -> _Page:
        depth, key_heads, head_size = self.shape
        return _Page(np.float16, depth, key_heads, 2, PAGE_TOKENS, head_size)

    def _new_packed_page(self) -> _Page:
        return _Page(np.uint8, self.shape[1] * sum(codec.block_bytes for codec in self.codecs))

    def _layers(self, packed: _Page) -> Iterator[tuple[KVCodec, Bytes]]:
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


# MERGED
# Experts that lie in slots, for the kernels: all of them, or those that a supply has at hand.


class ExpertProvider(Protocol):
    def request(self, layer: int, picks: Picks, guesses: Picks | None) -> None:
        """`guesses` are for the next layer, the likeliest first. Any slot may be filled again from now."""

    def collect(self) -> Sequence[tuple[int, int]]:
        """Waits for more of those that were picked, and gives each once with its slot. Empty at the end."""


class ExpertSlots:
    def __init__(
        self,
        kernels: Kernels,
        stacked: Sequence[Matrix],
        shape: tuple[int, int, int],
        supply: ExpertProvider | None = None,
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
        self.struct = abi.CExperts(abi.mlp(Mlp(gate, up, down, uses_gelu)), self.count, self.active)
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
    def __init__(self, supply: ExpertProvider, active: int) -> None:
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


# MERGED
# A stack of layers that runs in one call.


class Transformer:
    def __init__(
        self,
        kernels: Kernels,
        layers: Sequence[Layer],
        head_size: int,
        rope_base: float = 0,
        experts: ExpertSlots | None = None,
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
        structs = (abi.CLayer * len(layers))(*map(abi.layer, layers))
        self._stack = abi.CStack(
            structs, len(layers), head_size, rope_base, experts and pointer(experts.struct)
        )

    @property
    def depth(self) -> int:
        return len(self._layers)

    def new_cache(self, widths: Widths = ()) -> PagedKVCache:
        """With `widths`, it is compressed."""
        return PagedKVCache(self._kernels, self._cache_shape, widths)

    def encode(self, x: Floats) -> Floats:
        """Every row attends to every other."""
        y = x.copy()
        check(y, np.float32, len(x), self._width)
        with self._raising():
            self._kernels.encode(self._stack, y)
        return y

    def decode(self, x: Floats, cache: PagedKVCache) -> Floats:
        """Each row attends to the cache and to the rows up to itself, and joins the cache."""
        return self.decode_together([x], [cache])[0]

    def decode_together(self, xs: Sequence[Floats], caches: Sequence[PagedKVCache]) -> list[Floats]:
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
