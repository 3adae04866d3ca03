"""Health problems, the report that lists them, and the monitor that runs the checks.

Building a report never waits for a disk or a database.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Literal, get_args

from pydantic import Field

from agent.errors import AgentError
from agent.periodic import WorkerLoop
from agent.schemas import CameraStatus, Result, Timestamp
from agent.times import Clock, ZoneSource
from common.text import as_sentence, format_count

log = logging.getLogger(__name__)

HealthComponent = Literal[
    "service", "cameras", "recording", "disk", "store", "clock", "models", "backlog", "destinations"
]
ProblemLevel = Literal["error", "warning", "notice"]
HealthStatus = Literal["ok", "warning", "error"]

STARTING = "starting"
"""The `Problem.kind` of a camera that has not yet had time to connect and be analysed."""

REFRESH_EVERY_S = 5.0
FRESH_WAIT_S = 3.0
HUNG_AFTER_S = 20.0
"""A slow check takes milliseconds, unless the disk or the database has stopped answering."""
TASK_FAILED = "_failed"
"""The suffix of `Problem.kind` for a failing worker loop."""
SEE_THE_LOG = "Look in logs/gatepost.log in the data folder for the cause, then restart Gatepost."


class Problem(Result):
    component: HealthComponent
    kind: str = Field(description="A stable name for the cause, such as `disk_full`.")
    level: ProblemLevel = Field(
        description="An error stops recording, watching or alerts. A warning needs the owner soon. "
        "Both are sent to the destinations. A notice is only shown."
    )
    summary: str = Field(description="What is wrong, in a few words, with no full stop.")
    detail: str = Field(default="", description="The cause and the figures, in whole sentences.")
    remedy: str = Field(default="", description="What to do, in whole sentences.")
    camera: str | None = None


class HealthReport(Result):
    status: HealthStatus = Field(description="The level of the worst problem. Notices leave it `ok`.")
    summary: str = Field(description="One line: that all is well, or what is wrong and what to do.")
    problems: list[Problem] = Field(description="The worst first.")
    cameras: list[CameraStatus]
    checked_at: Timestamp


def make_report(problems: Iterable[Problem], cameras: Sequence[CameraStatus], now: datetime) -> HealthReport:
    """Sorts the problems, worst first, and summarises them in one line."""
    levels, components = get_args(ProblemLevel), get_args(HealthComponent)
    # If two checks find the same problem, the first is kept.
    distinct: dict[object, Problem] = {}
    for problem in problems:
        distinct.setdefault((problem.kind, problem.summary), problem)
    # A system-wide problem comes before the problems of single cameras, which it may have caused.
    ordered = sorted(
        distinct.values(),
        key=lambda each: (
            levels.index(each.level),
            each.camera is not None,
            components.index(each.component),
        ),
    )
    worst = ordered[0].level if ordered else "notice"
    return HealthReport(
        status="ok" if worst == "notice" else worst,
        summary=_summary(ordered, len(cameras)),
        problems=ordered,
        cameras=list(cameras),
        checked_at=now,
    )


def _summary(ordered: Sequence[Problem], num_cameras: int) -> str:
    serious = [each for each in ordered if each.level != "notice"]
    if not serious:
        starting = [each.camera for each in ordered if each.kind == STARTING]
        if starting:
            return f"{starting[0]} is starting." if len(starting) == 1 else "The cameras are starting."
        return "All is well."
    first = serious[0]
    headline, remedy, num_others = first.summary, first.remedy, len(serious) - 1
    offline = [each for each in serious if each.camera and each.kind == "offline"]
    if first in offline and len(offline) == num_cameras > 1:
        headline, num_others = f"All {num_cameras} cameras are offline", len(serious) - num_cameras
        remedy = "Check this machine's network, and the switch or router that the cameras use."
    sentences = [f"{headline}.", remedy]
    if num_others:
        verb = "is" if num_others == 1 else "are"
        sentences.append(f"There {verb} {format_count(num_others, 'more problem')}.")
    return " ".join(filter(None, sentences))


HealthCheck = Callable[[], Iterable[Problem]]


class HealthMonitor:
    """Holds the health checks, and builds reports from their results.

    A quick check reads only memory, and runs for each report. A slow check may read the database or a disk.
    While the monitor is `running`, slow checks run in a thread and a report has their latest results.
    Otherwise they also run for each report.
    """

    def __init__(self, get_zone: ZoneSource, clock: Clock) -> None:
        self._get_zone, self._clock = get_zone, clock
        self._read_cameras: Callable[[], Sequence[CameraStatus]] = list
        self._cameras: Sequence[CameraStatus] = []
        self._quick: dict[str, HealthCheck] = {"cameras' state": self._update_cameras}
        self._slow: dict[str, HealthCheck] = {}
        self._loops: dict[str, tuple[WorkerLoop, HealthComponent, ProblemLevel]] = {}
        self._results: dict[str, list[Problem]] = {}
        self._failures: dict[str, str] = {}
        self._current_check: tuple[str, float] | None = None
        self._refreshing: WorkerLoop | None = None
        self._refreshed, self._refresh_began_s = threading.Condition(), -math.inf
        self.last_status: HealthStatus = "ok"
        """The status of the latest report. `serve` makes one every few seconds."""

    def set_check(self, name: str, check: HealthCheck, *, is_slow: bool) -> None:
        """Adds a check, replacing any other of that name."""
        for table in (self._quick, self._slow, self._results, self._failures):
            table.pop(name, None)
        (self._slow if is_slow else self._quick)[name] = check
        self._wake()

    def set_cameras(self, read: Callable[[], Sequence[CameraStatus]]) -> None:
        self._read_cameras = read

    def watch_loop(self, loop: WorkerLoop, component: HealthComponent, level: ProblemLevel) -> None:
        """Reports a problem for as long as the loop fails."""
        self._loops[loop.name] = (loop, component, level)

    def _wake(self) -> None:
        if self._refreshing:
            self._refreshing.wake()

    @contextmanager
    def running(self) -> Iterator[None]:
        self._refreshing = WorkerLoop("checking health", self.refresh, REFRESH_EVERY_S, abandon_on_stop=True)
        try:
            with self._refreshing.running(threading.Event()):
                yield
        finally:
            self._refreshing = None

    def refresh(self) -> None:
        """Runs the slow checks."""
        began_s = time.monotonic()
        for name, check in list(self._slow.items()):
            self._current_check = (name, time.monotonic())
            self._run(name, check)
        self._current_check = None
        with self._refreshed:
            self._refresh_began_s = began_s
            self._refreshed.notify_all()

    def fresh_report(self) -> HealthReport:
        """Returns a report after waiting briefly for the slow checks to run again."""
        if self._refreshing:
            asked_s = time.monotonic()
            self._wake()
            with self._refreshed:
                self._refreshed.wait_for(lambda: self._refresh_began_s >= asked_s, FRESH_WAIT_S)
        return self.report()

    def report(self) -> HealthReport:
        if self._refreshing is None:
            self.refresh()
        for name, check in list(self._quick.items()):
            self._run(name, check)
        names = [*self._quick, *self._slow]
        problems = [problem for name in names for problem in self._results.get(name, ())]
        problems += self._hung_check()
        # A disk or database error causes many other failures. Listing them would hide the cause.
        if any(each.kind == "disk_missing" for each in problems):
            problems = [each for each in problems if each.kind != "files_missing"]
        if any(each.level == "error" and each.component == "disk" for each in problems):
            problems = [each for each in problems if not (each.component == "recording" and each.camera)]
        elif not any(each.level == "error" and each.component == "store" for each in problems):
            # A failure adds nothing if its cause, such as a damaged file, is already listed.
            causes = {each.detail for each in problems}
            failures = [*self._failed_loops(), *self._failed_checks()]
            problems += [each for each in failures if each.detail not in causes]
        report = make_report(problems, self._cameras, self._clock().astimezone(self._get_zone()))
        self.last_status = report.status
        return report

    def _update_cameras(self) -> list[Problem]:
        self._cameras = self._read_cameras()
        return []

    def _run(self, name: str, check: HealthCheck) -> None:
        """Runs one check. If it raises, its last results are kept, because they may still be true."""
        try:
            self._results[name] = list(check())
        except Exception as error:  # One broken check must not hide the others.
            if str(error) != self._failures.get(name):
                is_expected = isinstance(error, AgentError | OSError)
                log.warning("Cannot check the %s: %s", name, error, exc_info=not is_expected)
            self._failures[name] = str(error)
        else:
            self._failures.pop(name, None)

    def _hung_check(self) -> Iterator[Problem]:
        if (current := self._current_check) and time.monotonic() - current[1] > HUNG_AFTER_S:
            yield Problem(
                component="store",
                kind="not_answering",
                level="error",
                summary="The disk or the database is not answering",
                detail=f"A check of the {current[0]} has not finished.",
                remedy="Check the disk's cable, the network share or the database server.",
            )

    def _failed_loops(self) -> Iterator[Problem]:
        for loop, component, level in list(self._loops.values()):
            if failure := loop.failure:
                yield Problem(
                    component=component,
                    kind=loop.name.replace(" ", "_") + TASK_FAILED,
                    level=level,
                    summary=f"{loop.name.capitalize()} has stopped",
                    detail=as_sentence(failure),
                    remedy=SEE_THE_LOG,
                )

    def _failed_checks(self) -> Iterator[Problem]:
        if failures := dict(self._failures):
            yield Problem(
                component="service",
                kind="check_failed",
                level="warning",
                summary=f"Gatepost cannot check the {', '.join(failures)}",
                detail=" ".join(map(as_sentence, dict.fromkeys(failures.values()))),
                remedy=SEE_THE_LOG,
            )
