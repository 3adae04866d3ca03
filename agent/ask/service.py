"""Answers a question: parses it, runs its handler and stores the conversation."""

import json
import logging
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import count
from typing import Any

from pydantic import TypeAdapter, ValidationError
from sqlmodel import Session

from agent.alerts.service import RuleService
from agent.ask import counts, handlers, visual
from agent.ask.result import QueryResult, QueryScope, build_answer, find_scope
from agent.ask.visual import LiveVision, answer_live, inspect_events
from agent.context import AppContext
from agent.db.conversations import add_turn, latest_state, latest_turn
from agent.db.tables import TurnRow
from agent.errors import BadInput, NotFound
from agent.inference.requests import InferenceClient, Priority
from agent.language.entities import ParseContext, described_subject, normalize, tokenize
from agent.language.query import (
    ConversationState,
    EventRef,
    Intent,
    PlaceFilter,
    Query,
    QuerySubject,
    Unanswerable,
)
from agent.language.query_parser import parse_question
from agent.language.rule_parser import is_rule_request
from agent.language.time_filter import TimeFilter, TimeParseError
from agent.language.time_parser import take_time
from agent.language.vocabulary import KIND_OF_LABEL, KIND_OF_WORD, split_words
from agent.schemas import Answer, Result, Window
from agent.search.engine import images_of_event
from agent.search.service import as_window, images_of_name, load_parse_context
from agent.status import camera_status
from agent.times import Span
from agent.vision.vqa import YesNoScorer
from camera.detection import DetectorError
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

WHAT_CAN_BE_ASKED = (
    'You can ask such things as "what happened last night", "how many people came on Tuesday", '
    '"was there a white van" or "was the porch camera down this week".'
)
NO_FOOTAGE = "I cannot say: no footage has been analysed yet. Add some with `gatepost analyze`."
_STATE_ADAPTER = TypeAdapter(ConversationState)

PROPOSAL_TTL = timedelta(minutes=15)
_YES = re.compile(
    r"(?:yes|yep|yeah|y|ok|okay|confirm|do it|go ahead|save it|add it)(?: please| do it| thanks)?"
)
_NO = re.compile(r"no|nope|n|cancel|never mind|no thanks")
_OFFER = "I can add this"

MAX_ATTEMPTS = 3
MAX_TOKENS = 120
ANY = "any"
_INTENTS = (
    Intent.LIST,
    Intent.COUNT,
    Intent.WHETHER,
    Intent.FIRST,
    Intent.LAST,
    Intent.HOW_LONG,
    Intent.BUSIEST,
    Intent.HEALTH,
)
_KINDS = sorted({kind.many for kind in KIND_OF_WORD.values()})
_PROMPT = """Turn a question about security footage into one tool call, in JSON and in English.
tool: "query_footage", or "decline" if it is not about what cameras saw.
intent: {intents}.
things: {kinds}, or "any".
camera: {cameras}, or "any".
when: a time such as "yesterday", "last night" or "in the last 2 hours"; "" if it names none.
looks: a colour or other detail of the thing, such as "red"; "" if it names none.

Question: "anything four-legged while we slept?"
{{"tool": "query_footage", "intent": "whether", "things": "animals", "camera": "any", "when": "last night", \
"looks": ""}}
Question: "wie viele Autos kamen heute?"
{{"tool": "query_footage", "intent": "count", "things": "cars", "camera": "any", "when": "today", \
"looks": ""}}
Question: "who wrote Hamlet?"
{{"tool": "decline"}}
Question: {question}"""

# MERGED
# How a question is to be taken, and what its asker hears while waiting.


class AskProgress(Result):
    """How far an answer has come."""

    window: Window | None = None
    looks: int = 0
    """How many times the model has been shown a picture."""


