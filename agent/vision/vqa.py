"""Answers yes/no questions about images."""

import io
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
from agent.inference.requests import Choose, EmbedImages, EmbedText, InferenceClient
from agent.language.visual_questions import VisualQuestion, parse_visual_question, presence_question
from agent.language.vocabulary import ObjectKind
from agent.media.clips import privacy_masks
from agent.vision.scene import Scene, SceneObject
from camera.names import fold
from camera.snapshots import Rgb, redact_frame, take_crop, take_snapshot
from camera.types import family
from vlm_engine import Question
from vlm_engine.remote import RemoteChoice

BIAS_WEIGHT = 0.5
"""The share of the bias that is subtracted. All of it would be too much: a blank image really is a no."""
YES_MARGIN = 0.6
"""In logits. A model says yes to anything that would suit the scene, so a yes must be this clear."""
UNSURE_SCORE = 0.15
CONFIRMED_SCORE = 0.5
CLEAR_SCORE = 1.5
"""Beyond this the background could not change the answer, so the model is not asked about it."""
UNGRADED_SCORE = 1.0
"""The score of a plain yes or no, from a server that gives no probabilities."""
MAX_REMOTE_BIAS = 2.0
"""A large model is almost certain about a blank image, and half of that would turn every no into a yes."""
MAX_REMOTE_LOGIT = 6.0
"""Stops one certain answer from outweighing every other view."""
DETECTION_SCORE = 1.5
"""The score of a confident detection."""
MAX_CROPS = 4
MAX_RANKED_CROPS = 16
MAX_CHANGE_AREA = 0.4
"""As a share of the frame. A larger change is not an object, or can be seen in the whole frame."""
BACKGROUND_WINDOW = timedelta(hours=1)
MAX_BACKGROUND_FRAMES = 11

GetBackground = Callable[[], bytes | None]


@dataclass(frozen=True, slots=True)
class YesNoVerdict:
    score: float
    """Above 0 for yes, and below 0 for no."""
    basis: str = "model"

    @property
    def answer(self) -> bool | None:
        return None if abs(self.score) < UNSURE_SCORE else self.score > 0

    @property
    def probability(self) -> float:
        return 0.5 + math.tanh(1.25 * self.score) / 2


@dataclass(frozen=True, slots=True)
class _Reply:
    logit: float
    remote_model: str | None
    """None for the built-in engine."""
    is_graded: bool


class YesNoScorer:
    """Turns a model's yes or no into a score. Make one for each request, since it caches the replies.

    A model is biased towards yes or no on each question, whatever the image. So it is also asked about a
    blank image and, for things that come and go, the background. Part of that bias is subtracted.
    """

    def __init__(
        self, inference: InferenceClient, priority: int, on_look: Callable[[], None] = lambda: None
    ) -> None:
        self.inference, self.priority, self._on_look = inference, priority, on_look
        self._blank = take_snapshot(np.full((256, 256, 3), 128, np.uint8), 0).jpeg
        self._replies: dict[tuple[str, bytes], _Reply] = {}

    def score(self, question: str, image: bytes, get_background: GetBackground = lambda: None) -> float:
        """Scores one image. Pass `get_background` only if the answer for the background should be no."""
        reply = self._ask(question, image)
        if not reply.is_graded:
            return math.copysign(UNGRADED_SCORE, reply.logit)
        score = reply.logit - YES_MARGIN
        if reply.remote_model and abs(score) > CLEAR_SCORE + BIAS_WEIGHT * MAX_REMOTE_BIAS:
            return score  # No bias could change the answer, and measuring it would cost a request.
        bias = self._bias(question, self._blank, reply)
        if abs(score - BIAS_WEIGHT * bias) < CLEAR_SCORE and (background := get_background()):
            # The cap is for an object that stayed so long that it is in the background too.
            bias = (bias + min(self._bias(question, background, reply), YES_MARGIN)) / 2
        return score - BIAS_WEIGHT * bias

    def score_views(
        self, question: str, frame: bytes | None, crops: Sequence[bytes], get_background: GetBackground
    ) -> float:
        """Combines a frame, which shows the surroundings, with the best of the crops, which show detail."""
        frame_score = self.score(question, frame, get_background) if frame else None
        crop_score = -math.inf
        for crop in crops:
            if (crop_score := max(crop_score, self.score(question, crop))) > CLEAR_SCORE:
                break
        if frame_score is None:
            return crop_score
        if not crops:
            return frame_score
        mean = (frame_score + crop_score) / 2
        if crop_score > CLEAR_SCORE / 2:
            return max(crop_score - UNSURE_SCORE * math.log(len(crops)), mean)
        return mean

    def _bias(self, question: str, image: bytes, reply: _Reply) -> float:
        """Returns the logit for a reference image, or 0 if a fallback gave it to another model."""
        cached = self._replies.get((question, image))
        if cached and cached.remote_model != reply.remote_model:
            del self._replies[question, image]
        reference = self._ask(question, image)
        if reference.remote_model != reply.remote_model or not reference.is_graded:
            return 0.0
        return _clamp(reference.logit, MAX_REMOTE_BIAS) if reference.remote_model else reference.logit

    def _ask(self, question: str, image: bytes) -> _Reply:
        if (question, image) not in self._replies:
            self._on_look()
            [choice] = self.inference.submit(
                Choose([Question(question)], images=[image], priority=self.priority)
            )
            yes, no = (max(choice.probabilities[word], 1e-9) for word in ("yes", "no"))
            reply = _Reply(math.log(yes / no), None, True)
            if isinstance(choice, RemoteChoice):
                reply = _Reply(_clamp(reply.logit, MAX_REMOTE_LOGIT), choice.model, choice.is_graded)
            self._replies[question, image] = reply
        return self._replies[question, image]


