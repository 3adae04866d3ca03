"""Object detection: the interface, and a detector for DETR-style and YOLO-style ONNX files."""

import ast
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from camera.types import Box, Label, family
from common.onnx import open_session

log = logging.getLogger(__name__)

# COCO numbers its 80 classes from 1 to 90, and "-" marks the numbers that it does not use.
_COCO_TEXT = """
    - person bicycle car motorcycle airplane bus train truck boat traffic_light fire_hydrant - stop_sign
    parking_meter bench bird cat dog horse sheep cow elephant bear zebra giraffe - backpack umbrella - -
    handbag tie suitcase frisbee skis snowboard sports_ball kite baseball_bat baseball_glove skateboard
    surfboard tennis_racket bottle - wine_glass cup fork knife spoon bowl banana apple sandwich orange
    broccoli carrot hot_dog pizza donut cake chair couch potted_plant bed - dining_table - - toilet - tv
    laptop mouse remote keyboard cell_phone microwave oven toaster sink refrigerator - book clock vase
    scissors teddy_bear hair_drier toothbrush
"""
_COCO_BY_ID = tuple(name.replace("_", " ") for name in _COCO_TEXT.split())
_COCO = tuple(name for name in _COCO_BY_ID if name != "-")

# No "mouse": COCO's is the kind that sits beside a keyboard.
_OTHER_NAMES = {
    Label.PERSON: "people pedestrian human man woman child boy girl",
    Label.CAR: "van suv taxi vehicle",
    Label.TRUCK: "lorry pickup",
    Label.BICYCLE: "bike",
    Label.MOTORCYCLE: "motorbike moped",
    Label.ANIMAL: "horse sheep cow cattle elephant bear zebra giraffe deer fox raccoon squirrel rabbit "
    "coyote wolf boar pig goat skunk badger hedgehog possum opossum rat",
}
_LABELS = {label.value: label for label in Label if label is not Label.UNKNOWN} | {
    name: label for label, names in _OTHER_NAMES.items() for name in names.split()
}

# Two boxes that overlap more than this are one object. Two people side by side overlap less.
_MAX_IOU = 0.6

STRIDE = 32
_PADDING_GREY = 114  # YOLO models are trained with this, and it is near the mean for others.

Floats = NDArray[np.float32]
Size = tuple[int, int]
"""Width and height."""

_NAMES_NEEDED = "put its class names, one a line, in a .txt file of the same name"

# Defaults for missing metadata. A softmax head gives high scores even to its guesses.
_SOFTMAX_DEFAULTS = {"mean": "0.485, 0.456, 0.406", "std": "0.229, 0.224, 0.225", "sure_score": "0.9"}
_SIGMOID_DEFAULTS = {"mean": "0", "std": "1", "sure_score": "0.5"}
_INPUT_TYPES: dict[str, type[np.floating]] = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
_MAX_CANDIDATES = 1000  # Suppression is quadratic.
_IF_DAMAGED = "Copy or export it again, or unset GATEPOST_DETECTOR to use the built-in one."


class DetectorError(Exception):
    """A detector could not be loaded or run. The message is one line that names the file and the cause."""


@dataclass(frozen=True, slots=True)
class Detection:
    label: Label | None
    """None for a class that Gatepost does not track, such as a chair."""
    score: float
    box: Box
    name: str = ""
    """The model's own name for the class."""


class Detector(Protocol):
    @property
    def sure_score(self) -> float:
        """The score from which this model's detections can be trusted."""
        ...

    def detect(self, rgb: NDArray[np.uint8]) -> list[Detection]:
        """Returns the objects in a frame or crop, likeliest first. Their boxes are relative to it."""
        ...


