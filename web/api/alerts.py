"""Routes for rules, schedules and notifications."""

from datetime import time, timedelta
from typing import Annotated

from fastapi import Query
from pydantic import AfterValidator, Field

from agent.alerts.schemas import RuleTestResult, ScheduleRun, StoredRule, StoredSchedule
from agent.errors import BadInput, NotFound
from agent.language.rule import Mode, RuleProposal, Schedule, Seconds, Weekday
from agent.notifications.schemas import Destination, Preferences
from agent.query.rule import Severity
from agent.schemas import Result
from agent.validation import is_http_url
from web.api.common import AnyId, Id, OkResponse, RequestBody
from web.context import Context, RequestContext
from web.middleware.auth import Access, allow, api_router
from web.versions import require_version

router = api_router("Rules")
notification_router = api_router("Notifications")


class RuleBody(RequestBody):
    text: str
    severity: Severity | None = Field(None, description="It overrides the severity in the text.")
    cooldown_s: Seconds | None = None


class TryRuleBody(RequestBody):
    text: str
    days: int = Field(7, ge=1, le=3650)


class RuleChangeBody(RequestBody):
    enabled: bool


class ScheduleChangeBody(RequestBody):
    enabled: bool | None = None
    at: time | None = None
    weekdays: tuple[Weekday, ...] | None = Field(
        None, max_length=7, description="Monday is 0. Empty means all."
    )
    every_s: float | None = None


class NewRuleResponse(RuleProposal):
    id: int


class RulesResponse(Result):
    rules: list[StoredRule]


class SchedulesResponse(Result):
    schedules: list[StoredSchedule]


@router.get("/rules")
def list_rules(context: Context) -> RulesResponse:
    return RulesResponse(rules=context.agent.rules.all())


@router.post("/rules/propose")
def propose_rule(context: Context, body: RuleBody) -> RuleProposal:
    """Shows how a sentence is understood. Nothing is stored."""
    return context.agent.rules.propose(body.text, body.severity, body.cooldown_s)


@router.post("/rules/try")
def try_rule(context: Context, body: TryRuleBody) -> RuleTestResult:
    """Lists the past events that the rule would have matched."""
    if (rule := context.agent.rules.propose(body.text).rule) is None:
        raise BadInput("that is a schedule, which looks at live pictures and not at past events")
    return context.agent.rules.test(rule, body.days)


@router.post("/rules", status_code=201)
def add_rule(context: Context, body: RuleBody) -> NewRuleResponse:
    """Stores the sentence as a rule or as a schedule, whichever it is."""
    proposal = propose_rule(context, body)
    return NewRuleResponse(id=context.agent.rules.accept(proposal), **dict(proposal))


@router.patch("/rules/{rule_id}")
def switch_rule(context: Context, rule_id: Id, body: RuleChangeBody) -> OkResponse:
    context.agent.rules.enable(rule_id, body.enabled)
    return OkResponse()


@router.delete("/rules/{rule_id}")
def remove_rule(context: Context, rule_id: Id) -> OkResponse:
    context.agent.rules.remove(rule_id)
    return OkResponse()


@router.get("/schedules")
def list_schedules(context: Context, runs: Annotated[int, Query(ge=0, le=50)] = 1) -> SchedulesResponse:
    """Lists the schedules, each with its last `runs`. A digest's text is the `summary` of its run."""
    return SchedulesResponse(schedules=context.agent.schedules.all(runs))


@router.patch("/schedules/{schedule_id}")
def change_schedule(context: Context, schedule_id: Id, body: ScheduleChangeBody) -> OkResponse:
    with require_version(context, lambda versions: versions.of(_find_schedule(context, schedule_id))):
        context.agent.schedules.change(schedule_id, **body.model_dump(exclude_none=True))
    return OkResponse()


@router.post("/schedules/{schedule_id}/run")
def run_schedule(context: Context, schedule_id: Id) -> ScheduleRun:
    return context.agent.schedules.run_now(schedule_id)


@router.delete("/schedules/{schedule_id}")
def remove_schedule(context: Context, schedule_id: Id) -> OkResponse:
    context.agent.schedules.remove(schedule_id)
    return OkResponse()


