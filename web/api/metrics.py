"""The system's figures, for Prometheus."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import get_args

from fastapi import Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from agent.health.problem import Level
from web.context import Context, RequestContext
from web.guards.access import page_routes
from web.host import EngineFigures

routes = page_routes()

Figure = float | None


@routes.get("/metrics")
def metrics(context: Context) -> Response:
    return Response(generate_latest(_Collector(context)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@dataclass(frozen=True)
class _Collector:
    context: RequestContext

    def collect(self) -> Iterator[Metric]:
        agent, system = self.context.agent, self.context.host.system()
        cameras, processes, disk = agent.camera_status(), system.processes, system.disk
        problems = Counter(each.level for each in agent.health.report().problems)
        yield _each(
            "problems", "In the health report", "level", {each: problems[each] for each in get_args(Level)}
        )
        yield _each("camera_online", "1 if it is connected", "camera", {c.name: c.online for c in cameras})
        yield _each(
            "camera_recording", "1 if it is recorded", "camera", {c.name: c.recording for c in cameras}
        )
        yield _one("alerts_new", "Alerts that nobody has marked", agent.browser.count_new_alerts())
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


def _of_engine(engine: EngineFigures) -> Iterator[Metric]:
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


def _one(name: str, meaning: str, value: Figure) -> Metric:
    return GaugeMetricFamily(f"gatepost_{name}", meaning, value)


def _each(name: str, meaning: str, label: str, values: Mapping[str, Figure]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"gatepost_{name}", meaning, labels=[label])
    for key, value in values.items():
        if value is not None:
            family.add_metric([key], value)
    return family
