"""The API models of stored rules, schedules and alerts. Their JSON is public."""

from typing import Literal

from agent.language.rule import Rule, Schedule
from agent.query.rule import Severity
from agent.schemas import Result, Timestamp

AlertMark = Literal["new", "acknowledged", "wrong"]
AlertState = Literal["new", "acknowledged", "wrong", "quieted"]


class StoredRule(Result):
    id: int
    text: str
    enabled: bool
    rule: Rule


class RuleTestResult(Result):
    """The result of testing a rule against past events."""

    days: int
    event_ids: list[int]
    """Up to 1,000 matching events, newest first. The rule's condition and mode are ignored."""
    verdicts: dict[int, bool | None]
    """The model's answer to the rule's condition, for the newest few of those events."""


class Alert(Result):
    id: int
    kind: Literal["visit", "camera", "system", "check", "review"]
    camera: str | None
    at: Timestamp
    title: str
    description: str
    reasons: list[str]
    severity: Severity
    certainty: Literal["tracked", "confirmed", "unconfirmed", "doubted"]
    state: AlertState
    history: bool
    """True if the alert is only for review, and no message was sent."""
    quieted_by: int | None
    event_ids: list[int]


class ScheduleRun(Result):
    start: Timestamp
    end: Timestamp
    failed: bool
    summary: str


class StoredSchedule(Result):
    id: int
    text: str
    enabled: bool
    schedule: Schedule
    next_run: Timestamp | None
    runs: list[ScheduleRun]
    """The newest first."""
