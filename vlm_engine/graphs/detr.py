"""The default detector, DETR with a ResNet-50 backbone, as an ONNX graph for images of any size."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto
from PIL import Image, ImageDraw

from common.onnx import open_session
from vlm_engine import hub
from vlm_engine.graphs.builder import GraphBuilder, cached_graph

MODEL = "facebook/detr-resnet-50"

_BACKBONE = "model.backbone.conv_encoder.model"
_INPUT = "pixel_values"
_LAYERS, _HEADS, _WIDTH, _QUERIES = 6, 8, 256, 100
_BLOCKS_PER_STAGE = (3, 4, 6, 3)
_EPSILON = 1e-5

# Seven bits: without VNNI, x86 adds pairs of products in 16 bits, and full-range weights overflow that.
_MAX_WEIGHT = 63
_MAX_BIAS = 2**30
_CALIBRATION_IMAGES, _IMAGE_SIZE, _SHAPES_PER_IMAGE = 8, (320, 256), 1500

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


class ResNetOps(Protocol[T]):
    """The operations of a ResNet, on feature maps of type `T`."""

    def from_float(self, x: str) -> T: ...
    def convolve(self, x: T, layer: Convolution) -> T: ...
    def pool(self, x: T) -> T: ...
    def add_and_relu(self, x: T, y: T) -> T: ...
    def to_float(self, x: T) -> str: ...


class FloatOps:
    """A ResNet's operations in float32."""

    def __init__(self, g: GraphBuilder) -> None:
        self._g = g
        self.feature_maps: list[str] = []
        """The input, then the result of each convolution and sum."""

    def from_float(self, x: str) -> str:
        self.feature_maps.append(x)
        return x

    def convolve(self, x: str, layer: Convolution) -> str:
        y = self._g.op("Conv", x, layer.kernel, layer.bias, **layer.geometry)
        return self.from_float(self._g.op("Relu", y) if layer.relu else y)

    def pool(self, x: str) -> str:
        return self._g.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def add_and_relu(self, x: str, y: str) -> str:
        return self.from_float(self._g.op("Relu", self._g.op("Add", x, y)))

    def to_float(self, x: str) -> str:
        return x


def resnet50(g: GraphBuilder, pixels: str, prefix: str, ops: ResNetOps[T]) -> str:
    """Adds ResNet-50 to the graph, and returns its last feature map. Tensors are named as in timm."""

    def convolve(x: T, convolution: str, norm: str, stride: int = 1, *, relu: bool = True) -> T:
        kernel, bias = _with_norm_folded_in(g, f"{prefix}.{convolution}", f"{prefix}.{norm}")
        return ops.convolve(x, Convolution(kernel, bias, stride, relu))

    x = ops.pool(convolve(ops.from_float(pixels), "conv1", "bn1", stride=2))
    for stage, blocks in enumerate(_BLOCKS_PER_STAGE, start=1):
        for block in range(blocks):
            name = f"layer{stage}.{block}"
            stride = 2 if block == 0 and stage > 1 else 1
            y = convolve(x, f"{name}.conv1", f"{name}.bn1")
            y = convolve(y, f"{name}.conv2", f"{name}.bn2", stride)
            y = convolve(y, f"{name}.conv3", f"{name}.bn3", relu=False)
            if block == 0:
                x = convolve(x, f"{name}.downsample.0", f"{name}.downsample.1", stride, relu=False)
            x = ops.add_and_relu(y, x)
    return ops.to_float(x)


