"""The kinds of model call, as values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Protocol
from uuid import UUID

import numpy as np

from vlm_engine import Chat, Generation, ModelError, TokenScore

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from vlm_engine import Choice, Question


# MERGED
# The one door to the models. Requests hold only JSON values and encoded pictures, so they can travel.


class Priority(IntEnum):
    """Lower goes first. The numbers are stored, and leave room between them."""

    ALERT = 10
    INTERACTIVE = 20
    DESCRIPTION = 30
    SCHEDULED = 40


@dataclass(frozen=True, slots=True)
class Embeddings:
    model: str
    vectors: NDArray[np.float32]
    """One row of unit length for each input. Only rows from the same model can be compared."""


class NoWorkerAvailable(ModelError):
    """No worker could be asked, which is no fault of the request."""


class InferenceClient(Protocol):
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


# MERGED
# What these routes need of the engine. The wiring supplies it, from this process or from another.


@dataclass(frozen=True)
class ChatRefusal:
    """A value, so that it can come from another process."""

    status: int
    message: str
    code: str | None = None
    param: str | None = None


@dataclass(frozen=True)
class ChatHandle:
    id: UUID
    model: str


@dataclass(frozen=True)
class ChatCursor:
    chars: int = 0
    scores: int = 0


@dataclass(frozen=True)
class ChatUpdate:
    text: str
    scores: tuple[TokenScore, ...]
    result: Generation | None


class ChatService(Protocol):
    def models(self) -> list[str] | ChatRefusal: ...

    def begin(self, model: str, chat: Chat) -> ChatHandle | ChatRefusal: ...

    def read(self, ticket: ChatHandle, seen: ChatCursor | None) -> ChatUpdate | ChatRefusal:
        """After a short wait, what has come since `seen`. Without that, nothing until it is whole."""

    def end(self, ticket: ChatHandle) -> None:
        """Cancels it, if it is still under way."""
