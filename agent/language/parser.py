"""The one parser for questions, rules and searches. It uses no database and no model.

`tagger` gives every word a tag. `questions` or `rules` then fills in a form from the tags. If a word is left
that is neither used nor filler, the sentence is unclear, and the owner is offered the nearest readings.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

from pydantic import ValidationError

from agent.language.choices import choices_for_anyone, choices_for_name, choices_for_words
from agent.language.places import NameIndex
from agent.language.questions import NOT_UNDERSTOOD, QuestionReader
from agent.language.rule_requests import is_rule_request
from agent.language.rules import RuleReader
from agent.language.senses import settle_senses
from agent.language.sentence import FILLER, SMALL, NotUnderstood, Sentence, Tag, Token, Unsupported
from agent.language.tagger import tag_sentence
from agent.query.calendar import TimeError
from agent.query.filter import MAX_TEXT_CHARS, Filter
from agent.query.question import ConversationState, Question
from agent.query.reading import Choice, Form, ParseContext, Parsed
from agent.query.rule import Rule
from common.text import as_sentence, format_list

Expect = Literal["question", "rule", "either"]

MAX_WORDS = 150
MAX_QUOTED_CHARS = 40
MAX_CHOICES, MAX_TRIES = 4, 8
MAX_WORDS_ASKED_BACK = 3
"""With more unknown words than this, no reading is near."""
_REFUSALS = {
    "order": "Gatepost takes no orders in words, other than rules. Use the dashboard or a command.",
    "why": "I can say what was seen, but not why, or what anyone meant by it.",
    "future": "I know only what the cameras have seen.",
}
_ALSO_ORDERS = ("open", "close", "shut", "lock", "phone", "record", "play")


def parse(
    text: str,
    context: ParseContext,
    expect: Expect = "either",
    state: ConversationState | None = None,
    about: int | None = None,
) -> Parsed:
    """Reads a sentence. `state` is that of the previous turn, and `about` the event that it is about."""
    if len(text) > MAX_TEXT_CHARS:
        return Parsed("unclear", message=f"That is too long. The limit is {MAX_TEXT_CHARS:,} characters.")
    parser = _Parser(context, "question" if about is not None else expect, state, about)
    attempt = parser.read(text)
    tried = islice(attempt.rewordings, MAX_TRIES)
    understood = (each for each in tried if parser.read(each.text).parsed.status == "understood")
    return replace(attempt.parsed, choices=tuple(islice(understood, MAX_CHOICES)))


@dataclass(frozen=True, slots=True)
class _Attempt:
    parsed: Parsed
    rewordings: Iterable[Choice] = ()
    """Sentences to offer instead, if they are understood."""


class _Parser:
    def __init__(
        self, context: ParseContext, expect: Expect, state: ConversationState | None, about: int | None
    ) -> None:
        self._context, self._expect, self._state, self._about = context, expect, state, about
        self._index = NameIndex(context.names)

    def read(self, text: str) -> _Attempt:
        sentence = Sentence([])
        try:
            sentence = tag_sentence(text, self._index)
            if len(sentence.tokens) > MAX_WORDS:
                return _Attempt(Parsed("unclear", message="That is too long to be one question or rule."))
            settle_senses(sentence)
            if refused := _refusal(sentence, is_rule=self._is_rule(sentence)):
                return _Attempt(refused)
            form = self._form(sentence)
        except NotUnderstood as error:
            return self._without_form(text, sentence, error)
        except TimeError as error:
            return self._without_form(text, sentence, NotUnderstood(as_sentence(str(error))))
        except ValidationError as error:
            return self._without_form(text, sentence, NotUnderstood(_describe(error)))
        return self._with_form(text, sentence, form)

    def _is_rule(self, sentence: Sentence) -> bool:
        return self._expect == "rule" or (self._expect == "either" and is_rule_request(sentence))

    def _form(self, sentence: Sentence) -> Form:
        is_one_word = len(sentence.tokens) > 2 and len({each.text for each in sentence.tokens}) == 1
        if is_one_word or all(each.tag in SMALL | {Tag.COMMA} for each in sentence.tokens):
            raise NotUnderstood(NOT_UNDERSTOOD)
        if self._is_rule(sentence):
            return RuleReader(sentence, self._context, self._index).read()
        return QuestionReader(self._context, self._index, self._state).read(sentence, self._about)

    def _with_form(self, text: str, sentence: Sentence, form: Form) -> _Attempt:
        """Accepts a form, unless it needs to know who is who or has left words unused."""
        unused = sentence.unused()
        if names := self._unrecognisable(form):
            return _cannot_recognise(text, sentence, names, None if unused else form)
        if unused:
            return self._with_words_left(text, sentence, unused, form)
        return _Attempt(Parsed("understood", form, notes=_notes(sentence)))

    def _without_form(self, text: str, sentence: Sentence, problem: NotUnderstood) -> _Attempt:
        """Says why there is no form. An unknown word is named first, since it may have caused the problem."""
        people = (each for each in sentence.tokens if each.tag in (Tag.ROLE, Tag.UNFAMILIAR))
        if names := [each.text for each in people if each.is_used]:
            return _cannot_recognise(text, sentence, names, None)
        if isinstance(problem, Unsupported):
            return _Attempt(Parsed("unsupported", message=str(problem)))
        unknown = sentence.find(Tag.UNKNOWN) + [each for each in problem.tokens if each.tag is Tag.UNKNOWN]
        if unknown:
            return self._with_words_left(text, sentence, unknown, None)
        parsed = Parsed("unclear", message=str(problem), notes=_notes(sentence))
        return _Attempt(parsed, choices_for_name(text, problem, self._context.names))

    def _with_words_left(
        self, text: str, sentence: Sentence, left: list[Token], form: Form | None
    ) -> _Attempt:
        """Names the unknown words, or if there are none, the known words that the form has no place for."""
        unknown = [each for each in left if each.tag is Tag.UNKNOWN]
        named = unknown or left
        words = tuple(dict.fromkeys(each.text for each in named))
        listed = _quote(words)
        message = f"I did not understand {listed}." if unknown else f"I could not fit {listed} into that."
        parsed = Parsed("unclear", form, message, words, notes=_notes(sentence))
        is_rest_filler = all(each.tag in FILLER or each in named for each in sentence.tokens)
        if len(words) > MAX_WORDS_ASKED_BACK or is_rest_filler:
            return _Attempt(parsed)
        return _Attempt(parsed, choices_for_words(text, words, self._index.words))

    def _unrecognisable(self, form: Form) -> list[str]:
        """Returns the names in a form that cannot be picked out. A question can use a named object."""
        known = self._context.names.things if isinstance(form, Question) else ()
        names = [name for name in form.names if name not in known] + list(form.except_names)
        if isinstance(form, Question) and isinstance(form.versus, Filter):
            names += [*form.versus.names, *form.versus.except_names]
        return list(dict.fromkeys(names))


def _refusal(sentence: Sentence, *, is_rule: bool) -> Parsed | None:
    """Refuses a sentence that needs what Gatepost does not have, whatever else it says."""
    if heard := sentence.find(Tag.SOUND):
        sounds = list(dict.fromkeys(each.value for each in heard if each.value != "any"))
        form = (Rule if is_rule else Question).model_validate({"sounds": sounds})
        return Parsed("unsupported", form, "Gatepost has only pictures, and does not listen for sounds.")
    if sentence.has(Tag.PLATE):
        return Parsed("unsupported", message="Gatepost does not read number plates.")
    if _is_order(sentence) and not sentence.has(Tag.DESTINATION):
        return Parsed("unsupported", message=_REFUSALS["order"])
    if (refused := sentence.find(Tag.REFUSED, "why", "future")) and not sentence.has(Tag.CAMERA):
        return Parsed("unsupported", message=_REFUSALS[refused[0].value])
    if not is_rule and _asks_what_will_happen(sentence):
        return Parsed("unsupported", message=_REFUSALS["future"])
    return None


def _is_order(sentence: Sentence) -> bool:
    """Whether it is as "delete the clips", "can you open the gate" or "remind me to lock up"."""
    polite = [Tag.AUXILIARY] if sentence.says("you") else []
    first = sentence.first([Tag.FILLER, Tag.COMMA, *polite])
    after = sentence.after(first)
    if first.tag is Tag.STOP or first.is_a(Tag.REFUSED, "order"):
        return True
    if first.text in _ALSO_ORDERS:
        return after.tag is Tag.ARTICLE and not sentence.has(Tag.ASK)
    return first.text == "remind me" and after.text == "to"


def _asks_what_will_happen(sentence: Sentence) -> bool:
    """Whether it is as "when will the van come", and not as "will you show me the van"."""
    return sentence.first([Tag.FILLER, Tag.WHEN, Tag.ASK]).text == "will" and not sentence.says("you")


def _cannot_recognise(text: str, sentence: Sentence, names: Sequence[str], form: Form | None) -> _Attempt:
    whom = format_list([f'"{name}"' for name in names], "or")
    message = f"Gatepost cannot tell who is who, or whose, so it cannot pick out {whom}."
    parsed = Parsed("unsupported", form, message, notes=_notes(sentence))
    return _Attempt(parsed, choices_for_anyone(text, sentence))


def _notes(sentence: Sentence) -> tuple[str, ...]:
    return tuple(dict.fromkeys(sentence.notes))


def _quote(words: Sequence[str]) -> str:
    quoted = [f'"{each[:MAX_QUOTED_CHARS]}"' for each in words[:MAX_WORDS_ASKED_BACK]]
    return format_list([*quoted, "more"] if len(words) > len(quoted) else quoted)


def _describe(error: ValidationError) -> str:
    first = error.errors()[0]
    message = as_sentence(first["msg"].removeprefix("Value error, "))
    return f"An amount in that is out of range. {message}" if first["loc"] else message
