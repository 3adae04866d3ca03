"""Joins the models to the parts that use them. Nothing is imported or loaded before it is needed."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from agent.inference.handlers import LocalInference
from agent.inference.requests import InferenceClient
from gatepost.settings import Settings, SettingsStore, configure_engine

if TYPE_CHECKING:
    from agent.health.report import Problem
    from camera.detection import Detector
    from camera.layout import Layout
    from camera.pipeline import CameraPipeline
    from camera.recognisers.crop_classifier import CropClassifier
    from vlm_engine.memory import Evictable


class ModelRegistry:
    def __init__(self, settings: Settings) -> None:
        from gatepost.planning.pool import ModelPool
        from vlm_engine.embeddings import Embedder

        configure_engine(settings)
        self._store = SettingsStore(settings)
        self.update_disk_reserve()
        self.vlm = ModelPool(settings)
        self._embedder = Embedder()
        self.inference: InferenceClient = LocalInference(
            self.vlm.engine_for, self._embedder, self.vlm.is_capable
        )

    def update_disk_reserve(self) -> None:
        """Keeps downloads out of the space that `min_free` reserves now."""
        from gatepost.planning.budget import reserve_space_for_footage

        reserve_space_for_footage(self._store.current)

    def needed(self) -> list[str]:
        """Their names, the smallest jobs first, so that watching can begin before describing."""
        from gatepost.planning.inventory import needed_models

        return needed_models(self._store.current)[::-1]

    def load_all(self) -> str:
        """Fetches and loads them all now, and returns the VLM's name."""
        self.detector(None)
        self._embedder.prepare(for_texts=True)
        self._embedder.prepare(for_texts=False)
        (engine := self.vlm.engine()).load()
        return engine.model

    def problems(self) -> list[Problem]:
        """What is wrong with the VLMs and the embedder. It loads nothing."""
        from gatepost.planning.pool import model_problem
        from gatepost.remotes import needs_local_model
        from vlm_engine.hub import was_downloaded_since

        found = self.vlm.problems()
        if found and not needs_local_model(self._store.current):
            found = []
        error = self._embedder.failure
        if error and not was_downloaded_since(self._embedder.model, error.raised_at_s):
            found.append(model_problem("search model", error, "Search cannot match what pictures show."))
        return found

    def holders(self) -> list[Evictable]:
        """Those that can give memory back."""
        return [self._embedder, *self.vlm.engines()]

    def new_pipeline(self, own_detector: Path | None, layout: Layout) -> CameraPipeline:
        from camera.pipeline import CameraPipeline

        return CameraPipeline(self.detector(own_detector), self.crop_classifier(), layout)

    def detector(self, own: Path | None) -> Detector:
        from camera.detection import OnnxDetector

        # The owner's file is read afresh each time, since it may be replaced between two imports.
        return OnnxDetector(own) if own else self._built_in_detector

    def crop_classifier(self) -> CropClassifier:
        return self._opinion

    @cached_property
    def _opinion(self) -> CropClassifier:
        from agent.vision.zero_shot import ZeroShotClassifier

        return ZeroShotClassifier(self._embedder)

    @cached_property
    def _built_in_detector(self) -> Detector:
        from camera.detection import OnnxDetector
        from vlm_engine.graphs.detr import detr_onnx

        return OnnxDetector(detr_onnx())