@dataclass(frozen=True, slots=True)
class Letterbox:
    """Scales an image to `inner`, and centres it in a model input of size `outer`."""

    inner: Size
    outer: Size

    @classmethod
    def to_area(cls, width: int, height: int, pixels: int) -> "Letterbox":
        """For a model that takes any size: about `pixels` in all, as near the aspect as the stride allows."""
        cells = pixels / STRIDE**2
        short = max(1, round(math.sqrt(cells * min(width, height) / max(width, height))))
        long = round(min(short * max(width, height) / min(width, height), 1.25 * cells / short))
        sides = (STRIDE * max(long, short), STRIDE * short)
        size = sides if width >= height else (sides[1], sides[0])
        return cls(size, size)

    @classmethod
    def within(cls, width: int, height: int, outer: Size) -> "Letterbox":
        """For a model with a fixed input size: the largest fit, padded."""
        scale = min(outer[0] / width, outer[1] / height)
        return cls((max(1, round(width * scale)), max(1, round(height * scale))), outer)

    def apply(self, rgb: NDArray[np.uint8]) -> NDArray[np.uint8]:
        shrinking = self.inner[0] < rgb.shape[1]
        scaled = cv2.resize(rgb, self.inner, interpolation=cv2.INTER_AREA if shrinking else cv2.INTER_LINEAR)
        if self.inner == self.outer:
            return cast(NDArray[np.uint8], scaled)
        left, top = self._margin
        padded = np.full((self.outer[1], self.outer[0], 3), _PADDING_GREY, np.uint8)
        padded[top : top + self.inner[1], left : left + self.inner[0]] = scaled
        return padded

    def undo(self, corners: NDArray[np.float32]) -> NDArray[np.float64]:
        """Converts boxes from fractions of the input to fractions of the image, clipped to it."""
        pixels = corners.astype(np.float64) * np.tile(self.outer, 2) - np.tile(self._margin, 2)
        return np.asarray(pixels / np.tile(self.inner, 2), np.float64).clip(0, 1)

    @property
    def _margin(self) -> tuple[int, int]:
        return (self.outer[0] - self.inner[0]) // 2, (self.outer[1] - self.inner[1]) // 2


@dataclass(frozen=True, slots=True)
class RawDetections:
    corners: Floats
    """[N, 4]: left, top, right and bottom, as fractions of the model's input."""
    scores: Floats
    classes: NDArray[np.intp]


@dataclass(frozen=True, slots=True)
class OutputFormat:
    """A model's class names, and the function that reads its outputs."""

    names: tuple[str, ...]
    read: Callable[[Sequence[Floats], Size], RawDetections]
    is_softmax: bool = False
    """True for the original DETR and models like it."""


