"""A digest's opening sentence, from a capable model, if every claim in it agrees with the figures."""

import json
import logging
import re
from collections.abc import Mapping

from agent.ask.times.names import NUMBERS
from agent.jobs.executor import Executor, Priority
from agent.vocabulary import KIND_OF_LABEL, KIND_OF_WORD, split_words
from camera.labels import Label
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

_SCHEMA = {
    "type": "object",
    "properties": {"sentence": {"type": "string", "maxLength": 160}},
    "required": ["sentence"],
}
_PLAIN = re.compile(
    "a|an|and|the|was|were|it|there|with|by|came|come|seen|saw|passed|visited|spotted|recorded|detected|cameras?|"
    "in|all|total|than|usual|normal|as|plus|your|our|day|period|time|activity|overall|had|we|which|is|of"
)
_MORE, _FEWER = ("busy", "busier", "more"), ("quiet", "quieter", "fewer", "less")


def narrate(
    executor: Executor, tracks: Mapping[Label, int], usual: Mapping[Label, float] | None
) -> str | None:
    seen = ", ".join(KIND_OF_LABEL[label].counted(count) for label, count in tracks.items())
    trend = {1: " That was busier than usual.", -1: " That was quieter than usual.", 0: ""}[
        _trend(tracks, usual)
    ]
    prompt = (
        f'The cameras saw {seen}.{trend} Say that in one short, plain sentence, as JSON: {{"sentence": …}}'
    )
    try:
        reply = executor.fill_in(prompt, _SCHEMA, 80, Priority.SCHEDULED)
        sentence = " ".join(json.loads(reply)["sentence"].split()) if reply else ""
    except (ModelError, ValueError, LookupError, TypeError, AttributeError) as error:
        log.info("A digest goes without the model's sentence: %s", error)
        return None
    return sentence if checks_out(sentence, tracks, usual) else None


def checks_out(sentence: str, tracks: Mapping[Label, int], usual: Mapping[Label, float] | None) -> bool:
    """Each word must be a right count, a thing that was seen, the right trend, or one that claims nothing."""
    words, trend = split_words(sentence.replace(",", "")), _trend(tracks, usual)
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.isdecimal() or word in NUMBERS:
            is_true = following in KIND_OF_WORD and (NUMBERS.get(word) or int(word)) == _count(
                following, tracks
            )
        elif word in KIND_OF_WORD:
            is_true = _count(word, tracks) > 0
        elif word in (*_MORE, *_FEWER):
            is_true = following not in KIND_OF_WORD and trend == (1 if word in _MORE else -1)
        else:
            is_true = bool(_PLAIN.fullmatch(word))
        if not is_true:
            return False
    return bool(words) and bool(re.fullmatch(r"[\w ,.:;]+", sentence))


def _count(word: str, tracks: Mapping[Label, int]) -> int:
    return sum(tracks.get(label, 0) for label in KIND_OF_WORD[word].labels)


def _trend(tracks: Mapping[Label, int], usual: Mapping[Label, float] | None) -> int:
    """Only a difference of two standard deviations is one."""
    now, before = sum(tracks.values()), sum((usual or {}).values())
    return 0 if usual is None or (now - before) ** 2 <= 4 * max(before, 1) else 1 if now > before else -1
