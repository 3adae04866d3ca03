"""Sends model requests to the workers, and keeps track of which workers are running."""

import logging
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, cast

from celery.states import READY_STATES
from pydantic import TypeAdapter, ValidationError

from agent.inference.requests import InferenceRequest, NoWorkerAvailable, Priority, ResultT
from agent.inference.schemas import ClusterStatus, WorkerStatus
from common.text import format_list
from gatepost.cluster.broker import (
    BROKER_ERRORS,
    MAX_TASK_S,
    QUEUES,
    STATUS_COMMAND,
    TASK_VERSION,
    make_app,
    queue_for,
    queued_messages,
    task_name,
    withdraw,
)
from vlm_engine import ModelError

POLL_INTERVAL_S = 1.5
POLL_TIMEOUT_S = 0.5
MAX_MISSED_POLLS = 5
"""A worker that is loading a model can miss a few polls."""
POLLS_UNTIL_LOST = 3
"""A task is lost when this many polls find it neither in its queue nor on a worker."""
MAX_SENDS = 2
"""A lost task is sent only once more, because it may be what killed its worker."""
TIMEOUT_S: dict[int, float] = {Priority.ALERT: 30, Priority.INTERACTIVE: 300}
RESERVE_WORKER_S = 2.0
"""How long a worker is kept free of background jobs after an urgent request."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClusterSnapshot:
    """The workers and the queues at one poll."""

    poll_number: int = 0
    workers: dict[str, WorkerStatus] = field(default_factory=dict)
    missed_polls: dict[str, int] = field(default_factory=dict)
    queued_ids: dict[str, set[str]] = field(default_factory=dict)
    error: str | None = None
    """Why no task can be run now."""

    def has_task(self, task_id: str, queue: str) -> bool:
        is_running = any(task_id in worker.tasks for worker in self.workers.values())
        return is_running or task_id in self.queued_ids.get(queue, ())

    def status(self) -> ClusterStatus:
        waiting = {queue.rpartition(".")[2]: len(ids) for queue, ids in self.queued_ids.items()}
        workers = [self.workers[name] for name in sorted(self.workers)]
        return ClusterStatus(workers=workers, waiting=waiting, fault=self.error)


class WorkerRegistry:
    """Polls the workers through Celery's remote control, from the first call of `latest` on."""

    def __init__(self, url: str) -> None:
        self._app, self._snapshot = make_app(url), ClusterSnapshot()
        self._starting, self._stop = threading.Lock(), threading.Event()
        # Kept open, because a TLS handshake takes a tenth of a second of CPU.
        self._connection: Any = None

    def latest(self) -> ClusterSnapshot:
        with self._starting:
            if not self._snapshot.poll_number:
                self._poll()
                threading.Thread(target=self._keep_polling, name="worker-poll", daemon=True).start()
        return self._snapshot

    def close(self) -> None:
        self._stop.set()

    def _keep_polling(self) -> None:
        while not self._stop.wait(POLL_INTERVAL_S):
            self._poll()
        self._disconnect()

    def _disconnect(self) -> None:
        if connection := self._connection:
            self._connection = None
            connection.collect()

    def _poll(self) -> None:
        before = self._snapshot
        try:
            self._snapshot = self._take_snapshot(before)
        except Exception as error:  # noqa: BLE001 - Whatever is wrong, the next poll may succeed.
            self._disconnect()
            cause = error if isinstance(error, BROKER_ERRORS) else type(error).__name__
            message = f"the broker cannot be used: {cause}"
            self._snapshot = ClusterSnapshot(before.poll_number + 1, error=message)
        if self._snapshot.error and self._snapshot.error != before.error:
            log.warning("Model jobs are waiting, because %s", self._snapshot.error)

    def _take_snapshot(self, before: ClusterSnapshot) -> ClusterSnapshot:
        # The queues are read first, so that a task that is taken meanwhile is seen in one place or the other.
        queued_ids = {queue: set(queued_messages(self._app, queue)) for queue in QUEUES}
        self._app.control.mailbox.unclaimed.clear()  # Celery would keep every late reply for ever.
        self._connection = self._connection or self._app.connection_for_write()
        replies = self._app.control.broadcast(
            STATUS_COMMAND, reply=True, timeout=POLL_TIMEOUT_S, connection=self._connection
        )
        statuses = [pair for reply in replies for pair in reply.items()]
        present = _parse_workers(statuses)
        missed = {name: before.missed_polls.get(name, 0) + 1 for name in before.workers.keys() - present}
        late = {name: before.workers[name] for name, count in missed.items() if count <= MAX_MISSED_POLLS}
        error = None if late or present else "no worker is running"
        # It would take tasks from the same queues and fail them, and the jobs would run out of attempts.
        if others := sorted(name for name, status in statuses if _is_another_version(status)):
            error = f"another version of Gatepost runs on {format_list(others)}; upgrade it or stop it"
        return ClusterSnapshot(before.poll_number + 1, late | present, missed, queued_ids, error)


