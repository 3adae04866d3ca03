"""Rules, alerts, the outbox and schedules, with the rules and schedules that every site starts with."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from agent.db.migrations.versions.v0001_first_tables import ID, INSTANT, _index, _reference, _required, _table

revision = "0004"
down_revision = "0003"

_RULES = {
    "A person at night": {"labels": ["person"], "hours": ["23:00", "06:00"]},
    "A person while away": {"labels": ["person"], "mode": "away", "severity": "critical"},
    "A camera is down or covered": {"trigger": "camera", "dwell_s": 60},
}
_SCHEDULES = {
    "Daily digest": {"job": "digest", "at": "08:00"},
    "Weekly digest": {"job": "digest", "at": "18:00", "weekdays": [6], "period": "last 7 days"},
    "Nightly review": {"job": "review", "at": "03:00"},
    "Retention": {"job": "retention", "at": "04:00"},
    "Database backup": {"job": "backup", "at": "04:30"},
}


def upgrade() -> None:
    _create_alerts()
    _create_outbox()
    _create_schedules()
    for name, defaults in (("rules", _RULES), ("schedules", _SCHEDULES)):
        table = sa.table(name, sa.column("text"), sa.column("spec", sa.JSON()), sa.column("is_enabled"))
        op.bulk_insert(table, [{"text": t, "spec": spec, "is_enabled": True} for t, spec in defaults.items()])


def _create_alerts() -> None:
    _table("rules", *_strings("text"), _required("spec", sa.JSON()), *_flags("is_enabled"))
    _table("arrivals", _required("event_id", ID), _reference("arrivals", "event_id", "events", "CASCADE"))
    _index("arrivals", "event_id")
    _table(
        "alerts",
        *_strings("kind", "title", "severity", "certainty", "state"),
        *_flags("is_history", "is_told", "has_person", "is_open"),
        *(sa.Column(name, ID) for name in ("camera_id", "event_id", "quieted_by")),
        _required("start_at", INSTANT),
        _required("reasons", sa.JSON()),
        sa.Column("look", sa.JSON()),
        _reference("alerts", "camera_id", "cameras"),
        _reference("alerts", "event_id", "events", "SET NULL"),
    )
    for column in ("event_id", "start_at", "state", "is_open"):
        _index("alerts", column)
    _table(
        "cases",
        _required("event_id", ID),
        _required("rule_id", ID),
        sa.Column("alert_id", ID),
        _required("start_at", INSTANT),
        *_strings("state"),
        *_flags("is_history"),
        _required("weights", sa.JSON()),
        sa.Column("deadline_at", INSTANT),
        _reference("cases", "event_id", "events", "CASCADE"),
        _reference("cases", "rule_id", "rules", "CASCADE"),
        _reference("cases", "alert_id", "alerts", "SET NULL"),
        sa.UniqueConstraint("event_id", "rule_id", name="uq_cases_event_id_rule_id"),
    )
    _index("cases", "rule_id", "start_at")
    _index("cases", "alert_id")
    _index("cases", "state")


def _create_outbox() -> None:
    _table("destinations", *_strings("url", "shown_url", "least_severity"), *_flags("wants_digests"))
    _table(
        "messages",
        _required("destination_id", ID),
        *_strings("title", "body", "severity", "state"),
        *_flags("describes"),
        _required("event_ids", sa.JSON()),
        sa.Column("picture", sa.LargeBinary()),
        _required("attempts", sa.Integer()),
        _required("made_at", INSTANT),
        _required("due_at", INSTANT),
        sa.Column("last_error", sa.String()),
        _reference("messages", "destination_id", "destinations", "CASCADE"),
    )
    _index("messages", "destination_id")
    _index("messages", "state", "due_at")


def _create_schedules() -> None:
    _table(
        "schedules",
        *_strings("text"),
        _required("spec", sa.JSON()),
        *_flags("is_enabled"),
        sa.Column("done_until", INSTANT),
        sa.Column("memory", sa.JSON()),
    )
    _table(
        "runs",
        _required("schedule_id", ID),
        _required("start_at", INSTANT),
        _required("end_at", INSTANT),
        *_flags("has_failed"),
        *_strings("summary"),
        _reference("runs", "schedule_id", "schedules", "CASCADE"),
    )
    _index("runs", "schedule_id")


def _strings(*names: str) -> list[sa.Column[Any]]:
    return [_required(name, sa.String()) for name in names]


def _flags(*names: str) -> list[sa.Column[Any]]:
    return [_required(name, sa.Boolean()) for name in names]
