"""Does what commands ask for in this process. `serve` runs one of these on behalf of other processes."""

from __future__ import annotations

import io
import resource
import sys
import threading
from contextlib import ExitStack
from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING

from PIL import Image

from agent.errors import BadInput
from agent.jobs.executor import Priority
from agent.results import Analysis, Answer, Matches
from gatepost.errors import CommandError
from gatepost.models import Models
from gatepost.service import AnalyzeRequest, AskRequest, Generated, GenerateRequest, OnProgress, SearchRequest
from gatepost.settings import Settings
from vlm_engine import Engine, Generation, ModelError

if TYPE_CHECKING:
    from agent.service import Agent


class LocalService:
    """With `write=True` it holds the data folder's lock until it is closed, or raises `FolderBusy`."""

    def __init__(self, settings: Settings, *, write: bool = False) -> None:
        self._settings = settings
        self._models = Models(settings.model)
        self._opened = ExitStack()
        self._one_analysis = threading.Lock()
        self._detector = settings.detector
        if write:
            self.agent = self._open_agent(write=True)

    @cached_property
    def agent(self) -> Agent:
        """Opened on first use, since `generate` needs no store."""
        return self._open_agent(write=False)

    def close(self) -> None:
        self._opened.close()

    def analyze(self, request: AnalyzeRequest, on_progress: OnProgress) -> Analysis:
        from camera.detection import DetectorError

        options = request.options
        with self._one_analysis:
            self._detector = options.detector or self._settings.detector
            try:
                return self.agent.analyze(
                    request.path,
                    camera=options.camera,
                    start=options.start,
                    describe=options.describe,
                    progress=on_progress,
                )
            except DetectorError as error:
                raise CommandError(str(error)) from error

    def search(self, request: SearchRequest) -> Matches:
        return self.agent.search(request.text, limit=request.limit)

    def ask(self, request: AskRequest) -> Answer:
        return self.agent.ask(request.text, now=request.now)

    def generate(self, request: GenerateRequest) -> Generated:
        try:
            generation = self._generate(request)
        except ModelError as error:
            # Here the model, the prompt and the picture are all the caller's choice.
            raise BadInput(str(error)) from error
        return Generated(**asdict(generation), peak_rss_mb=_peak_rss_mb())

    def _generate(self, request: GenerateRequest) -> Generation:
        if request.model in (None, self._settings.model):
            return self._models.executor.generate(
                request.prompt, request.pictures, request.max_tokens, Priority.PERSON_WAITING
            )
        images = [Image.open(io.BytesIO(picture)) for picture in request.pictures]
        return Engine(request.model).generate(request.prompt, images, request.max_tokens)

    def _open_agent(self, *, write: bool) -> Agent:
        from agent.service import Agent

        agent = Agent(
            self._settings.data,
            self._settings.timezone,
            self._models.executor,
            lambda: self._models.new_watcher(self._detector),
            write=write,
        )
        return self._opened.enter_context(agent)


def _peak_rss_mb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20, 1)
