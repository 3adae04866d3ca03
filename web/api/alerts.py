"""Routes for rules, schedules and notifications."""

from collections.abc import Callable
from datetime import time, timedelta
from functools import partial
from typing import Annotated, Literal

from fastapi import Query, Response
from fastapi.responses import JSONResponse
from pydantic import AfterValidator, Field

from agent.alerts.fields import RuleForm
from agent.alerts.rules import with_overrides
from agent.alerts.schemas import (
    FormKind,
    RuleProposal,
    RuleTestResult,
    SavedRule,
    ScheduleRun,
    StoredRule,
    StoredSchedule,
)
from agent.errors import BadInput
from agent.notifications.schemas import Destination, Preferences
from agent.query.calendar import Weekday
from agent.query.filter import Mode, Seconds
from agent.query.rule import Rule, Schedule, Severity
from agent.schemas import Result
from agent.validation import is_http_url
from web.api.common import AnyId, Id, OkResponse, RequestBody
from web.context import Context, RequestContext
from web.middleware.auth import Access, allow, api_router
from web.versions import Versions, require_version

router = api_router("Rules")
notification_router = api_router("Notifications")


class RuleBody(RequestBody):
    """A sentence, a form, or both. With a form, the sentence is only its title."""

    text: str = ""
    rule: Rule | None = None
    schedule: Schedule | None = None
    severity: Severity | None = Field(None, description="It overrides the severity in the text or form.")
    cooldown_s: Seconds | None = None


class TryRuleBody(RuleBody):
    days: int = Field(7, ge=1, le=3650)


class ReadingChoiceBody(RequestBody):
    use: Literal["new", "mine"]


class RuleChangeBody(RequestBody):
    enabled: bool


class ScheduleChangeBody(RequestBody):
    enabled: bool | None = None
    at: time | None = None
    weekdays: tuple[Weekday, ...] | None = Field(
        None, max_length=7, description="Monday is 0. Empty means all."
    )
    every_s: float | None = None


class TrialResponse(RuleProposal, RuleTestResult):
    pass


class RefusedRule(RuleProposal):
    """A sentence that was not used, and how far it was read."""

    error: str


class VersionedRule(StoredRule):
    version: str = Field(description="Send it as `If-Match`, so that a change made since is not lost.")


class VersionedSchedule(StoredSchedule):
    version: str = Field(description="Send it as `If-Match`, so that a change made since is not lost.")


class RulesResponse(Result):
    rules: list[VersionedRule]


class SchedulesResponse(Result):
    schedules: list[VersionedSchedule]


class RestoredResponse(Result):
    restored: list[str]


@router.get("/rules")
def list_rules(context: Context) -> RulesResponse:
    versions, rules = Versions(context), context.agent.rules.all()
    return RulesResponse(
        rules=[VersionedRule(version=versions.of(each.rule), **dict(each)) for each in rules]
    )


@router.post("/rules/propose", response_model=RuleProposal)
def propose_rule(context: Context, body: RuleBody) -> RuleProposal | Response:
    """Shows how a sentence or a form is understood. Nothing is stored."""
    proposal = _propose(context, body)
    return proposal if proposal.form else _refusal(proposal, proposal.reading.message)


@router.post("/rules/try", response_model=TrialResponse)
def try_rule(context: Context, body: TryRuleBody) -> TrialResponse | Response:
    """Lists the past events that the rule would have matched, or the alerts of an absence rule."""
    if (proposal := _propose(context, body)).form is None:
        return _refusal(proposal, proposal.reading.message)
    if proposal.rule is None:
        return _refusal(proposal, "that is a schedule, which looks at live pictures and not at past events")
    return TrialResponse(**dict(proposal), **dict(context.agent.rules.test(proposal.rule, body.days)))


@router.post("/rules", status_code=201, response_model=SavedRule)
def add_rule(context: Context, body: RuleBody) -> SavedRule | Response:
    """Stores a rule or a schedule, whichever it is. If it exists already, `duplicate` is true."""
    return _save(_propose(context, body), context.agent.rules.add)


@router.put("/rules/{rule_id}", response_model=SavedRule)
def replace_rule(context: Context, rule_id: Id, body: RuleBody) -> SavedRule | Response:
    """Changes a rule. If it becomes a schedule, the response has that schedule's id."""
    return _replace(context, "rule", rule_id, body)


