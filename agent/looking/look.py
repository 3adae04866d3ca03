"""Answers a yes/no question about a scene, with the detector and with crops where they know better."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from agent.looking.claims import Claim, presence_question, read_claim
from agent.looking.judge import CLEAR, Judge, Verdict
from agent.looking.scene import Scene, Thing
from agent.vocabulary import Kind
from camera.labels import family
from camera.pictures import close_up, snapshot

MOST_CROPS = 4
MOST_RANKED = 16
DETECTED = 1.5
"""The evidence that a sure detection is worth."""
LARGE = 0.4
"""Of the picture. A change that is larger is no object, or else is plain in the whole frame."""


def look(scene: Scene, question: str, judge: Judge) -> Verdict:
    return Looker(scene, judge).judge(read_claim(question))


class Looker:
    def __init__(self, scene: Scene, judge: Judge) -> None:
        self._scene, self._judge = scene, judge

    def judge(self, claim: Claim) -> Verdict:
        if not claim.kinds:
            return Verdict(self._judge.weigh(claim.question, self._frame))
        needed = max(claim.least, claim.most + 1) if claim.most < np.inf else claim.least
        found = sorted(
            (each for kind in claim.kinds for each in self.individuals(kind, needed)), reverse=True
        )

        def at_least(count: float) -> float:
            return 2 * CLEAR if count < 1 else found[int(count) - 1] if count <= len(found) else -CLEAR

        amount = min(at_least(claim.least), -at_least(claim.most + 1) if claim.most < np.inf else np.inf)
        if claim.is_plain or (amount < 0 and claim.least > 1):
            return Verdict(amount, "detector and model")
        [kind] = claim.kinds
        crops = [self._crop(each) for each in self._likeliest(kind, claim.question)]
        said = self._judge.weigh_views(claim.question, self._frame, crops, lambda: self._usual_without(kind))
        # Of someone who is not there, a model will still say what they wear.
        return Verdict(said if amount > 0 else min(said, (said + 2 * amount) / 3), "model, with crops")

    def individuals(self, kind: Kind, enough: float = np.inf) -> list[float]:
        """The evidence for each that may be in view. It stops at `enough` that are clearly there."""
        question, found, taken = presence_question(kind), list[float](), list[Thing]()
        is_whole_family = all(family(label) <= kind.labels for label in kind.labels)
        looks_left = MOST_CROPS
        for thing in self._candidates(kind):
            if sum(each >= DETECTED for each in found) >= enough:
                return found
            is_named = thing.is_sure and thing.label in kind.labels
            if any(
                thing.box.iou(each.box) > 0.6 if is_named else thing.box.overlap(each.box) > 0.5
                for each in taken
            ):
                continue
            if is_named and (is_whole_family or not looks_left):
                found.append(DETECTED)
            elif looks_left:
                looks_left -= 1
                hint = (
                    DETECTED * 2 / 3
                    if is_named
                    else DETECTED / 4 * (thing.label in kind.labels and thing.is_new)
                )
                found.append(self._judge.weigh(question, self._crop(thing)) + hint)
            else:
                continue
            taken += [thing] * (found[-1] > 0)
        if not taken:  # The detector misses odd poses and odd angles.
            whole = self._judge.weigh(question, self._frame, lambda: self._usual_without(kind))
            found = [max([whole - DETECTED / 6, *found])]
        return found

    def _candidates(self, kind: Kind) -> list[Thing]:
        """What the detector is sure of comes first, and then what has changed."""
        kin = {other for label in kind.labels for other in family(label)}
        things = [t for t in self._scene.things if t.label in kin or (t.label is None and t.box.area < LARGE)]
        return sorted(
            things, key=lambda t: (not (t.is_sure and t.label in kind.labels), t.label is None, not t.is_new)
        )

    def _likeliest(self, kind: Kind, question: str) -> Sequence[Thing]:
        things = self._candidates(kind)
        things = [each for each in things if each.is_sure][:MOST_RANKED] or things[: MOST_CROPS // 2]
        if len(things) <= MOST_CROPS:
            return things
        executor, priority = self._judge.executor, self._judge.priority
        pictures = executor.embed_pictures([self._crop(each) for each in things], priority)
        cosines = pictures.vectors @ executor.embed_text(question, priority).vectors[0]
        return [things[at] for at in np.argsort(-cosines)[:MOST_CROPS]]

    def _usual_without(self, kind: Kind) -> bytes | None:
        """None if one of that kind is a fixture, as a parked car is: the usual scene is then no "no"."""
        is_fixture = any(t.is_sure and not t.is_new and t.label in kind.labels for t in self._scene.things)
        return None if is_fixture or self._scene.usual is None else snapshot(self._scene.usual, 0).jpeg

    @cached_property
    def _frame(self) -> bytes:
        return snapshot(self._scene.rgb, 0).jpeg

    def _crop(self, thing: Thing) -> bytes:
        return close_up(self._scene.rgb, thing.box, 0).jpeg
