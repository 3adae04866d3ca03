"""Runs a DETR-style or YOLO-style ONNX file as a detector."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from camera.box import Box
from camera.detection.classes import declared_names, is_placeholder, label_of
from camera.detection.detector import Detection, DetectorError
from camera.detection.fitting import STRIDE, Fit
from camera.detection.outputs import Candidates, Floats, recognise
from camera.detection.suppression import suppress_duplicates
from common.onnx import open_session

log = logging.getLogger(__name__)

# What a model's metadata is taken to say where it is silent. A softmax head scores even its guesses highly.
_SOFTMAX_DEFAULTS = {"mean": "0.485, 0.456, 0.406", "std": "0.229, 0.224, 0.225", "sure_score": "0.9"}
_SIGMOID_DEFAULTS = {"mean": "0", "std": "1", "sure_score": "0.5"}
_INPUT_TYPES: dict[str, type[np.floating]] = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
_MAX_CANDIDATES = 1000  # Suppression is quadratic.
_IF_DAMAGED = "Copy or export it again, or unset GATEPOST_DETECTOR to use the built-in one."


class OnnxDetector:
    """A model that takes any size is given about `pixels` of them; one of a fixed size is letterboxed.

    Detections are reported down to `min_score`, which is a third of `sure_score` unless given.
    """

    def __init__(self, path: Path, *, pixels: int = 384 * 512, min_score: float | None = None) -> None:
        if pixels < STRIDE**2:
            raise ValueError(f"A detector needs at least {STRIDE**2} pixels, not {pixels}")
        self._path, self._pixels = Path(path), pixels
        with self._naming_the_file():
            self._session = _open_session(self._path)
            self._read_inputs()
            metadata = self._session.get_modelmeta().custom_metadata_map
            # Declared output shapes are often symbolic, so the layout is read from a real run.
            width, height = self._fit(4, 3).outer
            outputs = self._run(np.full((1, 3, height, width), 0.5, np.float32))
            if any(2 * np.isnan(output).sum() > output.size for output in outputs):  # It would see nothing.
                raise ValueError(f"its output is not a number, so it may be damaged. {_IF_DAMAGED}")
            self._layout = recognise(
                outputs, declared_names(self._path, metadata), metadata.get("activation")
            )
            settings = (_SOFTMAX_DEFAULTS if self._layout.is_softmax else _SIGMOID_DEFAULTS) | metadata
            self._mean, self._std = _normalisation(settings)
            self._sure_score = _sure_score(settings)
        self._min_score = self._sure_score / 3 if min_score is None else min_score
        if not any(map(label_of, self._layout.names)):
            log.warning("The detector %s has no class that Gatepost tracks, such as person or car", path)

    @property
    def sure_score(self) -> float:
        return self._sure_score

    def detect(self, rgb: NDArray[np.uint8]) -> list[Detection]:
        if rgb.ndim != 3 or rgb.shape[2] != 3 or rgb.dtype != np.uint8 or not rgb.size:
            raise ValueError(f"Expected height x width x 3 of uint8, not {rgb.shape} of {rgb.dtype}")
        fit = self._fit(rgb.shape[1], rgb.shape[0])
        planes = np.ascontiguousarray(fit.apply(rgb).transpose(2, 0, 1)[None], np.float32)
        with self._naming_the_file():
            outputs = self._run((planes / np.float32(255) - self._mean) / self._std)
            return suppress_duplicates(self._detections(self._layout.read(outputs, fit.outer), fit))

    def _detections(self, found: Candidates, fit: Fit) -> Iterator[Detection]:
        corners = fit.undo(found.corners)
        likely = np.flatnonzero(
            (found.scores >= self._min_score) & (corners[:, 2:] > corners[:, :2]).all(axis=1)
        )
        names = self._layout.names
        for row in likely[np.argsort(-found.scores[likely])][:_MAX_CANDIDATES]:
            if not 0 <= found.classes[row] < len(names):
                raise ValueError(f"it reported class {found.classes[row]}, but has {len(names)} class names")
            name = names[found.classes[row]]
            if not is_placeholder(name):
                yield Detection(label_of(name), float(found.scores[row]), Box(*corners[row].tolist()), name)

    def _read_inputs(self) -> None:
        inputs = {each.name: each for each in self._session.get_inputs()}
        self._mask = inputs.pop("pixel_mask", None)  # Hugging Face's DETR exports ask which pixels are real.
        picture = next(iter(inputs.values()), None)
        sizes = (
            [size if isinstance(size, int) and size > 0 else None for size in picture.shape]
            if picture
            else []
        )
        is_picture = len(sizes) == 4 and sizes[0] in (1, None) and sizes[1] in (3, None)
        if picture is None or len(inputs) > 1 or not is_picture or picture.type not in _INPUT_TYPES:
            found = ", ".join(f"{each.name} {each.type} {each.shape}" for each in inputs.values())
            raise ValueError(f"it takes {found or 'nothing'}; expected one float input [1, 3, height, width]")
        self._input_name, self._input_type = picture.name, _INPUT_TYPES[picture.type]
        height, width = sizes[2] or sizes[3], sizes[3] or sizes[2]
        self._fixed_size = (width, height) if width and height else None

    def _fit(self, width: int, height: int) -> Fit:
        if self._fixed_size:
            return Fit.within(width, height, self._fixed_size)
        return Fit.to_area(width, height, self._pixels)

    def _run(self, planes: NDArray[np.floating]) -> list[Floats]:
        feed: dict[str, NDArray[Any]] = {self._input_name: planes.astype(self._input_type, copy=False)}
        if self._mask is not None:
            sides = zip(self._mask.shape[-2:], planes.shape[2:], strict=True)
            feed["pixel_mask"] = np.ones(
                [1, *(own if isinstance(own, int) else ours for own, ours in sides)], np.int64
            )
        return [np.asarray(output, np.float32) for output in self._session.run(None, feed)]

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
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
