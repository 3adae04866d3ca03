from itertools import permutations

import numpy as np
import pytest
from safetensors.numpy import save_file

from camera.detection import OnnxDetector
from camera.types import Box, Label
from camera.video import VideoFile
from common.onnx import open_session
from tests.support.file_damage import flip_bit, truncate
from vlm_engine.embeddings import VectorCache
from vlm_engine.errors import ModelError
from vlm_engine.graphs import siglip
from vlm_engine.graphs.builder import GraphBuilder, cached_graph
from vlm_engine.graphs.detr import detr_onnx

WIDTH, HEADS = 32, 4


@pytest.fixture
def tiny_model(tmp_path, monkeypatch):
    """A folder with one layer of attention; call it again for new weights."""
    monkeypatch.setenv("GATEPOST_CACHE", str(tmp_path / "cache"))

    def write(seed):
        rng = np.random.default_rng(seed)
        weights = {
            f"layer.{projection}_proj.{part}": rng.normal(0, 0.3, shape).astype(np.float16)
            for projection in ("q", "k", "v", "out")
            for part, shape in (("weight", (WIDTH, WIDTH)), ("bias", WIDTH))
        }
        save_file(weights, tmp_path / "model.safetensors")
        return weights

    return write


def build_attention(model, target):
    with GraphBuilder(model / "model.safetensors", target) as g:
        x = g.input("input", [1, "tokens", WIDTH])
        g.output("output", g.attention(x, x, x, "layer", HEADS), [1, "tokens", WIDTH])
        g.save()


def attention(x, weights):
    def project(x, name):
        return x @ weights[f"layer.{name}_proj.weight"].T + weights[f"layer.{name}_proj.bias"]

    q, k, v = (project(x, name).reshape(len(x), HEADS, -1) for name in "qkv")
    odds = np.exp(np.einsum("qhd,khd->hqk", q, k) / np.sqrt(WIDTH / HEADS))
    return project(np.einsum("hqk,khd->qhd", odds / odds.sum(-1, keepdims=True), v).reshape(x.shape), "out")


def test_a_graph_matches_numpy_and_is_rebuilt_only_when_its_weights_change(tmp_path, tiny_model):
    x = np.random.default_rng(9).normal(size=(5, WIDTH)).astype(np.float32)
    for seed in (1, 2):
        weights = tiny_model(seed)
        path = cached_graph("tiny", tmp_path, build_attention)
        (output,) = open_session(path).run(None, {"input": x[None]})
        assert output[0] == pytest.approx(attention(x, weights), abs=1e-3)
        assert cached_graph("tiny", tmp_path, lambda *_: pytest.fail("built twice")) == path


@pytest.mark.parametrize("name", ["model.onnx", "model.weights"])
@pytest.mark.parametrize("damage", [truncate, flip_bit])
def test_a_damaged_graph_is_built_again(tmp_path, tiny_model, name, damage):
    weights, x = tiny_model(1), np.ones((5, WIDTH), np.float32)
    file = cached_graph("tiny", tmp_path, build_attention).with_name(name)
    original = file.read_bytes()
    damage(file)
    (output,) = open_session(cached_graph("tiny", tmp_path, build_attention)).run(None, {"input": x[None]})
    assert output[0] == pytest.approx(attention(x, weights), abs=1e-3)
    assert file.read_bytes() == original


def test_other_or_damaged_weights_are_refused(tmp_path, tiny_model):
    tiny_model(1)
    with pytest.raises(ModelError, match="damaged or another model"):
        siglip.vision_onnx(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"\x10" + bytes(40))
    with pytest.raises(ModelError, match="damaged or another model"):
        cached_graph("tiny", tmp_path, build_attention)


def test_stored_vectors_belong_to_one_version_and_damaged_ones_are_ignored(tmp_path):
    cache = VectorCache(tmp_path, "v1", 2)
    cache.put("a dog", np.float32([3, 4]))
    assert cache.get("a dog").tolist() == [3, 4]
    assert cache.get("a cat") is None
    assert VectorCache(tmp_path, "v2", 2).get("a dog") is None
    [file] = tmp_path.iterdir()
    original = file.read_bytes()
    for damaged in (b"", original[:4], bytes(len(original)), b"\x01" + original[1:]):
        file.write_bytes(damaged)
        assert cache.get("a dog") is None


def test_stored_vectors_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr("vlm_engine.embeddings._MAX_VECTORS", 4)
    for number in range(20):
        VectorCache(tmp_path, "v1", 2).put(str(number), np.float32([3, 4]))
    assert 0 < len(list(tmp_path.iterdir())) <= 4


@pytest.mark.real_models
@pytest.mark.parametrize("view", [Box(0, 0, 1, 1), Box(0.25, 0, 0.75, 1), Box(0, 0.2, 1, 0.65)])
def test_detr_finds_the_people_labelled_in_a_data_set_in_views_of_any_shape(footage, view):
    detector = OnnxDetector(detr_onnx())
    marks = np.loadtxt(footage / "campus-pedestrians-pets09.gt.txt", delimiter=",")
    people = found = 0
    for number in (150, 450, 750):
        with VideoFile(footage / "campus-pedestrians-pets09.avi") as video:
            rgb = next(video.frames((number - 0.5) / 10)).rgb()
        left, right = int(view.left * rgb.shape[1]), int(view.right * rgb.shape[1])
        top, bottom = int(view.top * rgb.shape[0]), int(view.bottom * rgb.shape[0])
        confident = [
            d for d in detector.detect(rgb[top:bottom, left:right]) if d.score >= detector.sure_score
        ]
        for x, y, w, h in marks[marks[:, 0] == number, 2:6]:
            if left <= x <= right - w and top <= y <= bottom - h:
                box = Box(
                    *(
                        np.array([x - left, y - top, x + w - left, y + h - top])
                        / ([right - left, bottom - top] * 2)
                    )
                )
                people += 1
                found += any(d.label is Label.PERSON and d.box.iou(box) > 0.4 for d in confident)
    assert people >= 6
    assert found >= 0.75 * people


@pytest.mark.real_models
def test_the_8_bit_detector_agrees_with_the_exact_one(footage):
    quantized, exact = (OnnxDetector(detr_onnx(int8=int8)) for int8 in (True, False))
    agreed = []
    for name in (
        "campus-pedestrians-pets09.avi",
        "motorway-cars-and-lorries.mp4",
        "bedroom-fall-backwards.mp4",
    ):
        with VideoFile(footage / name) as video:
            rgb = next(video.frames(3)).rgb()
        for these, those in permutations([quantized.detect(rgb), exact.detect(rgb)]):
            agreed += [
                any(a.name == b.name and a.box.iou(b.box) > 0.5 and b.score > 0.7 for b in those)
                for a in these
                if a.score >= exact.sure_score
            ]
    assert len(agreed) >= 20
    assert np.mean(agreed) >= 0.9
