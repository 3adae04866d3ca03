"""The default detector, DETR with a ResNet-50 backbone, as an ONNX graph for pictures of any size."""

import json
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from onnx import TensorProto

from vlm_engine import hub
from vlm_engine.graphs.cache import cached_graph
from vlm_engine.graphs.graph import Graph
from vlm_engine.graphs.int8 import Int8, measure_ranges
from vlm_engine.graphs.resnet import Floats, resnet50

MODEL = "facebook/detr-resnet-50"

_BACKBONE = "model.backbone.conv_encoder.model"
_INPUT = "pixel_values"
_LAYERS, _HEADS, _WIDTH, _QUERIES = 6, 8, 256, 100
_EPSILON = 1e-5


def detr_onnx(*, int8: bool = True) -> Path:
    """The graph's file, downloaded and built on first use.

    It takes RGB from 0 to 1 as [1, 3, height, width], and gives `logits` and `pred_boxes`. With `int8`,
    the backbone, which is most of the work, runs in 8-bit integers.
    """
    name = "detr-resnet-50-int8" if int8 else "detr-resnet-50"
    return cached_graph(name, hub.fetch(MODEL), partial(_build, int8=int8))


def _build(model: Path, target: Path, *, int8: bool) -> None:
    classes = json.loads((model / "config.json").read_bytes())["id2label"]
    with Graph(model / "model.safetensors", target) as g:
        if int8:
            features = resnet50(g, _pixels(g, model), _BACKBONE, Int8(g, _calibrate(model, target.parent)))
        else:
            features = resnet50(g, _pixels(g, model), _BACKBONE, Floats(g))
        projection = g.weight("model.input_projection.weight"), g.weight("model.input_projection.bias")
        positions = _positions(g, features)
        memory = _encoder(g, g.tokens(g.op("Conv", features, *projection)), positions)
        objects = _decoder(g, memory, positions)
        g.output("logits", g.linear(objects, "class_labels_classifier"), [1, _QUERIES, len(classes) + 1])
        g.output("pred_boxes", _boxes(g, objects), [1, _QUERIES, 4])
        g.save({"names": json.dumps(classes), "activation": "softmax", "mean": "0", "std": "1"})


def _pixels(g: Graph, model: Path) -> str:
    preprocessing = json.loads((model / "preprocessor_config.json").read_bytes())
    mean, deviation = (np.reshape(preprocessing[key], (3, 1, 1)) for key in ("image_mean", "image_std"))
    return g.op("Div", g.op("Sub", g.input(_INPUT, [1, 3, "height", "width"]), mean), deviation)


def _calibrate(model: Path, scratch: Path) -> list[tuple[float, float]]:
    with TemporaryDirectory(dir=scratch) as folder:
        file = Path(folder, "backbone.onnx")
        with Graph(model / "model.safetensors", file) as g:
            floats = Floats(g)
            resnet50(g, _pixels(g, model), _BACKBONE, floats)
            return measure_ranges(g, _INPUT, floats.feature_maps, file)


def _positions(g: Graph, features: str) -> str:
    """Sine encodings of each cell's row and column, as tokens. They depend on the picture's size."""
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
