"""Gathers every part's problems into one report. Making the report never waits for a disk or a database."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import tzinfo

from agent.clock import Clock
from agent.errors import AgentError
from agent.health.problem import Component, Health, Level, Problem, Status, make_report, sentence
from agent.periodic import Periodic
from agent.results import CameraStatus

log = logging.getLogger(__name__)

Check = Callable[[], Iterable[Problem]]

REFRESH_S = 5.0
FRESH_WAIT_S = 3.0
HUNG_AFTER_S = 20.0
"""A slow check takes milliseconds, unless the disk or the database has stopped answering."""
TASK_FAILED = "_failed"
"""How the kind of a failing task's problem ends."""
SEE_THE_LOG = "Look in logs/gatepost.log in the data folder for the cause, then restart Gatepost."


class HealthMonitor:
    """A quick check reads only memory, and runs for each report.

    A slow check may read the store or a disk. While `running`, slow checks run in a thread, and a report
    has their latest results. Otherwise they too run for each report.
    """

    def __init__(self, zone: tzinfo, clock: Clock) -> None:
        self._zone, self._clock = zone, clock
        self._read_cameras: Callable[[], Sequence[CameraStatus]] = list
        self._cameras: Sequence[CameraStatus] = []
        self._quick: dict[str, Check] = {"cameras' state": self._note_cameras}
        self._slow: dict[str, Check] = {}
        self._tasks: dict[str, tuple[Periodic, Component, Level]] = {}
        self._results: dict[str, list[Problem]] = {}
        self._failures: dict[str, str] = {}
        self._under_way: tuple[str, float] | None = None
        self._refreshing: Periodic | None = None
        self._refreshed, self._refresh_began_s = threading.Condition(), -math.inf
        self.last_status: Status = "ok"
        """That of the latest report. `serve` makes one every few seconds."""

    def set_check(self, name: str, check: Check, *, is_slow: bool) -> None:
        """Adds a check, in place of any other of that name."""
        for table in (self._quick, self._slow, self._results, self._failures):
            table.pop(name, None)
        (self._slow if is_slow else self._quick)[name] = check
        self._wake()

    def set_cameras(self, read: Callable[[], Sequence[CameraStatus]]) -> None:
        self._read_cameras = read

    def watch_task(self, task: Periodic, component: Component, level: Level) -> None:
        """Reports a problem for as long as the task's rounds fail."""
        self._tasks[task.name] = (task, component, level)

    def _wake(self) -> None:
        if self._refreshing:
            self._refreshing.wake()

    @contextmanager
    def running(self) -> Iterator[None]:
        self._refreshing = Periodic("checking health", self.refresh, REFRESH_S, may_be_left=True)
        try:
            with self._refreshing.running(threading.Event()):
                yield
        finally:
            self._refreshing = None

    def refresh(self) -> None:
        began_s = time.monotonic()
        for name, check in list(self._slow.items()):
            self._under_way = (name, time.monotonic())
            self._run(name, check)
        self._under_way = None
        with self._refreshed:
            self._refresh_began_s = began_s
            self._refreshed.notify_all()

    def fresh_report(self) -> Health:
        """For an owner who has just mended something. It waits a moment for the slow checks to run again."""
        if self._refreshing:
            asked_s = time.monotonic()
            self._wake()
            with self._refreshed:
                self._refreshed.wait_for(lambda: self._refresh_began_s >= asked_s, FRESH_WAIT_S)
        return self.report()

    def report(self) -> Health:
        if self._refreshing is None:
            self.refresh()
        for name, check in list(self._quick.items()):
            self._run(name, check)
        names = [*self._quick, *self._slow]
        problems = [problem for name in names for problem in self._results.get(name, ())]
        problems += self._hung_check()
        # Without a disk or a database much else fails too, and saying so would only bury the cause.
        if any(each.level == "error" and each.component == "disk" for each in problems):
            problems = [each for each in problems if not (each.component == "recording" and each.camera)]
        elif not any(each.level == "error" and each.component == "store" for each in problems):
            problems += [*self._failed_tasks(), *self._failed_checks()]
        report = make_report(problems, self._cameras, self._clock().astimezone(self._zone))
        self.last_status = report.status
        return report

    def _note_cameras(self) -> list[Problem]:
        self._cameras = self._read_cameras()
        return []

    def _run(self, name: str, check: Check) -> None:
        """A check that fails keeps its last results, since nothing shows that they are mended."""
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
        if (under_way := self._under_way) and time.monotonic() - under_way[1] > HUNG_AFTER_S:
            yield Problem(
                component="store",
                kind="not_answering",
                level="error",
                summary="The disk or the database is not answering",
                detail=f"A check of the {under_way[0]} has not finished.",
                remedy="Check the disk's cable, the network share or the database server.",
            )

    def _failed_tasks(self) -> Iterator[Problem]:
        for task, component, level in list(self._tasks.values()):
            if failure := task.failure:
                yield Problem(
                    component=component,
                    kind=task.name.replace(" ", "_") + TASK_FAILED,
                    level=level,
                    summary=f"{task.name.capitalize()} has stopped",
                    detail=sentence(failure),
                    remedy=SEE_THE_LOG,
                )

    def _failed_checks(self) -> Iterator[Problem]:
        if failures := dict(self._failures):
            yield Problem(
                component="service",
                kind="check_failed",
                level="warning",
                summary=f"Gatepost cannot check the {', '.join(failures)}",
                detail=" ".join(map(sentence, dict.fromkeys(failures.values()))),
                remedy=SEE_THE_LOG,
            )
