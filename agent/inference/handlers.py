"""Runs each kind of model request."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from agent.inference.requests import Embeddings
from vlm_engine import scheduler
from vlm_engine.images import LazyImages

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from vlm_engine import Choice, Engine, Generation, Question
    from vlm_engine.embeddings import Embedder


class LocalInference:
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
                rows.append(self._embedder.embed_images(LazyImages([picture])))
            return np.concatenate(rows)

        self._embedder.prepare(for_texts=False)  # Here, where it holds up nobody and can be interrupted.
        return Embeddings(self._embedder.model, scheduler.submit(singly(), priority).result())

    def embed_text(self, text: str, priority: int) -> Embeddings:
        self._embedder.prepare(for_texts=True)
        vectors = scheduler.call(lambda: self._embedder.embed_texts([text]), priority)
        return Embeddings(self._embedder.model, vectors)

    def generate(self, prompt: str, pictures: Sequence[bytes], max_tokens: int, priority: int) -> Generation:
        engine = self._engine(priority, bool(pictures))
        return engine.generate(prompt, LazyImages(pictures), max_tokens, priority=priority)

    def generate_each(
        self, prompts: Sequence[str], pictures: Sequence[bytes], max_tokens: int, priority: int
    ) -> list[Generation]:
        engine = self._engine(priority, bool(pictures))
        return engine.generate_each(prompts, LazyImages(pictures), max_tokens, priority=priority)

    def choose(self, questions: Sequence[Question], pictures: Sequence[bytes], priority: int) -> list[Choice]:
        return self._engine(priority, bool(pictures)).choose(
            questions, LazyImages(pictures), priority=priority
        )

    def fill_in(self, prompt: str, schema: Mapping[str, Any], max_tokens: int, priority: int) -> str | None:
        if not self._is_capable():
            return None
        return (
            self._engine(priority, False)
            .generate(prompt, (), max_tokens, schema=schema, priority=priority)
            .text
        )
