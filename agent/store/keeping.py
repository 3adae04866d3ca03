"""The steps that store and remove an event, whether it is imported, live or restored."""

import logging
import re
from collections.abc import Iterable
from datetime import datetime, timedelta
from pathlib import Path

from sqlmodel import Session, col, delete, select, update

from agent.store.activities import Contents, picture_rows, put_contents
from agent.store.media import Media
from agent.store.sidecars import SIDECAR_NAME, write_sidecar
from agent.store.sketches import mark_stale
from agent.store.tables import DiscardRow, EventRow, SegmentRow, Worth
from agent.store.text_index import unindex_event
from common.drafts import remove_dead_drafts

log = logging.getLogger(__name__)

PADDING = timedelta(seconds=5)
_PICTURE_NAME = re.compile(r"(frame|crop)-[0-9a-f]{12}\.jpg")


def store_event(session: Session, media: Media, event: EventRow, contents: Contents) -> None:
    """Adds or updates an event whose files are on disk already."""
    put_contents(session, event, contents)
    write_sidecar(session, media, event)
    event.size_bytes = size_on_disk(session, media, event)
    if event.recording_id is None:
        footage = update(SegmentRow).where(
            col(SegmentRow.camera_id) == event.camera_id,
            col(SegmentRow.end_at) > event.start_at - PADDING,
            col(SegmentRow.start_at) < event.end_at + PADDING,
        )
        session.exec(footage.values(worth=Worth.EVENT))


def files_of(session: Session, event: EventRow) -> set[str]:
    files = {picture.file for picture in picture_rows(session, event.id)}
    return files | set(filter(None, (event.clip_file, event.folder and f"{event.folder}/{SIDECAR_NAME}")))


def size_on_disk(session: Session, media: Media, event: EventRow) -> int:
    paths = map(media.path, files_of(session, event))
    return sum(path.stat().st_size for path in paths if path.is_file())


def sweep_pictures(folder: Path, keep: Iterable[str]) -> None:
    """Deletes the pictures that earlier states of an event left in its folder."""
    names = {Path(file).name for file in keep}
    try:
        for path in folder.glob("*.jpg"):
            if path.name not in names and _PICTURE_NAME.fullmatch(path.name):
                path.unlink(missing_ok=True)
    except OSError as error:
        log.warning("Could not tidy %s: %s", folder, error.strerror)


def remove_event(session: Session, event: EventRow) -> None:
    """Its files are only noted here, for `delete_discards` to delete once this has been committed."""
    session.add_all(DiscardRow(file=file) for file in files_of(session, event))
    unindex_event(session, event.id)
    mark_stale(session, event.id)
    session.exec(delete(EventRow).where(col(EventRow.id) == event.id))


def delete_discards(session: Session, media: Media) -> None:
    for discard in session.exec(select(DiscardRow)).all():
        try:
            remove_dead_drafts(media.path(discard.file).parent)
            delete_file(media.path(discard.file), num_folders=2)
        except OSError as error:
            log.warning("Leaving %s of a removed event: %s", media.path(discard.file), error.strerror)
        session.delete(discard)


def delete_file(path: Path, num_folders: int) -> None:
    """Also removes up to `num_folders` of the folders around it, as far as that leaves them empty."""
    path.unlink(missing_ok=True)
    for folder in path.parents[:num_folders]:
        if folder.is_dir():
            if any(folder.iterdir()):
                return
            folder.rmdir()


def live_events_near(session: Session, camera_id: int, start: datetime, end: datetime) -> list[EventRow]:
    """Those whose padded span overlaps the given one."""
    near = select(EventRow).where(
        EventRow.camera_id == camera_id,
        # No live event lasts this long, and the bound keeps the search off the camera's whole past.
        EventRow.start_at > start - timedelta(hours=6),
        EventRow.start_at < end + PADDING,
        EventRow.end_at > start - PADDING,
    )
    return [event for event in session.exec(near) if event.recording_id is None]
