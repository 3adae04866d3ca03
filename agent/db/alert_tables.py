"""The tables of rules, alerts, messages and schedules. Every change here needs a migration."""

from datetime import datetime
from typing import Any

from sqlalchemy import JSON, Index, UniqueConstraint
from sqlmodel import Field

from agent.db.tables import ID, NEVER_REUSE_IDS, Row, UtcMicroseconds


class RuleRow(Row, table=True):
    """An alert rule: the owner's sentence, and the parsed rule as JSON."""

    __tablename__ = "rules"
    __table_args__ = (NEVER_REUSE_IDS,)

    text: str
    spec: dict[str, Any] = Field(sa_type=JSON)
    is_enabled: bool = True
    since_at: datetime | None = Field(default=None, sa_type=UtcMicroseconds)
    """When it was added, changed or turned on. None if an earlier release did that."""
    memory: dict[str, Any] | None = Field(default=None, sa_type=JSON)
    """What an absence rule has checked and reported so far."""
    is_reading_checked: bool = True
    """False if an earlier release read its sentence, and the owner has not checked that reading since."""


class ModeChangeRow(Row, table=True):
    """A change of mode, to home or away. The mode before the first row is not known."""

    __tablename__ = "mode_changes"
    __table_args__ = (NEVER_REUSE_IDS,)

    changed_at: datetime = Field(sa_type=UtcMicroseconds)
    mode: str


class PendingEventRow(Row, table=True):
    """An event that is new or has changed, and that the rules have not evaluated yet."""

    __tablename__ = "arrivals"
    __table_args__ = (NEVER_REUSE_IDS,)

    event_id: int = Field(foreign_key="events.id", ondelete="CASCADE", sa_type=ID, index=True)


class AlertRow(Row, table=True):
    """An alert. `look` holds its subject's position and colours, which are used to find duplicates."""

    __tablename__ = "alerts"
    __table_args__ = (NEVER_REUSE_IDS,)

    kind: str
    camera_id: int | None = Field(default=None, foreign_key="cameras.id", sa_type=ID)
    event_id: int | None = Field(
        default=None, foreign_key="events.id", ondelete="SET NULL", sa_type=ID, index=True
    )
    start_at: datetime = Field(sa_type=UtcMicroseconds, index=True)
    title: str
    reasons: list[str] = Field(default_factory=list, sa_type=JSON)
    severity: str
    certainty: str = "tracked"
    state: str = Field(default="new", index=True)
    is_history: bool = False
    is_told: bool = False
    """Whether the owner was notified. False while a snooze, quiet hours or a similar alert suppresses it."""
    has_person: bool = False
    is_open: bool = Field(default=False, index=True)
    quieted_by: int | None = Field(default=None, sa_type=ID)
    look: dict[str, Any] | None = Field(default=None, sa_type=JSON)
    muted_by: int | None = Field(default=None, sa_type=ID)
    """The id of the mute rule that held it back. That rule may since have been removed."""
    mute_text: str | None = None
    sent_to: list[int] | None = Field(default=None, sa_type=JSON)
    """The ids of the destinations that its rules chose."""


class RuleMatchRow(Row, table=True):
    """A rule that matched an event. `weights` are the scores of its VLM condition, by frame."""

    __tablename__ = "cases"
    __table_args__ = (
        UniqueConstraint("event_id", "rule_id"),
        Index(None, "rule_id", "start_at"),
        NEVER_REUSE_IDS,
    )

    event_id: int = Field(foreign_key="events.id", ondelete="CASCADE", sa_type=ID)
    rule_id: int = Field(foreign_key="rules.id", ondelete="CASCADE", sa_type=ID)
    alert_id: int | None = Field(
        default=None, foreign_key="alerts.id", ondelete="SET NULL", sa_type=ID, index=True
    )
    start_at: datetime = Field(sa_type=UtcMicroseconds)
    state: str = Field(index=True)
    is_history: bool
    weights: dict[str, float] = Field(default_factory=dict, sa_type=JSON)
    deadline_at: datetime | None = Field(default=None, sa_type=UtcMicroseconds)


class DestinationRow(Row, table=True):
    """A place that notifications are sent to."""

    __tablename__ = "destinations"
    __table_args__ = (NEVER_REUSE_IDS,)

    url: str
    shown_url: str
    least_severity: str
    wants_digests: bool = True
    name: str | None = None


class MessageRow(Row, table=True):
    """A notification for one destination. With `describes`, it begins with its event's latest description."""

    __tablename__ = "messages"
    __table_args__ = (Index(None, "state", "due_at"), NEVER_REUSE_IDS)

    destination_id: int = Field(foreign_key="destinations.id", ondelete="CASCADE", sa_type=ID, index=True)
    title: str
    body: str
    describes: bool = False
    severity: str
    event_ids: list[int] = Field(default_factory=list, sa_type=JSON)
    picture: bytes | None = None
    state: str = "pending"
    attempts: int = 0
    made_at: datetime = Field(sa_type=UtcMicroseconds)
    due_at: datetime = Field(sa_type=UtcMicroseconds)
    last_error: str | None = None


class ScheduleRow(Row, table=True):
    """A scheduled task. `done_until` is the time of its last run, or when it was created or changed."""

    __tablename__ = "schedules"
    __table_args__ = (NEVER_REUSE_IDS,)

    text: str
    spec: dict[str, Any] = Field(sa_type=JSON)
    is_enabled: bool = True
    done_until: datetime | None = Field(default=None, sa_type=UtcMicroseconds)
    memory: dict[str, Any] | None = Field(default=None, sa_type=JSON)
    is_reading_checked: bool = True
    """As in `RuleRow`."""


class RunRow(Row, table=True):
    """One run of a scheduled task."""

    __tablename__ = "runs"
    __table_args__ = (NEVER_REUSE_IDS,)

    schedule_id: int = Field(foreign_key="schedules.id", ondelete="CASCADE", sa_type=ID, index=True)
    start_at: datetime = Field(sa_type=UtcMicroseconds)
    end_at: datetime = Field(sa_type=UtcMicroseconds)
    has_failed: bool
    summary: str