def _find_schedule(context: RequestContext, schedule_id: int) -> Schedule:
    for each in context.agent.schedules.all(0):
        if each.id == schedule_id:
            return each.schedule
    raise NotFound(f"there is no schedule {schedule_id}")


def _validate_link(url: str) -> str:
    if not is_http_url(url):
        raise ValueError("give an address such as https://gatepost.example.net")
    return url


ClockTime = Annotated[time, AfterValidator(lambda at: at.replace(tzinfo=None))]


class NewDestinationBody(RequestBody):
    url: str = Field(repr=False, description="An Apprise address. Its secrets are never returned.")
    least_severity: Severity = Severity.INFO
    digests: bool = True


class DestinationTestBody(RequestBody):
    id: AnyId | None = Field(None, description="If omitted, all are tested.")


class MqttBody(RequestBody):
    url: str | None = Field(repr=False)


class PreferencesBody(RequestBody):
    """Changes to the preferences. An omitted field stays, and null clears one."""

    mode: Mode = "home"
    quiet_hours: tuple[ClockTime, ClockTime] | None = None
    snooze_s: Seconds | None = None
    link: Annotated[str, AfterValidator(_validate_link)] | None = None


class NeighboursBody(RequestBody):
    cameras: tuple[str, str]
    on: bool = True


class NotificationsResponse(Result):
    destinations: list[Destination]
    mqtt: str | None
    mqtt_fault: str | None


class DestinationTestOutcome(Result):
    id: int
    ok: bool
    error: str | None


class DestinationTestResponse(Result):
    results: list[DestinationTestOutcome]


@notification_router.get("/notifications")
@allow(Access.ADMIN)
def list_destinations(context: Context) -> NotificationsResponse:
    broker, broker_error = context.agent.destinations.broker()
    return NotificationsResponse(
        destinations=context.agent.destinations.all(), mqtt=broker, mqtt_fault=broker_error
    )


@notification_router.post("/notifications", status_code=201)
def add_destination(context: Context, body: NewDestinationBody) -> Destination:
    with require_version(context, lambda versions: versions.destinations(context.agent.destinations.all())):
        return context.agent.destinations.add(body.url, body.least_severity, digests=body.digests)


@notification_router.post("/notifications/test")
def send_test(context: Context, body: DestinationTestBody) -> DestinationTestResponse:
    """Sends a test message at once, ignoring any snooze and quiet hours."""
    errors = context.agent.destinations.test(body.id)
    return DestinationTestResponse(
        results=[DestinationTestOutcome(id=key, ok=not error, error=error) for key, error in errors.items()]
    )


@notification_router.put("/notifications/mqtt")
def set_broker(context: Context, body: MqttBody) -> OkResponse:
    with require_version(context, lambda versions: versions.broker()):
        context.agent.destinations.set_broker(body.url)
    return OkResponse()


@notification_router.delete("/notifications/{destination_id}")
def remove_destination(context: Context, destination_id: Id) -> OkResponse:
    context.agent.destinations.remove(destination_id)
    return OkResponse()


@notification_router.get("/preferences")
def get_preferences(context: Context) -> Preferences:
    return context.agent.alerts.preferences()


@notification_router.patch("/preferences")
def change_preferences(context: Context, body: PreferencesBody) -> Preferences:
    changes = body.model_dump(exclude_unset=True, exclude={"snooze_s"})
    if "snooze_s" in body.model_fields_set:
        until = context.dashboard.clock().replace(microsecond=0) + timedelta(seconds=body.snooze_s or 0)
        changes["snoozed_until"] = until.astimezone(context.agent.zone) if body.snooze_s else None
    with require_version(context, lambda versions: versions.preferences(get_preferences(context), *changes)):
        return context.agent.alerts.update_preferences(**changes)


@notification_router.post("/preferences/neighbours")
def set_neighbours(context: Context, body: NeighboursBody) -> Preferences:
    """Marks two cameras as neighbours, so that a visitor who passes between them raises one alert."""
    return context.agent.alerts.set_neighbours(*body.cameras, body.on)
