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
"""[rows, active]: the experts that each row uses."""


class _Page:
    def __init__(self, dtype: type, *layout: int) -> None:
        # Mapped, so that a dropped page goes back to the system, and not to the allocator's spare heap.
        memory = mmap.mmap(-1, np.dtype(dtype).itemsize * math.prod(layout), mmap.MAP_PRIVATE)
        self.entries: Any = np.frombuffer(memory, dtype).reshape(layout)
        self.address = self.entries.ctypes.data


class PagedKVCache:
    """One sequence's keys and values, in pages.

    A full page never changes, so forks share it and growing copies nothing. If `widths` are given, older
    pages are packed with TurboQuant.
    """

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
        sink_bytes = 0 if self._sinks is None else self._sinks.nbytes
        return sink_bytes + sum(page.entries.nbytes for page in self._pages)

    def fork(self, length: int) -> PagedKVCache:
        """Returns a cache with its first `length` tokens. Adding to either leaves the other unchanged."""
        if not 0 <= length <= self.length:
            raise ValueError(f"A cache of {self.length} tokens cannot be forked at {length}")
        full, rest = divmod(length, PAGE_TOKENS)
        copy = self._share_pages(full, length)
        if rest:
            copy._pages.append(self._unpacked_copy(full, rest))
        return copy

    def snapshot(self) -> PagedKVCache:
        """Returns a copy with even its newest tokens packed. It must be forked before it is used."""
        if not self.codecs:
            return self.fork(self.length)
        copy = self._share_pages(len(self._pages), self.length)
        copy._pack(len(self._pages))
        return copy

    def requantized(self, widths: Widths) -> PagedKVCache:
        """Returns a fork of a quantized cache, with its packed pages quantized again to other widths."""
        copy, fork = PagedKVCache(self._kernels, self.shape, widths), self.fork(self.length)
        copy.length, copy._num_packed, copy._sinks = fork.length, fork._num_packed, fork._sinks
        copy._pages = [copy._new_packed_page() for _ in range(fork._num_packed)]
        copy._pages += fork._pages[fork._num_packed :]
        plain = self._new_page().entries[0]
        for old, new in zip(fork._pages[: fork._num_packed], copy._pages, strict=False):
            for (before, source), (after, target) in zip(self._layers(old), copy._layers(new), strict=True):
                if before == after:
                    target[:] = source
                else:
                    self._kernels.unpack(before, plain, source, PAGE_TOKENS)
                    self._kernels.pack(after, plain, target, PAGE_TOKENS)
        return copy

    def reserve(self, rows: int) -> abi.CSequence:
        """Allocates pages for `rows` more tokens, and returns the struct that the kernels take."""
        if self._num_packed * PAGE_TOKENS > self.length:
            raise ValueError("A snapshot must be forked before it is used")
        while len(self._pages) * PAGE_TOKENS < self.length + rows:
            self._pages.append(self._new_page())
        addresses = (c_void_p * len(self._pages))(*(page.address for page in self._pages))
        return abi.CSequence(addresses, self.length, rows, self._num_packed, abi.address(self._sinks))

    def commit(self, rows: int) -> None:
        """Counts the tokens that the kernels have added, and packs the pages that are now old enough."""
        self.length += rows
        self._pack(blocks_to_pack(self.length))

    def _share_pages(self, pages: int, length: int) -> PagedKVCache:
        copy = PagedKVCache(self._kernels, self.shape, self._widths)
        copy.length, copy._pages, copy._num_packed = length, self._pages[:pages], min(pages, self._num_packed)
        copy._sinks = self._sinks if copy._num_packed else None
        return copy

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

    def _unpacked_copy(self, index: int, tokens: int) -> _Page:
        page, source = self._new_page(), self._pages[index]
        if index < self._num_packed:
            for layer, (codec, blocks) in zip(page.entries, self._layers(source), strict=True):
                self._kernels.unpack(codec, layer, blocks, tokens)
            if index == 0:
                page.entries[..., :SINK_TOKENS, :] = self._sinks
        else:
            page.entries[..., :tokens, :] = source.entries[..., :tokens, :]
        return page


class ExpertProvider(Protocol):
    """Loads experts into slots as the kernels ask for them."""

    def request(self, layer: int, picks: Picks, predictions: Picks | None) -> None:
        """Starts loading a layer's picks. From now on, any slot may be overwritten.

        `predictions` are for the next layer, the most likely first.
        """

    def collect(self) -> Sequence[tuple[int, int]]:
        """Waits for more of the picked experts, and returns (expert, slot) pairs: none once all are done."""


