"""Points the detector at part of a frame, and places what it finds in the whole picture."""

from collections.abc import Sequence

from camera.box import Box
from camera.detection import Detector
from camera.layout import Area
from camera.pictures import Rgb, cut
from camera.places import is_in
from camera.tracking.appearance import signature
from camera.tracking.matching import Candidate

SLACK = 0.005


def look(detector: Detector, rgb: Rgb, region: Box, ignore: Sequence[Area]) -> list[Candidate]:
    candidates = []
    for found in detector.detect(cut(rgb, region)):
        box = found.box.within(region)
        if found.label is None or box.area <= 0 or _is_cut_by(region, box):
            continue
        if not any(is_in(area, box) for area in ignore):
            is_sure = found.score >= detector.sure_score
            candidates.append(Candidate(found.label, found.score, box, is_sure, signature(rgb, box)))
    return candidates


def _is_cut_by(region: Box, box: Box) -> bool:
    """Whether the box runs into a side of the window that is not a side of the picture."""
    return (
        (region.left > 0 and box.left < region.left + SLACK)
        or (region.top > 0 and box.top < region.top + SLACK)
        or (region.right < 1 - SLACK and box.right > region.right - SLACK)
        or (region.bottom < 1 - SLACK and box.bottom > region.bottom - SLACK)
    )