@router.post("/rules/{rule_id}/reading")
def resolve_rule(context: Context, rule_id: Id, body: ReadingChoiceBody) -> SavedRule:
    """For a rule that has a `new_reading`: saves that, or keeps the rule as it is."""
    return context.agent.rules.resolve_reading("rule", rule_id, body.use == "new")


def _propose(
    context: RequestContext, body: RuleBody, replacing: tuple[FormKind, int] | None = None
) -> RuleProposal:
    if body.rule and body.schedule:
        raise BadInput("give a rule or a schedule, and not both")
    if form := body.rule or body.schedule:
        form = with_overrides(form, body.severity, body.cooldown_s)
        return context.agent.rules.preview(form, body.text, replacing=replacing)
    return context.agent.rules.propose(body.text, body.severity, body.cooldown_s)


def _save(proposal: RuleProposal, save: Callable[[RuleForm, str], SavedRule]) -> SavedRule | Response:
    if proposal.form is None:
        return _refusal(proposal, proposal.reading.message)
    if proposal.reading.source == "model":
        return _refusal(proposal, "nothing was saved, because a model read it: check the form, and send that")
    saved = save(proposal.form, proposal.text)
    return saved.model_copy(update={"reading": proposal.reading, "not_understood": proposal.not_understood})


def _replace(context: RequestContext, kind: FormKind, key: int, body: RuleBody) -> SavedRule | Response:
    rules, proposal = context.agent.rules, _propose(context, body, (kind, key))
    with require_version(context, lambda versions: versions.of(rules.form(kind, key))):
        return _save(proposal, partial(rules.replace, kind, key))


def _refusal(proposal: RuleProposal, error: str) -> Response:
    return JSONResponse(RefusedRule(error=error, **dict(proposal)).model_dump(mode="json"), 400)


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
    versions, found = Versions(context), context.agent.schedules.all(runs)
    return SchedulesResponse(
        schedules=[VersionedSchedule(version=versions.of(each.schedule), **dict(each)) for each in found]
    )


@router.post("/schedules/restore")
def restore_schedules(context: Context) -> RestoredResponse:
    """Adds the built-in schedules that have been removed."""
    return RestoredResponse(restored=context.agent.schedules.restore())


@router.put("/schedules/{schedule_id}", response_model=SavedRule)
def replace_schedule(context: Context, schedule_id: Id, body: RuleBody) -> SavedRule | Response:
    """Changes a schedule. If it becomes a rule, the response has that rule's id."""
    return _replace(context, "schedule", schedule_id, body)


@router.post("/schedules/{schedule_id}/reading")
def resolve_schedule(context: Context, schedule_id: Id, body: ReadingChoiceBody) -> SavedRule:
    """For a schedule that has a `new_reading`: saves that, or keeps the schedule as it is."""
    return context.agent.rules.resolve_reading("schedule", schedule_id, body.use == "new")


@router.patch("/schedules/{schedule_id}")
def change_schedule(context: Context, schedule_id: Id, body: ScheduleChangeBody) -> OkResponse:
    with require_version(
        context, lambda versions: versions.of(context.agent.rules.form("schedule", schedule_id))
    ):
        changes = body.model_dump(exclude_none=True, exclude={"enabled"})
        context.agent.schedules.change(schedule_id, changes, enabled=body.enabled)
    return OkResponse()


@router.post("/schedules/{schedule_id}/run")
def run_schedule(context: Context, schedule_id: Id) -> ScheduleRun:
    return context.agent.schedules.run_now(schedule_id)


@router.delete("/schedules/{schedule_id}")
def remove_schedule(context: Context, schedule_id: Id) -> OkResponse:
    context.agent.schedules.remove(schedule_id)
    return OkResponse()


def _validate_link(url: str) -> str:
    if not is_http_url(url):
        raise ValueError("give an address such as https://gatepost.example.net")
    return url


ClockTime = Annotated[time, AfterValidator(lambda at: at.replace(tzinfo=None))]


class NewDestinationBody(RequestBody):
    url: str = Field(repr=False, description="An Apprise address. Its secrets are never returned.")
    least_severity: Severity = Severity.INFO
    digests: bool = True
    name: str | None = Field(None, description="A name by which rules can choose it.")


class DestinationNameBody(RequestBody):
    name: str | None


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
        return context.agent.destinations.add(
            body.url, body.least_severity, digests=body.digests, name=body.name
        )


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


@notification_router.patch("/notifications/{destination_id}")
def rename_destination(context: Context, destination_id: Id, body: DestinationNameBody) -> Destination:
    return context.agent.destinations.rename(destination_id, body.name)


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
