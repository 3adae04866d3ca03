"""The ONNX detector, on tiny models with fixed outputs."""

import json
import math
from dataclasses import astuple

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from camera.detection import DetectorError, Letterbox, OnnxDetector
from camera.types import Label

PIXELS = 384 * 512

SQUARE = np.zeros((50, 50, 3), np.uint8)
# One object, as each kind of model would give it for a 64 x 64 input.
BOX = (0.25, 0.125, 0.75, 0.625)
CENTRED = [0.5, 0.375, 0.5, 0.5]
IN_PIXELS = [32, 24, 32, 32]
CORNERS = [16, 8, 48, 40]


@pytest.mark.parametrize("size", [(640, 480), (1920, 1080), (1080, 1920), (20, 50), (1, 1), (4096, 1024)])
def test_any_image_is_scaled_to_about_the_same_area_with_its_aspect(size):
    width, height = Letterbox.to_area(*size, PIXELS).outer
    assert (width % 32, height % 32) == (0, 0)
    assert width * height == pytest.approx(PIXELS, rel=0.15)
    assert width / height == pytest.approx(size[0] / size[1], rel=0.05)


@pytest.mark.parametrize("size", [(8192, 1), (1, 8192)])
def test_a_very_thin_image_costs_no_more_than_a_frame(size):
    scaled = Letterbox.to_area(*size, PIXELS).apply(np.zeros((size[1], size[0], 3), np.uint8))
    assert min(scaled.shape[:2]) == 32
    assert scaled.shape[0] * scaled.shape[1] <= 1.25 * PIXELS


def test_undoing_a_letterbox_gives_the_original_box():
    fit = Letterbox.within(30, 120, (64, 32))
    rows, columns = np.nonzero(fit.apply(np.full((120, 30, 3), 255, np.uint8))[..., 0] == 255)
    corners = [columns.min() / 64, rows.min() / 32, (columns.max() + 1) / 64, (rows.max() + 1) / 32]
    assert corners == [28 / 64, 0, 36 / 64, 1]
    assert fit.undo(np.float32([corners])).tolist() == [[0, 0, 1, 1]]


