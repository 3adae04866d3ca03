"""Takes a question from its words to its answer, and keeps the thread of a conversation."""

import logging
import re
from dataclasses import replace
from datetime import datetime
from itertools import count

from pydantic import TypeAdapter, ValidationError
from sqlmodel import Session

from agent.ask.answering import figures, health, sightings, tallies
from agent.ask.answering.finding import Finding, as_window, compose
from agent.ask.answering.inspection import inspected
from agent.ask.answering.present import Eyes, at_present
from agent.ask.answering.scope import Scope, find_scope
from agent.ask.known_names import read_setting
from agent.ask.manner import Manner, Step
from agent.ask.proposing import as_order
from agent.ask.query import Intent, Memory, Mention, Query, Subject, Unanswerable
from agent.ask.reading.parse import parse
from agent.ask.reading.rewording import reword
from agent.ask.times.when import BadTime
from agent.errors import NotFound
from agent.jobs.executor import Executor, Priority
from agent.looking.judge import Judge
from agent.results import Answer
from agent.search.named_things import sample_of_name
from agent.search.similar import sample_of_event
from agent.site import Site
from agent.spans import Span
from agent.status import camera_status
from agent.store.tables import TurnRow
from agent.store.turns import add_turn, latest_memory
from agent.vocabulary import KIND_OF_LABEL
from camera.detection import DetectorError
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

WHAT_CAN_BE_ASKED = (
    'You can ask such things as "what happened last night", "how many people came on Tuesday", '
    '"was there a white van" or "was the porch camera down this week".'
)
NO_FOOTAGE = "I cannot say: no footage has been analysed yet. Add some with `gatepost analyze`."
_MEMORY = TypeAdapter(Memory)


