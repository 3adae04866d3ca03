"""Words a closed question, and reads its answer from a server's logprobs, or failing those from its words."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase

from vlm_engine.answering.thinking import MARKERS
from vlm_engine.generation import Choice, Generation, Question, TokenScore
from vlm_engine.remote.failures import Failure

MAX_TOKENS = 8
"""Enough for "**Answer:** B"."""
NUM_RIVALS = 5
"""Some hosted models allow no more."""
LEAST_COVERAGE = 0.2
"""With less, the odds between the options are noise, and could dismiss an alert."""
NO_CHOICE = "it chose none of the answers"
STATED = 0.9
"""The probability given to an answer that comes only as a word."""
_NO_SOMETHING = re.compile(r"\W*(?:answer\W*)?no +(?!(?:there|it|he|she|they)\b)\w", re.IGNORECASE)
"""Such as "No image was provided", which must not dismiss an alert."""


@dataclass(frozen=True)
class RemoteChoice(Choice):
    model: str = ""
    is_graded: bool = True
    """False if it was read from the words alone, so that its probabilities are nominal."""


def word(question: Question) -> str:
    """As the built-in engine does, but for the start of the answer, which few servers let a client write."""
    if not question.options:
        return f"{question.text}\nGive a very brief answer."
    listed = "".join(f"\n{letter}. {option}" for option, letter in _labels(question).items())
    return f"{question.text}{listed}\nAnswer with the letter."


def read_choice(question: Question, written: Generation, model: str) -> RemoteChoice:
    labels = _labels(question)
    if not question.options and _NO_SOMETHING.match(written.text):
        raise Failure(f"{NO_CHOICE}, and said: {written.text}")
    if place := _first_word(written.scores):
        beliefs, coverage = _beliefs(labels, place)
        if coverage >= LEAST_COVERAGE:
            odds = {option: belief / sum(beliefs.values()) for option, belief in beliefs.items()}
            return RemoteChoice(max(odds, key=odds.__getitem__), odds, coverage, model)
    if (stated := _stated(labels, written.text)) is None:
        raise Failure(f"{NO_CHOICE}, and said: {written.text}")
    odds = {option: STATED if option == stated else (1 - STATED) / (len(labels) - 1) for option in labels}
    return RemoteChoice(stated, odds, 1.0, model, is_graded=False)


def _labels(question: Question) -> dict[str, str]:
    return dict(zip(question.options, ascii_uppercase, strict=False)) or {"yes": "yes", "no": "no"}


def _bare(score: TokenScore) -> str:
    return re.sub(r"^\W+|\W+$", "", score.spelling.decode(errors="replace"))


def _first_word(scores: Sequence[TokenScore]) -> TokenScore | None:
    """Past any thought, markup or "Answer:"."""
    spelled = b"".join(score.spelling for score in scores)
    closers = [closer.encode() for closer in MARKERS.values() if closer.encode() in spelled]
    to_skip = max((spelled.rindex(closer) + len(closer) for closer in closers), default=0)
    for score in scores:
        if to_skip <= 0 and _bare(score).lower() not in ("", "answer"):
            return score
        to_skip -= len(score.spelling)
    return None


def _beliefs(labels: dict[str, str], place: TokenScore) -> tuple[dict[str, float], float]:
    is_listed = any(rival.spelling == place.spelling for rival in place.rivals)
    listed = [(_bare(s), math.exp(s.logprob)) for s in (*place.rivals, *([] if is_listed else [place]))]
    found = {
        option: sum(belief for text, belief in listed if text in (label, label.capitalize(), label.upper()))
        for option, label in labels.items()
    }
    # An option that is not listed has no more than the least that is, and no more than is left over.
    beliefs = [belief for _, belief in listed]
    unlisted = max(min(*beliefs, (1 - sum(beliefs)) / (len(labels) - 1)), 1e-9)
    return {option: belief or unlisted for option, belief in found.items()}, min(sum(found.values()), 1.0)


def _stated(labels: dict[str, str], text: str) -> str | None:
    text = re.sub(r"^\W*(?:(?:the )?answer(?: is)?\W*)?", "", text, flags=re.IGNORECASE)
    for option in sorted(labels, key=len, reverse=True):
        if re.match(rf"{re.escape(option)}\b", text, re.IGNORECASE):
            return option
    # "A man is waving" is no vote for A.
    return next((option for option, label in labels.items() if re.match(rf"{label}\b(?! \w)", text)), None)
