"""Engines other than the built-in one, and the task of each."""

from pydantic import Field

from agent.engines.book import NewEngine
from agent.engines.entries import EngineList, EngineState, Route, Task
from agent.engines.trial import Trial, try_engine
from web.api.shapes import Body, Done
from web.context import Context
from web.guards.access import Access, allow, api_routes
from web.versions import unchanged

routes = api_routes("Engines")


class EngineDetails(Body):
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


class PictureSetting(Body):
    send_pictures: bool


class Assignment(Body):
    engine: str = Field(description="A name, or `local`.")
    fallback: bool = True


class EngineChoice(Body):
    name: str


@routes.get("/engines")
@allow(Access.ADMIN)
def list_engines(context: Context) -> EngineList:
    return context.agent.engines.all()


@routes.post("/engines", status_code=201)
def add_engine(context: Context, body: EngineDetails) -> EngineState:
    """It replaces any of the same name."""
    new = NewEngine(body.name, body.url, body.model, body.key, None, body.send_pictures, body.daily_cap)
    with unchanged(context, lambda versions: versions.engines(context.agent.engines.all())):
        return context.agent.engines.put(new)


@routes.post("/engines/test")
def test_engine(context: Context, body: EngineChoice) -> Trial:
    """Up to four requests, with nothing from any camera."""
    return try_engine(context.agent.engines, body.name)


@routes.put("/engines/tasks/{task}")
def assign_task(context: Context, task: Task, body: Assignment) -> EngineList:
    with unchanged(context, lambda versions: versions.task(context.agent.engines.all().tasks[task])):
        return context.agent.engines.assign({task: Route(engine=body.engine, fallback=body.fallback)})


@routes.patch("/engines/{name}")
def allow_pictures(context: Context, name: str, body: PictureSetting) -> EngineState:
    with unchanged(context, lambda versions: versions.engines(context.agent.engines.all())):
        return context.agent.engines.allow_pictures(name, body.send_pictures)


@routes.delete("/engines/{name}")
def remove_engine(context: Context, name: str) -> Done:
    """Its tasks go back to the built-in engine."""
    context.agent.engines.remove(name)
    return Done()
