"""8-bit arithmetic for a ResNet, calibrated on drawn pictures so that it needs no footage."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from common.onnx import open_session
from vlm_engine.graphs.graph import Graph
from vlm_engine.graphs.resnet import Convolution, Floats

# Seven bits: without VNNI, x86 adds pairs of products in 16 bits, and full-range weights overflow that.
_MAX_WEIGHT = 63
_MAX_BIAS = 2**30
_PICTURES, _PICTURE_SIZE, _LEAVES = 8, (320, 256), 1500


@dataclass(frozen=True, slots=True)
class Bytes:
    """A feature map whose values are `scale * (byte - zero)`."""

    name: str
    scale: NDArray[np.float32]
    zero: NDArray[np.uint8]


class Int8:
    """`ranges` holds the lowest and highest value of each of `Floats.feature_maps`.

    A ReLU needs no operator here: its range starts at zero, and quantizing clips to the range.
    """

    def __init__(self, g: Graph, ranges: Iterable[tuple[float, float]]) -> None:
        self._g = g
        self._ranges = iter(ranges)

    def enter(self, x: str) -> Bytes:
        scale, zero = self._next_encoding()
        return Bytes(self._g.op("QuantizeLinear", x, scale, zero), scale, zero)

    def convolve(self, x: Bytes, layer: Convolution) -> Bytes:
        # A channel that training switched off has next to no weights, yet its bias must still fit.
        least = np.maximum(np.abs(layer.bias) / x.scale / _MAX_BIAS, 1e-12)
        steps = np.maximum(np.abs(layer.kernel).max(axis=(1, 2, 3)) / _MAX_WEIGHT, least).astype(np.float32)
        kernel = np.round(layer.kernel / steps.reshape(-1, 1, 1, 1)).astype(np.int8)
        bias = np.round(layer.bias / (steps * x.scale)).astype(np.int32)
        scale, zero = self._next_encoding()
        operands = (x.name, x.scale, x.zero, kernel, steps, np.zeros(len(steps), np.int8), scale, zero, bias)
        return Bytes(self._g.op("QLinearConv", *operands, **layer.geometry), scale, zero)

    def pool(self, x: Bytes) -> Bytes:
        return replace(x, name=Floats(self._g).pool(x.name))

    def add_and_relu(self, x: Bytes, y: Bytes) -> Bytes:
        return self.enter(self._g.op("Add", self.leave(x), self.leave(y)))  # The runtime fuses these four.

    def leave(self, x: Bytes) -> str:
        return self._g.op("DequantizeLinear", x.name, x.scale, x.zero)

    def _next_encoding(self) -> tuple[NDArray[np.float32], NDArray[np.uint8]]:
        low, high = next(self._ranges)
        low, high = min(low, 0.0), max(high, 1e-6)
        scale = (high - low) / 255
        return np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)


def measure_ranges(
    g: Graph, pixels: str, feature_maps: Sequence[str], file: Path
) -> list[tuple[float, float]]:
    """Finishes `g`, which is being written to `file`, and runs it. Its input `pixels` is RGB from 0 to 1."""
    for name, operator in (("lows", "ReduceMin"), ("highs", "ReduceMax")):
        extremes = (g.op("Reshape", g.op(operator, each), [1]) for each in feature_maps)
        g.output(name, g.op("Concat", *extremes, axis=0), [len(feature_maps)])
    g.save()
    session = open_session(file)
    seen = np.array([session.run(None, {pixels: picture}) for picture in _dead_leaves()])
    return list(zip(seen[:, 0].min(axis=0).tolist(), seen[:, 1].max(axis=0).tolist(), strict=True))


def _dead_leaves() -> Iterator[NDArray[np.float32]]:
    """Heaps of shapes whose sizes follow a power law, which have the edges and contrasts of photographs."""
    chance = np.random.default_rng(0)
    for _ in range(_PICTURES):
        picture = Image.new("RGB", _PICTURE_SIZE)
        pen = ImageDraw.Draw(picture)
        for radius in sorted(2 / np.sqrt(chance.uniform(0.0002, 1, _LEAVES)), reverse=True):
            centre, reach = chance.uniform(0, _PICTURE_SIZE), radius * chance.uniform(0.2, 1.8, 2)
            colour = np.clip(chance.uniform(0, 255) + chance.normal(0, 35, 3), 0, 255).astype(int)
            draw = pen.ellipse if chance.random() < 0.5 else pen.rectangle
            draw([*(centre - reach), *(centre + reach)], fill=tuple(colour))
        yield np.asarray(picture, np.float32).transpose(2, 0, 1)[None] / np.float32(255)
