"""TurboQuant (arXiv 2504.19874): its constants, and the format that every kernel reads and writes.

After a random rotation, each coordinate of any unit vector has one known distribution. So one scalar
quantizer, fitted to that distribution and to no data, serves every coordinate of every vector.

Tokens are packed a block at a time. The block's mean key is taken out, and each vector is stored as a code
for each coordinate and a scale that restores its length. Codes are laid out for products that sum along a
word and run across lanes: keys as [words of dimensions][tokens], values as [words of tokens][dimensions].
Each 32 codes fill `bits` words. Even codes lie in the words' low halves and odd codes in the high halves,
low bits first. Three-bit codes go five to a half, and the three spare top bits make the sixteenth.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

WIDTHS = (2, 3, 4, 8)
BLOCK_TOKENS = 64
UNIT_CODES = 32
SINK_TOKENS = 4
"""The first tokens are also kept unpacked, since most heads attend strongly to them."""
RECENT_TOKENS = 32
"""A block is packed only once this many tokens follow it."""

Widths = tuple[tuple[int, int], ...]
"""For each layer, the bits of its keys and of its values."""

_GRID_POINTS = 2**17
_BEST_UNIFORM_RANGE = 3.92
"""Where 256 even steps should end to quantize a Gaussian best, in standard deviations."""


@dataclass(frozen=True)
class Codebook:
    """The levels of one bit width.

    They lie on a grid of 256 steps, so that CPUs can multiply them as integers.
    """

    bits: int
    steps: NDArray[np.uint8]
    bounds: NDArray[np.float32]
    """The boundaries between neighbouring levels, for the coordinates of a unit vector."""

    @property
    def levels(self) -> NDArray[np.float32]:
        """The levels, from -1 to 1. A vector is its scale times these."""
        return (self.steps.astype(np.float32) - np.float32(127.5)) / np.float32(128)


@dataclass(frozen=True)
class KVCodec:
    """The format of one layer's keys and values."""

    size: int
    """The size of a head."""
    key_bits: int
    value_bits: int

    def __post_init__(self) -> None:
        if self.key_bits not in WIDTHS or self.value_bits not in WIDTHS or self.size < 8:
            raise ValueError(f"There is no codec for {self}")

    @property
    def rotation(self) -> NDArray[np.float32]:
        return rotation(self.size)

    @property
    def keys(self) -> Codebook:
        return codebook(self.size, self.key_bits)

    @property
    def values(self) -> Codebook:
        return codebook(self.size, self.value_bits)

    @property
    def key_words(self) -> int:
        """The 32-bit words for each token's key. A head that is not a multiple of 32 is padded."""
        return -(-self.size // UNIT_CODES) * self.key_bits

    @property
    def value_words(self) -> int:
        """The 32-bit words for each dimension of a block's values."""
        return BLOCK_TOKENS // UNIT_CODES * self.value_bits

    @property
    def block_bytes(self) -> int:
        """The size of one head's block: its mean key, two scales a token, and its words."""
        words = self.key_words * BLOCK_TOKENS + self.value_words * self.size
        return 2 * (self.size + 2 * BLOCK_TOKENS) + 4 * words


def blocks_to_pack(tokens: int) -> int:
    """How many blocks of a sequence of this length should be packed."""
    return max(0, tokens - RECENT_TOKENS) // BLOCK_TOKENS


@functools.cache
def rotation(size: int) -> NDArray[np.float32]:
    """Returns a random orthogonal matrix, the same in every process. `x @ rotation` rotates a row vector.

    It is dense, so any size will do. A Hadamard transform would be quicker, but each vector is rotated once
    and attended to thousands of times.
    """
    q, r = np.linalg.qr(np.random.default_rng(size).standard_normal((size, size)))
    return np.ascontiguousarray(q * np.sign(np.diag(r)), np.float32)


@functools.cache
def codebook(size: int, bits: int) -> Codebook:
    """Returns the codebook for a head size.

    At 8 bits the levels are the grid itself, which needs no table and has an error of about 1%.
    """
    if bits == 8:
        centroids = np.linspace(-1, 1, 256) * _BEST_UNIFORM_RANGE / np.sqrt(size)
    else:
        centroids = lloyd_max(size, bits)
    steps = np.rint((centroids / centroids[-1] + 1) * 127.5).astype(np.uint8)
    return Codebook(bits, steps, ((centroids[:-1] + centroids[1:]) / 2).astype(np.float32))


@functools.cache
def lloyd_max(size: int, bits: int) -> NDArray[np.float64]:
    """The levels with the least squared error for one coordinate of a random unit vector."""
    edges = np.linspace(-1, 1, _GRID_POINTS + 1)
    x = (edges[:-1] + edges[1:]) / 2
    density = (1 - x**2) ** ((size - 3) / 2)
    mass, moment, cube_root = (np.r_[0, np.cumsum(each)] for each in (density, density * x, np.cbrt(density)))
    # With many levels the best spacing follows the density's cube root, so that is where to start.
    levels, before = np.interp((np.arange(2**bits) + 0.5) / 2**bits, cube_root / cube_root[-1], edges), 0.0
    while np.abs(levels - before).max() > 1e-7:
        bounds = np.r_[-1, (levels[:-1] + levels[1:]) / 2, 1]
        moments, masses = (np.diff(np.interp(bounds, edges, each)) for each in (moment, mass))
        before, levels = levels, moments / masses
    return np.asarray((levels - levels[::-1]) / 2, np.float64)
