"""What footage takes, what retention removed, and approving a deletion that waits."""

from pydantic import Field

from agent.retention.report import StorageReport, WaitingDeletion
from web.api.shapes import Body
from web.context import Context
from web.guards.access import api_routes

routes = api_routes("System")


class Approval(Body):
    id: str = Field(max_length=64, description="That of `waiting` in `GET /api/storage`.")


@routes.get("/storage")
def get_storage(context: Context) -> StorageReport:
    return context.agent.storage_report()


@routes.post("/storage/approve", status_code=202)
def approve_deletion(context: Context, body: Approval) -> WaitingDeletion:
    """The deletion begins within a minute. It is refused if nothing waits, or if what waits has changed."""
    return context.agent.approve_deletion(body.id)
