"""Sends each task's requests to the engine that the owner chose, with the built-in one as the fallback.

The router runs in the server and not in the engine process. So waiting for the network is never mistaken
for a hung engine, and a remote engine stays usable while that process restarts.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, cast

from agent.inference.engines import EngineRegistry
from agent.inference.handlers import JsonSchema, run_on_vlm
from agent.inference.requests import InferenceClient, InferenceRequest, Priority, ResultT, VlmRequest
from agent.inference.schemas import IMAGE_TASKS, EngineEntry, EngineTask, TaskRoute
from agent.times import Clock
from vlm_engine import Chat, Choice, Generation, ModelError, Question, Turn
from vlm_engine.images import LazyImages
from vlm_engine.remote import RemoteEngine, RequestLimits, Unavailable

ALERT_LIMITS = RequestLimits(connect_s=2, total_s=10, retries=0)
"""An alert waits 30 s for its check. This leaves most of that time for the fallback."""
ALERT_LIMITS_WITHOUT_FALLBACK = RequestLimits(connect_s=3, total_s=25, retries=1, max_pause_s=2)
INTERACTIVE_LIMITS = RequestLimits(total_s=90, retries=1, max_pause_s=5)
BACKGROUND_LIMITS = RequestLimits()
COOLDOWN_S = 60
"""How long an unavailable engine is skipped, unless its server says how long to wait."""
MAX_COOLDOWN_S = 3600

log = logging.getLogger(__name__)


def limits_for(task: EngineTask, priority: int, route: TaskRoute) -> RequestLimits:
    """Returns the timeouts and retries for a request to a remote engine."""
    if priority <= Priority.ALERT:
        return ALERT_LIMITS if route.fallback else ALERT_LIMITS_WITHOUT_FALLBACK
    if priority <= Priority.INTERACTIVE:
        return INTERACTIVE_LIMITS
    # Imported footage is checked on the thread that checks live events, and must not keep them waiting.
    return ALERT_LIMITS_WITHOUT_FALLBACK if task == "check" else BACKGROUND_LIMITS


@dataclass(frozen=True, slots=True)
class _Cooldown:
    entry: EngineEntry
    """The engine's settings when it failed. Changing them ends the cooldown."""
    until: datetime
    cause: str


class InferenceRouter:
    """Routes requests by task. It skips an engine that was unavailable, so that not every request waits."""

    def __init__(self, engines: EngineRegistry, local: InferenceClient, clock: Clock) -> None:
        self._engines, self._local, self._clock = engines, local, clock
        self._cooldowns: dict[tuple[str, RequestLimits | None], _Cooldown] = {}
        """Keyed by engine name and the time limits that it exceeded. None stands for all limits."""

    def inference(self, task: EngineTask) -> InferenceClient:
        """Returns a client whose requests are routed as this task's."""
        return _TaskClient(self, task)

    def submit(self, task: EngineTask, request: InferenceRequest[ResultT]) -> ResultT:
        if isinstance(request, VlmRequest):
            return cast(ResultT, self._route(task, request))
        return self._local.submit(request)

    def _route(self, task: EngineTask, request: VlmRequest[ResultT]) -> ResultT:
        config = self._engines.effective_config()
        if (route := config.tasks.get(task)) is None:
            return self._local.submit(request)
        name, entry = route.engine, config.engines[route.engine]
        is_text_only = not entry.keyless_endpoint.may_see_pictures and task not in IMAGE_TASKS
        if request.images and is_text_only and route.fallback:
            return self._local.submit(request)  # The owner chose to keep images here, so it is no failure.
        try:
            limits = limits_for(task, request.priority, route)
            return cast(ResultT, self._run_remotely(request, route, entry, limits))
        except ModelError as error:
            self._engines.usage.note_failure(name, str(error), fell_back=route.fallback)
            if not route.fallback:
                raise
            log.warning("Engine %s failed, so the built-in engine does the %s task: %s", name, task, error)
        return self._local.submit(request)

    def _run_remotely(
        self, request: VlmRequest[Any], route: TaskRoute, entry: EngineEntry, limits: RequestLimits
    ) -> object:
        name = route.engine
        for key in ((name, None), (name, limits)):
            cooldown = self._cooldowns.get(key)
            if cooldown and cooldown.entry == entry and self._clock() < cooldown.until:
                raise Unavailable(f"{cooldown.cause}; it will be tried again later")
        try:
            engine = self._engines.open_entry(name, entry, limits)
            return run_on_vlm(request, _RemoteVlm(engine, request.images))
        except Unavailable as error:
            # With no fallback, only background work is failed early, because indexing queues behind it.
            if error.wait_s or route.fallback or limits == BACKGROUND_LIMITS:
                until = self._clock() + timedelta(seconds=min(error.wait_s or COOLDOWN_S, MAX_COOLDOWN_S))
                # An engine that is too slow for alerts may still be quick enough for descriptions.
                self._cooldowns[name, None if error.wait_s else limits] = _Cooldown(entry, until, str(error))
            raise


@dataclass(frozen=True, slots=True)
class _TaskClient:
    router: InferenceRouter
    task: EngineTask

    def submit(self, request: InferenceRequest[ResultT]) -> ResultT:
        return self.router.submit(self.task, request)


@dataclass(frozen=True, slots=True)
class _RemoteVlm:
    """A `Vlm` on a remote engine."""

    engine: RemoteEngine
    images: Sequence[bytes]

    def has_parameters(self, at_least: int) -> bool:
        return True  # Its size is unknown, and the owner chose it for this task.

    def generate(self, prompt: str, max_tokens: int, schema: JsonSchema | None = None) -> Generation:
        if schema is not None:
            return self.engine.generate(prompt, LazyImages(self.images), max_tokens, schema=schema)
        # A chat takes the images as they are, where `generate` would encode them again.
        return self.engine.chat(Chat((Turn("user", prompt, tuple(self.images)),), max_tokens))

    def generate_each(self, prompts: Sequence[str], max_tokens: int) -> list[Generation]:
        return [self.generate(prompt, max_tokens) for prompt in prompts]

    def choose(self, questions: Sequence[Question]) -> list[Choice]:
        return [self.engine.decide(question, self.images) for question in questions]
