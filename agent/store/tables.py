"""The tables. Every change here needs a migration."""

from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Any

from sqlalchemy import JSON, BigInteger, Dialect, Index, Integer, MetaData, TypeDecorator, UniqueConstraint
from sqlmodel import Field, SQLModel

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)
# SQLite's INTEGER has 64 bits already, and is the only type that it will count up.
ID: Any = BigInteger().with_variant(Integer(), "sqlite")
MAX_ID = 2**63 - 1
NEVER_REUSE_IDS = {"sqlite_autoincrement": True}


class Instant(TypeDecorator[datetime]):
    """Microseconds since 1970 in UTC, which sort and subtract alike in every database."""

    impl = BigInteger
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> int | None:
        return None if value is None else (value - EPOCH) // MICROSECOND

    def process_result_value(self, value: int | None, dialect: Dialect) -> datetime | None:
        return None if value is None else EPOCH + value * MICROSECOND


class PictureKind(StrEnum):
    FRAME = "frame"
    CROP = "crop"


class JobKind(StrEnum):
    EMBED = "embed"
    DESCRIBE = "describe"


class JobState(StrEnum):
    PENDING = "pending"
    DONE = "done"
    FAILED = "failed"


class Row(SQLModel):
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
    __tablename__ = "cameras"
    __table_args__ = (NEVER_REUSE_IDS,)

    name: str
    folded_name: str = Field(unique=True)


class RecordingRow(Row, table=True):
    """An imported file. Until `finished_at` is set, `end_at` is only what its header promises."""

    __tablename__ = "recordings"
    __table_args__ = (Index(None, "camera_id", "start_at"), NEVER_REUSE_IDS)

    camera_id: int = Field(foreign_key="cameras.id", sa_type=ID)
    camera_given: bool
    sha256: str = Field(index=True)
    source_path: str
    media_token: str = Field(unique=True)
    start_source: str
    start_at: datetime = Field(sa_type=Instant)
    end_at: datetime = Field(sa_type=Instant)
    analysed_until: datetime = Field(sa_type=Instant)
    width: int
    height: int
    warnings: list[str] = Field(default_factory=list, sa_type=JSON)
    imported_at: datetime = Field(sa_type=Instant)
    finished_at: datetime | None = Field(default=None, sa_type=Instant)


class EventRow(Row, table=True):
    __tablename__ = "events"
    __table_args__ = (Index(None, "camera_id", "start_at"), NEVER_REUSE_IDS)

    camera_id: int = Field(foreign_key="cameras.id", sa_type=ID)
    recording_id: int | None = Field(default=None, foreign_key="recordings.id", sa_type=ID, index=True)
    start_at: datetime = Field(sa_type=Instant, index=True)
    end_at: datetime = Field(sa_type=Instant, index=True)
    description: str
    described_by: str
    clip_file: str | None = None
    clip_start_at: datetime | None = Field(default=None, sa_type=Instant)
    clip_end_at: datetime | None = Field(default=None, sa_type=Instant)


class TrackRow(Row, table=True):
    """Each point of `path` is [seconds after `start_at`, left, top, right, bottom]."""

    __tablename__ = "tracks"
    __table_args__ = (Index(None, "label", "start_at"), NEVER_REUSE_IDS)

    event_id: int = Field(foreign_key="events.id", ondelete="CASCADE", sa_type=ID, index=True)
    label: str
    confidence: float
    start_at: datetime = Field(sa_type=Instant)
    end_at: datetime = Field(sa_type=Instant)
    path: list[list[float]] = Field(sa_type=JSON)


class PictureRow(Row, table=True):
    """`rank` orders an event's frames, or a track's crops, from 0 for the best."""

    __tablename__ = "pictures"
    __table_args__ = (NEVER_REUSE_IDS,)

    event_id: int = Field(foreign_key="events.id", ondelete="CASCADE", sa_type=ID, index=True)
    track_id: int | None = Field(
        default=None, foreign_key="tracks.id", ondelete="CASCADE", sa_type=ID, index=True
    )
    kind: str
    rank: int
    taken_at: datetime = Field(sa_type=Instant)
    file: str


class EmbeddingRow(Row, table=True):
    """`vector` is little-endian float32, of unit length."""

    __tablename__ = "embeddings"
    __table_args__ = (UniqueConstraint("picture_id", "model"), NEVER_REUSE_IDS)

    picture_id: int = Field(foreign_key="pictures.id", ondelete="CASCADE", sa_type=ID)
    model: str
    vector: bytes


class JobRow(Row, table=True):
    __tablename__ = "jobs"
    __table_args__ = (UniqueConstraint("event_id", "kind"), Index(None, "state", "priority"), NEVER_REUSE_IDS)

    event_id: int = Field(foreign_key="events.id", ondelete="CASCADE", sa_type=ID)
    kind: str
    priority: int
    state: str = JobState.PENDING.value
    attempts: int = 0
    due_at: datetime = Field(sa_type=Instant)
    last_error: str | None = None
