"""The tables of cameras, footage, events, jobs and users. Every change here needs a migration."""

import struct
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Any

import numpy as np
from sqlalchemy import (
    JSON,
    BigInteger,
    ColumnElement,
    Dialect,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    TypeDecorator,
    UniqueConstraint,
    func,
)
from sqlalchemy.types import UserDefinedType
from sqlmodel import Field, SQLModel

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)
# SQLite's INTEGER already has 64 bits, and is the only type that it auto-increments.
ID: Any = BigInteger().with_variant(Integer(), "sqlite")
MAX_ID = 2**63 - 1
NEVER_REUSE_IDS = {"sqlite_autoincrement": True}


class PgVector(UserDefinedType[bytes]):
    """pgvector's column type. Python sees little-endian float32 bytes, as with SQLite.

    It has no fixed width, because each embedding model has its own.
    """

    cache_ok = True

    def get_col_spec(self, **_: object) -> str:
        return "VECTOR"

    def bind_processor(self, dialect: Dialect) -> Callable[[bytes | None], str | None]:
        return lambda value: None if value is None else str(np.frombuffer(value, "<f4").tolist())

    def column_expression(self, colexpr: ColumnElement[bytes]) -> ColumnElement[bytes]:
        return func.vector_send(colexpr, type_=self)

    def result_processor(self, dialect: Dialect, coltype: object) -> Callable[[bytes], bytes]:
        return lambda wire: np.frombuffer(wire, ">f4", offset=4).astype("<f4").tobytes()


def to_wire(vector: bytes) -> bytes:
    """Converts a vector to pgvector's binary form: the width, two unused bytes, and big-endian floats."""
    numbers = np.frombuffer(vector, "<f4")
    return struct.pack(">HH", len(numbers), 0) + numbers.astype(">f4").tobytes()


VECTOR: Any = LargeBinary().with_variant(PgVector(), "postgresql")


class UtcMicroseconds(TypeDecorator[datetime]):
    """Stores a time as microseconds since 1970 in UTC, which sort and subtract alike in every database."""

    impl = BigInteger
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> int | None:
        return None if value is None else (value - EPOCH) // MICROSECOND

    def process_result_value(self, value: int | None, dialect: Dialect) -> datetime | None:
        return None if value is None else EPOCH + value * MICROSECOND


class ImageKind(StrEnum):
    FRAME = "frame"
    CROP = "crop"


class JobKind(StrEnum):
    EMBED = "embed"
    DESCRIBE = "describe"


class JobState(StrEnum):
    PENDING = "pending"
    DONE = "done"
    FAILED = "failed"


class RetentionClass(StrEnum):
    """Why a segment is kept, which decides for how long. It is stored in the `worth` column."""

    EVENT = "event"
    QUIET = "quiet"
    SPARE = "spare"
    """It has no event, and its camera is set to keep only events."""


class SpanState(StrEnum):
    """What a camera, its recording or its analysis was doing during a span of time."""

    ONLINE = "online"
    WATCHED = "watched"
    OFFLINE = "offline"
    FROZEN = "frozen"
    COVERED = "covered"
    UNANALYSED = "unanalysed"
    NOT_RECORDED = "not_recorded"
    DOWN = "down"
    EXPIRED = "expired"
    DELETED = "deleted"


class Row(SQLModel):
    """The base of every table."""

    # A later migration can alter a constraint only if it has a name.
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )

    id: int = Field(default=None, primary_key=True, sa_type=ID)


class CameraRow(Row, table=True):
    """A camera that has stored data. Its settings are in `cameras.json`."""

    __tablename__ = "cameras"
    __table_args__ = (NEVER_REUSE_IDS,)

    name: str
    folded_name: str = Field(unique=True)


class LiveCameraRow(Row, table=True):
    """The latest status that `serve` stored for a configured camera."""

    __tablename__ = "live_cameras"
    __table_args__ = (NEVER_REUSE_IDS,)

    camera_id: int = Field(foreign_key="cameras.id", sa_type=ID, unique=True)
    heard_at: datetime = Field(sa_type=UtcMicroseconds)
    seen_at: datetime | None = Field(default=None, sa_type=UtcMicroseconds)
    removed_at: datetime | None = Field(default=None, sa_type=UtcMicroseconds)
    state: str = "down"
    is_recording: bool = False
    decoding: str | None = None
    faults: list[str] = Field(default_factory=list, sa_type=JSON)
    privacy: list[dict[str, Any]] = Field(default_factory=list, sa_type=JSON)


class SpanRow(Row, table=True):
    """A span of time that a camera spent in one `SpanState`. Spans of different states may overlap."""

    __tablename__ = "spans"
    __table_args__ = (Index(None, "camera_id", "end_at"), NEVER_REUSE_IDS)

    camera_id: int = Field(foreign_key="cameras.id", sa_type=ID)
    state: str
    start_at: datetime = Field(sa_type=UtcMicroseconds)
    end_at: datetime = Field(sa_type=UtcMicroseconds)


