"""Lists, changes and runs schedules."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, tzinfo
from typing import Any

from pydantic import ValidationError
from sqlmodel import Session, col, delete, select

from agent.alerts.schemas import ScheduleRun, StoredSchedule
from agent.ask.visual import LiveVision
from agent.context import AppContext
from agent.db.alert_tables import RunRow, ScheduleRow
from agent.errors import AgentError, BadInput, NotFound
from agent.health.report import Problem, sentence
from agent.inference.requests import InferenceClient
from agent.language.rule import Schedule
from agent.notifications.outbox import enqueue
from agent.schedules import digest
from agent.schedules import jobs as housekeeping
from agent.schedules import jobs as review
from agent.schedules import jobs as standing
from agent.schedules.jobs import RunResult
from camera.detection import DetectorError
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

RUNS_KEPT = 50


def schedule_problems(schedules: Sequence[StoredSchedule]) -> Iterator[Problem]:
    """The owner is told of a failed backup, since nothing else would show it until it is needed."""
    for each in schedules:
        if each.enabled and each.runs and each.runs[0].failed:
            is_backup = each.schedule.job == "backup"
            yield Problem(
                component="store" if is_backup else "backlog",
                kind="backup_failed" if is_backup else "schedule_failed",
                level="warning" if is_backup else "notice",
                summary=f"The last run of “{each.text}” failed",
                detail=sentence(each.runs[0].summary),
                remedy=f"Mend that, then use Run now, or run: gatepost schedule run {each.id}",
            )


class ScheduleService:
    def __init__(self, ctx: AppContext, inference: InferenceClient, eyes: LiveVision) -> None:
        self._ctx, self._executor, self._eyes = ctx, inference, eyes
        self._running = defaultdict[int, threading.Lock](threading.Lock)
        self.free_space: Callable[[], None] | None = None
        """A round of retention, which only `serve` has the limits for."""

    def all(self, num_runs: int = 1) -> list[StoredSchedule]:
        with self._ctx.database.read() as session:
            return read_schedules(session, self._ctx.clock(), self._ctx.zone, num_runs)

    def change(self, key: int, *, enabled: bool | None = None, **changes: object) -> None:
        with self._ctx.database.write() as session:
            change_schedule(session, key, self._ctx.clock(), enabled, changes)

    def remove(self, key: int) -> None:
        with self._ctx.database.write() as session:
            session.delete(_schedule_row(session, key))

    def run_now(self, key: int) -> ScheduleRun:
        """Its timetable stays as it is."""
        self._ctx.database.require_writer()
        with self._running[key]:
            return self._run(key, is_timely=False)

    def run_if_due(self, key: int) -> None:
        """However many runs were missed, it makes one. The store decides, so a second call does nothing."""
        with self._running[key]:
            with self._ctx.database.read() as session:
                row = session.get(ScheduleRow, key)
            if row and row.is_enabled and row.done_until:
                due = Schedule.model_validate(row.spec).next_after(row.done_until, self._ctx.zone)
                if due <= self._ctx.clock():
                    self._run(key, is_timely=True)

    def _run(self, key: int, *, is_timely: bool) -> ScheduleRun:
        site, start = self._ctx, self._ctx.clock()
        with site.database.read() as session:
            row = _schedule_row(session, key)
        outcome = self._outcome(row.text, Schedule.model_validate(row.spec), row.memory)
        run = RunRow(
            schedule_id=key,
            start_at=start,
            end_at=site.clock(),
            has_failed=outcome.has_failed,
            summary=outcome.summary,
        )
        with site.database.write() as session:
            row = _schedule_row(session, key)
            row.done_until, row.memory = start if is_timely else row.done_until, outcome.state or row.memory
            session.add_all([run, *outcome.alerts])
            if outcome.notification:
                enqueue(site, session, outcome.notification)
            ours = col(RunRow.schedule_id) == key
            kept = select(RunRow.id).where(ours).order_by(col(RunRow.id).desc()).limit(RUNS_KEPT)
            session.exec(delete(RunRow).where(ours, col(RunRow.id).not_in(kept)))
        return _to_run(run, site.zone)

    def _outcome(self, text: str, schedule: Schedule, memory: dict[str, Any] | None) -> RunResult:
        site, inference = self._ctx, self._executor
        jobs: dict[str, Callable[[], RunResult]] = {
            "digest": lambda: digest.make_digest(site, inference, text, schedule),
            "check": lambda: standing.run_check(site, inference, self._eyes, text, schedule, memory),
            "review": lambda: review.run_review(site, inference),
            "retention": lambda: housekeeping.run_retention(site, self.free_space),
            "backup": lambda: housekeeping.run_backup(site),
        }
        try:
            return jobs[schedule.job]()
        except (AgentError, ModelError, DetectorError, OSError) as error:
            log.warning("%s failed: %s", text, error)
            return RunResult(str(error), has_failed=True)
        except Exception as error:  # A run that left no record would be due again at once.
            log.exception("%s failed", text)
            return RunResult(f"{type(error).__name__}: {error}", has_failed=True)


# MERGED
# The stored schedules, and their runs.


def change_schedule(
    session: Session, key: int, now: datetime, enabled: bool | None, changes: dict[str, object]
) -> None:
    """It then counts from now, so that a change does not look like a missed run."""
    row = _schedule_row(session, key)
    if "every_s" in changes and row.spec["job"] != "check":
        raise BadInput("only a standing check runs at an interval")
    if "at" in changes and row.spec["job"] == "check":
        raise BadInput("a standing check runs at an interval, and not at a time of day")
    try:
        row.spec = Schedule.model_validate(row.spec | changes).model_dump(mode="json")
    except ValidationError as error:
        raise BadInput(f"{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}") from error
    row.is_enabled, row.done_until, row.memory = row.is_enabled if enabled is None else enabled, now, None


def _schedule_row(session: Session, key: int) -> ScheduleRow:
    if (row := session.get(ScheduleRow, key)) is None:
        raise NotFound(f"there is no schedule {key}")
    return row


def read_schedules(session: Session, now: datetime, zone: tzinfo, num_runs: int) -> list[StoredSchedule]:
    found = []
    for row in session.exec(select(ScheduleRow).order_by(col(ScheduleRow.id))).all():
        schedule = Schedule.model_validate(row.spec)
        runs = (
            select(RunRow).where(RunRow.schedule_id == row.id).order_by(col(RunRow.id).desc()).limit(num_runs)
        )
        due = max(schedule.next_after(row.done_until or now, zone), now).astimezone(zone)
        found.append(
            StoredSchedule(
                id=row.id,
                text=row.text,
                enabled=row.is_enabled,
                schedule=schedule,
                next_run=due if row.is_enabled else None,
                runs=[_to_run(each, zone) for each in session.exec(runs)],
            )
        )
    return found


def _to_run(row: RunRow, zone: tzinfo) -> ScheduleRun:
    start, end = row.start_at.astimezone(zone), row.end_at.astimezone(zone)
    return ScheduleRun(start=start, end=end, failed=row.has_failed, summary=row.summary)
