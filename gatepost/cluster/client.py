"""Sends model requests to the workers, and keeps track of which are running."""

import json
import logging
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from celery.states import READY_STATES
from pydantic import ValidationError

from agent.inference.requests import Embeddings, NoWorkerAvailable, Priority
from agent.inference.schemas import ClusterStatus, WorkerStatus
from gatepost.cluster import work
from gatepost.cluster.broker import (
    BROKER_ERRORS,
    MAX_TASK_S,
    QUEUES,
    STATUS_COMMAND,
    make_app,
    queue_for,
    queued,
    withdraw,
)
from gatepost.cluster.work import Outcome, Work
from vlm_engine import Choice, Generation, ModelError, Question

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 1.5
ANSWER_WITHIN_S = 0.5
MAX_MISSED_POLLS = 5
"""Roll calls. Loading a model can keep a worker from answering for a few."""

TIMEOUT_S = {Priority.ALERT: 30, Priority.INTERACTIVE: 300}
MAX_SENDS = 2
"""Of a task that vanishes. It may be what killed its worker."""
POLLS_UNTIL_LOST = 3
URGENT_FOR_S = 2.0

# MERGED
# Who is working, and on what, from Celery's remote control.


@dataclass(frozen=True)
class ClusterSnapshot:
    number: int = 0
    workers: dict[str, WorkerStatus] = field(default_factory=dict)
    missed: dict[str, int] = field(default_factory=dict)
    waiting: dict[str, set[str]] = field(default_factory=dict)
    """The ids of the tasks in each queue."""
    fault: str | None = None

    def accounts_for(self, task_id: str, queue: str) -> bool:
        """Whether a worker has it, or it is still in its queue."""
        in_hand = any(task_id in each.tasks for each in self.workers.values())
        return in_hand or task_id in self.waiting.get(queue, ())

    def status(self) -> ClusterStatus:
        waiting = {name.rpartition(".")[2]: len(ids) for name, ids in self.waiting.items()}
        return ClusterStatus(
            workers=[self.workers[name] for name in sorted(self.workers)], waiting=waiting, fault=self.fault
        )


class WorkerRegistry:
    """It starts calling when it is first asked."""

    def __init__(self, url: str) -> None:
        self._app, self._look = make_app(url), ClusterSnapshot()
        self._starting, self._stop = threading.Lock(), threading.Event()
        # It is kept, since opening one with TLS takes a tenth of a second of CPU.
        self._connection: Any = None

    def latest(self) -> ClusterSnapshot:
        with self._starting:
            if not self._look.number:
                self._call()
                threading.Thread(target=self._keep_calling, name="roll", daemon=True).start()
        return self._look

    def close(self) -> None:
        self._stop.set()

    def _keep_calling(self) -> None:
        while not self._stop.wait(POLL_INTERVAL_S):
            self._call()
        self._hang_up()

    def _hang_up(self) -> None:
        if connection := self._connection:
            self._connection = None
            connection.collect()

    def _call(self) -> None:
        before = self._look
        try:
            present, waiting = self._ask()
        except Exception as error:  # noqa: BLE001 - Whatever is wrong, the next call may be answered.
            self._hang_up()
            cause = error if isinstance(error, BROKER_ERRORS) else type(error).__name__
            self._look = ClusterSnapshot(before.number + 1, fault=f"the broker cannot be used: {cause}")
        else:
            missed = {name: before.missed.get(name, 0) + 1 for name in before.workers.keys() - present.keys()}
            late = {name: before.workers[name] for name, count in missed.items() if count <= MAX_MISSED_POLLS}
            fault = None if late or present else "no worker is running"
            self._look = ClusterSnapshot(before.number + 1, late | present, missed, waiting, fault)
        if self._look.fault and self._look.fault != before.fault:
            log.warning("Model jobs are waiting, since %s", self._look.fault)

    def _ask(self) -> tuple[dict[str, WorkerStatus], dict[str, set[str]]]:
        # The queues go first, so that a task that is taken meanwhile is seen in one place or the other.
        waiting = {name: set(queued(self._app, name)) for name in QUEUES}
        self._app.control.mailbox.unclaimed.clear()  # Celery would keep every late reply for ever.
        self._connection = self._connection or self._app.connection_for_write()
        replies = self._app.control.broadcast(
            STATUS_COMMAND, reply=True, timeout=ANSWER_WITHIN_S, connection=self._connection
        )
        return _present([pair for reply in replies for pair in reply.items()]), waiting


