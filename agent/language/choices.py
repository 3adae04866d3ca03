"""Rewords a sentence that was not understood. `parse` offers only the rewordings that it understands."""

import re
from collections.abc import Collection, Iterator, Sequence

from agent.language.destinations import UnknownDestination
from agent.language.selection import UnknownPlace
from agent.language.sentence import NotUnderstood, Sentence, Tag
from agent.language.tagger import spelling_corrector
from agent.query.reading import Choice, KnownNames
from common.text import format_list

_DETERMINER = "(?:(?:my|the|our) )?"


def choices_for_words(text: str, words: Sequence[str], own: Collection[str]) -> Iterator[Choice]:
    """Offers to respell, quote or leave out unknown words. `own` are the words of the owner's names."""
    corrector = spelling_corrector()
    if len(words) == 1 and (word := words[0]).isalpha():
        for near in corrector.nearest(word, own, max_edits=1 if len(word) < 6 else 2)[:2]:
            if near != word:
                yield Choice(label=f'Read "{word}" as "{near}"', text=_replaced(text, words, near))
    if any(part in corrector.ranks for each in words for part in each.split()):
        return  # Without a word such as "after" or "missing", it would be a different sentence.
    listed = format_list([f'"{each}"' for each in words])
    quoted = _replaced(text, words, r'"\g<0>"').replace('" "', " ")
    yield Choice(label=f"Let the model look for {listed} in the pictures", text=quoted)
    yield Choice(label=f"Leave out {listed}", text=_replaced(text, words, ""))


def choices_for_name(text: str, problem: NotUnderstood, names: KnownNames) -> Iterator[Choice]:
    """Offers the destinations or cameras that exist, in place of one that is unknown or missing."""
    words = [each.text for each in problem.tokens]
    if isinstance(problem, UnknownDestination):
        addressed = f"(?:(?:on|via|by) )?{_DETERMINER}{words[0]}"
        yield Choice(label="Tell every destination", text=_replaced(text, [addressed], ""))
        for name in names.destinations:
            yield Choice(label=f"Tell {name}", text=_replaced(text, words, name.replace("\\", "")))
    elif isinstance(problem, UnknownPlace) and words:
        place = f"{_DETERMINER}{words[0]}(?: camera)?"
        yield Choice(label="Use every camera", text=_replaced(text, [place], "any camera"))
        for name in names.cameras:
            yield Choice(label=f"Use {name}", text=_replaced(text, words, name.replace("\\", "")))
    elif isinstance(problem, UnknownPlace):
        for name in names.cameras:
            yield Choice(label=f"Use {name}", text=f"{text.rstrip('.?! ')}, on the {name} camera")


def choices_for_anyone(text: str, sentence: Sentence) -> Iterator[Choice]:
    """Offers a sentence about someone in particular as one about anyone."""
    roles = [each for each in sentence.tokens if each.tag in (Tag.ROLE, Tag.THING)]
    if excepted := [each for each in sentence.tokens if each.is_excepted]:
        if markers := [each for each in sentence.tokens if each.tag in (Tag.EXCEPT, Tag.BUT, Tag.NOT)]:
            exception = f"{markers[0].text}.*?{excepted[-1].text}"
            yield Choice(label="Leave out the exception", text=_replaced(text, [exception], ""))
    elif roles:
        patterns = [f"(?:(?:my|the|our|an?) )?{each.text}" for each in roles]
        yield Choice(label="Use anyone instead", text=_replaced(text, patterns, "anyone"))
    else:
        reworded = _replaced(text, ["my", "our", "unknown"], "any")
        yield Choice(label="Use any of that kind instead", text=reworded)


def _replaced(text: str, patterns: Sequence[str], replacement: str) -> str:
    """Replaces whole words that match any of the patterns, in which a space also matches punctuation."""
    pattern = "|".join(each.replace(" ", r"\W+") for each in patterns)
    return " ".join(re.sub(rf"\b(?:{pattern})\b", replacement, text, flags=re.IGNORECASE).split())