def _clamp(logit: float, bound: float) -> float:
    return max(-bound, min(logit, bound))


def answer_question(scene: Scene, question: str, scorer: YesNoScorer) -> YesNoVerdict:
    return VisualQA(scene, scorer).answer(parse_visual_question(question))


class VisualQA:
    """Answers yes/no questions about a scene. The detector counts objects, and the VLM judges crops."""

    def __init__(self, scene: Scene, scorer: YesNoScorer) -> None:
        self._scene, self._scorer = scene, scorer

    def answer(self, parsed: VisualQuestion) -> YesNoVerdict:
        if not parsed.kinds:
            return YesNoVerdict(self._scorer.score(parsed.question, self._frame))
        count_score = self._score_count(parsed)
        if parsed.is_count_only or (count_score < 0 and parsed.min_count > 1):
            return YesNoVerdict(count_score, "detector and model")
        [kind] = parsed.kinds
        crops = [self._crop(each) for each in self._best_matches(kind, parsed.question)]
        score = self._scorer.score_views(parsed.question, self._frame, crops, lambda: self._background(kind))
        if count_score <= 0:  # A model will describe the clothes of a person who is not there.
            score = min(score, (score + 2 * count_score) / 3)
        return YesNoVerdict(score, "model, with crops")

    def score_individuals(self, kind: ObjectKind, enough: float = math.inf) -> list[float]:
        """Returns a score for each object that may be of this kind. It stops at `enough` clear ones."""
        question, scores, accepted = presence_question(kind), list[float](), list[SceneObject]()
        is_whole_family = all(family(label) <= kind.labels for label in kind.labels)
        crops_left = MAX_CROPS
        for candidate in self._candidates(kind):
            if sum(score >= DETECTION_SCORE for score in scores) >= enough:
                return scores
            is_detected, box = candidate.is_sure and candidate.label in kind.labels, candidate.box
            if any(
                box.iou(each.box) > 0.6 if is_detected else box.overlap(each.box) > 0.5 for each in accepted
            ):
                continue
            if is_detected and (is_whole_family or not crops_left):
                score = DETECTION_SCORE
            elif crops_left:
                crops_left -= 1
                score = self._scorer.score(question, self._crop(candidate))
                if is_detected:
                    score += DETECTION_SCORE * 2 / 3
                elif candidate.label in kind.labels and candidate.is_new:
                    score += DETECTION_SCORE / 4
            else:
                continue
            scores.append(score)
            if score > 0:
                accepted.append(candidate)
        if not accepted:  # The detector misses unusual poses and angles, so try the whole frame.
            frame_score = self._scorer.score(question, self._frame, lambda: self._background(kind))
            return [max([frame_score - DETECTION_SCORE / 6, *scores])]
        return scores

    def _score_count(self, parsed: VisualQuestion) -> float:
        """Scores whether the number of objects in view is within the question's range."""
        has_maximum = parsed.max_count < math.inf
        needed = max(parsed.min_count, parsed.max_count + 1) if has_maximum else parsed.min_count
        scores = sorted(
            (s for kind in parsed.kinds for s in self.score_individuals(kind, needed)), reverse=True
        )

        def at_least(count: float) -> float:
            if count < 1:
                return 2 * CLEAR_SCORE
            return scores[int(count) - 1] if count <= len(scores) else -CLEAR_SCORE

        if has_maximum:
            return min(at_least(parsed.min_count), -at_least(parsed.max_count + 1))
        return at_least(parsed.min_count)

    def _candidates(self, kind: ObjectKind) -> list[SceneObject]:
        """Returns the objects that may be of this kind: confident detections first, then what has changed."""
        related = {other for label in kind.labels for other in family(label)}

        def rank(each: SceneObject) -> tuple[bool, bool, bool]:
            return not (each.is_sure and each.label in kind.labels), each.label is None, not each.is_new

        candidates = [
            each
            for each in self._scene.objects
            if each.label in related or (each.label is None and each.box.area < MAX_CHANGE_AREA)
        ]
        return sorted(candidates, key=rank)

    def _best_matches(self, kind: ObjectKind, question: str) -> Sequence[SceneObject]:
        """Returns the candidates to show to the VLM. If there are too many, the embedder picks them."""
        candidates = self._candidates(kind)
        confident = [each for each in candidates if each.is_sure]
        candidates = confident[:MAX_RANKED_CROPS] or candidates[: MAX_CROPS // 2]
        if len(candidates) <= MAX_CROPS:
            return candidates
        inference, priority = self._scorer.inference, self._scorer.priority
        crops = inference.submit(EmbedImages([self._crop(each) for each in candidates], priority=priority))
        cosines = crops.vectors @ inference.submit(EmbedText(question, priority=priority)).vectors[0]
        return [candidates[index] for index in np.argsort(-cosines)[:MAX_CROPS]]

    def _background(self, kind: ObjectKind) -> bytes | None:
        """Returns the background, unless it has a stationary object of this kind, such as a parked car."""
        objects = self._scene.objects
        has_stationary = any(
            each.is_sure and not each.is_new and each.label in kind.labels for each in objects
        )
        if has_stationary or self._scene.background is None:
            return None
        return take_snapshot(self._scene.background, 0).jpeg

    @cached_property
    def _frame(self) -> bytes:
        return take_snapshot(self._scene.rgb, 0).jpeg

    def _crop(self, scene_object: SceneObject) -> bytes:
        return take_crop(self._scene.rgb, scene_object.box, 0).jpeg


def frames_near(ctx: AppContext, camera: str, at: datetime) -> Sequence[Rgb]:
    """Returns stored frames of a camera from around a time, so that they have similar light."""
    with ctx.database.read() as session:
        events = (
            select(EventRow.id)
            .join(CameraRow)
            .where(
                CameraRow.folded_name == fold(camera),
                col(EventRow.start_at).between(at - BACKGROUND_WINDOW, at + BACKGROUND_WINDOW),
            )
        )
        frames = select(ImageRow.file).where(
            col(ImageRow.event_id).in_(events), ImageRow.kind == ImageKind.FRAME
        )
        files = session.exec(frames.order_by(col(ImageRow.taken_at))).all()
        privacy = privacy_masks(ctx, session, camera)
    paths = [ctx.media.path(file) for file in files[:: len(files) // MAX_BACKGROUND_FRAMES + 1]]
    return [decode_jpeg(redact_frame(path.read_bytes(), privacy)) for path in paths if path.is_file()]


def decode_jpeg(jpeg: bytes) -> Rgb:
    with Image.open(io.BytesIO(jpeg)) as image:
        return np.asarray(image.convert("RGB"))
