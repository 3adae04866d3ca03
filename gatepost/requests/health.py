"""What commands ask about Gatepost's health."""

from typing import TYPE_CHECKING

from agent.health.problem import Health
from gatepost.requests.base import OnProgress, Request

if TYPE_CHECKING:
    from gatepost.local import LocalService


class HealthRequest(Request[Health]):
    def do(self, service: "LocalService", on_progress: OnProgress) -> Health:
        return service.agent.health.fresh_report()
