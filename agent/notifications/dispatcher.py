"""Sends the messages in the outbox that are due."""

import logging
import threading
import time
from collections.abc import Sequence
from typing import Self

from sqlmodel import Session, col, select

from agent.context import AppContext
from agent.db.alert_tables import DestinationRow, MessageRow
from agent.db.tables import EventRow
from agent.errors import AgentError, NotFound, StoreError
from agent.inference.requests import InferenceClient, Priority
from agent.jobs.runner import caption
from agent.language.rule import Severity
from agent.media.clips import load_masked_event
from agent.media.service import MediaService
from agent.notifications.channels import SendResult, send_with_fallback
from agent.notifications.outbox import due_summaries, is_due, read_preferences, record_attempt, summarise_held
from agent.vision.captioner import describe
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

STOP_WAIT_S = 2.0
UNRECORDED_RETRY_S = 15.0
"""The pause after a failed try whose next time could not be stored."""
MAX_ATTEMPTS_WITH_IMAGES = 7
"""About a minute of them. After that, the text alone is better than nothing."""

# MERGED
# Sends what is due. Each destination has its own thread, so that one that hangs holds up no other.


class Dispatcher:
    """A message is marked only after it has gone, so a crash can repeat one but never lose one."""

    def __init__(self, ctx: AppContext, link: str | None) -> None:
        self._ctx, self._link, self._library = ctx, link, MediaService(ctx)
        self._threads: dict[int, threading.Thread] = {}
        self._failure: str | None = None
        self._sent_unrecorded: dict[int, SendResult] = {}
        """Outcomes that the store has yet to take, or a full disk would repeat a message for ever."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for thread in self._threads.values():
            thread.join(STOP_WAIT_S)

    def send_due(self) -> None:
        self._threads = {key: thread for key, thread in self._threads.items() if thread.is_alive()}
        now = self._ctx.clock()
        with self._ctx.database.read() as session:
            due = select(MessageRow.destination_id).where(MessageRow.state == "pending", is_due(now))
            waiting = {*session.exec(due), *due_summaries(session, now)}
        for key in waiting - self._threads.keys():
            self._threads[key] = threading.Thread(
                target=self._drain, args=(key,), name="courier", daemon=True
            )
            self._threads[key].start()

    def _drain(self, destination_id: int) -> None:
        """A store that cannot be written holds up no message that it has already."""
        site = self._ctx
        try:
            self._send_pending(destination_id)
            with site.database.read() as session:
                has_summary = destination_id in due_summaries(session, site.clock())
            if has_summary:
                with site.database.write() as session:
                    summarise_held(session, destination_id, site.clock(), site.zone)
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
        pending = select(MessageRow.id, is_due(self._ctx.clock()), MessageRow.attempts).where(
            MessageRow.destination_id == destination_id, MessageRow.state == "pending"
        )
        with self._ctx.database.read() as session:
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

    def _record(self, key: int, outcome: SendResult) -> None:
        with self._ctx.database.write() as session:
            if row := session.get(MessageRow, key):
                record_attempt(row, outcome.error, self._ctx.clock(), is_sent=outcome.is_sent)
        self._sent_unrecorded.pop(key, None)

    def _send(self, key: int) -> SendResult:
        with self._ctx.database.read() as session:
            if (message := session.get(MessageRow, key)) is None:
                return SendResult(is_sent=True)
            to, body = session.get_one(DestinationRow, message.destination_id), self._body(session, message)
        severity, is_late = Severity(message.severity), message.attempts >= MAX_ATTEMPTS_WITH_IMAGES
        pictures = self._pictures(message)
        outcome = send_with_fallback(to.url, message.title, body, severity, pictures, is_late=is_late)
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
            pictures.append(self._library.mask_check_image(message.title, message.picture))
        for event_id in message.event_ids:
            for _ in range(2):  # An event that is going on may replace its snapshot just then.
                try:
                    pictures.append(self._library.snapshot_path(event_id).read_bytes())
                    break
                except (AgentError, OSError) as error:
                    log.info("A message lacks a picture: %s", error)
        return pictures


# MERGED
# Tries to have the model describe an event in the moment before its message leaves.


class _DeadlinePassed(Exception):
    pass


def describe_next_message(ctx: AppContext, inference: InferenceClient) -> None:
    """It gives up as the message falls due, which then goes with the sentence from the tracks."""
    waiting = select(MessageRow).where(
        MessageRow.state == "pending",
        MessageRow.due_at > ctx.clock(),
        MessageRow.attempts == 0,
        col(MessageRow.describes),
    )
    with ctx.database.read() as session:
        if (message := session.exec(waiting.order_by(col(MessageRow.id)).limit(1)).first()) is None:
            return
        event_ids, due_at = message.event_ids, message.due_at

    def caption_in_time(prompts: Sequence[str], picture: bytes, max_tokens: int) -> list[str]:
        if ctx.clock() >= due_at:
            raise _DeadlinePassed
        return caption(inference, Priority.ALERT, prompts, picture, max_tokens)

    try:
        with ctx.database.read() as session:
            activity = load_masked_event(ctx, session, event_ids[0])
        text = describe(activity, caption_in_time).text
    except (_DeadlinePassed, ModelError, NotFound, OSError) as error:
        log.info("An alert goes without the model's description: %s", str(error) or "it was not ready")
        return
    with ctx.database.write() as session:
        for each in session.exec(waiting).all():
            if each.event_ids == event_ids and ctx.clock() < due_at:
                each.body, each.describes, each.due_at = f"{text}\n{each.body}", False, ctx.clock()
