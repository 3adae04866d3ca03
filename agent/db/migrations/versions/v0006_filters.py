"""Changes of mode, absence and mute rules, named destinations, and typed questions in conversations."""

import json
import logging
import re
import time
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa
from alembic import op
from pydantic import TypeAdapter

from agent.db.migrations.versions.v0001_first_tables import ID, INSTANT, _required, _table
from agent.db.tables import EPOCH

revision = "0006"
down_revision = "0005"

log = logging.getLogger(__name__)

_DAY = timedelta(days=1)
_DURATION = TypeAdapter(timedelta)


def upgrade() -> None:
    op.add_column("rules", sa.Column("since_at", INSTANT))
    op.add_column("rules", sa.Column("memory", sa.JSON()))
    for table in ("rules", "schedules"):
        is_checked: sa.Column[bool] = sa.Column(
            "is_reading_checked", sa.Boolean(), nullable=False, server_default=sa.false()
        )
        op.add_column(table, is_checked)
    op.add_column("alerts", sa.Column("muted_by", ID))
    op.add_column("alerts", sa.Column("mute_text", sa.String()))
    op.add_column("alerts", sa.Column("sent_to", sa.JSON()))
    op.add_column("destinations", sa.Column("name", sa.String()))
    op.add_column("turns", sa.Column("result", sa.String()))
    _drop_schedule_offsets()
    _create_mode_changes()
    _convert_turns()


def _drop_schedule_offsets() -> None:
    """The API took a time of day such as "09:00Z", and ignored its offset. A schedule now has none."""
    connection, table = (
        op.get_bind(),
        sa.table("schedules", sa.column("id", ID), sa.column("spec", sa.JSON())),
    )
    for key, spec in connection.execute(sa.select(table)).all():
        if (at := re.sub(r"[Z+-].*", "", spec.get("at", ""))) != spec.get("at", ""):
            connection.execute(table.update().where(table.c.id == key).values(spec=spec | {"at": at}))


def _create_mode_changes() -> None:
    """Starts the record with the current mode. Nothing says since when it has been set."""
    _table("mode_changes", _required("changed_at", INSTANT), _required("mode", sa.String()))
    preferences = op.get_bind().scalar(sa.text("SELECT value FROM notes WHERE name = 'preferences'"))
    first = {
        "changed_at": time.time_ns() // 1000,
        "mode": json.loads(preferences or "{}").get("mode", "home"),
    }
    op.bulk_insert(sa.table("mode_changes", sa.column("changed_at", INSTANT), sa.column("mode")), [first])


def _convert_turns() -> None:
    connection, turns = op.get_bind(), sa.table("turns", sa.column("id", ID), sa.column("memory"))
    for key, memory in connection.execute(sa.select(turns).where(turns.c.memory.is_not(None))).all():
        try:
            state = json.loads(memory)
            state["question"] = _question(state.pop("query"))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            log.warning("Turn %d of a conversation is damaged, and was left as it is: %r", key, error)
            continue
        connection.execute(turns.update().where(turns.c.id == key).values(memory=json.dumps(state)))


def _question(query: dict[str, Any]) -> dict[str, Any]:
    intent, prompt = query["intent"], query["question"]
    return _filter(query) | {
        "intent": intent,
        "per": query["per"] if intent == "busiest" else None,
        "measure": "events" if query["counts_events"] else "objects",
        "pick": "least" if query["wants_least"] else None,
        "versus": query["versus"] and _filter(query["versus"]),
        "min_total": min(query["least"], 10**9),
        "limit": min(max(query["how_few"], 1), 1000),
        "topic": "outages" if intent == "health" and not prompt else "cameras",
        "event_ids": query["event_ids"],
        "prompt": "" if intent == "health" else prompt[:2000],
        "export": query["wants_export"],
    }


def _filter(query: dict[str, Any]) -> dict[str, Any]:
    subject, where = query["subject"], query["where"]
    return _times(query["when"]) | {
        "labels": sorted({label for kind in subject["kinds"] for label in kind["labels"]}),
        "together": subject["needs_all"],
        "names": [name[:2000] for name in (subject["name"], subject["role"]) if name],
        "condition": _condition(subject["description"][:1900]),
        "cameras": where["cameras"],
        "zones": where["zones"],
        "lines": where["lines"],
        "direction": where["direction"] if where["lines"] else None,
    }


def _condition(description: str) -> str:
    """Turns "white van" into "Is there a white van?"."""
    first = description.partition(" ")[0]
    if not description:
        return ""
    if first == "it":
        return f"Is {description}?"
    if first == description and first.endswith("s") and not first.endswith("ss"):
        return f"Are there {description}?"
    article = "" if first.endswith("thing") else "an " if first[0] in "aeiou" else "a "
    return f"Is there {article}{description}?"


def _times(when: dict[str, Any]) -> dict[str, Any]:
    """Converts hours after midnight to times of day. Hours from 24 on move to the next day."""
    hours, days_later = None, 0
    if when["hours"]:
        start, end = (_DURATION.validate_python(when["hours"][key]) for key in ("start", "end"))
        hours, days_later = (
            [(EPOCH + at).time().isoformat() for at in (start, end)],
            start // _DAY,
        )
    periods = []
    for each in when["stretches"]:
        shift = days_later * _DAY if each["is_whole_days"] else timedelta()
        ends = {
            key: each[key] and (datetime.fromisoformat(each[key]) + shift).isoformat()
            for key in ("start", "end")
        }
        periods.append(ends | {"whole_days": each["is_whole_days"]})
    return {
        "periods": periods,
        "hours": hours,
        "weekdays": [(day + days_later) % 7 for day in when["weekdays"]],
    }
