"""Keeps one detection for each object."""

from collections.abc import Iterable

from camera.detection.detector import Detection
from camera.labels import family

# Above this, two boxes are taken for one object. Two people side by side overlap less.
_MAX_IOU = 0.6


def suppress_duplicates(detections: Iterable[Detection]) -> list[Detection]:
    """Likeliest first. A car that is also called a truck is one object; a rider and a bicycle are two."""
    kept: list[Detection] = []
    for detection in sorted(detections, key=lambda detection: -detection.score):
        rivals = (other for other in kept if _same_kind(detection, other))
        if all(detection.box.iou(rival.box) <= _MAX_IOU for rival in rivals):
            kept.append(detection)
    return kept


def _same_kind(one: Detection, other: Detection) -> bool:
    return one.name == other.name if one.label is None else other.label in family(one.label)
