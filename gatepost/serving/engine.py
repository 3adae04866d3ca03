"""The engine's process, and the server's way to it."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar, TypeVarTuple
from uuid import UUID, uuid4

from agent.errors import BadInput
from agent.health.problem import Problem
from agent.jobs.executor import Embeddings, Executor
from gatepost.engine import TEND_EVERY_S, LocalEngine, Writing
from gatepost.errors import FAILED, CommandError
from gatepost.models import Models
from gatepost.requests.models import ChooseRequest, Chosen, Generated, GenerateRequest, ModelStatuses
from gatepost.serving.child import SendReport
from gatepost.serving.overview import Overview
from gatepost.serving.priority import lower_process_priority
from gatepost.serving.supervisor import CallFailed, ChildLost, Supervisor
from gatepost.settings import Settings
from vlm_engine import Choice, Generation, ModelError, Question, scheduler
from web.host import Download, EngineFigures, LoadedModel, MemoryPlan
from web.host import Models as ModelList

log = logging.getLogger(__name__)

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")


class EngineWork(LocalEngine):
    """Each call comes on its own thread, and waits in the engine's queue."""

    def __init__(self, make_models: type[Models], settings: Settings, _: SendReport) -> None:
        lower_process_priority()
        super().__init__(make_models(settings), is_alone=False)
        self._writings: dict[UUID, Writing] = {}
        self._overview = Overview(settings, self._models)

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(TEND_EVERY_S):
            self.tend()

    def for_guests(self, method: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        return method(self.guests, *arguments)

    def begin(self, request: GenerateRequest) -> UUID:
        """Returns the ticket by which the server follows it."""
        self._writings[ticket := uuid4()] = self.start_writing(request)
        return ticket

    def poll(self, ticket: UUID) -> str | Generated | None:
        """None for a ticket from before a restart."""
        return self._writings[ticket].poll() if ticket in self._writings else None

    def end(self, ticket: UUID) -> None:
        if writing := self._writings.pop(ticket, None):
            writing.close()

    def embed_pictures(self, pictures: Sequence[bytes], priority: int) -> Embeddings:
        return self.executor.embed_pictures(pictures, priority)

    def embed_text(self, text: str, priority: int) -> Embeddings:
        return self.executor.embed_text(text, priority)

    def generate(self, prompt: str, pictures: Sequence[bytes], max_tokens: int, priority: int) -> Generation:
        return self._overview.count(self.executor.generate(prompt, pictures, max_tokens, priority))

    def generate_each(
        self, prompts: Sequence[str], pictures: Sequence[bytes], max_tokens: int, priority: int
    ) -> list[Generation]:
        written = self.executor.generate_each(prompts, pictures, max_tokens, priority)
        return [self._overview.count(each) for each in written]

    def judge(self, questions: Sequence[Question], pictures: Sequence[bytes], priority: int) -> list[Choice]:
        return self.executor.choose(questions, pictures, priority)

    def fill_in(self, prompt: str, schema: Mapping[str, Any], max_tokens: int, priority: int) -> str | None:
        return self.executor.fill_in(prompt, schema, max_tokens, priority)

    def figures(self) -> EngineFigures:
        models = [LoadedModel.model_validate(each.model_dump()) for each in self.statuses().models]
        return EngineFigures(queue_depth=scheduler.num_jobs(), writing=self._overview.writing, models=models)

    def progress(self) -> int:
        return scheduler.num_steps()

    def problems(self) -> list[Problem]:
        return self._models.problems()

    def plan(self) -> MemoryPlan:
        return self._overview.plan()

    def models(self) -> ModelList:
        return self._overview.models()

    def choose_model(self, model: str | None, is_large: bool) -> None:
        self._overview.choose(model, is_large)

    def download(self) -> None:
        self._overview.download()

    def downloads(self) -> list[Download]:
        return self._overview.downloads.all()


class _RelayedExecutor:
    def __init__(self, process: Supervisor[EngineWork]) -> None:
        self._process = process

    def embed_pictures(self, pictures: Sequence[bytes], priority: int) -> Embeddings:
        return self._call(EngineWork.embed_pictures, pictures, priority)

    def embed_text(self, text: str, priority: int) -> Embeddings:
        return self._call(EngineWork.embed_text, text, priority)

    def generate(self, prompt: str, pictures: Sequence[bytes], max_tokens: int, priority: int) -> Generation:
        return self._call(EngineWork.generate, prompt, pictures, max_tokens, priority)

    def generate_each(
        self, prompts: Sequence[str], pictures: Sequence[bytes], max_tokens: int, priority: int
    ) -> list[Generation]:
        return self._call(EngineWork.generate_each, prompts, pictures, max_tokens, priority)

    def choose(self, questions: Sequence[Question], pictures: Sequence[bytes], priority: int) -> list[Choice]:
        return self._call(EngineWork.judge, questions, pictures, priority)

    def fill_in(self, prompt: str, schema: Mapping[str, Any], max_tokens: int, priority: int) -> str | None:
        return self._call(EngineWork.fill_in, prompt, schema, max_tokens, priority)

    def _call(self, method: Callable[[EngineWork, *Arguments], T], *arguments: *Arguments) -> T:
        try:
            return self._process.call(method, *arguments)
        except CallFailed as error:
            raise ModelError(str(error)) from error


class RelayedEngine:
    def __init__(self, process: Supervisor[EngineWork]) -> None:
        self._process = process
        self.executor: Executor = _RelayedExecutor(process)
        self._problems: list[Problem] = []
        self._asking = threading.Lock()

    def problems(self) -> list[Problem]:
        """The engine's last answer. It asks again in the background, so the caller never waits."""
        if self._asking.acquire(blocking=False):
            threading.Thread(target=self._ask_for_problems, name="model-problems", daemon=True).start()
        return self._problems

    def _ask_for_problems(self) -> None:
        try:
            self._problems = self._process.call(EngineWork.problems)
        except CallFailed as error:  # The supervisor reports an engine that is down.
            log.debug("The engine did not list its problems: %s", error)
        finally:
            self._asking.release()

    def start_writing(self, request: GenerateRequest) -> Writing:
        with _for_a_command():
            return _RelayedWriting(self._process, self._process.call(EngineWork.begin, request))

    def choose(self, request: ChooseRequest) -> Chosen:
        with _for_a_command():
            return self._process.call(EngineWork.choose, request)

    def loaded_model(self) -> str | None:
        with _for_a_command():
            return self._process.call(EngineWork.loaded_model)

    def statuses(self) -> ModelStatuses:
        with _for_a_command():
            return self._process.call(EngineWork.statuses)


@dataclass(frozen=True)
class _RelayedWriting:
    process: Supervisor[EngineWork]
    ticket: UUID

    def poll(self) -> str | Generated:
        with _for_a_command():
            if (so_far := self.process.call(EngineWork.poll, self.ticket)) is None:
                raise ChildLost("The engine process was restarted before it had answered")
            return so_far

    def close(self) -> None:
        try:
            self.process.call(EngineWork.end, self.ticket)
        except ChildLost as error:
            log.debug("There is nothing left to cancel: %s", error)


@contextmanager
def _for_a_command() -> Iterator[None]:
    try:
        yield
    except ChildLost as error:
        raise CommandError(f"{error}. Run the command again.", FAILED) from error
    except CallFailed as error:
        raise BadInput(str(error)) from error
