"""Runs an imported file's detection on the workers. Decoding and tracking stay with the file."""

import io
import logging
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from PIL import Image

from agent.inference.handlers import LocalInference, run_locally
from agent.inference.requests import InferenceClient, InferenceRequest, Priority, ResultT
from camera.detection import Detection
from camera.snapshots import Rgb
from camera.types import Label
from vlm_engine import ModelError
from vlm_engine.images import SAFE_FORMATS, LazyImages

_PRIORITY = Priority.INTERACTIVE

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DetectionResult:
    detections: list[Detection]
    sure_score: float


@dataclass(frozen=True)
class DetectObjects(InferenceRequest[DetectionResult]):
    image: bytes


@dataclass(frozen=True)
class ClassifyCrop(InferenceRequest[dict[Label, float]]):
    crop: bytes
    before: bytes


@run_locally.register
def _detect_objects(request: DetectObjects, models: LocalInference) -> DetectionResult:
    detector = models.detector()
    return DetectionResult(detector.detect(_decode(request.image)), detector.sure_score)


@run_locally.register
def _classify_crop(request: ClassifyCrop, models: LocalInference) -> dict[Label, float]:
    return dict(models.crop_classifier().classify(_decode(request.crop), _decode(request.before)))


class RemoteDetector:
    """A detector and crop classifier for one file. After the workers fail once, `local` does the rest."""

    def __init__(self, workers: InferenceClient, local: LocalInference) -> None:
        self._workers, self._local = workers, local
        self._has_workers = True
        self._sure_score: float | None = None

    @property
    def sure_score(self) -> float:
        if self._sure_score is None:
            self.detect(np.zeros((32, 32, 3), np.uint8))
        return self._sure_score or self._local.detector().sure_score

    def detect(self, rgb: Rgb) -> list[Detection]:
        if self._has_workers and (result := self._try(DetectObjects(_encode(rgb), priority=_PRIORITY))):
            self._sure_score = result.sure_score
            return result.detections
        detector = self._local.detector()
        self._sure_score = detector.sure_score
        return detector.detect(rgb)

    def classify(self, crop: Rgb, before: Rgb) -> Mapping[Label, float]:
        if self._has_workers:
            request = ClassifyCrop(_encode(crop), _encode(before), priority=_PRIORITY)
            if (probabilities := self._try(request)) is not None:
                return probabilities
        return self._local.crop_classifier().classify(crop, before)

    def _try(self, request: InferenceRequest[ResultT]) -> ResultT | None:
        try:
            return self._workers.submit(request)
        except ModelError as error:
            log.warning("This machine analyses the rest of the file itself, because %s", error)
            self._has_workers = False
            return None


def _encode(rgb: Rgb) -> bytes:
    """Encodes without loss, so that a worker detects exactly what this machine would."""
    Image.fromarray(rgb).save(png := io.BytesIO(), "PNG", compress_level=1)
    return png.getvalue()


def _decode(image: bytes) -> Rgb:
    return np.asarray(LazyImages([image], SAFE_FORMATS)[0].convert("RGB"))
