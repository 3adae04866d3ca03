"""Turns a model's yes or no into evidence: above 0 for yes, and below it for no.

A model leans one way on each question, whatever the picture. So it is also asked of a blank picture and, for
things that come and go, of the scene as it usually is, and part of that lean is taken off.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from agent.jobs.executor import Executor
from camera.pictures import snapshot
from vlm_engine import Question
from vlm_engine.remote import RemoteChoice

LEAN = 0.5
"""The share that is taken off. All of it would be too much: a blank picture really is a no."""
MARGIN = 0.6
"""In logits. A model says yes to what is merely at home in a scene, so a yes must be this clear."""
UNSURE = 0.15
CONFIRMED = 0.5
CLEAR = 1.5
"""Past this, the usual scene could not change the answer, and is not asked about."""
STATED = 1.0
"""What a bare yes or no is worth, from a server that gives no probabilities."""
MOST_REMOTE_LEAN = 2.0
"""A large model is all but certain of a blank picture, and half of that would turn its noes into yeses."""
MOST_REMOTE_LOGIT = 6.0
"""So that one such certainty does not drown every other view."""

Usual = Callable[[], bytes | None]


@dataclass(frozen=True, slots=True)
class Verdict:
    evidence: float
    basis: str = "model"

    @property
    def answer(self) -> bool | None:
        return None if abs(self.evidence) < UNSURE else self.evidence > 0

    @property
    def probability(self) -> float:
        return 0.5 + math.tanh(1.25 * self.evidence) / 2


@dataclass(frozen=True, slots=True)
class _Said:
    logit: float
    remote: str | None
    """The model, unless it is the built-in one."""
    is_graded: bool


class Judge:
    """For one request. It remembers each question's lean."""

    def __init__(self, executor: Executor, priority: int, on_look: Callable[[], None] = lambda: None) -> None:
        self.executor, self.priority, self._on_look = executor, priority, on_look
        self._blank = snapshot(np.full((256, 256, 3), 128, np.uint8), 0).jpeg
        self._said: dict[tuple[str, bytes], _Said] = {}

    def weigh(self, question: str, picture: bytes, usual: Usual = lambda: None) -> float:
        """`usual` is for a question that the usual scene should answer with no."""
        said = self._ask(question, picture)
        if not said.is_graded:
            return math.copysign(STATED, said.logit)
        evidence = said.logit - MARGIN
        if said.remote and abs(evidence) > CLEAR + LEAN * MOST_REMOTE_LEAN:
            return evidence  # No lean could change it, and each look is a request.
        lean = self._lean(question, self._blank, said)
        if abs(evidence - LEAN * lean) < CLEAR and (empty := usual()):
            # The cap is for a thing that stayed so long that it is in the usual scene too.
            lean = (lean + min(self._lean(question, empty, said), MARGIN)) / 2
        return evidence - LEAN * lean

    def weigh_views(self, question: str, frame: bytes | None, crops: Sequence[bytes], usual: Usual) -> float:
        """A crop shows what a frame is too coarse for, and a frame what a crop cuts off."""
        whole = [self.weigh(question, frame, usual)] if frame else []
        close = -math.inf
        for crop in crops:
            if (close := max(close, self.weigh(question, crop))) > CLEAR:
                break
        if not (whole and crops):
            return max([*whole, close])
        return (
            max(close - UNSURE * math.log(len(crops)), (whole[0] + close) / 2)
            if close > CLEAR / 2
            else (whole[0] + close) / 2
        )

    def _lean(self, question: str, picture: bytes, said: _Said) -> float:
        """After a fallback, one model's lean says nothing of the other's answer."""
        if (known := self._said.get((question, picture))) and known.remote != said.remote:
            del self._said[question, picture]
        lean = self._ask(question, picture)
        if lean.remote != said.remote or not lean.is_graded:
            return 0.0
        return _within(lean.logit, MOST_REMOTE_LEAN) if lean.remote else lean.logit

    def _ask(self, question: str, picture: bytes) -> _Said:
        if (question, picture) not in self._said:
            self._on_look()
            [choice] = self.executor.choose([Question(question)], [picture], self.priority)
            yes, no = (max(choice.probabilities[word], 1e-9) for word in ("yes", "no"))
            said = _Said(math.log(yes / no), None, True)
            if isinstance(choice, RemoteChoice):
                said = _Said(_within(said.logit, MOST_REMOTE_LOGIT), choice.model, choice.is_graded)
            self._said[question, picture] = said
        return self._said[question, picture]


def _within(logit: float, bound: float) -> float:
    return max(-bound, min(logit, bound))
