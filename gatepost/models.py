"""Creates this process's models: the VLMs, the embedder, the detector and the crop classifier.

A model, and the slow imports that it needs, are loaded only when it is first used.
"""

from __future__ import annotations

from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from agent.inference.handlers import BuiltInVlm, LocalInference
from gatepost.planning.budget import reserve_space_for_footage
from gatepost.planning.pool import ModelPool, model_problem
from gatepost.remotes import needs_local_model
from gatepost.settings import Settings, SettingsStore, configure_engine
from vlm_engine.hub import was_downloaded_since

if TYPE_CHECKING:
    from agent.health.report import Problem
    from camera.detection import Detector
    from camera.layout import Layout
    from camera.pipeline import CameraPipeline
    from camera.recognisers.crop_classifier import CropClassifier
    from vlm_engine.memory import Evictable


class ModelRegistry:
    def __init__(self, settings: Settings) -> None:
        from vlm_engine.embeddings import Embedder

        configure_engine(settings)
        self._store = SettingsStore(settings)
        self.update_disk_reserve()
        self.vlm = ModelPool(settings)
        self._embedder = Embedder()

    @property
    def inference(self) -> LocalInference:
        """Runs requests on these models. It is not cached, since a reference cycle would keep them loaded."""
        from vlm_engine.sentences import find_nearest

        vlm_for, detector = partial(BuiltInVlm, self.vlm), partial(self.detector, None)
        return LocalInference(vlm_for, self._embedder, detector, self.crop_classifier, find_nearest)

    def update_disk_reserve(self) -> None:
        """Keeps downloads out of the space that `min_free` reserves now."""
        reserve_space_for_footage(self._store.current)

    def needed(self) -> list[str]:
        """Returns the names of the models to download. The detector is first, so analysis can start early."""
        from gatepost.planning.inventory import needed_models  # Slow to import.

        return needed_models(self._store.current)[::-1]

    def load_all(self) -> str:
        """Downloads and loads every model now, and returns the VLM's name."""
        self.detector(None)
        self._embedder.prepare(for_texts=True)
        self._embedder.prepare(for_texts=False)
        (engine := self.vlm.engine()).load()
        return engine.model

    def problems(self) -> list[Problem]:
        """Returns what is wrong with the VLMs and the embedder, without loading them."""
        found = self.vlm.problems()
        if found and not needs_local_model(self._store.current):
            found = []
        error = self._embedder.failure
        if error and not was_downloaded_since(self._embedder.model, error.raised_at_s):
            found.append(model_problem("search model", error, "Search cannot match what pictures show."))
        return found

    def evictables(self) -> list[Evictable]:
        """Returns the models that can free memory."""
        return [self._embedder, *self.vlm.engines()]

    def new_pipeline(self, detector_file: Path | None, layout: Layout) -> CameraPipeline:
        from camera.pipeline import CameraPipeline

        return CameraPipeline(self.detector(detector_file), self.crop_classifier(), layout)

    def detector(self, file: Path | None) -> Detector:
        """Returns the detector in the owner's ONNX file, or else the built-in one."""
        from camera.detection import OnnxDetector

        # The owner's file is read again each time, since it may be replaced between two imports.
        return OnnxDetector(file) if file else self._built_in_detector

    def crop_classifier(self) -> CropClassifier:
        return self._crop_classifier

    @cached_property
    def _crop_classifier(self) -> CropClassifier:
        from agent.vision.zero_shot import ZeroShotClassifier

        return ZeroShotClassifier(self._embedder)

    @cached_property
    def _built_in_detector(self) -> Detector:
        from camera.detection import OnnxDetector
        from vlm_engine.graphs.detr import detr_onnx

        return OnnxDetector(detr_onnx())
