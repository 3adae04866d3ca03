"""One handler for each kind of model request.

A `VlmRequest` is registered with `run_on_vlm`, and its handler serves the built-in engine and remote engines
alike. Any other request is registered with `run_locally`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import singledispatch
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from agent.inference.requests import (
    Choose,
    Embeddings,
    EmbedImages,
    EmbedText,
    FindNearestSentences,
    Generate,
    GenerateEach,
    GenerateJson,
    InferenceRequest,
    ResultT,
    VlmRequest,
)
from vlm_engine import Choice, Engine, Generation, Question, scheduler
from vlm_engine.images import LazyImages

if TYPE_CHECKING:
    from camera.detection import Detector
    from camera.recognisers.crop_classifier import CropClassifier
    from vlm_engine.embeddings import Embedder
    from vlm_engine.sentences import NearSentence, Slot

JsonSchema = Mapping[str, Any]


class Vlm(Protocol):
    """A vision-language model, bound to the images and the priority of one request."""

    def has_parameters(self, at_least: int) -> bool: ...

    def generate(self, prompt: str, max_tokens: int, schema: JsonSchema | None = None) -> Generation: ...

    def generate_each(self, prompts: Sequence[str], max_tokens: int) -> list[Generation]: ...

    def choose(self, questions: Sequence[Question]) -> list[Choice]: ...


class EnginePool(Protocol):
    """Chooses among the built-in engine's models."""

    def engine_for(self, priority: int, has_images: bool, /) -> Engine: ...

    def question_model_parameters(self) -> int: ...


@dataclass(frozen=True)
class BuiltInVlm:
    """A `Vlm` on the built-in engine. It loads no model until it is asked something."""

    pool: EnginePool
    request: VlmRequest[Any]

    def has_parameters(self, at_least: int) -> bool:
        return self.pool.question_model_parameters() >= at_least

    def generate(self, prompt: str, max_tokens: int, schema: JsonSchema | None = None) -> Generation:
        images, priority = LazyImages(self.request.images), self.request.priority
        return self._engine().generate(prompt, images, max_tokens, schema=schema, priority=priority)

    def generate_each(self, prompts: Sequence[str], max_tokens: int) -> list[Generation]:
        images, priority = LazyImages(self.request.images), self.request.priority
        return self._engine().generate_each(prompts, images, max_tokens, priority=priority)

    def choose(self, questions: Sequence[Question]) -> list[Choice]:
        images, priority = LazyImages(self.request.images), self.request.priority
        return self._engine().choose(questions, images, priority=priority)

    def _engine(self) -> Engine:
        return self.pool.engine_for(self.request.priority, bool(self.request.images))


@dataclass(frozen=True)
class LocalInference:
    """Runs requests on this process's models."""

    vlm_for: Callable[[VlmRequest[Any]], Vlm]
    embedder: "Embedder"
    detector: "Callable[[], Detector]"
    crop_classifier: "Callable[[], CropClassifier]"
    find_nearest: "Callable[[str, Sequence[str], Sequence[Slot], int], list[NearSentence]]"

    def submit(self, request: InferenceRequest[ResultT]) -> ResultT:
        if isinstance(request, VlmRequest):
            return cast(ResultT, run_on_vlm(request, self.vlm_for(request)))
        return cast(ResultT, run_locally(request, self))


@singledispatch
def run_on_vlm(request: VlmRequest[Any], vlm: Vlm) -> object:
    raise TypeError(f"{type(request).__name__} has no handler")


@singledispatch
def run_locally(request: InferenceRequest[Any], models: LocalInference) -> object:
    raise TypeError(f"{type(request).__name__} has no handler")


def request_types() -> list[type[InferenceRequest[Any]]]:
    """Returns every kind of request that has a handler."""
    registered = (*run_on_vlm.registry, *run_locally.registry)
    return [kind for kind in registered if issubclass(kind, InferenceRequest)]


@run_on_vlm.register
def _generate(request: Generate, vlm: Vlm) -> Generation:
    return vlm.generate(request.prompt, request.max_tokens)


@run_on_vlm.register
def _generate_each(request: GenerateEach, vlm: Vlm) -> list[Generation]:
    return vlm.generate_each(request.prompts, request.max_tokens)


@run_on_vlm.register
def _generate_json(request: GenerateJson, vlm: Vlm) -> str | None:
    if not vlm.has_parameters(request.min_parameters):
        return None
    return vlm.generate(request.prompt, request.max_tokens, request.schema).text


@run_on_vlm.register
def _choose(request: Choose, vlm: Vlm) -> list[Choice]:
    return vlm.choose(request.questions)


@run_locally.register
def _embed_images(request: EmbedImages, models: LocalInference) -> Embeddings:
    embedder = models.embedder

    def one_image_per_step() -> scheduler.Steps[NDArray[np.float32]]:
        rows = [embedder.embed_images([])]
        for image in request.images:
            yield  # A more urgent request may run here.
            rows.append(embedder.embed_images(LazyImages([image])))
        return np.concatenate(rows)

    embedder.prepare(for_texts=False)  # On the caller's thread, so that a download blocks no other request.
    return Embeddings(embedder.model, scheduler.submit(one_image_per_step(), request.priority).result())


@run_locally.register
def _embed_text(request: EmbedText, models: LocalInference) -> Embeddings:
    embedder = models.embedder
    embedder.prepare(for_texts=True)
    vectors = scheduler.call(lambda: embedder.embed_texts([request.text]), request.priority)
    return Embeddings(embedder.model, vectors)


@run_locally.register
def _find_nearest_sentences(request: FindNearestSentences, models: LocalInference) -> list[tuple[str, float]]:
    return models.find_nearest(request.text, request.patterns, request.slots, request.priority)
