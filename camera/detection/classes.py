"""The names of a detector's classes, and which of them Gatepost tracks."""

import ast
from collections.abc import Mapping
from pathlib import Path

from camera.labels import Label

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


def label_of(name: str) -> Label | None:
    return _LABELS.get(name.strip().lower())


def is_placeholder(name: str) -> bool:
    """Whether a name only fills a gap in the numbering."""
    return name.strip().lower() in ("", "-", "n/a", "???", "background", "__background__")


def coco_names(count: int) -> tuple[str, ...] | None:
    """COCO's classes in whichever of its numberings has `count` entries."""
    return {len(_COCO): _COCO, len(_COCO_BY_ID): _COCO_BY_ID}.get(count)


def declared_names(model: Path, metadata: Mapping[str, str]) -> tuple[str, ...] | None:
    """From a text file beside the model, which is easy to correct, or else from the model's metadata."""
    sidecar = model.with_suffix(".txt")
    if sidecar.is_file():
        lines = sidecar.read_text(encoding="utf-8-sig", errors="replace").rstrip().splitlines()
        if not lines:
            raise ValueError(f"{sidecar.name} is empty; it should hold one class name a line")
        return tuple(line.strip() for line in lines)
    text = metadata.get("names") or metadata.get("id2label")
    return _parse(text) if text else None


def _parse(text: str) -> tuple[str, ...]:
    """Ultralytics writes a Python literal, and a JSON list or object of strings is one too."""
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
