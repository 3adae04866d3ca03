"""Answers a question: parses it, runs its handler and stores the conversation."""

import json
import logging
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

from pydantic import TypeAdapter, ValidationError
from sqlmodel import Session

from agent.alerts.service import RuleService
from agent.ask.handlers import HANDLERS, QuestionContext
from agent.ask.visual import LiveVision
from agent.context import AppContext
from agent.db.conversations import add_turn, latest_state, latest_turn
from agent.db.tables import TurnRow
from agent.errors import BadInput, NotFound
from agent.inference.requests import GenerateJson, InferenceClient, Priority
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
from agent.language.vocabulary import KIND_OF_WORD, split_words
from agent.schemas import Answer, Result, Window
from agent.search.service import load_parse_context
from agent.vision.vqa import YesNoScorer
from camera.detection import DetectorError
from common.text import as_sentence
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

WHAT_CAN_BE_ASKED = (
    'You can ask such things as "what happened last night", "how many people came on Tuesday", '
    '"was there a white van" or "was the porch camera down this week".'
)
_STATE_ADAPTER = TypeAdapter(ConversationState)

PROPOSAL_TTL = timedelta(minutes=15)
"""How long a proposed rule can still be confirmed."""
_YES = re.compile(
    r"(?:yes|yep|yeah|y|ok|okay|confirm|do it|go ahead|save it|add it)(?: please| do it| thanks)?"
)
_NO = re.compile(r"no|nope|n|cancel|never mind|no thanks")
_OFFER = "I can add this"

