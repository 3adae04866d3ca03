"""The one parser for questions, rules and searches. It uses no database and no model.

`tagger` gives every word a tag. `questions` or `rules` then fills in a form from the tags. If a word is left
that is neither used nor filler, the sentence is unclear, and the owner is offered the nearest readings.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Literal

from pydantic import ValidationError

from agent.language.destinations import UnknownDestination
from agent.language.places import NameIndex
from agent.language.questions import NOT_UNDERSTOOD, QuestionReader
from agent.language.rules import RuleReader, is_rule_request
from agent.language.selection import UnknownPlace
from agent.language.senses import settle_senses
from agent.language.sentence import (
    FILLER,
    SMALL,
    NotUnderstood,
    Sentence,
    Tag,
    Unsupported,
)
from agent.language.tagger import spelling_corrector, tag_sentence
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
    parsed, rewordings = parser.read(text)
    understood = (
        each for each in islice(rewordings, MAX_TRIES) if parser.read(each.text)[0].status == "understood"
    )
    return replace(parsed, choices=tuple(islice(understood, MAX_CHOICES)))


class _Parser:
    def __init__(
        self, context: ParseContext, expect: Expect, state: ConversationState | None, about: int | None
    ) -> None:
        self._context, self._expect, self._state, self._about = context, expect, state, about
        self._index = NameIndex(context.names)

    def read(self, text: str) -> tuple[Parsed, Iterator[Choice]]:
        """Returns the reading, and rewordings to offer if they are understood."""
        sentence, form, problem = Sentence([]), None, None
        try:
            sentence = tag_sentence(text, self._index)
            if len(sentence.tokens) > MAX_WORDS:
                return Parsed("unclear", message="That is too long to be one question or rule."), iter(())
            settle_senses(sentence)
            if refused := self._refusal(sentence):
                return refused, iter(())
            form = self._form(sentence)
        except NotUnderstood as error:
            problem = error
        except TimeError as error:
            problem = NotUnderstood(as_sentence(str(error)))
        except ValidationError as error:
            problem = NotUnderstood(_describe(error))
        notes = tuple(dict.fromkeys(sentence.notes))
        if names := self._unrecognisable(sentence, form):
            whom = format_list([f'"{name}"' for name in names], "or")
            message = f"Gatepost cannot tell who is who, or whose, so it cannot pick out {whom}."
            is_whole = not sentence.unused()
            return Parsed("unsupported", form if is_whole else None, message, notes=notes), _for_anyone(
                text, sentence
            )
        if isinstance(problem, Unsupported):
            return Parsed("unsupported", message=str(problem)), iter(())
        left = sentence.unused() if form else sentence.find(Tag.UNKNOWN)
        left += [each for each in (problem.tokens if problem else ()) if each.tag is Tag.UNKNOWN]
        if problem and not left:
            return Parsed("unclear", message=str(problem), notes=notes), self._other_names(text, problem)
        if not left:
            return Parsed("understood", form, notes=notes), iter(())
        left = [each for each in left if each.tag is Tag.UNKNOWN] or left
        words = tuple(dict.fromkeys(each.text for each in left))
        is_nonsense = len(words) > MAX_WORDS_ASKED_BACK or not any(
            each.tag not in FILLER for each in sentence.tokens if each not in left
        )
        listed = format_list(
            [f'"{each[:MAX_QUOTED_CHARS]}"' for each in words[:MAX_WORDS_ASKED_BACK]]
            + ["more"] * (len(words) > MAX_WORDS_ASKED_BACK)
        )
        is_known = all(each.tag is not Tag.UNKNOWN for each in left)
        message = f"I could not fit {listed} into that." if is_known else f"I did not understand {listed}."
        parsed = Parsed("unclear", form, message, words, notes=notes)
        return parsed, iter(()) if is_nonsense else self._rewordings(text, words)

    def _is_rule(self, sentence: Sentence) -> bool:
        return self._expect == "rule" or (self._expect == "either" and is_rule_request(sentence))

    def _form(self, sentence: Sentence) -> Form:
        if not any(each.tag not in SMALL | {Tag.COMMA} for each in sentence.tokens):
            raise NotUnderstood(NOT_UNDERSTOOD)
        if self._is_rule(sentence):
            return RuleReader(sentence, self._context, self._index).read()
        return QuestionReader(self._context, self._index, self._state).read(sentence, self._about)

    def _refusal(self, sentence: Sentence) -> Parsed | None:
        """Refuses a sentence that needs what Gatepost does not have, whatever else it says."""
        form_type = Rule if self._is_rule(sentence) else Question
        if sounds := sentence.find(Tag.SOUND):
            form = form_type.model_validate(
                {"sounds": list(dict.fromkeys(each.value for each in sounds if each.value != "any"))}
            )
            return Parsed("unsupported", form, "Gatepost has only pictures, and does not listen for sounds.")
        if sentence.has(Tag.PLATE):
            return Parsed("unsupported", message="Gatepost does not read number plates.")
        first = sentence.first(
            [Tag.FILLER, Tag.COMMA, Tag.AUXILIARY] if sentence.says("you") else [Tag.FILLER, Tag.COMMA]
        )
        is_order = (
            first.tag is Tag.STOP
            or first.is_a(Tag.REFUSED, "order")
            or (
                first.text in _ALSO_ORDERS
                and sentence.after(first).tag is Tag.ARTICLE
                and not sentence.has(Tag.ASK)
            )
        )
        is_order |= first.text == "remind me" and sentence.after(first).text == "to"
        if is_order and not sentence.has(Tag.DESTINATION):
            return Parsed("unsupported", message=_REFUSALS["order"])
        reasons = [
            each.value for each in sentence.find(Tag.REFUSED, "why", "future") if not sentence.has(Tag.CAMERA)
        ]
        if (
            form_type is Question
            and sentence.first([Tag.FILLER, Tag.WHEN, Tag.ASK]).text == "will"
            and not sentence.says("you")
        ):
            reasons.append("future")
        return Parsed("unsupported", message=_REFUSALS[reasons[0]]) if reasons else None

    def _unrecognisable(self, sentence: Sentence, form: Form | None) -> Sequence[str]:
        """Returns the names in a sentence that cannot be picked out. A question can use a named object."""
        if form is None:
            return [
                each.text
                for each in sentence.tokens
                if each.tag in (Tag.ROLE, Tag.UNFAMILIAR) and each.is_used
            ]
        known = self._context.names.things if isinstance(form, Question) else ()
        names = [name for name in form.names if name not in known] + list(form.except_names)
        if isinstance(form, Question) and isinstance(form.versus, Filter):
            names += [*form.versus.names, *form.versus.except_names]
        return list(dict.fromkeys(names))

    def _rewordings(self, text: str, words: Sequence[str]) -> Iterator[Choice]:
        if len(words) == 1 and words[0].isalpha():
            max_edits = 1 if len(words[0]) < 6 else 2
            for near in spelling_corrector().nearest(words[0], self._index.words, max_edits)[:2]:
                if near != words[0]:
                    yield Choice(label=f'Read "{words[0]}" as "{near}"', text=_replaced(text, words, near))
        listed = format_list([f'"{each}"' for each in words])
        if any(word in spelling_corrector().ranks for each in words for word in each.split()):
            return  # Without a word such as "after" or "missing", it would be a different sentence.
        quoted = re.sub(r'" "', " ", _replaced(text, words, r'"\g<0>"'))
        yield Choice(label=f"Let the model look for {listed} in the pictures", text=quoted)
        yield Choice(label=f"Leave out {listed}", text=_replaced(text, words, ""))

    def _other_names(self, text: str, problem: NotUnderstood) -> Iterator[Choice]:
        words, names = [each.text for each in problem.tokens], self._context.names
        if isinstance(problem, UnknownDestination):
            yield Choice(
                label="Tell every destination",
                text=_replaced(text, [f"(?:(?:on|via|by) )?(?:(?:my|the|our) )?{words[0]}"], ""),
            )
            for name in names.destinations:
                yield Choice(label=f"Tell {name}", text=_replaced(text, words, name.replace("\\", "")))
        if isinstance(problem, UnknownPlace):
            if words:
                yield Choice(
                    label="Use every camera",
                    text=_replaced(text, [f"(?:(?:my|the|our) )?{words[0]}(?: camera)?"], "any camera"),
                )
            for name in names.cameras:
                reworded = (
                    _replaced(text, words, name.replace("\\", ""))
                    if words
                    else f"{text.rstrip('.?! ')}, on the {name} camera"
                )
                yield Choice(label=f"Use {name}", text=reworded)


def _replaced(text: str, phrases: Sequence[str], replacement: str) -> str:
    pattern = "|".join(each.replace(" ", r"\W+") for each in phrases)
    return " ".join(re.sub(rf"\b(?:{pattern})\b", replacement, text, flags=re.IGNORECASE).split())


def _for_anyone(text: str, sentence: Sentence) -> Iterator[Choice]:
    """Offers a sentence about someone in particular as one about anyone."""
    roles = [each for each in sentence.tokens if each.tag in (Tag.ROLE, Tag.THING)]
    if any(each.is_excepted for each in sentence.tokens):
        marker = next((each for each in sentence.tokens if each.tag in (Tag.EXCEPT, Tag.BUT, Tag.NOT)), None)
        last = [each for each in sentence.tokens if each.is_excepted][-1]
        if marker:
            yield Choice(
                label="Leave out the exception", text=_replaced(text, [f"{marker.text}.*?{last.text}"], "")
            )
    elif roles:
        yield Choice(
            label="Use anyone instead",
            text=_replaced(text, [f"(?:(?:my|the|our|an?) )?{each.text}" for each in roles], "anyone"),
        )
    else:
        yield Choice(
            label="Use any of that kind instead", text=_replaced(text, ["my", "our", "unknown"], "any")
        )


def _describe(error: ValidationError) -> str:
    first = error.errors()[0]
    message = first["msg"].removeprefix("Value error, ")
    return (
        f"An amount in that is out of range. {as_sentence(message)}" if first["loc"] else as_sentence(message)
    )
