"""What a model costs in bytes and arithmetic, in terms that hold for any architecture."""

import bisect
import math
from dataclasses import dataclass

from metal.codec import BLOCK_TOKENS, SINK_TOKENS, Codec, blocks_to_pack
from vlm_engine.errors import ModelError
from vlm_engine.options import KvBits

GROUP = 64
"""Quantized weights share a 16-bit scale and offset in groups of this many."""


class UnknownShape(ModelError):
    """The planner cannot size this model, though mlx-vlm may well run it."""


def quantized_bytes(parameters: int, bits: int) -> int:
    return parameters * bits // 8 + parameters * 4 // GROUP


@dataclass(frozen=True)
class Attention:
    """Layers that keep keys and values of one size."""

    layers: int
    kv_heads: int
    head_size: int
    window: int | None = None

    def bytes(self, tokens: int, bytes_a_number: int, bits: KvBits | None) -> int:
        plain, packed = min(tokens, self.window or tokens), 0
        if bits and self.window is None and (blocks := blocks_to_pack(tokens)):
            packed = blocks * sum(
                Codec(self.head_size, *each).block_bytes for each in bits.widths(self.layers)
            )
            plain = 2 * BLOCK_TOKENS + SINK_TOKENS  # The most that are ever waiting to be packed.
        return self.kv_heads * (packed + self.layers * 2 * plain * self.head_size * bytes_a_number)


@dataclass(frozen=True)
class Experts:
    layers: int
    count: int
    active: int
    parameters_each: int

    @property
    def parameters(self) -> int:
        return self.layers * self.count * self.parameters_each

    @property
    def idle_parameters(self) -> int:
        """Those that any one token leaves unread."""
        return self.layers * (self.count - self.active) * self.parameters_each


@dataclass(frozen=True)
class Tower:
    layers: int
    width: int
    mlp_width: int
    patch_side: int
    patches_a_token: int
    parameters: int
    fixed_patches: int | None = None
    """Set where the processor resizes every picture to the same area."""

    @property
    def fixed_side(self) -> int | None:
        return self.fixed_patches and math.isqrt(self.fixed_patches) * self.patch_side

    def patches(self, side: int) -> int:
        return self.fixed_patches or (side // self.patch_side) ** 2

    def tokens(self, side: int) -> int:
        return self.patches(side) // self.patches_a_token

    def flops(self, side: int) -> int:
        patches = self.patches(side)
        return 2 * self.parameters * patches + 4 * self.layers * self.width * patches**2


@dataclass(frozen=True)
class Shape:
    architecture: str
    width: int
    mlp_width: int
    vocabulary: int
    max_context: int
    attention: tuple[Attention, ...]
    recurrent_bytes: int
    """The state of the layers that keep no keys. It is the same at any length."""
    experts: Experts | None
    tower: Tower | None
    text_parameters: int
    lookup_parameters: int
    """Those of tables from which a token reads only its own row."""
    file_bytes: int
    stored_bits: int | None
    """None for a checkpoint that is not quantized."""

    @property
    def parameters(self) -> int:
        return self.text_parameters + (self.tower.parameters if self.tower else 0)

    @property
    def active_parameters(self) -> int:
        """Those that are read for each token."""
        idle = self.experts.idle_parameters if self.experts else 0
        return self.text_parameters - self.lookup_parameters - idle

    def context_bytes(self, tokens: int, bytes_a_number: int = 2, bits: KvBits | None = None) -> int:
        return self.recurrent_bytes + sum(kind.bytes(tokens, bytes_a_number, bits) for kind in self.attention)

    def tokens_within(self, num_bytes: int, bytes_a_number: int, bits: KvBits | None) -> int:
        """The longest context that takes no more."""
        lengths = range(1, self.max_context + 1)
        return bisect.bisect(lengths, num_bytes, key=lambda n: self.context_bytes(n, bytes_a_number, bits))
