"""One handler for each kind of question."""

from collections.abc import Sequence
from datetime import timedelta

from agent.ask.result import QueryResult, QueryScope
from agent.language.vocabulary import length
from agent.schemas import CameraStatus, Figure

_STATES = {
    "watching": "is being watched",
    "offline": "is offline",
    "frozen": "has a frozen picture",
    "covered": "is covered",
    "not_analysed": "is online, but is not being analysed",
    "down": "is not being watched, since Gatepost is not running",
}


def _outages(scope: QueryScope) -> QueryResult:
    """Time before a camera was added, or whose events have expired, is a gap but no outage."""
    faults = [hole for hole in scope.coverage.gaps if hole.reason not in ("not_watched", "expired")]
    if not faults:
        if not scope.coverage.any_analysed:
            return QueryResult(f"I cannot say: nothing was watched{scope}.", 0)
        return QueryResult(
            f"There was no outage{scope}{', in what was watched' * scope.is_partial}.", 0, seconds=0
        )
    total = sum((hole.span.end - hole.span.start for hole in faults), timedelta())
    counted = "was 1 outage" if len(faults) == 1 else f"were {len(faults):,} outages"
    names = dict.fromkeys(hole.camera for hole in faults)
    figures = [Figure(label=name, count=sum(hole.camera == name for hole in faults)) for name in names]
    text = f"There {counted}{scope}, for {length(total)} in all."
    return QueryResult(text, len(faults), figures=figures, seconds=total.total_seconds())


def _describe_cameras(cameras: Sequence[CameraStatus]) -> str:
    def line(camera: CameraStatus) -> str:
        recording = (
            ""
            if not camera.online
            else ", and is recording"
            if camera.recording
            else ", but is not recording"
        )
        return " ".join([f"{camera.name} {_STATES[camera.state]}{recording}.", *camera.faults])

    return "\n".join(map(line, cameras))