class SegmentRow(Row, table=True):
    """A finished file of a live camera's recording."""

    __tablename__ = "segments"
    __table_args__ = (Index(None, "camera_id", "end_at"), Index(None, "worth", "kept_since"), NEVER_REUSE_IDS)

    camera_id: int = Field(foreign_key="cameras.id", sa_type=ID)
    file: str = Field(unique=True)
    start_at: datetime = Field(sa_type=UtcMicroseconds)
    end_at: datetime = Field(sa_type=UtcMicroseconds)
    size_bytes: int = Field(sa_type=BigInteger)
    worth: str
    kept_since: datetime = Field(sa_type=UtcMicroseconds)


class FolderFileRow(Row, table=True):
    """A file in a watched folder that was imported, or refused with the error in `fault`."""

    __tablename__ = "folder_files"
    __table_args__ = (UniqueConstraint("camera_id", "path"), NEVER_REUSE_IDS)

    camera_id: int = Field(foreign_key="cameras.id", sa_type=ID)
    path: bytes
    version: str
    fault: str | None = None


class PendingDeleteRow(Row, table=True):
    """A file of a removed event that has not been deleted from the disk yet."""

    __tablename__ = "discards"
    __table_args__ = (NEVER_REUSE_IDS,)

    file: str


class MetaRow(Row, table=True):
    """A key and its value, for the database as a whole."""

    __tablename__ = "notes"
    __table_args__ = (NEVER_REUSE_IDS,)

    name: str = Field(unique=True)
    value: str


class RecordingRow(Row, table=True):
    """An imported video file. Until `finished_at` is set, `end_at` is an estimate from its header."""

    __tablename__ = "recordings"
    __table_args__ = (Index(None, "camera_id", "start_at"), NEVER_REUSE_IDS)

    camera_id: int = Field(foreign_key="cameras.id", sa_type=ID)
    camera_given: bool
    sha256: str = Field(index=True)
    source_path: str
    media_token: str = Field(unique=True)
    start_source: str
    start_at: datetime = Field(sa_type=UtcMicroseconds)
    end_at: datetime = Field(sa_type=UtcMicroseconds)
    analysed_until: datetime = Field(sa_type=UtcMicroseconds)
    width: int
    height: int
    warnings: list[str] = Field(default_factory=list, sa_type=JSON)
    imported_at: datetime = Field(sa_type=UtcMicroseconds)
    finished_at: datetime | None = Field(default=None, sa_type=UtcMicroseconds)


class EventRow(Row, table=True):
    """An event. If `recording_id` is None it is from a live camera, and its clip is cut from segments."""

    __tablename__ = "events"
    __table_args__ = (Index(None, "camera_id", "start_at", "end_at"), NEVER_REUSE_IDS)

    camera_id: int = Field(foreign_key="cameras.id", sa_type=ID)
    recording_id: int | None = Field(default=None, foreign_key="recordings.id", sa_type=ID, index=True)
    start_at: datetime = Field(sa_type=UtcMicroseconds, index=True)
    end_at: datetime = Field(sa_type=UtcMicroseconds, index=True)
    description: str
    described_by: str
    clip_file: str | None = None
    clip_start_at: datetime | None = Field(default=None, sa_type=UtcMicroseconds)
    clip_end_at: datetime | None = Field(default=None, sa_type=UtcMicroseconds)
    clip_masks: str | None = None
    folder: str | None = Field(default=None, index=True, unique=True)
    size_bytes: int = Field(default=0, sa_type=BigInteger)
    kept_since: datetime = Field(default=EPOCH, sa_type=UtcMicroseconds, index=True)
    is_ongoing: bool = Field(default=False, index=True)
    is_protected: bool = Field(default=False, index=True)


class TrackRow(Row, table=True):
    """An object that was tracked in an event.

    Each point of `path` is [seconds after `start_at`, left, top, right, bottom].
    """

    __tablename__ = "tracks"
    # These indexes cover the counting queries, which then need not read the large `path` column.
    __table_args__ = (
        Index(None, "start_at", "end_at", "label", "event_id"),
        Index(None, "event_id", "label", "start_at", "end_at"),
        NEVER_REUSE_IDS,
    )

    event_id: int = Field(foreign_key="events.id", ondelete="CASCADE", sa_type=ID)
    label: str
    confidence: float
    start_at: datetime = Field(sa_type=UtcMicroseconds)
    end_at: datetime = Field(sa_type=UtcMicroseconds)
    path: list[list[float]] = Field(sa_type=JSON)