def _with_norm_folded_in(
    g: GraphBuilder, convolution: str, norm: str
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    scale, shift, mean, variance = (
        g.weight(f"{norm}.{part}") for part in ("weight", "bias", "running_mean", "running_var")
    )
    gain = scale / np.sqrt(variance + np.float32(_EPSILON))
    return g.weight(f"{convolution}.weight") * gain.reshape(-1, 1, 1, 1), shift - mean * gain


@dataclass(frozen=True, slots=True)
class QuantizedTensor:
    """An 8-bit feature map, whose real values are `scale * (byte - zero)`."""

    name: str
    scale: NDArray[np.float32]
    zero: NDArray[np.uint8]


class Int8Ops:
    """A ResNet's operations in 8-bit integers.

    `ranges` holds the minimum and maximum of each of `FloatOps.feature_maps`. A ReLU needs no operator here,
    because its range starts at zero and quantizing clips to the range.
    """

    def __init__(self, g: GraphBuilder, ranges: Iterable[tuple[float, float]]) -> None:
        self._g = g
        self._ranges = iter(ranges)

    def from_float(self, x: str) -> QuantizedTensor:
        scale, zero = self._next_encoding()
        return QuantizedTensor(self._g.op("QuantizeLinear", x, scale, zero), scale, zero)

    def convolve(self, x: QuantizedTensor, layer: Convolution) -> QuantizedTensor:
        # A dead channel has weights near zero, but its bias must still fit in 32 bits.
        min_step = np.maximum(np.abs(layer.bias) / x.scale / _MAX_BIAS, 1e-12)
        steps = np.maximum(np.abs(layer.kernel).max(axis=(1, 2, 3)) / _MAX_WEIGHT, min_step).astype(
            np.float32
        )
        kernel = np.round(layer.kernel / steps.reshape(-1, 1, 1, 1)).astype(np.int8)
        bias = np.round(layer.bias / (steps * x.scale)).astype(np.int32)
        scale, zero = self._next_encoding()
        operands = (x.name, x.scale, x.zero, kernel, steps, np.zeros(len(steps), np.int8), scale, zero, bias)
        return QuantizedTensor(self._g.op("QLinearConv", *operands, **layer.geometry), scale, zero)

    def pool(self, x: QuantizedTensor) -> QuantizedTensor:
        return replace(x, name=FloatOps(self._g).pool(x.name))

    def add_and_relu(self, x: QuantizedTensor, y: QuantizedTensor) -> QuantizedTensor:
        # ONNX Runtime fuses these four operators.
        return self.from_float(self._g.op("Add", self.to_float(x), self.to_float(y)))

    def to_float(self, x: QuantizedTensor) -> str:
        return self._g.op("DequantizeLinear", x.name, x.scale, x.zero)

    def _next_encoding(self) -> tuple[NDArray[np.float32], NDArray[np.uint8]]:
        low, high = next(self._ranges)
        low, high = min(low, 0.0), max(high, 1e-6)
        scale = (high - low) / 255
        return np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)


def measure_ranges(
    g: GraphBuilder, pixels: str, feature_maps: Sequence[str], file: Path
) -> list[tuple[float, float]]:
    """Runs `g` on the calibration images, and returns the minimum and maximum of each feature map.

    `g` is being written to `file`, and its input `pixels` is RGB from 0 to 1.
    """
    for name, operator in (("lows", "ReduceMin"), ("highs", "ReduceMax")):
        extremes = (g.op("Reshape", g.op(operator, each), [1]) for each in feature_maps)
        g.output(name, g.op("Concat", *extremes, axis=0), [len(feature_maps)])
    g.save()
    session = open_session(file)
    ranges = np.array([session.run(None, {pixels: image}) for image in _calibration_images()])
    return list(zip(ranges[:, 0].min(axis=0).tolist(), ranges[:, 1].max(axis=0).tolist(), strict=True))


def _calibration_images() -> Iterator[NDArray[np.float32]]:
    """Draws "dead leaves" images, so that calibration needs no footage.

    Their shapes have sizes that follow a power law, which gives the edges and contrasts of photographs.
    """
    rng = np.random.default_rng(0)
    for _ in range(_CALIBRATION_IMAGES):
        image = Image.new("RGB", _IMAGE_SIZE)
        canvas = ImageDraw.Draw(image)
        for radius in sorted(2 / np.sqrt(rng.uniform(0.0002, 1, _SHAPES_PER_IMAGE)), reverse=True):
            centre, half_size = rng.uniform(0, _IMAGE_SIZE), radius * rng.uniform(0.2, 1.8, 2)
            colour = np.clip(rng.uniform(0, 255) + rng.normal(0, 35, 3), 0, 255).astype(int)
            draw = canvas.ellipse if rng.random() < 0.5 else canvas.rectangle
            draw([*(centre - half_size), *(centre + half_size)], fill=tuple(colour))
        yield np.asarray(image, np.float32).transpose(2, 0, 1)[None] / np.float32(255)


def detr_onnx(*, int8: bool = True) -> Path:
    """Returns the graph's file, which is downloaded and built on first use.

    It takes RGB from 0 to 1 as [1, 3, height, width], and gives `logits` and `pred_boxes`. With `int8`, the
    backbone, which is most of the work, runs in 8-bit integers.
    """
    name = "detr-resnet-50-int8" if int8 else "detr-resnet-50"
    return cached_graph(name, hub.fetch(MODEL), partial(_build, int8=int8))