@dataclass(frozen=True, slots=True)
class AskOptions:
    about: int | None = None
    """The event that the question is about, if it names none."""
    may_add_rules: bool = True
    """Whether the asker may add a rule or a schedule."""
    wants_chart: bool = False
    """Whether a count also comes with figures, by hour or by day."""
    on_progress: Callable[[AskProgress], None] = lambda _: None
    """An exception that it raises cancels the question."""


# MERGED
# Takes a question from its words to its answer, and keeps the thread of a conversation.


class QuestionService:
    """Nothing that is stored or seen is read as a question, and only the owner's yes changes anything."""

    def __init__(self, ctx: AppContext, inference: InferenceClient, eyes: LiveVision) -> None:
        self._ctx, self._executor, self._eyes = ctx, inference, eyes

    def ask(self, text: str, now: datetime, conversation: str | None, manner: AskOptions) -> Answer:
        if conversation is not None:
            self._ctx.database.require_writer()
        with self._ctx.database.read() as session:
            setting = load_parse_context(self._ctx, session, now)
            memory = None if conversation is None else _load_state(session, conversation)
        query: Query | Unanswerable | None = None
        if (answer := handle_rule_request(self._ctx, self._executor, text, conversation, manner)) is None:
            query = parse_question(_with_event_id(text, manner.about), setting, memory)
            if isinstance(query, Unanswerable) and query.may_be_reworded and not manner.about:
                query = parse_with_llm(self._executor, text, setting) or query
            answer = self._answer(query, now, manner) if isinstance(query, Query) else _decline(query.reason)
        if conversation is not None:
            kept = None
            if isinstance(query, Query) and answer.window:
                kept = _STATE_ADAPTER.dump_json(_next_state(query, answer, memory)).decode()
            turn = TurnRow(
                conversation=conversation,
                asked_at=self._ctx.clock(),
                question=text,
                answer=answer.answer,
                memory=kept,
            )
            with self._ctx.database.write() as session:
                add_turn(session, turn, {each.event_id for each in answer.evidence})
        return answer

    def _answer(self, query: Query, now: datetime, manner: AskOptions) -> Answer:
        site, window, looks = self._ctx, None, count(1)
        judge = YesNoScorer(
            self._executor,
            Priority.INTERACTIVE,
            lambda: manner.on_progress(AskProgress(window=window, looks=next(looks))),
        )
        try:
            if query.intent is Intent.NOW:
                return answer_live(site, judge, self._eyes, self._with_kind(query), now)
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
            manner.on_progress(AskProgress(window=(window := as_window(scopes[0].window, site.zone))))
            finding = self._find(query, scopes, judge)
            if manner.wants_chart and query.intent is Intent.COUNT:
                with site.database.read() as session:
                    finding = counts.with_chart(session, scopes[0], finding)
            return build_answer(finding, scopes)
        except (TimeParseError, NotFound) as error:
            return Answer(answer=f"{str(error)[0].upper()}{str(error)[1:].rstrip('.')}.")
        except (ModelError, DetectorError, OSError) as error:
            log.warning("A question needed a look at a picture: %s", error)
            return Answer(answer=f"I cannot say, because I could not look at the pictures: {error}")

    def _find(self, query: Query, scopes: list[QueryScope], judge: YesNoScorer) -> QueryResult:
        site, scope, subject = self._ctx, scopes[0], query.subject
        if query.intent is Intent.HEALTH:
            return handlers._outages(scope)
        if query.intent is Intent.INSPECT:
            return inspect_events(site, judge, scope)
        if query.intent is Intent.SIMILAR:
            sample = images_of_event(site, query.event_ids[0], subject.labels)
            of = (
                f"the {KIND_OF_LABEL[sample.label].one if sample.label else 'scene'} of #{query.event_ids[0]}"
            )
            return visual.find_similar(site, self._executor, scope, sample, of, query.event_ids)
        if subject.name:
            with site.database.read() as session:
                sample = images_of_name(self._ctx, session, subject.name)
            finding = visual.find_similar(site, self._executor, scope, sample, f'"{subject.name}"', ())
            return replace(
                finding, notes=[f'I did not check "{subject.description}".'] * bool(subject.description)
            )
        if subject.description:
            return visual.find_by_description(site, judge, scope)
        with site.database.read() as session:
            if query.intent is Intent.COMPARE:
                return counts.compare(session, *scopes)
            ways = {Intent.BUSIEST: counts.find_busiest, Intent.SUMMARISE: counts.summarise}
            return ways.get(query.intent, counts.answer_from_tracks)(session, scope)

    def _with_kind(self, query: Query) -> Query:
        if not query.subject.name:
            return query
        with self._ctx.database.read() as session:
            label = images_of_name(self._ctx, session, query.subject.name).label
        return replace(
            query, subject=QuerySubject((KIND_OF_LABEL[label],) if label else (), name=query.subject.name)
        )

    def _health_now(self, query: Query, now: datetime) -> Answer | None:
        chosen = [c for c in camera_status(self._ctx) if query.where.has(c.name)]
        window, count = (
            as_window(Span(now, now), self._ctx.zone),
            sum(each.state == "watching" for each in chosen),
        )
        return (
            Answer(answer=handlers._describe_cameras(chosen), window=window, count=count, intent=query.intent)
            if chosen
            else None
        )


