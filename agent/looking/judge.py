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

LEAN = 0.5
"""The share that is taken off. All of it would be too much: a blank picture really is a no."""
MARGIN = 0.6
"""In logits. A model says yes to what is merely at home in a scene, so a yes must be this clear."""
UNSURE = 0.15
CONFIRMED = 0.5
CLEAR = 1.5
"""Past this, the usual scene could not change the answer, and is not asked about."""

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


class Judge:
    """For one request. It remembers each question's lean."""

    def __init__(self, executor: Executor, priority: int, on_look: Callable[[], None] = lambda: None) -> None:
        self.executor, self.priority, self._on_look = executor, priority, on_look
        self._blank = snapshot(np.full((256, 256, 3), 128, np.uint8), 0).jpeg
        self._logits: dict[tuple[str, bytes], float] = {}

    def weigh(self, question: str, picture: bytes, usual: Usual = lambda: None) -> float:
        """`usual` is for a question that the usual scene should answer with no."""
        said, lean = self._logit(question, picture), self._logit(question, self._blank)
        if abs(said - LEAN * lean - MARGIN) < CLEAR and (empty := usual()):
            # The cap is for a thing that stayed so long that it is in the usual scene too.
            lean = (lean + min(self._logit(question, empty), MARGIN)) / 2
        return said - LEAN * lean - MARGIN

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

    def _logit(self, question: str, picture: bytes) -> float:
        if (question, picture) not in self._logits:
            self._on_look()
            [choice] = self.executor.choose([Question(question)], [picture], self.priority)
            yes, no = (max(choice.probabilities[word], 1e-9) for word in ("yes", "no"))
            self._logits[question, picture] = math.log(yes / no)
        return self._logits[question, picture]
