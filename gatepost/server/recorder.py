"""The recorder process. It has its own module so that it imports no models and starts quickly."""

from __future__ import annotations

import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from common.locks import file_lock
from gatepost.server.child import SendReport

if TYPE_CHECKING:
    from camera.sources.jpeg import Jpeg


LOCK_NAME = "recorder.lock"


class RecorderProcess:
    def __init__(self, data: Path, feed: Path, report: SendReport) -> None:
        self._data = data
        self._feed = feed
        self._report = report
        self._push_frame: Callable[[str, Jpeg], None] | None = None

    def push_frame(self, key: str, frame: Jpeg) -> None:
        """Passes on a frame from a phone that is used as a camera."""
        if self._push_frame:
            self._push_frame(key, frame)

    def run(self, stop: threading.Event) -> None:
        from camera.recording.recorder import Recorder

        # The recorder of a serve that was just killed may still be closing its files.
        try:
            lock = file_lock(self._data / LOCK_NAME).acquire(cancel_check=stop.is_set)
        except TimeoutError:
            return
        with lock:
            recorder = Recorder(self._data, self._feed, self._report)
            self._push_frame = recorder.phones.submit
            recorder.run(stop)
