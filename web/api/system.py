"""Routes for the system's health, metrics, settings, storage, models and engines."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, TypeVar, get_args

from fastapi import Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from pydantic import Field, StrictFloat, StrictInt
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from agent.errors import StoreError
from agent.health.report import HealthReport, ProblemLevel
from agent.inference.engines import EngineTestResult, NewEngine, try_engine
from agent.inference.schemas import (
    EngineList,
    EngineState,
    EngineStats,
    EngineTask,
    ModelDownload,
    ModelListing,
    TaskRoute,
)
from agent.retention.schemas import StorageReport, WaitingDeletion
from agent.schemas import Result
from web.api.common import OkResponse, RequestBody
from web.context import Context, RequestContext, SettingsListing, SystemStats
from web.middleware.auth import Access, allow, api_router, authenticate, page_router
from web.versions import Versions, require_version

log = logging.getLogger(__name__)

router = api_router("System")
engine_router = api_router("Engines")
health_router = page_router()
metrics_router = page_router()

T = TypeVar("T")
MetricValue = float | None
SettingValue = Annotated[str, Field(max_length=200)] | StrictInt | StrictFloat | None


class ModelChoiceBody(RequestBody):
    model: str | None = Field(description="One of those listed. Null lets the planner choose.")
    large: bool = Field(False, description="Choose the large model, for questions. Null then removes it.")


class DownloadsResponse(Result):
    downloads: list[ModelDownload]


@router.get("/system")
def get_system(context: Context) -> SystemStats:
    return context.system.stats()


@router.get("/health")
def get_health(context: Context) -> HealthReport:
    """Reports what is wrong now, and what to do. `/health` is the same, but needs no login for the status."""
    return context.agent.health.report()


@router.get("/settings")
@allow(Access.ADMIN)
def list_settings(context: Context, response: Response) -> SettingsListing:
    """Lists every setting, without the values of secrets. The `ETag` is the version for `If-Match`."""
    listing = context.dashboard.settings.listing()
    response.headers["ETag"] = f'"{Versions(context).settings(listing)}"'
    return listing


@router.patch("/settings")
def change_settings(
    context: Context, changes: dict[str, SettingValue], response: Response
) -> SettingsListing:
    """Saves all the values or none. Null or an empty string restores a default."""
    settings = context.dashboard.settings
    with require_version(context, lambda versions: versions.settings(settings.listing())):
        settings.change(
            {name: None if value is None else str(value).strip() for name, value in changes.items()}
        )
    return list_settings(context, response)


@router.get("/models")
@allow(Access.ADMIN)
def list_models(context: Context) -> ModelListing:
    return context.system.models()


@router.put("/models/choice", status_code=202)
def choose_model(context: Context, body: ModelChoiceBody) -> DownloadsResponse:
    """Chooses a model, which is used once it has been downloaded. One that does not fit is refused."""

    def stored_version(versions: Versions) -> str:
        models = context.system.models()
        return versions.of(models.chosen_large if body.large else models.chosen)

    with require_version(context, stored_version):
        context.system.choose_model(body.model, body.large)
    return list_downloads(context)


@router.get("/models/downloads")
@allow(Access.ADMIN)
def list_downloads(context: Context) -> DownloadsResponse:
    return DownloadsResponse(downloads=context.system.downloads())


@router.post("/models/downloads", status_code=202)
def start_downloads(context: Context) -> DownloadsResponse:
    """Downloads all the models that the plan needs. Otherwise each is downloaded when it is first used."""
    context.system.download()
    return list_downloads(context)


class ApprovalBody(RequestBody):
    id: str = Field(max_length=64, description="The id of `waiting` in `GET /api/storage`.")


@router.get("/storage")
def get_storage(context: Context) -> StorageReport:
    return context.agent.storage_report()


@router.post("/storage/approve", status_code=202)
def approve_deletion(context: Context, body: ApprovalBody) -> WaitingDeletion:
    """Approves the waiting deletion, which begins within a minute. It is refused if that has changed."""
    return context.agent.approve_deletion(body.id)


class NewEngineBody(RequestBody):
    """A remote engine. It cannot name a variable for its key, or a browser could send any variable out."""

    name: str
    url: str = Field(repr=False, description="What comes before /chat/completions.")
    model: str
    key: str | None = Field(
        None,
        repr=False,
        description="Never returned. If omitted, a stored key is kept for the same server.",
    )
    send_pictures: bool = Field(False, description="Whether pictures may leave this machine for it.")
    daily_cap: int | None = Field(
        None, ge=0, le=10**9, description="0 is no cap. Null is 1,000 for another machine, and no cap here."
    )


class EngineChangeBody(RequestBody):
    send_pictures: bool


class TaskAssignmentBody(RequestBody):
    engine: str = Field(description="A name, or `local`.")
    fallback: bool = True


class EngineTestBody(RequestBody):
    name: str


@engine_router.get("/engines")
@allow(Access.ADMIN)
def list_engines(context: Context) -> EngineList:
    return context.agent.engines.all()


@engine_router.post("/engines", status_code=201)
def add_engine(context: Context, body: NewEngineBody) -> EngineState:
    """Adds an engine, or replaces the one with that name."""
    new = NewEngine(body.name, body.url, body.model, body.key, None, body.send_pictures, body.daily_cap)
    with require_version(context, lambda versions: versions.engines(context.agent.engines.all())):
        return context.agent.engines.put(new)


@engine_router.post("/engines/test")
def test_engine(context: Context, body: EngineTestBody) -> EngineTestResult:
    """Tests an engine with up to four requests, which hold nothing from any camera."""
    return try_engine(context.agent.engines, body.name)


@engine_router.put("/engines/tasks/{task}")
def assign_task(context: Context, task: EngineTask, body: TaskAssignmentBody) -> EngineList:
    with require_version(context, lambda versions: versions.of(context.agent.engines.all().tasks[task])):
        return context.agent.engines.assign({task: TaskRoute(engine=body.engine, fallback=body.fallback)})


@engine_router.patch("/engines/{name}")
def allow_pictures(context: Context, name: str, body: EngineChangeBody) -> EngineState:
    with require_version(context, lambda versions: versions.engines(context.agent.engines.all())):
        return context.agent.engines.allow_pictures(name, body.send_pictures)


@engine_router.delete("/engines/{name}")
def remove_engine(context: Context, name: str) -> OkResponse:
    """Removes an engine. Its tasks go back to the built-in engine."""
    context.agent.engines.remove(name)
    return OkResponse()


@health_router.api_route("/health", methods=["GET", "HEAD"])
@allow(Access.PUBLIC)
async def health(context: Context, strict: bool = False) -> Response:
    """Reports the health. Without a login it gives only the status.

    Only `strict` makes an error a 503, since a proxy must not cut off the dashboard because a camera is down.
    """
    if context.dashboard.system is None:
        return JSONResponse({"status": "ok"})
    report, is_logged_in = await run_in_threadpool(
        lambda: (context.agent.health.report(), _is_logged_in(context))
    )
    body = report.model_dump(mode="json", include=None if is_logged_in else {"status"})
    return JSONResponse(body, 503 if strict and report.status == "error" else 200)


def _is_logged_in(context: RequestContext) -> bool:
    try:
        return authenticate(context.dashboard, context.request).caller.kind != "phone"
    except (HTTPException, StoreError) as error:
        log.debug("/health returns only the status: %s", error)
        return False


@metrics_router.get("/metrics")
def metrics(context: Context) -> Response:
    return Response(generate_latest(_Collector(context)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@dataclass(frozen=True)
class _Collector:
    """Collects the Prometheus metrics for one request."""

    context: RequestContext

    def collect(self) -> Iterator[Metric]:
        agent, system = self.context.agent, self.context.system.stats()
        cameras, processes, disk = agent.camera_status(), system.processes, system.disk
        problems = Counter(each.level for each in agent.health.report().problems)
        by_level = {level: problems[level] for level in get_args(ProblemLevel)}
        num_pending = sum(each.pending for each in agent.destinations.all())
        num_workers = len(system.cluster.workers) if system.cluster else None
        by_camera = _labeller("camera", {each.name: each for each in cameras})
        by_process = _labeller("process", {each.name: each for each in processes})
        yield _labelled("problems", "Problems in the health report", "level", by_level)
        yield by_camera("camera_online", "1 if it is connected", lambda each: each.online)
        yield by_camera("camera_recording", "1 if it is recorded", lambda each: each.recording)
        yield _gauge("alerts_new", "Alerts that nobody has marked", agent.browsing.count_new_alerts())
        yield _gauge("messages_pending", "Messages yet to be sent", num_pending)
        yield _gauge("jobs_pending", "Model jobs that are pending", system.backlog.pending)
        yield _gauge("jobs_failed", "Model jobs that ran out of attempts", system.backlog.failed)
        yield _gauge("disk_used_bytes", "Used by recordings and events", disk.used_bytes)
        yield _gauge("disk_free_bytes", "Free on the media disk", disk.free_bytes)
        yield _gauge("disk_days_remaining", "Days until footage is deleted for space", disk.days_remaining)
        yield by_process("memory_bytes", "Resident memory", lambda each: each.used_bytes)
        yield by_process("memory_planned_bytes", "Planned peak memory", lambda each: each.planned_bytes)
        yield by_process("restarts_total", "Restarts since serve started", lambda each: each.restarts)
        yield _gauge("workers", "Workers that respond, if a broker is set", num_workers)
        if system.engine:
            yield from _engine_metrics(system.engine)


def _engine_metrics(engine: EngineStats) -> Iterator[Metric]:
    generation = engine.writing
    tokens = {
        "prompt": generation.prompt_tokens,
        "cached": generation.cached_tokens,
        "written": generation.written_tokens,
    }
    rates = {"prefill": generation.prefill_tps, "decode": generation.decode_tps}
    by_model = _labeller("model", {each.model: each for each in engine.models})
    by_streaming = _labeller("model", {each.model: each.experts for each in engine.models if each.experts})
    yield _gauge("engine_queue_depth", "Requests waiting or under way", engine.queue_depth)
    yield _labelled("engine_tokens_total", "Tokens of all generations", "kind", tokens)
    yield _labelled("engine_tokens_per_second", "Speed of the last generation", "stage", rates)
    yield by_model("prefix_cache_bytes", "Prefix cache in use", lambda each: each.prefix_cache_bytes)
    yield by_model("expert_cache_bytes", "Expert cache in use", lambda each: each.expert_cache_bytes)
    yield by_streaming("expert_hits_total", "Experts found in the cache", lambda each: each.hits)
    yield by_streaming("expert_misses_total", "Experts that had to be waited for", lambda each: each.misses)
    yield by_streaming("expert_read_bytes_total", "Expert bytes read from disk", lambda each: each.read_bytes)


def _labeller(label: str, items: Mapping[str, T]) -> Callable[[str, str, Callable[[T], MetricValue]], Metric]:
    """Returns a function that makes a metric with one value for each of the items."""
    return lambda name, help_text, read: _labelled(
        name, help_text, label, {key: read(item) for key, item in items.items()}
    )


def _gauge(name: str, help_text: str, value: MetricValue) -> Metric:
    return GaugeMetricFamily(f"gatepost_{name}", help_text, value)


def _labelled(name: str, help_text: str, label: str, values: Mapping[str, MetricValue]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"gatepost_{name}", help_text, labels=[label])
    for key, value in values.items():
        if value is not None:
            family.add_metric([key], value)
    return family
