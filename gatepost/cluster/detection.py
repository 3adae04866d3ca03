"""Has the workers look at an imported file's frames. Decoding and tracking stay here, with the file."""

import logging
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from agent.inference.requests import Priority
from camera.detection import Detection, Detector
from camera.recognisers.crop_classifier import CropClassifier
from camera.snapshots import Rgb
from camera.types import Label
from gatepost.cluster.client import ClusterClient
from gatepost.cluster.work import Consult, Detect, Outcome, Work, packed
from gatepost.models import ModelRegistry
from vlm_engine import ModelError

log = logging.getLogger(__name__)


class RemoteDetector:
    """A detector and a second opinion, for one file. Once the workers fail it, this machine does the rest."""

    def __init__(self, cluster: ClusterClient, models: ModelRegistry) -> None:
        self._cluster: ClusterClient | None = cluster
        self._models = models
        self._sure_score: float | None = None

    @property
    def sure_score(self) -> float:
        if self._sure_score is None:
            self.detect(np.zeros((32, 32, 3), np.uint8))
        return self._sure_score or self._detector.sure_score

    def detect(self, rgb: Rgb) -> list[Detection]:
        if self._cluster and (seen := self._ask(self._cluster, Detect(picture=packed(rgb)))):
            self._sure_score = seen.sure_score
            return seen.found
        self._sure_score = self._detector.sure_score
        return self._detector.detect(rgb)

    def classify(self, crop: Rgb, before: Rgb) -> Mapping[Label, float]:
        if self._cluster and (
            said := self._ask(self._cluster, Consult(crop=packed(crop), before=packed(before)))
        ):
            return said.odds
        return self._opinion.classify(crop, before)

    @cached_property
    def _detector(self) -> Detector:
        return self._models.detector(None)

    @cached_property
    def _opinion(self) -> CropClassifier:
        return self._models.crop_classifier()

    def _ask(self, cluster: ClusterClient, task: Work[Outcome]) -> Outcome | None:
        try:
            return cluster.call(task, Priority.INTERACTIVE)
        except ModelError as error:
            log.warning("This machine watches the rest of the file itself, since %s", error)
            self._cluster = None
            return None
