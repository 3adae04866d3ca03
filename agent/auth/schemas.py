"""The models of users and tokens. Their JSON is public."""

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
    """A session, an API token or a phone's pairing, without its secret."""

    id: int
    kind: TokenKind
    name: str
    role: Role | None
    """None for a phone."""
    user: str | None
    """The session's user, or the user who created the API token in the dashboard."""
    made_at: Timestamp
    used_at: Timestamp | None


class IssuedToken(TokenInfo):
    token: str
    """The secret. It is not stored, so it cannot be shown again."""


@dataclass(frozen=True, slots=True)
class Principal:
    """Who made an authenticated request."""

    token_id: int
    kind: TokenKind
    name: str
    """The name of the user, of the API token, or of the phone's camera."""
    role: Role | None
    user_id: int | None
    creator_id: int | None = None
    """For an API token, the user who created it."""

    @property
    def is_admin(self) -> bool:
        return self.role == "admin"
