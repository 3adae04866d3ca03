"""The requests that commands make, and their results. These are only data: see `handlers.py`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Generic, Literal, Protocol, TypeVar
from urllib.parse import quote, unquote

from pydantic import AwareDatetime, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, PlainSerializer

from agent.alerts.schemas import (
    Alert,
    AlertMark,
    FormKind,
    RuleProposal,
    RuleTestResult,
    SavedRule,
    ScheduleRun,
    StoredRule,
    StoredSchedule,
)
from agent.ask.schemas import Answer, ConversationSummary
from agent.auth.schemas import IssuedToken, Role, User
from agent.browsing.schemas import Deletion
from agent.health.report import HealthReport
from agent.notifications.schemas import Destination, Preferences
from agent.query.question import Question
from agent.query.rule import Rule, Schedule, Severity
from agent.retention.schemas import WaitingDeletion
from agent.schemas import (
    Event,
    ImportResult,
    LookResult,
    Matches,
    NamedObject,
    Progress,
    ReindexResult,
)
from camera.types import Label
from gatepost.engine import ChooseParams, ChooseResult, GenerateParams, GenerateResult
from gatepost.instance import ChildStatus
from vlm_engine import Status

RPC_VERSION = 3
"""Part of each request's URL. Raise it when a field changes, because `serve` ignores unknown fields."""

OnProgress = Callable[[Progress], None]
ResultT = TypeVar("ResultT", bound=BaseModel)

AnyPath = Annotated[
    Path,
    PlainSerializer(lambda path: quote(os.fsencode(path)), return_type=str, when_used="json"),
    BeforeValidator(lambda path: unquote(path, errors="surrogateescape") if isinstance(path, str) else path),
]
"""An absolute path. It is sent percent-encoded, because a file's name need not be valid UTF-8."""


