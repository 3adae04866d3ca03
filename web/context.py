"""What a handler works with: the services behind the dashboard, the request, and its caller."""

import threading
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Literal, Protocol

from fastapi import Depends, Request
from pydantic import Field

from agent.auth.schemas import Principal
from agent.errors import AgentError
from agent.inference.requests import ChatService
from agent.inference.schemas import ClusterStatus, EngineStats, MemoryPlan, ModelDownload, ModelListing
from agent.schemas import JobBacklog, Result, StorageSummary, Timestamp
from agent.service import Agent
from agent.times import Clock, system_clock
from camera.sources.jpeg import Jpeg
from web.rate_limit import LoginThrottle, SetupCode


class OnvifDevice(Result):
    url: str
    name: str | None
    model: str | None


class ProcessStats(Result):
    name: str
    used_bytes: int | None
    """Its resident memory, or None while it is not running."""
    planned_bytes: int | None
    """Its peak memory in the plan."""
    restarts: int = 0
    last_failure: str | None = None
    failed_at: Timestamp | None = None


class DiskStats(StorageSummary):
    days_remaining: float | None
    """Days until the oldest footage is deleted for lack of space. None while nothing is being recorded."""
    keep_days: float
    keep_event_days: float


class SystemStats(Result):
    processes: list[ProcessStats]
    plan: MemoryPlan | None
    engine: EngineStats | None
    backlog: JobBacklog
    disk: DiskStats
    faults: list[str]
    """Why the plan or the engine's figures are missing."""
    cluster: ClusterStatus | None = None


class SystemService(Protocol):
    """What the dashboard needs from the other processes. A failure raises `AgentError`."""

    def live_image(self, camera: str) -> bytes | None:
        """Returns the camera's newest frame as a JPEG, with the privacy masks applied."""

    def live_video(self, key: str) -> Generator[bytes, None, None]:
        """Yields a fragmented MP4 with no masks, and b"" while it waits."""

    def push_frame(self, key: str, frame: Jpeg) -> None:
        """Passes a frame from a phone to the recorder."""

    def discover(self) -> list[OnvifDevice]: ...

    def stats(self) -> SystemStats: ...

    def models(self) -> ModelListing: ...

    def choose_model(self, model: str | None, is_large: bool) -> None:
        """Starts the model's download, and saves the choice when that has finished."""

    def download(self) -> None:
        """Starts downloading all the models that the plan needs."""

    def downloads(self) -> list[ModelDownload]: ...


class SettingInfo(Result):
    name: str
    group: str
    label: str
    help: str
    value: str | None = Field(description="As it was typed. Null if it is not set, and always for a secret.")
    default: str = Field(description="In words: what applies while it is not set.")
    choices: list[str] = Field(description="The only values that it can have, or empty.")
    source: Literal["environment", "file", "default"]
    variable: str = Field(description="The environment variable that would fix its value.")
    secret: bool
    in_dashboard: bool = Field(description="Whether this API may change it.")
    needs_restart: bool
    pending_restart: bool = Field(
        description="Whether it has changed, and the server still has the old value."
    )


class SettingsListing(Result):
    settings: list[SettingInfo]
    error: str | None = Field(
        description="Why the settings file cannot be used. The last valid values apply."
    )


class SettingsService(Protocol):
    """The settings of the running server."""

    def listing(self) -> SettingsListing: ...

    def change(self, changes: Mapping[str, str | None]) -> None:
        """Saves all the changes, or raises `BadInput` and saves none. None restores a default."""

    def picture_hosts(self) -> tuple[str, ...]:
        """Returns the hosts from which a chat's images may be fetched, each as HOST:PORT."""


@dataclass(frozen=True)
class Dashboard:
    """The services and the state that all requests share."""

    agent: Agent
    system: SystemService | None
    """None where only the model is served."""
    settings: SettingsService
    url: str
    """The dashboard's address. If other machines can reach it, this is the address that they use."""
    names: tuple[str, ...] = ()
    """The host names that it answers to, besides this machine's own."""
    clock: Clock = system_clock
    stopping: threading.Event = field(default_factory=threading.Event)
    setup_code: SetupCode = field(default_factory=SetupCode)
    throttle: LoginThrottle = field(default_factory=LoginThrottle)
    chats: ChatService | None = None
    ca_pem: bytes | None = None
    """The certificate of the authority that `--tls` made, for devices to install."""


@dataclass(frozen=True)
class RequestContext:
    """One request, with its caller if the route needs a login."""

    dashboard: Dashboard
    request: Request
    secret: str | None = None
    known_caller: Principal | None = None

    @property
    def caller(self) -> Principal:
        assert self.known_caller, "a public route has no caller"
        return self.known_caller

    @property
    def agent(self) -> Agent:
        return self.dashboard.agent

    @property
    def system(self) -> SystemService:
        assert self.dashboard.system, "the dashboard's routes are served only with a system service"
        return self.dashboard.system

    @property
    def chats(self) -> ChatService:
        if self.dashboard.chats is None:
            raise AgentError("no model is shared here")
        return self.dashboard.chats

    def now(self) -> datetime:
        return self.dashboard.clock().astimezone(self.agent.zone)


async def _request_context(request: Request) -> RequestContext:
    context: RequestContext = request.state.context
    return context


Context = Annotated[RequestContext, Depends(_request_context)]
