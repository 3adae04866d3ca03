"""The one door to the models. Requests hold only JSON values and encoded pictures, so they can travel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from vlm_engine import ModelError, scheduler
from vlm_engine.pictures import Pictures

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from vlm_engine import Choice, Engine, Generation, Question
    from vlm_engine.embeddings import Embedder


class Priority(IntEnum):
    """Lower goes first. The numbers are stored, and leave room between them."""

    ALERT = 10
    PERSON_WAITING = 20
    DESCRIPTION = 30
    SCHEDULED = 40


@dataclass(frozen=True, slots=True)
class Embeddings:
    model: str
    vectors: NDArray[np.float32]
    """One row of unit length for each input. Only rows from the same model can be compared."""


class NobodyThere(ModelError):
    """No worker could be asked, which is no fault of the request."""


class Executor(Protocol):
    """Runs models for any thread. A model that is absent or fails raises `ModelError`."""

    def embed_pictures(self, pictures: Sequence[bytes], priority: int) -> Embeddings: ...

    def embed_text(self, text: str, priority: int) -> Embeddings: ...

    def generate(
        self, prompt: str, pictures: Sequence[bytes], max_tokens: int, priority: int
    ) -> Generation: ...

    def generate_each(
        self, prompts: Sequence[str], pictures: Sequence[bytes], max_tokens: int, priority: int
    ) -> list[Generation]:
        """One engine reads the pictures once, for all the prompts."""

    def choose(
        self, questions: Sequence[Question], pictures: Sequence[bytes], priority: int
    ) -> list[Choice]: ...

    def fill_in(self, prompt: str, schema: Mapping[str, Any], max_tokens: int, priority: int) -> str | None:
        """JSON that fits the schema. None if the model is too small to follow instructions."""


class LocalExecutor:
    """Runs the models in this process, through the engine's one queue."""

    def __init__(
        self, engine: Callable[[int, bool], Engine], embedder: Embedder, is_capable: Callable[[], bool] = bool
    ) -> None:
        """`engine` gives the model for a priority, and for whether there are pictures."""
        self._engine = engine
        self._embedder = embedder
        self._is_capable = is_capable

    def embed_pictures(self, pictures: Sequence[bytes], priority: int) -> Embeddings:
        def singly() -> scheduler.Steps[NDArray[np.float32]]:
            rows = [self._embedder.embed_images([])]
            for picture in pictures:
                yield
                rows.append(self._embedder.embed_images(Pictures([picture])))
            return np.concatenate(rows)

        self._embedder.prepare(for_texts=False)  # Here, where it holds up nobody and can be interrupted.
        return Embeddings(self._embedder.model, scheduler.submit(singly(), priority).result())

    def embed_text(self, text: str, priority: int) -> Embeddings:
        self._embedder.prepare(for_texts=True)
        vectors = scheduler.call(lambda: self._embedder.embed_texts([text]), priority)
        return Embeddings(self._embedder.model, vectors)

    def generate(self, prompt: str, pictures: Sequence[bytes], max_tokens: int, priority: int) -> Generation:
        engine = self._engine(priority, bool(pictures))
        return engine.generate(prompt, Pictures(pictures), max_tokens, priority=priority)

    def generate_each(
        self, prompts: Sequence[str], pictures: Sequence[bytes], max_tokens: int, priority: int
    ) -> list[Generation]:
        engine = self._engine(priority, bool(pictures))
        return engine.generate_each(prompts, Pictures(pictures), max_tokens, priority=priority)

    def choose(self, questions: Sequence[Question], pictures: Sequence[bytes], priority: int) -> list[Choice]:
        return self._engine(priority, bool(pictures)).choose(questions, Pictures(pictures), priority=priority)

    def fill_in(self, prompt: str, schema: Mapping[str, Any], max_tokens: int, priority: int) -> str | None:
        if not self._is_capable():
            return None
        return (
            self._engine(priority, False)
            .generate(prompt, (), max_tokens, schema=schema, priority=priority)
            .text
        )
