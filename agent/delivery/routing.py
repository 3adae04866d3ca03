"""Who is told of faults, and when. A file has a copy, for when the database cannot even be read."""

import logging
from pathlib import Path

from pydantic import Field, ValidationError
from sqlmodel import Session, col, select

from agent.alerts.preferences import read_preferences
from agent.alerts.results import Preferences
from agent.alerts.rule import Rule, Severity
from agent.errors import StoreError
from agent.results import Result
from agent.store.alert_tables import DestinationRow, RuleRow
from common.files import write_private

log = logging.getLogger(__name__)

FILE_NAME = "fault-routing.json"


class Recipient(Result):
    id: int
    url: str = Field(repr=False)
    shown_url: str
    least_severity: Severity


class Routing(Result):
    rules: list[tuple[str, Rule]]
    """The fault rules that are on, each with its sentence, the gravest first."""
    preferences: Preferences
    destinations: list[Recipient]


def read_routing(session: Session) -> Routing:
    enabled = session.exec(select(RuleRow).where(col(RuleRow.is_enabled)).order_by(col(RuleRow.id)))
    rules = [
        (row.text, Rule.model_validate(row.spec)) for row in enabled if row.spec.get("trigger") == "camera"
    ]
    destinations = session.exec(select(DestinationRow).order_by(col(DestinationRow.id)))
    return Routing(
        rules=sorted(rules, key=lambda pair: -pair[1].severity.rank),
        preferences=read_preferences(session),
        destinations=[Recipient.model_validate(row, from_attributes=True) for row in destinations],
    )


def save_routing(data: Path, routing: Routing) -> None:
    try:
        write_private(data / FILE_NAME, routing.model_dump_json().encode())
    except OSError as error:
        raise StoreError(f"cannot write {data / FILE_NAME}: {error.strerror}") from error


def load_routing(data: Path) -> Routing | None:
    file = data / FILE_NAME
    try:
        return Routing.model_validate_json(file.read_bytes()) if file.exists() else None
    except (OSError, ValidationError) as error:  # Its text may quote an address.
        log.warning("%s cannot be read (%s), and will be written again", file, type(error).__name__)
        return None
