"""Sends one task's requests to the engine that the owner chose, and to the built-in one if that fails.

It runs beside the agent and not in the engine's process. So a wait on the network never looks like a stuck
engine, and a remote one goes on working while that process restarts.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, TypeVar

from agent.clock import Clock
from agent.engines.book import Engines
from agent.engines.entries import PICTURES_ONLY, Entry, Route, Task
from agent.jobs.executor import Embeddings, Executor, Priority
from vlm_engine import Choice, Generation, ModelError, Question
from vlm_engine.chat import Chat, Turn
from vlm_engine.remote import Limits, RemoteEngine, Unavailable

# An alert waits 30 s for a check. With a fallback, most of that is left for the built-in engine.
FOR_AN_ALERT = Limits(connect_s=2, whole_s=10, retries=0)
FOR_AN_ALERT_ALONE = Limits(connect_s=3, whole_s=25, retries=1, longest_pause_s=2)
FOR_A_PERSON = Limits(whole_s=90, retries=1, longest_pause_s=5)
FOR_THE_REST = Limits()
REST_S = 60
LONGEST_REST_S = 3600

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Rest:
    entry: Entry
    until: datetime
    cause: str


def limits_for(task: Task, priority: int, route: Route) -> Limits:
    if priority <= Priority.ALERT:
        return FOR_AN_ALERT if route.fallback else FOR_AN_ALERT_ALONE
    if priority <= Priority.PERSON_WAITING:
        return FOR_A_PERSON
    # Imported footage is checked on the thread that checks live events, and must not keep them waiting.
    return FOR_AN_ALERT_ALONE if task == "check" else FOR_THE_REST


class Router:
    """Leaves an engine alone for a while after it has been unavailable, so that not every request waits."""

    def __init__(self, engines: Engines, local: Executor, clock: Clock) -> None:
        self.local = local
        self._engines, self._clock = engines, clock
        self._rests: dict[tuple[str, Limits | None], _Rest] = {}

    def executor(self, task: Task) -> Executor:
        return _TaskExecutor(self, task)

    def run(
        self,
        task: Task,
        priority: int,
        has_pictures: bool,
        remotely: Callable[[RemoteEngine], T],
        locally: Callable[[], T],
    ) -> T:
        choices = self._engines.in_force()
        if (route := choices.tasks.get(task)) is None:
            return locally()
        name, entry = route.engine, choices.engines[route.engine]
        if has_pictures and route.fallback and not entry.place.may_see_pictures and task not in PICTURES_ONLY:
            return locally()  # As the owner set it up: words go there, and pictures stay here.
        try:
            return self._ask(route, entry, limits_for(task, priority, route), remotely)
        except ModelError as error:
            self._engines.ledger.note_failure(name, str(error), fell_back=route.fallback)
            if not route.fallback:
                raise
            log.warning("The built-in engine stands in for %s, to %s: %s", name, task, error)
        return locally()

    def _ask(self, route: Route, entry: Entry, limits: Limits, remotely: Callable[[RemoteEngine], T]) -> T:
        name = route.engine
        for key in ((name, None), (name, limits)):
            if (rest := self._rests.get(key)) and rest.entry == entry and self._clock() < rest.until:
                raise Unavailable(f"{rest.cause}; it is being left alone for a while")
        try:
            return remotely(self._engines.open_entry(name, entry, limits))
        except Unavailable as error:
            # One that is too slow for alerts may still be quick enough to describe.
            until = self._clock() + timedelta(seconds=min(error.wait_s or REST_S, LONGEST_REST_S))
            # With no fallback, only the backlog is spared the wait, since indexing queues behind it.
            if error.wait_s or route.fallback or limits == FOR_THE_REST:
                self._rests[name, None if error.wait_s else limits] = _Rest(entry, until, str(error))
            raise


@dataclass(frozen=True, slots=True)
class _TaskExecutor:
    router: Router
    task: Task

    def embed_pictures(self, pictures: Sequence[bytes], priority: int) -> Embeddings:
        return self.router.local.embed_pictures(pictures, priority)

    def embed_text(self, text: str, priority: int) -> Embeddings:
        return self.router.local.embed_text(text, priority)

    def generate(self, prompt: str, pictures: Sequence[bytes], max_tokens: int, priority: int) -> Generation:
        return self.router.run(
            self.task,
            priority,
            bool(pictures),
            lambda remote: remote.chat(_chat(prompt, pictures, max_tokens)),
            lambda: self.router.local.generate(prompt, pictures, max_tokens, priority),
        )

    def generate_each(
        self, prompts: Sequence[str], pictures: Sequence[bytes], max_tokens: int, priority: int
    ) -> list[Generation]:
        return self.router.run(
            self.task,
            priority,
            bool(pictures),
            lambda remote: [remote.chat(_chat(prompt, pictures, max_tokens)) for prompt in prompts],
            lambda: self.router.local.generate_each(prompts, pictures, max_tokens, priority),
        )

    def choose(self, questions: Sequence[Question], pictures: Sequence[bytes], priority: int) -> list[Choice]:
        return self.router.run(
            self.task,
            priority,
            bool(pictures),
            lambda remote: [remote.decide(question, pictures) for question in questions],
            lambda: self.router.local.choose(questions, pictures, priority),
        )

    def fill_in(self, prompt: str, schema: Mapping[str, Any], max_tokens: int, priority: int) -> str | None:
        return self.router.run(
            self.task,
            priority,
            False,
            lambda remote: remote.generate(prompt, (), max_tokens, schema=schema).text,
            lambda: self.router.local.fill_in(prompt, schema, max_tokens, priority),
        )


def _chat(prompt: str, pictures: Sequence[bytes], max_tokens: int) -> Chat:
    return Chat((Turn("user", prompt, tuple(pictures)),), max_tokens)
