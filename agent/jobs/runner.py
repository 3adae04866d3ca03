"""Runs stored jobs, as many at once as there is room for: those of an import, or the backlog."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from agent.clock import Clock
from agent.errors import StoreError
from agent.jobs import queue
from agent.jobs.abreast import in_order
from agent.jobs.executor import NobodyThere, Priority
from agent.jobs.tasks import Tasks
from agent.jobs.turns import Turns
from agent.limits import storable
from agent.store.database import Database
from agent.store.tables import JobKind, JobRow
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

# One failure may be the job's own. Two in a row point to the model, and each try may wait on the network.
FAILURES_BEFORE_PAUSE = 2
MOST_AT_ONCE = 64
IDLE_S = 2.0
STOP_WAIT_S = 10.0


class JobRunner:
    def __init__(
        self, database: Database, tasks: Tasks, clock: Clock, room: Callable[[], int] | None = None
    ) -> None:
        """`room` may change at any time, and is 0 while no job could be done."""
        self._database, self._tasks, self._clock = database, tasks, clock
        self._room = room or (lambda: 1)
        self._turns = Turns(self._width)
        self._stop = threading.Event()
        self._in_hand: set[int] = set()
        self._changed = threading.Condition()

    def run_for_recording(self, recording_id: int, kind: JobKind, report: Callable[[int, int], None]) -> None:
        """Tries what is owed for a recording's events now, telling `report` how many of how many."""
        with self._database.write() as session:
            job_ids = queue.renew_for_recording(session, recording_id, kind, self._clock())
        failures = 0
        with closing(in_order(self._attempt_now, job_ids, self._width)) as outcomes:
            for num_tried in range(len(job_ids)):
                report(num_tried, len(job_ids))
                failures = 0 if next(outcomes) else failures + 1
                if failures == FAILURES_BEFORE_PAUSE:
                    return
        if job_ids:
            report(len(job_ids), len(job_ids))

    def run_next(self) -> bool:
        """Tries the most urgent job that is due. False if there is none, or nobody to do it."""
        with self._turns.take(Priority.DESCRIPTION):
            with self._changed, self._database.read() as session:
                if (job_id := queue.next_due(session, self._clock(), self._in_hand)) is None:
                    return False
                self._in_hand.add(job_id)
            return self._attempt_in_hand(job_id) is not None

    @contextmanager
    def in_background(self, stop: threading.Event) -> Iterator[None]:
        self._stop = stop
        thread = threading.Thread(target=self._staff, args=(stop,), name="jobs", daemon=True)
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

    def _width(self) -> int:
        return min(max(self._room(), 1), MOST_AT_ONCE)

    def _staff(self, stop: threading.Event) -> None:
        """Keeps a thread for each job that there has ever been room for."""
        threads: list[threading.Thread] = []
        while not stop.is_set():
            for place in range(len(threads), self._width()):
                threads.append(
                    threading.Thread(target=self._drain, args=(stop, place), name="job", daemon=True)
                )
                threads[-1].start()
            stop.wait(IDLE_S)
        for thread in threads:
            thread.join()

    def _drain(self, stop: threading.Event, place: int) -> None:
        complaint = None
        while not stop.is_set():
            try:
                busy = place < self._room() and self.run_next()
            except StoreError as error:
                if str(error) != complaint:
                    log.warning("Model jobs are waiting for the store: %s", error)
                busy, complaint = False, str(error)
            else:
                complaint = None
            if not busy:
                stop.wait(IDLE_S)

    def _attempt_now(self, job_id: int) -> bool | None:
        with self._turns.take(Priority.PERSON_WAITING):
            with self._changed:
                self._changed.wait_for(lambda: job_id not in self._in_hand)
                self._in_hand.add(job_id)
            return self._attempt_in_hand(job_id)

    def _attempt_in_hand(self, job_id: int) -> bool | None:
        try:
            return self._attempt(job_id)
        finally:
            with self._changed:
                self._in_hand.remove(job_id)
                self._changed.notify_all()

    def _do(self, job: JobRow) -> None:
        """Runs a job. It has not failed if it was removed meanwhile, with its event."""
        try:
            self._tasks.do(job)
        except Exception:
            with self._database.read() as session:
                if session.get(JobRow, job.id) is not None:
                    raise
            log.debug("Event %d was removed while its %s job ran", job.event_id, job.kind)

    def _attempt(self, job_id: int) -> bool | None:
        """Whether it is done. None if there was nobody to try it, which costs it no attempt."""
        with self._database.write() as session:
            job = queue.begin_attempt(session, job_id, self._clock())
        if job is None:
            return True
        try:
            self._do(job)
        except StoreError:
            raise
        except NobodyThere as error:
            log.info("Event %d is left for later: %s", job.event_id, error)
            with self._database.write() as session:
                queue.hand_back(session, job_id, self._clock())
            return None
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
