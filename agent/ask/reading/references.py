"""What "he", "it", "the second one" and "event 12" point to."""

import re
from dataclasses import dataclass

from agent.ask.query import Memory, Mention, Unanswerable
from agent.vocabulary import KIND_OF_WORD, one_of

IT = "IT"
"""What stands in for it."""

_ORDINALS = {
    word: place
    for place, name in enumerate(
        ["first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth"]
    )
    for word in (name, f"{place + 1}{name[-2:]}")
} | {"last": -1, "latest": -1}
_NTH = re.compile(
    rf"\b(?:(?:in|of|about|at) )?(?:the )?(?P<nth>{one_of(_ORDINALS)}) (?:one|match|result)\b"
    r"|\bnumber (?P<place>\d\d?)\b"
)
_NUMBERED = re.compile(r"\b(?:(?:in|of|about|at) )?(?:event )+(?:number )?(\d{1,18})\b(?![:./-])")
_PRONOUN = re.compile(
    r"\b(?:he|she|they|him|her|them|his|their|it|(?:that|this|those|the same) "
    rf"(?:ones?|event|{one_of(KIND_OF_WORD)}|man|woman|guy|van)|(?:that|those|this)$)\b"
)
_IMPERSONAL = re.compile(
    r"\bit(?= (?:still )?(?:rain\w*|snow\w*|dark|light|sunny|foggy|windy|wet|busy|busiest|busier"
    r"|quiet\w*|the (?:busi|quiet)est|day\w*|night|go$))"
)


@dataclass(frozen=True, slots=True)
class Reference:
    words: str
    event_ids: tuple[int, ...] = ()
    mentions: tuple[Mention, ...] = ()
    is_made: bool = False
    is_exact: bool = False
    """It names its event, where a pronoun stands for whatever was last asked about."""


def mark_reference(words: str, memory: Memory | None) -> Reference | Unanswerable:
    if match := _NUMBERED.search(words):
        words = _PRONOUN.sub(IT, words.replace(match[0], IT))
        return Reference(words, (int(match[1]),), is_made=True, is_exact=True)
    if (match := re.search(r"\b(?:the )?(next|previous) one\b", words)) and memory and len(memory.focus) == 1:
        ids = [each.event_id for each in memory.listed]
        place = (
            ids.index(memory.focus[0].event_id) + (1 if match[1] == "next" else -1)
            if memory.focus[0].event_id in ids
            else -1
        )
        if not 0 <= place < len(ids):
            return Unanswerable("The last list ends there.")
        words = words.replace(match[0], f"number {place + 1}")
    if match := _NTH.search(words):
        place = _ORDINALS[match["nth"]] if match["nth"] else int(match["place"]) - 1
        if memory is None:
            return _unknown(match[0])
        if not memory.listed or place >= len(memory.listed):
            return Unanswerable(
                f"The last list had only {len(memory.listed)}."
                if memory.listed
                else "There is no list to pick from."
            )
        chosen = memory.listed[place]
        words = _PRONOUN.sub(IT, words.replace(match[0], IT))
        return Reference(words, (chosen.event_id,), (chosen,), is_made=True, is_exact=True)
    if not (match := _PRONOUN.search(_IMPERSONAL.sub("", words))):
        return Reference(words)
    if memory is None:
        return _unknown(match[0])
    return Reference(
        _PRONOUN.sub(IT, words), tuple(each.event_id for each in memory.focus), memory.focus, is_made=True
    )


def _unknown(words: str) -> Unanswerable:
    return Unanswerable(
        f'I do not know what "{words}" points to. Name an event, as in "event 12", or ask within a '
        "conversation."
    )
