"""How the machine is doing, and which models it runs."""

from pydantic import Field

from agent.health.problem import Health
from agent.results import Result
from web.api.shapes import Body
from web.context import Context
from web.guards.access import Access, allow, api_routes
from web.host import Download, Models, System
from web.versions import Versions, unchanged

routes = api_routes("System")


class ModelChoice(Body):
    model: str | None = Field(description="One of those listed. Null leaves it to the planner.")
    large: bool = Field(False, description="As the second model, for questions. Null takes that away.")


class Downloads(Result):
    downloads: list[Download]


@routes.get("/system")
def get_system(context: Context) -> System:
    return context.host.system()


@routes.get("/health")
def get_health(context: Context) -> Health:
    """What is wrong now, and what to do. `/health` gives the same, or without a login only its status."""
    return context.agent.health.report()


@routes.get("/models")
@allow(Access.ADMIN)
def list_models(context: Context) -> Models:
    return context.host.models()


@routes.put("/models/choice", status_code=202)
def choose_model(context: Context, body: ModelChoice) -> Downloads:
    """One that does not fit is refused. The choice holds once the model has been downloaded."""

    def stored(versions: Versions) -> str:
        models = context.host.models()
        return versions.model(models.chosen_large if body.large else models.chosen)

    with unchanged(context, stored):
        context.host.choose_model(body.model, body.large)
    return list_downloads(context)


@routes.get("/models/downloads")
@allow(Access.ADMIN)
def list_downloads(context: Context) -> Downloads:
    return Downloads(downloads=context.host.downloads())


@routes.post("/models/downloads", status_code=202)
def start_downloads(context: Context) -> Downloads:
    """Of all the models that the plan needs. Otherwise each comes when it is first used."""
    context.host.download()
    return list_downloads(context)
