"""Runs stored jobs one at a time, for an import that waits for them or from the backlog."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from agent.clock import Clock
from agent.errors import StoreError
from agent.jobs import queue
from agent.jobs.executor import Priority
from agent.jobs.tasks import Tasks
from agent.jobs.turns import Turns
from agent.limits import storable
from agent.store.database import Database
from agent.store.tables import JobKind
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

# One failure may be the job's own. Two in a row point to the model, and each try may wait on the network.
FAILURES_BEFORE_PAUSE = 2
IDLE_S = 2.0
STOP_WAIT_S = 10.0


class JobRunner:
    def __init__(self, database: Database, tasks: Tasks, clock: Clock) -> None:
        self._database = database
        self._tasks = tasks
        self._clock = clock
        self._turns = Turns()
        self._stop = threading.Event()

    def run_for_recording(self, recording_id: int, kind: JobKind, report: Callable[[int, int], None]) -> None:
        """Tries what is owed for a recording's events now, telling `report` how many of how many."""
        with self._database.write() as session:
            job_ids = queue.renew_for_recording(session, recording_id, kind, self._clock())
        failures = 0
        for num_tried, job_id in enumerate(job_ids):
            report(num_tried, len(job_ids))
            with self._turns.take(Priority.PERSON_WAITING):
                failures = 0 if self._attempt(job_id) else failures + 1
            if failures == FAILURES_BEFORE_PAUSE:
                return
        if job_ids:
            report(len(job_ids), len(job_ids))

    def run_next(self) -> bool:
        """Tries the most urgent job that is due. False if there is none."""
        with self._turns.take(Priority.DESCRIPTION):
            with self._database.read() as session:
                job_id = queue.next_due(session, self._clock())
            if job_id is not None:
                self._attempt(job_id)
            return job_id is not None

    @contextmanager
    def in_background(self, stop: threading.Event) -> Iterator[None]:
        self._stop = stop
        thread = threading.Thread(target=self._drain, args=(stop,), name="jobs", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(STOP_WAIT_S)
            if thread.is_alive():
                log.warning("Stopping in the middle of a model job, which will be run again")
            else:
                self._stop = threading.Event()

    def _drain(self, stop: threading.Event) -> None:
        while not stop.is_set():
            try:
                busy = self.run_next()
            except StoreError as error:
                log.warning("Model jobs are waiting for the store: %s", error)
                busy = False
            if not busy:
                stop.wait(IDLE_S)

    def _attempt(self, job_id: int) -> bool:
        with self._database.write() as session:
            job = queue.begin_attempt(session, job_id, self._clock())
        if job is None:
            return True
        try:
            self._tasks.do(job)
        except StoreError:
            raise
        except (ModelError, OSError) as error:
            if self._stop.is_set():  # The engine was stopped under it, which is no fault to report.
                log.info("Event %d is left for the next start: %s", job.event_id, error)
                return False
            cause = str(error)
            log.warning("Could not %s event %d: %s", job.kind, job.event_id, cause)
        except Exception as error:
            # Whatever a model's library throws, the event stays and the other jobs go on.
            cause = f"{type(error).__name__}: {error}"
            log.exception("Could not %s event %d", job.kind, job.event_id)
        else:
            with self._database.write() as session:
                queue.record_success(session, job_id)
            return True
        with self._database.write() as session:
            queue.record_failure(session, job_id, " ".join(storable(cause).split()))
        return False
