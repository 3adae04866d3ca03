"""Runs stored jobs, several at once if there are several workers."""

import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest
from typing import TypeVar

from agent.context import AppContext
from agent.db.database import Database
from agent.db.events import event_row, image_files, image_rows, load_event, set_description, write_sidecar
from agent.db.tables import ImageKind, ImageRow, JobKind, JobRow
from agent.db.vectors import put_vectors, update_index
from agent.errors import StoreError
from agent.inference.requests import EmbedImages, InferenceClient, NoWorkerAvailable, Priority
from agent.jobs import queue
from agent.media.clips import load_masked_event
from agent.times import Clock
from agent.validation import sanitize_text
from agent.vision.captioner import caption, describe
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

MIN_EMBEDDED = 6
MAX_EMBEDDED = 48
SECONDS_PER_EMBEDDED = 2.5
EMBED_BATCH_SIZE = 4
"""Small, so that an interactive request never waits long for a worker."""
FAILURES_BEFORE_PAUSE = 2
"""One failure may be the job's own. Two in a row point to the model, and each try may be slow."""
MAX_CONCURRENT_JOBS = 64
IDLE_S = 2.0
STOP_TIMEOUT_S = 10.0

Item = TypeVar("Item")
T = TypeVar("T")


def select_images_to_embed(images: Sequence[ImageRow], event_s: float) -> list[ImageRow]:
    """Returns frames and crops alternately, best first, up to a number that grows with the event's length.

    `images` come in order of rank, so every track gets one crop before any gets a second.
    """
    frames = [image for image in images if image.kind == ImageKind.FRAME]
    crops = [image for image in images if image.kind == ImageKind.CROP]
    budget = min(MIN_EMBEDDED + int(event_s / SECONDS_PER_EMBEDDED), MAX_EMBEDDED)
    return [image for image in chain(*zip_longest(frames, crops)) if image is not None][:budget]


@dataclass(frozen=True, slots=True)
class JobHandlers:
    """Does each kind of job. A job is safe to run twice, and holds no transaction while a model runs."""

    ctx: AppContext
    inference: InferenceClient

    def run(self, job: JobRow) -> None:
        handlers = {JobKind.EMBED: self._embed, JobKind.DESCRIBE: self._describe}
        handlers[JobKind(job.kind)](job)

    def _embed(self, job: JobRow) -> None:
        with self.ctx.database.read() as session:
            event = event_row(session, job.event_id)
            chosen = select_images_to_embed(
                image_rows(session, event.id), (event.end_at - event.start_at).total_seconds()
            )
            stored = load_event(session, self.ctx.media, event.id)
            shown = load_masked_event(self.ctx, session, event.id, stored)
        masked = {
            old: new for (_, old), (_, new) in zip(image_files(stored), image_files(shown), strict=True)
        }
        for first in range(0, len(chosen), EMBED_BATCH_SIZE):
            batch = chosen[first : first + EMBED_BATCH_SIZE]
            jpegs = [masked[self.ctx.media.read(image.file)] for image in batch]
            embeddings = self.inference.submit(EmbedImages(jpegs, priority=job.priority))
            with self.ctx.database.write() as session:
                put_vectors(session, [image.id for image in batch], embeddings.model, embeddings.vectors)
        with self.ctx.database.write() as session:
            update_index(session)

    def _describe(self, job: JobRow) -> None:
        with self.ctx.database.read() as session:
            event = load_masked_event(self.ctx, session, job.event_id)
        description = describe(event, partial(caption, self.inference, job.priority))
        with self.ctx.database.write() as session:
            set_description(
                session, job.event_id, description.text, "model" if description.by_model else "tracks"
            )
            write_sidecar(session, self.ctx.media, event_row(session, job.event_id))


