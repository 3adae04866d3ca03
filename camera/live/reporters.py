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
"""How often an open event is reported."""
HURRIED_STEP_S = 0.15
"""A camera that is behind is analysed at five or six frames a second. At two, a walker is lost."""

LATE = "analysis is running late, because this machine cannot keep up"
SKIPPING = "some video is not analysed, because this machine cannot keep up"
OVERLOADED_AFTER_S = 30.0
"""Less late video than this is a passing delay, and is not reported as an overload."""
RECOVERED_AFTER_S = 60.0
"""An overload is over once the camera has kept up for this long, so that the warning does not flicker."""


class EventReporter:
    """Runs frames through the pipeline, and reports the open event and then the finished one."""

    def __init__(self, key: str, pipeline: CameraPipeline, report: Callable[[EventReport], None]) -> None:
        self._key, self._pipeline, self._report = key, pipeline, report
        self._open: DetectedEvent | None = None
        self._reported_s = self._processed_s = -math.inf

    @property
    def is_open(self) -> bool:
        return self._open is not None

    @property
    def is_busy(self) -> bool:
        return self._open is not None or self._pipeline.is_tracking

    def process(self, frame: Frame, is_hurried: bool) -> None:
        if frame.at_s - self._processed_s <= (HURRIED_STEP_S if is_hurried else 0):
            return
        self._processed_s = frame.at_s
        self._close(self._pipeline.process(frame))
        if self._open is None or frame.at_s - self._reported_s >= UPDATE_S:
            if ongoing := self._pipeline.open_event():
                self._open, self._reported_s = ongoing, frame.at_s
                self._report(EventReport(self._key, ongoing, is_final=False))
            else:
                self.abandon()

    def repeat(self) -> None:
        """Reports the open event again, as it stands."""
        if self._open:
            self._report(EventReport(self._key, self._open, is_final=False))

    def finish(self) -> None:
        self._close(self._pipeline.finish())
        self.abandon()

    def abandon(self) -> None:
        """Closes the open event as it was last reported. A reported event is never withdrawn."""
        self._close([self._open] if self._open else [])

    def _close(self, events: list[DetectedEvent]) -> None:
        for event in events:
            self._open = None
            self._report(EventReport(self._key, event, is_final=True))


class CoverageReporter:
    """Reports which periods of one camera's video were analysed.

    Only the camera's thread may call it, except for `analysed` and `skipped`.
    """

    def __init__(self, key: str, report: Callable[[AnalysisReport], None]) -> None:
        self._key, self._report = key, report
        self._last: AnalysisReport | None = None
        self._unsent: AnalysisReport | None = None
        self._since_s: float | None = None
        self._late_s = 0.0
        self._on_time_s = self._since_skip_s = math.inf
        """How much video has arrived since any was late, and since any was skipped."""

    def count(self, video_s: float, is_late: bool) -> None:
        """Records that `video_s` more video has arrived, and whether it is analysed late."""
        self._since_skip_s += video_s
        if is_late:
            self._late_s, self._on_time_s = self._late_s + video_s, 0.0
        else:
            self._on_time_s += video_s
            if self._on_time_s > RECOVERED_AFTER_S:
                self._late_s = 0.0

    def checked(
        self, check: FrameCheck, at_s: float, decoding: Literal["all", "keyframes"], note: str | None
    ) -> None:
        """Reports the time up to a check as analysed."""
        since_s = self._begin(at_s)
        if self._last is None or self._last.state != check.state:
            since_s = min(since_s, check.since_s)
        self._send(AnalysisReport(self._key, since_s, at_s, check.state, decoding, note))

    def missed(self, at_s: float, why: str) -> None:
        """Reports the time up to `at_s` as not analysed."""
        self._send(AnalysisReport(self._key, self._begin(at_s), at_s, "unanalysed", "keyframes", why))

    def checked_until(self, at_s: float) -> None:
        """Reports the time from the last check to `at_s`, where live analysis stops."""
        if (last := self._unsent or self._last) and self._since_s is not None and self._since_s < at_s:
            self._report(replace(last, since_s=self._since_s, until_s=at_s))
            self._since_s, self._unsent = at_s, None

    def queued(self, at_s: float) -> None:
        """Reports the camera's state but no period, because the time up to `at_s` waits in the backlog."""
        if self._unsent:
            self._report(self._unsent)
        self._since_s, self._unsent = at_s, None
        if (
            self._last
            and self._last.error in (LATE, SKIPPING)
            and 0 <= at_s - self._last.until_s < HEARTBEAT_S
        ):
            return
        report = AnalysisReport(self._key, at_s, at_s, "clear", "keyframes", LATE, self._is_overloaded())
        if self._since_skip_s < RECOVERED_AFTER_S:
            report = replace(report, state="unanalysed", error=SKIPPING)
        self._last = report
        self._report(report)

    def analysed(self, since_s: float, until_s: float) -> None:
        self._send_late(AnalysisReport(self._key, since_s, until_s, "clear", "all", LATE))

    def skipped(self, since_s: float, until_s: float) -> None:
        self._since_skip_s = 0.0
        self._send_late(AnalysisReport(self._key, since_s, until_s, "unanalysed", "keyframes", SKIPPING))

    def resume(self, since_s: float) -> None:
        """Notes that the time from `since_s`, which was queued, will be analysed live after all."""
        self._since_s = since_s

    def interrupt(self) -> None:
        """Reports what has been analysed so far. The next report will not cover the time in between."""
        if self._unsent:
            self._report(self._unsent)
        self._since_s = self._last = self._unsent = None

    def _is_overloaded(self) -> bool:
        return self._late_s >= OVERLOADED_AFTER_S or self._since_skip_s < RECOVERED_AFTER_S

    def _begin(self, at_s: float) -> float:
        if self._since_s is None:
            self._since_s = at_s
        return self._since_s

    def _send(self, report: AnalysisReport) -> None:
        last, report = self._last, replace(report, is_overloaded=self._is_overloaded())
        has_changed = last is None or (last.state, last.decoding) != (report.state, report.decoding)
        if report.until_s < report.since_s:
            return
        if has_changed or report.until_s - report.since_s >= 0.9 * HEARTBEAT_S:
            self._report(report)
            self._last, self._since_s, self._unsent = report, report.until_s, None
        else:
            self._unsent = report

    def _send_late(self, report: AnalysisReport) -> None:
        """Reports a past period, then repeats the current state, since the server shows the last report."""
        self._report(replace(report, is_overloaded=self._is_overloaded()))
        if last := self._last:
            self._report(replace(last, since_s=last.until_s))
