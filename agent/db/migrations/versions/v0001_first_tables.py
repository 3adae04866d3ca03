"""Cameras, recordings, events, tracks, pictures, embeddings, jobs and the text index."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from agent.db.backend import is_postgres
from agent.db.tables import VECTOR

revision = "0001"
down_revision = None

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
INSTANT = sa.BigInteger()

_ON_SQLITE = (
    "CREATE VIRTUAL TABLE event_text USING "
    "fts5(description, labels, tokenize='porter unicode61 remove_diacritics 2')",
)
_ON_POSTGRES = (
    "CREATE TEXT SEARCH DICTIONARY gatepost_stems (TEMPLATE = snowball, LANGUAGE = english)",
    "CREATE TEXT SEARCH CONFIGURATION gatepost_words (COPY = simple)",
    "ALTER TEXT SEARCH CONFIGURATION gatepost_words ALTER MAPPING FOR asciiword, word WITH gatepost_stems",
    "CREATE TABLE event_text (rowid BIGINT CONSTRAINT pk_event_text PRIMARY KEY, "
    "description VARCHAR NOT NULL, labels VARCHAR NOT NULL, words TSVECTOR NOT NULL)",
    "CREATE INDEX ix_event_text_words ON event_text USING gin (words)",
    # A vector stays in its row, or a search would fetch each one from a side table.
    "ALTER TABLE embeddings ALTER vector SET STORAGE MAIN",
    # SQLite cannot hold NaN, and the nightly backup is a SQLite file.
    "ALTER TABLE tracks ADD CONSTRAINT ck_tracks_confidence CHECK (confidence <> 'NaN')",
    "CREATE TABLE gatepost_writer (name VARCHAR CONSTRAINT pk_gatepost_writer PRIMARY KEY)",
)


def upgrade() -> None:
    _create_sources()
    _create_events()
    _create_pictures()
    _create_jobs()
    for statement in _ON_POSTGRES if is_postgres(op.get_bind()) else _ON_SQLITE:
        op.execute(statement)


def _create_sources() -> None:
    _table(
        "cameras",
        _required("name", sa.String()),
        _required("folded_name", sa.String()),
        sa.UniqueConstraint("folded_name", name="uq_cameras_folded_name"),
    )
    _table(
        "recordings",
        _required("camera_id", ID),
        _required("camera_given", sa.Boolean()),
        _required("sha256", sa.String()),
        _required("source_path", sa.String()),
        _required("media_token", sa.String()),
        _required("start_source", sa.String()),
        _required("start_at", INSTANT),
        _required("end_at", INSTANT),
        _required("analysed_until", INSTANT),
        _required("width", sa.Integer()),
        _required("height", sa.Integer()),
        _required("warnings", sa.JSON()),
        _required("imported_at", INSTANT),
        sa.Column("finished_at", INSTANT),
        _reference("recordings", "camera_id", "cameras"),
        sa.UniqueConstraint("media_token", name="uq_recordings_media_token"),
    )
    _index("recordings", "sha256")
    _index("recordings", "camera_id", "start_at")


def _create_events() -> None:
    _table(
        "events",
        _required("camera_id", ID),
        sa.Column("recording_id", ID),
        _required("start_at", INSTANT),
        _required("end_at", INSTANT),
        _required("description", sa.String()),
        _required("described_by", sa.String()),
        sa.Column("clip_file", sa.String()),
        sa.Column("clip_start_at", INSTANT),
        sa.Column("clip_end_at", INSTANT),
        _reference("events", "camera_id", "cameras"),
        _reference("events", "recording_id", "recordings"),
    )
    _index("events", "recording_id")
    _index("events", "start_at")
    _index("events", "end_at")
    _index("events", "camera_id", "start_at")
    _table(
        "tracks",
        _required("event_id", ID),
        _required("label", sa.String()),
        _required("confidence", sa.Float()),
        _required("start_at", INSTANT),
        _required("end_at", INSTANT),
        _required("path", sa.JSON()),
        _reference("tracks", "event_id", "events", "CASCADE"),
    )
    _index("tracks", "event_id")
    _index("tracks", "label", "start_at")


def _create_pictures() -> None:
    _table(
        "pictures",
        _required("event_id", ID),
        sa.Column("track_id", ID),
        _required("kind", sa.String()),
        _required("rank", sa.Integer()),
        _required("taken_at", INSTANT),
        _required("file", sa.String()),
        _reference("pictures", "event_id", "events", "CASCADE"),
        _reference("pictures", "track_id", "tracks", "CASCADE"),
    )
    _index("pictures", "event_id")
    _index("pictures", "track_id")
    _table(
        "embeddings",
        _required("picture_id", ID),
        _required("model", sa.String()),
        _required("vector", VECTOR),
        _reference("embeddings", "picture_id", "pictures", "CASCADE"),
        sa.UniqueConstraint("picture_id", "model", name="uq_embeddings_picture_id_model"),
    )


def _create_jobs() -> None:
    _table(
        "jobs",
        _required("event_id", ID),
        _required("kind", sa.String()),
        _required("priority", sa.Integer()),
        _required("state", sa.String()),
        _required("attempts", sa.Integer()),
        _required("due_at", INSTANT),
        sa.Column("last_error", sa.String()),
        _reference("jobs", "event_id", "events", "CASCADE"),
        sa.UniqueConstraint("event_id", "kind", name="uq_jobs_event_id_kind"),
    )
    _index("jobs", "state", "priority")


def _table(name: str, *parts: sa.schema.SchemaItem) -> None:
    key = sa.PrimaryKeyConstraint("id", name=f"pk_{name}")
    op.create_table(name, _required("id", ID), *parts, key, sqlite_autoincrement=True)


def _required(name: str, kind: sa.types.TypeEngine[Any]) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False)


def _reference(table: str, column: str, parent: str, ondelete: str | None = None) -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint([column], [f"{parent}.id"], name=f"fk_{table}_{column}", ondelete=ondelete)


def _index(table: str, *columns: str) -> None:
    op.create_index("_".join(("ix", table, *columns)), table, columns)