def _with_event_id(text: str, event_id: int | None) -> str:
    is_named = event_id is None or re.search(r"(?:\bevent |#)\d", text, re.I)
    return text if is_named else f"{text.rstrip('?.! ')} in event {event_id}"


def _decline(reason: str) -> Answer:
    return Answer(answer=f"{reason} {WHAT_CAN_BE_ASKED}")


def _load_state(session: Session, conversation: str) -> ConversationState | None:
    try:
        return (
            _STATE_ADAPTER.validate_json(stored) if (stored := latest_state(session, conversation)) else None
        )
    except ValidationError as error:
        log.warning("Starting the conversation afresh, since its last turn cannot be read: %s", error)
        return None


def _next_state(query: Query, answer: Answer, before: ConversationState | None) -> ConversationState:
    shown = tuple(EventRef(each.event_id, each.camera, each.at) for each in answer.evidence)
    if before and (query.event_ids or (query.intent is Intent.NOW and not query.question)):
        # A closer look leaves the question and its list as they were, for "and the third one?".
        if query.intent is Intent.SIMILAR:
            return replace(before, listed=shown)
        return replace(before, focus=shown or before.focus, is_cut=False)
    sure = tuple(each for each, seen in zip(shown, answer.evidence, strict=True) if seen.status != "possible")
    return ConversationState(
        replace(query, notes=(), event_ids=()), shown, sure or shown, len(answer.event_ids) > len(shown)
    )


# MERGED
# Shows the rule or schedule that a sentence asks for, and stores it only at the owner's next word.


def handle_rule_request(
    ctx: AppContext, inference: InferenceClient, text: str, conversation: str | None, manner: AskOptions
) -> Answer | None:
    """None for a question. A yes confirms the owner's own last sentence, and nothing from an answer."""
    if manner.about is not None:
        return None
    if not manner.may_add_rules:
        return Answer(answer="Only an admin can add a rule or a schedule.") if is_rule_request(text) else None
    book, words = RuleService(ctx, inference), " ".join(split_words(text))
    try:
        if is_rule_request(text):
            proposal = book.propose(text)
            how = (
                'Say "yes" to save it.'
                if conversation
                else f"To save it: gatepost rule add {shlex.quote(proposal.text)}"
            )
            lines = [
                f"{_OFFER} {'rule' if proposal.rule else 'schedule'}.",
                *proposal.understood,
                *proposal.not_understood,
                how,
            ]
            return Answer(answer="\n".join(lines), intent="propose", notes=proposal.not_understood)
        if conversation is None or not (_YES.fullmatch(words) or _NO.fullmatch(words)):
            return None
        with ctx.database.read() as session:
            last = latest_turn(session, conversation)
        # An order from a viewer, or one typed beside an event, is a turn too, but was never shown as a rule.
        was_offered = last and is_rule_request(last.question) and last.answer.startswith(_OFFER)
        if not (last and was_offered and ctx.clock() - last.asked_at <= PROPOSAL_TTL):
            return None
        if _NO.fullmatch(words):
            return Answer(answer="Nothing was saved.")
        proposal = book.propose(last.question)
        return Answer(
            answer=f"Saved as {'rule' if proposal.rule else 'schedule'} {book.accept(proposal)}.",
            intent="confirm",
        )
    except BadInput as error:
        return Answer(answer=f"I cannot make a rule of that: {str(error).rstrip('.')}.")


