"""What the dashboard and the health report ask about the other processes."""

import os
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import asdict
from typing import TypeVar, TypeVarTuple, cast

import psutil

from agent.errors import AgentError, BadInput
from agent.health.report import SEE_THE_LOG, Problem, ProblemLevel
from agent.inference.schemas import ClusterStatus, ModelDownload, ModelListing
from agent.retention.policy import RetentionLimits
from agent.schemas import StorageSummary
from agent.service import Agent
from camera.errors import SourceError
from camera.recording.writer import restream
from camera.sources.jpeg import Jpeg
from common.text import as_sentence
from gatepost.instance import ChildStatus
from gatepost.server.children import ProcessGroup
from gatepost.server.engine import EngineProcess, ModelManager
from gatepost.server.recorder import RecorderProcess
from gatepost.server.supervisor import CallFailed, ChildLost
from gatepost.settings import SettingsStore
from web.context import DiskStats, OnvifDevice, ProcessStats, SystemStats

Args = TypeVarTuple("Args")
T = TypeVar("T")

DISCOVERY_TIMEOUT_S = 3.0

_WHILE_DOWN: dict[str, tuple[ProblemLevel, str]] = {
    "recorder": ("error", "Nothing is being recorded."),
    "perception": ("error", "No camera is being analysed."),
    "engine": ("warning", "Events are not being described."),
}


class ServerSystem:
    """The dashboard's `SystemService` inside `serve`."""

    def __init__(
        self,
        agent: Agent,
        children: ProcessGroup,
        store: SettingsStore,
        cluster: Callable[[], ClusterStatus] | None = None,
    ) -> None:
        self._cluster = cluster
        self._agent, self._children, self._store = agent, children, store

    def live_image(self, camera: str) -> bytes | None:
        return self._children.preview(camera)

    def live_video(self, key: str) -> Generator[bytes, None, None]:
        return restream(self._children.feed, key)

    def push_frame(self, key: str, frame: Jpeg) -> None:
        try:
            self._children.recorder.call(RecorderProcess.push_frame, key, frame)
        except CallFailed as error:
            raise AgentError(str(error)) from error

    def discover(self) -> list[OnvifDevice]:
        from camera.sources import onvif  # Slow to import.

        try:
            found = onvif.discover(DISCOVERY_TIMEOUT_S, onvif.EVERY_INTERFACE, onvif.MULTICAST)
        except (OSError, SourceError) as error:
            raise AgentError(f"cannot look for cameras: {error}") from error
        return [OnvifDevice(**asdict(each)) for each in found]

    def stats(self) -> SystemStats:
        engine, plan, errors = None, None, []
        try:
            engine = self._call_engine(EngineProcess.stats)
            plan = self._call_manager(ModelManager.plan)
        except AgentError as error:
            errors.append(str(error))
        processes = [
            ProcessStats(
                **each.model_dump(exclude={"pid"}),
                used_bytes=_resident_bytes(each.pid),
                planned_bytes=plan.process_bytes[each.name] if plan else None,
            )
            for each in (ChildStatus(name="server", pid=os.getpid()), *self._children.statuses())
        ]
        return SystemStats(
            processes=processes,
            plan=plan,
            engine=engine,
            backlog=self._agent.backlog(),
            disk=forecast_disk(self._agent.storage(), self._store.current.retention),
            faults=errors,
            cluster=self._cluster() if self._cluster else None,
        )

    def models(self) -> ModelListing:
        return self._call_manager(ModelManager.models)

    def choose_model(self, model: str | None, is_large: bool) -> None:
        self._call_manager(ModelManager.choose, model, is_large)

    def download(self) -> None:
        self._call_manager(ModelManager.download_needed)

    def downloads(self) -> list[ModelDownload]:
        return self._call_manager(ModelManager.download_states)

    def _call_manager(self, method: Callable[[ModelManager, *Args], T], *args: *Args) -> T:
        return cast(T, self._call_engine(EngineProcess.call_manager, method, args))

    def _call_engine(self, method: Callable[[EngineProcess, *Args], T], *args: *Args) -> T:
        try:
            return self._children.engine_process.call(method, *args)
        except ChildLost as error:
            raise AgentError(str(error)) from error
        except CallFailed as error:
            raise BadInput(str(error)) from error


def forecast_disk(storage: StorageSummary, retention: RetentionLimits) -> DiskStats:
    """Adds the days until the free-space floor or the size limit is reached, at the current rate."""
    days = None
    if storage.daily_bytes and storage.free_bytes is not None:
        spare_bytes = storage.free_bytes - retention.min_free_bytes
        if retention.max_bytes is not None:
            spare_bytes = min(spare_bytes, retention.max_bytes - storage.used_bytes)
        days = round(max(spare_bytes, 0) / storage.daily_bytes, 1)
    return DiskStats(
        **dict(storage),
        days_remaining=days,
        keep_days=retention.quiet_days,
        keep_event_days=retention.event_days,
    )


def _resident_bytes(pid: int | None) -> int | None:
    """Returns the memory that a process uses. On Linux, shared pages are divided up as in the plan."""
    if not pid:
        return None
    try:
        process = psutil.Process(pid)
        if sys.platform == "linux":
            return process.memory_full_info().pss
        return process.memory_info().rss
    except psutil.Error:  # It has just ended.
        return None


def process_problems(children: Sequence[ChildStatus]) -> Iterator[Problem]:
    for child in children:
        # A single failure is not reported, because a restart repairs it within a second.
        if child.down_since and child.failed_at and child.failed_at > child.down_since:
            level, effect = _WHILE_DOWN[child.name]
            yield Problem(
                component="service",
                kind=f"{child.name}_failing",
                level=level,
                summary=f"The {child.name} process keeps stopping",
                detail=f"{effect} It last {child.last_failure}.",
                remedy=SEE_THE_LOG,
            )
    if starved := [child.name for child in children if child.is_starved]:
        yield Problem(
            component="service",
            kind="starved",
            level="warning",
            summary="This machine is too busy to run Gatepost well",
            detail=f"Waiting for the processor or the disk: {', '.join(starved)}.",
            remedy="Stop other busy programs, or use fewer cameras.",
        )


def worker_problems(cluster: ClusterStatus) -> Iterator[Problem]:
    if cluster.fault:
        yield Problem(
            component="models",
            kind="no_workers",
            level="warning",
            summary="The workers cannot be used",
            detail=f"Events are not being described. {as_sentence(cluster.fault)}",
            remedy="Start the broker, and this version's gatepost worker on some machine.",
        )


def store_wait_problem(cause: str) -> Problem:
    return Problem(
        component="store",
        kind="store_not_open",
        level="error",
        summary="The database cannot be opened",
        detail=f"Cameras are recorded but not watched. {as_sentence(cause)}",
        remedy="Gatepost keeps trying. Run gatepost doctor on its machine.",
    )