class OnnxDetector:
    """A `Detector` that runs an ONNX file.

    A model that takes any size gets an input of about `pixels`. One with a fixed size is letterboxed.
    Detections are reported down to `min_score`, which defaults to a third of `sure_score`.
    """

    def __init__(self, path: Path, *, pixels: int = 384 * 512, min_score: float | None = None) -> None:
        if pixels < STRIDE**2:
            raise ValueError(f"A detector needs at least {STRIDE**2} pixels, not {pixels}")
        self._path, self._pixels = Path(path), pixels
        with self._as_detector_error():
            self._session = _open_session(self._path)
            self._read_inputs()
            metadata = self._session.get_modelmeta().custom_metadata_map
            # Declared output shapes are often symbolic, so the format is read from a real run.
            width, height = self._letterbox(4, 3).outer
            outputs = self._run(np.full((1, 3, height, width), 0.5, np.float32))
            if any(2 * np.isnan(output).sum() > output.size for output in outputs):
                raise ValueError(f"its output is not a number, so it may be damaged. {_IF_DAMAGED}")
            self._format = _detect_output_format(
                outputs, _declared_names(self._path, metadata), metadata.get("activation")
            )
            settings = (_SOFTMAX_DEFAULTS if self._format.is_softmax else _SIGMOID_DEFAULTS) | metadata
            self._mean, self._std = _normalisation(settings)
            self.sure_score = _sure_score(settings)
        self._min_score = self.sure_score / 3 if min_score is None else min_score
        if not any(map(_label_of, self._format.names)):
            log.warning("The detector %s has no class that Gatepost tracks, such as person or car", path)

    def detect(self, rgb: NDArray[np.uint8]) -> list[Detection]:
        if rgb.ndim != 3 or rgb.shape[2] != 3 or rgb.dtype != np.uint8 or not rgb.size:
            raise ValueError(f"Expected height x width x 3 of uint8, not {rgb.shape} of {rgb.dtype}")
        letterbox = self._letterbox(rgb.shape[1], rgb.shape[0])
        planes = np.ascontiguousarray(letterbox.apply(rgb).transpose(2, 0, 1)[None], np.float32)
        with self._as_detector_error():
            outputs = self._run((planes / np.float32(255) - self._mean) / self._std)
            return _suppress_duplicates(
                self._detections(self._format.read(outputs, letterbox.outer), letterbox)
            )

    def _detections(self, found: RawDetections, letterbox: Letterbox) -> Iterator[Detection]:
        corners = letterbox.undo(found.corners)
        likely = np.flatnonzero(
            (found.scores >= self._min_score) & (corners[:, 2:] > corners[:, :2]).all(axis=1)
        )
        names = self._format.names
        for row in likely[np.argsort(-found.scores[likely])][:_MAX_CANDIDATES]:
            if not 0 <= found.classes[row] < len(names):
                raise ValueError(f"it reported class {found.classes[row]}, but has {len(names)} class names")
            name = names[found.classes[row]]
            if not _is_placeholder(name):
                yield Detection(_label_of(name), float(found.scores[row]), Box(*corners[row].tolist()), name)

    def _read_inputs(self) -> None:
        inputs = {each.name: each for each in self._session.get_inputs()}
        self._mask = inputs.pop("pixel_mask", None)  # Hugging Face's DETR exports ask which pixels are real.
        image = next(iter(inputs.values()), None)
        sizes = (
            [size if isinstance(size, int) and size > 0 else None for size in image.shape] if image else []
        )
        is_image = len(sizes) == 4 and sizes[0] in (1, None) and sizes[1] in (3, None)
        if image is None or len(inputs) > 1 or not is_image or image.type not in _INPUT_TYPES:
            found = ", ".join(f"{each.name} {each.type} {each.shape}" for each in inputs.values())
            raise ValueError(f"it takes {found or 'nothing'}; expected one float input [1, 3, height, width]")
        self._input_name, self._input_type = image.name, _INPUT_TYPES[image.type]
        height, width = sizes[2] or sizes[3], sizes[3] or sizes[2]
        self._fixed_size = (width, height) if width and height else None

    def _letterbox(self, width: int, height: int) -> Letterbox:
        if self._fixed_size:
            return Letterbox.within(width, height, self._fixed_size)
        return Letterbox.to_area(width, height, self._pixels)

    def _run(self, planes: NDArray[np.floating]) -> list[Floats]:
        feed: dict[str, NDArray[Any]] = {self._input_name: planes.astype(self._input_type, copy=False)}
        if self._mask is not None:
            sides = zip(self._mask.shape[-2:], planes.shape[2:], strict=True)
            feed["pixel_mask"] = np.ones(
                [1, *(own if isinstance(own, int) else ours for own, ours in sides)], np.int64
            )
        return [np.asarray(output, np.float32) for output in self._session.run(None, feed)]

    @contextmanager
    def _as_detector_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # onnxruntime's errors share no narrower base.
            raise DetectorError(" ".join(f"Detector {self._path}: {error}".split())) from error


def _open_session(path: Path) -> Any:
    if not path.is_file():
        raise ValueError("no such file")
    try:
        return open_session(path, share_weights=False, dynamic_shapes=True)
    except Exception as error:
        raise ValueError(
            f"it is not an ONNX model that onnxruntime can load ({error}). {_IF_DAMAGED}"
        ) from error


def _normalisation(metadata: Mapping[str, str]) -> tuple[Floats, Floats]:
    expected = "its `mean` and `std` metadata should each be one number or three, and `std` above 0"
    try:
        mean, std = (np.array(metadata[key].strip("[]() ").split(","), np.float32) for key in ("mean", "std"))
    except ValueError as error:
        raise ValueError(expected) from error
    if not ({len(mean), len(std)} <= {1, 3} and np.isfinite(mean).all() and (std > 0).all()):
        raise ValueError(expected)
    return mean.reshape(-1, 1, 1), std.reshape(-1, 1, 1)


