"""Conversations, named things, sketches of embeddings, and indexes from which alone tracks are counted."""

import sqlalchemy as sa
from alembic import op

from agent.db.migrations.versions.v0001_first_tables import ID, INSTANT, _index, _reference, _required, _table

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.drop_index("ix_events_camera_id_start_at", "events")
    op.drop_index("ix_tracks_label_start_at", "tracks")
    op.drop_index("ix_tracks_event_id", "tracks")
    _index("events", "camera_id", "start_at", "end_at")
    _index("tracks", "start_at", "end_at", "label", "event_id")
    _index("tracks", "event_id", "label", "start_at", "end_at")
    ranges = ("first_id", "last_id", "least_event_id", "greatest_event_id")
    _table(
        "sketches",
        _required("model", sa.String()),
        *(_required(name, sa.BigInteger()) for name in ranges),
        _required("is_stale", sa.Boolean()),
        _required("count", sa.Integer()),
        _required("content", sa.LargeBinary()),
    )
    _table(
        "turns",
        _required("conversation", sa.String()),
        _required("asked_at", INSTANT),
        _required("question", sa.String()),
        _required("answer", sa.String()),
        sa.Column("memory", sa.String()),
    )
    # A conversation's id may be longer than an entry of PostgreSQL's B-tree.
    op.create_index("ix_turns_conversation", "turns", ["conversation"], postgresql_using="hash")
    _table(
        "examples",
        _required("name", sa.String()),
        _required("folded_name", sa.String()),
        _required("label", sa.String()),
        _required("event_id", sa.BigInteger()),
        _required("camera_id", ID),
        _required("region", sa.JSON()),
        _required("jpeg", sa.LargeBinary()),
        _reference("examples", "camera_id", "cameras"),
    )
    _index("examples", "folded_name")