class ExpertSlots:
    """Runs experts that are held in slots: all of them, or those that a provider has loaded."""

    def __init__(
        self,
        kernels: Kernels,
        stacked: Sequence[Matrix],
        shape: tuple[int, int, int],
        provider: ExpertProvider | None = None,
        *,
        uses_gelu: bool = False,
    ) -> None:
        """`stacked` are the gate, up and down matrices of every slot, one slot's rows after another's.

        `shape` is the number of layers, of experts in each, and of experts that a row picks. With no
        provider, there is a slot for every expert, layer by layer.
        """
        gate, up, down = stacked
        self.layers, self.count, self.active = shape
        self.width, slots = up.inputs, up.outputs // down.inputs
        fits = gate.outputs == up.outputs and down.outputs == slots * self.width
        if (
            not fits
            or not 0 < self.active <= self.count
            or (not provider and slots < self.layers * self.count)
        ):
            raise ValueError("The experts' slots do not fit their shape")
        self._kernels, self._stacked = kernels, stacked  # Owns the arrays that the struct points into.
        self._callbacks = _Callbacks(provider, self.active) if provider else None
        gate, up, down = (matrix.first(matrix.outputs // slots) for matrix in stacked)
        self.struct = abi.CExperts(abi.mlp(Mlp(gate, up, down, uses_gelu)), self.count, self.active)
        if self._callbacks:
            self.struct.request = abi.Request(self._callbacks.request)
            self.struct.collect = abi.Collect(self._callbacks.collect)

    def run(self, layer: int, x: Floats, picks: Picks, predictions: Picks | None = None) -> Floats:
        """Returns each pick's output for its row, unweighted: [rows, active, width]."""
        check(x, np.float32, len(x), self.width)
        for each in (picks, picks if predictions is None else predictions):
            check(each, np.int32, len(x), self.active)
        if not (0 <= layer < self.layers and picks.min() >= 0 and picks.max() < self.count):
            raise ValueError("There is no such expert")
        y = np.empty((*picks.shape, self.width), np.float32)
        with self.raise_provider_errors():
            self._kernels.experts(self.struct, layer, x, picks, predictions, y)
        return y

    @contextmanager
    def raise_provider_errors(self) -> Iterator[None]:
        """Raises the provider's exception after a failed call, since an exception cannot pass through C."""
        try:
            yield
        except MemoryError:
            if self._callbacks and self._callbacks.errors:
                raise self._callbacks.errors.pop() from None
            raise


class _Callbacks:
    """The functions that C calls, which forward to a provider."""

    def __init__(self, provider: ExpertProvider, active: int) -> None:
        self._provider, self._active = provider, active
        self.errors: list[BaseException] = []

    def request(self, layer: int, picks: int, predictions: int | None, rows: int) -> int:
        def copy(address: int) -> Picks:
            data = ctypes.string_at(address, 4 * rows * self._active)
            return np.frombuffer(data, np.int32).reshape(rows, -1)

        def work() -> int:
            self._provider.request(layer, copy(picks), copy(predictions) if predictions else None)
            return 1

        return self._guarded(work)

    def collect(self, ready: Any) -> int:
        def work() -> int:
            found = self._provider.collect()
            for place, pair in enumerate(found):
                ready[place] = pair
            return len(found)

        return self._guarded(work)

    def _guarded(self, work: Callable[[], int]) -> int:
        try:
            return work()
        except BaseException as error:  # noqa: BLE001 - `raise_provider_errors` raises it.
            self.errors.append(error)
            return -1


class Transformer:
    """A stack of layers of one shape."""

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
        self._raise_errors = experts.raise_provider_errors if experts else nullcontext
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
        """Returns an empty cache, which is quantized if `widths` are given."""
        return PagedKVCache(self._kernels, self._cache_shape, widths)

    def encode(self, x: Floats) -> Floats:
        """Runs the layers with no cache. Every row attends to every other."""
        y = x.copy()
        check(y, np.float32, len(x), self._width)
        with self._raise_errors():
            self._kernels.encode(self._stack, y)
        return y

    def decode(self, x: Floats, cache: PagedKVCache) -> Floats:
        """Runs the layers causally, after the tokens in `cache`, and adds the rows to it."""
        return self.decode_batch([x], [cache])[0]

    def decode_batch(self, xs: Sequence[Floats], caches: Sequence[PagedKVCache]) -> list[Floats]:
        """Like `decode` for several sequences, in one pass over the weights."""
        if len(set(map(id, caches))) != len(xs) or any(each.shape != self._cache_shape for each in caches):
            raise ValueError("Each sequence needs a cache of its own, made by this stack")
        [codecs] = {cache.codecs for cache in caches}
        y = np.concatenate(xs)
        check(y, np.float32, len(y), self._width)
        pairs = list(zip(caches, map(len, xs), strict=True))
        with self._raise_errors():
            self._kernels.decode(self._stack, codecs, [cache.reserve(rows) for cache, rows in pairs], y)
        for cache, rows in pairs:
            cache.commit(rows)
        return np.split(y, np.cumsum([rows for _, rows in pairs[:-1]], dtype=int))
