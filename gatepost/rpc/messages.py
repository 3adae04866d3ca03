"""The requests that commands make, and their results."""

import inspect
import os
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime, time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Generic, Literal, Protocol, Self, TypeVar, cast
from urllib.parse import quote, unquote

from pydantic import AwareDatetime, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, PlainSerializer

from agent.alerts.schemas import Alert, AlertMark, RuleTestResult, ScheduleRun, StoredRule, StoredSchedule
from agent.auth.schemas import IssuedToken, Role, User
from agent.browsing.schemas import Deletion
from agent.errors import BadInput
from agent.health.report import HealthReport
from agent.language.rule import Rule, RuleProposal, Severity
from agent.notifications.schemas import Destination, Preferences
from agent.retention.schemas import WaitingDeletion
from agent.schemas import (
    Answer,
    Event,
    ImportResult,
    LookResult,
    Matches,
    NamedObject,
    Progress,
    ReindexResult,
    Timestamp,
)
from agent.validation import YEARS, validate_span
from camera.types import Label
from gatepost.errors import CommandError, explain
from vlm_engine.types import Finish

if TYPE_CHECKING:
    from agent.ingest.path_hints import PathHints
    from gatepost.app import App


OnProgress = Callable[[Progress], None]
ResultT = TypeVar("ResultT", bound=BaseModel)

# A file's name is bytes, which need not be the UTF-8 that JSON demands, so it travels percent-encoded.
AnyPath = Annotated[
    Path,
    PlainSerializer(lambda path: quote(os.fsencode(path)), return_type=str, when_used="json"),
    BeforeValidator(lambda path: unquote(path, errors="surrogateescape") if isinstance(path, str) else path),
]

# MERGED
# What every request is, and who does it.


