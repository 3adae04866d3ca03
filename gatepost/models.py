"""Joins the models to the parts that use them. Nothing is imported or loaded before it is needed."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from agent.jobs.executor import Executor, LocalExecutor
from gatepost.settings import Settings

if TYPE_CHECKING:
    from agent.health.problem import Problem
    from camera.detection import Detector
    from camera.layout import Layout
    from camera.second_opinion import SecondOpinion
    from camera.watcher import Watcher
    from vlm_engine.upkeep.pressure import Holder


class Models:
    def __init__(self, settings: Settings) -> None:
        from gatepost.sizing.disk import reserve_space_for_footage
        from gatepost.sizing.vlm import PlannedVlm
        from vlm_engine.embeddings import Embedder

        reserve_space_for_footage(settings)
        self._settings = settings
        self.vlm = PlannedVlm(settings)
        self._embedder = Embedder()
        self.executor: Executor = LocalExecutor(self.vlm.engine_for, self._embedder, self.vlm.is_capable)

    def needed(self) -> list[str]:
        """Their names, the smallest jobs first, so that watching can begin before describing."""
        from gatepost.sizing.inventory import needed_models

        return needed_models(self._settings)[::-1]

    def make_ready(self) -> str:
        """Fetches and loads them all now, and returns the VLM's name."""
        self.detector(None)
        self._embedder.prepare(for_texts=True)
        self._embedder.prepare(for_texts=False)
        (engine := self.vlm.engine()).load()
        return engine.model

    def problems(self) -> list[Problem]:
        """What is wrong with the VLMs and the embedder. It loads nothing."""
        from gatepost.remotes import needs_local_model
        from gatepost.sizing.problems import model_problem
        from vlm_engine.hub import was_downloaded_since

        found = self.vlm.problems()
        if found and not needs_local_model(self._settings):
            found = []
        error = self._embedder.failure
        if error and not was_downloaded_since(self._embedder.model, error.raised_at_s):
            found.append(model_problem("search model", error, "Search cannot match what pictures show."))
        return found

    def holders(self) -> list[Holder]:
        """Those that can give memory back."""
        return [self._embedder, *self.vlm.engines()]

    def new_watcher(self, own_detector: Path | None, layout: Layout) -> Watcher:
        from camera.watcher import Watcher

        return Watcher(self.detector(own_detector), self.second_opinion(), layout)

    def detector(self, own: Path | None) -> Detector:
        from camera.detection import OnnxDetector

        # The owner's file is read afresh each time, since it may be replaced between two imports.
        return OnnxDetector(own) if own else self._built_in_detector

    def second_opinion(self) -> SecondOpinion:
        return self._opinion

    @cached_property
    def _opinion(self) -> SecondOpinion:
        from agent.looking.second_opinion import EmbeddingOpinion

        return EmbeddingOpinion(self._embedder)

    @cached_property
    def _built_in_detector(self) -> Detector:
        from camera.detection import OnnxDetector
        from vlm_engine.graphs.detr import detr_onnx

        return OnnxDetector(detr_onnx())
