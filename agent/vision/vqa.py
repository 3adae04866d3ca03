"""Answers yes/no questions about images."""

import io
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

import numpy as np
from PIL import Image
from sqlmodel import col, select

from agent.context import AppContext
from agent.db.tables import CameraRow, EventRow, ImageKind, ImageRow
from agent.inference.requests import InferenceClient
from agent.language.visual_questions import VisualQuestion, parse_visual_question, presence_question
from agent.language.vocabulary import ObjectKind
from agent.media.clips import privacy_masks
from agent.vision.scene import Scene, SceneObject
from camera.names import fold
from camera.snapshots import Rgb, redact_frame, take_crop, take_snapshot
from camera.types import family
from vlm_engine import Question
from vlm_engine.remote import RemoteChoice

log = logging.getLogger(__name__)

BIAS_WEIGHT = 0.5
"""The share that is taken off. All of it would be too much: a blank picture really is a no."""
YES_MARGIN = 0.6
"""In logits. A model says yes to what is merely at home in a scene, so a yes must be this clear."""
UNSURE_SCORE = 0.15
CONFIRMED_SCORE = 0.5
CLEAR_SCORE = 1.5
"""Past this, the usual scene could not change the answer, and is not asked about."""
STATED = 1.0
"""What a bare yes or no is worth, from a server that gives no probabilities."""
MOST_REMOTE_LEAN = 2.0
"""A large model is all but certain of a blank picture, and half of that would turn its noes into yeses."""
MOST_REMOTE_LOGIT = 6.0
"""So that one such certainty does not drown every other view."""

Usual = Callable[[], bytes | None]

MOST_CROPS = 4
MOST_RANKED = 16
DETECTED = 1.5
"""The evidence that a sure detection is worth."""
LARGE = 0.4
"""Of the picture. A change that is larger is no object, or else is plain in the whole frame."""

NEARBY = timedelta(hours=1)
MOST_OTHERS = 11

# MERGED
# Turns a model's yes or no into evidence: above 0 for yes, and below it for no.
#
# A model leans one way on each question, whatever the picture. So it is also asked of a blank picture and, for
# things that come and go, of the scene as it usually is, and part of that lean is taken off.


@dataclass(frozen=True, slots=True)
class YesNoVerdict:
    score: float
    basis: str = "model"

    @property
    def answer(self) -> bool | None:
        return None if abs(self.score) < UNSURE_SCORE else self.score > 0

    @property
    def probability(self) -> float:
        return 0.5 + math.tanh(1.25 * self.score) / 2


@dataclass(frozen=True, slots=True)
class _Said:
    logit: float
    remote: str | None
    """The model, unless it is the built-in one."""
    is_graded: bool


