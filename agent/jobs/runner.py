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
from threading import Thread
from typing import TypeVar

from agent.context import AppContext
from agent.db.database import Database
from agent.db.events import event_row, image_files, image_rows, load_event, set_description, write_sidecar
from agent.db.tables import ImageKind, ImageRow, JobKind, JobRow
from agent.db.vectors import put_vectors, update_index
from agent.errors import StoreError
from agent.inference.requests import InferenceClient, NoWorkerAvailable, Priority
from agent.jobs import queue
from agent.media.clips import load_masked_event
from agent.times import Clock
from agent.validation import sanitize_text
from agent.vision.captioner import describe
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

MIN_EMBEDDED = 6
MAX_EMBEDDED = 48
SECONDS_PER_EMBEDDED = 2.5
# A person who is waiting gets the models after at most this many pictures.
EMBED_BATCH_SIZE = 4

# One failure may be the job's own. Two in a row point to the model, and each try may wait on the network.
FAILURES_BEFORE_PAUSE = 2
MAX_CONCURRENT_JOBS = 64
IDLE_S = 2.0
STOP_WAIT_S = 10.0

Item = TypeVar("Item")
T = TypeVar("T")

# MERGED
# What each kind of job does. Doing one twice leaves the store as doing it once does.


def select_images_to_embed(pictures: Sequence[ImageRow], event_s: float) -> list[ImageRow]:
    """Frames and crops by turns, the best first, up to a number that grows with the event's length.

    `pictures` come in order of rank, so every track gets one crop before any gets a second.
    """
    frames = [picture for picture in pictures if picture.kind == ImageKind.FRAME]
    crops = [picture for picture in pictures if picture.kind == ImageKind.CROP]
    budget = min(MIN_EMBEDDED + int(event_s / SECONDS_PER_EMBEDDED), MAX_EMBEDDED)
    return [picture for picture in chain(*zip_longest(frames, crops)) if picture is not None][:budget]


def caption(
    inference: InferenceClient, priority: int, prompts: Sequence[str], picture: bytes, max_tokens: int
) -> list[str]:
    """With its first two arguments bound, a `Captioner`."""
    return [each.text for each in inference.generate_each(prompts, [picture], max_tokens, priority)]


@dataclass(frozen=True, slots=True)
class JobHandlers:
    """No transaction is open while a model runs."""

    ctx: AppContext
    inference: InferenceClient

    def do(self, job: JobRow) -> None:
        {JobKind.EMBED: self._embed, JobKind.DESCRIBE: self._describe}[JobKind(job.kind)](job)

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
            made = self.inference.embed_pictures(
                [masked[self.ctx.media.read(picture.file)] for picture in batch], job.priority
            )
            with self.ctx.database.write() as session:
                put_vectors(session, [picture.id for picture in batch], made.model, made.vectors)
        with self.ctx.database.write() as session:
            update_index(session)

    def _describe(self, job: JobRow) -> None:
        with self.ctx.database.read() as session:
            activity = load_masked_event(self.ctx, session, job.event_id)
        description = describe(activity, partial(caption, self.inference, job.priority))
        with self.ctx.database.write() as session:
            set_description(
                session, job.event_id, description.text, "model" if description.by_model else "tracks"
            )
            write_sidecar(session, self.ctx.media, event_row(session, job.event_id))


# MERGED
# Runs stored jobs, as many at once as there is room for: those of an import, or the backlog.


class JobRunner:
    def __init__(
        self, database: Database, tasks: JobHandlers, clock: Clock, room: Callable[[], int] | None = None
    ) -> None:
        """`room` may change at any time, and is 0 while no job could be done."""
        self._database, self._tasks, self._clock = database, tasks, clock
        self._room = room or (lambda: 1)
        self._turns = PrioritySemaphore(self._width)
        self._stop = threading.Event()
        self._in_hand: set[int] = set()
        self._changed = threading.Condition()

    def run_for_recording(self, recording_id: int, kind: JobKind, report: Callable[[int, int], None]) -> None:
        """Tries what is owed for a recording's events now, telling `report` how many of how many."""
        with self._database.write() as session:
            job_ids = queue.renew_for_recording(session, recording_id, kind, self._clock())
        failures = 0
        with closing(ordered_map(self._attempt_now, job_ids, self._width)) as outcomes:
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
        return min(max(self._room(), 1), MAX_CONCURRENT_JOBS)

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
        with self._turns.take(Priority.INTERACTIVE):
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
        except NoWorkerAvailable as error:
            log.info("Event %d is left for later: %s", job.event_id, error)
            with self._database.write() as session:
                queue.cancel_attempt(session, job_id, self._clock())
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
            queue.record_failure(session, job_id, " ".join(sanitize_text(cause).split()))
        return False


# MERGED
# A semaphore that is granted by priority, and in order of arrival within one.


class PrioritySemaphore:
    def __init__(self, most: Callable[[], int] = lambda: 1) -> None:
        self._most = most
        self._changed = threading.Condition()
        self._arrivals = itertools.count()
        self._waiting: set[tuple[int, int]] = set()
        self._taken = 0

    @contextmanager
    def take(self, priority: int) -> Iterator[None]:
        """Waits until a turn is free and nobody with a lower number wants it."""
        with self._changed:
            ticket = (priority, next(self._arrivals))
            self._waiting.add(ticket)
            try:
                self._changed.wait_for(lambda: self._taken < self._most() and min(self._waiting) == ticket)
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


# MERGED
# Works on several things at once, and gives their outcomes in order.


def ordered_map(
    work: Callable[[Item], T], items: Iterable[Item], width: Callable[[], int]
) -> Generator[T, None, None]:
    """One at a time it uses the caller's thread, so that Ctrl-C stops it. Nothing waits for the others."""
    begun: deque[Future[T]] = deque()
    for item in items:
        if not begun and width() == 1:
            yield work(item)
            continue
        begun.append(outcome := Future[T]())
        Thread(target=_fill, args=(outcome, work, item), daemon=True).start()
        # Twice as many are begun, so that one long piece of work leaves nobody idle.
        while len(begun) >= 2 * width():
            yield begun.popleft().result()
    yield from (each.result() for each in begun)


def _fill(outcome: Future[T], work: Callable[[Item], T], item: Item) -> None:
    try:
        outcome.set_result(work(item))
    except BaseException as error:  # noqa: BLE001 - The caller raises it.
        outcome.set_exception(error)