def _sure_score(metadata: Mapping[str, str]) -> float:
    text = metadata["sure_score"].strip()
    if not re.fullmatch(r"0?\.\d*[1-9]\d*", text):
        raise ValueError(f"its `sure_score` metadata is {text!r}; expected a number between 0 and 1")
    return float(text)


def _label_of(name: str) -> Label | None:
    return _LABELS.get(name.strip().lower())


def _is_placeholder(name: str) -> bool:
    """Whether a name only fills a gap in the numbering."""
    return name.strip().lower() in ("", "-", "n/a", "???", "background", "__background__")


def _coco_names(count: int) -> tuple[str, ...] | None:
    """Returns COCO's classes in the numbering that has `count` entries, if there is one."""
    return {len(_COCO): _COCO, len(_COCO_BY_ID): _COCO_BY_ID}.get(count)


def _declared_names(model: Path, metadata: Mapping[str, str]) -> tuple[str, ...] | None:
    """Reads the class names from a text file beside the model, or else from the model's metadata."""
    sidecar = model.with_suffix(".txt")
    if sidecar.is_file():
        lines = sidecar.read_text(encoding="utf-8-sig", errors="replace").rstrip().splitlines()
        if not lines:
            raise ValueError(f"{sidecar.name} is empty; it should hold one class name a line")
        return tuple(line.strip() for line in lines)
    text = metadata.get("names") or metadata.get("id2label")
    return _parse_names(text) if text else None


def _parse_names(text: str) -> tuple[str, ...]:
    """Parses class names. Ultralytics writes a Python literal, and JSON strings parse as one too."""
    expected = "its `names` metadata should be a list of names, or map the numbers from 0 up to names"
    try:
        names = ast.literal_eval(text)
        if isinstance(names, dict):
            by_number = {int(number): name for number, name in names.items()}
            names = [by_number[number] for number in range(len(by_number))]
    except (ValueError, SyntaxError, TypeError, KeyError, RecursionError) as error:
        raise ValueError(expected) from error
    if not (isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names)):
        raise ValueError(expected)
    return tuple(names)


def _suppress_duplicates(detections: Iterable[Detection]) -> list[Detection]:
    """Keeps one detection for each object, likeliest first (non-maximum suppression).

    A car that is also detected as a truck is one object. A rider and a bicycle are two.
    """
    kept: list[Detection] = []
    for detection in sorted(detections, key=lambda detection: -detection.score):
        rivals = (other for other in kept if _same_kind(detection, other))
        if all(detection.box.iou(each.box) <= _MAX_IOU for each in rivals):
            kept.append(detection)
    return kept


def _same_kind(one: Detection, other: Detection) -> bool:
    return one.name == other.name if one.label is None else other.label in family(one.label)


def _detect_output_format(
    outputs: Sequence[Floats], names: tuple[str, ...] | None, activation: str | None
) -> OutputFormat:
    """Identifies the format from the outputs for one image. Raises `ValueError` if it is unknown."""
    shapes = [output.shape for output in outputs]
    if all(len(shape) == 3 and shape[0] == 1 for shape in shapes[:2]):
        if len(shapes) >= 2 and shapes[0][1] == shapes[1][1] and 4 in (shapes[0][2], shapes[1][2]):
            return _detr_format(outputs, names, activation)
        if len(shapes) == 1:
            return _yolo_format(outputs[0][0], names)
    if len(shapes) == 1 and len(shapes[0]) == 2 and shapes[0][1] == 6:
        return _end_to_end_format(names)
    raise ValueError(
        f"its outputs have shapes {', '.join(str(list(shape)) for shape in shapes)}; expected DETR's logits "
        "[1, N, classes] and boxes [1, N, 4], or YOLO's [1, 4 + classes, N], [1, N, 5 + classes] or [1, N, 6]"
    )


