"""A matrix in the CPU kernels, with the face of the MLX module that it replaces."""

import mlx.core as mx
import numpy as np

from metal.cpu.kernels import Kernels
from metal.cpu.weights import Floats, Matrix


class KernelLayer:
    """Stands in for a linear layer, or for a table of embeddings."""

    def __init__(self, kernels: Kernels, matrix: Matrix) -> None:
        self._kernels, self._matrix = kernels, matrix
        self.weight = mx.zeros((matrix.outputs, 0))  # Some models ask it for their type.

    def __call__(self, x: mx.array) -> mx.array:
        if mx.issubdtype(x.dtype, mx.floating):
            return self.as_linear(x)
        return mx.array(self._matrix.rows(np.asarray(x).ravel().tolist())).reshape(*x.shape, -1)

    def as_linear(self, x: mx.array) -> mx.array:
        rows = rows_of(x)
        if padding := self._matrix.inputs - rows.shape[1]:
            rows = np.pad(rows, ((0, 0), (0, padding)))
        return mx.array(self._kernels.linear(self._matrix, rows)).reshape(*x.shape[:-1], -1)


def rows_of(x: mx.array) -> Floats:
    return np.ascontiguousarray(x.astype(mx.float32)).reshape(-1, x.shape[-1])
