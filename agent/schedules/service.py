"""Lists, changes and runs schedules."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import tzinfo

from sqlmodel import Session, col, delete, select

from agent.alerts.fields import change_form
from agent.alerts.forms import BUILT_IN_SCHEDULES, FormReader, missing_schedules, stored_schedule
from agent.alerts.rules import MAX_SCHEDULES
from agent.alerts.schemas import ScheduleRun, StoredSchedule
from agent.ask.live import LiveVision
from agent.context import AppContext
from agent.db.alert_tables import RunRow, ScheduleRow
from agent.errors import AgentError, BadInput, NotFound
from agent.health.report import Problem
from agent.inference.requests import InferenceClient
from agent.notifications.outbox import enqueue
from agent.schedules import jobs
from agent.schedules.checks import run_check
from agent.schedules.digest import make_digest
from agent.schedules.jobs import RunResult
from camera.detection import DetectorError
from common.text import as_sentence
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

MAX_RUNS_KEPT = 50


class ScheduleService:
    def __init__(self, ctx: AppContext, inference: InferenceClient, vision: LiveVision) -> None:
        self._ctx, self._inference, self._vision = ctx, inference, vision
        self._locks = defaultdict[int, threading.Lock](threading.Lock)
        self._on_change: Callable[[], None] | None = None
        self._remove_footage: Callable[[], None] | None = None

    @contextmanager
    def running(self, remove_footage: Callable[[], None]) -> Iterator[None]:
        """Runs schedules as they fall due. The retention job calls `remove_footage`."""
        from agent.schedules.scheduler import ScheduleTimer  # Only `serve` needs to import APScheduler.

        timer = ScheduleTimer(self._ctx, self.run_if_due)
        self._on_change, self._remove_footage = timer.reschedule, remove_footage
        try:
            with timer.running():
                yield
        finally:
            self._on_change = self._remove_footage = None

    def reschedule(self) -> None:
        """Applies a committed change to the schedules.

        Only the process that holds the database's write lock can make one, so no other needs to be told.
        """
        if on_change := self._on_change:
            on_change()

    def all(self, num_runs: int = 1) -> list[StoredSchedule]:
        with self._ctx.database.read() as session:
            rows = session.exec(select(ScheduleRow).order_by(col(ScheduleRow.id))).all()
            reader = FormReader(self._ctx, session)
            return [_to_schedule(reader, session, row, num_runs) for row in rows]

    def missing(self) -> list[str]:
        """Returns the titles of the built-in schedules that have been removed."""
        with self._ctx.database.read() as session:
            return missing_schedules(session)

    def restore(self) -> list[str]:
        """Adds the built-in schedules that have been removed, and returns their titles."""
        with self._ctx.database.write() as session:
            titles = missing_schedules(session)
            if len(session.exec(select(ScheduleRow.id)).all()) + len(titles) > MAX_SCHEDULES:
                raise BadInput(f"there may be at most {MAX_SCHEDULES} schedules")
            for title in titles:
                spec = BUILT_IN_SCHEDULES[title].model_dump(mode="json")
                session.add(ScheduleRow(text=title, spec=spec, done_until=self._ctx.clock()))
        self.reschedule()
        return titles

    def change(
        self, schedule_id: int, changes: Mapping[str, object] | None = None, *, enabled: bool | None = None
    ) -> None:
        """Changes a schedule. It then counts from now, so the change does not look like a missed run."""
        with self._ctx.database.write() as session:
            row = _schedule_row(session, schedule_id)
            if changes:
                reader, stored = FormReader(self._ctx, session), stored_schedule(row)
                if changes.get("job", stored.job) != stored.job or "trigger" in changes:
                    raise BadInput("to change what a schedule does, edit it")
                schedule = reader.check(change_form(stored, None, changes), stored)
                if (title := reader.title_after_edit(row, schedule)) != row.text:
                    row.text, row.is_reading_checked = title, True
                row.spec = schedule.model_dump(mode="json")
            if enabled is not None:
                row.is_enabled = enabled
            row.done_until, row.memory = self._ctx.clock(), None
        self.reschedule()

    def remove(self, schedule_id: int) -> None:
        with self._ctx.database.write() as session:
            session.delete(_schedule_row(session, schedule_id))
        self.reschedule()

    def run_now(self, schedule_id: int) -> ScheduleRun:
        """Runs a schedule once, without changing when it is next due."""
        self._ctx.database.require_writer()
        with self._locks[schedule_id]:
            return self._run(schedule_id, is_scheduled=False)

    def run_if_due(self, schedule_id: int) -> None:
        """Runs a schedule if the database says that it is due. Missed runs are made up only once.

        A run that was due before the schedule expired is still made.
        """
        with self._locks[schedule_id]:
            with self._ctx.database.read() as session:
                row = session.get(ScheduleRow, schedule_id)
            if row and row.is_enabled and row.done_until:
                due = stored_schedule(row).next_run(row.done_until, self._ctx.zone)
                if due and due <= self._ctx.clock():
                    self._run(schedule_id, is_scheduled=True)

    def _run(self, schedule_id: int, *, is_scheduled: bool) -> ScheduleRun:
        """Runs a schedule's job, and stores the result in one transaction."""
        ctx, start = self._ctx, self._ctx.clock()
        with ctx.database.read() as session:
            row = _schedule_row(session, schedule_id)
        result, spec = self._run_job(row), row.spec
        run = RunRow(
            schedule_id=schedule_id,
            start_at=start,
            end_at=ctx.clock(),
            has_failed=result.has_failed,
            summary=result.summary,
        )
        with ctx.database.write() as session:
            row = _schedule_row(session, schedule_id)
            if is_scheduled:  # If the schedule was changed during the run, it still counts from the change.
                row.done_until = max(start, row.done_until or start)
            if result.state and row.spec == spec:
                row.memory = result.state.model_dump(mode="json")
            session.add_all([run, *result.alerts])
            for notification in result.notifications:
                enqueue(ctx, session, notification)
            is_own = col(RunRow.schedule_id) == schedule_id
            kept = select(RunRow.id).where(is_own).order_by(col(RunRow.id).desc()).limit(MAX_RUNS_KEPT)
            session.exec(delete(RunRow).where(is_own, col(RunRow.id).not_in(kept)))
        return _to_run(run, ctx.zone)

    def _run_job(self, row: ScheduleRow) -> RunResult:
        ctx, inference, schedule = self._ctx, self._inference, stored_schedule(row)
        by_name: dict[str, Callable[[], RunResult]] = {
            "digest": lambda: make_digest(ctx, inference, row.text, schedule),
            "check": lambda: run_check(ctx, inference, self._vision, row.text, schedule, row.memory),
            "review": lambda: jobs.run_review(ctx, inference),
            "retention": lambda: jobs.run_retention(ctx, self._remove_footage),
            "backup": lambda: jobs.run_backup(ctx),
        }
        try:
            return by_name[schedule.job]()
        except (AgentError, ModelError, DetectorError, OSError) as error:
            log.warning("%s failed: %s", row.text, error)
            return RunResult(str(error), has_failed=True)
        except Exception as error:  # The run must be recorded, or it would be due again at once.
            log.exception("%s failed", row.text)
            return RunResult(f"{type(error).__name__}: {error}", has_failed=True)