def _present(replies: list[tuple[str, Any]]) -> dict[str, WorkerStatus]:
    """Namesakes are numbered from the oldest, or the tasks of all but one would seem lost."""
    sound = []
    for name, status in replies:
        try:
            sound.append((float(status["started_s"]), WorkerStatus.model_validate({**status, "name": name})))
        except (ValueError, TypeError, KeyError):
            log.info("Passing over %s, which is stuck or of another version: %.200r", name, status)
    present, seen = {}, Counter[str]()
    for _, worker in sorted(sound, key=lambda pair: pair[0]):
        seen[worker.name] += 1
        name = worker.name if seen[worker.name] == 1 else f"{worker.name} ({seen[worker.name]})"
        present[name] = worker.model_copy(update={"name": name})
    return present


# MERGED
# Hands tasks to the workers, and waits for each. Only this side stores anything.


class _Lost(Exception):
    """No worker has the task, and no queue."""


class ClusterClient:
    def __init__(self, url: str) -> None:
        self.workers, self._app = WorkerRegistry(url), make_app(url)
        self._urgent_until_s = 0.0

    def close(self) -> None:
        self.workers.close()

    def job_slots(self) -> int:
        """One for each worker, so that no task waits behind another job's.

        A worker is left free while anything urgent goes on, or each of its many steps would wait for a job's.
        """
        return max(0, len(self.workers.latest().workers) - (time.monotonic() < self._urgent_until_s))

    def embed_pictures(self, pictures: Sequence[bytes], priority: int) -> Embeddings:
        return self.call(work.EmbedPictures(pictures=pictures), priority).as_embeddings()

    def embed_text(self, text: str, priority: int) -> Embeddings:
        return self.call(work.EmbedText(text=text), priority).as_embeddings()

    def generate(self, prompt: str, pictures: Sequence[bytes], max_tokens: int, priority: int) -> Generation:
        return self.call(
            work.Generate(prompt=prompt, pictures=pictures, max_tokens=max_tokens), priority
        ).generation

    def generate_each(
        self, prompts: Sequence[str], pictures: Sequence[bytes], max_tokens: int, priority: int
    ) -> list[Generation]:
        task = work.GenerateEach(prompts=prompts, pictures=pictures, max_tokens=max_tokens)
        return self.call(task, priority).generations

    def choose(self, questions: Sequence[Question], pictures: Sequence[bytes], priority: int) -> list[Choice]:
        return self.call(work.Choose(questions=questions, pictures=pictures), priority).choices

    def fill_in(self, prompt: str, schema: Mapping[str, Any], max_tokens: int, priority: int) -> str | None:
        plain = json.loads(json.dumps(schema))
        return self.call(work.FillIn(prompt=prompt, json_schema=plain, max_tokens=max_tokens), priority).text

    def call(self, task: Work[Outcome], priority: int) -> Outcome:
        deadline_s = time.monotonic() + TIMEOUT_S.get(cast(Priority, priority), MAX_TASK_S)
        if fault := self.workers.latest().fault:
            raise NoWorkerAvailable(fault)
        for _ in range(MAX_SENDS):
            try:
                return _read(task, self._send(task, priority, deadline_s))
            except _Lost:
                log.warning("A task, %s, was lost with its worker or the broker", task.name)
                if self.workers.latest().fault:
                    break
            except BROKER_ERRORS as error:
                raise NoWorkerAvailable(f"the broker cannot be used: {error}") from error
        raise ModelError("its worker went away before it had answered")

    def _send(self, task: Work[Outcome], priority: int, deadline_s: float) -> object:
        arguments = {"request": task.model_dump_json(), "priority": int(priority)}
        key = self._app.send_task(task.name, kwargs=arguments, expires=MAX_TASK_S, kwargsrepr="{...}").id
        queue, sent_s, accounted = queue_for(priority), time.monotonic(), self.workers.latest().number
        while (found := self._app.backend.get_task_meta(key, cache=False))["status"] not in READY_STATES:
            look, now_s = self.workers.latest(), time.monotonic()
            if priority <= Priority.INTERACTIVE:
                self._urgent_until_s = now_s + URGENT_FOR_S
            if look.fault and withdraw(self._app, queue, key):  # The last worker went before it was taken.
                raise NoWorkerAvailable(look.fault)
            accounted = look.number if look.accounts_for(key, queue) else accounted
            if (is_lost := look.number - accounted >= POLLS_UNTIL_LOST) or now_s > deadline_s:
                if not withdraw(self._app, queue, key):
                    self._app.control.revoke(key)
                raise _Lost() if is_lost else ModelError("no worker answered in time")
            time.sleep(min(max((now_s - sent_s) / 50, 0.01), 0.2))
        self._app.backend.forget(key)
        return found["result"]


def _read(task: Work[Outcome], answer: object) -> Outcome:
    match answer:
        case {"outcome": str(text)}:
            try:
                return cast(Outcome, task.gives.model_validate_json(text))
            except ValidationError as error:
                raise ModelError(f"a worker's answer cannot be read: {error.errors()[0]['msg']}") from error
        case {"error": str(cause)}:
            raise ModelError(cause[:500])
    raise ModelError(f"a worker failed: {answer!r:.300}")