class JobRunner:
    def __init__(
        self, database: Database, handlers: JobHandlers, clock: Clock, slots: Callable[[], int] | None = None
    ) -> None:
        """`slots` says how many jobs may run at once. It may change, and is 0 while there is no worker."""
        self._database, self._handlers, self._clock = database, handlers, clock
        self._slots = slots or (lambda: 1)
        self._semaphore = _PrioritySemaphore(self._concurrency)
        self._stop = threading.Event()
        self._running_ids: set[int] = set()
        self._changed = threading.Condition()

    def run_for_recording(self, recording_id: int, kind: JobKind, report: Callable[[int, int], None]) -> None:
        """Runs a recording's unfinished jobs now. `report` gets the number tried and the total."""
        with self._database.write() as session:
            job_ids = queue.renew_for_recording(session, recording_id, kind, self._clock())
        failures = 0
        with closing(_ordered_map(self._attempt_now, job_ids, self._concurrency)) as outcomes:
            for num_tried in range(len(job_ids)):
                report(num_tried, len(job_ids))
                failures = 0 if next(outcomes) else failures + 1
                if failures == FAILURES_BEFORE_PAUSE:
                    return
        if job_ids:
            report(len(job_ids), len(job_ids))

    def run_next(self) -> bool:
        """Tries the most urgent job that is due. Returns False if there is none, or no worker."""
        with self._semaphore.acquire(Priority.DESCRIPTION):
            with self._changed, self._database.read() as session:
                if (job_id := queue.next_due(session, self._clock(), self._running_ids)) is None:
                    return False
                self._running_ids.add(job_id)
            return self._attempt_claimed(job_id) is not None

    @contextmanager
    def in_background(self, stop: threading.Event) -> Iterator[None]:
        """Works through the queue until the block ends or `stop` is set."""
        self._stop = stop
        thread = threading.Thread(target=self._start_threads, args=(stop,), name="jobs", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(STOP_TIMEOUT_S)
            if thread.is_alive():
                log.warning("Stopping in the middle of a model job, which will be run again")
            else:
                self._stop = threading.Event()

    def _concurrency(self) -> int:
        return min(max(self._slots(), 1), MAX_CONCURRENT_JOBS)

    def _start_threads(self, stop: threading.Event) -> None:
        """Starts another thread whenever the number of slots reaches a new maximum."""
        threads: list[threading.Thread] = []
        while not stop.is_set():
            for slot in range(len(threads), self._concurrency()):
                thread = threading.Thread(target=self._drain, args=(stop, slot), name="job", daemon=True)
                thread.start()
                threads.append(thread)
            stop.wait(IDLE_S)
        for thread in threads:
            thread.join()

    def _drain(self, stop: threading.Event, slot: int) -> None:
        last_error = None
        while not stop.is_set():
            try:
                is_busy = slot < self._slots() and self.run_next()
            except StoreError as error:
                if str(error) != last_error:
                    log.warning("Model jobs are waiting for the store: %s", error)
                is_busy, last_error = False, str(error)
            else:
                last_error = None
            if not is_busy:
                stop.wait(IDLE_S)

    def _attempt_now(self, job_id: int) -> bool | None:
        with self._semaphore.acquire(Priority.INTERACTIVE):
            with self._changed:
                self._changed.wait_for(lambda: job_id not in self._running_ids)
                self._running_ids.add(job_id)
            return self._attempt_claimed(job_id)

    def _attempt_claimed(self, job_id: int) -> bool | None:
        try:
            return self._attempt(job_id)
        finally:
            with self._changed:
                self._running_ids.remove(job_id)
                self._changed.notify_all()

    def _run_job(self, job: JobRow) -> None:
        """Runs a job. An error is ignored if its event was deleted meanwhile."""
        try:
            self._handlers.run(job)
        except Exception:
            with self._database.read() as session:
                if session.get(JobRow, job.id) is not None:
                    raise
            log.debug("Event %d was removed while its %s job ran", job.event_id, job.kind)

    def _attempt(self, job_id: int) -> bool | None:
        """Returns whether the job is done, or None if there was no worker. That costs it no attempt."""
        with self._database.write() as session:
            job = queue.begin_attempt(session, job_id, self._clock())
        if job is None:
            return True
        try:
            self._run_job(job)
        except StoreError:
            raise
        except NoWorkerAvailable as error:
            log.info("Event %d is left for later: %s", job.event_id, error)
            with self._database.write() as session:
                queue.cancel_attempt(session, job_id, self._clock())
            return None
        except (ModelError, OSError) as error:
            if self._stop.is_set():  # The shutdown stopped the engine, so it is not the job's failure.
                log.info("Event %d is left for the next start: %s", job.event_id, error)
                return False
            cause = str(error)
            log.warning("Could not %s event %d: %s", job.kind, job.event_id, cause)
        except Exception as error:
            # Whatever a model's library raises, the event stays and the other jobs go on.
            cause = f"{type(error).__name__}: {error}"
            log.exception("Could not %s event %d", job.kind, job.event_id)
        else:
            with self._database.write() as session:
                queue.record_success(session, job_id)
            return True
        with self._database.write() as session:
            queue.record_failure(session, job_id, " ".join(sanitize_text(cause).split()))
        return False


class _PrioritySemaphore:
    """A semaphore that is granted by priority, and then in order of arrival. Its size may change."""

    def __init__(self, size: Callable[[], int]) -> None:
        self._size = size
        self._changed = threading.Condition()
        self._arrivals = itertools.count()
        self._waiting: set[tuple[int, int]] = set()
        self._taken = 0

    @contextmanager
    def acquire(self, priority: int) -> Iterator[None]:
        """Waits until a slot is free and no more urgent caller is waiting."""
        with self._changed:
            ticket = (priority, next(self._arrivals))
            self._waiting.add(ticket)
            try:
                self._changed.wait_for(lambda: self._taken < self._size() and min(self._waiting) == ticket)
                self._taken += 1
            finally:
                # A waiter that is interrupted must not hold up those behind it.
                self._waiting.remove(ticket)
                self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._taken -= 1
                self._changed.notify_all()


def _ordered_map(
    work: Callable[[Item], T], items: Iterable[Item], width: Callable[[], int]
) -> Generator[T, None, None]:
    """Yields `work(item)` for each item in order, running about `width()` at once.

    A width of 1 uses the caller's thread, so that Ctrl-C stops the work. Otherwise it uses daemon threads:
    with a `ThreadPoolExecutor`, the process could not exit until the workers had answered.
    """
    started: deque[Future[T]] = deque()
    for item in items:
        if not started and width() == 1:
            yield work(item)
            continue
        started.append(outcome := Future[T]())
        threading.Thread(target=_run_into, args=(outcome, work, item), daemon=True).start()
        # Twice as many are started, so that one slow item leaves no worker idle.
        while len(started) >= 2 * width():
            yield started.popleft().result()
    yield from (each.result() for each in started)


def _run_into(outcome: Future[T], work: Callable[[Item], T], item: Item) -> None:
    try:
        outcome.set_result(work(item))
    except BaseException as error:  # noqa: BLE001 - The caller raises it.
        outcome.set_exception(error)
