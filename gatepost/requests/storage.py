"""What commands ask of retention."""

from typing import TYPE_CHECKING

from agent.retention.report import WaitingDeletion
from gatepost.requests.base import OnProgress, Request

if TYPE_CHECKING:
    from gatepost.local import LocalService


class ApproveDeletionRequest(Request[WaitingDeletion]):
    waiting_id: str | None = None

    def do(self, service: "LocalService", on_progress: OnProgress) -> WaitingDeletion:
        return service.agent.approve_deletion(self.waiting_id)
