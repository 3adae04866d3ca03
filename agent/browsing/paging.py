"""Cursors for lists that are newest first. One stays good even if its row is deleted."""

import re
from datetime import datetime

from sqlalchemy import ColumnElement
from sqlmodel import col

from agent.errors import BadInput
from agent.store.alert_tables import AlertRow
from agent.store.tables import EPOCH, MICROSECOND, EventRow


def cursor_after(start: datetime, key: int) -> str:
    return f"{(start - EPOCH) // MICROSECOND}_{key}"


def past(cursor: str | None, table: type[EventRow | AlertRow]) -> list[ColumnElement[bool]]:
    if cursor is None:
        return []
    if not (match := re.fullmatch(r"(-[0-9]{1,16}|[0-9]{1,17})_([0-9]{1,18})", cursor)):
        raise BadInput("that is not a cursor that Gatepost gave")
    start, at = col(table.start_at), EPOCH + int(match[1]) * MICROSECOND
    return [start <= at, (start < at) | (col(table.id) < int(match[2]))]
