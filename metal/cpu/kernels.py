"""Loads one build of the C kernels, and calls it. Calls release the GIL."""

import functools
import platform
from ctypes import byref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.cpu import usable_cores
from metal.codec import KVCodec
from metal.cpu import abi
from metal.cpu.weights import Bytes, Floats, Halves, Matrix, Norm, check
from metal.libraries import KernelsUnavailable, open_library

VARIANTS = ("portable", "neon") if platform.machine() == "aarch64" else ("portable", "avx2", "avx512")
"""The builds of the kernels, slowest first. A CPU that runs one also runs those before it."""

# Decoding is bound by memory bandwidth, which a few cores use up.
_MAX_THREADS = 8


class Kernels:
    def __init__(self, variant: str) -> None:
        if variant not in supported_variants():
            raise KernelsUnavailable(f"this CPU cannot run the {variant} kernels")
        self.variant = variant
        self._library = open_library(variant)
        self.threads: int = self._library.gp_start_threads(thread_count())

    def linear(self, matrix: Matrix, x: Floats, norm: Norm | None = None) -> Floats:
        """Applies a linear layer to each row of x, after `norm` if there is one."""
        check(x, np.float32, len(x), matrix.inputs)
        if norm:
            norm.check_width(matrix.inputs)
        y = np.empty((len(x), matrix.outputs), np.float32)
        layout = byref(abi.matrix(matrix)), byref(abi.norm(norm)) if norm else None
        _check_status(self._library.gp_linear(*layout, abi.address(x), len(x), abi.address(y)))
        return y

    def experts(self, experts: abi.CExperts, layer: int, x: Floats, *rest: NDArray[Any] | None) -> None:
        """Does not check its arguments: call it through `ExpertSlots`."""
        _check_status(
            self._library.gp_experts(byref(experts), layer, abi.address(x), len(x), *map(abi.address, rest))
        )

    def encode(self, stack: abi.CStack, x: Floats) -> None:
        """Does not check its arguments: call it through `Transformer`."""
        _check_status(self._library.gp_encode(byref(stack), abi.address(x), len(x)))

    def decode(
        self, stack: abi.CStack, codecs: tuple[KVCodec, ...], sequences: list[abi.CSequence], x: Floats
    ) -> None:
        """Does not check its arguments: call it through `Transformer`."""
        array = (abi.CSequence * len(sequences))(*sequences)
        _check_status(
            self._library.gp_decode(byref(stack), abi.codecs(codecs), array, len(array), abi.address(x))
        )

    def pack(self, codec: KVCodec, plain: Halves, packed: Bytes, tokens: int) -> None:
        """Like `unpack`, it does not check its arguments: call it through `PagedKVCache`."""
        pages = abi.address(plain), abi.address(packed)
        self._library.gp_pack(byref(abi.codec(codec)), *pages, len(packed), tokens)

    def unpack(self, codec: KVCodec, plain: Halves, packed: Bytes, tokens: int) -> None:
        pages = abi.address(plain), abi.address(packed)
        self._library.gp_unpack(byref(abi.codec(codec)), *pages, len(packed), tokens)


def supported_variants() -> tuple[str, ...]:
    level: int = open_library("portable").gp_cpu_level()
    return VARIANTS[: level + 1]


@functools.cache  # A pool must not grow under a running call, which has sized its scratch by it.
def thread_count() -> int:
    return min(usable_cores(), _MAX_THREADS)


def _check_status(status: int) -> None:
    if status != 0:
        raise MemoryError("The CPU kernels ran out of memory")
