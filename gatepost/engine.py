"""The VLM and the embedder as commands use them, in this process or in another."""

import io
import resource
import sys
from dataclasses import asdict
from typing import Protocol

from PIL import Image

from agent.errors import BadInput
from agent.jobs.executor import Executor, Priority
from gatepost.service import Generated, GenerateRequest
from vlm_engine import Engine, Generation, ModelError


class EngineHost(Protocol):
    @property
    def executor(self) -> Executor: ...

    def run_prompt(self, request: GenerateRequest) -> Generated:
        """The model, the prompt and the picture are the caller's choice, so their faults are `BadInput`."""
        ...


class LocalEngine:
    def __init__(self, executor: Executor, model: str) -> None:
        self.executor = executor
        self._model = model

    def run_prompt(self, request: GenerateRequest) -> Generated:
        try:
            generation = self._generate(request)
        except ModelError as error:
            raise BadInput(str(error)) from error
        return Generated(**asdict(generation), peak_rss_mb=_peak_rss_mb())

    def _generate(self, request: GenerateRequest) -> Generation:
        if request.model in (None, self._model):
            return self.executor.generate(
                request.prompt, request.pictures, request.max_tokens, Priority.PERSON_WAITING
            )
        images = [Image.open(io.BytesIO(picture)) for picture in request.pictures]
        return Engine(request.model).generate(request.prompt, images, request.max_tokens)


def _peak_rss_mb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20, 1)
