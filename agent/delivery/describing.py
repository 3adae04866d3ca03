"""Tries to have the model describe an event in the moment before its message leaves."""

import logging
from collections.abc import Sequence

from sqlmodel import col, select

from agent.describe import describe
from agent.errors import NotFound
from agent.footage.pictures import masked_activity
from agent.jobs.executor import Executor, Priority
from agent.jobs.tasks import caption
from agent.site import Site
from agent.store.alert_tables import MessageRow
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)


class _TooLate(Exception):
    pass


def describe_in_time(site: Site, executor: Executor) -> None:
    """It gives up as the message falls due, which then goes with the sentence from the tracks."""
    waiting = select(MessageRow).where(
        MessageRow.state == "pending",
        MessageRow.due_at > site.clock(),
        MessageRow.attempts == 0,
        col(MessageRow.describes),
    )
    with site.database.read() as session:
        if (message := session.exec(waiting.order_by(col(MessageRow.id)).limit(1)).first()) is None:
            return
        event_ids, due_at = message.event_ids, message.due_at

    def caption_in_time(prompts: Sequence[str], picture: bytes, max_tokens: int) -> list[str]:
        if site.clock() >= due_at:
            raise _TooLate
        return caption(executor, Priority.ALERT, prompts, picture, max_tokens)

    try:
        with site.database.read() as session:
            activity = masked_activity(site, session, event_ids[0])
        text = describe(activity, caption_in_time).text
    except (_TooLate, ModelError, NotFound, OSError) as error:
        log.info("An alert goes without the model's description: %s", str(error) or "it was not ready")
        return
    with site.database.write() as session:
        for each in session.exec(waiting).all():
            if each.event_ids == event_ids and site.clock() < due_at:
                each.body, each.describes, each.due_at = f"{text}\n{each.body}", False, site.clock()
