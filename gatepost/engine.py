"""The VLM and the embedder as commands use them, in this process or in another."""

import resource
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict
from typing import Protocol

from agent.errors import BadInput
from agent.jobs.executor import Executor, Pictures, Priority
from gatepost.models import Models
from gatepost.service import ChooseRequest, Chosen, Decision, Generated, GenerateRequest
from vlm_engine import Engine, ModelError, Question

POLL_S = 0.1


class Writing(Protocol):
    def poll(self) -> str | Generated:
        """After a short wait: the text so far, or the finished answer."""

    def close(self) -> None:
        """Cancels it, if it is still under way."""


class EngineHost(Protocol):
    """A request's model, words and pictures are the caller's, so their faults are `BadInput`."""

    @property
    def executor(self) -> Executor: ...

    def start_writing(self, request: GenerateRequest) -> Writing: ...

    def choose(self, request: ChooseRequest) -> Chosen: ...

    def loaded_model(self) -> str | None: ...


class LocalEngine:
    """`is_alone` is for a command's own process, where no camera is watched."""

    def __init__(self, models: Models, *, is_alone: bool) -> None:
        self._is_alone = is_alone
        self.executor = models.executor
        self._models = models

    def start_writing(self, request: GenerateRequest) -> Writing:
        return _LocalWriting(self._models.vlm.lend(request.choice, is_alone=self._is_alone), request)

    def choose(self, request: ChooseRequest) -> Chosen:
        questions = [Question(text, request.options) for text in request.questions]
        with _as_bad_input(), self._models.vlm.lend(request.choice, is_alone=self._is_alone) as engine:
            choices = engine.choose(
                questions,
                Pictures(request.pictures),
                system=request.system,
                priority=Priority.PERSON_WAITING,
            )
        pairs = zip(request.questions, choices, strict=True)
        return Chosen(model=engine.model, answers=[Decision(question=q, **asdict(c)) for q, c in pairs])

    def loaded_model(self) -> str | None:
        return self._models.vlm.model_in_use()


class _LocalWriting:
    def __init__(self, loan: AbstractContextManager[Engine], request: GenerateRequest) -> None:
        with _as_bad_input(), ExitStack() as stack:
            engine = stack.enter_context(loan)
            stream = engine.stream(
                request.prompt,
                Pictures(request.pictures),
                request.max_tokens,
                system=request.system,
                schema=request.json_schema,
                priority=Priority.PERSON_WAITING,
            )
            self._model, self._kv = engine.model, engine.status.kv or "off"
            self._stream = stack.enter_context(stream)
            self._held = stack.pop_all()

    def poll(self) -> str | Generated:
        if not self._stream.wait(POLL_S):
            return self._stream.text
        with _as_bad_input():
            return Generated(
                model=self._model, kv=self._kv, **asdict(self._stream.result()), peak_rss_mb=_peak_rss_mb()
            )

    def close(self) -> None:
        self._held.close()


@contextmanager
def _as_bad_input() -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise BadInput(str(error)) from error


def _peak_rss_mb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20, 1)
