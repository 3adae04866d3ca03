"""What the dashboard needs of the other processes. The wiring supplies it."""

from collections.abc import Generator
from typing import Literal, Protocol

from agent.results import Backlog, Moment, Result, Storage
from camera.sources.jpegs import Jpeg


class FoundCamera(Result):
    url: str
    name: str | None
    model: str | None


class Process(Result):
    name: str
    used_bytes: int | None
    """Resident now. None while it is not running."""
    planned_bytes: int | None
    """At its peak."""
    restarts: int = 0
    last_failure: str | None = None
    failed_at: Moment | None = None


class MemoryPlan(Result):
    model: str
    memory_bytes: int
    budget_bytes: int
    process_bytes: dict[str, int]
    reasons: list[str]


class Writing(Result):
    """The text that the models have written since the engine started. The rates are those of the last."""

    answers: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    written_tokens: int = 0
    prefill_tps: float | None = None
    decode_tps: float | None = None
    seconds: float | None = None


class Experts(Result):
    hits: int
    misses: int
    hit_rate: float
    read_bytes: int


class LoadedModel(Result):
    model: str
    backend: str | None
    """None while it is unloaded."""
    kv: str | None
    prefix_cache_bytes: int
    expert_cache_bytes: int
    experts: Experts | None


class EngineFigures(Result):
    queue_depth: int
    writing: Writing
    models: list[LoadedModel]


class Disk(Storage):
    days_remaining: float | None
    """Until the oldest footage has to go for want of space. None while nothing is being recorded."""
    keep_days: float
    keep_event_days: float


class Worker(Result):
    name: str
    model: str
    version: str
    tasks: list[str]
    """The ids of those that it has in hand."""
    taken: int
    """Since it started."""
    used_bytes: int


class Cluster(Result):
    workers: list[Worker]
    waiting: dict[str, int]
    """The tasks in each of the broker's queues. The rest of the backlog waits in the store."""
    fault: str | None


class System(Result):
    processes: list[Process]
    plan: MemoryPlan | None
    engine: EngineFigures | None
    backlog: Backlog
    disk: Disk
    faults: list[str]
    """Why the plan or the engine's figures are missing."""
    cluster: Cluster | None = None


class Model(Result):
    model: str
    role: str
    in_use: bool
    downloaded: bool
    download_bytes: int | None
    note: str
    offered: bool = False
    """A more capable model that suits this machine, and is downloaded only if it is chosen."""


class Download(Result):
    model: str
    state: Literal["waiting", "downloading", "ready", "failed"] = "waiting"
    done_bytes: int = 0
    total_bytes: int | None = None
    fault: str | None = None


class Models(Result):
    models: list[Model]
    chosen: str | None
    """None leaves it to the planner."""
    chosen_large: str | None
    overridden: bool
    """A GATEPOST_* setting names a model, which goes before any choice."""


class Host(Protocol):
    """What cannot be done raises an `AgentError`."""

    def picture(self, camera: str) -> bytes | None:
        """The newest, as a JPEG with the privacy masks applied."""

    def video(self, key: str) -> Generator[bytes, None, None]:
        """A fragmented MP4 with no masks. It gives b"" while it waits."""

    def hand_in(self, key: str, picture: Jpeg) -> None: ...

    def discover(self) -> list[FoundCamera]: ...

    def system(self) -> System: ...

    def models(self) -> Models: ...

    def choose_model(self, model: str | None, is_large: bool) -> None:
        """The choice holds once the model has come, which `downloads` shows."""

    def download(self) -> None:
        """Starts on all the models that the plan needs."""

    def downloads(self) -> list[Download]: ...
