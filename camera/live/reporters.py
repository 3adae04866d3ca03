"""Reports one camera's events, and the time that was analysed, to the server."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from camera.live.checks import FrameCheck
from camera.pipeline import CameraPipeline
from camera.types import HEARTBEAT_S, AnalysisReport, DetectedEvent, EventReport
from camera.video import Frame

UPDATE_S = 5.0
HURRIED_STEP_S = 0.15
"""A camera that is short of time is watched at five or six frames a second. At two, a walker is lost."""

LATE = "analysis is running late, because this machine cannot keep up"
SKIPPING = "some video is not analysed, because this machine cannot keep up"
OVERLOADED_AFTER_S = 30.0
"""Less video than this analysed late is a passing delay, and not worth the owner's attention."""
RECOVERED_AFTER_S = 60.0
"""An overload is over once the camera has kept up for this long, so that the warning does not flicker."""

# MERGED
# Turns one camera's frames into reports of its open event, and then of its finished one.


class EventReporter:
    def __init__(self, key: str, watcher: CameraPipeline, report: Callable[[EventReport], None]) -> None:
        self._key, self._watcher, self._report = key, watcher, report
        self._open: DetectedEvent | None = None
        self._reported_s = self._seen_s = -math.inf

    @property
    def is_open(self) -> bool:
        return self._open is not None

    @property
    def is_busy(self) -> bool:
        return self._open is not None or self._watcher.is_tracking

    def see(self, frame: Frame, is_hurried: bool) -> None:
        if frame.at_s - self._seen_s <= (HURRIED_STEP_S if is_hurried else 0):
            return
        self._seen_s = frame.at_s
        self._close(self._watcher.process(frame))
        if self._open is None or frame.at_s - self._reported_s >= UPDATE_S:
            if ongoing := self._watcher.open_event():
                self._open, self._reported_s = ongoing, frame.at_s
                self._report(EventReport(self._key, ongoing, is_final=False))
            else:
                self.abandon()

    def repeat(self) -> None:
        """Reports the open event again, as it stands."""
        if self._open:
            self._report(EventReport(self._key, self._open, is_final=False))

    def finish(self) -> None:
        self._close(self._watcher.finish())
        self.abandon()

    def abandon(self) -> None:
        """Closes the open event as it was last reported. Once stored, an event is never taken back."""
        self._close([self._open] if self._open else [])

    def _close(self, activities: list[DetectedEvent]) -> None:
        for activity in activities:
            self._open = None
            self._report(EventReport(self._key, activity, is_final=True))


# MERGED
# Reports which stretches of one camera's time were really seen.


class CoverageReporter:
    """The camera's thread calls all of this. `analysed` and `skipped` may be called by any thread."""

    def __init__(self, key: str, report: Callable[[AnalysisReport], None]) -> None:
        self._key, self._report = key, report
        self._last: AnalysisReport | None = None
        self._unsent: AnalysisReport | None = None
        self._since_s: float | None = None
        self._late_s = 0.0
        self._on_time_s = self._unskipped_s = math.inf

    def count(self, video_s: float, is_late: bool) -> None:
        """Notes that so much more video has come, and whether it is analysed late."""
        self._unskipped_s += video_s
        if is_late:
            self._late_s, self._on_time_s = self._late_s + video_s, 0.0
        else:
            self._on_time_s += video_s
            if self._on_time_s > RECOVERED_AFTER_S:
                self._late_s = 0.0

    def saw(
        self, finding: FrameCheck, at_s: float, decoding: Literal["all", "keyframes"], note: str | None
    ) -> None:
        since_s = self._begin(at_s)
        if self._last is None or self._last.state != finding.sight:
            since_s = min(since_s, finding.since_s)
        self._send(AnalysisReport(self._key, since_s, at_s, finding.sight, decoding, note))

    def missed(self, at_s: float, why: str) -> None:
        self._send(AnalysisReport(self._key, self._begin(at_s), at_s, "unanalysed", "keyframes", why))

    def seen_until(self, at_s: float) -> None:
        """Live analysis stops here, a little after the last check. Reports the time in between."""
        if (last := self._unsent or self._last) and self._since_s is not None and self._since_s < at_s:
            self._report(replace(last, since_s=self._since_s, until_s=at_s))
            self._since_s, self._unsent = at_s, None

    def queued(self, at_s: float) -> None:
        """The time up to here waits to be analysed. Reports the camera's state, and claims no time."""
        if self._unsent:
            self._report(self._unsent)
        self._since_s, self._unsent = at_s, None
        if (
            self._last
            and self._last.error in (LATE, SKIPPING)
            and 0 <= at_s - self._last.until_s < HEARTBEAT_S
        ):
            return
        state = AnalysisReport(self._key, at_s, at_s, "clear", "keyframes", LATE, self._is_overloaded())
        if self._unskipped_s < RECOVERED_AFTER_S:
            state = replace(state, state="unanalysed", error=SKIPPING)
        self._last = state
        self._report(state)

    def analysed(self, since_s: float, until_s: float) -> None:
        self._send_late(AnalysisReport(self._key, since_s, until_s, "clear", "all", LATE))

    def skipped(self, since_s: float, until_s: float) -> None:
        self._unskipped_s = 0.0
        self._send_late(AnalysisReport(self._key, since_s, until_s, "unanalysed", "keyframes", SKIPPING))

    def resume(self, since_s: float) -> None:
        """The time from here on was queued, and is to be analysed live after all."""
        self._since_s = since_s

    def interrupt(self) -> None:
        """Reports what has been seen so far. The next report will not claim the time since."""
        if self._unsent:
            self._report(self._unsent)
        self._since_s = self._last = self._unsent = None

    def _is_overloaded(self) -> bool:
        return self._late_s >= OVERLOADED_AFTER_S or self._unskipped_s < RECOVERED_AFTER_S

    def _begin(self, at_s: float) -> float:
        if self._since_s is None:
            self._since_s = at_s
        return self._since_s

    def _send(self, report: AnalysisReport) -> None:
        last, report = self._last, replace(report, is_overloaded=self._is_overloaded())
        is_news = last is None or (last.state, last.decoding) != (report.state, report.decoding)
        if report.until_s < report.since_s:
            return
        if is_news or report.until_s - report.since_s >= 0.9 * HEARTBEAT_S:
            self._report(report)
            self._last, self._since_s, self._unsent = report, report.until_s, None
        else:
            self._unsent = report

    def _send_late(self, report: AnalysisReport) -> None:
        """The server takes the last report for the camera's state, so that state is repeated after it."""
        self._report(replace(report, is_overloaded=self._is_overloaded()))
        if last := self._last:
            self._report(replace(last, since_s=last.until_s))
