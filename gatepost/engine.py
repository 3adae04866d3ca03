"""The VLM and the embedder as commands use them, in this process or in another."""

import resource
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict
from typing import Any, Protocol

from agent.errors import BadInput
from agent.inference.requests import InferenceClient, Priority
from gatepost.models import ModelRegistry
from gatepost.rpc.messages import (
    AnsweredQuestion,
    ChooseRequest,
    ChooseResult,
    GenerateRequest,
    GenerateResult,
    ModelStatus,
    ModelStatuses,
    PromptRequest,
)
from gatepost.server.chat import LocalChatService
from vlm_engine import Engine, ExpertUse, Generation, ModelError, Question, Status, Trace
from vlm_engine.images import LazyImages
from vlm_engine.memory import MemoryMonitor

POLL_S = 0.1
RELEASE_MEMORY_INTERVAL_S = 1.0


class GenerationHandle(Protocol):
    def poll(self) -> str | GenerateResult:
        """After a short wait: the text so far, or the finished answer."""

    def close(self) -> None:
        """Cancels it, if it is still under way."""


class EngineClient(Protocol):
    """A request's model, words and pictures are the caller's, so their faults are `BadInput`."""

    @property
    def inference(self) -> InferenceClient: ...

    def start_writing(self, request: GenerateRequest) -> GenerationHandle: ...

    def choose(self, request: ChooseRequest) -> ChooseResult: ...

    def loaded_model(self) -> str | None: ...

    def statuses(self) -> ModelStatuses: ...


class LocalEngine:
    """`is_alone` is for a command's own process, where no camera is watched."""

    def __init__(self, models: ModelRegistry, *, is_alone: bool) -> None:
        self._is_alone = is_alone
        self.inference = models.inference
        self._models, self._relief = models, MemoryMonitor(models.holders)
        self.guests = LocalChatService(models.vlm)

    def release_memory(self) -> None:
        """Frees memory that is short or idle. Call it every `RELEASE_MEMORY_INTERVAL_S`."""
        self._models.update_disk_reserve()
        self._relief.check()
        if large := self._models.vlm.large:
            large.unload_if_idle()

    def start_writing(self, request: GenerateRequest) -> GenerationHandle:
        return _LocalWriting(self._borrow(request), request)

    def choose(self, request: ChooseRequest) -> ChooseResult:
        questions = [Question(text, request.options) for text in request.questions]
        with _as_bad_input(), self._borrow(request) as engine:
            choices = engine.choose(
                questions,
                LazyImages(request.pictures),
                system=request.system,
                priority=Priority.INTERACTIVE,
            )
        pairs = zip(request.questions, choices, strict=True)
        return ChooseResult(
            model=engine.model, answers=[AnsweredQuestion(question=q, **asdict(c)) for q, c in pairs]
        )

    def loaded_model(self) -> str | None:
        return self._models.vlm.model_in_use()

    def statuses(self) -> ModelStatuses:
        return ModelStatuses(models=[ModelStatus(**_fields(e.status)) for e in self._models.vlm.engines()])

    def _borrow(self, request: PromptRequest[Any]) -> AbstractContextManager[Engine]:
        has_pictures = bool(request.pictures)
        return self._models.vlm.acquire(request.choice, is_alone=self._is_alone, has_pictures=has_pictures)


class _LocalWriting:
    def __init__(self, loan: AbstractContextManager[Engine], request: GenerateRequest) -> None:
        with _as_bad_input(), ExitStack() as stack:
            engine = stack.enter_context(loan)
            engine.load(Priority.INTERACTIVE)
            self._trace = Trace() if request.wants_trace else None
            stream = engine.stream(
                request.prompt,
                LazyImages(request.pictures),
                request.max_tokens,
                system=request.system,
                schema=request.json_schema,
                trace=self._trace,
                priority=Priority.INTERACTIVE,
            )
            self._model, self._kv = engine.model, engine.status.kv or "off"
            self._stream = stack.enter_context(stream)
            self._held = stack.pop_all()

    def poll(self) -> str | GenerateResult:
        if not self._stream.wait(POLL_S):
            return self._stream.text
        with _as_bad_input():
            fields = _fields(self._stream.result())
        trace = self._trace.to_json() if self._trace else None
        return GenerateResult(
            model=self._model, kv=self._kv, **fields, peak_rss_mb=_peak_rss_mb(), trace=trace
        )

    def close(self) -> None:
        self._held.close()


def _fields(record: Generation | Status) -> dict[str, Any]:
    return {
        name: each.figures() if isinstance(each, ExpertUse) else each for name, each in vars(record).items()
    }


@contextmanager
def _as_bad_input() -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise BadInput(str(error)) from error


def _peak_rss_mb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 10**6, 1)
