"""Answers a question of several steps, such as "did the van from Tuesday come back?", with a capable model.

The model only chooses the next simple question, which the parser reads and code answers. It sees the ids,
cameras and times of the events found, and never a description or an image. It writes no part of the answer.
"""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated

from pydantic import BaseModel, ConfigDict, StrictInt, StringConstraints, ValidationError

from agent.ask.schemas import Answer
from agent.context import AppContext
from agent.db.events import event_row
from agent.inference.requests import GenerateJson, InferenceClient, Priority
from agent.language.parser import parse
from agent.language.vocabulary import KIND_OF_WORD, SUBTYPE_WORDS, split_words
from agent.query.calendar import Period
from agent.query.question import Intent, Question
from agent.query.reading import ParseContext, Parsed
from agent.understanding.checks import UnclearSentence
from agent.understanding.draft import MAX_SENTENCE_CHARS, list_places, object_schema, quote
from agent.understanding.service import MIN_CAPABLE_PARAMETERS, TIME_LIMIT_S, run_with_time_limit
from vlm_engine import ModelError

log = logging.getLogger(__name__)

MAX_STEPS = 4
MAX_REFUSED_STEPS = 2
MAX_LISTED_EVENTS = 10
MAX_REPLY_TOKENS = 128

_LINKING_WORD = re.compile(
    r"\b(?:back|again|return\w*|same|after\w*|before|since|later|then|follow\w*)\b", re.I
)
_INTENTS = (Intent.LIST, Intent.COUNT, Intent.WHETHER, Intent.FIRST, Intent.LAST, Intent.HOW_LONG)
_DAYS = ("yesterday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_NEGATIONS = frozenset({"no", "not", "never", "nobody", "except", "without", "didnt", "hasnt", "wasnt"})
_EVENT_KEYS = ("like", "after", "before")

_INSTRUCTIONS = """\
Split a question about security footage into simple steps. Write only the next step, as JSON.
question: one simple question in plain English about people, vehicles or animals, with a place and a time \
only if the owner gave them. Leave it empty if the question cannot be answered in this way.
like: the id of an event from an earlier result, to find only what looks like it.
after, before: the id of an event from an earlier result, to look only after it or only before it.
is_last: whether this step's result answers the owner's question.

Question: "was the cyclist from Friday here again?"
{"question": "show bicycles on Friday", "is_last": false}
Result: [{"id": 7, "camera": "Yard", "at": "Fri 2026-05-01 09:12"}]
{"question": "show bicycles", "like": 7, "after": 7, "is_last": true}

Question: "how many people came after the truck left this morning?"
{"question": "when was the last truck this morning", "is_last": false}
Result: [{"id": 31, "camera": "Porch", "at": "Mon 2026-05-04 08:40"}]
{"question": "how many people today", "after": 31, "is_last": true}

"""


class _Step(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    question: Annotated[str, StringConstraints(strip_whitespace=True, max_length=MAX_SENTENCE_CHARS)]
    like: StrictInt | None = None
    after: StrictInt | None = None
    before: StrictInt | None = None
    is_last: bool

    def __str__(self) -> str:
        links = (
            f", {key} #{event_id}" for key in _EVENT_KEYS if (event_id := getattr(self, key)) is not None
        )
        return f'"{self.question}"{"".join(links)}'


class _StepRefused(Exception):
    """A step cannot be run. The message is for the model."""


@dataclass(frozen=True, slots=True)
class _StepResult:
    step: _Step
    question: Question
    answer: Answer


def may_need_steps(text: str, parsed: Parsed, context: ParseContext) -> bool:
    """Whether an unclear sentence seems to be a question that relates one event to another."""
    return (
        parsed.status == "unclear"
        and isinstance(parsed.form, Question | None)
        and bool(_LINKING_WORD.search(text))
        and not UnclearSentence(text, parsed, partial(parse, context=context)).is_nonsense
    )


@dataclass
class StepLoop:
    """Answers one question. `answer` answers one step."""

    ctx: AppContext
    context: ParseContext
    inference: InferenceClient
    answer: Callable[[Question], Answer]
    _results: list[_StepResult] = field(default_factory=list, init=False)

    def run(self, text: str) -> Answer | None:
        """Returns the last step's answer, with the steps in its notes, or None if the model finds no way."""
        prompt = f"{_INSTRUCTIONS}Places: {quote(list_places(self.context.names))}\nQuestion: {quote(text)}"
        num_refused = 0
        while len(self._results) < MAX_STEPS and num_refused <= MAX_REFUSED_STEPS:
            if (reply := self._ask_model(prompt)) is None:
                return None
            try:
                if not (step := _read_step(reply)).question:
                    return None
                question = self._question(step)
            except _StepRefused as error:
                log.info("A model's step was refused: %s", error)
                prompt, num_refused = f"{prompt}\nYour step was refused, because {error}.", num_refused + 1
                continue
            answer = self.answer(question)
            self._results.append(_StepResult(step, question, answer))
            if answer.window is None:
                return None
            if not (step.is_last or answer.evidence):
                return self._with_steps("It stopped there, because that step found nothing.")
            if step.is_last:
                return self._with_steps() if self._covers(text) else None
            prompt += f"\n{quote(step.model_dump(exclude_none=True))}\nResult: {self._list_events(answer)}"
        return None

    def _ask_model(self, prompt: str) -> str | None:
        properties: dict[str, object] = {"question": {"type": "string", "maxLength": MAX_SENTENCE_CHARS}}
        if event_ids := self._event_ids():
            properties |= {key: {"type": "integer", "enum": event_ids} for key in _EVENT_KEYS}
        schema = object_schema(properties | {"is_last": {"type": "boolean"}}, ["question", "is_last"])
        request = GenerateJson(
            prompt, schema, MAX_REPLY_TOKENS, MIN_CAPABLE_PARAMETERS, priority=Priority.INTERACTIVE
        )
        try:
            return run_with_time_limit(lambda: self.inference.submit(request), TIME_LIMIT_S)
        except (ModelError, TimeoutError) as error:
            log.warning("A model could not split a question into steps: %r", error)
            return None

    def _event_ids(self) -> list[int]:
        listed = (each for result in self._results for each in result.answer.evidence[:MAX_LISTED_EVENTS])
        return sorted({each.event_id for each in listed})

    def _list_events(self, answer: Answer) -> str:
        times = (
            (each, each.at.astimezone(self.context.zone)) for each in answer.evidence[:MAX_LISTED_EVENTS]
        )
        return quote(
            [{"id": e.event_id, "camera": e.camera, "at": f"{at:%a %Y-%m-%d %H:%M}"} for e, at in times]
        )

    def _question(self, step: _Step) -> Question:
        """Makes a step's question, or refuses the step. A remote model may have ignored the schema."""
        linked = {step.like, step.after, step.before} - {None}
        if not linked <= set(self._event_ids()):
            raise _StepRefused("it names an event that no result listed")
        if step.is_last and not linked:
            raise _StepRefused(
                "the last step must use like, after or before with an event of an earlier step"
            )
        parsed = parse(step.question, self.context, "question") if step.question.isprintable() else None
        if not (parsed and parsed.status == "understood" and isinstance(question := parsed.form, Question)):
            raise _StepRefused("its question was not understood; use fewer and plainer words")
        if question.intent not in _INTENTS or question.event_ids or question.export:
            raise _StepRefused("its question must only find or count events")
        if step.like is not None:
            question = question.changed(intent=Intent.SIMILAR, event_ids=[step.like], condition="", per=None)
        if step.after is None and step.before is None:
            return question
        return question.changed(periods=self._narrow(question.periods or (Period(),), step))

    def _narrow(self, periods: Sequence[Period], step: _Step) -> list[Period]:
        with self.ctx.database.read() as session:
            after = None if step.after is None else event_row(session, step.after).end_at
            before = None if step.before is None else event_row(session, step.before).start_at
        narrowed = []
        for period in periods:
            start = max(filter(None, (period.start, after)), default=None)
            end = min(filter(None, (period.end, before)), default=None)
            if not (start and end and end <= start):
                narrowed.append(Period(start=start, end=end))
        if not narrowed:
            raise _StepRefused("its time is not after or before that event")
        return narrowed

    def _covers(self, text: str) -> bool:
        """Whether the steps keep every kind of object, place, day, number and negation of the question."""
        asked, steps = split_words(text), split_words(" ".join(each.step.question for each in self._results))
        labels = {label for each in self._results for label in each.question.labels}
        kinds = (KIND_OF_WORD.get(word) or SUBTYPE_WORDS.get(word, ("", None))[1] for word in asked)
        places = (split_words(name) for name in self.context.names)
        needed = {word for place in places if set(place) <= set(asked) for word in place}
        needed |= {word for word in asked if word.isdigit() or word in _DAYS}
        return (
            all(kind.labels & labels for kind in kinds if kind)
            and needed <= set(steps)
            and _NEGATIONS.isdisjoint(asked) == _NEGATIONS.isdisjoint(steps)
        )

    def _with_steps(self, *remarks: str) -> Answer:
        *earlier, last = self._results
        notes = [
            "A model split that question into steps.",
            *(f"Step {n}, {each.step}: {each.answer.headline}" for n, each in enumerate(earlier, 1)),
            f"The answer above is that of step {len(self._results)}, {last.step}.",
            *remarks,
        ]
        return last.answer.with_notes(notes)


def _read_step(reply: str) -> _Step:
    try:
        return _Step.model_validate_json(reply)
    except ValidationError as error:
        raise _StepRefused("it was not JSON with the keys that are described above") from error
