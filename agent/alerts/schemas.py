"""The API models of stored rules, schedules and alerts. Their JSON is public."""

from typing import Literal

from pydantic import Field

from agent.query.reading import Reading
from agent.query.rule import Rule, Schedule, Severity
from agent.schemas import Result, Timestamp

AlertMark = Literal["new", "acknowledged", "wrong"]
AlertState = Literal["new", "acknowledged", "wrong", "quieted", "muted"]
FormKind = Literal["rule", "schedule"]
RuleStatus = Literal["on", "off", "waiting", "expired", "broken"]


class RuleProposal(Result):
    """A rule or a schedule that is not saved yet. It is neither if its sentence was not understood."""

    text: str
    """The title: the owner's sentence, or one that is made from the fields."""
    rule: Rule | None = None
    schedule: Schedule | None = None
    understood: list[str]
    not_understood: list[str]
    """Notes on how words were read, and warnings."""
    reading: Reading
    duplicate_of: int | None = None
    """The id of the same rule or schedule, if that is already saved and on."""
    draft: Rule | Schedule | None = Field(default=None, exclude=True)
    """What could be read of a sentence that was not understood, for a form to start from."""

    @property
    def form(self) -> Rule | Schedule | None:
        return self.rule or self.schedule

    @property
    def kind(self) -> FormKind:
        return "schedule" if self.schedule else "rule"


class SavedRule(RuleProposal):
    """A rule or a schedule, as it has just been saved."""

    id: int
    duplicate: bool = False
    """True if nothing was added, because it already existed."""


class StoredForm(Result):
    """What is listed for both a rule and a schedule."""

    id: int
    text: str
    enabled: bool
    status: RuleStatus
    """`waiting` is before `starts`. `broken` means that it cannot work, and `warnings` say why."""
    understood: list[str]
    warnings: list[str]
    new_reading: RuleProposal | None
    """Set if an earlier version saved it from a sentence that now reads differently, or not at all."""


class StoredRule(StoredForm):
    rule: Rule


class Absence(Result):
    """A time for which an absence rule had no match."""

    at: Timestamp
    """When the alert is due."""
    start: Timestamp
    title: str
    detail: str
    unwatched_s: float
    """For how much of that time one of its cameras was not watched."""


class RuleTestResult(Result):
    """The result of testing a rule against past events. Its mode, start and expiry are ignored."""

    days: int
    event_ids: list[int]
    """Up to 1,000 matching events, newest first. The rule's condition is ignored."""
    verdicts: dict[int, bool | None]
    """Whether the rule's condition holds, for the newest few of those events. None if that is not known."""
    unchecked: dict[int, str]
    """Why the model gave no answer for an event. For any other verdict of None, the model is unsure."""
    absences: list[Absence]
    """Up to 100 alerts that an absence rule would have made, newest first."""


class Alert(Result):
    id: int
    kind: Literal["visit", "camera", "system", "check", "review", "absence"]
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
    muted_by: int | None
    """The id of the mute that kept it from being sent."""
    mute_text: str | None
    event_ids: list[int]


class ScheduleRun(Result):
    start: Timestamp
    end: Timestamp
    failed: bool
    summary: str


class StoredSchedule(StoredForm):
    schedule: Schedule
    next_run: Timestamp | None
    runs: list[ScheduleRun]
    """The newest first."""
