"""The API models of destinations and notification preferences. Their JSON is public."""

from datetime import time

from agent.query.filter import Mode
from agent.query.rule import Severity
from agent.schemas import Result, Timestamp


class Destination(Result):
    id: int
    name: str | None
    url: str
    """The URL without its secrets."""
    least_severity: Severity
    digests: bool
    pending: int
    failed: int
    last_error: str | None

    @property
    def label(self) -> str:
        return f"{self.name} ({self.url})" if self.name else self.url


class Preferences(Result):
    mode: Mode = "home"
    quiet_hours: tuple[time, time] | None = None
    snoozed_until: Timestamp | None = None
    neighbours: tuple[tuple[str, str], ...] = ()
    link: str | None = None
    """The dashboard's address, as a phone reaches it."""
