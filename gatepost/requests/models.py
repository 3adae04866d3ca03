"""What commands ask of the vision-language model."""

from contextlib import closing
from typing import TYPE_CHECKING

from pydantic import JsonValue

from agent.results import Progress
from gatepost.requests.base import Message, OnProgress, Request, Result
from vlm_engine.generation import Finish

if TYPE_CHECKING:
    from gatepost.local import LocalService


class ModelChoice(Message):
    """What a command wants run in place of the planned model."""

    model: str | None = None
    bits: int | None = None
    draft: str | None = None
    kv: str | None = None
    expert_cache_mb: int | None = None


class ModelRequest(Request[Result]):
    pictures: tuple[bytes, ...] = ()
    system: str | None = None
    choice: ModelChoice = ModelChoice()


class ExpertFigures(Message):
    """As `vlm_engine.ExpertUse`."""

    tokens: int
    hits: int
    prefetched: int
    misses: int
    hit_rate: float
    read_bytes: int
    wasted_bytes: int
    bytes_per_token: float
    stalled_s: float


class Generated(Message):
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
    experts: ExpertFigures | None = None
    prompt_experts: ExpertFigures | None = None
    trace: str | None = None


class GenerateRequest(ModelRequest[Generated]):
    prompt: str
    max_tokens: int
    json_schema: dict[str, JsonValue] | None = None
    wants_trace: bool = False

    def do(self, service: "LocalService", on_progress: OnProgress) -> Generated:
        with closing(service.engine.start_writing(self)) as writing:
            while isinstance(so_far := writing.poll(), str):
                on_progress(Progress(stage="write", done=len(so_far), total=None, text=so_far))
            return so_far


class Decision(Message):
    question: str
    answer: str
    probabilities: dict[str, float]
    coverage: float


class Chosen(Message):
    model: str
    answers: list[Decision]


class ChooseRequest(ModelRequest[Chosen]):
    questions: tuple[str, ...]
    options: tuple[str, ...] = ()

    def do(self, service: "LocalService", on_progress: OnProgress) -> Chosen:
        return service.engine.choose(self)


class ModelInUse(Message):
    model: str | None
    """None until the first request for it."""


class ModelInUseRequest(Request[ModelInUse]):
    def do(self, service: "LocalService", on_progress: OnProgress) -> ModelInUse:
        return ModelInUse(model=service.engine.loaded_model())


class ModelStatus(Message):
    """As `vlm_engine.Status`."""

    model: str
    backend: str | None
    kv: str | None
    prefix_cache_bytes: int
    expert_cache_bytes: int
    bypasses_page_cache: bool | None
    experts: ExpertFigures | None


class ModelStatuses(Message):
    models: list[ModelStatus]


class ModelStatusRequest(Request[ModelStatuses]):
    def do(self, service: "LocalService", on_progress: OnProgress) -> ModelStatuses:
        return service.engine.statuses()
