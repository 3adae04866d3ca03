"""The tables of users and their keys. Every change here needs a migration."""

from datetime import datetime

from sqlmodel import Field

from agent.store.tables import ID, NEVER_REUSE_IDS, Instant, Row


class UserRow(Row, table=True):
    __tablename__ = "users"
    __table_args__ = (NEVER_REUSE_IDS,)

    name: str
    folded_name: str = Field(unique=True)
    role: str
    password_hash: str


class KeyRow(Row, table=True):
    """A session, an API token or a phone's pairing. Only the SHA-256 of its secret is kept."""

    __tablename__ = "keys"
    __table_args__ = (NEVER_REUSE_IDS,)

    kind: str
    digest: str = Field(unique=True)
    name: str
    """Of the session's browser, of the token, or of the phone's camera."""
    role: str | None = None
    """A session has its user's."""
    user_id: int | None = Field(
        default=None, foreign_key="users.id", ondelete="CASCADE", sa_type=ID, index=True
    )
    made_at: datetime = Field(sa_type=Instant)
    used_at: datetime | None = Field(default=None, sa_type=Instant)
