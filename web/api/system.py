"""Routes for the system's health, metrics, settings, storage, models and engines."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, get_args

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

storage_router = api_router("System")

engine_router = api_router("Engines")

health_router = page_router()

metrics_router = page_router()

MetricValue = float | None

# MERGED
# How the machine is doing, and which models it runs.


SettingValue = Annotated[str, Field(max_length=200)] | StrictInt | StrictFloat | None


class ModelChoiceBody(RequestBody):
    model: str | None = Field(description="One of those listed. Null leaves it to the planner.")
    large: bool = Field(False, description="As the second model, for questions. Null takes that away.")


class DownloadsResponse(Result):
    downloads: list[ModelDownload]


@router.get("/system")
def get_system(context: Context) -> SystemStats:
    return context.host.stats()


@router.get("/health")
def get_health(context: Context) -> HealthReport:
    """What is wrong now, and what to do. `/health` gives the same, or without a login only its status."""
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
    return context.host.models()


@router.put("/models/choice", status_code=202)
def choose_model(context: Context, body: ModelChoiceBody) -> DownloadsResponse:
    """One that does not fit is refused. The choice holds once the model has been downloaded."""

    def stored(versions: Versions) -> str:
        models = context.host.models()
        return versions.model(models.chosen_large if body.large else models.chosen)

    with require_version(context, stored):
        context.host.choose_model(body.model, body.large)
    return list_downloads(context)


@router.get("/models/downloads")
@allow(Access.ADMIN)
def list_downloads(context: Context) -> DownloadsResponse:
    return DownloadsResponse(downloads=context.host.downloads())


@router.post("/models/downloads", status_code=202)
def start_downloads(context: Context) -> DownloadsResponse:
    """Of all the models that the plan needs. Otherwise each comes when it is first used."""
    context.host.download()
    return list_downloads(context)


# MERGED
# What footage takes, what retention removed, and approving a deletion that waits.


class ApprovalBody(RequestBody):
    id: str = Field(max_length=64, description="That of `waiting` in `GET /api/storage`.")


@storage_router.get("/storage")
def get_storage(context: Context) -> StorageReport:
    return context.agent.storage_report()


@storage_router.post("/storage/approve", status_code=202)
def approve_deletion(context: Context, body: ApprovalBody) -> WaitingDeletion:
    """The deletion begins within a minute. It is refused if nothing waits, or if what waits has changed."""
    return context.agent.approve_deletion(body.id)


# MERGED
# Engines other than the built-in one, and the task of each.


class NewEngineBody(RequestBody):
    """It cannot name a variable for the key, or a browser could have any of them sent to any host."""

    name: str
    url: str = Field(repr=False, description="What comes before /chat/completions.")
    model: str
    key: str | None = Field(
        None,
        repr=False,
        description="Never given back. If left out, a stored one is kept for the same server.",
    )
    send_pictures: bool = Field(False, description="Whether pictures may leave this machine for it.")
    daily_cap: int | None = Field(
        None, ge=0, le=10**9, description="0 is no cap. Null is 1,000 off this machine, and none on it."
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
    """It replaces any of the same name."""
    new = NewEngine(body.name, body.url, body.model, body.key, None, body.send_pictures, body.daily_cap)
    with require_version(context, lambda versions: versions.engines(context.agent.engines.all())):
        return context.agent.engines.put(new)


@engine_router.post("/engines/test")
def test_engine(context: Context, body: EngineTestBody) -> EngineTestResult:
    """Up to four requests, with nothing from any camera."""
    return try_engine(context.agent.engines, body.name)


@engine_router.put("/engines/tasks/{task}")
def assign_task(context: Context, task: EngineTask, body: TaskAssignmentBody) -> EngineList:
    with require_version(context, lambda versions: versions.task(context.agent.engines.all().tasks[task])):
        return context.agent.engines.assign({task: TaskRoute(engine=body.engine, fallback=body.fallback)})


@engine_router.patch("/engines/{name}")
def allow_pictures(context: Context, name: str, body: EngineChangeBody) -> EngineState:
    with require_version(context, lambda versions: versions.engines(context.agent.engines.all())):
        return context.agent.engines.allow_pictures(name, body.send_pictures)


@engine_router.delete("/engines/{name}")
def remove_engine(context: Context, name: str) -> OkResponse:
    """Its tasks go back to the built-in engine."""
    context.agent.engines.remove(name)
    return OkResponse()


# MERGED
# The one route that tells a stranger anything, and that is only whether all is well.


@health_router.api_route("/health", methods=["GET", "HEAD"])
@allow(Access.PUBLIC)
async def health(context: Context, strict: bool = False) -> Response:
    """Only `strict` makes an error a 503. A proxy must not cut off the dashboard because a camera is down."""
    if context.dashboard.host is None:
        return JSONResponse({"status": "ok"})
    report, is_known = await run_in_threadpool(
        lambda: (context.agent.health.report(), _is_logged_in(context))
    )
    body = report.model_dump(mode="json", include=None if is_known else {"status"})
    return JSONResponse(body, 503 if strict and report.status == "error" else 200)


def _is_logged_in(context: RequestContext) -> bool:
    try:
        return authenticate(context.dashboard, context.request).caller.kind != "phone"
    except (HTTPException, StoreError) as error:
        log.debug("Only the status is given: %s", error)
        return False


# MERGED
# The system's figures, for Prometheus.


@metrics_router.get("/metrics")
def metrics(context: Context) -> Response:
    return Response(generate_latest(_Collector(context)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@dataclass(frozen=True)
class _Collector:
    context: RequestContext

    def collect(self) -> Iterator[Metric]:
        agent, system = self.context.agent, self.context.host.stats()
        cameras, processes, disk = agent.camera_status(), system.processes, system.disk
        problems = Counter(each.level for each in agent.health.report().problems)
        yield _each(
            "problems",
            "In the health report",
            "level",
            {each: problems[each] for each in get_args(ProblemLevel)},
        )
        yield _each("camera_online", "1 if it is connected", "camera", {c.name: c.online for c in cameras})
        yield _each(
            "camera_recording", "1 if it is recorded", "camera", {c.name: c.recording for c in cameras}
        )
        yield _one("alerts_new", "Alerts that nobody has marked", agent.browsing.count_new_alerts())
        yield _one(
            "messages_pending", "Messages yet to be sent", sum(d.pending for d in agent.destinations.all())
        )
        yield _one("jobs_pending", "Model jobs that are owed", system.backlog.pending)
        yield _one("jobs_failed", "Model jobs that ran out of attempts", system.backlog.failed)
        yield _one("disk_used_bytes", "By recordings and events", disk.used_bytes)
        yield _one("disk_free_bytes", "On their disk", disk.free_bytes)
        yield _one("disk_days_remaining", "Until footage is removed for space", disk.days_remaining)
        yield _each("memory_bytes", "Resident", "process", {p.name: p.used_bytes for p in processes})
        yield _each(
            "memory_planned_bytes", "At its peak", "process", {p.name: p.planned_bytes for p in processes}
        )
        yield _each("restarts_total", "Since serve began", "process", {p.name: p.restarts for p in processes})
        yield _one(
            "workers",
            "That answer, if a broker is set",
            len(system.cluster.workers) if system.cluster else None,
        )
        yield from _of_engine(system.engine) if system.engine else ()


def _of_engine(engine: EngineStats) -> Iterator[Metric]:
    writing, experts = engine.writing, {each.model: each.experts for each in engine.models if each.experts}
    tokens = {
        "prompt": writing.prompt_tokens,
        "cached": writing.cached_tokens,
        "written": writing.written_tokens,
    }
    rates = {"prefill": writing.prefill_tps, "decode": writing.decode_tps}
    yield _one("engine_queue_depth", "Requests waiting or under way", engine.queue_depth)
    yield _each("engine_tokens_total", "Of the answers that were written", "kind", tokens)
    yield _each("engine_tokens_per_second", "Of the last answer", "stage", rates)
    yield _each(
        "prefix_cache_bytes", "In use", "model", {m.model: m.prefix_cache_bytes for m in engine.models}
    )
    yield _each(
        "expert_cache_bytes", "In use", "model", {m.model: m.expert_cache_bytes for m in engine.models}
    )
    yield _each("expert_hits_total", "Found in memory", "model", {m: e.hits for m, e in experts.items()})
    yield _each("expert_misses_total", "Waited for", "model", {m: e.misses for m, e in experts.items()})
    yield _each(
        "expert_read_bytes_total", "From disk", "model", {m: e.read_bytes for m, e in experts.items()}
    )


def _one(name: str, meaning: str, value: MetricValue) -> Metric:
    return GaugeMetricFamily(f"gatepost_{name}", meaning, value)


def _each(name: str, meaning: str, label: str, values: Mapping[str, MetricValue]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"gatepost_{name}", meaning, labels=[label])
    for key, value in values.items():
        if value is not None:
            family.add_metric([key], value)
    return family
