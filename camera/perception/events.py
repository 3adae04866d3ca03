"""Turns one camera's frames into reports of its open event, and then of its finished one."""

import math
from collections.abc import Callable

from camera.activity import Activity
from camera.live.reports import ActivityReport
from camera.video import Frame
from camera.watcher import Watcher

UPDATE_S = 5.0
HURRIED_STEP_S = 0.15
"""A camera that is short of time is watched at five or six frames a second. At two, a walker is lost."""


class EventReporter:
    def __init__(self, key: str, watcher: Watcher, report: Callable[[ActivityReport], None]) -> None:
        self._key, self._watcher, self._report = key, watcher, report
        self._open: Activity | None = None
        self._reported_s = self._seen_s = -math.inf

    @property
    def is_open(self) -> bool:
        return self._open is not None

    @property
    def is_busy(self) -> bool:
        return self._open is not None or self._watcher.is_following

    def see(self, frame: Frame, is_hurried: bool) -> None:
        if frame.at_s - self._seen_s <= (HURRIED_STEP_S if is_hurried else 0):
            return
        self._seen_s = frame.at_s
        self._close(self._watcher.see(frame))
        if self._open is None or frame.at_s - self._reported_s >= UPDATE_S:
            if ongoing := self._watcher.ongoing():
                self._open, self._reported_s = ongoing, frame.at_s
                self._report(ActivityReport(self._key, ongoing, is_final=False))
            else:
                self.abandon()

    def repeat(self) -> None:
        """Reports the open event again, as it stands."""
        if self._open:
            self._report(ActivityReport(self._key, self._open, is_final=False))

    def finish(self) -> None:
        self._close(self._watcher.finish())
        self.abandon()

    def abandon(self) -> None:
        """Closes the open event as it was last reported. Once stored, an event is never taken back."""
        self._close([self._open] if self._open else [])

    def _close(self, activities: list[Activity]) -> None:
        for activity in activities:
            self._open = None
            self._report(ActivityReport(self._key, activity, is_final=True))
