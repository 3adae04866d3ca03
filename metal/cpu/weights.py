"""The arrays that the kernels read. C trusts its arguments, so their shapes are checked here."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Halves = NDArray[np.float16]
Bytes = NDArray[np.uint8]

BITS = (4, 8)
GROUPS = (32, 64, 128)
SCALE_TYPES = (np.float16, np.uint16, np.float32)
"""In the order of `ScaleType` in kernels.h. NumPy has no bfloat16, so its bits are held as integers."""
HEAD_SIZES = range(16, 257, 16)


@dataclass(frozen=True)
class Matrix:
    """A linear layer, as `mx.quantize` lays it out. MLX calls the offsets "biases"."""

    codes: NDArray[np.uint32]
    scales: NDArray[Any]
    offsets: NDArray[Any]
    bits: int
    bias: Floats | None = None
    gain: float = 1
    """A factor that multiplies its outputs."""

    def __post_init__(self) -> None:
        if self.bits not in BITS or self.group not in GROUPS:
            raise ValueError(f"No kernel for {self.bits}-bit weights in groups of {self.group}")
        check(self.codes, np.uint32, self.outputs, self.scales.shape[1] * self.group * self.bits // 32)
        check(self.scales, SCALE_TYPES[self.scale_type], self.outputs, self.inputs // self.group)
        check(self.offsets, SCALE_TYPES[self.scale_type], *self.scales.shape)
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

    @property
    def scale_type(self) -> int:
        return next((place for place, kind in enumerate(SCALE_TYPES) if kind == self.scales.dtype), 0)

    def first(self, outputs: int) -> Matrix:
        """Returns its first `outputs` rows. Only for a matrix with no bias."""
        return replace(
            self, codes=self.codes[:outputs], scales=self.scales[:outputs], offsets=self.offsets[:outputs]
        )

    def rows(self, indices: list[int]) -> Floats:
        """Looks up embeddings. The rest of a memory-mapped table is never paged in."""
        codes = self.codes[indices].view(np.uint8)
        if self.bits == 4:
            codes = np.stack([codes & 15, codes >> 4], axis=-1)
        groups = codes.reshape(len(indices), -1, self.group).astype(np.float32)
        scales, offsets = (_to_float32(each[indices, :, None]) for each in (self.scales, self.offsets))
        values: Floats = (groups * scales + offsets) * np.float32(self.gain)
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
class Mlp:
    """SwiGLU, or with `uses_gelu` GeGLU. With no gate it is plain GELU. Each GELU is the tanh form."""

    gate: Matrix | None
    up: Matrix
    down: Matrix
    uses_gelu: bool = False

    def __post_init__(self) -> None:
        # Matrices that share an input share its quantization too.
        shares = self.gate is None or _layout(self.gate) == _layout(self.up)
        if not shares or (self.down.outputs, self.down.inputs) != (self.up.inputs, self.up.outputs):
            raise ValueError("The matrices of an MLP do not fit each other")


@dataclass(frozen=True)
class Layer:
    """A pre-norm transformer layer."""

    attention_norm: Norm
    mlp_norm: Norm
    query: Matrix
    key: Matrix
    value: Matrix
    output: Matrix
    mlp: Mlp | Matrix
    """If it is a single matrix, that is the router of a mixture of experts."""

    def __post_init__(self) -> None:
        width, queries, _, _ = self.sizes
        self.attention_norm.check_width(width)
        self.mlp_norm.check_width(width)
        fits = (
            self.key.inputs == self.value.inputs == self._mlp_input.inputs == width
            and self.key.outputs == self.value.outputs
            and (self.output.outputs, self.output.inputs) == (width, queries)
            and self.query.group == self.key.group == self.value.group
        )
        if not fits:
            raise ValueError("The matrices of a layer do not fit each other")

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The widths of its input, its queries, its keys, and its MLP or router."""
        return self.query.inputs, self.query.outputs, self.key.outputs, self._mlp_input.outputs

    @property
    def _mlp_input(self) -> Matrix:
        return self.mlp.up if isinstance(self.mlp, Mlp) else self.mlp


def check(array: NDArray[Any], dtype: type, *shape: int) -> None:
    """Raises unless an array is contiguous, not empty, and of this type and shape."""
    if array.dtype != dtype or array.shape != shape or not array.size or not array.flags.c_contiguous:
        raise ValueError(
            f"Expected a contiguous, non-empty {np.dtype(dtype)} array of shape {shape}, "
            f"not {array.dtype} {array.shape}"
        )


def _layout(matrix: Matrix) -> tuple[int, int, int]:
    return matrix.outputs, matrix.inputs, matrix.group


def _to_float32(numbers: NDArray[Any]) -> Floats:
    is_bfloat = numbers.dtype == np.uint16
    return (numbers.astype(np.uint32) << 16).view(np.float32) if is_bfloat else numbers.astype(np.float32)
