"""Sends what is due. Each destination has its own thread, so that one that hangs holds up no other."""

import logging
import threading
import time
from typing import Self

from sqlmodel import Session, col, select

from agent.alerts.preferences import read_preferences
from agent.alerts.rule import Severity
from agent.delivery.bursts import due_summaries, summarise
from agent.delivery.outbox import is_due, record_attempt
from agent.delivery.sending import Outcome, send_at_least_text
from agent.errors import AgentError, StoreError
from agent.footage.library import Library
from agent.site import Site
from agent.store.alert_tables import DestinationRow, MessageRow
from agent.store.tables import EventRow

log = logging.getLogger(__name__)

STOP_WAIT_S = 2.0
UNRECORDED_RETRY_S = 15.0
"""The pause after a failed try whose next time could not be stored."""
TRIES_WITH_PICTURES = 7
"""About a minute of them. After that, the text alone is better than nothing."""


class Courier:
    """A message is marked only after it has gone, so a crash can repeat one but never lose one."""

    def __init__(self, site: Site, link: str | None) -> None:
        self._site, self._link, self._library = site, link, Library(site)
        self._threads: dict[int, threading.Thread] = {}
        self._failure: str | None = None
        self._sent_unrecorded: dict[int, Outcome] = {}
        """Outcomes that the store has yet to take, or a full disk would repeat a message for ever."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for thread in self._threads.values():
            thread.join(STOP_WAIT_S)

    def send_due(self) -> None:
        self._threads = {key: thread for key, thread in self._threads.items() if thread.is_alive()}
        now = self._site.clock()
        with self._site.database.read() as session:
            due = select(MessageRow.destination_id).where(MessageRow.state == "pending", is_due(now))
            waiting = {*session.exec(due), *due_summaries(session, now)}
        for key in waiting - self._threads.keys():
            self._threads[key] = threading.Thread(
                target=self._drain, args=(key,), name="courier", daemon=True
            )
            self._threads[key].start()

    def _drain(self, destination_id: int) -> None:
        """A store that cannot be written holds up no message that it has already."""
        site = self._site
        try:
            self._send_pending(destination_id)
            with site.database.read() as session:
                has_summary = destination_id in due_summaries(session, site.clock())
            if has_summary:
                with site.database.write() as session:
                    summarise(session, destination_id, site.clock(), site.zone)
                self._send_pending(destination_id)
        except AgentError as error:
            if str(error) != self._failure:
                log.warning("Sending is held up: %s", error)
            self._failure = str(error)
            time.sleep(STOP_WAIT_S)
        else:
            self._failure = None

    def _send_pending(self, destination_id: int) -> None:
        """The oldest first. Those that wait for a retry go early, as long as the destination answers."""
        pending = select(MessageRow.id, is_due(self._site.clock()), MessageRow.attempts).where(
            MessageRow.destination_id == destination_id, MessageRow.state == "pending"
        )
        with self._site.database.read() as session:
            messages, is_up = session.exec(pending.order_by(col(MessageRow.id))).all(), True
        failure: StoreError | None = None
        for key, is_its_time, attempts in messages:
            if not (is_its_time or (attempts and is_up)):
                continue
            outcome = self._sent_unrecorded.get(key) or self._send(key)
            if is_up := outcome.is_sent:
                self._sent_unrecorded[key] = outcome
            if failure is None and (is_up or is_its_time):
                try:
                    self._record(key, outcome)
                except StoreError as error:
                    failure = error
            if failure and not is_up:
                time.sleep(UNRECORDED_RETRY_S)
                break
        if failure:
            raise failure

    def _record(self, key: int, outcome: Outcome) -> None:
        with self._site.database.write() as session:
            if row := session.get(MessageRow, key):
                record_attempt(row, outcome.error, self._site.clock(), is_sent=outcome.is_sent)
        self._sent_unrecorded.pop(key, None)

    def _send(self, key: int) -> Outcome:
        with self._site.database.read() as session:
            if (message := session.get(MessageRow, key)) is None:
                return Outcome(is_sent=True)
            to, body = session.get_one(DestinationRow, message.destination_id), self._body(session, message)
        severity, is_late = Severity(message.severity), message.attempts >= TRIES_WITH_PICTURES
        pictures = self._pictures(message)
        outcome = send_at_least_text(to.url, message.title, body, severity, pictures, is_late=is_late)
        if outcome.error and outcome.is_sent:
            log.warning("A message to %s was sent in part: %s", to.shown_url, outcome.error)
        elif outcome.error and not message.attempts:
            log.warning("A message to %s failed, and will be tried again: %s", to.shown_url, outcome.error)
        return outcome

    def _body(self, session: Session, message: MessageRow) -> str:
        event = session.get(EventRow, message.event_ids[0]) if message.event_ids else None
        link = (read_preferences(session).link or self._link or "").rstrip("/")
        path = f"/events/{event.id}" if event and len(message.event_ids) == 1 else "/"
        lines = (message.describes and event and event.description, message.body, link and link + path)
        return "\n".join(line for line in lines if isinstance(line, str) and line)

    def _pictures(self, message: MessageRow) -> list[bytes]:
        pictures = []
        if message.picture:
            pictures.append(self._library.mask_check_picture(message.title, message.picture))
        for event_id in message.event_ids:
            for _ in range(2):  # An event that is going on may replace its snapshot just then.
                try:
                    pictures.append(self._library.snapshot_path(event_id).read_bytes())
                    break
                except (AgentError, OSError) as error:
                    log.info("A message lacks a picture: %s", error)
        return pictures
