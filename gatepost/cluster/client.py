"""Hands tasks to the workers, and waits for each. Only this side stores anything."""

import json
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any, cast

from celery.states import READY_STATES
from pydantic import ValidationError

from agent.jobs.executor import Embeddings, NobodyThere, Priority
from gatepost.cluster import work
from gatepost.cluster.broker import BROKER_ERRORS, LONGEST_TASK_S, make_app, queue_for, withdraw
from gatepost.cluster.roll import Roll
from gatepost.cluster.work import Outcome, Work
from vlm_engine import Choice, Generation, ModelError, Question

PATIENCE_S = {Priority.ALERT: 30, Priority.PERSON_WAITING: 300}
MOST_SENDINGS = 2
"""Of a task that vanishes. It may be what killed its worker."""
LOOKS_TO_LOSE = 3
URGENT_FOR_S = 2.0

log = logging.getLogger(__name__)


class _Lost(Exception):
    """No worker has the task, and no queue."""


class ClusterExecutor:
    def __init__(self, url: str) -> None:
        self.roll, self._app = Roll(url), make_app(url)
        self._urgent_until_s = 0.0

    def close(self) -> None:
        self.roll.close()

    def room_for_jobs(self) -> int:
        """One for each worker, so that no task waits behind another job's.

        A worker is left free while anything urgent goes on, or each of its many steps would wait for a job's.
        """
        return max(0, len(self.roll.latest().workers) - (time.monotonic() < self._urgent_until_s))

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
        deadline_s = time.monotonic() + PATIENCE_S.get(cast(Priority, priority), LONGEST_TASK_S)
        if fault := self.roll.latest().fault:
            raise NobodyThere(fault)
        for _ in range(MOST_SENDINGS):
            try:
                return _read(task, self._send(task, priority, deadline_s))
            except _Lost:
                log.warning("A task, %s, was lost with its worker or the broker", task.name)
                if self.roll.latest().fault:
                    break
            except BROKER_ERRORS as error:
                raise NobodyThere(f"the broker cannot be used: {error}") from error
        raise ModelError("its worker went away before it had answered")

    def _send(self, task: Work[Outcome], priority: int, deadline_s: float) -> object:
        arguments = {"request": task.model_dump_json(), "priority": int(priority)}
        key = self._app.send_task(task.name, kwargs=arguments, expires=LONGEST_TASK_S, kwargsrepr="{...}").id
        queue, sent_s, accounted = queue_for(priority), time.monotonic(), self.roll.latest().number
        while (found := self._app.backend.get_task_meta(key, cache=False))["status"] not in READY_STATES:
            look, now_s = self.roll.latest(), time.monotonic()
            if priority <= Priority.PERSON_WAITING:
                self._urgent_until_s = now_s + URGENT_FOR_S
            if look.fault and withdraw(self._app, queue, key):  # The last worker went before it was taken.
                raise NobodyThere(look.fault)
            accounted = look.number if look.accounts_for(key, queue) else accounted
            if (is_lost := look.number - accounted >= LOOKS_TO_LOSE) or now_s > deadline_s:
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
