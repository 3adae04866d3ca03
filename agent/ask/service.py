"""Answers a sentence or a form, in a conversation or alone, and saves a rule that the owner confirms."""

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial

from agent.alerts.rules import RuleService
from agent.ask.answerer import Answerer, AskProgress
from agent.ask.conversations import ConversationService
from agent.ask.fields import describe_question, unknown_names
from agent.ask.schemas import Answer, ProposedRule, Turn, plain_answer
from agent.ask.steps import StepLoop, may_need_steps
from agent.context import AppContext
from agent.errors import BadInput
from agent.inference.requests import InferenceClient
from agent.language.vocabulary import split_words
from agent.query.question import ConversationState, EventRef, Intent, Question
from agent.query.reading import ParseContext, Parsed, summarise
from agent.understanding.service import understand
from common.text import as_sentence, format_list

WHAT_CAN_BE_ASKED = (
    'You can ask such things as "what happened last night", "how many people came on Tuesday", '
    '"was there a white van" or "was the porch camera down this week".'
)
PROPOSAL_TTL = timedelta(minutes=15)
"""How long a proposed rule can still be confirmed."""
_YES = re.compile(
    r"(?:yes|yep|yeah|y|ok|okay|confirm|do it|go ahead|save it|add it)(?: please| do it| thanks)?"
)
_NO = re.compile(r"no|nope|n|cancel|never mind|no thanks")
_PICK = re.compile(r"(?:the |number |option )?(\w+)(?: one)?(?: please)?")
_POSITIONS = {
    word: index
    for index, words in enumerate(
        ("1 one first 1st", "2 two second 2nd", "3 three third 3rd", "4 four fourth 4th", "5 five fifth 5th")
    )
    for word in words.split()
}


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
        self,
        ctx: AppContext,
        inference: InferenceClient,
        answerer: Answerer,
        conversations: ConversationService,
        rules: RuleService,
    ) -> None:
        self._ctx, self._inference, self._answerer = ctx, inference, answerer
        self._conversations, self._rules = conversations, rules

    def ask(
        self, asked: str | Question, now: datetime, conversation: str | None, options: AskOptions
    ) -> Answer:
        """Answers a sentence or a form. If it is part of a conversation, the turn is stored."""
        last, state = None, None
        if conversation is not None:
            self._ctx.database.require_writer()
            last, state = self._conversations.resume(conversation)
        context = self._answerer.context(now)
        if isinstance(asked, Question):
            if options.about is not None and not asked.event_ids:
                asked = asked.changed(event_ids=[options.about])
            answer = self._answer(Parsed("understood", asked, source="form"), context, options)
            text = "; ".join(map(str, answer.parts))
        else:
            text = _picked_choice(asked, last) or asked
            answer = self._confirm_rule(text, last, options) or self._answer_sentence(
                text, context, state, options, can_reply=conversation is not None
            )
        if conversation is None:
            return answer
        return self._conversations.add(conversation, text, answer, _next_state(answer, state))

    def _answer_sentence(
        self,
        text: str,
        context: ParseContext,
        state: ConversationState | None,
        options: AskOptions,
        *,
        can_reply: bool,
    ) -> Answer:
        about = options.about
        parsed = understand(
            text, context, self._inference, "either" if about is None else "question", state, about
        )
        form = parsed.form
        try:
            if form is not None and not isinstance(form, Question):
                if not options.may_add_rules:
                    parsed = Parsed("unsupported", form, "Only an admin can add a rule or a schedule.")
                elif parsed.status == "understood":
                    return self._propose_rule(text, parsed, context, can_reply=can_reply)
            elif form is not None and (
                parsed.status == "understood" or _is_about_someone(parsed, form, context)
            ):
                return self._answer(parsed, context, options)
            elif about is None and may_need_steps(text, parsed, context):
                answer_step = partial(
                    self._answerer.answer, context=context, source="model", on_progress=options.on_progress
                )
                if answer := StepLoop(self._ctx, context, self._inference, answer_step).run(text):
                    return answer
        except BadInput as error:
            parsed = replace(parsed, status="unsupported", message=as_sentence(str(error)))
        return _decline(parsed, context, can_reply=can_reply)

    def _answer(self, parsed: Parsed, context: ParseContext, options: AskOptions) -> Answer:
        assert isinstance(parsed.form, Question)
        answer = self._answerer.answer(
            parsed.form,
            context,
            source=parsed.source,
            wants_chart=options.wants_chart,
            on_progress=options.on_progress,
        )
        return answer.with_notes(parsed.notes)

    def _propose_rule(self, text: str, parsed: Parsed, context: ParseContext, *, can_reply: bool) -> Answer:
        proposal = self._rules.from_parsed(parsed, text, now=context.now)
        if proposal.form is None:
            raise BadInput(proposal.reading.message)
        command = f"gatepost rule add {shlex.quote(proposal.text)}"
        reply = 'Say "yes" to save it.' if can_reply else f"To save it: {command}"
        lines = [*proposal.understood, *proposal.not_understood]
        shown = ProposedRule(text=proposal.text, rule=proposal.rule, schedule=proposal.schedule)
        answer = plain_answer(f"I can add this {proposal.kind}.", lines, "propose").with_replies([reply])
        return answer.model_copy(
            update={"notes": proposal.not_understood, "reading": proposal.reading, "proposal": shown}
        )

    def _confirm_rule(self, text: str, last: Turn | None, options: AskOptions) -> Answer | None:
        """On a yes, saves exactly the form that the last turn showed. Returns None for any other sentence."""
        words = " ".join(split_words(text))
        if not (last and (shown := last.answer.proposal) and (_YES.fullmatch(words) or _NO.fullmatch(words))):
            return None
        form = shown.rule or shown.schedule
        if _NO.fullmatch(words) or form is None:
            answer = plain_answer("Nothing was saved.")
        elif not options.may_add_rules:
            answer = plain_answer("Only an admin can add a rule or a schedule.")
        elif self._ctx.clock() - last.asked_at > PROPOSAL_TTL:
            answer = plain_answer(
                "Nothing was saved, because I proposed that too long ago. Ask for it again."
            )
        else:
            try:
                saved = self._rules.add(form, shown.text)
                outcome = "That already exists," if saved.duplicate else "Saved"
                answer = plain_answer(f"{outcome} as {saved.kind} {saved.id}.", [shown.text], "confirm")
            except BadInput as error:
                answer = plain_answer(f"Nothing was saved. {as_sentence(str(error))}")
        return answer.model_copy(update={"reading": last.answer.reading})


