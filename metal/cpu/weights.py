"""The arrays that the kernels read. C trusts its arguments, so their shapes are checked here."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Halves = NDArray[np.float16]
Bytes = NDArray[np.uint8]

BITS = (4, 8)
GROUPS = (32, 64, 128)
HEAD_SIZES = range(16, 257, 16)


@dataclass(frozen=True)
class Matrix:
    """A linear layer, as `mx.quantize` lays it out, with fp16 scales and offsets (MLX's "biases")."""

    codes: NDArray[np.uint32]
    scales: NDArray[np.float16]
    offsets: NDArray[np.float16]
    bits: int
    bias: Floats | None = None

    def __post_init__(self) -> None:
        if self.bits not in BITS or self.group not in GROUPS:
            raise ValueError(f"No kernel for {self.bits}-bit weights in groups of {self.group}")
        check(self.codes, np.uint32, self.outputs, self.scales.shape[1] * self.group * self.bits // 32)
        check(self.scales, np.float16, self.outputs, self.inputs // self.group)
        check(self.offsets, np.float16, *self.scales.shape)
        if self.bias is not None:
            check(self.bias, np.float32, self.outputs)

    @property
    def outputs(self) -> int:
        return len(self.codes)

    @property
    def inputs(self) -> int:
        return int(self.codes.shape[1]) * 32 // self.bits

    @property
    def group(self) -> int:
        return self.inputs // int(self.scales.shape[1])

    def rows(self, indices: list[int]) -> Floats:
        """Looks up embeddings. The rest of a memory-mapped table is never paged in."""
        codes = self.codes[indices].view(np.uint8)
        if self.bits == 4:
            codes = np.stack([codes & 15, codes >> 4], axis=-1)
        groups = codes.reshape(len(indices), -1, self.group).astype(np.float32)
        values: Floats = groups * self.scales[indices, :, None] + self.offsets[indices, :, None]
        return values.reshape(len(indices), -1)


@dataclass(frozen=True)
class Norm:
    """A layer norm, or with no bias an RMS norm."""

    weight: Floats
    bias: Floats | None
    epsilon: float

    def check_width(self, width: int) -> None:
        check(self.weight, np.float32, width)
        if self.bias is not None:
            check(self.bias, np.float32, width)


@dataclass(frozen=True)
class Layer:
    """A pre-norm transformer layer. Its MLP is SwiGLU, or with no gate GELU (the tanh form)."""

    attention_norm: Norm
    mlp_norm: Norm
    query: Matrix
    key: Matrix
    value: Matrix
    output: Matrix
    gate: Matrix | None
    up: Matrix
    down: Matrix

    def __post_init__(self) -> None:
        width, queries, _, hidden = self.sizes
        self.attention_norm.check_width(width)
        self.mlp_norm.check_width(width)
        fits = (
            self.key.inputs == self.value.inputs == self.up.inputs == width
            and self.key.outputs == self.value.outputs
            and (self.output.outputs, self.output.inputs) == (width, queries)
            and (self.down.outputs, self.down.inputs) == (width, hidden)
            # Matrices that share an input share its rounding too.
            and self.query.group == self.key.group == self.value.group
            and (self.gate is None or _layout(self.gate) == _layout(self.up))
        )
        if not fits:
            raise ValueError("The matrices of a layer do not fit each other")

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The widths of its input, its queries, its keys and its MLP."""
        return self.query.inputs, self.query.outputs, self.key.outputs, self.up.outputs


def check(array: NDArray[Any], dtype: type, *shape: int) -> None:
    if array.dtype != dtype or array.shape != shape or not array.size or not array.flags.c_contiguous:
        raise ValueError(
            f"Expected a contiguous, non-empty {np.dtype(dtype)} array of shape {shape}, "
            f"not {array.dtype} {array.shape}"
        )


def _layout(matrix: Matrix) -> tuple[int, int, int]:
    return matrix.outputs, matrix.inputs, matrix.group
