"""The requests that commands make, and their results. These are only data: see `handlers.py`."""

import os
from collections.abc import Callable
from datetime import time
from pathlib import Path
from typing import Annotated, ClassVar, Generic, Literal, Protocol, TypeVar
from urllib.parse import quote, unquote

from pydantic import AwareDatetime, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, PlainSerializer

from agent.alerts.schemas import Alert, AlertMark, RuleTestResult, ScheduleRun, StoredRule, StoredSchedule
from agent.auth.schemas import IssuedToken, Role, User
from agent.browsing.schemas import Deletion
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
)
from camera.types import Label
from gatepost.engine import ChooseParams, ChooseResult, GenerateParams, GenerateResult
from gatepost.instance import ChildStatus
from vlm_engine import Status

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

    result_type: ClassVar[type[BaseModel]]
    """`ResultT` as a value, for reading the reply."""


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
    result_type = User
    name: str
    password: str = Field(repr=False)
    role: Role


class ResetPasswordRequest(RpcRequest[User]):
    result_type = User
    name: str
    password: str = Field(repr=False)


class RemoveUserRequest(RpcRequest[User]):
    result_type = User
    name: str


class CreateTokenRequest(RpcRequest[IssuedToken]):
    result_type = IssuedToken
    name: str
    role: Role


class RevokeTokenRequest(RpcRequest[EmptyResult]):
    result_type = EmptyResult
    token_id: int


# Rules, alerts, destinations and schedules


class AcceptedProposal(RpcMessage):
    id: int


class AcceptProposalRequest(RpcRequest[AcceptedProposal]):
    result_type = AcceptedProposal
    proposal: RuleProposal


class TryRuleRequest(RpcRequest[RuleTestResult]):
    result_type = RuleTestResult
    rule: Rule
    days: int


class RulesResult(RpcMessage):
    rules: list[StoredRule]


class ChangeRuleRequest(RpcRequest[RulesResult]):
    """Turns a rule on or off. If `enabled` is None, it removes the rule."""

    result_type = RulesResult
    rule_id: int
    enabled: bool | None = None


class AlertsResult(RpcMessage):
    alerts: list[Alert]


class MarkAlertsRequest(RpcRequest[AlertsResult]):
    result_type = AlertsResult
    ids: tuple[int, ...]
    state: AlertMark


class SetPreferencesRequest(RpcRequest[Preferences]):
    result_type = Preferences
    changes: dict[str, JsonValue]


class SetNeighboursRequest(RpcRequest[Preferences]):
    result_type = Preferences
    cameras: tuple[str, str]
    on: bool


class AddDestinationRequest(RpcRequest[Destination]):
    result_type = Destination
    url: str
    least_severity: Severity
    digests: bool


class RemoveDestinationRequest(RpcRequest[EmptyResult]):
    result_type = EmptyResult
    destination_id: int


class DestinationErrors(RpcMessage):
    errors: dict[int, str | None]


class TestDestinationsRequest(RpcRequest[DestinationErrors]):
    result_type = DestinationErrors
    destination_id: int | None


class SetMqttBrokerRequest(RpcRequest[EmptyResult]):
    result_type = EmptyResult
    url: str | None


class SchedulesResult(RpcMessage):
    schedules: list[StoredSchedule]


class ChangeScheduleRequest(RpcRequest[SchedulesResult]):
    result_type = SchedulesResult
    schedule_id: int
    remove: bool = False
    enabled: bool | None = None
    at: time | None = None
    weekdays: tuple[int, ...] | None = None
    every_s: float | None = None


class RunScheduleRequest(RpcRequest[ScheduleRun]):
    result_type = ScheduleRun
    schedule_id: int


# Cameras


class CameraNameResult(RpcMessage):
    name: str


class RenameCameraRequest(RpcRequest[CameraNameResult]):
    result_type = CameraNameResult
    camera: str
    name: str
    merge: bool


class RemoveCameraRequest(RpcRequest[CameraNameResult]):
    result_type = CameraNameResult
    camera: str


class RecordCameraRemovalRequest(RpcRequest[EmptyResult]):
    """Tells the store about a camera that the command has already removed from `cameras.json`."""

    result_type = EmptyResult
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
    result_type = ImportResult
    path: AnyPath
    options: AnalyzeOptions
    file_hints: FileHints | None = None


class SearchRequest(RpcRequest[Matches]):
    """Searches by text, or for events that look like `like_event` or `like_image`."""

    result_type = Matches
    text: str
    limit: int
    like_event: int | None = None
    like_image: bytes | None = None
    cameras: tuple[str, ...] = ()
    labels: tuple[Label, ...] = ()
    start: AwareDatetime | None = None
    end: AwareDatetime | None = None


class AskRequest(RpcRequest[Answer]):
    result_type = Answer
    text: str
    now: AwareDatetime | None = None
    conversation: str | None = None


class LookRequest(RpcRequest[LookResult]):
    result_type = LookResult
    path: AnyPath
    question: str
    at_s: float


class NamesResult(RpcMessage):
    names: list[NamedObject]


class NameRequest(RpcRequest[NamesResult]):
    """Names an object in an event, or with no event removes the name. The result lists all names."""

    result_type = NamesResult
    name: str
    event_id: int | None
    track: int | None = None


class ProtectRequest(RpcRequest[Event]):
    result_type = Event
    event_id: int
    on: bool


class DeleteEventsRequest(RpcRequest[Deletion]):
    result_type = Deletion
    ids: tuple[int, ...]
    erase_recording: bool = False
    erase_names: bool = False
    dry_run: bool = False


class ReindexRequest(RpcRequest[ReindexResult]):
    result_type = ReindexResult
    forget_missing: bool = False


# Health and storage


class HealthRequest(RpcRequest[HealthReport]):
    result_type = HealthReport


class ChildStatuses(RpcMessage):
    children: list[ChildStatus]


class ChildrenRequest(RpcRequest[ChildStatuses]):
    result_type = ChildStatuses


class ApproveDeletionRequest(RpcRequest[WaitingDeletion]):
    result_type = WaitingDeletion
    waiting_id: str | None = None


# Models


class ModelInUse(RpcMessage):
    model: str | None
    """None until a request has loaded one."""


class ModelInUseRequest(RpcRequest[ModelInUse]):
    result_type = ModelInUse


class ModelStatuses(RpcMessage):
    models: list[Status]


class ModelStatusRequest(RpcRequest[ModelStatuses]):
    result_type = ModelStatuses


class GenerateRequest(GenerateParams, RpcRequest[GenerateResult]):
    result_type = GenerateResult


class ChooseRequest(ChooseParams, RpcRequest[ChooseResult]):
    result_type = ChooseResult
