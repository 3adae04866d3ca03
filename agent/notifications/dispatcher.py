"""Sends the messages in the outbox that are due."""

import logging
import threading
import time
from collections.abc import Sequence

from sqlmodel import Session, col, select

from agent.context import AppContext
from agent.db.alert_tables import DestinationRow, MessageRow
from agent.db.tables import EventRow
from agent.errors import AgentError, NotFound, StoreError
from agent.inference.requests import InferenceClient, Priority
from agent.media.clips import load_masked_event
from agent.media.service import MediaService
from agent.notifications.channels import SendResult, send_with_fallback
from agent.notifications.outbox import (
    due_summaries,
    is_due,
    is_snoozed,
    read_preferences,
    record_attempt,
    summarise_held,
)
from agent.query.rule import Severity
from agent.vision.captioner import caption, describe
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

STOP_WAIT_S = 2.0
UNRECORDED_RETRY_S = 15.0
"""The pause after a failed attempt whose retry time could not be stored."""
MAX_ATTEMPTS_WITH_IMAGES = 7
"""After this many failures (about a minute), the text alone is tried too."""


class Dispatcher:
    """Sends messages from one thread per destination, so that one that hangs delays no other.

    A message is marked as sent only afterwards, so a crash can repeat a message but never lose one.
    """

    def __init__(self, ctx: AppContext, link: str | None) -> None:
        self._ctx, self._link, self._media = ctx, link, MediaService(ctx)
        self._threads: dict[int, threading.Thread] = {}
        self._failure: str | None = None
        self._sent_unrecorded: dict[int, SendResult] = {}
        """Sent messages that could not be marked yet. Without this, a full disk would repeat them."""

    def close(self) -> None:
        for thread in self._threads.values():
            thread.join(STOP_WAIT_S)

    def send_due(self) -> None:
        """Starts a thread for each destination that has a message due and no thread yet.

        During a snooze, retries and digests stay in the outbox.
        """
        self._threads = {key: thread for key, thread in self._threads.items() if thread.is_alive()}
        now = self._ctx.clock()
        with self._ctx.database.read() as session:
            if is_snoozed(read_preferences(session), now):
                return
            due = select(MessageRow.destination_id).where(MessageRow.state == "pending", is_due(now))
            waiting = {*session.exec(due), *due_summaries(session, now)}
        for key in waiting - self._threads.keys():
            self._threads[key] = threading.Thread(
                target=self._drain, args=(key,), name="sending messages", daemon=True
            )
            self._threads[key].start()

    def _drain(self, destination_id: int) -> None:
        """Sends a destination's pending messages, and then its burst summary if that is due."""
        ctx = self._ctx
        try:
            self._send_pending(destination_id)
            with ctx.database.read() as session:
                has_summary = destination_id in due_summaries(session, ctx.clock())
            if has_summary:
                with ctx.database.write() as session:
                    summarise_held(session, destination_id, ctx.clock(), ctx.zone)
                self._send_pending(destination_id)
        except AgentError as error:
            if str(error) != self._failure:
                log.warning("Sending is held up: %s", error)
            self._failure = str(error)
            time.sleep(STOP_WAIT_S)
        else:
            self._failure = None

    def _send_pending(self, destination_id: int) -> None:
        """Sends pending messages, oldest first, even if the database cannot be written.

        Messages that are waiting for a retry are sent early, as long as the destination accepts them.
        """
        pending = select(MessageRow.id, is_due(self._ctx.clock()), MessageRow.attempts).where(
            MessageRow.destination_id == destination_id, MessageRow.state == "pending"
        )
        with self._ctx.database.read() as session:
            messages, is_up = session.exec(pending.order_by(col(MessageRow.id))).all(), True
        failure: StoreError | None = None
        for message_id, is_due_now, attempts in messages:
            if not (is_due_now or (attempts and is_up)):
                continue
            if self._is_snoozed():
                break
            result = self._sent_unrecorded.get(message_id) or self._send(message_id)
            if is_up := result.is_sent:
                self._sent_unrecorded[message_id] = result
            if failure is None and (is_up or is_due_now):
                try:
                    self._record(message_id, result)
                except StoreError as error:
                    failure = error
            if failure and not is_up:
                time.sleep(UNRECORDED_RETRY_S)
                break
        if failure:
            raise failure

    def _is_snoozed(self) -> bool:
        with self._ctx.database.read() as session:
            return is_snoozed(read_preferences(session), self._ctx.clock())

    def _record(self, message_id: int, result: SendResult) -> None:
        with self._ctx.database.write() as session:
            if row := session.get(MessageRow, message_id):
                record_attempt(row, result, self._ctx.clock())
        self._sent_unrecorded.pop(message_id, None)

    def _send(self, message_id: int) -> SendResult:
        with self._ctx.database.read() as session:
            if (message := session.get(MessageRow, message_id)) is None:
                return SendResult(is_sent=True)
            destination = session.get_one(DestinationRow, message.destination_id)
            body = self._body(session, message)
        severity, is_late = Severity(message.severity), message.attempts >= MAX_ATTEMPTS_WITH_IMAGES
        images = self._images(message)
        result = send_with_fallback(destination.url, message.title, body, severity, images, is_late=is_late)
        if result.error and result.is_sent:
            log.warning(
                "A message to %s was sent without its images: %s", destination.shown_url, result.error
            )
        elif result.error and not message.attempts:
            log.warning(
                "A message to %s failed, and will be tried again: %s", destination.shown_url, result.error
            )
        return result

    def _body(self, session: Session, message: MessageRow) -> str:
        """Adds the event's description and a link to the dashboard."""
        event = session.get(EventRow, message.event_ids[0]) if message.event_ids else None
        lines = [event.description if event and message.describes else "", message.body]
        if link := (read_preferences(session).link or self._link or "").rstrip("/"):
            lines.append(f"{link}/events/{event.id}" if event and len(message.event_ids) == 1 else f"{link}/")
        return "\n".join(filter(None, lines))

    def _images(self, message: MessageRow) -> list[bytes]:
        images = []
        if message.picture:
            images.append(self._media.mask_check_image(message.title, message.picture))
        for event_id in message.event_ids:
            for _ in range(2):  # An ongoing event may be replacing its snapshot.
                try:
                    images.append(self._media.snapshot_path(event_id).read_bytes())
                    break
                except (AgentError, OSError) as error:
                    log.info("Sending a message without its image: %s", error)
        return images


class _DeadlinePassed(Exception):
    pass


def describe_next_message(ctx: AppContext, inference: InferenceClient) -> None:
    """Adds the model's description to the next message, if it is ready before that is due.

    Otherwise the message is sent on time, with the description made from the event's tracks.
    """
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

    def caption_in_time(prompts: Sequence[str], image: bytes, max_tokens: int) -> list[str]:
        if ctx.clock() >= due_at:
            raise _DeadlinePassed
        return caption(inference, Priority.ALERT, prompts, image, max_tokens)

    try:
        with ctx.database.read() as session:
            detected = load_masked_event(ctx, session, event_ids[0])
        text = describe(detected, caption_in_time).text
    except (_DeadlinePassed, ModelError, NotFound, OSError) as error:
        log.info("Sending an alert without the model's description: %s", str(error) or "it was not ready")
        return
    with ctx.database.write() as session:
        for each in session.exec(waiting).all():
            if each.event_ids == event_ids and ctx.clock() < due_at:
                each.body, each.describes, each.due_at = f"{text}\n{each.body}", False, ctx.clock()
