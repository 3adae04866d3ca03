"""Holds fault messages until the store takes them, and sends them itself if the store does not."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime

from sqlmodel import Session

from agent.delivery.outbox import RETRY_AFTER_S, Notice, new_message
from agent.delivery.routing import Recipient
from agent.delivery.sending import send_at_least_text
from agent.store.alert_tables import DestinationRow

log = logging.getLogger(__name__)

STORE_WAIT_S = 3.0


@dataclass(slots=True, eq=False)
class _Message:
    to: Recipient
    notice: Notice
    link: str | None
    due_s: float
    attempts: int = 0
    is_claimed: bool = False
    """While it is being sent or stored, so that it is never both."""


class DirectQueue:
    """Each destination gets its messages in order, from a thread of its own."""

    MAX_MESSAGES = 1000

    def __init__(self, elapsed_s: Callable[[], float]) -> None:
        self._elapsed_s = elapsed_s
        self._lock = threading.Lock()
        self._messages: list[_Message] = []

    def __len__(self) -> int:
        return len(self._messages)

    def add(self, to: Recipient, notice: Notice, link: str | None) -> None:
        with self._lock:
            if len(self._messages) >= self.MAX_MESSAGES:
                log.warning("Too many fault messages are waiting, so this one is dropped: %s", notice.title)
            else:
                self._messages.append(_Message(to, notice, link, self._elapsed_s() + STORE_WAIT_S))

    @contextmanager
    def moving_to_store(self) -> Iterator[Callable[[Session, datetime], None]]:
        """Yields what adds the messages to a transaction. They leave here only if the block ends well."""
        moved: list[_Message] = []

        def move(session: Session, now: datetime) -> None:
            with self._lock:
                busy = {each.to.id for each in self._messages if each.is_claimed}
                moved.extend(each for each in self._messages if each.to.id not in busy)
                for message in moved:
                    message.is_claimed = True

            for message in moved:
                if session.get(DestinationRow, message.to.id):
                    session.add(new_message(message.to.id, message.notice, now))

        try:
            yield move
            with self._lock:
                self._messages = [each for each in self._messages if each not in moved]
        finally:
            for message in moved:
                message.is_claimed = False

    def send_overdue(self) -> list[threading.Thread]:
        """Starts to send the oldest message of each destination, if it is due. Returns the threads."""
        with self._lock:
            oldest = {each.to.id: each for each in reversed(self._messages)}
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

    def _send(self, message: _Message) -> None:
        notice = message.notice
        body = "\n".join(filter(None, (notice.body, message.link)))
        outcome = send_at_least_text(message.to.url, notice.title, body, notice.severity, [])
        if not outcome.is_sent and not message.attempts:
            log.warning(
                "A message to %s failed, and will be tried again: %s", message.to.shown_url, outcome.error
            )
        with self._lock:
            if outcome.is_sent:
                self._messages.remove(message)
            else:
                message.due_s = (
                    self._elapsed_s() + RETRY_AFTER_S[min(message.attempts, len(RETRY_AFTER_S) - 1)]
                )
                message.attempts, message.is_claimed = message.attempts + 1, False
