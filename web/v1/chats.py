"""What these routes need of the engine. The wiring supplies it, from this process or from another."""

from dataclasses import dataclass
from typing import Protocol
from uuid import UUID

from vlm_engine import Chat, Generation, TokenScore


@dataclass(frozen=True)
class Refusal:
    """A value, so that it can come from another process."""

    status: int
    message: str
    code: str | None = None
    param: str | None = None


@dataclass(frozen=True)
class Ticket:
    id: UUID
    model: str


@dataclass(frozen=True)
class Seen:
    chars: int = 0
    scores: int = 0


@dataclass(frozen=True)
class News:
    text: str
    scores: tuple[TokenScore, ...]
    whole: Generation | None


class Chats(Protocol):
    def models(self) -> list[str] | Refusal: ...

    def begin(self, model: str, chat: Chat) -> Ticket | Refusal: ...

    def read(self, ticket: Ticket, seen: Seen | None) -> News | Refusal:
        """After a short wait, what has come since `seen`. Without that, nothing until it is whole."""

    def end(self, ticket: Ticket) -> None:
        """Cancels it, if it is still under way."""