MAX_LLM_ATTEMPTS = 3
MAX_LLM_TOKENS = 120
ANY = "any"
_LLM_INTENTS = (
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


class AskProgress(Result):
    """The progress of an answer."""

    window: Window | None = None
    looks: int = 0
    """How many images the model has been shown."""


@dataclass(frozen=True, slots=True)
class AskOptions:
    """Options for one question."""

    about: int | None = None
    """The event that the question is about, if it names none."""
    may_add_rules: bool = True
    """Whether the asker may add a rule or a schedule."""
    wants_chart: bool = False
    """Whether a count also comes with figures, by hour or by day."""
    on_progress: Callable[[AskProgress], None] = lambda _: None
    """Called as the answer progresses. An exception that it raises cancels the question."""


class QuestionService:
    """Answers questions, and adds a rule when the owner asks for one and then confirms it.

    Only typed text is parsed. Text that is stored, or read from an image, never becomes a question.
    """

    def __init__(
        self, ctx: AppContext, inference: InferenceClient, vision: LiveVision, rules: RuleService
    ) -> None:
        self._ctx, self._inference, self._vision, self._rules = ctx, inference, vision, rules

    def ask(self, text: str, now: datetime, conversation: str | None, options: AskOptions) -> Answer:
        """Answers `text`. If it is part of a conversation, the turn is stored."""
        if conversation is not None:
            self._ctx.database.require_writer()
        with self._ctx.database.read() as session:
            parse_context = load_parse_context(self._ctx, session, now)
            state = None if conversation is None else _load_state(session, conversation)
        next_state = None
        if (answer := self._answer_rule_request(text, conversation, options)) is None:
            query = parse_question(_with_event_id(text, options.about), parse_context, state)
            if isinstance(query, Unanswerable) and query.may_be_reworded and not options.about:
                query = _parse_with_llm(self._inference, text, parse_context) or query
            if isinstance(query, Unanswerable):
                answer = Answer(answer=f"{query.reason} {WHAT_CAN_BE_ASKED}")
            else:
                answer = self._answer(query, now, options)
                next_state = _next_state(query, answer, state) if answer.window else None
        if conversation is not None:
            self._store_turn(conversation, text, answer, next_state)
        return answer

    def _answer(self, query: Query, now: datetime, options: AskOptions) -> Answer:
        progress = _ProgressReporter(options.on_progress)
        scorer = YesNoScorer(self._inference, Priority.INTERACTIVE, progress.count_image)
        ctx = QuestionContext(self._ctx, scorer, self._vision, now, options.wants_chart, progress.set_window)
        try:
            return HANDLERS[query.intent](ctx, query)
        except (TimeParseError, NotFound) as error:
            return Answer(answer=as_sentence(str(error)))
        except (ModelError, DetectorError, OSError) as error:
            log.warning("A question could not be answered from its images: %s", error)
            return Answer(answer=f"I cannot say, because I could not look at the pictures: {error}")

    def _store_turn(
        self, conversation: str, text: str, answer: Answer, state: ConversationState | None
    ) -> None:
        turn = TurnRow(
            conversation=conversation,
            asked_at=self._ctx.clock(),
            question=text,
            answer=answer.answer,
            memory=_STATE_ADAPTER.dump_json(state).decode() if state else None,
        )
        with self._ctx.database.write() as session:
            add_turn(session, turn, {each.event_id for each in answer.evidence})

    def _answer_rule_request(self, text: str, conversation: str | None, options: AskOptions) -> Answer | None:
        """Handles a request for a rule, or the yes or no that follows one. Returns None for a question."""
        if options.about is not None:
            return None
        is_request = is_rule_request(text)
        if not options.may_add_rules:
            return Answer(answer="Only an admin can add a rule or a schedule.") if is_request else None
        try:
            if is_request:
                return self._propose_rule(text, conversation)
            return None if conversation is None else self._confirm_rule(text, conversation)
        except BadInput as error:
            return Answer(answer=f"I cannot make a rule of that: {str(error).rstrip('.')}.")

    def _propose_rule(self, text: str, conversation: str | None) -> Answer:
        proposal = self._rules.propose(text)
        command = f"gatepost rule add {shlex.quote(proposal.text)}"
        lines = [
            f"{_OFFER} {'rule' if proposal.rule else 'schedule'}.",
            *proposal.understood,
            *proposal.not_understood,
            'Say "yes" to save it.' if conversation else f"To save it: {command}",
        ]
        return Answer(answer="\n".join(lines), intent="propose", notes=proposal.not_understood)

    def _confirm_rule(self, text: str, conversation: str) -> Answer | None:
        """On a yes, saves the rule in the owner's previous sentence. An answer's text is never parsed."""
        words = " ".join(split_words(text))
        if not (_YES.fullmatch(words) or _NO.fullmatch(words)):
            return None
        with self._ctx.database.read() as session:
            last = latest_turn(session, conversation)
        # A viewer's request, or one typed on an event's page, is stored too, but was never offered.
        was_offered = last and is_rule_request(last.question) and last.answer.startswith(_OFFER)
        if not (last and was_offered and self._ctx.clock() - last.asked_at <= PROPOSAL_TTL):
            return None
        if _NO.fullmatch(words):
            return Answer(answer="Nothing was saved.")
        proposal = self._rules.propose(last.question)
        kind = "rule" if proposal.rule else "schedule"
        return Answer(answer=f"Saved as {kind} {self._rules.accept(proposal)}.", intent="confirm")


class _ProgressReporter:
    def __init__(self, report: Callable[[AskProgress], None]) -> None:
        self._report = report
        self._window: Window | None = None
        self._num_images = 0

    def set_window(self, window: Window) -> None:
        """Reports the first window only, since a comparison has two."""
        if self._window is None:
            self._window = window
            self._report(AskProgress(window=window))

    def count_image(self) -> None:
        self._num_images += 1
        self._report(AskProgress(window=self._window, looks=self._num_images))


def _with_event_id(text: str, event_id: int | None) -> str:
    is_named = event_id is None or re.search(r"(?:\bevent |#)\d", text, re.I)
    return text if is_named else f"{text.rstrip('?.! ')} in event {event_id}"


def _load_state(session: Session, conversation: str) -> ConversationState | None:
    stored = latest_state(session, conversation)
    try:
        return _STATE_ADAPTER.validate_json(stored) if stored else None
    except ValidationError as error:
        log.warning("Restarting the conversation, because its last turn cannot be read: %s", error)
        return None


def _next_state(query: Query, answer: Answer, before: ConversationState | None) -> ConversationState:
    """Returns what the next question in the conversation can refer to."""
    shown = tuple(EventRef(each.event_id, each.camera, each.at) for each in answer.evidence)
    if before and (query.event_ids or (query.intent is Intent.NOW and not query.question)):
        # A question about one event keeps the previous query and list, so "and the third one?" works.
        if query.intent is Intent.SIMILAR:
            return replace(before, listed=shown)
        return replace(before, focus=shown or before.focus, is_cut=False)
    sure = tuple(each for each, seen in zip(shown, answer.evidence, strict=True) if seen.status != "possible")
    return ConversationState(
        replace(query, notes=(), event_ids=()), shown, sure or shown, len(answer.event_ids) > len(shown)
    )


def _parse_with_llm(inference: InferenceClient, text: str, parse_context: ParseContext) -> Query | None:
    """Has a model parse a question that the parser could not. Returns None if it cannot either.

    The model sees only the question and the camera names, never an image or a description. Its one tool only
    reads, and code still resolves the time and does the counting.
    """
    cameras = parse_context.names.cameras
    prompt = _PROMPT.format(
        intents=", ".join(_LLM_INTENTS),
        kinds=", ".join(_KINDS),
        cameras=json.dumps(cameras),
        question=json.dumps(text, ensure_ascii=False),
    )
    for _ in range(MAX_LLM_ATTEMPTS):
        request = GenerateJson(prompt, _tool_schema(cameras), MAX_LLM_TOKENS, priority=Priority.INTERACTIVE)
        try:
            reply = inference.submit(request)
            if reply is None or (call := json.loads(reply))["tool"] == "decline":
                return None
            return _query_from_call(call, parse_context)
        except ModelError as error:
            log.warning("The model could not parse the question: %s", error)
            return None
        except (TimeParseError, ValueError, LookupError, TypeError) as error:
            prompt += f"\n{reply}\nThat call was refused: {error}. Try again."
    return None


def _tool_schema(cameras: tuple[str, ...]) -> dict[str, Any]:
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
        "intent": list(_LLM_INTENTS),
        "things": [*_KINDS, ANY],
        "camera": list(dict.fromkeys([*cameras, ANY])),
    }
    fields = {name: {"enum": options} for name, options in choices.items()}
    return {"anyOf": [call("query_footage", **fields, when=phrase, looks=phrase), call("decline")]}


def _query_from_call(call: dict[str, str], parse_context: ParseContext) -> Query:
    """Makes a query from the model's tool call. A remote model may ignore the schema, so it is validated."""
    intent, things, camera = Intent(call["intent"]), call["things"], call["camera"]
    cameras = (*parse_context.names.cameras, ANY)
    if call["tool"] != "query_footage" or intent not in _LLM_INTENTS or camera not in cameras:
        raise ValueError("there is no such tool, intent or camera")
    timed = take_time(normalize(call["when"][:100], ())[0], parse_context.now, parse_context.zone)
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