class RpcMessage(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")


class RpcRequest(RpcMessage, Generic[ResultT]):
    """One piece of work that a command asks for."""


class RpcClient(Protocol):
    def call(self, request: RpcRequest[ResultT], on_progress: OnProgress | None = None) -> ResultT:
        """Returns the request's result. An unusable file or text raises `BadInput`, wherever it is run."""
        ...


class RpcFailure(RpcMessage):
    message: str
    status: int
    bad_input: bool


class RpcReply(RpcMessage, Generic[ResultT]):
    """One line of the answer from `serve`. Only the last has a result or a failure.

    A line with nothing set says that the request is still waiting or running.
    """

    progress: Progress | None = None
    result: ResultT | None = None
    failure: RpcFailure | None = None


class EmptyResult(RpcMessage):
    ok: bool = True


# Users and tokens


class AddUserRequest(RpcRequest[User]):
    name: str
    password: str = Field(repr=False)
    role: Role


class ResetPasswordRequest(RpcRequest[User]):
    name: str
    password: str = Field(repr=False)


class RemoveUserRequest(RpcRequest[User]):
    name: str


class CreateTokenRequest(RpcRequest[IssuedToken]):
    name: str
    role: Role


class RevokeTokenRequest(RpcRequest[EmptyResult]):
    token_id: int


# Rules, alerts, destinations and schedules


class ProposeRuleRequest(RpcRequest[RuleProposal]):
    text: str
    now: AwareDatetime | None = None


class SaveRuleRequest(RpcRequest[SavedRule]):
    """Adds a rule or a schedule, or replaces one if it is still as it was `before`."""

    form: Rule | Schedule
    text: str
    replacing: tuple[FormKind, int] | None = None
    before: Rule | Schedule | None = None


class ResolveReadingRequest(RpcRequest[SavedRule]):
    kind: FormKind
    key: int
    use_new: bool


class TryRuleRequest(RpcRequest[RuleTestResult]):
    rule: Rule
    days: int
    now: AwareDatetime | None = None


class RulesResult(RpcMessage):
    rules: list[StoredRule]


class ChangeRuleRequest(RpcRequest[RulesResult]):
    """Turns a rule on or off. If `enabled` is None, it removes the rule."""

    rule_id: int
    enabled: bool | None = None


class AlertsResult(RpcMessage):
    alerts: list[Alert]


class MarkAlertsRequest(RpcRequest[AlertsResult]):
    ids: tuple[int, ...]
    state: AlertMark


class SetPreferencesRequest(RpcRequest[Preferences]):
    changes: dict[str, JsonValue]


class SetNeighboursRequest(RpcRequest[Preferences]):
    cameras: tuple[str, str]
    on: bool


class AddDestinationRequest(RpcRequest[Destination]):
    url: str
    least_severity: Severity
    digests: bool
    name: str | None = None


class RenameDestinationRequest(RpcRequest[Destination]):
    destination_id: int
    name: str | None


class RemoveDestinationRequest(RpcRequest[EmptyResult]):
    destination_id: int


class DestinationErrors(RpcMessage):
    errors: dict[int, str | None]


class TestDestinationsRequest(RpcRequest[DestinationErrors]):
    destination_id: int | None


class SetMqttBrokerRequest(RpcRequest[EmptyResult]):
    url: str | None


class SchedulesResult(RpcMessage):
    schedules: list[StoredSchedule]


class ChangeScheduleRequest(RpcRequest[SchedulesResult]):
    schedule_id: int
    remove: bool = False
    enabled: bool | None = None
    changes: dict[str, JsonValue] = {}


class RestoreSchedulesRequest(RpcRequest[SchedulesResult]):
    """Adds the built-in schedules that have been removed."""


class RunScheduleRequest(RpcRequest[ScheduleRun]):
    schedule_id: int


# Cameras


class CameraNameResult(RpcMessage):
    name: str


class RenameCameraRequest(RpcRequest[CameraNameResult]):
    camera: str
    name: str
    merge: bool


class RemoveCameraRequest(RpcRequest[CameraNameResult]):
    camera: str


class RecordCameraRemovalRequest(RpcRequest[EmptyResult]):
    """Tells the store about a camera that the command has already removed from `cameras.json`."""

    name: str


# Footage and events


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


class SearchRequest(RpcRequest[Matches]):
    """Searches by text, or for events that look like `like_event` or `like_image`."""

    text: str
    limit: int
    like_event: int | None = None
    like_image: bytes | None = None
    filter: str = ""
    """The JSON of a `Filter`, to which the fields below are added."""
    cameras: tuple[str, ...] = ()
    labels: tuple[Label, ...] = ()
    start: AwareDatetime | None = None
    end: AwareDatetime | None = None


class AskRequest(RpcRequest[Answer]):
    asked: str | Question
    now: AwareDatetime | None = None
    conversation: str | None = None


class ConversationsResult(RpcMessage):
    conversations: list[ConversationSummary]


class RemoveConversationRequest(RpcRequest[ConversationsResult]):
    """The result lists the conversations that are left."""

    conversation: str


class LookRequest(RpcRequest[LookResult]):
    path: AnyPath
    question: str
    at_s: float


class NamesResult(RpcMessage):
    names: list[NamedObject]


class NameRequest(RpcRequest[NamesResult]):
    """Names an object in an event, or with no event removes the name. The result lists all names."""

    name: str
    event_id: int | None
    track: int | None = None


class ProtectRequest(RpcRequest[Event]):
    event_id: int
    on: bool


class DeleteEventsRequest(RpcRequest[Deletion]):
    ids: tuple[int, ...]
    erase_recording: bool = False
    erase_names: bool = False
    dry_run: bool = False


class ReindexRequest(RpcRequest[ReindexResult]):
    forget_missing: bool = False


# Health and storage


class HealthRequest(RpcRequest[HealthReport]):
    """Asks for the health report, freshly checked."""


class ChildStatuses(RpcMessage):
    children: list[ChildStatus]


class ChildrenRequest(RpcRequest[ChildStatuses]):
    """Asks for the status of the server's child processes."""


class ApproveDeletionRequest(RpcRequest[WaitingDeletion]):
    waiting_id: str | None = None


# Models


class ModelInUse(RpcMessage):
    model: str | None
    """None until a request has loaded one."""


class ModelInUseRequest(RpcRequest[ModelInUse]):
    """Asks which VLM the engine has loaded."""


class ModelStatuses(RpcMessage):
    models: list[Status]


class ModelStatusRequest(RpcRequest[ModelStatuses]):
    """Asks for the status of each loaded model."""


class GenerateRequest(GenerateParams, RpcRequest[GenerateResult]):
    """Generates text on the built-in engine. Its progress holds the text so far."""


class ChooseRequest(ChooseParams, RpcRequest[ChooseResult]):
    """Asks the built-in engine yes/no or multiple-choice questions."""
