"""Joins the settings, the models, the workers and the agent."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from gatepost import models
from gatepost.engine import EngineClient, LocalEngine
from gatepost.instance import ChildStatus
from gatepost.process import lower_thread_priority
from gatepost.settings import Settings, SettingsStore

if TYPE_CHECKING:
    from agent.ingest.importer import FramePipeline
    from agent.service import Agent
    from camera.detection import Detector
    from camera.layout import Layout
    from gatepost.cluster.client import ClusterClient


_detector_override: ContextVar[Path | None] = ContextVar("detector_override", default=None)


class ChildProcesses(Protocol):
    """What an `App` inside `serve` uses of the child processes."""

    @property
    def engine(self) -> EngineClient: ...

    def statuses(self) -> list[ChildStatus]: ...

    def preview(self, camera: str) -> bytes | None: ...

    def detector(self) -> Detector: ...


class App:
    """Everything that a request needs. Slow imports wait until their part is first used.

    With `write=True` it holds the data folder's lock until it is closed, or raises `FolderBusy`.
    """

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
        """The agent. It is opened on first use, since `generate` needs no store."""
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

    def child_statuses(self) -> list[ChildStatus]:
        return self._children.statuses() if self._children else []

    @contextmanager
    def using_detector(self, file: Path | None) -> Iterator[None]:
        """Makes this thread's imports use the detector in `file`, in place of the configured one."""
        token = _detector_override.set(file)
        try:
            yield
        finally:
            _detector_override.reset(token)

    def _new_pipeline(self, layout: Layout) -> FramePipeline:
        """Returns the pipeline for one imported file. It is called on the thread that will analyse it."""
        registry = self._models
        if self._children:
            lower_thread_priority()
            # The memory plan has no room for models in the server, so these last only as long as the file.
            registry = models.ModelRegistry(self.settings)
        detector_file = _detector_override.get() or self.settings.detector
        if detector_file or not self.cluster:
            return registry.new_pipeline(detector_file, layout)
        from camera.pipeline import CameraPipeline
        from gatepost.cluster.detection import RemoteDetector

        remote = RemoteDetector(self.cluster, registry.inference)
        return CameraPipeline(remote, remote, layout)

    def _open_agent(self, *, write: bool) -> Agent:
        from agent.ask.live import LiveVision
        from agent.service import Agent

        settings, children = self.settings, self._children
        live_vision = LiveVision(
            lambda: children.detector() if children else self._models.detector(settings.detector),
            lambda name: children.preview(name) if children else None,
        )
        agent = Agent(
            settings.data,
            lambda: self.settings.timezone,
            self.cluster or self.engine,
            self._new_pipeline,
            write=write,
            live_vision=live_vision,
            job_slots=self.cluster.job_slots if self.cluster else None,
            database_url=settings.database,
            get_calendar=lambda: self.settings.calendar,
        )
        return self._opened.enter_context(agent)
