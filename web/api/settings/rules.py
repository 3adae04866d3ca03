"""Rules and schedules, which are made from sentences."""

from datetime import time
from typing import Annotated

from fastapi import Query
from pydantic import Field

from agent.alerts.results import Proposal, Run, StoredRule, StoredSchedule, Trial
from agent.alerts.rule import Seconds, Severity, Weekday
from agent.errors import BadInput, NotFound
from agent.results import Result
from agent.schedules.schedule import Schedule
from web.api.shapes import Body, Done, Id
from web.context import Context, RequestContext
from web.guards.access import api_routes
from web.versions import unchanged

routes = api_routes("Rules")


class Sentence(Body):
    text: str
    severity: Severity | None = Field(None, description="In place of the sentence's.")
    cooldown_s: Seconds | None = None


class RuleTrial(Body):
    text: str
    days: int = Field(7, ge=1, le=3650)


class Switch(Body):
    enabled: bool


class ScheduleChange(Body):
    enabled: bool | None = None
    at: time | None = None
    weekdays: tuple[Weekday, ...] | None = Field(None, max_length=7, description="Monday is 0; none is all.")
    every_s: float | None = None


class Accepted(Proposal):
    id: int


class Rules(Result):
    rules: list[StoredRule]


class Schedules(Result):
    schedules: list[StoredSchedule]


@routes.get("/rules")
def list_rules(context: Context) -> Rules:
    return Rules(rules=context.agent.rules.all())


@routes.post("/rules/propose")
def propose_rule(context: Context, body: Sentence) -> Proposal:
    """What a sentence is taken to mean. Nothing is stored."""
    return context.agent.rules.propose(body.text, body.severity, body.cooldown_s)


@routes.post("/rules/try")
def try_rule(context: Context, body: RuleTrial) -> Trial:
    """The past events that it would have matched."""
    if (rule := context.agent.rules.propose(body.text).rule) is None:
        raise BadInput("that is a schedule, which looks at live pictures and not at past events")
    return context.agent.rules.try_out(rule, body.days)


@routes.post("/rules", status_code=201)
def add_rule(context: Context, body: Sentence) -> Accepted:
    """Stores the sentence as a rule or as a schedule, whichever it is."""
    proposal = propose_rule(context, body)
    return Accepted(id=context.agent.rules.accept(proposal), **dict(proposal))


@routes.patch("/rules/{rule_id}")
def switch_rule(context: Context, rule_id: Id, body: Switch) -> Done:
    context.agent.rules.enable(rule_id, body.enabled)
    return Done()


@routes.delete("/rules/{rule_id}")
def remove_rule(context: Context, rule_id: Id) -> Done:
    context.agent.rules.remove(rule_id)
    return Done()


@routes.get("/schedules")
def list_schedules(context: Context, runs: Annotated[int, Query(ge=0, le=50)] = 1) -> Schedules:
    """Each with its last `runs`. A digest's text is the `summary` of its run."""
    return Schedules(schedules=context.agent.schedules.all(runs))


@routes.patch("/schedules/{schedule_id}")
def change_schedule(context: Context, schedule_id: Id, body: ScheduleChange) -> Done:
    with unchanged(context, lambda versions: versions.schedule(_schedule(context, schedule_id))):
        context.agent.schedules.change(schedule_id, **body.model_dump(exclude_none=True))
    return Done()


@routes.post("/schedules/{schedule_id}/run")
def run_schedule(context: Context, schedule_id: Id) -> Run:
    return context.agent.schedules.run_now(schedule_id)


@routes.delete("/schedules/{schedule_id}")
def remove_schedule(context: Context, schedule_id: Id) -> Done:
    context.agent.schedules.remove(schedule_id)
    return Done()


def _schedule(context: RequestContext, schedule_id: int) -> Schedule:
    for each in context.agent.schedules.all(0):
        if each.id == schedule_id:
            return each.schedule
    raise NotFound(f"there is no schedule {schedule_id}")
