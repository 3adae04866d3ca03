"""What commands ask of rules, alerts, destinations and schedules."""

from datetime import time
from typing import TYPE_CHECKING

from pydantic import JsonValue

from agent.alerts.inbox import Mark
from agent.alerts.results import (
    Alert,
    Destination,
    Preferences,
    Proposal,
    Run,
    StoredRule,
    StoredSchedule,
    Trial,
)
from agent.alerts.rule import Rule, Severity
from gatepost.requests.base import Done, Message, OnProgress, Request

if TYPE_CHECKING:
    from gatepost.local import LocalService


class Accepted(Message):
    id: int


class AcceptRequest(Request[Accepted]):
    proposal: Proposal

    def do(self, service: "LocalService", on_progress: OnProgress) -> Accepted:
        return Accepted(id=service.agent.rules.accept(self.proposal))


class TrialRequest(Request[Trial]):
    rule: Rule
    days: int

    def do(self, service: "LocalService", on_progress: OnProgress) -> Trial:
        return service.agent.rules.try_out(self.rule, self.days)


class Rules(Message):
    rules: list[StoredRule]


class RuleRequest(Request[Rules]):
    """With `enabled` left out, the rule is removed."""

    rule_id: int
    enabled: bool | None = None

    def do(self, service: "LocalService", on_progress: OnProgress) -> Rules:
        if self.enabled is None:
            service.agent.rules.remove(self.rule_id)
        else:
            service.agent.rules.enable(self.rule_id, self.enabled)
        return Rules(rules=service.agent.rules.all())


class Alerts(Message):
    alerts: list[Alert]


class MarkRequest(Request[Alerts]):
    ids: tuple[int, ...]
    state: Mark

    def do(self, service: "LocalService", on_progress: OnProgress) -> Alerts:
        return Alerts(alerts=service.agent.alerts.mark(self.ids, self.state))


class PreferRequest(Request[Preferences]):
    changes: dict[str, JsonValue]

    def do(self, service: "LocalService", on_progress: OnProgress) -> Preferences:
        return service.agent.alerts.prefer(**self.changes)


class NeighboursRequest(Request[Preferences]):
    cameras: tuple[str, str]
    on: bool

    def do(self, service: "LocalService", on_progress: OnProgress) -> Preferences:
        return service.agent.alerts.set_neighbours(*self.cameras, self.on)


class AddDestinationRequest(Request[Destination]):
    url: str
    least_severity: Severity
    digests: bool

    def do(self, service: "LocalService", on_progress: OnProgress) -> Destination:
        return service.agent.destinations.add(self.url, self.least_severity, digests=self.digests)


class RemoveDestinationRequest(Request[Done]):
    destination_id: int

    def do(self, service: "LocalService", on_progress: OnProgress) -> Done:
        service.agent.destinations.remove(self.destination_id)
        return Done()


class TestResults(Message):
    errors: dict[int, str | None]


class TestDestinationsRequest(Request[TestResults]):
    destination_id: int | None

    def do(self, service: "LocalService", on_progress: OnProgress) -> TestResults:
        return TestResults(errors=service.agent.destinations.test(self.destination_id))


class BrokerRequest(Request[Done]):
    url: str | None

    def do(self, service: "LocalService", on_progress: OnProgress) -> Done:
        service.agent.destinations.set_broker(self.url)
        return Done()


class ScheduleList(Message):
    schedules: list[StoredSchedule]


class ScheduleRequest(Request[ScheduleList]):
    schedule_id: int
    remove: bool = False
    enabled: bool | None = None
    at: time | None = None
    weekdays: tuple[int, ...] | None = None
    every_s: float | None = None

    def do(self, service: "LocalService", on_progress: OnProgress) -> ScheduleList:
        if self.remove:
            service.agent.schedules.remove(self.schedule_id)
        else:
            changes = self.model_dump(exclude={"schedule_id", "remove"}, exclude_none=True)
            service.agent.schedules.change(self.schedule_id, **changes)
        return ScheduleList(schedules=service.agent.schedules.all())


class RunRequest(Request[Run]):
    schedule_id: int

    def do(self, service: "LocalService", on_progress: OnProgress) -> Run:
        return service.agent.schedules.run_now(self.schedule_id)
