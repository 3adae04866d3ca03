"""The default detector, DETR with a ResNet-50 backbone, as an ONNX graph for pictures of any size."""

import json
from pathlib import Path

import numpy as np
from onnx import TensorProto

from vlm_engine import hub
from vlm_engine.graphs.cache import cached_graph
from vlm_engine.graphs.graph import Graph

MODEL = "facebook/detr-resnet-50"

_BACKBONE = "model.backbone.conv_encoder.model"
_BLOCKS_PER_STAGE = (3, 4, 6, 3)
_LAYERS, _HEADS, _WIDTH, _QUERIES = 6, 8, 256, 100
_EPSILON = 1e-5


def detr_onnx() -> Path:
    """The graph's file, downloaded and built on first use.

    It takes RGB from 0 to 1 as [1, 3, height, width], and gives `logits` and `pred_boxes`.
    """
    return cached_graph("detr-resnet-50", hub.fetch(MODEL), _build)


def _build(model: Path, target: Path) -> None:
    classes = json.loads((model / "config.json").read_bytes())["id2label"]
    preprocessing = json.loads((model / "preprocessor_config.json").read_bytes())
    mean, deviation = (np.reshape(preprocessing[key], (3, 1, 1)) for key in ("image_mean", "image_std"))
    with Graph(model / "model.safetensors", target) as g:
        pixels = g.input("pixel_values", [1, 3, "height", "width"])
        features = _backbone(g, g.op("Div", g.op("Sub", pixels, mean), deviation))
        projection = g.weight("model.input_projection.weight"), g.weight("model.input_projection.bias")
        positions = _positions(g, features)
        memory = _encoder(g, g.tokens(g.op("Conv", features, *projection)), positions)
        objects = _decoder(g, memory, positions)
        g.output("logits", g.linear(objects, "class_labels_classifier"), [1, _QUERIES, len(classes) + 1])
        g.output("pred_boxes", _boxes(g, objects), [1, _QUERIES, 4])
        g.save({"names": json.dumps(classes), "activation": "softmax", "mean": "0", "std": "1"})


def _backbone(g: Graph, pixels: str) -> str:
    x = g.op("Relu", _convolve(g, pixels, "conv1", "bn1", stride=2))
    x = g.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, blocks in enumerate(_BLOCKS_PER_STAGE, start=1):
        for block in range(blocks):
            name = f"layer{stage}.{block}"
            stride = 2 if block == 0 and stage > 1 else 1
            y = g.op("Relu", _convolve(g, x, f"{name}.conv1", f"{name}.bn1"))
            y = g.op("Relu", _convolve(g, y, f"{name}.conv2", f"{name}.bn2", stride))
            y = _convolve(g, y, f"{name}.conv3", f"{name}.bn3")
            if block == 0:
                x = _convolve(g, x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
            x = g.op("Relu", g.op("Add", y, x))
    return x


def _convolve(g: Graph, x: str, convolution: str, norm: str, stride: int = 1) -> str:
    """A convolution with the batch norm that follows it folded in."""
    kernel = g.weight(f"{_BACKBONE}.{convolution}.weight")
    scale, shift, mean, variance = (
        g.weight(f"{_BACKBONE}.{norm}.{part}") for part in ("weight", "bias", "running_mean", "running_var")
    )
    gain = scale / np.sqrt(variance + _EPSILON)
    pads = [kernel.shape[-1] // 2] * 4
    return g.op(
        "Conv", x, kernel * gain.reshape(-1, 1, 1, 1), shift - mean * gain, strides=[stride] * 2, pads=pads
    )


def _positions(g: Graph, features: str) -> str:
    """Sine encodings of each cell's row and column, as tokens. They depend on the picture's size."""
    channel = np.arange(_WIDTH // 2).reshape(1, -1, 1, 1)
    frequencies = 2 * np.pi / 10_000 ** (channel // 2 * 2 / channel.size)
    phases = channel % 2 * np.pi / 2  # Odd channels are cosines.
    # Not Shape's own `start`, which onnxruntime gets wrong when it reorders a tensor's channels.
    grid = g.op("Concat", [1, 1], g.op("Gather", g.op("Shape", features), [2, 3]), axis=0)

    def along(axis: int, layout: list[int]) -> str:
        cells = g.op("Cast", g.op("Gather", grid, axis), to=TensorProto.FLOAT)
        fractions = g.op("Div", g.op("Range", 1.0, g.op("Add", cells, 1.0), 1.0), cells)
        angles = g.op("Add", g.op("Mul", g.op("Reshape", fractions, layout), frequencies), phases)
        return g.op("Expand", g.op("Sin", angles), grid)

    return g.tokens(g.op("Concat", along(2, [1, 1, -1, 1]), along(3, [1, 1, 1, -1]), axis=1))


def _encoder(g: Graph, x: str, positions: str) -> str:
    for layer in range(_LAYERS):
        name = f"model.encoder.layers.{layer}"
        placed = g.op("Add", x, positions)
        x = _feed_forward(g, _attend(g, x, placed, placed, x, f"{name}.self_attn"), name)
    return x


def _decoder(g: Graph, memory: str, positions: str) -> str:
    placed_memory = g.op("Add", memory, positions)
    slots = g.constant(g.weight("model.query_position_embeddings.weight"))
    x = g.constant(np.zeros((1, _QUERIES, _WIDTH)))
    for layer in range(_LAYERS):
        name = f"model.decoder.layers.{layer}"
        placed = g.op("Add", x, slots)
        x = _attend(g, x, placed, placed, x, f"{name}.self_attn")
        x = _attend(g, x, g.op("Add", x, slots), placed_memory, memory, f"{name}.encoder_attn")
        x = _feed_forward(g, x, name)
    return g.layer_norm(x, "model.decoder.layernorm", _EPSILON)


def _attend(g: Graph, x: str, queries: str, keys: str, values: str, name: str) -> str:
    update = g.attention(queries, keys, values, name, _HEADS)
    return g.layer_norm(g.op("Add", x, update), f"{name}_layer_norm", _EPSILON)


def _feed_forward(g: Graph, x: str, name: str) -> str:
    update = g.linear(g.op("Relu", g.linear(x, f"{name}.fc1")), f"{name}.fc2")
    return g.layer_norm(g.op("Add", x, update), f"{name}.final_layer_norm", _EPSILON)


def _boxes(g: Graph, x: str) -> str:
    for layer in range(2):
        x = g.op("Relu", g.linear(x, f"bbox_predictor.layers.{layer}"))
    return g.op("Sigmoid", g.linear(x, "bbox_predictor.layers.2"))
