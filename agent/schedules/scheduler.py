"""Has APScheduler wake each schedule. The store alone says what is due."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

from sqlmodel import col, select, update

from agent.context import AppContext
from agent.db.alert_tables import ScheduleRow
from agent.errors import AgentError
from agent.language.rule import Schedule
from agent.periodic import WorkerLoop
from agent.schedules.service import ScheduleService

log = logging.getLogger(__name__)

LOOK_EVERY_S = 2.0


@contextmanager
def run_scheduler(ctx: AppContext, schedules: ScheduleService) -> Iterator[None]:
    from apscheduler.executors.debug import DebugExecutor
    from apscheduler.jobstores.base import JobLookupError
    from apscheduler.schedulers.background import BackgroundScheduler

    # A late run, as after a sleep, is still made. Cron triggers would double one at a clock change.
    scheduler = BackgroundScheduler(
        timezone=UTC, executors={"default": DebugExecutor()}, job_defaults={"misfire_grace_time": None}
    )
    running: dict[int, threading.Thread] = {}

    def start(key: int) -> None:
        """On a thread that does not hold up an exit, as a pool's would. What is cut short runs again."""
        running[key] = threading.Thread(target=_logged, args=(schedules, key), name="schedule", daemon=True)
        running[key].start()

    def follow_store() -> None:
        due = _due_times(ctx)
        for job in scheduler.get_jobs():
            if due.get(job.args[0]) != job.next_run_time:
                with suppress(JobLookupError):  # It has just begun, and so is gone already.
                    scheduler.remove_job(job.id)
        for key, at in due.items():
            if not (scheduler.get_job(str(key)) or (key in running and running[key].is_alive())):
                scheduler.add_job(start, "date", (key,), id=str(key), run_date=at)
        scheduler.wakeup()  # Its timer stands still while the machine sleeps.

    scheduler.start()
    try:
        with WorkerLoop("following schedules", follow_store, LOOK_EVERY_S).running(threading.Event()):
            yield
    finally:
        # `shutdown` hides its jobs from a round that is under way, which would then fail to remove one.
        scheduler.remove_all_jobs()
        scheduler.shutdown(wait=False)


def _due_times(ctx: AppContext) -> dict[int, datetime]:
    with ctx.database.read() as session:
        rows = session.exec(select(ScheduleRow).where(col(ScheduleRow.is_enabled))).all()
    # One that has never been started, or whose clock was set back a long way, counts from now.
    now = ctx.clock()
    if lost := [row.id for row in rows if row.done_until is None or row.done_until > now + timedelta(days=1)]:
        with ctx.database.write() as session:
            session.exec(update(ScheduleRow).where(col(ScheduleRow.id).in_(lost)).values(done_until=now))
    started = {row.id: now if row.id in lost else row.done_until or now for row in rows}
    return {row.id: Schedule.model_validate(row.spec).next_after(started[row.id], ctx.zone) for row in rows}


def _logged(schedules: ScheduleService, key: int) -> None:
    try:
        schedules.run_if_due(key)
    except AgentError as error:
        log.warning("A scheduled run could not be stored: %s", error)
