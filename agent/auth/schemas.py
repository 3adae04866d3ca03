"""What the agent returns of users and keys. The JSON of these models is public."""

from dataclasses import dataclass
from typing import Literal

from agent.schemas import Result, Timestamp

Role = Literal["admin", "viewer"]
TokenKind = Literal["session", "token", "phone"]


class User(Result):
    id: int
    name: str
    role: Role


class TokenInfo(Result):
    id: int
    kind: TokenKind
    name: str
    role: Role | None
    """A phone has none."""
    user: str | None
    """Whose session it is, or who made the token in the dashboard."""
    made_at: Timestamp
    used_at: Timestamp | None


class IssuedToken(TokenInfo):
    token: str
    """It is not stored, so it cannot be shown again."""


@dataclass(frozen=True, slots=True)
class Principal:
    """Whoever has shown a key."""

    token_id: int
    kind: TokenKind
    name: str
    """Of the user, the token, or the phone's camera."""
    role: Role | None
    user_id: int | None
    creator_id: int | None = None
    """The user who made this token."""

    @property
    def is_admin(self) -> bool:
        return self.role == "admin"
