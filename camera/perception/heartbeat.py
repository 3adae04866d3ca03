"""Reports which stretches of one camera's time were really seen."""

from collections.abc import Callable
from typing import Literal

from camera.live.reports import HEARTBEAT_S, SightReport
from camera.perception.sentry import Finding


class Heartbeat:
    def __init__(self, key: str, report: Callable[[SightReport], None]) -> None:
        self._key, self._report = key, report
        self._last: SightReport | None = None
        self._unsent: SightReport | None = None
        self._since_s: float | None = None

    def saw(
        self, finding: Finding, at_s: float, decoding: Literal["all", "keyframes"], note: str | None
    ) -> None:
        since_s = self._begin(at_s)
        if self._last is None or self._last.sight != finding.sight:
            since_s = min(since_s, finding.since_s)
        self._send(SightReport(self._key, since_s, at_s, finding.sight, decoding, note))

    def missed(self, at_s: float, why: str) -> None:
        self._send(SightReport(self._key, self._begin(at_s), at_s, "unanalysed", "keyframes", why))

    def interrupt(self) -> None:
        """Reports what has been seen so far. The next report will not claim the time since."""
        if self._unsent:
            self._report(self._unsent)
        self._since_s = self._last = self._unsent = None

    def _begin(self, at_s: float) -> float:
        if self._since_s is None:
            self._since_s = at_s
        return self._since_s

    def _send(self, report: SightReport) -> None:
        last = self._last
        is_news = last is None or (last.sight, last.decoding) != (report.sight, report.decoding)
        if report.until_s < report.since_s:
            return
        if is_news or report.until_s - report.since_s >= 0.9 * HEARTBEAT_S:
            self._report(report)
            self._last, self._since_s, self._unsent = report, report.until_s, None
        else:
            self._unsent = report
