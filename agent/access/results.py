"""What the agent returns of users and keys. The JSON of these models is public."""

from dataclasses import dataclass
from typing import Literal

from agent.results import Moment, Result

Role = Literal["admin", "viewer"]
KeyKind = Literal["session", "token", "phone"]


class User(Result):
    id: int
    name: str
    role: Role


class Key(Result):
    id: int
    kind: KeyKind
    name: str
    role: Role | None
    """A phone has none."""
    user: str | None
    """Whose session it is, or who made the token in the dashboard."""
    made_at: Moment
    used_at: Moment | None


class NewKey(Key):
    token: str
    """It is not stored, so it cannot be shown again."""


@dataclass(frozen=True, slots=True)
class Caller:
    """Whoever has shown a key."""

    key_id: int
    kind: KeyKind
    name: str
    """Of the user, the token, or the phone's camera."""
    role: Role | None
    user_id: int | None
    maker_id: int | None = None
    """The user who made this token."""

    @property
    def is_admin(self) -> bool:
        return self.role == "admin"
