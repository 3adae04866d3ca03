"""Checks that the media folder belongs to this database. A marker file in it holds the database's id."""

import time
from enum import Enum

from sqlmodel import Session, col, select

from agent.db.database import STORE_ID, read_meta
from agent.db.media_folder import MediaFolder
from agent.db.tables import ImageRow, SegmentRow
from agent.errors import StoreError
from camera.recording.segments import segment_paths, start_of
from common.files import write_private

MARKER_NAME = "store-id"
FIRST_START_S = 600
"""Footage that is newer than this may be from the first start, when the recorder starts before the database.
"""
_UNKNOWN_ID = "unknown"


class MediaState(Enum):
    """Whether the media folder matches the database. Each value is the message for the owner."""

    OK = ""
    MISSING = (
        "{media} lacks the files that the database lists, so new events get no pictures and no old footage "
        "is removed: mount its disk again, or run `gatepost reindex --forget-missing` if the files are gone "
        "for good, as after restoring a backup on a new machine"
    )
    FOREIGN = (
        "{media} holds footage that the database does not know, and none of that will be deleted: "
        "run `gatepost reindex` to add it"
    )

    def explain(self, media: MediaFolder) -> str:
        return self.value.format(media=media.root)


def check_media(session: Session, media: MediaFolder) -> MediaState:
    """Returns the media folder's state, and changes nothing."""
    marker = _read_marker(media)
    if not _has_entries(media, "recordings") and _newest_file(session, SegmentRow):
        # The recordings may be on a disk of their own.
        return MediaState.MISSING
    if marker is not None:
        return MediaState.OK if marker == read_meta(session, STORE_ID) else MediaState.FOREIGN
    if files := list(filter(None, (_newest_file(session, SegmentRow), _newest_file(session, ImageRow)))):
        return MediaState.OK if any(media.path(file).exists() for file in files) else MediaState.MISSING
    if media.root.is_symlink() and not media.root.exists():
        return MediaState.MISSING
    oldest = next(segment_paths(media.data), None)
    has_old_footage = oldest is not None and time.time() - start_of(oldest) > FIRST_START_S
    return MediaState.FOREIGN if has_old_footage or _has_entries(media, "events") else MediaState.OK


def require_media(session: Session, media: MediaFolder) -> MediaState:
    """Raises `StoreError` if the folder's files are missing, and otherwise returns its state.

    A folder without a marker gets one now, before new files make its origin unclear.
    """
    state = check_media(session, media)
    if state is MediaState.MISSING:
        raise StoreError(state.explain(media))
    if _read_marker(media) is None:
        _write_marker(media, read_meta(session, STORE_ID) if state is MediaState.OK else None)
    return state


def adopt_media(session: Session, media: MediaFolder) -> None:
    """Marks the folder as belonging to this database."""
    _write_marker(media, read_meta(session, STORE_ID))


def _write_marker(media: MediaFolder, store_id: str | None) -> None:
    try:
        media.root.mkdir(mode=0o700, exist_ok=True)
        write_private(media.path(MARKER_NAME), f"{store_id or _UNKNOWN_ID}\n".encode())
    except OSError as error:
        raise StoreError(f"cannot write to {media.root}: {error.strerror}") from error


def _read_marker(media: MediaFolder) -> str | None:
    try:
        return media.path(MARKER_NAME).read_text(encoding="utf-8-sig", errors="replace").strip()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise StoreError(f"cannot read {media.root}: {error.strerror}") from error


def _has_entries(media: MediaFolder, folder: str) -> bool:
    return any(media.path(folder).glob("*"))


def _newest_file(session: Session, table: type[SegmentRow | ImageRow]) -> str | None:
    return session.exec(select(table.file).order_by(col(table.id).desc()).limit(1)).first()