def _is_another_version(status: Any) -> bool:
    """Returns whether a worker's tasks differ from ours. A hung worker reports only an error."""
    return isinstance(status, dict) and "version" in status and status.get("task_version") != TASK_VERSION


def _parse_workers(replies: list[tuple[str, Any]]) -> dict[str, WorkerStatus]:
    """Returns the workers by name. Those that share a name are numbered, oldest first, so that all count."""
    valid = []
    for name, status in replies:
        try:
            valid.append((float(status["created_s"]), WorkerStatus.model_validate({**status, "name": name})))
        except (ValueError, TypeError, KeyError):
            log.info("Ignoring worker %s, which is hung or runs another version: %.200r", name, status)
    workers, counts = {}, Counter[str]()
    for _, worker in sorted(valid, key=lambda pair: pair[0]):
        counts[worker.name] += 1
        name = worker.name if counts[worker.name] == 1 else f"{worker.name} ({counts[worker.name]})"
        workers[name] = worker.model_copy(update={"name": name})
    return workers


class _TaskLost(Exception):
    """The task is neither in its queue nor on a worker."""


class ClusterClient:
    """An `InferenceClient` that runs each request on a worker. Workers store nothing."""

    def __init__(self, url: str) -> None:
        self.workers, self._app = WorkerRegistry(url), make_app(url)
        self._reserved_until_s = 0.0

    def close(self) -> None:
        self.workers.close()

    def job_slots(self) -> int:
        """Returns how many background jobs may run at once: one for each worker.

        One worker is kept free during urgent work, or each of its many requests would wait behind a job's.
        """
        num_reserved = 1 if time.monotonic() < self._reserved_until_s else 0
        snapshot = self.workers.latest()
        return 0 if snapshot.error else max(0, len(snapshot.workers) - num_reserved)

    def submit(self, request: InferenceRequest[ResultT]) -> ResultT:
        deadline_s = time.monotonic() + TIMEOUT_S.get(request.priority, MAX_TASK_S)
        if unavailable := self.workers.latest().error:
            raise NoWorkerAvailable(unavailable)
        for _ in range(MAX_SENDS):
            try:
                return _parse_reply(request, self._send_and_wait(request, deadline_s))
            except _TaskLost:
                log.warning("A task, %s, was lost with its worker or the broker", type(request).__name__)
                if self.workers.latest().error:
                    break
            except BROKER_ERRORS as error:
                raise NoWorkerAvailable(f"the broker cannot be used: {error}") from error
        raise ModelError("its worker went away before it had answered")

    def _send_and_wait(self, request: InferenceRequest[Any], deadline_s: float) -> object:
        name, queue = task_name(type(request)), queue_for(request.priority)
        body = TypeAdapter(type(request)).dump_json(request).decode()
        arguments = {"request": body, "priority": int(request.priority)}
        task_id = self._app.send_task(name, kwargs=arguments, expires=MAX_TASK_S, kwargsrepr="{...}").id
        sent_s, last_seen_poll = time.monotonic(), self.workers.latest().poll_number
        while (task := self._app.backend.get_task_meta(task_id, cache=False))["status"] not in READY_STATES:
            snapshot, now_s = self.workers.latest(), time.monotonic()
            if request.priority <= Priority.INTERACTIVE:
                self._reserved_until_s = now_s + RESERVE_WORKER_S
            if snapshot.error and withdraw(self._app, queue, task_id):  # No worker had started on it.
                raise NoWorkerAvailable(snapshot.error)
            if snapshot.has_task(task_id, queue):
                last_seen_poll = snapshot.poll_number
            is_lost = snapshot.poll_number - last_seen_poll >= POLLS_UNTIL_LOST
            if is_lost or now_s > deadline_s:
                if not withdraw(self._app, queue, task_id):
                    self._app.control.revoke(task_id)
                raise _TaskLost() if is_lost else ModelError("no worker answered in time")
            time.sleep(min(max((now_s - sent_s) / 50, 0.01), 0.2))  # A long task is checked less often.
        self._app.backend.forget(task_id)
        return task["result"]


def _parse_reply(request: InferenceRequest[ResultT], reply: object) -> ResultT:
    match reply:
        case {"result": str(text)}:
            try:
                return cast(ResultT, TypeAdapter(request.result_type()).validate_json(text))
            except ValidationError as error:
                raise ModelError(f"a worker's answer cannot be read: {error.errors()[0]['msg']}") from error
        case {"error": str(cause)}:
            raise ModelError(cause[:500])
    raise ModelError(f"a worker failed: {reply!r:.300}")
