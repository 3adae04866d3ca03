"""Does what commands ask for in this process. `serve` runs one of these on behalf of other processes."""

from __future__ import annotations

from contextlib import ExitStack, closing
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from agent.schemas import ImportResult, LookResult
from gatepost import models
from gatepost.engine import EngineClient, LocalEngine
from gatepost.errors import CommandError
from gatepost.process import lower_thread_priority
from gatepost.rpc.messages import AnalyzeRequest, ChildStatus, LookRequest, OnProgress, ResultT, RpcRequest
from gatepost.settings import Settings, SettingsStore

if TYPE_CHECKING:
    from agent.ingest.importer import FramePipeline
    from agent.service import Agent
    from camera.detection import Detector
    from camera.layout import Layout
    from gatepost.cluster.client import ClusterClient


_chosen_detector: ContextVar[Path | None] = ContextVar("chosen_detector", default=None)


class ChildProcesses(Protocol):
    """What a service can count on when it is part of `serve`."""

    @property
    def engine(self) -> EngineClient: ...

    def statuses(self) -> list[ChildStatus]: ...

    def preview(self, camera: str) -> bytes | None: ...

    def detector(self) -> Detector: ...


class App:
    """With `write=True` it holds the data folder's lock until it is closed, or raises `FolderBusy`."""

    def __init__(
        self, settings: Settings, *, write: bool = False, children: ChildProcesses | None = None
    ) -> None:
        self.settings_store = SettingsStore(settings)
        self._children = children
        self._models = models.ModelRegistry(settings)
        self._opened = ExitStack()
        self.engine: EngineClient = children.engine if children else LocalEngine(self._models, is_alone=True)
        if write:
            self.agent = self._open_agent(write=True)

    @property
    def settings(self) -> Settings:
        return self.settings_store.current

    @cached_property
    def agent(self) -> Agent:
        """Opened on first use, since `generate` needs no store."""
        return self._open_agent(write=False)

    @cached_property
    def cluster(self) -> ClusterClient | None:
        """The workers, if a broker is set. Nothing connects until a model is needed."""
        if (url := self.settings.broker_url) is None:
            return None
        from gatepost.cluster.client import ClusterClient

        return self._opened.enter_context(closing(ClusterClient(url.get_secret_value())))

    def close(self) -> None:
        self._opened.close()

    def call(self, request: RpcRequest[ResultT], on_progress: OnProgress | None = None) -> ResultT:
        return request.do(self, on_progress or (lambda _: None))

    def children(self) -> list[ChildStatus]:
        return self._children.statuses() if self._children else []

    def analyze(self, request: AnalyzeRequest, on_progress: OnProgress) -> ImportResult:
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

    def look(self, request: LookRequest) -> LookResult:
        from camera.detection import DetectorError

        try:
            return self.agent.look(request.path, request.question, request.at_s)
        except DetectorError as error:
            raise CommandError(str(error)) from error

    def _new_pipeline(self, layout: Layout) -> FramePipeline:
        """Called on the thread that is about to watch a file."""
        if self._children:
            lower_thread_priority()
        # The plan has no room for models in the server, so there they go when the file is done.
        ours = models.ModelRegistry(self.settings) if self._children else self._models
        own_detector = _chosen_detector.get() or self.settings.detector
        if own_detector or not self.cluster:
            return ours.new_pipeline(own_detector, layout)
        from camera.pipeline import CameraPipeline
        from gatepost.cluster.detection import RemoteDetector

        return CameraPipeline(eyes := RemoteDetector(self.cluster, ours), eyes, layout)

    def _open_agent(self, *, write: bool) -> Agent:
        from agent.ask.visual import LiveVision
        from agent.service import Agent

        settings, serving = self.settings, self._children
        eyes = LiveVision(
            lambda: serving.detector() if serving else self._models.detector(settings.detector),
            lambda name: serving.preview(name) if serving else None,
        )
        agent = Agent(
            settings.data,
            lambda: self.settings.timezone,
            self.cluster or self.engine.inference,
            self._new_pipeline,
            write=write,
            eyes=eyes,
            job_slots=self.cluster.job_slots if self.cluster else None,
            database_url=settings.database,
        )
        return self._opened.enter_context(agent)
