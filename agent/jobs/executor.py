"""The one door to the models. Requests hold only JSON values and encoded pictures, so they can travel."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Protocol

from PIL import Image

from agent.jobs.turns import Turns

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from vlm_engine import Engine, Generation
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


class Executor(Protocol):
    """Runs models for any thread. A model that is absent or fails raises `ModelError`."""

    def embed_pictures(self, pictures: Sequence[bytes], priority: int) -> Embeddings: ...

    def embed_text(self, text: str, priority: int) -> Embeddings: ...

    def generate(
        self, prompt: str, pictures: Sequence[bytes], max_tokens: int, priority: int
    ) -> Generation: ...


class LocalExecutor:
    """Runs the models in this process, for one caller at a time, the most urgent first."""

    def __init__(self, engine: Engine, embedder: Embedder) -> None:
        self._engine = engine
        self._embedder = embedder
        self._turns = Turns()

    @property
    def num_waiting(self) -> int:
        return self._turns.num_waiting

    def embed_pictures(self, pictures: Sequence[bytes], priority: int) -> Embeddings:
        with self._turns.take(priority):
            return Embeddings(self._embedder.model, self._embedder.embed_images(_decode(pictures)))

    def embed_text(self, text: str, priority: int) -> Embeddings:
        with self._turns.take(priority):
            return Embeddings(self._embedder.model, self._embedder.embed_texts([text]))

    def generate(self, prompt: str, pictures: Sequence[bytes], max_tokens: int, priority: int) -> Generation:
        with self._turns.take(priority):
            return self._engine.generate(prompt, _decode(pictures), max_tokens)


def _decode(pictures: Sequence[bytes]) -> list[Image.Image]:
    return [Image.open(io.BytesIO(picture)).convert("RGB") for picture in pictures]
