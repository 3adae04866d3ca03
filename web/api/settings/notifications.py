"""Where alerts go, and the choices that hold for every rule."""

from datetime import time, timedelta
from typing import Annotated

from pydantic import AfterValidator, Field

from agent.alerts.results import Destination, Preferences
from agent.alerts.rule import Mode, Seconds, Severity
from agent.limits import is_link
from agent.results import Result
from web.api.shapes import AnyId, Body, Done, Id
from web.context import Context
from web.guards.access import Access, allow, api_routes
from web.versions import unchanged

routes = api_routes("Notifications")


def _checked_link(url: str) -> str:
    if not is_link(url):
        raise ValueError("give an address such as https://gatepost.example.net")
    return url


ClockTime = Annotated[time, AfterValidator(lambda at: at.replace(tzinfo=None))]


class NewDestination(Body):
    url: str = Field(repr=False, description="An Apprise address. Its secrets are never given back.")
    least_severity: Severity = Severity.INFO
    digests: bool = True


class DestinationChoice(Body):
    id: AnyId | None = Field(None, description="Without one, all are tried.")


class Broker(Body):
    url: str | None = Field(repr=False)


class PreferenceChange(Body):
    """What is left out stays as it is, and null takes a thing away."""

    mode: Mode = "home"
    quiet_hours: tuple[ClockTime, ClockTime] | None = None
    snooze_s: Seconds | None = None
    link: Annotated[str, AfterValidator(_checked_link)] | None = None


class Neighbours(Body):
    cameras: tuple[str, str]
    on: bool = True


class Notifications(Result):
    destinations: list[Destination]
    mqtt: str | None
    mqtt_fault: str | None


class Outcome(Result):
    id: int
    ok: bool
    error: str | None


class Outcomes(Result):
    results: list[Outcome]


@routes.get("/notifications")
@allow(Access.ADMIN)
def list_destinations(context: Context) -> Notifications:
    broker, fault = context.agent.destinations.broker()
    return Notifications(destinations=context.agent.destinations.all(), mqtt=broker, mqtt_fault=fault)


@routes.post("/notifications", status_code=201)
def add_destination(context: Context, body: NewDestination) -> Destination:
    with unchanged(context, lambda versions: versions.destinations(context.agent.destinations.all())):
        return context.agent.destinations.add(body.url, body.least_severity, digests=body.digests)


@routes.post("/notifications/test")
def send_test(context: Context, body: DestinationChoice) -> Outcomes:
    """Sends a message at once, past any snooze and quiet hours."""
    errors = context.agent.destinations.test(body.id)
    return Outcomes(results=[Outcome(id=key, ok=not error, error=error) for key, error in errors.items()])


@routes.put("/notifications/mqtt")
def set_broker(context: Context, body: Broker) -> Done:
    with unchanged(context, lambda versions: versions.broker()):
        context.agent.destinations.set_broker(body.url)
    return Done()


@routes.delete("/notifications/{destination_id}")
def remove_destination(context: Context, destination_id: Id) -> Done:
    context.agent.destinations.remove(destination_id)
    return Done()


@routes.get("/preferences")
def get_preferences(context: Context) -> Preferences:
    return context.agent.alerts.preferences()


@routes.patch("/preferences")
def change_preferences(context: Context, body: PreferenceChange) -> Preferences:
    changes = body.model_dump(exclude_unset=True, exclude={"snooze_s"})
    if "snooze_s" in body.model_fields_set:
        until = context.dashboard.clock().replace(microsecond=0) + timedelta(seconds=body.snooze_s or 0)
        changes["snoozed_until"] = until.astimezone(context.dashboard.zone) if body.snooze_s else None
    with unchanged(context, lambda versions: versions.preferences(get_preferences(context), *changes)):
        return context.agent.alerts.prefer(**changes)


@routes.post("/preferences/neighbours")
def set_neighbours(context: Context, body: Neighbours) -> Preferences:
    """A visitor who passes between neighbours gets one alert."""
    return context.agent.alerts.set_neighbours(*body.cameras, body.on)
