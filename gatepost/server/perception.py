"""The perception process, which holds the detector that every live camera shares."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from camera.types import Snapshot
from gatepost.models import ModelRegistry
from gatepost.server.child import SendReport
from gatepost.server.supervisor import CallFailed, Supervisor
from gatepost.settings import Settings, SettingsStore

if TYPE_CHECKING:
    from camera.detection import Detection
    from camera.snapshots import Rgb


class PerceptionProcess:
    def __init__(
        self, make_models: type[ModelRegistry], settings: Settings, feed: Path, report: SendReport
    ) -> None:
        from camera.live.service import PerceptionService

        models, store = make_models(settings), SettingsStore(settings)
        self._perception = PerceptionService(
            settings.data,
            feed,
            partial(models.detector, settings.detector),
            models.crop_classifier(),
            report,
            get_decode_share=lambda: store.current.decode_share,
        )

    def run(self, stop: threading.Event) -> None:
        self._perception.run(stop)

    def progress(self) -> int:
        return self._perception.progress

    def preview(self, key: str) -> Snapshot | None:
        return self._perception.preview(key)

    def sure_score(self) -> float:
        return self._perception.acquire_detector().sure_score

    def detect(self, rgb: Rgb) -> list[Detection]:
        return self._perception.acquire_detector().detect(rgb)


class DetectorProxy:
    """Lets the server use the perception process's detector. The memory plan has room for only one."""

    def __init__(self, process: Supervisor[PerceptionProcess]) -> None:
        self._process = process

    @cached_property
    def sure_score(self) -> float:
        with _as_detector_error():
            return self._process.call(PerceptionProcess.sure_score)

    def detect(self, rgb: Rgb) -> list[Detection]:
        with _as_detector_error():
            return self._process.call(PerceptionProcess.detect, rgb)


@contextmanager
def _as_detector_error() -> Iterator[None]:
    from camera.detection import DetectorError  # Slow to import, and the recorder is started first.

    try:
        yield
    except CallFailed as error:
        raise DetectorError(str(error)) from error
