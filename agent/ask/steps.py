"""Answers a question of several steps, such as "did the van from Tuesday come back?", with a capable model.

The model only chooses the next simple question, which the parser reads and code answers. It sees the ids,
cameras and times of the events found, and never a description or an image. It writes no part of the answer.
"""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, StrictInt, StringConstraints, ValidationError

from agent.ask.schemas import Answer, plain_answer
from agent.context import AppContext
from agent.db.events import event_row
from agent.inference.requests import GenerateJson, InferenceClient, Priority
from agent.language.parser import parse
from agent.language.vocabulary import KIND_OF_WORD, SUBTYPE_WORDS, split_words
from agent.query.calendar import Period
from agent.query.question import Intent, Question
from agent.query.reading import ParseContext, Parsed, Reading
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

_Relation = Literal["same_again", "same_earlier", "after", "before"]
_RELATIONS: dict[_Relation, str] = {
    "same_again": "like #{} and after it",
    "same_earlier": "like #{} and before it",
    "after": "after #{}",
    "before": "before #{}",
}

_INSTRUCTIONS = """\
The owner's question about security footage refers to one event, and asks about others. Write only the next \
step, as JSON. The first step finds the event that is referred to. Each later step starts from an \
event in a result.
event: the id of that event.
relation: same_again or same_earlier to find the same thing at another time, or else after or before.
question: one simple question in plain English. Leave it empty if there is no way to answer.
is_last: whether this step answers the owner's question.

Question: "was the cyclist from Friday here again?"
{"question": "show bicycles on Friday"}
Result: [{"id": 7, "camera": "Yard", "at": "Fri 2026-05-01 09:12"}]
{"event": 7, "relation": "same_again", "question": "show bicycles", "is_last": true}

Question: "how many people came after the truck left this morning?"
{"question": "when was the last truck this morning"}
Result: [{"id": 31, "camera": "Porch", "at": "Mon 2026-05-04 08:40"}]
{"event": 31, "relation": "after", "question": "how many people", "is_last": true}

Question: "any dogs in the yard before the bus stopped at the gate on Sunday?"
{"question": "show buses at the gate on Sunday"}
Result: [{"id": 12, "camera": "Gate", "at": "Sun 2026-05-03 17:05"}]
{"event": 12, "relation": "before", "question": "any dogs in the yard on Sunday", "is_last": true}

"""


class _Step(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    event: StrictInt | None = None
    relation: _Relation | None = None
    question: Annotated[str, StringConstraints(strip_whitespace=True, max_length=MAX_SENTENCE_CHARS)]
    is_last: bool = False

    def __str__(self) -> str:
        link = f", {_RELATIONS[self.relation].format(self.event)}" if self.relation else ""
        return f'"{self.question}"{link}'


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
            if step.is_last:
                return self._final_answer() if self._covers(text) else None
            if not answer.evidence:
                return self._unfinished_answer()
            prompt += (
                f"\n{quote(step.model_dump(exclude_defaults=True))}\nResult: {self._list_events(answer)}"
            )
        return None

    def _ask_model(self, prompt: str) -> str | None:
        properties: dict[str, object] = {"question": {"type": "string", "maxLength": MAX_SENTENCE_CHARS}}
        if self._results:
            properties = {
                "event": {"type": "integer", "enum": self._event_ids()},
                "relation": {"type": "string", "enum": list(_RELATIONS)},
                **properties,
                "is_last": {"type": "boolean"},
            }
        schema = object_schema(properties, required=list(properties))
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
        if not self._results and (step.event is not None or step.relation or step.is_last):
            raise _StepRefused("the first step has only a question")
        if self._results and not (step.relation and step.event in self._event_ids()):
            raise _StepRefused("it needs a relation, and an event that a result listed")
        if any(step == each.step for each in self._results):
            raise _StepRefused("it repeats an earlier step")
        parsed = parse(step.question, self.context, "question") if step.question.isprintable() else None
        if not (parsed and parsed.status == "understood" and isinstance(question := parsed.form, Question)):
            raise _StepRefused("its question was not understood; use fewer and plainer words")
        if question.intent not in _INTENTS or question.event_ids or question.export:
            raise _StepRefused("its question must only find or count events")
        if step.event is None:
            return question
        if step.relation in ("same_again", "same_earlier"):
            question = question.changed(intent=Intent.SIMILAR, event_ids=[step.event], condition="", per=None)
        with self.ctx.database.read() as session:
            event = event_row(session, step.event)
            is_later = step.relation in ("same_again", "after")
            limit = Period(start=event.end_at) if is_later else Period(end=event.start_at)
        if not (periods := list(_overlaps(question.periods or (Period(),), limit))):
            raise _StepRefused("the time in its question does not fit its relation")
        return question.changed(periods=periods)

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

    def _final_answer(self) -> Answer:
        last = self._results[-1]
        ending = f"Step {len(self._results)}, {last.step}, is answered above."
        return last.answer.with_notes(
            ["A model split that question into steps.", *self._describe_steps()[:-1], ending]
        )

    def _unfinished_answer(self) -> Answer:
        """The model may have looked for the wrong thing, so finding nothing does not answer the question."""
        headline = "I cannot say. A model split that question into steps, and one of them found nothing."
        last = self._results[-1].answer
        answer = plain_answer(headline, [*self._describe_steps(), *filter(None, [last.gap_summary])])
        return answer.model_copy(
            update={"reading": Reading(status="unclear", source="model", message=headline)}
        )

    def _describe_steps(self) -> list[str]:
        return [f"Step {n}, {each.step}: {each.answer.headline}" for n, each in enumerate(self._results, 1)]


def _overlaps(periods: Sequence[Period], limit: Period) -> Iterator[Period]:
    for period in periods:
        start = max(filter(None, (period.start, limit.start)), default=None)
        end = min(filter(None, (period.end, limit.end)), default=None)
        if not (start and end and end <= start):
            yield Period(start=start, end=end)


def _read_step(reply: str) -> _Step:
    try:
        return _Step.model_validate_json(reply)
    except ValidationError as error:
        raise _StepRefused("it was not JSON with the keys that are described above") from error