def _is_about_someone(parsed: Parsed, question: Question, context: ParseContext) -> bool:
    """Whether a question is unsupported just because it names someone. It then gets a partial answer."""
    return parsed.status == "unsupported" and bool(unknown_names(question, context.names))


def _decline(parsed: Parsed, context: ParseContext, *, can_reply: bool) -> Answer:
    """Says why a sentence was not answered. If it was unclear, names the words and lists the choices."""
    message = parsed.message or "I did not understand that."
    if unnamed := [f'"{word}"' for word in parsed.unknown_words if word.casefold() not in message.casefold()]:
        message += f" I do not know {format_list(unnamed, 'or')}."
    lines = list(parsed.notes) if parsed.source == "model" else []
    replies = [
        f"{number}. {choice.label}" + ("" if choice.text in choice.label else f": {choice.text}")
        for number, choice in enumerate(parsed.choices, 1)
    ]
    if parsed.choices:
        replies.append(
            "Reply with a number, or ask in other words." if can_reply else "Ask again in one of these ways."
        )
    elif parsed.status == "unclear":
        lines.append(WHAT_CAN_BE_ASKED)
    parts = describe_question(parsed.form, context.zone) if isinstance(parsed.form, Question) else []
    answer = plain_answer(message, lines).with_replies(replies)
    return answer.model_copy(update={"reading": summarise(parsed, context), "parts": parts})


def _picked_choice(text: str, last: Turn | None) -> str | None:
    """Returns the sentence that "1" or "the first" picks from the choices of the last turn."""
    if not (last and (choices := last.answer.reading.choices)):
        return None
    words = " ".join(split_words(text))
    if len(choices) == 1 and _YES.fullmatch(words):
        return choices[0].text
    word = match[1] if (match := _PICK.fullmatch(words)) else ""
    index = len(choices) - 1 if word == "last" else _POSITIONS.get(word, len(choices))
    return choices[index].text if index < len(choices) else None


def _next_state(answer: Answer, before: ConversationState | None) -> ConversationState | None:
    """Returns what the next question in the conversation can refer to, or None if that has not changed."""
    question = answer.reading.question
    if not (question and answer.window):
        return None
    shown = tuple(
        EventRef(event_id=each.event_id, camera=each.camera, start=each.at) for each in answer.evidence
    )
    if before and question.event_ids:
        # A question about one event keeps the previous question and list, so "and the third one?" works.
        if question.intent is Intent.SIMILAR:
            return before.model_copy(update={"listed": shown})
        return before.model_copy(update={"focus": shown or before.focus, "is_cut": False})
    if (
        before
        and question.intent is Intent.NOW
        and not question.prompt
        and question.condition == before.question.condition != ""
    ):
        return before
    sure = tuple(each for each, seen in zip(shown, answer.evidence, strict=True) if seen.status != "possible")
    return ConversationState(
        question=question.changed(event_ids=()),
        listed=shown,
        focus=sure or shown,
        is_cut=len(answer.event_ids) > len(shown),
    )
