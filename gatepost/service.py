"""What commands ask for, in a form that is the same in this process and through a running `serve`."""

import inspect
import os
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Generic, Protocol, TypeVar
from urllib.parse import quote, unquote

from pydantic import AwareDatetime, BaseModel, BeforeValidator, ConfigDict, JsonValue, PlainSerializer

from agent.limits import YEARS, checked_span
from agent.results import Analysis, Answer, Event, Look, Matches, Moment, NamedThing, Progress, Reindexed
from camera.labels import Label
from vlm_engine.generation import Finish

if TYPE_CHECKING:
    from gatepost.local import LocalService

OnProgress = Callable[[Progress], None]
Result = TypeVar("Result", bound=BaseModel)

# A file's name is bytes, which need not be the UTF-8 that JSON demands, so it travels percent-encoded.
AnyPath = Annotated[
    Path,
    PlainSerializer(lambda path: quote(os.fsencode(path)), return_type=str, when_used="json"),
    BeforeValidator(lambda path: unquote(path, errors="surrogateescape") if isinstance(path, str) else path),
]


class Message(BaseModel):
    """Paths are absolute, since `serve` has a working folder of its own."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")


class Request(Message, Generic[Result]):
    """One kind of work. To add another, subclass this and list it in `REQUESTS`."""

    def do(self, service: "LocalService", on_progress: OnProgress) -> Result:
        raise NotImplementedError

    @classmethod
    def result_type(cls) -> type[Result]:
        kind: type[Result] = inspect.signature(cls.do).return_annotation
        return kind


class Service(Protocol):
    def call(self, request: Request[Result], on_progress: OnProgress | None = None) -> Result:
        """A file or text that cannot be used raises `BadInput`, wherever the work is done."""
        ...


class AnalyzeOptions(Message):
    camera: str | None = None
    start: AwareDatetime | None = None
    describe: bool = True
    detector: AnyPath | None = None


class AnalyzeRequest(Request[Analysis]):
    path: AnyPath
    options: AnalyzeOptions

    def do(self, service: "LocalService", on_progress: OnProgress) -> Analysis:
        return service.analyze(self, on_progress)


class SearchRequest(Request[Matches]):
    """By its text, unless it has an event or a picture to be like."""

    text: str
    limit: int
    like_event: int | None = None
    like_picture: bytes | None = None
    cameras: tuple[str, ...] = ()
    labels: tuple[Label, ...] = ()
    start: AwareDatetime | None = None
    end: AwareDatetime | None = None

    def do(self, service: "LocalService", on_progress: OnProgress) -> Matches:
        from agent.ask.searching import Filters

        first, last = (datetime(year, 1, 1, tzinfo=UTC) for year in (YEARS[0], YEARS[-1]))
        span = checked_span(self.start or first, self.end or last, UTC) if self.start or self.end else None
        filters, like = Filters(self.cameras, span, self.labels), self.like_picture or self.like_event
        if like is None:
            return service.agent.search(self.text, limit=self.limit, filters=filters)
        return service.agent.similar(like, limit=self.limit, filters=filters)


class AskRequest(Request[Answer]):
    text: str
    now: AwareDatetime | None = None
    conversation: str | None = None

    def do(self, service: "LocalService", on_progress: OnProgress) -> Answer:
        return service.agent.ask(self.text, now=self.now, conversation=self.conversation)


class LookRequest(Request[Look]):
    path: AnyPath
    question: str
    at_s: float

    def do(self, service: "LocalService", on_progress: OnProgress) -> Look:
        return service.look(self)


class NamedThings(Message):
    names: list[NamedThing]


class NameRequest(Request[NamedThings]):
    """With no event, the name is forgotten. It returns all that are then known."""

    name: str
    event_id: int | None
    track: int | None = None

    def do(self, service: "LocalService", on_progress: OnProgress) -> NamedThings:
        if self.event_id is None:
            service.agent.forget_name(self.name)
        else:
            service.agent.give_name(self.name, self.event_id, self.track)
        return NamedThings(names=service.agent.names())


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


class ProtectRequest(Request[Event]):
    event_id: int
    on: bool

    def do(self, service: "LocalService", on_progress: OnProgress) -> Event:
        return service.agent.protect(self.event_id, self.on)


class ReindexRequest(Request[Reindexed]):
    forget_missing: bool = False

    def do(self, service: "LocalService", on_progress: OnProgress) -> Reindexed:
        return service.agent.reindex(forget_missing=self.forget_missing)


class ChildStatus(Message):
    name: str
    pid: int | None
    """None while it waits to be restarted."""
    restarts: int = 0
    last_failure: str | None = None
    failed_at: Moment | None = None


class ChildStatuses(Message):
    children: list[ChildStatus]


class ChildrenRequest(Request[ChildStatuses]):
    def do(self, service: "LocalService", on_progress: OnProgress) -> ChildStatuses:
        return ChildStatuses(children=service.children())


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


REQUESTS = (
    AnalyzeRequest,
    SearchRequest,
    AskRequest,
    LookRequest,
    NameRequest,
    GenerateRequest,
    ChooseRequest,
    ProtectRequest,
    ReindexRequest,
    ChildrenRequest,
    ModelInUseRequest,
    ModelStatusRequest,
)
