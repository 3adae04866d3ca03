"""Each kind of task: what it carries, and what a worker does with it. All of it travels as JSON."""

import io
from collections.abc import Sequence
from typing import ClassVar, Generic, Self, TypeVar

import numpy as np
from PIL import Image
from pydantic import JsonValue, model_validator

from agent.inference.requests import Embeddings
from camera.detection import Detection
from camera.snapshots import Rgb
from camera.types import Label
from gatepost.models import ModelRegistry
from gatepost.rpc.messages import RpcMessage
from vlm_engine import Choice, Generation, Question
from vlm_engine.images import SAFE_FORMATS, LazyImages

Outcome = TypeVar("Outcome", bound=RpcMessage)


class Work(RpcMessage, Generic[Outcome]):
    name: ClassVar[str]
    gives: ClassVar[type[RpcMessage]]

    def do(self, models: ModelRegistry, priority: int) -> Outcome:
        raise NotImplementedError


class Vectors(RpcMessage):
    model: str
    rows: list[bytes]

    @classmethod
    def of(cls, made: Embeddings) -> Self:
        return cls(model=made.model, rows=[row.astype("<f4").tobytes() for row in made.vectors])

    def as_embeddings(self) -> Embeddings:
        return Embeddings(self.model, np.array([np.frombuffer(row, "<f4") for row in self.rows], np.float32))

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        """One bad vector in the store would spoil every search."""
        if self.rows and not np.allclose(np.linalg.norm(self.as_embeddings().vectors, axis=1), 1, atol=0.01):
            raise ValueError("the vectors are not of unit length")
        return self


class Written(RpcMessage):
    generation: Generation


class AllWritten(RpcMessage):
    generations: list[Generation]


class ChoicesResult(RpcMessage):
    choices: list[Choice]


class Filled(RpcMessage):
    text: str | None


class Detections(RpcMessage):
    found: list[Detection]
    sure_score: float


class Odds(RpcMessage):
    odds: dict[Label, float]


class EmbedPictures(Work[Vectors]):
    name, gives = "gatepost.embed_pictures", Vectors
    pictures: Sequence[bytes]

    def do(self, models: ModelRegistry, priority: int) -> Vectors:
        return Vectors.of(models.inference.embed_pictures(self.pictures, priority))


class EmbedText(Work[Vectors]):
    name, gives = "gatepost.embed_text", Vectors
    text: str

    def do(self, models: ModelRegistry, priority: int) -> Vectors:
        return Vectors.of(models.inference.embed_text(self.text, priority))


class Generate(Work[Written]):
    name, gives = "gatepost.generate", Written
    prompt: str
    pictures: Sequence[bytes]
    max_tokens: int

    def do(self, models: ModelRegistry, priority: int) -> Written:
        return Written(
            generation=models.inference.generate(self.prompt, self.pictures, self.max_tokens, priority)
        )


class GenerateEach(Work[AllWritten]):
    name, gives = "gatepost.generate_each", AllWritten
    prompts: Sequence[str]
    pictures: Sequence[bytes]
    max_tokens: int

    def do(self, models: ModelRegistry, priority: int) -> AllWritten:
        written = models.inference.generate_each(self.prompts, self.pictures, self.max_tokens, priority)
        return AllWritten(generations=written)


class Choose(Work[ChoicesResult]):
    name, gives = "gatepost.choose", ChoicesResult
    questions: Sequence[Question]
    pictures: Sequence[bytes]

    def do(self, models: ModelRegistry, priority: int) -> ChoicesResult:
        return ChoicesResult(choices=models.inference.choose(self.questions, self.pictures, priority))


class FillIn(Work[Filled]):
    name, gives = "gatepost.fill_in", Filled
    prompt: str
    json_schema: dict[str, JsonValue]
    max_tokens: int

    def do(self, models: ModelRegistry, priority: int) -> Filled:
        return Filled(text=models.inference.fill_in(self.prompt, self.json_schema, self.max_tokens, priority))


class Detect(Work[Detections]):
    name, gives = "gatepost.detect", Detections
    picture: bytes

    def do(self, models: ModelRegistry, priority: int) -> Detections:
        detector = models.detector(None)
        return Detections(found=detector.detect(_unpacked(self.picture)), sure_score=detector.sure_score)


class Consult(Work[Odds]):
    name, gives = "gatepost.consult", Odds
    crop: bytes
    before: bytes

    def do(self, models: ModelRegistry, priority: int) -> Odds:
        return Odds(
            odds=dict(models.crop_classifier().classify(_unpacked(self.crop), _unpacked(self.before)))
        )


KINDS = (EmbedPictures, EmbedText, Generate, GenerateEach, Choose, FillIn, Detect, Consult)


def packed(rgb: Rgb) -> bytes:
    """Without loss, so that a worker finds just what this machine would."""
    Image.fromarray(rgb).save(png := io.BytesIO(), "PNG", compress_level=1)
    return png.getvalue()


def _unpacked(picture: bytes) -> Rgb:
    return np.asarray(LazyImages([picture], SAFE_FORMATS)[0].convert("RGB"))
