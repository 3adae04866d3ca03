"""The built-in engine as the `generate`, `choose` and `models` commands use it."""

import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict
from typing import Protocol, TypeVar, TypeVarTuple
from uuid import UUID, uuid4

from pydantic import BaseModel, JsonValue

from agent.errors import BadInput
from agent.inference.requests import InferenceClient, InferenceRequest, Priority, ResultT
from gatepost.models import ModelRegistry
from gatepost.planning.model_choice import ModelChoice
from vlm_engine import Engine, ExpertUse, ModelError, Question, Status, Trace
from vlm_engine.images import LazyImages
from vlm_engine.memory import MemoryMonitor
from vlm_engine.types import Finish

POLL_TIMEOUT_S = 0.1
RELEASE_MEMORY_INTERVAL_S = 1.0

Args = TypeVarTuple("Args")
T = TypeVar("T")


class PromptParams(BaseModel):
    images: tuple[bytes, ...] = ()
    system: str | None = None
    choice: ModelChoice = ModelChoice()


class GenerateParams(PromptParams):
    prompt: str
    max_tokens: int
    json_schema: dict[str, JsonValue] | None = None
    wants_trace: bool = False


class GenerateResult(BaseModel):
    model: str
    text: str
    tokens: list[int]
    finish: Finish
    prompt_tokens: int
    cached_tokens: int
    prefill_tps: float
    decode_tps: float
    total_s: float
    kv: str
    kv_bytes: int
    peak_rss_mb: float
    experts: ExpertUse | None = None
    prompt_experts: ExpertUse | None = None
    trace: str | None = None


class ChooseParams(PromptParams):
    questions: tuple[str, ...]
    options: tuple[str, ...] = ()


class AnsweredQuestion(BaseModel):
    question: str
    answer: str
    probabilities: dict[str, float]
    coverage: float


class ChooseResult(BaseModel):
    model: str
    answers: list[AnsweredQuestion]


class EngineClient(InferenceClient, Protocol):
    """Reaches a `LocalEngine`, in this process or in the engine process."""

    def call(self, method: Callable[["LocalEngine", *Args], T], *args: *Args) -> T:
        """Runs one of its methods. The owner supplied the model and the prompt, so errors are `BadInput`."""
        ...


class LocalEngine:
    """This process's models. `is_alone` is for a command's own process, where no cameras need the memory."""

    def __init__(self, models: ModelRegistry, *, is_alone: bool) -> None:
        self.models, self._is_alone = models, is_alone
        self._memory = MemoryMonitor(models.evictables)
        self._generations: dict[UUID, _RunningGeneration] = {}

    def submit(self, request: InferenceRequest[ResultT]) -> ResultT:
        return self.models.inference.submit(request)

    def call(self, method: Callable[["LocalEngine", *Args], T], *args: *Args) -> T:
        return method(self, *args)

    def release_memory(self) -> None:
        """Frees memory that is short or idle. Call it every `RELEASE_MEMORY_INTERVAL_S`."""
        self.models.update_disk_reserve()
        self._memory.check()
        if large := self.models.vlm.large:
            large.unload_if_idle()

    def start_generation(self, params: GenerateParams) -> UUID:
        """Starts generating, and returns an id for `poll_generation` and `end_generation`."""
        generation_id = uuid4()
        self._generations[generation_id] = _RunningGeneration(self._acquire(params), params)
        return generation_id

    def poll_generation(self, generation_id: UUID) -> str | GenerateResult | None:
        """Waits briefly, then returns the text so far or the result. None if the id predates a restart."""
        generation = self._generations.get(generation_id)
        return generation.poll() if generation else None

    def end_generation(self, generation_id: UUID) -> None:
        """Releases its model, and cancels it if it is still running."""
        if generation := self._generations.pop(generation_id, None):
            generation.close()

    def choose(self, params: ChooseParams) -> ChooseResult:
        questions = [Question(text, params.options) for text in params.questions]
        with _as_bad_input(), self._acquire(params) as engine:
            choices = engine.choose(
                questions, LazyImages(params.images), system=params.system, priority=Priority.INTERACTIVE
            )
        pairs = zip(params.questions, choices, strict=True)
        answers = [AnsweredQuestion(question=text, **asdict(choice)) for text, choice in pairs]
        return ChooseResult(model=engine.model, answers=answers)

    def model_in_use(self) -> str | None:
        return self.models.vlm.model_in_use()

    def statuses(self) -> list[Status]:
        return [engine.status for engine in self.models.vlm.engines()]

    def _acquire(self, params: PromptParams) -> AbstractContextManager[Engine]:
        return self.models.vlm.acquire(params.choice, is_alone=self._is_alone, has_images=bool(params.images))


class _RunningGeneration:
    def __init__(self, acquiring: AbstractContextManager[Engine], params: GenerateParams) -> None:
        with _as_bad_input(), ExitStack() as stack:
            engine = stack.enter_context(acquiring)
            engine.load(Priority.INTERACTIVE)
            self._trace = Trace() if params.wants_trace else None
            stream = engine.stream(
                params.prompt,
                LazyImages(params.images),
                params.max_tokens,
                system=params.system,
                schema=params.json_schema,
                trace=self._trace,
                priority=Priority.INTERACTIVE,
            )
            self._model, self._kv = engine.model, engine.status.kv or "off"
            self._stream = stack.enter_context(stream)
            self._cleanup = stack.pop_all()

    def poll(self) -> str | GenerateResult:
        if not self._stream.wait(POLL_TIMEOUT_S):
            return self._stream.text
        with _as_bad_input():
            generation = self._stream.result()
        trace = self._trace.to_json() if self._trace else None
        return GenerateResult(
            **vars(generation), model=self._model, kv=self._kv, peak_rss_mb=_peak_rss_mb(), trace=trace
        )

    def close(self) -> None:
        self._cleanup.close()


@contextmanager
def _as_bad_input() -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise BadInput(str(error)) from error


def _peak_rss_mb() -> float:
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes / 10**6, 1)
