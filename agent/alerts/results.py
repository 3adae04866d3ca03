"""What the agent returns of rules, alerts, messages and schedules. The JSON of these models is public."""

from datetime import time
from typing import Literal

from agent.alerts.rule import Mode, Rule, Severity
from agent.results import Moment, Result
from agent.schedules.schedule import Schedule

AlertState = Literal["new", "acknowledged", "wrong", "quieted"]


class Proposal(Result):
    """What a sentence was taken to mean: a rule, or a schedule."""

    text: str
    rule: Rule | None = None
    schedule: Schedule | None = None
    understood: list[str]
    not_understood: list[str]


class StoredRule(Result):
    id: int
    text: str
    enabled: bool
    rule: Rule


class Trial(Result):
    """A rule against past events."""

    days: int
    event_ids: list[int]
    """Those that pass all but its worded condition and its mode, newest first; at most 1,000."""
    verdicts: dict[int, bool | None]
    """The model's, for the newest few."""


class Alert(Result):
    id: int
    kind: Literal["visit", "camera", "system", "check", "review"]
    camera: str | None
    at: Moment
    title: str
    description: str
    reasons: list[str]
    severity: Severity
    certainty: Literal["tracked", "confirmed", "unconfirmed", "doubted"]
    state: AlertState
    history: bool
    """It was raised for review, and nobody was notified."""
    quieted_by: int | None
    event_ids: list[int]


class Destination(Result):
    id: int
    url: str
    """Without its secrets."""
    least_severity: Severity
    digests: bool
    pending: int
    failed: int
    last_error: str | None


class Preferences(Result):
    mode: Mode = "home"
    quiet_hours: tuple[time, time] | None = None
    snoozed_until: Moment | None = None
    neighbours: tuple[tuple[str, str], ...] = ()
    link: str | None = None
    """The dashboard's address, as a phone reaches it."""


class Run(Result):
    start: Moment
    end: Moment
    failed: bool
    summary: str


class StoredSchedule(Result):
    id: int
    text: str
    enabled: bool
    schedule: Schedule
    next_run: Moment | None
    runs: list[Run]
    """The newest first."""
