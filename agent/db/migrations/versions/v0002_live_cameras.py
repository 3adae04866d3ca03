"""Segments, cameras' health, zones and lines, watched folders, and what retention needs of events."""

import secrets
from pathlib import PurePosixPath

import sqlalchemy as sa
from alembic import op

from agent.db.migrations.versions.v0001_first_tables import ID, INSTANT, _index, _reference, _required, _table

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    _create_health()
    _create_files()
    _create_places()
    _extend_events()
    _table(
        "notes",
        _required("name", sa.String()),
        _required("value", sa.String()),
        sa.UniqueConstraint("name", name="uq_notes_name"),
    )
    note = sa.text("INSERT INTO notes (name, value) VALUES ('store_id', :value)")
    op.execute(note.bindparams(value=secrets.token_hex(8)))


def _create_health() -> None:
    _table(
        "live_cameras",
        _required("camera_id", ID),
        _required("heard_at", INSTANT),
        sa.Column("seen_at", INSTANT),
        sa.Column("removed_at", INSTANT),
        _required("state", sa.String()),
        _required("is_recording", sa.Boolean()),
        sa.Column("decoding", sa.String()),
        _required("faults", sa.JSON()),
        _required("privacy", sa.JSON()),
        _reference("live_cameras", "camera_id", "cameras"),
        sa.UniqueConstraint("camera_id", name="uq_live_cameras_camera_id"),
    )
    _table(
        "spans",
        _required("camera_id", ID),
        _required("state", sa.String()),
        _required("start_at", INSTANT),
        _required("end_at", INSTANT),
        _reference("spans", "camera_id", "cameras"),
    )
    _index("spans", "camera_id", "end_at")


def _create_files() -> None:
    _table(
        "segments",
        _required("camera_id", ID),
        _required("file", sa.String()),
        _required("start_at", INSTANT),
        _required("end_at", INSTANT),
        _required("size_bytes", sa.BigInteger()),
        _required("worth", sa.String()),
        _required("kept_since", INSTANT),
        _reference("segments", "camera_id", "cameras"),
        sa.UniqueConstraint("file", name="uq_segments_file"),
    )
    _index("segments", "camera_id", "end_at")
    _index("segments", "worth", "kept_since")
    _table(
        "folder_files",
        _required("camera_id", ID),
        _required("path", sa.LargeBinary()),
        _required("version", sa.String()),
        sa.Column("fault", sa.String()),
        _reference("folder_files", "camera_id", "cameras"),
        sa.UniqueConstraint("camera_id", "path", name="uq_folder_files_camera_id_path"),
    )
    _table("discards", _required("file", sa.String()))


def _create_places() -> None:
    _table(
        "stays",
        _required("track_id", ID),
        _required("zone", sa.String()),
        _required("start_at", INSTANT),
        _required("end_at", INSTANT),
        _reference("stays", "track_id", "tracks", "CASCADE"),
    )
    _index("stays", "track_id")
    _table(
        "crossings",
        _required("track_id", ID),
        _required("line", sa.String()),
        _required("direction", sa.String()),
        _required("crossed_at", INSTANT),
        _reference("crossings", "track_id", "tracks", "CASCADE"),
    )
    _index("crossings", "track_id")


def _extend_events() -> None:
    for column in (
        sa.Column("clip_masks", sa.String()),
        sa.Column("folder", sa.String()),
        sa.Column("size_bytes", sa.BigInteger(), nullable=False, server_default="0"),
        sa.Column("kept_since", INSTANT, nullable=False, server_default="0"),
        sa.Column("is_ongoing", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.Column("is_protected", sa.Boolean(), nullable=False, server_default=sa.false()),
    ):
        op.add_column("events", column)
    op.execute(
        "UPDATE events SET kept_since = "
        "coalesce((SELECT imported_at FROM recordings WHERE recordings.id = recording_id), end_at)"
    )
    connection = op.get_bind()
    a_file = "coalesce(clip_file, (SELECT min(file) FROM pictures WHERE event_id = events.id))"
    for event_id, file in connection.execute(sa.text(f"SELECT id, {a_file} FROM events")).all():
        if file is not None:
            values = {"id": event_id, "folder": str(PurePosixPath(file).parent)}
            connection.execute(sa.text("UPDATE events SET folder = :folder WHERE id = :id"), values)
    op.create_index("ix_events_folder", "events", ["folder"], unique=True)
    for name in ("kept_since", "is_ongoing", "is_protected"):
        _index("events", name)
