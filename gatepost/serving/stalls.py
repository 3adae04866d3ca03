"""Notices a child that still answers its parent, but has stopped doing its work."""

from collections import Counter
from dataclasses import dataclass

from camera.live.reports import LinkReport, Report, SightReport

LOOK_EVERY_S = 5.0
RECORDER_LOOKS = 6
ENGINE_LOOKS = 60
LEAST_ENGINE_CPU_S = 0.5
UNANSWERED_HEARTBEATS = 60


@dataclass(frozen=True, slots=True)
class Look:
    has_cameras: bool
    is_engine_asked: bool
    engine_cpu_s: float


class Stalls:
    """Counts looks and heartbeats, not seconds, so that a host waking from sleep blames nobody."""

    def __init__(self) -> None:
        self._looks_without_link = 0
        self._looks_without_work = 0
        self._engine_cpu_s = 0.0
        self._unanswered: Counter[str] = Counter()

    def hear(self, report: Report) -> None:
        if isinstance(report, LinkReport):
            self._looks_without_link = 0
            self._unanswered[report.camera] = self._unanswered[report.camera] + 1 if report.is_online else 0
        elif isinstance(report, SightReport):
            self._unanswered = Counter()

    def find(self, look: Look) -> list[str]:
        """The names of the children to restart. Call it every `LOOK_EVERY_S`."""
        self._looks_without_link = self._looks_without_link + 1 if look.has_cameras else 0
        self._looks_without_work += 1
        if not look.is_engine_asked or abs(look.engine_cpu_s - self._engine_cpu_s) >= LEAST_ENGINE_CPU_S:
            self._looks_without_work, self._engine_cpu_s = 0, look.engine_cpu_s
        stalled = []
        if self._looks_without_link > RECORDER_LOOKS:
            self._looks_without_link = 0
            stalled.append("recorder")
        if max(self._unanswered.copy().values(), default=0) > UNANSWERED_HEARTBEATS:
            self._unanswered = Counter()
            stalled.append("perception")
        if self._looks_without_work > ENGINE_LOOKS:
            self._looks_without_work = 0
            stalled.append("engine")
        return stalled
