"""Starts each schedule when it is due, with APScheduler.

The database records when each schedule last ran, so APScheduler holds only one job for the next run of each.
Its cron triggers are not used, because they run twice when the clocks go back.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from apscheduler.executors.debug import DebugExecutor
from apscheduler.schedulers.background import BackgroundScheduler
from pydantic import ValidationError
from sqlmodel import col, select, update

from agent.context import AppContext
from agent.db.alert_tables import ScheduleRow
from agent.errors import AgentError
from agent.periodic import WorkerLoop
from agent.query.rule import Schedule
from agent.times import system_clock

log = logging.getLogger(__name__)
logging.getLogger("apscheduler").setLevel(logging.WARNING)  # It logs every job that is added or run.

CHECK_CLOCK_EVERY_S = 2.0
MIN_CLOCK_JUMP_S = 1.0
RETRY_AFTER_S = 30.0
"""The pause before a run whose result could not be stored is made again."""
MAX_CLOCK_SETBACK = timedelta(days=1)
"""A daily job does not repeat after the clock is set back by less than this."""


class ScheduleTimer:
    """Keeps APScheduler's jobs equal to the stored schedules.

    It reads the database only after `reschedule`, a run, a clock jump or a change of time zone.
    """

    def __init__(self, ctx: AppContext, run_if_due: Callable[[int], None]) -> None:
        self._ctx, self._run_if_due = ctx, run_if_due
        # This executor calls `_start` in the scheduler's thread. With no grace time, late runs are made too.
        self._scheduler = BackgroundScheduler(
            timezone=UTC, executors={"default": DebugExecutor()}, job_defaults={"misfire_grace_time": None}
        )
        self._loop = WorkerLoop("updating schedules", self._update, CHECK_CLOCK_EVERY_S)
        self._is_stale = True
        self._zone, self._clock_offset_s = ctx.zone, self._read_clock_offset_s()
        self._active: set[int] = set()

    @contextmanager
    def running(self) -> Iterator[None]:
        self._scheduler.start()
        try:
            with self._loop.running(threading.Event()):
                yield
        finally:
            # Otherwise `shutdown` can hide a job from the scheduler's thread just as that removes it.
            self._scheduler.remove_all_jobs()
            self._scheduler.shutdown(wait=False)

    def reschedule(self) -> None:
        """Applies a change to the stored schedules. Call it after the change is committed."""
        self._is_stale = True
        self._loop.wake()

    def _update(self) -> None:
        # APScheduler's timer does not notice the machine sleeping or the clock being set.
        zone, offset_s = self._ctx.zone, self._read_clock_offset_s()
        has_jumped = abs(offset_s - self._clock_offset_s) >= MIN_CLOCK_JUMP_S
        if not (self._is_stale or has_jumped or zone != self._zone):
            return
        self._is_stale, self._zone, self._clock_offset_s = False, zone, offset_s
        try:
            self._replace_jobs()
        except Exception:
            self._is_stale = True
            raise

    def _read_clock_offset_s(self) -> float:
        return self._ctx.clock().timestamp() - time.monotonic()

    def _replace_jobs(self) -> None:
        due_times = _next_run_times(self._ctx)
        self._scheduler.remove_all_jobs()
        for schedule_id, due in due_times.items():
            if schedule_id not in self._active:
                run_at = system_clock() + (due - self._ctx.clock())  # APScheduler has no injectable clock.
                self._scheduler.add_job(self._start, "date", [schedule_id], run_date=run_at)

    def _start(self, schedule_id: int) -> None:
        """Starts a run in a daemon thread. A thread pool would keep `serve` from exiting until it ended.

        An interrupted run has stored nothing, and is made again at the next start.
        """
        self._active.add(schedule_id)
        threading.Thread(target=self._run, args=(schedule_id,), name="schedule", daemon=True).start()

    def _run(self, schedule_id: int) -> None:
        try:
            self._run_if_due(schedule_id)
        except Exception as error:
            log.warning(
                "A scheduled run could not be stored: %s", error, exc_info=not isinstance(error, AgentError)
            )
            time.sleep(RETRY_AFTER_S)
        self._active.discard(schedule_id)
        self.reschedule()


def _next_run_times(ctx: AppContext) -> dict[int, datetime]:
    """Returns when each enabled schedule is next due, which is in the past if a run was missed."""
    with ctx.database.read() as session:
        rows = session.exec(select(ScheduleRow).where(col(ScheduleRow.is_enabled))).all()
    now, due_times, restarted = ctx.clock(), {}, []
    for row in rows:
        try:
            schedule, last_run = Schedule.model_validate(row.spec), row.done_until
        except ValidationError as error:  # The health check for schedules reports it.
            log.debug("Schedule %d is damaged, and is skipped: %s", row.id, error)
            continue
        max_setback = timedelta(seconds=schedule.every_s) if schedule.every_s else MAX_CLOCK_SETBACK
        # A schedule counts from now if it never started, or if the clock was set back past its last run.
        if last_run is None or last_run > now + max_setback:
            last_run = now
            restarted.append(row.id)
        if due := schedule.next_run(last_run, ctx.zone):
            due_times[row.id] = due
    if restarted:
        with ctx.database.write() as session:
            session.exec(update(ScheduleRow).where(col(ScheduleRow.id).in_(restarted)).values(done_until=now))
    return due_times
