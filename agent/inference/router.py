"""Sends one task's requests to the engine that the owner chose, and to the built-in one if that fails.

It runs beside the agent and not in the engine's process. So a wait on the network never looks like a stuck
engine, and a remote one goes on working while that process restarts.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, TypeVar

from agent.inference.engines import EngineRegistry
from agent.inference.requests import Embeddings, InferenceClient, Priority
from agent.inference.schemas import IMAGE_TASKS, EngineEntry, EngineTask, TaskRoute
from agent.times import Clock
from vlm_engine import Choice, Generation, ModelError, Question
from vlm_engine.remote import RemoteEngine, RequestLimits, Unavailable
from vlm_engine.types import Chat, Turn

# An alert waits 30 s for a check. With a fallback, most of that is left for the built-in engine.
ALERT_LIMITS = RequestLimits(connect_s=2, total_s=10, retries=0)
ALERT_LIMITS_WITHOUT_FALLBACK = RequestLimits(connect_s=3, total_s=25, retries=1, max_pause_s=2)
INTERACTIVE_LIMITS = RequestLimits(total_s=90, retries=1, max_pause_s=5)
BACKGROUND_LIMITS = RequestLimits()
COOLDOWN_S = 60
MAX_COOLDOWN_S = 3600

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Rest:
    entry: EngineEntry
    until: datetime
    cause: str


def limits_for(task: EngineTask, priority: int, route: TaskRoute) -> RequestLimits:
    if priority <= Priority.ALERT:
        return ALERT_LIMITS if route.fallback else ALERT_LIMITS_WITHOUT_FALLBACK
    if priority <= Priority.INTERACTIVE:
        return INTERACTIVE_LIMITS
    # Imported footage is checked on the thread that checks live events, and must not keep them waiting.
    return ALERT_LIMITS_WITHOUT_FALLBACK if task == "check" else BACKGROUND_LIMITS


class InferenceRouter:
    """Leaves an engine alone for a while after it has been unavailable, so that not every request waits."""

    def __init__(self, engines: EngineRegistry, local: InferenceClient, clock: Clock) -> None:
        self.local = local
        self._engines, self._clock = engines, clock
        self._rests: dict[tuple[str, RequestLimits | None], _Rest] = {}

    def inference(self, task: EngineTask) -> InferenceClient:
        return _TaskExecutor(self, task)

    def run(
        self,
        task: EngineTask,
        priority: int,
        has_pictures: bool,
        remotely: Callable[[RemoteEngine], T],
        locally: Callable[[], T],
    ) -> T:
        choices = self._engines.effective_config()
        if (route := choices.tasks.get(task)) is None:
            return locally()
        name, entry = route.engine, choices.engines[route.engine]
        if (
            has_pictures
            and route.fallback
            and not entry.keyless_endpoint.may_see_pictures
            and task not in IMAGE_TASKS
        ):
            return locally()  # As the owner set it up: words go there, and pictures stay here.
        try:
            return self._ask(route, entry, limits_for(task, priority, route), remotely)
        except ModelError as error:
            self._engines.usage.note_failure(name, str(error), fell_back=route.fallback)
            if not route.fallback:
                raise
            log.warning("The built-in engine stands in for %s, to %s: %s", name, task, error)
        return locally()

    def _ask(
        self,
        route: TaskRoute,
        entry: EngineEntry,
        limits: RequestLimits,
        remotely: Callable[[RemoteEngine], T],
    ) -> T:
        name = route.engine
        for key in ((name, None), (name, limits)):
            if (rest := self._rests.get(key)) and rest.entry == entry and self._clock() < rest.until:
                raise Unavailable(f"{rest.cause}; it is being left alone for a while")
        try:
            return remotely(self._engines.open_entry(name, entry, limits))
        except Unavailable as error:
            # One that is too slow for alerts may still be quick enough to describe.
            until = self._clock() + timedelta(seconds=min(error.wait_s or COOLDOWN_S, MAX_COOLDOWN_S))
            # With no fallback, only the backlog is spared the wait, since indexing queues behind it.
            if error.wait_s or route.fallback or limits == BACKGROUND_LIMITS:
                self._rests[name, None if error.wait_s else limits] = _Rest(entry, until, str(error))
            raise


@dataclass(frozen=True, slots=True)
class _TaskExecutor:
    router: InferenceRouter
    task: EngineTask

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
