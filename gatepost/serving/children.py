"""The server's three children, and where their reports go."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from camera.live.reports import Report
from camera.live.roster import Roster, RosterError
from camera.names import camera_key
from gatepost import models
from gatepost.requests.processes import ChildStatus
from gatepost.serving.child import SendReport
from gatepost.serving.engine import EngineWork, RelayedEngine
from gatepost.serving.perception import PerceptionWork, RelayedDetector
from gatepost.serving.recorder import RecorderWork
from gatepost.serving.stalls import Look, Stalls
from gatepost.serving.supervisor import CallFailed, Patience, Supervisor
from gatepost.settings import Settings
from gatepost.sharing.relay import RelayedGuests

RECORDER_PATIENCE = Patience(silence_s=15, longest_pause_s=5)

log = logging.getLogger(__name__)


class Children:
    def __init__(self, settings: Settings, feed: Path) -> None:
        self.feed = feed
        self._roster = Roster(settings.data)
        self._stalls = Stalls()
        self._take: SendReport | None = None
        recorder = partial(RecorderWork, settings.data, feed)
        perception = partial(PerceptionWork, models.Models, settings, feed)
        engine = partial(EngineWork, models.Models, settings)
        self.recorder = Supervisor("recorder", recorder, self._hear, RECORDER_PATIENCE)
        self._perception = Supervisor("perception", perception, self._hear, Patience())
        self.engine_process = Supervisor("engine", engine, self._hear, Patience())
        self._all: list[Supervisor[Any]] = [self.recorder, self._perception, self.engine_process]
        self.engine = RelayedEngine(self.engine_process)
        self.guests = RelayedGuests(self.engine_process)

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
        except RosterError as error:
            log.debug("Cannot tell whether there are cameras: %s", error)  # The recorder warns of it.
            return False

    def preview(self, camera: str) -> bytes | None:
        """The camera's newest picture as a JPEG, with its privacy masks."""
        try:
            picture = self._perception.call(PerceptionWork.preview, camera_key(camera))
        except CallFailed as error:
            log.info("There is no live picture of %s: %s", camera, error)
            return None
        return picture.jpeg if picture else None

    def detector(self) -> RelayedDetector:
        return RelayedDetector(self._perception)

    def restart_stalled(self) -> None:
        running = {child.status.name: sample for child in self._all if (sample := child.sample())}
        stalled = self._stalls.find(Look(self.has_cameras(), self.engine_process.is_asked, running))
        for child in self._all:
            if child.status.name in stalled:
                child.kill("stopped making progress")

    def _hear(self, report: Report) -> None:
        self._stalls.hear(report)
        if self._take:
            self._take(report)