def save(path, nodes, outputs, shape=(1, 3, 64, 64), metadata=None, inputs=(), dtype=TensorProto.FLOAT):
    graph = helper.make_graph(
        nodes,
        "tiny",
        [helper.make_tensor_value_info("images", dtype, shape), *inputs],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path


def constant(name, value):
    return helper.make_node(
        "Constant", [], [name], value=numpy_helper.from_array(np.array(value, np.float32))
    )


@pytest.fixture
def model(tmp_path):
    """Writes a model that always gives the same outputs, each with a batch of one."""

    def write(*outputs, **options):
        nodes = [constant(f"out{n}", [output]) for n, output in enumerate(outputs)]
        return save(tmp_path / "own.onnx", nodes, [node.output[0] for node in nodes], **options)

    return write


def scores(count, index, high, low=0.0):
    return [high if n == index else low for n in range(count)]


def names(*classes):
    return {"names": json.dumps(classes)}


LOGIT = math.log(0.8 / 0.2)
SOFTMAX_DOG = [*scores(91, 18, LOGIT, -99), 0]
OUTPUT_FORMATS = {
    "DETR, COCO by id": ([[SOFTMAX_DOG], [CENTRED]], None, 0.9),
    "DETR, boxes first": ([[CENTRED], [SOFTMAX_DOG]], None, 0.9),
    "DETR with as many logits as corners": ([[CENTRED], [[-99, LOGIT, -99, 0]]], names("a", "dog", "c"), 0.9),
    "RT-DETR": ([[scores(80, 16, LOGIT, -99)], [CENTRED]], None, 0.5),
    "YOLOv5": ([[[*IN_PIXELS, 0.9, *scores(80, 16, 0.8 / 0.9)]]], None, 0.5),
    "YOLOv5, one class": ([[[*IN_PIXELS, 0.9, 0.8 / 0.9]]], names("dog"), 0.5),
    "YOLOv8": ([np.transpose([[*IN_PIXELS, *scores(80, 16, 0.8)]] * 3)], None, 0.5),
    "YOLOv8, own classes": (
        [np.transpose([[*IN_PIXELS, 0.1, 0.8]])],
        {"names": "{0: 'parcel', 1: 'dog'}"},
        0.5,
    ),
    "YOLO in fractions": ([[[*CENTRED, *scores(80, 16, 0.8)]]], None, 0.5),
    "end to end": ([[[*CORNERS, 0.8, 1], [0] * 6]], names("parcel", "dog") | {"sure_score": "0.7"}, 0.7),
}


@pytest.mark.parametrize(("outputs", "metadata", "sure_score"), OUTPUT_FORMATS.values(), ids=OUTPUT_FORMATS)
def test_each_output_format_is_recognised(model, outputs, metadata, sure_score):
    detector = OnnxDetector(model(*outputs, metadata=metadata))
    (found,) = detector.detect(SQUARE)
    assert (found.label, found.name, found.score) == (Label.DOG, "dog", pytest.approx(0.8))
    assert astuple(found.box) == pytest.approx(BOX)
    assert detector.sure_score == sure_score


def test_end_to_end_rows_need_no_batch(tmp_path):
    path = save(
        tmp_path / "own.onnx", [constant("rows", [[*CORNERS, 0.8, 0]])], ["rows"], metadata=names("cat")
    )
    assert [found.label for found in OnnxDetector(path).detect(SQUARE)] == [Label.CAT]


def test_half_precision_and_a_pixel_mask_are_fed(model):
    mask = helper.make_tensor_value_info("pixel_mask", TensorProto.INT64, ["batch", 64, 64])
    path = model(
        [SOFTMAX_DOG], [CENTRED], shape=["batch", "c", "h", "w"], inputs=[mask], dtype=TensorProto.FLOAT16
    )
    assert len(OnnxDetector(path).detect(SQUARE)) == 1


def test_letterboxed_boxes_are_relative_to_the_frame(model):
    in_the_padding = [0, 0, 64, 10, 0.9, 0]
    detector = OnnxDetector(model([[*CORNERS, 0.8, 0], in_the_padding], metadata=names("person")))
    (found,) = detector.detect(np.zeros((100, 200, 3), np.uint8))
    assert astuple(found.box) == pytest.approx((0.25, 0, 0.75, 0.75))


def test_a_text_file_names_the_classes_and_they_become_labels(model):
    classes = ["Pedestrian", "horse", "potted plant", "mouse", "N/A", "unknown"]
    path = model(
        [[n * 10, 0, n * 10 + 9, 9, 0.9 - n / 10, n] for n in range(6)], metadata=names("overridden")
    )
    path.with_suffix(".txt").write_text("\n".join(classes) + "\n\n", encoding="utf-8-sig")
    assert [(found.name, found.label) for found in OnnxDetector(path).detect(SQUARE)] == [
        ("Pedestrian", Label.PERSON),
        ("horse", Label.ANIMAL),
        ("potted plant", None),
        ("mouse", None),
        ("unknown", None),
    ]


def test_one_object_is_reported_once_within_its_family(model):
    classes = ["car", "truck", "person", "chair", "bed"]
    rows = [
        [*CORNERS, score, number]
        for score, number in [(0.6, 0), (0.9, 1), (0.8, 2), (0.7, 3), (0.65, 3), (0.5, 4)]
    ]
    path = model([*rows, [50, 50, 60, 60, 0.2, 0], [0, 0, 5, 5, math.nan, 0]], metadata=names(*classes))
    assert [found.name for found in OnnxDetector(path).detect(SQUARE)] == [
        "truck",
        "person",
        "chair",
        "bed",
        "car",
    ]
    assert len(OnnxDetector(path, min_score=0.75).detect(SQUARE)) == 2


@pytest.mark.parametrize(("metadata", "expected"), [({}, 0.8), ({"mean": "[0.5, 0, 0]", "std": "0.5"}, 0.6)])
def test_the_input_is_rgb_from_0_to_1_unless_the_metadata_says_otherwise(tmp_path, metadata, expected):
    nodes = [  # The score is the mean of the first channel.
        helper.make_node("ReduceMean", ["images"], ["means"], axes=[2, 3], keepdims=0),
        constant("pick", [[0, 0, 0, 0, 1, 0], [0] * 6, [0] * 6]),
        helper.make_node("MatMul", ["means", "pick"], ["score"]),
        constant("box", [[*CORNERS, 0, 0]]),
        helper.make_node("Add", ["score", "box"], ["rows"]),
    ]
    detector = OnnxDetector(save(tmp_path / "own.onnx", nodes, ["rows"], metadata=names("car") | metadata))
    assert detector.detect(SQUARE + np.uint8([204, 0, 9]))[0].score == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("outputs", "options", "cause"),
    [
        ([[0.1] * 1000], {}, r"shapes \[1, 1000\]; expected DETR's logits"),
        ([[[0.5] * 116] * 9, np.zeros((32, 4, 4))], {}, "expected DETR's logits"),
        ([[[0.5] * 20] * 9], {}, "does not fit COCO's classes; put its class names"),
        ([[[0.0] * 7], [CENTRED]], {"metadata": names("a", "b")}, "does not fit its 2 class names"),
        ([[[*CORNERS, 0.8, 0]]], {}, "no names"),
        ([[[*CORNERS, 0.8, 5]]], {"metadata": names("car")}, "class 5"),
        ([[[*CORNERS, 0.8, 0]]], {"metadata": {"names": "car, bus"}}, "`names` metadata"),
        ([[[*CORNERS, 0.8, 0]]], {"metadata": names("car") | {"std": "0"}}, "`std` above 0"),
        ([[[*CORNERS, 0.8, 0]]], {"metadata": names("car") | {"sure_score": "90"}}, "between 0 and 1"),
        ([[SOFTMAX_DOG], [CENTRED]], {"metadata": {"activation": "relu"}}, "softmax or sigmoid"),
        ([[SOFTMAX_DOG], [CENTRED]], {"shape": [1, 64, 64, 3]}, r"expected one float input \[1, 3,"),
        ([[SOFTMAX_DOG], [CENTRED]], {"dtype": TensorProto.UINT8}, "expected one float input"),
    ],
)
def test_any_other_model_is_refused_with_what_is_expected(model, outputs, options, cause):
    with pytest.raises(DetectorError, match=f"own.onnx: .*{cause}"):
        OnnxDetector(model(*outputs, **options)).detect(SQUARE)


def test_a_file_that_is_no_model_is_refused_in_one_line(tmp_path, capfd):
    with pytest.raises(DetectorError, match="no such file"):
        OnnxDetector(tmp_path / "own.onnx")
    (tmp_path / "own.onnx").write_text("<html>\nSign in\n</html>")
    with pytest.raises(DetectorError, match=r"^[^\n]*not an ONNX model[^\n]*$"):
        OnnxDetector(tmp_path / "own.onnx")
    assert capfd.readouterr().err == ""


def test_a_damaged_model_is_refused_with_a_remedy(model):
    with pytest.raises(DetectorError, match=r"not a number.*export it again"):
        OnnxDetector(model([[math.nan] * len(SOFTMAX_DOG)], [CENTRED]))
    path = model([SOFTMAX_DOG], [CENTRED])
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(DetectorError, match=r"not an ONNX model.*export it again"):
        OnnxDetector(path)


@pytest.mark.parametrize("image", [SQUARE[:0], SQUARE[..., 0], SQUARE.astype(float)])
def test_only_rgb_bytes_are_accepted(model, image):
    with pytest.raises(ValueError, match="height x width x 3"):
        OnnxDetector(model([SOFTMAX_DOG], [CENTRED])).detect(image)
