"""Who is working, and on what, from Celery's remote control."""

import logging
import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from gatepost.cluster.broker import BROKER_ERRORS, QUEUES, STATUS_COMMAND, make_app, queued
from web.host import Cluster, Worker

LOOK_EVERY_S = 1.5
ANSWER_WITHIN_S = 0.5
MOST_MISSED = 5
"""Roll calls. Loading a model can keep a worker from answering for a few."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Look:
    number: int = 0
    workers: dict[str, Worker] = field(default_factory=dict)
    missed: dict[str, int] = field(default_factory=dict)
    waiting: dict[str, set[str]] = field(default_factory=dict)
    """The ids of the tasks in each queue."""
    fault: str | None = None

    def accounts_for(self, task_id: str, queue: str) -> bool:
        """Whether a worker has it, or it is still in its queue."""
        in_hand = any(task_id in each.tasks for each in self.workers.values())
        return in_hand or task_id in self.waiting.get(queue, ())

    def as_cluster(self) -> Cluster:
        waiting = {name.rpartition(".")[2]: len(ids) for name, ids in self.waiting.items()}
        return Cluster(
            workers=[self.workers[name] for name in sorted(self.workers)], waiting=waiting, fault=self.fault
        )


class Roll:
    """It starts calling when it is first asked."""

    def __init__(self, url: str) -> None:
        self._app, self._look = make_app(url), Look()
        self._starting, self._stop = threading.Lock(), threading.Event()
        # It is kept, since opening one with TLS takes a tenth of a second of CPU.
        self._connection: Any = None

    def latest(self) -> Look:
        with self._starting:
            if not self._look.number:
                self._call()
                threading.Thread(target=self._keep_calling, name="roll", daemon=True).start()
        return self._look

    def close(self) -> None:
        self._stop.set()

    def _keep_calling(self) -> None:
        while not self._stop.wait(LOOK_EVERY_S):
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
            self._look = Look(before.number + 1, fault=f"the broker cannot be used: {cause}")
        else:
            missed = {name: before.missed.get(name, 0) + 1 for name in before.workers.keys() - present.keys()}
            late = {name: before.workers[name] for name, count in missed.items() if count <= MOST_MISSED}
            fault = None if late or present else "no worker is running"
            self._look = Look(before.number + 1, late | present, missed, waiting, fault)
        if self._look.fault and self._look.fault != before.fault:
            log.warning("Model jobs are waiting, since %s", self._look.fault)

    def _ask(self) -> tuple[dict[str, Worker], dict[str, set[str]]]:
        # The queues go first, so that a task that is taken meanwhile is seen in one place or the other.
        waiting = {name: set(queued(self._app, name)) for name in QUEUES}
        self._app.control.mailbox.unclaimed.clear()  # Celery would keep every late reply for ever.
        self._connection = self._connection or self._app.connection_for_write()
        replies = self._app.control.broadcast(
            STATUS_COMMAND, reply=True, timeout=ANSWER_WITHIN_S, connection=self._connection
        )
        return _present([pair for reply in replies for pair in reply.items()]), waiting


def _present(replies: list[tuple[str, Any]]) -> dict[str, Worker]:
    """Namesakes are numbered from the oldest, or the tasks of all but one would seem lost."""
    sound = []
    for name, status in replies:
        try:
            sound.append((float(status["started_s"]), Worker.model_validate({**status, "name": name})))
        except (ValueError, TypeError, KeyError):
            log.info("Passing over %s, which is stuck or of another version: %.200r", name, status)
    present, seen = {}, Counter[str]()
    for _, worker in sorted(sound, key=lambda pair: pair[0]):
        seen[worker.name] += 1
        name = worker.name if seen[worker.name] == 1 else f"{worker.name} ({seen[worker.name]})"
        present[name] = worker.model_copy(update={"name": name})
    return present