# MERGED
# Lets a capable model fill in the query for a question that code could not read.
#
# It sees the question and the cameras' names, and never a picture or a description. Its one tool only reads,
# and code turns its time phrase into a window and does the counting.


def parse_with_llm(inference: InferenceClient, text: str, setting: ParseContext) -> Query | None:
    """None if there is no such model, or if it declines, fails or gives no usable call."""
    cameras = setting.names.cameras
    prompt = _PROMPT.format(
        intents=", ".join(_INTENTS),
        kinds=", ".join(_KINDS),
        cameras=json.dumps(cameras),
        question=json.dumps(text, ensure_ascii=False),
    )
    for _ in range(MAX_ATTEMPTS):
        try:
            if (
                reply := inference.fill_in(prompt, _schema(cameras), MAX_TOKENS, Priority.INTERACTIVE)
            ) is None:
                return None
            return None if (call := json.loads(reply))["tool"] == "decline" else _query(call, setting)
        except ModelError as error:
            log.warning("The model could not read the question: %s", error)
            return None
        except (TimeParseError, ValueError, LookupError, TypeError) as error:
            prompt += f"\n{reply}\nThat call was refused: {error}. Try again."
    return None


def _schema(cameras: tuple[str, ...]) -> dict[str, Any]:
    def call(tool: str, **fields: dict[str, Any]) -> dict[str, Any]:
        properties = {"tool": {"const": tool}, **fields}
        return {
            "type": "object",
            "properties": properties,
            "required": list(properties),
            "additionalProperties": False,
        }

    phrase = {"type": "string", "maxLength": 48}
    choices = {
        "intent": list(_INTENTS),
        "things": [*_KINDS, ANY],
        "camera": list(dict.fromkeys([*cameras, ANY])),
    }
    fields = {name: {"enum": options} for name, options in choices.items()}
    return {"anyOf": [call("query_footage", **fields, when=phrase, looks=phrase), call("decline")]}


def _query(call: dict[str, str], setting: ParseContext) -> Query:
    """Checked again here, since a remote model may ignore the schema."""
    intent, things, camera = Intent(call["intent"]), call["things"], call["camera"]
    if (
        call["tool"] != "query_footage"
        or intent not in _INTENTS
        or camera not in (*setting.names.cameras, ANY)
    ):
        raise ValueError("there is no such tool, intent or camera")
    timed = take_time(normalize(call["when"][:100], ())[0], setting.now, setting.zone)
    if timed.rest:
        raise ValueError(f'"{call["when"]}" is not a time')
    subject = QuerySubject(() if things == ANY else (KIND_OF_WORD[things],))
    if looks := [word for word in tokenize(call["looks"][:100]) if word not in KIND_OF_WORD and word != ANY]:
        subject = replace(
            described_subject([*looks, *(kind.one for kind in subject.kinds)]), kinds=subject.kinds
        )
    what = subject.description or ("events" if things == ANY else things)
    note = f"The model read that as: {intent.replace('_', ' ')}, {what}, {call['when'] or 'at any time'}."
    where = PlaceFilter(() if camera == ANY else (camera,))
    return Query(intent, subject, where, timed.when or TimeFilter(), notes=(note, *timed.readings))
