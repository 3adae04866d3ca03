"""Users, and the keys of sessions, API tokens and phones."""

import sqlalchemy as sa

from agent.db.migrations.versions.v0001_first_tables import ID, INSTANT, _index, _reference, _required, _table

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    _table(
        "users",
        *(_required(name, sa.String()) for name in ("name", "folded_name", "role", "password_hash")),
        sa.UniqueConstraint("folded_name", name="uq_users_folded_name"),
    )
    _table(
        "keys",
        *(_required(name, sa.String()) for name in ("kind", "digest", "name")),
        sa.Column("role", sa.String()),
        sa.Column("user_id", ID),
        _required("made_at", INSTANT),
        sa.Column("used_at", INSTANT),
        _reference("keys", "user_id", "users", "CASCADE"),
        sa.UniqueConstraint("digest", name="uq_keys_digest"),
    )
    _index("keys", "user_id")
