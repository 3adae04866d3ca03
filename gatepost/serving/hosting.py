"""Answers the dashboard's questions about the other processes."""

import os
import sys
from collections.abc import Callable, Generator
from dataclasses import asdict
from typing import TypeVar, TypeVarTuple

import psutil

from agent.errors import AgentError, BadInput
from agent.results import Storage
from agent.retention.policy import Retention
from agent.service import Agent
from camera.recording.relay import relay
from camera.sources.errors import SourceError
from camera.sources.jpegs import Jpeg
from gatepost.requests.processes import ChildStatus
from gatepost.serving.children import Children
from gatepost.serving.engine import EngineWork
from gatepost.serving.recorder import RecorderWork
from gatepost.serving.supervisor import CallFailed, ChildLost
from web.host import Cluster, Disk, Download, FoundCamera, Models, Process, System

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")

DISCOVERY_S = 3.0


class ServingHost:
    def __init__(
        self,
        agent: Agent,
        children: Children,
        retention: Retention,
        cluster: Callable[[], Cluster] | None = None,
    ) -> None:
        self._cluster = cluster
        self._agent, self._children, self._retention = agent, children, retention

    def picture(self, camera: str) -> bytes | None:
        return self._children.preview(camera)

    def video(self, key: str) -> Generator[bytes, None, None]:
        return relay(self._children.feed, key)

    def hand_in(self, key: str, picture: Jpeg) -> None:
        try:
            self._children.recorder.call(RecorderWork.hand_in, key, picture)
        except CallFailed as error:
            raise AgentError(str(error)) from error

    def discover(self) -> list[FoundCamera]:
        from camera.sources import onvif  # Slow to import.

        try:
            found = onvif.discover(DISCOVERY_S, onvif.EVERY_INTERFACE, onvif.MULTICAST)
        except (OSError, SourceError) as error:
            raise AgentError(f"cannot look for cameras: {error}") from error
        return [FoundCamera(**asdict(each)) for each in found]

    def system(self) -> System:
        engine, plan, faults = None, None, []
        try:
            engine = self._of_engine(EngineWork.figures)
            plan = self._of_engine(EngineWork.plan)
        except AgentError as error:
            faults.append(str(error))
        processes = [
            Process(
                **each.model_dump(exclude={"pid"}),
                used_bytes=_resident_bytes(each.pid),
                planned_bytes=plan.process_bytes[each.name] if plan else None,
            )
            for each in (ChildStatus(name="server", pid=os.getpid()), *self._children.statuses())
        ]
        disk, backlog = forecast(self._agent.storage(), self._retention), self._agent.backlog()
        return System(
            processes=processes,
            plan=plan,
            engine=engine,
            backlog=backlog,
            disk=disk,
            faults=faults,
            cluster=self._cluster() if self._cluster else None,
        )

    def models(self) -> Models:
        return self._of_engine(EngineWork.models)

    def choose_model(self, model: str | None, is_large: bool) -> None:
        self._of_engine(EngineWork.choose_model, model, is_large)

    def download(self) -> None:
        self._of_engine(EngineWork.download)

    def downloads(self) -> list[Download]:
        return self._of_engine(EngineWork.downloads)

    def _of_engine(self, method: Callable[[EngineWork, *Arguments], T], *arguments: *Arguments) -> T:
        try:
            return self._children.engine_process.call(method, *arguments)
        except ChildLost as error:
            raise AgentError(str(error)) from error
        except CallFailed as error:
            raise BadInput(str(error)) from error


def forecast(storage: Storage, retention: Retention) -> Disk:
    days = None
    if storage.daily_bytes and storage.free_bytes is not None:
        room = storage.free_bytes - retention.min_free_bytes
        if retention.max_bytes is not None:
            room = min(room, retention.max_bytes - storage.used_bytes)
        days = round(max(room, 0) / storage.daily_bytes, 1)
    return Disk(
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
