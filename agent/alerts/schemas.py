"""The API models of stored rules, schedules and alerts. Their JSON is public."""

from typing import Literal

from agent.language.rule import Rule, Schedule, Severity
from agent.schemas import Result, Timestamp

AlertMark = Literal["new", "acknowledged", "wrong"]

AlertState = Literal["new", "acknowledged", "wrong", "quieted"]


class StoredRule(Result):
    id: int
    text: str
    enabled: bool
    rule: Rule


class RuleTestResult(Result):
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
    at: Timestamp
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