class ZoneVisitRow(Row, table=True):
    """The time that a track spent in a zone."""

    __tablename__ = "stays"
    __table_args__ = (NEVER_REUSE_IDS,)

    track_id: int = Field(foreign_key="tracks.id", ondelete="CASCADE", sa_type=ID, index=True)
    zone: str
    start_at: datetime = Field(sa_type=UtcMicroseconds)
    end_at: datetime = Field(sa_type=UtcMicroseconds)


class CrossingRow(Row, table=True):
    """A track's crossing of a line."""

    __tablename__ = "crossings"
    __table_args__ = (NEVER_REUSE_IDS,)

    track_id: int = Field(foreign_key="tracks.id", ondelete="CASCADE", sa_type=ID, index=True)
    line: str
    direction: str
    crossed_at: datetime = Field(sa_type=UtcMicroseconds)


class ImageRow(Row, table=True):
    """A JPEG file of an event. `rank` orders an event's frames, or a track's crops, from 0 for the best."""

    __tablename__ = "pictures"
    __table_args__ = (NEVER_REUSE_IDS,)

    event_id: int = Field(foreign_key="events.id", ondelete="CASCADE", sa_type=ID, index=True)
    track_id: int | None = Field(
        default=None, foreign_key="tracks.id", ondelete="CASCADE", sa_type=ID, index=True
    )
    kind: str
    rank: int
    taken_at: datetime = Field(sa_type=UtcMicroseconds)
    file: str


class EmbeddingRow(Row, table=True):
    """An image's embedding by one model. `vector` is little-endian float32, of unit length."""

    __tablename__ = "embeddings"
    __table_args__ = (UniqueConstraint("picture_id", "model"), NEVER_REUSE_IDS)

    picture_id: int = Field(foreign_key="pictures.id", ondelete="CASCADE", sa_type=ID)
    model: str
    vector: bytes = Field(sa_type=VECTOR)


class IndexBlockRow(Row, table=True):
    """A block of the binary index of embeddings. `vectors.py` describes its layout."""

    __tablename__ = "sketches"
    __table_args__ = (NEVER_REUSE_IDS,)

    model: str
    first_id: int = Field(sa_type=BigInteger)
    last_id: int = Field(sa_type=BigInteger)
    least_event_id: int = Field(sa_type=BigInteger)
    greatest_event_id: int = Field(sa_type=BigInteger)
    is_stale: bool = False
    count: int
    content: bytes


class TurnRow(Row, table=True):
    """A question and its answer in a conversation. `memory` is the state for follow-ups, as JSON."""

    __tablename__ = "turns"
    __table_args__ = (NEVER_REUSE_IDS,)

    conversation: str = Field(index=True)
    asked_at: datetime = Field(sa_type=UtcMicroseconds)
    question: str
    answer: str
    memory: str | None = None
    result: str | None = None
    """The whole answer as JSON, so that it can be shown again."""


class ReferenceImageRow(Row, table=True):
    """A crop of an object that the owner has named. It is kept after its event is removed."""

    __tablename__ = "examples"
    __table_args__ = (NEVER_REUSE_IDS,)

    name: str
    folded_name: str = Field(index=True)
    label: str
    event_id: int = Field(sa_type=BigInteger)
    camera_id: int = Field(foreign_key="cameras.id", sa_type=ID)
    region: list[float] = Field(sa_type=JSON)
    """The part of the frame that contains the crop."""
    jpeg: bytes


class JobRow(Row, table=True):
    """A model job for an event."""

    __tablename__ = "jobs"
    __table_args__ = (UniqueConstraint("event_id", "kind"), Index(None, "state", "priority"), NEVER_REUSE_IDS)

    event_id: int = Field(foreign_key="events.id", ondelete="CASCADE", sa_type=ID)
    kind: str
    priority: int
    state: str = JobState.PENDING.value
    attempts: int = 0
    due_at: datetime = Field(sa_type=UtcMicroseconds)
    last_error: str | None = None


class UserRow(Row, table=True):
    """Someone who can log in."""

    __tablename__ = "users"
    __table_args__ = (NEVER_REUSE_IDS,)

    name: str
    folded_name: str = Field(unique=True)
    role: str
    password_hash: str


class TokenRow(Row, table=True):
    """A session, an API token or a phone's pairing. Only the SHA-256 of its secret is stored."""

    __tablename__ = "keys"
    __table_args__ = (NEVER_REUSE_IDS,)

    kind: str
    digest: str = Field(unique=True)
    name: str
    """The name of the session's browser, of the API token, or of the phone's camera."""
    role: str | None = None
    """None for a session, which has its user's role."""
    user_id: int | None = Field(
        default=None, foreign_key="users.id", ondelete="CASCADE", sa_type=ID, index=True
    )
    made_at: datetime = Field(sa_type=UtcMicroseconds)
    used_at: datetime | None = Field(default=None, sa_type=UtcMicroseconds)