class YesNoScorer:
    """For one request. It remembers each question's lean."""

    def __init__(
        self, inference: InferenceClient, priority: int, on_look: Callable[[], None] = lambda: None
    ) -> None:
        self.inference, self.priority, self._on_look = inference, priority, on_look
        self._blank = take_snapshot(np.full((256, 256, 3), 128, np.uint8), 0).jpeg
        self._said: dict[tuple[str, bytes], _Said] = {}

    def score(self, question: str, picture: bytes, usual: Usual = lambda: None) -> float:
        """`usual` is for a question that the usual scene should answer with no."""
        said = self._ask(question, picture)
        if not said.is_graded:
            return math.copysign(STATED, said.logit)
        evidence = said.logit - YES_MARGIN
        if said.remote and abs(evidence) > CLEAR_SCORE + BIAS_WEIGHT * MOST_REMOTE_LEAN:
            return evidence  # No lean could change it, and each look is a request.
        lean = self._lean(question, self._blank, said)
        if abs(evidence - BIAS_WEIGHT * lean) < CLEAR_SCORE and (empty := usual()):
            # The cap is for a thing that stayed so long that it is in the usual scene too.
            lean = (lean + min(self._lean(question, empty, said), YES_MARGIN)) / 2
        return evidence - BIAS_WEIGHT * lean

    def score_views(self, question: str, frame: bytes | None, crops: Sequence[bytes], usual: Usual) -> float:
        """A crop shows what a frame is too coarse for, and a frame what a crop cuts off."""
        whole = [self.score(question, frame, usual)] if frame else []
        close = -math.inf
        for crop in crops:
            if (close := max(close, self.score(question, crop))) > CLEAR_SCORE:
                break
        if not (whole and crops):
            return max([*whole, close])
        return (
            max(close - UNSURE_SCORE * math.log(len(crops)), (whole[0] + close) / 2)
            if close > CLEAR_SCORE / 2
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
            [choice] = self.inference.choose([Question(question)], [picture], self.priority)
            yes, no = (max(choice.probabilities[word], 1e-9) for word in ("yes", "no"))
            said = _Said(math.log(yes / no), None, True)
            if isinstance(choice, RemoteChoice):
                said = _Said(_within(said.logit, MOST_REMOTE_LOGIT), choice.model, choice.is_graded)
            self._said[question, picture] = said
        return self._said[question, picture]


def _within(logit: float, bound: float) -> float:
    return max(-bound, min(logit, bound))


# MERGED
# Answers a yes/no question about a scene, with the detector and with crops where they know better.


def answer_question(scene: Scene, question: str, judge: YesNoScorer) -> YesNoVerdict:
    return VisualQA(scene, judge).answer(parse_visual_question(question))


class VisualQA:
    def __init__(self, scene: Scene, judge: YesNoScorer) -> None:
        self._scene, self._judge = scene, judge

    def answer(self, claim: VisualQuestion) -> YesNoVerdict:
        if not claim.kinds:
            return YesNoVerdict(self._judge.score(claim.question, self._frame))
        needed = max(claim.min_count, claim.max_count + 1) if claim.max_count < np.inf else claim.min_count
        found = sorted(
            (each for kind in claim.kinds for each in self.score_individuals(kind, needed)), reverse=True
        )

        def at_least(count: float) -> float:
            return (
                2 * CLEAR_SCORE
                if count < 1
                else found[int(count) - 1]
                if count <= len(found)
                else -CLEAR_SCORE
            )

        amount = min(
            at_least(claim.min_count), -at_least(claim.max_count + 1) if claim.max_count < np.inf else np.inf
        )
        if claim.is_count_only or (amount < 0 and claim.min_count > 1):
            return YesNoVerdict(amount, "detector and model")
        [kind] = claim.kinds
        crops = [self._crop(each) for each in self._likeliest(kind, claim.question)]
        said = self._judge.score_views(claim.question, self._frame, crops, lambda: self._usual_without(kind))
        # Of someone who is not there, a model will still say what they wear.
        return YesNoVerdict(said if amount > 0 else min(said, (said + 2 * amount) / 3), "model, with crops")

    def score_individuals(self, kind: ObjectKind, enough: float = np.inf) -> list[float]:
        """The evidence for each that may be in view. It stops at `enough` that are clearly there."""
        question, found, taken = presence_question(kind), list[float](), list[SceneObject]()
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
                found.append(self._judge.score(question, self._crop(thing)) + hint)
            else:
                continue
            taken += [thing] * (found[-1] > 0)
        if not taken:  # The detector misses odd poses and odd angles.
            whole = self._judge.score(question, self._frame, lambda: self._usual_without(kind))
            found = [max([whole - DETECTED / 6, *found])]
        return found

    def _candidates(self, kind: ObjectKind) -> list[SceneObject]:
        """What the detector is sure of comes first, and then what has changed."""
        kin = {other for label in kind.labels for other in family(label)}
        things = [
            t for t in self._scene.objects if t.label in kin or (t.label is None and t.box.area < LARGE)
        ]
        return sorted(
            things, key=lambda t: (not (t.is_sure and t.label in kind.labels), t.label is None, not t.is_new)
        )

    def _likeliest(self, kind: ObjectKind, question: str) -> Sequence[SceneObject]:
        things = self._candidates(kind)
        things = [each for each in things if each.is_sure][:MOST_RANKED] or things[: MOST_CROPS // 2]
        if len(things) <= MOST_CROPS:
            return things
        inference, priority = self._judge.inference, self._judge.priority
        pictures = inference.embed_pictures([self._crop(each) for each in things], priority)
        cosines = pictures.vectors @ inference.embed_text(question, priority).vectors[0]
        return [things[at] for at in np.argsort(-cosines)[:MOST_CROPS]]

    def _usual_without(self, kind: ObjectKind) -> bytes | None:
        """None if one of that kind is a fixture, as a parked car is: the usual scene is then no "no"."""
        is_fixture = any(t.is_sure and not t.is_new and t.label in kind.labels for t in self._scene.objects)
        return (
            None
            if is_fixture or self._scene.background is None
            else take_snapshot(self._scene.background, 0).jpeg
        )

    @cached_property
    def _frame(self) -> bytes:
        return take_snapshot(self._scene.rgb, 0).jpeg

    def _crop(self, thing: SceneObject) -> bytes:
        return take_crop(self._scene.rgb, thing.box, 0).jpeg


# MERGED
# Looks again at the pictures that are stored of events.


def frames_near(ctx: AppContext, camera: str, at: datetime) -> Sequence[Rgb]:
    """From that camera's events, in much the same light."""
    with ctx.database.read() as session:
        events = (
            select(EventRow.id)
            .join(CameraRow)
            .where(
                CameraRow.folded_name == fold(camera),
                col(EventRow.start_at).between(at - NEARBY, at + NEARBY),
            )
        )
        frames = select(ImageRow.file).where(
            col(ImageRow.event_id).in_(events), ImageRow.kind == ImageKind.FRAME
        )
        files, privacy = (
            session.exec(frames.order_by(col(ImageRow.taken_at))).all(),
            privacy_masks(ctx, session, camera),
        )
    paths = [ctx.media.path(file) for file in files[:: len(files) // MOST_OTHERS + 1]]
    return [decode_jpeg(redact_frame(path.read_bytes(), privacy)) for path in paths if path.is_file()]


def decode_jpeg(jpeg: bytes) -> Rgb:
    with Image.open(io.BytesIO(jpeg)) as image:
        return np.asarray(image.convert("RGB"))
