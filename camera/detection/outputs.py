"""Recognises how a model lays out its results, and reads them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from camera.detection.classes import coco_names

Floats = NDArray[np.float32]
Size = tuple[int, int]
"""Width and height."""

_NAMES_NEEDED = "put its class names, one a line, in a .txt file of the same name"


@dataclass(frozen=True, slots=True)
class Candidates:
    corners: Floats
    """[N, 4]: left, top, right and bottom, as fractions of the model's input."""
    scores: Floats
    classes: NDArray[np.intp]


@dataclass(frozen=True, slots=True)
class Layout:
    names: tuple[str, ...]
    read: Callable[[Sequence[Floats], Size], Candidates]
    is_softmax: bool = False
    """The mark of the original DETR and its kin."""


def recognise(outputs: Sequence[Floats], names: tuple[str, ...] | None, activation: str | None) -> Layout:
    """Decides from the outputs for one picture. Raises ValueError, saying what is expected, if it cannot."""
    shapes = [output.shape for output in outputs]
    if all(len(shape) == 3 and shape[0] == 1 for shape in shapes[:2]):
        if len(shapes) >= 2 and shapes[0][1] == shapes[1][1] and 4 in (shapes[0][2], shapes[1][2]):
            return _detr_layout(outputs, names, activation)
        if len(shapes) == 1:
            return _yolo_layout(outputs[0][0], names)
    if len(shapes) == 1 and len(shapes[0]) == 2 and shapes[0][1] == 6:
        return _end_to_end_layout(names)
    raise ValueError(
        f"its outputs have shapes {', '.join(str(list(shape)) for shape in shapes)}; expected DETR's logits "
        "[1, N, classes] and boxes [1, N, 4], or YOLO's [1, 4 + classes, N], [1, N, 5 + classes] or [1, N, 6]"
    )


def _detr_layout(outputs: Sequence[Floats], names: tuple[str, ...] | None, activation: str | None) -> Layout:
    # With four classes the shapes are alike, but only boxes stay between 0 and 1.
    first_is_boxes = outputs[0].shape[2] == 4 and (outputs[1].shape[2] != 4 or _are_fractions(outputs[0]))
    logits_at = int(first_is_boxes)
    columns = outputs[logits_at].shape[2]
    if activation not in (None, "softmax", "sigmoid"):
        raise ValueError(f"its `activation` metadata is {activation!r}; expected softmax or sigmoid")
    # A softmax head has one more column, for "no object".
    counts = {"sigmoid": columns, "softmax": columns - 1}
    for kind in [activation] if activation else counts:
        known = names or coco_names(counts[kind])
        if known and len(known) == counts[kind]:
            softmax = kind == "softmax"
            return Layout(known, partial(_read_detr, logits_at, softmax), softmax)
    raise ValueError(_mismatch(f"{columns} logits for each box", names))


def _yolo_layout(table: Floats, names: tuple[str, ...] | None) -> Layout:
    rows, columns = table.shape
    # A raw head with one or two classes also has six columns, but its last is a probability.
    if columns == 6 and (table[:, 5] == table[:, 5].round()).all():
        return _end_to_end_layout(names)
    for transposed, values in ((False, columns), (True, rows)):
        for has_objectness in (False, True):
            count = values - 4 - has_objectness
            known = names or coco_names(count)
            if known and len(known) == count:
                return Layout(known, partial(_read_yolo, transposed, has_objectness))
    raise ValueError(_mismatch(f"an output of shape [1, {rows}, {columns}]", names))


def _end_to_end_layout(names: tuple[str, ...] | None) -> Layout:
    if names is None:  # The shape does not tell how many classes there are, so COCO would be a blind guess.
        raise ValueError(f"it gives class numbers but no names; {_NAMES_NEEDED}")
    return Layout(names, _read_end_to_end)


def _mismatch(found: str, names: tuple[str, ...] | None) -> str:
    classes = f"its {len(names)} class names" if names else "COCO's classes"
    return f"it gives {found}, which does not fit {classes}; {_NAMES_NEEDED}"


def _read_detr(logits_at: int, softmax: bool, outputs: Sequence[Floats], _size: Size) -> Candidates:
    logits = outputs[logits_at][0]
    if softmax:
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        scores = (odds / odds.sum(axis=1, keepdims=True))[:, :-1]
    else:
        scores = (1 + np.tanh(logits / 2)) / 2  # The sigmoid, in a form that cannot overflow.
    return Candidates(_corners(outputs[1 - logits_at][0]), scores.max(axis=1), scores.argmax(axis=1))


def _read_yolo(transposed: bool, has_objectness: bool, outputs: Sequence[Floats], size: Size) -> Candidates:
    table = outputs[0][0].T if transposed else outputs[0][0]
    scores = table[:, 5:] * table[:, 4:5] if has_objectness else table[:, 4:]
    return Candidates(_corners(_as_fractions(table[:, :4], size)), scores.max(axis=1), scores.argmax(axis=1))


def _read_end_to_end(outputs: Sequence[Floats], size: Size) -> Candidates:
    table = outputs[0].reshape(-1, 6)
    return Candidates(_as_fractions(table[:, :4], size), table[:, 4], table[:, 5].round().astype(np.intp))


def _corners(boxes: Floats) -> Floats:
    centres, sizes = boxes[:, :2], boxes[:, 2:]
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=1)


def _as_fractions(boxes: Floats, size: Size) -> Floats:
    """YOLO gives pixels, except in a few exports that give fractions already."""
    return boxes if boxes.max(initial=0) <= 2 else (boxes / np.tile(size, 2)).astype(np.float32)


def _are_fractions(values: Floats) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())
