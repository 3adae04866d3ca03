"""The recorder's process."""

import threading
from pathlib import Path

from gatepost.serving.child import SendReport
from gatepost.serving.locks import holding

LOCK_NAME = "recorder.lock"


class RecorderWork:
    def __init__(self, data: Path, feed: Path, report: SendReport) -> None:
        self._data = data
        self._feed = feed
        self._report = report

    def run(self, stop: threading.Event) -> None:
        from camera.recording.recorder import Recorder

        # The recorder of a serve that was just killed may still be closing its files.
        with holding(self._data / LOCK_NAME, give_up=stop.is_set) as is_held:
            if is_held:
                Recorder(self._data, self._feed, self._report).run(stop)
