"""What the built-in engine and a remote one have in common."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from vlm_engine.chat import Chat
from vlm_engine.generation import Choice, Generation, Question

if TYPE_CHECKING:
    from PIL.Image import Image


class Responder(Protocol):
    """Any thread may ask. Every failure is a `ModelError`."""

    @property
    def model(self) -> str: ...

    def chat(self, chat: Chat, *, priority: int = 0) -> Generation: ...

    def generate(
        self,
        prompt: str,
        images: Sequence[Image] = (),
        max_tokens: int = 128,
        *,
        system: str | None = None,
        schema: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> Generation: ...

    def choose(
        self,
        questions: Sequence[str | Question],
        images: Sequence[Image] = (),
        *,
        system: str | None = None,
        priority: int = 0,
    ) -> list[Choice]: ...