def schedule_problems(schedules: Sequence[StoredSchedule]) -> Iterator[Problem]:
    """Reports schedules whose last run failed. A failed backup is a warning, so that it is sent."""
    for each in schedules:
        if each.enabled and each.runs and each.runs[0].failed:
            is_backup = each.schedule.job == "backup"
            yield Problem(
                component="store" if is_backup else "backlog",
                kind="backup_failed" if is_backup else "schedule_failed",
                level="warning" if is_backup else "notice",
                summary=f"The last run of “{each.text}” failed",
                detail=as_sentence(each.runs[0].summary),
                remedy=f"Fix that, then use Run now, or run: gatepost schedule run {each.id}",
            )


def _schedule_row(session: Session, schedule_id: int) -> ScheduleRow:
    if (row := session.get(ScheduleRow, schedule_id)) is None:
        raise NotFound(f"there is no schedule {schedule_id}")
    return row


def _to_schedule(reader: FormReader, session: Session, row: ScheduleRow, num_runs: int) -> StoredSchedule:
    schedule, now, zone = stored_schedule(row), reader.context.now, reader.context.zone
    runs = select(RunRow).where(RunRow.schedule_id == row.id).order_by(col(RunRow.id).desc()).limit(num_runs)
    due = schedule.next_run(row.done_until or now, zone) if row.is_enabled else None
    return StoredSchedule(
        schedule=schedule,
        next_run=due and max(due, now).astimezone(zone),
        runs=[_to_run(each, zone) for each in session.exec(runs)],
        **reader.listed_fields(row),
    )


def _to_run(row: RunRow, zone: tzinfo) -> ScheduleRun:
    start, end = row.start_at.astimezone(zone), row.end_at.astimezone(zone)
    return ScheduleRun(start=start, end=end, failed=row.has_failed, summary=row.summary)
