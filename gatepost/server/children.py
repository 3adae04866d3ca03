"""The server's three children, and where their reports go."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from camera.config import CameraRegistry
from camera.errors import CameraConfigError
from camera.names import camera_key
from camera.types import CameraReport
from gatepost import models
from gatepost.rpc.messages import ChildStatus
from gatepost.server.child import SendReport
from gatepost.server.engine import ChatProxy, EngineProcess, EngineProxy
from gatepost.server.perception import DetectorProxy, PerceptionProcess
from gatepost.server.recorder import RecorderProcess
from gatepost.server.supervisor import CallFailed, ChildrenSample, RestartPolicy, Supervisor, Watchdog
from gatepost.settings import Settings

RECORDER_PATIENCE = RestartPolicy(timeout_s=15, max_pause_s=5)

log = logging.getLogger(__name__)


class ProcessGroup:
    def __init__(self, settings: Settings, feed: Path) -> None:
        self.feed = feed
        self._roster = CameraRegistry(settings.data)
        self._stalls = Watchdog()
        self._take: SendReport | None = None
        recorder = partial(RecorderProcess, settings.data, feed)
        perception = partial(PerceptionProcess, models.ModelRegistry, settings, feed)
        engine = partial(EngineProcess, models.ModelRegistry, settings)
        self.recorder = Supervisor("recorder", recorder, self._hear, RECORDER_PATIENCE)
        self._perception = Supervisor("perception", perception, self._hear, RestartPolicy())
        self.engine_process = Supervisor("engine", engine, self._hear, RestartPolicy())
        self._all: list[Supervisor[Any]] = [self.recorder, self._perception, self.engine_process]
        self.engine = EngineProxy(self.engine_process)
        self.guests = ChatProxy(self.engine_process)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Needs no store. Reports are dropped until there is one; each says all that the last did."""
        self.recorder.start()
        try:
            yield
        finally:
            self.stop()

    def start_watching(self, take: SendReport) -> None:
        self._take = take
        self._perception.start()
        self.engine_process.start()

    def ask_to_stop(self) -> None:
        for child in self._all:
            child.ask_to_stop()

    def stop(self) -> None:
        self.ask_to_stop()
        for child in self._all:
            child.stop()

    def statuses(self) -> list[ChildStatus]:
        return [
            status.model_copy(update={"is_starved": True}) if self._stalls.is_starved(status.name) else status
            for status in (child.status for child in self._all)
        ]

    def has_cameras(self) -> bool:
        try:
            return any(not camera.is_folder for camera in self._roster.cameras())
        except CameraConfigError as error:
            log.debug("Cannot tell whether there are cameras: %s", error)  # The recorder warns of it.
            return False

    def preview(self, camera: str) -> bytes | None:
        """The camera's newest picture as a JPEG, with its privacy masks."""
        try:
            picture = self._perception.call(PerceptionProcess.preview, camera_key(camera))
        except CallFailed as error:
            log.info("There is no live picture of %s: %s", camera, error)
            return None
        return picture.jpeg if picture else None

    def detector(self) -> DetectorProxy:
        return DetectorProxy(self._perception)

    def restart_stalled(self) -> None:
        running = {child.status.name: sample for child in self._all if (sample := child.sample())}
        stalled = self._stalls.find_hung(
            ChildrenSample(self.has_cameras(), self.engine_process.has_pending_calls, running)
        )
        for child in self._all:
            if child.status.name in stalled:
                child.kill("stopped making progress")

    def _hear(self, report: CameraReport) -> None:
        self._stalls.on_report(report)
        if self._take:
            self._take(report)