def _build(model: Path, target: Path, *, int8: bool) -> None:
    classes = json.loads((model / "config.json").read_bytes())["id2label"]
    with GraphBuilder(model / "model.safetensors", target) as g:
        if int8:
            features = resnet50(g, _pixels(g, model), _BACKBONE, Int8Ops(g, _calibrate(model, target.parent)))
        else:
            features = resnet50(g, _pixels(g, model), _BACKBONE, FloatOps(g))
        projection = g.weight("model.input_projection.weight"), g.weight("model.input_projection.bias")
        positions = _positions(g, features)
        memory = _encoder(g, g.tokens(g.op("Conv", features, *projection)), positions)
        objects = _decoder(g, memory, positions)
        g.output("logits", g.linear(objects, "class_labels_classifier"), [1, _QUERIES, len(classes) + 1])
        g.output("pred_boxes", _boxes(g, objects), [1, _QUERIES, 4])
        g.save({"names": json.dumps(classes), "activation": "softmax", "mean": "0", "std": "1"})


def _pixels(g: GraphBuilder, model: Path) -> str:
    preprocessing = json.loads((model / "preprocessor_config.json").read_bytes())
    mean, deviation = (np.reshape(preprocessing[key], (3, 1, 1)) for key in ("image_mean", "image_std"))
    return g.op("Div", g.op("Sub", g.input(_INPUT, [1, 3, "height", "width"]), mean), deviation)


def _calibrate(model: Path, scratch: Path) -> list[tuple[float, float]]:
    with TemporaryDirectory(dir=scratch) as folder:
        file = Path(folder, "backbone.onnx")
        with GraphBuilder(model / "model.safetensors", file) as g:
            float_ops = FloatOps(g)
            resnet50(g, _pixels(g, model), _BACKBONE, float_ops)
            return measure_ranges(g, _INPUT, float_ops.feature_maps, file)


def _positions(g: GraphBuilder, features: str) -> str:
    """Adds sine encodings of each cell's row and column, as tokens. They depend on the image's size."""
    channel = np.arange(_WIDTH // 2).reshape(1, -1, 1, 1)
    frequencies = 2 * np.pi / 10_000 ** (channel // 2 * 2 / channel.size)
    phases = channel % 2 * np.pi / 2  # Odd channels are cosines.
    grid = g.op("Concat", [1, 1], g.op("Shape", features, start=2), axis=0)

    def along(axis: int, layout: list[int]) -> str:
        cells = g.op("Cast", g.op("Gather", grid, axis), to=TensorProto.FLOAT)
        fractions = g.op("Div", g.op("Range", 1.0, g.op("Add", cells, 1.0), 1.0), cells)
        angles = g.op("Add", g.op("Mul", g.op("Reshape", fractions, layout), frequencies), phases)
        return g.op("Expand", g.op("Sin", angles), grid)

    return g.tokens(g.op("Concat", along(2, [1, 1, -1, 1]), along(3, [1, 1, 1, -1]), axis=1))


def _encoder(g: GraphBuilder, x: str, positions: str) -> str:
    for layer in range(_LAYERS):
        name = f"model.encoder.layers.{layer}"
        positioned = g.op("Add", x, positions)
        x = _feed_forward(g, _attend(g, x, positioned, positioned, x, f"{name}.self_attn"), name)
    return x


def _decoder(g: GraphBuilder, memory: str, positions: str) -> str:
    positioned_memory = g.op("Add", memory, positions)
    query_positions = g.constant(g.weight("model.query_position_embeddings.weight"))
    x = g.constant(np.zeros((1, _QUERIES, _WIDTH)))
    for layer in range(_LAYERS):
        name = f"model.decoder.layers.{layer}"
        positioned = g.op("Add", x, query_positions)
        x = _attend(g, x, positioned, positioned, x, f"{name}.self_attn")
        x = _attend(g, x, g.op("Add", x, query_positions), positioned_memory, memory, f"{name}.encoder_attn")
        x = _feed_forward(g, x, name)
    return g.layer_norm(x, "model.decoder.layernorm", _EPSILON)


def _attend(g: GraphBuilder, x: str, queries: str, keys: str, values: str, name: str) -> str:
    update = g.attention(queries, keys, values, name, _HEADS)
    return g.layer_norm(g.op("Add", x, update), f"{name}_layer_norm", _EPSILON)


def _feed_forward(g: GraphBuilder, x: str, name: str) -> str:
    update = g.linear(g.op("Relu", g.linear(x, f"{name}.fc1")), f"{name}.fc2")
    return g.layer_norm(g.op("Add", x, update), f"{name}.final_layer_norm", _EPSILON)


def _boxes(g: GraphBuilder, x: str) -> str:
    for layer in range(2):
        x = g.op("Relu", g.linear(x, f"bbox_predictor.layers.{layer}"))
    return g.op("Sigmoid", g.linear(x, "bbox_predictor.layers.2"))
