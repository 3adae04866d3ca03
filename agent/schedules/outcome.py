"""What a job leaves to be stored. It is all stored at once, so a run that is cut short can be run again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from agent.delivery.outbox import Notice
from agent.store.alert_tables import AlertRow


@dataclass(frozen=True, slots=True)
class Outcome:
    summary: str
    has_failed: bool = False
    notice: Notice | None = None
    alerts: Sequence[AlertRow] = ()
    memory: dict[str, Any] | None = None
