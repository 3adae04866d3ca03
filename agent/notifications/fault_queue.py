"""Sends fault alerts even when the database is unavailable.

A file holds a copy of the fault rules and destinations. Messages wait in memory to be moved to the outbox,
and are sent directly if that takes too long.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from pydantic import Field, ValidationError
from sqlmodel import Session, col, select

from agent.db.alert_tables import DestinationRow
from agent.errors import StoreError
from agent.notifications.channels import send_with_fallback
from agent.notifications.outbox import (
    RETRY_AFTER_S,
    Notification,
    enabled_rules,
    new_message,
    read_preferences,
)
from agent.notifications.schemas import Preferences
from agent.query.rule import Rule, Severity
from agent.schemas import Result
from common.files import write_private

log = logging.getLogger(__name__)

ROUTING_FILE = "fault-routing.json"

STORE_WAIT_S = 3.0
"""How long a message waits for the database before it is sent directly."""


class Recipient(Result):
    id: int
    url: str = Field(repr=False)
    shown_url: str
    least_severity: Severity


class FaultRouting(Result):
    """Everything needed to decide who is notified of a fault, and when."""

    rules: list[tuple[str, Rule]]
    """The text and rule of each enabled fault rule, most severe first."""
    preferences: Preferences
    destinations: list[Recipient]


def read_routing(session: Session) -> FaultRouting:
    destinations = session.exec(select(DestinationRow).order_by(col(DestinationRow.id)))
    return FaultRouting(
        rules=[(row.text, rule) for row, rule in enabled_rules(session) if rule.trigger == "camera"],
        preferences=read_preferences(session),
        destinations=[Recipient.model_validate(row, from_attributes=True) for row in destinations],
    )


def save_routing(data: Path, routing: FaultRouting) -> None:
    try:
        write_private(data / ROUTING_FILE, routing.model_dump_json().encode())
    except OSError as error:
        raise StoreError(f"cannot write {data / ROUTING_FILE}: {error.strerror}") from error


def load_routing(data: Path) -> FaultRouting | None:
    file = data / ROUTING_FILE
    try:
        return FaultRouting.model_validate_json(file.read_bytes()) if file.exists() else None
    except (OSError, ValidationError) as error:  # The error's text may contain a secret URL.
        log.warning("%s cannot be read (%s), and will be written again", file, type(error).__name__)
        return None


@dataclass(slots=True, eq=False)
class _QueuedMessage:
    recipient: Recipient
    notification: Notification
    link: str | None
    due_s: float
    attempts: int = 0
    is_claimed: bool = False
    """True while it is being sent or stored, so that it is never both."""


class FaultQueue:
    """An in-memory queue of fault messages. Each destination gets its messages in order."""

    MAX_MESSAGES = 1000

    def __init__(self, elapsed_s: Callable[[], float]) -> None:
        self._elapsed_s = elapsed_s
        self._lock = threading.Lock()
        self._messages: list[_QueuedMessage] = []

    def __len__(self) -> int:
        return len(self._messages)

    def add(self, recipient: Recipient, notification: Notification, link: str | None) -> None:
        message = _QueuedMessage(recipient, notification, link, self._elapsed_s() + STORE_WAIT_S)
        with self._lock:
            if len(self._messages) < self.MAX_MESSAGES:
                self._messages.append(message)
            else:
                log.warning("Too many fault messages are waiting, so one is dropped: %s", notification.title)

    @contextmanager
    def moving_to_store(self) -> Iterator[Callable[[Session, datetime], None]]:
        """Yields a function that adds the queued messages to a transaction.

        They are removed from this queue only if the block ends without an error.
        """
        moved: list[_QueuedMessage] = []

        def move(session: Session, now: datetime) -> None:
            with self._lock:
                busy = {each.recipient.id for each in self._messages if each.is_claimed}
                moved.extend(each for each in self._messages if each.recipient.id not in busy)
                for message in moved:
                    message.is_claimed = True

            for message in moved:
                if session.get(DestinationRow, message.recipient.id):
                    session.add(new_message(message.recipient.id, message.notification, now))

        try:
            yield move
            with self._lock:
                self._messages = [each for each in self._messages if each not in moved]
        finally:
            for message in moved:
                message.is_claimed = False

    def send_overdue(self) -> list[threading.Thread]:
        """Starts sending each destination's oldest message, if it is due. Returns the threads."""
        with self._lock:
            oldest = {each.recipient.id: each for each in reversed(self._messages)}
            due = [
                each for each in oldest.values() if not each.is_claimed and each.due_s <= self._elapsed_s()
            ]
            for message in due:
                message.is_claimed = True
        threads = [
            threading.Thread(target=self._send, args=(each,), name="fault message", daemon=True)
            for each in due
        ]
        for thread in threads:
            thread.start()
        return threads

    def _send(self, message: _QueuedMessage) -> None:
        recipient, notification = message.recipient, message.notification
        body = "\n".join(filter(None, (notification.body, message.link)))
        error = send_with_fallback(recipient.url, notification.title, body, notification.severity, []).error
        if error and not message.attempts:
            log.warning("A message to %s failed, and will be tried again: %s", recipient.shown_url, error)
        with self._lock:
            if error:
                delay_s = RETRY_AFTER_S[min(message.attempts, len(RETRY_AFTER_S) - 1)]
                message.due_s = self._elapsed_s() + delay_s
                message.attempts, message.is_claimed = message.attempts + 1, False
            else:
                self._messages.remove(message)
