"""What commands ask about `serve`'s processes."""

from typing import TYPE_CHECKING

from agent.results import Moment
from gatepost.requests.base import Message, OnProgress, Request

if TYPE_CHECKING:
    from gatepost.local import LocalService


class ChildStatus(Message):
    name: str
    pid: int | None
    """None while it waits to be restarted."""
    restarts: int = 0
    last_failure: str | None = None
    failed_at: Moment | None = None
    down_since: Moment | None = None
    """The first of its latest failures in a row. None once it has run steadily again."""
    is_starved: bool = False
    """It is late only because it is waiting for the CPU or the disk, so it is left to run."""


class ChildStatuses(Message):
    children: list[ChildStatus]


class ChildrenRequest(Request[ChildStatuses]):
    def do(self, service: "LocalService", on_progress: OnProgress) -> ChildStatuses:
        return ChildStatuses(children=service.children())
