"""What the dashboard and the health report ask about the other processes."""

import os
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import asdict
from typing import TypeVar, TypeVarTuple

import psutil

from agent.errors import AgentError, BadInput
from agent.health.report import SEE_THE_LOG, Problem, ProblemLevel, sentence
from agent.inference.schemas import ClusterStatus, ModelDownload, ModelListing
from agent.retention.policy import RetentionLimits
from agent.schemas import StorageSummary
from agent.service import Agent
from camera.errors import SourceError
from camera.recording.writer import restream
from camera.sources.jpeg import Jpeg
from gatepost.rpc.messages import ChildStatus
from gatepost.server.children import ProcessGroup
from gatepost.server.engine import EngineProcess
from gatepost.server.recorder import RecorderProcess
from gatepost.server.supervisor import CallFailed, ChildLost
from gatepost.settings import SettingsStore
from web.context import DiskStats, OnvifDevice, ProcessStats, SystemStats

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")

DISCOVERY_S = 3.0

_WHILE_DOWN: dict[str, tuple[ProblemLevel, str]] = {
    "recorder": ("error", "Nothing is being recorded."),
    "perception": ("error", "No camera is being analysed."),
    "engine": ("warning", "Events are not being described."),
}

# MERGED
# Answers the dashboard's questions about the other processes.


class ServerSystem:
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

    def push_frame(self, key: str, picture: Jpeg) -> None:
        try:
            self._children.recorder.call(RecorderProcess.hand_in, key, picture)
        except CallFailed as error:
            raise AgentError(str(error)) from error

    def discover(self) -> list[OnvifDevice]:
        from camera.sources import onvif  # Slow to import.

        try:
            found = onvif.discover(DISCOVERY_S, onvif.EVERY_INTERFACE, onvif.MULTICAST)
        except (OSError, SourceError) as error:
            raise AgentError(f"cannot look for cameras: {error}") from error
        return [OnvifDevice(**asdict(each)) for each in found]

    def stats(self) -> SystemStats:
        engine, plan, faults = None, None, []
        try:
            engine = self._of_engine(EngineProcess.figures)
            plan = self._of_engine(EngineProcess.plan)
        except AgentError as error:
            faults.append(str(error))
        processes = [
            ProcessStats(
                **each.model_dump(exclude={"pid"}),
                used_bytes=_resident_bytes(each.pid),
                planned_bytes=plan.process_bytes[each.name] if plan else None,
            )
            for each in (ChildStatus(name="server", pid=os.getpid()), *self._children.statuses())
        ]
        disk, backlog = (
            forecast_disk(self._agent.storage(), self._store.current.retention),
            self._agent.backlog(),
        )
        return SystemStats(
            processes=processes,
            plan=plan,
            engine=engine,
            backlog=backlog,
            disk=disk,
            faults=faults,
            cluster=self._cluster() if self._cluster else None,
        )

    def models(self) -> ModelListing:
        return self._of_engine(EngineProcess.models)

    def choose_model(self, model: str | None, is_large: bool) -> None:
        self._of_engine(EngineProcess.choose_model, model, is_large)

    def download(self) -> None:
        self._of_engine(EngineProcess.download)

    def downloads(self) -> list[ModelDownload]:
        return self._of_engine(EngineProcess.downloads)

    def _of_engine(self, method: Callable[[EngineProcess, *Arguments], T], *arguments: *Arguments) -> T:
        try:
            return self._children.engine_process.call(method, *arguments)
        except ChildLost as error:
            raise AgentError(str(error)) from error
        except CallFailed as error:
            raise BadInput(str(error)) from error


def forecast_disk(storage: StorageSummary, retention: RetentionLimits) -> DiskStats:
    days = None
    if storage.daily_bytes and storage.free_bytes is not None:
        room = storage.free_bytes - retention.min_free_bytes
        if retention.max_bytes is not None:
            room = min(room, retention.max_bytes - storage.used_bytes)
        days = round(max(room, 0) / storage.daily_bytes, 1)
    return DiskStats(
        **dict(storage),
        days_remaining=days,
        keep_days=retention.quiet_days,
        keep_event_days=retention.event_days,
    )


def _resident_bytes(pid: int | None) -> int | None:
    """As the plan counts it, with shared pages divided among their users. Only Linux can tell that."""
    if not pid:
        return None
    try:
        process = psutil.Process(pid)
        if sys.platform == "linux":
            return process.memory_full_info().pss
        return process.memory_info().rss
    except psutil.Error:  # It has just ended.
        return None


# MERGED
# What only `serve` knows of Gatepost's health: its processes, its workers, and the wait for the store.


def process_problems(children: Sequence[ChildStatus]) -> Iterator[Problem]:
    for child in children:
        # One failure is mended by a restart within a second.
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
            summary="No worker can be reached",
            detail=f"Events are not being described. {sentence(cluster.fault)}",
            remedy="Start the broker, and gatepost worker on some machine.",
        )


def store_wait_problem(cause: str) -> Problem:
    return Problem(
        component="store",
        kind="store_not_open",
        level="error",
        summary="The database cannot be opened",
        detail=f"Cameras are recorded but not watched. {sentence(cause)}",
        remedy="Gatepost keeps trying. Run gatepost doctor on its machine.",
    )