class RpcMessage(BaseModel):
    """Paths are absolute, since `serve` has a working folder of its own."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")


class EmptyResult(RpcMessage):
    ok: bool = True


class RpcRequest(RpcMessage, Generic[ResultT]):
    """One kind of work. To add another, subclass this in one of the modules that `kinds` lists."""

    def do(self, service: "App", on_progress: OnProgress) -> ResultT:
        raise NotImplementedError

    @classmethod
    def result_type(cls) -> type[ResultT]:
        kind: type[ResultT] = inspect.signature(cls.do).return_annotation
        return kind


class RpcClient(Protocol):
    def call(self, request: RpcRequest[ResultT], on_progress: OnProgress | None = None) -> ResultT:
        """A file or text that cannot be used raises `BadInput`, wherever the work is done."""
        ...


# MERGED
# What commands ask of users and tokens.


class AddUserRequest(RpcRequest[User]):
    name: str
    password: str = Field(repr=False)
    role: Role

    def do(self, service: "App", on_progress: OnProgress) -> User:
        return service.agent.users.add(self.name, self.password, self.role)


class ResetPasswordRequest(RpcRequest[User]):
    name: str
    password: str = Field(repr=False)

    def do(self, service: "App", on_progress: OnProgress) -> User:
        user = service.agent.users.named(self.name)
        service.agent.users.set_password(user.id, self.password)
        return user


class RemoveUserRequest(RpcRequest[User]):
    name: str

    def do(self, service: "App", on_progress: OnProgress) -> User:
        user = service.agent.users.named(self.name)
        service.agent.users.remove(user.id)
        return user


class CreateTokenRequest(RpcRequest[IssuedToken]):
    name: str
    role: Role

    def do(self, service: "App", on_progress: OnProgress) -> IssuedToken:
        return service.agent.tokens.create_api_token(self.name, self.role)


class RevokeTokenRequest(RpcRequest[EmptyResult]):
    token_id: int

    def do(self, service: "App", on_progress: OnProgress) -> EmptyResult:
        service.agent.tokens.revoke("token", self.token_id)
        return EmptyResult()


# MERGED
# What commands ask of rules, alerts, destinations and schedules.


class AcceptedProposal(RpcMessage):
    id: int


class AcceptProposalRequest(RpcRequest[AcceptedProposal]):
    proposal: RuleProposal

    def do(self, service: "App", on_progress: OnProgress) -> AcceptedProposal:
        return AcceptedProposal(id=service.agent.rules.accept(self.proposal))


class TryRuleRequest(RpcRequest[RuleTestResult]):
    rule: Rule
    days: int

    def do(self, service: "App", on_progress: OnProgress) -> RuleTestResult:
        return service.agent.rules.test(self.rule, self.days)


class RulesResult(RpcMessage):
    rules: list[StoredRule]


class ChangeRuleRequest(RpcRequest[RulesResult]):
    """With `enabled` left out, the rule is removed."""

    rule_id: int
    enabled: bool | None = None

    def do(self, service: "App", on_progress: OnProgress) -> RulesResult:
        if self.enabled is None:
            service.agent.rules.remove(self.rule_id)
        else:
            service.agent.rules.enable(self.rule_id, self.enabled)
        return RulesResult(rules=service.agent.rules.all())


class AlertsResult(RpcMessage):
    alerts: list[Alert]


class MarkAlertsRequest(RpcRequest[AlertsResult]):
    ids: tuple[int, ...]
    state: AlertMark

    def do(self, service: "App", on_progress: OnProgress) -> AlertsResult:
        return AlertsResult(alerts=service.agent.alerts.mark(self.ids, self.state))


class SetPreferencesRequest(RpcRequest[Preferences]):
    changes: dict[str, JsonValue]

    def do(self, service: "App", on_progress: OnProgress) -> Preferences:
        return service.agent.alerts.update_preferences(**self.changes)


class SetNeighboursRequest(RpcRequest[Preferences]):
    cameras: tuple[str, str]
    on: bool

    def do(self, service: "App", on_progress: OnProgress) -> Preferences:
        return service.agent.alerts.set_neighbours(*self.cameras, self.on)


class AddDestinationRequest(RpcRequest[Destination]):
    url: str
    least_severity: Severity
    digests: bool

    def do(self, service: "App", on_progress: OnProgress) -> Destination:
        return service.agent.destinations.add(self.url, self.least_severity, digests=self.digests)


class RemoveDestinationRequest(RpcRequest[EmptyResult]):
    destination_id: int

    def do(self, service: "App", on_progress: OnProgress) -> EmptyResult:
        service.agent.destinations.remove(self.destination_id)
        return EmptyResult()


class DestinationErrors(RpcMessage):
    errors: dict[int, str | None]


class TestDestinationsRequest(RpcRequest[DestinationErrors]):
    destination_id: int | None

    def do(self, service: "App", on_progress: OnProgress) -> DestinationErrors:
        return DestinationErrors(errors=service.agent.destinations.test(self.destination_id))


class SetMqttBrokerRequest(RpcRequest[EmptyResult]):
    url: str | None

    def do(self, service: "App", on_progress: OnProgress) -> EmptyResult:
        service.agent.destinations.set_broker(self.url)
        return EmptyResult()


class SchedulesResult(RpcMessage):
    schedules: list[StoredSchedule]


class ChangeScheduleRequest(RpcRequest[SchedulesResult]):
    schedule_id: int
    remove: bool = False
    enabled: bool | None = None
    at: time | None = None
    weekdays: tuple[int, ...] | None = None
    every_s: float | None = None

    def do(self, service: "App", on_progress: OnProgress) -> SchedulesResult:
        if self.remove:
            service.agent.schedules.remove(self.schedule_id)
        else:
            changes = self.model_dump(exclude={"schedule_id", "remove"}, exclude_none=True)
            service.agent.schedules.change(self.schedule_id, **changes)
        return SchedulesResult(schedules=service.agent.schedules.all())


class RunScheduleRequest(RpcRequest[ScheduleRun]):
    schedule_id: int

    def do(self, service: "App", on_progress: OnProgress) -> ScheduleRun:
        return service.agent.schedules.run_now(self.schedule_id)


# MERGED
# What commands ask of cameras, where the store is involved.


class CameraNameResult(RpcMessage):
    name: str


class RenameCameraRequest(RpcRequest[CameraNameResult]):
    camera: str
    name: str
    merge: bool

    def do(self, service: "App", on_progress: OnProgress) -> CameraNameResult:
        return CameraNameResult(name=service.agent.cameras.rename(self.camera, self.name, merge=self.merge))


class RemoveCameraRequest(RpcRequest[CameraNameResult]):
    camera: str

    def do(self, service: "App", on_progress: OnProgress) -> CameraNameResult:
        return CameraNameResult(name=service.agent.cameras.remove(self.camera))


class RecordCameraRemovalRequest(RpcRequest[EmptyResult]):
    """For a camera that the command has already taken out of `cameras.json`."""

    name: str

    def do(self, service: "App", on_progress: OnProgress) -> EmptyResult:
        service.agent.cameras.mark_removed(self.name)
        return EmptyResult()


# MERGED
# What commands ask of footage and its events.


class AnalyzeOptions(RpcMessage):
    camera: str | None = None
    start: AwareDatetime | None = None
    describe: bool = True
    detector: AnyPath | None = None
    date_order: Literal["ymd", "dmy", "mdy"] | None = None


class FileHints(RpcMessage):
    """`agent.ingest.path_hints.PathHints` as it is sent to `serve`."""

    camera: str
    date_order: Literal["ymd", "dmy", "mdy"] | None
    is_counter: bool
    local_tag_example: AnyPath | None


class AnalyzeRequest(RpcRequest[ImportResult]):
    path: AnyPath
    options: AnalyzeOptions
    file_hints: FileHints | None = None

    def hints(self) -> "PathHints | None":
        from agent.ingest.path_hints import PathHints
        from camera.video import StartHints

        if (sent := self.file_hints) is None:
            return None
        is_given = self.options.date_order is not None
        return PathHints(
            sent.camera, StartHints(sent.date_order, is_given, sent.is_counter, sent.local_tag_example)
        )

    def do(self, service: "App", on_progress: OnProgress) -> ImportResult:
        return service.analyze(self, on_progress)


class SearchRequest(RpcRequest[Matches]):
    """By its text, unless it has an event or a picture to be like."""

    text: str
    limit: int
    like_event: int | None = None
    like_picture: bytes | None = None
    cameras: tuple[str, ...] = ()
    labels: tuple[Label, ...] = ()
    start: AwareDatetime | None = None
    end: AwareDatetime | None = None

    def do(self, service: "App", on_progress: OnProgress) -> Matches:
        from agent.search.service import SearchFilters

        first, last = (datetime(year, 1, 1, tzinfo=UTC) for year in (YEARS[0], YEARS[-1]))
        span = validate_span(self.start or first, self.end or last, UTC) if self.start or self.end else None
        filters, like = SearchFilters(self.cameras, span, self.labels), self.like_picture or self.like_event
        if like is None:
            return service.agent.search(self.text, limit=self.limit, filters=filters)
        return service.agent.similar(like, limit=self.limit, filters=filters)


class AskRequest(RpcRequest[Answer]):
    text: str
    now: AwareDatetime | None = None
    conversation: str | None = None

    def do(self, service: "App", on_progress: OnProgress) -> Answer:
        return service.agent.ask(self.text, now=self.now, conversation=self.conversation)


class LookRequest(RpcRequest[LookResult]):
    path: AnyPath
    question: str
    at_s: float

    def do(self, service: "App", on_progress: OnProgress) -> LookResult:
        return service.look(self)


class NamesResult(RpcMessage):
    names: list[NamedObject]


class NameRequest(RpcRequest[NamesResult]):
    """With no event, the name is forgotten. It returns all that are then known."""

    name: str
    event_id: int | None
    track: int | None = None

    def do(self, service: "App", on_progress: OnProgress) -> NamesResult:
        if self.event_id is None:
            service.agent.remove_name(self.name)
        else:
            service.agent.add_name(self.name, self.event_id, self.track)
        return NamesResult(names=service.agent.names())


class ProtectRequest(RpcRequest[Event]):
    event_id: int
    on: bool

    def do(self, service: "App", on_progress: OnProgress) -> Event:
        return service.agent.protect(self.event_id, self.on)


class DeleteEventsRequest(RpcRequest[Deletion]):
    ids: tuple[int, ...]
    erase_recording: bool = False
    erase_names: bool = False
    dry_run: bool = False

    def do(self, service: "App", on_progress: OnProgress) -> Deletion:
        return service.agent.browsing.delete(
            self.ids, erase_recording=self.erase_recording, erase_names=self.erase_names, dry_run=self.dry_run
        )


class ReindexRequest(RpcRequest[ReindexResult]):
    forget_missing: bool = False

    def do(self, service: "App", on_progress: OnProgress) -> ReindexResult:
        return service.agent.reindex(forget_missing=self.forget_missing)


# MERGED
# What commands ask about Gatepost's health.


class HealthRequest(RpcRequest[HealthReport]):
    def do(self, service: "App", on_progress: OnProgress) -> HealthReport:
        return service.agent.health.fresh_report()


# MERGED
# What commands ask of the vision-language model.


class ModelChoice(RpcMessage):
    """What a command wants run in place of the planned model."""

    model: str | None = None
    bits: int | None = None
    draft: str | None = None
    kv: str | None = None
    expert_cache_mb: int | None = None


class PromptRequest(RpcRequest[ResultT]):
    pictures: tuple[bytes, ...] = ()
    system: str | None = None
    choice: ModelChoice = ModelChoice()


class ExpertFigures(RpcMessage):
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


class GenerateResult(RpcMessage):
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


class GenerateRequest(PromptRequest[GenerateResult]):
    prompt: str
    max_tokens: int
    json_schema: dict[str, JsonValue] | None = None
    wants_trace: bool = False

    def do(self, service: "App", on_progress: OnProgress) -> GenerateResult:
        with closing(service.engine.start_writing(self)) as writing:
            while isinstance(so_far := writing.poll(), str):
                on_progress(Progress(stage="write", done=len(so_far), total=None, text=so_far))
            return so_far


class AnsweredQuestion(RpcMessage):
    question: str
    answer: str
    probabilities: dict[str, float]
    coverage: float


class ChooseResult(RpcMessage):
    model: str
    answers: list[AnsweredQuestion]


class ChooseRequest(PromptRequest[ChooseResult]):
    questions: tuple[str, ...]
    options: tuple[str, ...] = ()

    def do(self, service: "App", on_progress: OnProgress) -> ChooseResult:
        return service.engine.choose(self)


class ModelInUse(RpcMessage):
    model: str | None
    """None until the first request for it."""


class ModelInUseRequest(RpcRequest[ModelInUse]):
    def do(self, service: "App", on_progress: OnProgress) -> ModelInUse:
        return ModelInUse(model=service.engine.loaded_model())


class ModelStatus(RpcMessage):
    """As `vlm_engine.Status`."""

    model: str
    backend: str | None
    kv: str | None
    prefix_cache_bytes: int
    expert_cache_bytes: int
    bypasses_page_cache: bool | None
    experts: ExpertFigures | None


class ModelStatuses(RpcMessage):
    models: list[ModelStatus]


class ModelStatusRequest(RpcRequest[ModelStatuses]):
    def do(self, service: "App", on_progress: OnProgress) -> ModelStatuses:
        return service.engine.statuses()


# MERGED
# What commands ask about `serve`'s processes.


class ChildStatus(RpcMessage):
    name: str
    pid: int | None
    """None while it waits to be restarted."""
    restarts: int = 0
    last_failure: str | None = None
    failed_at: Timestamp | None = None
    down_since: Timestamp | None = None
    """The first of its latest failures in a row. None once it has run steadily again."""
    is_starved: bool = False
    """It is late only because it is waiting for the CPU or the disk, so it is left to run."""


class ChildStatuses(RpcMessage):
    children: list[ChildStatus]


class ChildrenRequest(RpcRequest[ChildStatuses]):
    def do(self, service: "App", on_progress: OnProgress) -> ChildStatuses:
        return ChildStatuses(children=service.children())


# MERGED
# What commands ask of retention.


class ApproveDeletionRequest(RpcRequest[WaitingDeletion]):
    waiting_id: str | None = None

    def do(self, service: "App", on_progress: OnProgress) -> WaitingDeletion:
        return service.agent.approve_deletion(self.waiting_id)


# MERGED
# The lines of JSON that answer a request: any number with progress, then one with its outcome.


class RpcFailure(BaseModel):
    message: str
    status: int
    bad_input: bool

    @classmethod
    def of(cls, error: Exception) -> Self:
        explained = explain(error)
        return cls(
            message=str(explained).encode(errors="replace").decode(),
            status=explained.status,
            bad_input=isinstance(error, BadInput),
        )

    def as_error(self) -> Exception:
        return BadInput(self.message) if self.bad_input else CommandError(self.message, self.status)


class RpcReply(BaseModel, Generic[ResultT]):
    """With nothing set, it says only that the work goes on, or waits for its turn."""

    progress: Progress | None = None
    result: ResultT | None = None
    failure: RpcFailure | None = None

    @classmethod
    def holding(cls, result: type[ResultT]) -> "type[RpcReply[ResultT]]":
        return cast("type[RpcReply[ResultT]]", cls.__class_getitem__(result))
