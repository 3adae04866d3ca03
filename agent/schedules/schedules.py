"""Lists, changes and runs schedules."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from sqlmodel import col, delete, select

from agent.alerts.results import Run, StoredSchedule
from agent.ask.answering.present import Eyes
from agent.delivery.outbox import post
from agent.errors import AgentError
from agent.jobs.executor import Executor
from agent.schedules import book, digest, housekeeping, review, standing
from agent.schedules.outcome import Outcome
from agent.schedules.schedule import Schedule
from agent.site import Site
from agent.store.alert_tables import RunRow, ScheduleRow
from camera.detection import DetectorError
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

RUNS_KEPT = 50


class Schedules:
    def __init__(self, site: Site, executor: Executor, eyes: Eyes) -> None:
        self._site, self._executor, self._eyes = site, executor, eyes
        self._running = defaultdict[int, threading.Lock](threading.Lock)
        self.free_space: Callable[[], None] | None = None
        """A round of retention, which only `serve` has the limits for."""

    def all(self, num_runs: int = 1) -> list[StoredSchedule]:
        with self._site.database.read() as session:
            return book.read_schedules(session, self._site.clock(), self._site.zone, num_runs)

    def change(self, key: int, *, enabled: bool | None = None, **changes: object) -> None:
        with self._site.database.write() as session:
            book.change_schedule(session, key, self._site.clock(), enabled, changes)

    def remove(self, key: int) -> None:
        with self._site.database.write() as session:
            session.delete(book.schedule_row(session, key))

    def run_now(self, key: int) -> Run:
        """Its timetable stays as it is."""
        self._site.database.require_writer()
        with self._running[key]:
            return self._run(key, is_timely=False)

    def run_if_due(self, key: int) -> None:
        """However many runs were missed, it makes one. The store decides, so a second call does nothing."""
        with self._running[key]:
            with self._site.database.read() as session:
                row = session.get(ScheduleRow, key)
            if row and row.is_enabled and row.done_until:
                due = Schedule.model_validate(row.spec).next_after(row.done_until, self._site.zone)
                if due <= self._site.clock():
                    self._run(key, is_timely=True)

    def _run(self, key: int, *, is_timely: bool) -> Run:
        site, start = self._site, self._site.clock()
        with site.database.read() as session:
            row = book.schedule_row(session, key)
        outcome = self._outcome(row.text, Schedule.model_validate(row.spec), row.memory)
        run = RunRow(
            schedule_id=key,
            start_at=start,
            end_at=site.clock(),
            has_failed=outcome.has_failed,
            summary=outcome.summary,
        )
        with site.database.write() as session:
            row = book.schedule_row(session, key)
            row.done_until, row.memory = start if is_timely else row.done_until, outcome.memory or row.memory
            session.add_all([run, *outcome.alerts])
            if outcome.notice:
                post(site, session, outcome.notice)
            ours = col(RunRow.schedule_id) == key
            kept = select(RunRow.id).where(ours).order_by(col(RunRow.id).desc()).limit(RUNS_KEPT)
            session.exec(delete(RunRow).where(ours, col(RunRow.id).not_in(kept)))
        return book.as_run(run, site.zone)

    def _outcome(self, text: str, schedule: Schedule, memory: dict[str, Any] | None) -> Outcome:
        site, executor = self._site, self._executor
        jobs: dict[str, Callable[[], Outcome]] = {
            "digest": lambda: digest.make_digest(site, executor, text, schedule),
            "check": lambda: standing.check(site, executor, self._eyes, text, schedule, memory),
            "review": lambda: review.review(site, executor),
            "retention": lambda: housekeeping.retain(site, self.free_space),
            "backup": lambda: housekeeping.back_up(site),
        }
        try:
            return jobs[schedule.job]()
        except (AgentError, ModelError, DetectorError, OSError) as error:
            log.warning("%s failed: %s", text, error)
            return Outcome(str(error), has_failed=True)
        except Exception as error:  # A run that left no record would be due again at once.
            log.exception("%s failed", text)
            return Outcome(f"{type(error).__name__}: {error}", has_failed=True)