class Desk:
    """Nothing that is stored or seen is read as a question, and only the owner's yes changes anything."""

    def __init__(self, site: Site, executor: Executor, eyes: Eyes) -> None:
        self._site, self._executor, self._eyes = site, executor, eyes

    def ask(self, text: str, now: datetime, conversation: str | None, manner: Manner) -> Answer:
        if conversation is not None:
            self._site.database.require_writer()
        with self._site.database.read() as session:
            setting = read_setting(self._site, session, now)
            memory = None if conversation is None else _recall(session, conversation)
        query: Query | Unanswerable | None = None
        if (answer := as_order(self._site, self._executor, text, conversation, manner)) is None:
            query = parse(_about(text, manner.about), setting, memory)
            if isinstance(query, Unanswerable) and query.may_be_reworded and not manner.about:
                query = reword(self._executor, text, setting) or query
            answer = self._answer(query, now, manner) if isinstance(query, Query) else _decline(query.reason)
        if conversation is not None:
            kept = None
            if isinstance(query, Query) and answer.window:
                kept = _MEMORY.dump_json(_remember(query, answer, memory)).decode()
            turn = TurnRow(
                conversation=conversation,
                asked_at=self._site.clock(),
                question=text,
                answer=answer.answer,
                memory=kept,
            )
            with self._site.database.write() as session:
                add_turn(session, turn, {each.event_id for each in answer.evidence})
        return answer

    def _answer(self, query: Query, now: datetime, manner: Manner) -> Answer:
        site, window, looks = self._site, None, count(1)
        judge = Judge(
            self._executor,
            Priority.PERSON_WAITING,
            lambda: manner.on_step(Step(window=window, looks=next(looks))),
        )
        try:
            if query.intent is Intent.NOW:
                return at_present(site, judge, self._eyes, self._with_kind(query), now)
            if query.intent is Intent.HEALTH and query.question and (answer := self._health_now(query, now)):
                return answer
            searched = replace(query, event_ids=()) if query.intent is Intent.SIMILAR else query
            with site.database.read() as session:
                found = [
                    find_scope(session, each, now, site.zone) for each in (searched, query.versus) if each
                ]
            if None in found:
                return Answer(answer=NO_FOOTAGE)
            scopes = [each for each in found if each]
            manner.on_step(Step(window=(window := as_window(scopes[0].window, site.zone))))
            finding = self._find(query, scopes, judge)
            if manner.wants_chart and query.intent is Intent.COUNT:
                with site.database.read() as session:
                    finding = figures.charted(session, scopes[0], finding)
            return compose(finding, scopes)
        except (BadTime, NotFound) as error:
            return Answer(answer=f"{str(error)[0].upper()}{str(error)[1:].rstrip('.')}.")
        except (ModelError, DetectorError, OSError) as error:
            log.warning("A question needed a look at a picture: %s", error)
            return Answer(answer=f"I cannot say, because I could not look at the pictures: {error}")

    def _find(self, query: Query, scopes: list[Scope], judge: Judge) -> Finding:
        site, scope, subject = self._site, scopes[0], query.subject
        if query.intent is Intent.HEALTH:
            return health.outages(scope)
        if query.intent is Intent.INSPECT:
            return inspected(site, judge, scope)
        if query.intent is Intent.SIMILAR:
            sample = sample_of_event(site, query.event_ids[0], subject.labels)
            of = (
                f"the {KIND_OF_LABEL[sample.label].one if sample.label else 'scene'} of #{query.event_ids[0]}"
            )
            return sightings.lookalikes(site, self._executor, scope, sample, of, query.event_ids)
        if subject.name:
            with site.database.read() as session:
                sample = sample_of_name(self._site, session, subject.name)
            finding = sightings.lookalikes(site, self._executor, scope, sample, f'"{subject.name}"', ())
            return replace(
                finding, notes=[f'I did not check "{subject.description}".'] * bool(subject.description)
            )
        if subject.description:
            return sightings.sighted(site, judge, scope)
        with site.database.read() as session:
            if query.intent is Intent.COMPARE:
                return figures.compared(session, *scopes)
            ways = {Intent.BUSIEST: figures.busiest, Intent.SUMMARISE: figures.summarised}
            return ways.get(query.intent, tallies.tallied)(session, scope)

    def _with_kind(self, query: Query) -> Query:
        if not query.subject.name:
            return query
        with self._site.database.read() as session:
            label = sample_of_name(self._site, session, query.subject.name).label
        return replace(
            query, subject=Subject((KIND_OF_LABEL[label],) if label else (), name=query.subject.name)
        )

    def _health_now(self, query: Query, now: datetime) -> Answer | None:
        chosen = [c for c in camera_status(self._site) if query.where.has(c.name)]
        window, count = (
            as_window(Span(now, now), self._site.zone),
            sum(each.state == "watching" for each in chosen),
        )
        return (
            Answer(answer=health.state_of(chosen), window=window, count=count, intent=query.intent)
            if chosen
            else None
        )


def _about(text: str, event_id: int | None) -> str:
    is_named = event_id is None or re.search(r"(?:\bevent |#)\d", text, re.I)
    return text if is_named else f"{text.rstrip('?.! ')} in event {event_id}"


def _decline(reason: str) -> Answer:
    return Answer(answer=f"{reason} {WHAT_CAN_BE_ASKED}")


def _recall(session: Session, conversation: str) -> Memory | None:
    try:
        return _MEMORY.validate_json(stored) if (stored := latest_memory(session, conversation)) else None
    except ValidationError as error:
        log.warning("Starting the conversation afresh, since its last turn cannot be read: %s", error)
        return None


def _remember(query: Query, answer: Answer, before: Memory | None) -> Memory:
    shown = tuple(Mention(each.event_id, each.camera, each.at) for each in answer.evidence)
    if before and (query.event_ids or (query.intent is Intent.NOW and not query.question)):
        # A closer look leaves the question and its list as they were, for "and the third one?".
        if query.intent is Intent.SIMILAR:
            return replace(before, listed=shown)
        return replace(before, focus=shown or before.focus, is_cut=False)
    sure = tuple(each for each, seen in zip(shown, answer.evidence, strict=True) if seen.status != "possible")
    return Memory(
        replace(query, notes=(), event_ids=()), shown, sure or shown, len(answer.event_ids) > len(shown)
    )
