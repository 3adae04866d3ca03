"""The server's three child processes: the recorder, perception and the engine."""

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
from gatepost.instance import ChildStatus
from gatepost.server.child import SendReport
from gatepost.server.engine import ChatProxy, EngineProcess, EngineProxy
from gatepost.server.perception import DetectorProxy, PerceptionProcess
from gatepost.server.recorder import RecorderProcess
from gatepost.server.supervisor import CallFailed, RestartPolicy, Supervisor
from gatepost.server.watchdog import Watchdog
from gatepost.settings import Settings

RECORDER_POLICY = RestartPolicy(timeout_s=15, max_pause_s=5)

log = logging.getLogger(__name__)


class ProcessGroup:
    def __init__(self, settings: Settings, feed: Path) -> None:
        self.feed = feed
        self._cameras = CameraRegistry(settings.data)
        self._watchdog = Watchdog()
        self._store_report: SendReport | None = None
        recorder = partial(RecorderProcess, settings.data, feed)
        perception = partial(PerceptionProcess, models.ModelRegistry, settings, feed)
        engine = partial(EngineProcess, models.ModelRegistry, settings)
        self.recorder = Supervisor("recorder", recorder, self._on_report, RECORDER_POLICY)
        self._perception = Supervisor("perception", perception, self._on_report, RestartPolicy())
        self.engine_process = Supervisor("engine", engine, self._on_report, RestartPolicy())
        self._all: list[Supervisor[Any]] = [self.recorder, self._perception, self.engine_process]
        self.engine = EngineProxy(self.engine_process)
        self.chats = ChatProxy(self.engine_process)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Starts the recorder, which needs no store, and stops all the children afterwards.

        Its reports are dropped until `start_analysis`. Nothing is lost, since each has the whole state.
        """
        self.recorder.start()
        try:
            yield
        finally:
            self.stop()

    def start_analysis(self, store_report: SendReport) -> None:
        """Starts perception and the engine, once the store is open."""
        self._store_report = store_report
        self._perception.start()
        self.engine_process.start()

    def stop(self) -> None:
        for child in self._all:
            child.ask_to_stop()
        for child in self._all:
            child.stop()

    def statuses(self) -> list[ChildStatus]:
        return [
            status.model_copy(update={"is_starved": True})
            if self._watchdog.is_starved(status.name)
            else status
            for status in (child.status for child in self._all)
        ]

    def has_cameras(self) -> bool:
        try:
            return any(not camera.is_folder for camera in self._cameras.cameras())
        except CameraConfigError as error:
            log.debug("Cannot tell whether there are cameras: %s", error)  # The recorder warns of it.
            return False

    def preview(self, camera: str) -> bytes | None:
        """Returns the camera's latest frame as a JPEG, with its privacy masks applied."""
        try:
            snapshot = self._perception.call(PerceptionProcess.preview, camera_key(camera))
        except CallFailed as error:
            log.info("There is no live image of %s: %s", camera, error)
            return None
        return snapshot.jpeg if snapshot else None

    def detector(self) -> DetectorProxy:
        return DetectorProxy(self._perception)

    def restart_hung(self) -> None:
        running = {child.status.name: sample for child in self._all if (sample := child.sample())}
        hung = self._watchdog.find_hung(
            running, has_cameras=self.has_cameras(), engine_has_calls=self.engine_process.has_pending_calls
        )
        for child in self._all:
            if child.status.name in hung:
                child.kill("stopped making progress")

    def _on_report(self, report: CameraReport) -> None:
        self._watchdog.on_report(report)
        if self._store_report:
            self._store_report(report)