def _detr_format(
    outputs: Sequence[Floats], names: tuple[str, ...] | None, activation: str | None
) -> OutputFormat:
    # With four classes the shapes are alike, but only boxes stay between 0 and 1.
    first_is_boxes = outputs[0].shape[2] == 4 and (outputs[1].shape[2] != 4 or _are_fractions(outputs[0]))
    logits_at = int(first_is_boxes)
    columns = outputs[logits_at].shape[2]
    if activation not in (None, "softmax", "sigmoid"):
        raise ValueError(f"its `activation` metadata is {activation!r}; expected softmax or sigmoid")
    # A softmax head has one more column, for "no object".
    counts = {"sigmoid": columns, "softmax": columns - 1}
    for kind in [activation] if activation else counts:
        known = names or _coco_names(counts[kind])
        if known and len(known) == counts[kind]:
            softmax = kind == "softmax"
            return OutputFormat(known, partial(_read_detr, logits_at, softmax), softmax)
    raise ValueError(_mismatch(f"{columns} logits for each box", names))


def _yolo_format(table: Floats, names: tuple[str, ...] | None) -> OutputFormat:
    rows, columns = table.shape
    # A raw head with one or two classes also has six columns, but its last is a probability.
    if columns == 6 and (table[:, 5] == table[:, 5].round()).all():
        return _end_to_end_format(names)
    for transposed, values in ((False, columns), (True, rows)):
        for has_objectness in (False, True):
            count = values - 4 - has_objectness
            known = names or _coco_names(count)
            if known and len(known) == count:
                return OutputFormat(known, partial(_read_yolo, transposed, has_objectness))
    raise ValueError(_mismatch(f"an output of shape [1, {rows}, {columns}]", names))


def _end_to_end_format(names: tuple[str, ...] | None) -> OutputFormat:
    if names is None:  # The shape does not give the number of classes, so COCO cannot be assumed.
        raise ValueError(f"it gives class numbers but no names; {_NAMES_NEEDED}")
    return OutputFormat(names, _read_end_to_end)


def _mismatch(found: str, names: tuple[str, ...] | None) -> str:
    classes = f"its {len(names)} class names" if names else "COCO's classes"
    return f"it gives {found}, which does not fit {classes}; {_NAMES_NEEDED}"


def _read_detr(logits_at: int, softmax: bool, outputs: Sequence[Floats], _size: Size) -> RawDetections:
    logits = outputs[logits_at][0]
    if softmax:
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        scores = (weights / weights.sum(axis=1, keepdims=True))[:, :-1]
    else:
        scores = (1 + np.tanh(logits / 2)) / 2  # The sigmoid, in a form that cannot overflow.
    return RawDetections(_corners(outputs[1 - logits_at][0]), scores.max(axis=1), scores.argmax(axis=1))


def _read_yolo(
    transposed: bool, has_objectness: bool, outputs: Sequence[Floats], size: Size
) -> RawDetections:
    table = outputs[0][0].T if transposed else outputs[0][0]
    scores = table[:, 5:] * table[:, 4:5] if has_objectness else table[:, 4:]
    return RawDetections(
        _corners(_as_fractions(table[:, :4], size)), scores.max(axis=1), scores.argmax(axis=1)
    )


def _read_end_to_end(outputs: Sequence[Floats], size: Size) -> RawDetections:
    table = outputs[0].reshape(-1, 6)
    return RawDetections(_as_fractions(table[:, :4], size), table[:, 4], table[:, 5].round().astype(np.intp))


def _corners(boxes: Floats) -> Floats:
    centres, sizes = boxes[:, :2], boxes[:, 2:]
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=1)


def _as_fractions(boxes: Floats, size: Size) -> Floats:
    """Converts YOLO boxes from pixels to fractions. A few exports give fractions already."""
    return boxes if boxes.max(initial=0) <= 2 else (boxes / np.tile(size, 2)).astype(np.float32)


def _are_fractions(values: Floats) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())
