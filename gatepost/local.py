"""Does what commands ask for in this process. `serve` runs one of these on behalf of other processes."""

from __future__ import annotations

from contextlib import ExitStack, closing
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from agent.results import Analysis, Look
from gatepost import models
from gatepost.engine import EngineHost, LocalEngine
from gatepost.errors import CommandError
from gatepost.requests.base import OnProgress, Request, Result
from gatepost.requests.footage import AnalyzeRequest, LookRequest
from gatepost.requests.processes import ChildStatus
from gatepost.serving.priority import lower_thread_priority
from gatepost.settings import Settings

if TYPE_CHECKING:
    from agent.imports.importer import Watching
    from agent.service import Agent
    from camera.detection import Detector
    from camera.layout import Layout
    from gatepost.cluster.client import ClusterExecutor

_chosen_detector: ContextVar[Path | None] = ContextVar("chosen_detector", default=None)


class Serving(Protocol):
    """What a service can count on when it is part of `serve`."""

    @property
    def engine(self) -> EngineHost: ...

    def statuses(self) -> list[ChildStatus]: ...

    def preview(self, camera: str) -> bytes | None: ...

    def detector(self) -> Detector: ...


class LocalService:
    """With `write=True` it holds the data folder's lock until it is closed, or raises `FolderBusy`."""

    def __init__(self, settings: Settings, *, write: bool = False, serving: Serving | None = None) -> None:
        self.settings = settings
        self._serving = serving
        self._models = models.Models(settings)
        self._opened = ExitStack()
        self.engine: EngineHost = serving.engine if serving else LocalEngine(self._models, is_alone=True)
        if write:
            self.agent = self._open_agent(write=True)

    @cached_property
    def agent(self) -> Agent:
        """Opened on first use, since `generate` needs no store."""
        return self._open_agent(write=False)

    @cached_property
    def cluster(self) -> ClusterExecutor | None:
        """The workers, if a broker is set. Nothing connects until a model is needed."""
        if (url := self.settings.broker_url) is None:
            return None
        from gatepost.cluster.client import ClusterExecutor

        return self._opened.enter_context(closing(ClusterExecutor(url.get_secret_value())))

    def close(self) -> None:
        self._opened.close()

    def call(self, request: Request[Result], on_progress: OnProgress | None = None) -> Result:
        return request.do(self, on_progress or (lambda _: None))

    def children(self) -> list[ChildStatus]:
        return self._serving.statuses() if self._serving else []

    def analyze(self, request: AnalyzeRequest, on_progress: OnProgress) -> Analysis:
        from camera.detection import DetectorError

        options = request.options
        before = _chosen_detector.set(options.detector)
        try:
            return self.agent.analyze(
                request.path,
                camera=options.camera,
                start=options.start,
                describe=options.describe,
                hints=request.hints(),
                progress=on_progress,
            )
        except DetectorError as error:
            raise CommandError(str(error)) from error
        finally:
            _chosen_detector.reset(before)

    def look(self, request: LookRequest) -> Look:
        from camera.detection import DetectorError

        try:
            return self.agent.look(request.path, request.question, request.at_s)
        except DetectorError as error:
            raise CommandError(str(error)) from error

    def _new_watcher(self, layout: Layout) -> Watching:
        """Called on the thread that is about to watch a file."""
        if self._serving:
            lower_thread_priority()
        # The plan has no room for models in the server, so there they go when the file is done.
        ours = models.Models(self.settings) if self._serving else self._models
        own_detector = _chosen_detector.get() or self.settings.detector
        if own_detector or not self.cluster:
            return ours.new_watcher(own_detector, layout)
        from camera.watcher import Watcher
        from gatepost.cluster.watching import BorrowedEyes

        return Watcher(eyes := BorrowedEyes(self.cluster, ours), eyes, layout)

    def _open_agent(self, *, write: bool) -> Agent:
        from agent.ask.answering.present import Eyes
        from agent.service import Agent

        settings, serving = self.settings, self._serving
        eyes = Eyes(
            lambda: serving.detector() if serving else self._models.detector(settings.detector),
            lambda name: serving.preview(name) if serving else None,
        )
        agent = Agent(
            settings.data,
            settings.timezone,
            self.cluster or self.engine.executor,
            self._new_watcher,
            write=write,
            eyes=eyes,
            room_for_jobs=self.cluster.room_for_jobs if self.cluster else None,
            database_url=settings.database,
        )
        return self._opened.enter_context(agent)
