"""The remote engines' files, and the status that the engines and the workers report."""

import os
from datetime import date
from typing import Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator

from agent.schemas import Result, Timestamp
from vlm_engine import ModelError, Status
from vlm_engine.remote import Endpoint

EngineTask = Literal["describe", "check", "ask", "review"]
TASKS: tuple[EngineTask, ...] = get_args(EngineTask)
IMAGE_TASKS: tuple[EngineTask, ...] = ("describe", "check")
LOCAL = "local"
DEFAULT_DAILY_CAP = 1000


class MemoryPlan(Result):
    model: str
    memory_bytes: int
    budget_bytes: int
    process_bytes: dict[str, int]
    reasons: list[str]


class GenerationStats(Result):
    """Totals since the engine started. The rates and `seconds` are those of the latest generation."""

    answers: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    written_tokens: int = 0
    prefill_tps: float | None = None
    decode_tps: float | None = None
    seconds: float | None = None


class EngineStats(Result):
    queue_depth: int
    writing: GenerationStats
    models: list[Status]


class WorkerStatus(Result):
    name: str
    model: str
    version: str
    tasks: list[str]
    """The ids of its current tasks."""
    taken: int
    """How many tasks it has taken since it started."""
    used_bytes: int


class ClusterStatus(Result):
    workers: list[WorkerStatus]
    waiting: dict[str, int]
    """The number of tasks in each of the broker's queues. The rest of the backlog waits in the store."""
    fault: str | None


class ListedModel(Result):
    model: str
    role: str
    in_use: bool
    downloaded: bool
    download_bytes: int | None
    note: str
    offered: bool = False
    """A more capable model that suits this machine, and is downloaded only if it is chosen."""


class ModelDownload(Result):
    model: str
    state: Literal["waiting", "downloading", "ready", "failed"] = "waiting"
    done_bytes: int = 0
    total_bytes: int | None = None
    fault: str | None = None


class ModelListing(Result):
    models: list[ListedModel]
    chosen: str | None
    """None leaves it to the planner."""
    chosen_large: str | None
    overridden: bool
    """Whether a variable fixes one of the two models, so that it cannot be chosen here."""


class EngineEntry(BaseModel):
    """One remote engine in `engines.json`."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    url: str
    model: str
    key: str | None = Field(None, repr=False)
    key_variable: str | None = None
    sends_pictures: bool = False
    daily_cap: int = Field(0, ge=0)
    """The most requests in a day, or 0 for no limit."""

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        try:
            Endpoint(self.url, self.model, self.key)
        except ModelError as error:
            raise ValueError(str(error)) from None
        return self

    @property
    def keyless_endpoint(self) -> Endpoint:
        """The endpoint without its key, for questions that must work when the key is missing."""
        return Endpoint(self.url, self.model, None, self.sends_pictures)

    def endpoint(self) -> Endpoint:
        key = os.environ.get(self.key_variable, "").strip() if self.key_variable else self.key
        if self.key_variable and not key:
            raise ModelError(
                f"{self.model} at {self.url}: its key should be in {self.key_variable}, which is not set"
            )
        return Endpoint(self.url, self.model, key, self.sends_pictures)


class TaskRoute(Result):
    engine: str = LOCAL
    fallback: bool = True
    """Whether the built-in engine takes over when that one fails."""


class EnginesConfig(BaseModel):
    """The contents of `engines.json`."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    version: Literal[1] = 1
    engines: dict[str, EngineEntry] = {}
    tasks: dict[EngineTask, TaskRoute] = {}

    @model_validator(mode="after")
    def _check_routes(self) -> Self:
        if any(route.engine not in self.engines for route in self.tasks.values()):
            raise ValueError("a task names an engine that is not listed")
        return self

    @property
    def needs_local_model(self) -> bool:
        return any(self.tasks.get(task, TaskRoute()).fallback for task in TASKS)


class EngineUsage(BaseModel):
    day: date | None = None
    """The day that the counts are for."""
    requests: int = 0
    failures: int = 0
    fallbacks: int = 0
    last_fault: str | None = None
    failed_at: Timestamp | None = None
    quirks: list[str] = []


class UsageFile(BaseModel):
    """The contents of `engines-use.json`."""

    engines: dict[str, EngineUsage] = {}


class EngineState(Result):
    name: str
    url: str
    model: str
    has_key: bool
    key_variable: str | None
    on_this_machine: bool
    may_see_pictures: bool
    tasks: list[EngineTask]
    daily_cap: int | None
    requests_today: int
    failures_today: int
    fallbacks_today: int
    last_fault: str | None
    failed_at: Timestamp | None
    quirks: list[str]
    """How its server differs from OpenAI's, in words."""


class EngineList(Result):
    engines: list[EngineState]
    tasks: dict[EngineTask, TaskRoute]


class ExternalHost(Result):
    """Another machine to which some tasks are sent."""

    host: str
    tasks: list[EngineTask]
    pictures: bool
