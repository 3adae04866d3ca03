"""ResNet-50, written once for any kind of arithmetic."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from vlm_engine.graphs.graph import Graph

_BLOCKS_PER_STAGE = (3, 4, 6, 3)
_EPSILON = 1e-5

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Convolution:
    kernel: NDArray[np.float32]
    bias: NDArray[np.float32]
    stride: int
    relu: bool

    @property
    def geometry(self) -> dict[str, list[int]]:
        return {"strides": [self.stride] * 2, "pads": [self.kernel.shape[-1] // 2] * 4}


class Arithmetic(Protocol[T]):
    """The network's few operations, on feature maps that are held as `T`."""

    def enter(self, x: str) -> T: ...
    def convolve(self, x: T, layer: Convolution) -> T: ...
    def pool(self, x: T) -> T: ...
    def add_and_relu(self, x: T, y: T) -> T: ...
    def leave(self, x: T) -> str: ...


class Floats:
    def __init__(self, g: Graph) -> None:
        self._g = g
        self.feature_maps: list[str] = []
        """The input, then the result of each convolution and sum."""

    def enter(self, x: str) -> str:
        self.feature_maps.append(x)
        return x

    def convolve(self, x: str, layer: Convolution) -> str:
        y = self._g.op("Conv", x, layer.kernel, layer.bias, **layer.geometry)
        return self.enter(self._g.op("Relu", y) if layer.relu else y)

    def pool(self, x: str) -> str:
        return self._g.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def add_and_relu(self, x: str, y: str) -> str:
        return self.enter(self._g.op("Relu", self._g.op("Add", x, y)))

    def leave(self, x: str) -> str:
        return x


def resnet50(g: Graph, pixels: str, prefix: str, arithmetic: Arithmetic[T]) -> str:
    """The last feature map, from normalised pixels. The checkpoint's tensors are named as timm names them."""

    def convolve(x: T, convolution: str, norm: str, stride: int = 1, *, relu: bool = True) -> T:
        kernel, bias = _with_norm_folded_in(g, f"{prefix}.{convolution}", f"{prefix}.{norm}")
        return arithmetic.convolve(x, Convolution(kernel, bias, stride, relu))

    x = arithmetic.pool(convolve(arithmetic.enter(pixels), "conv1", "bn1", stride=2))
    for stage, blocks in enumerate(_BLOCKS_PER_STAGE, start=1):
        for block in range(blocks):
            name = f"layer{stage}.{block}"
            stride = 2 if block == 0 and stage > 1 else 1
            y = convolve(x, f"{name}.conv1", f"{name}.bn1")
            y = convolve(y, f"{name}.conv2", f"{name}.bn2", stride)
            y = convolve(y, f"{name}.conv3", f"{name}.bn3", relu=False)
            if block == 0:
                x = convolve(x, f"{name}.downsample.0", f"{name}.downsample.1", stride, relu=False)
            x = arithmetic.add_and_relu(y, x)
    return arithmetic.leave(x)


def _with_norm_folded_in(
    g: Graph, convolution: str, norm: str
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    scale, shift, mean, variance = (
        g.weight(f"{norm}.{part}") for part in ("weight", "bias", "running_mean", "running_var")
    )
    gain = scale / np.sqrt(variance + np.float32(_EPSILON))
    return g.weight(f"{convolution}.weight") * gain.reshape(-1, 1, 1, 1), shift - mean * gain
