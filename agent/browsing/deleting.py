"""Deletes the events that an owner has chosen, with every copy of them that Gatepost keeps."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sqlmodel import Session, col, delete, func, select

from agent.browsing.mentions import remove_mentions
from agent.browsing.results import Deletion, EventRecording
from agent.clock import from_unix
from agent.errors import StoreError
from agent.footage.cache import ClipCache
from agent.footage.cutting import find_segments
from agent.footage.index import drop_segment
from agent.retention.holdings import Holds
from agent.site import Site
from agent.spans import Span
from agent.store import schema
from agent.store.database import DATABASE_NAME
from agent.store.health import add_span
from agent.store.keeping import (
    PADDING,
    delete_discards,
    delete_file,
    live_events_near,
    remove_event,
    sweep_pictures,
)
from agent.store.notes import STORE_ID, read_note
from agent.store.pairing import require_media
from agent.store.sidecars import SIDECAR_NAME
from agent.store.sketches import tidy_sketches
from agent.store.sqlite import BACKUP_FOLDER, SqliteFile
from agent.store.tables import (
    MAX_ID,
    CameraRow,
    DiscardRow,
    EventRow,
    ExampleRow,
    SegmentRow,
    SpanState,
    Worth,
)
from agent.store.text_index import drop_deleted_words
from camera.names import camera_key
from camera.recording.segments import is_being_written
from common.drafts import remove_dead_drafts

log = logging.getLogger(__name__)

STILL_RECORDING = "its recording is still being written, so try again in a minute"


@dataclass(frozen=True, slots=True)
class DeleteOptions:
    erase_recording: bool
    erase_names: bool
    dry_run: bool


def delete_events(site: Site, ids: Sequence[int], options: DeleteOptions) -> Deletion:
    """Deletes the events that are neither protected nor going on. Each leaves a gap in its camera's time."""
    # One transaction chooses and deletes, so that protecting an event cannot come in between.
    with site.database.read() if options.dry_run else site.database.write() as session:
        require_media(session, site.media)
        events, segments, kept = _choose(site, session, ids, options)
        holds = Holds.read(session)
        erasable = [segment for segment in segments if not holds.cover(segment)]
        done = Deletion(
            deleted=[event.id for event in events],
            kept=kept,
            recording=_describe_recording(session, events, segments, erasable),
            names=_names(session, events),
            erased_recording=options.erase_recording,
            erased_names=options.erase_names,
            dry_run=options.dry_run,
        )
        if options.dry_run or not events:
            return done
        folders = {event.id: event.folder for event in events}
        if options.erase_recording:
            # First, since after a kill the events must still be there for the owner to delete again.
            _erase_segments(site, session, erasable)
        _delete_rows(site, session, events, options)
    return done.model_copy(update={"warnings": _delete_copies(site, folders, options)})


def _delete_copies(site: Site, folders: dict[int, str | None], options: DeleteOptions) -> list[str]:
    """Deletes what lies outside the rows. Returns a warning for each step that failed, and does the rest."""
    cache, ids, warnings = ClipCache(site.media), set(folders), []
    steps: list[Callable[[], None]] = [
        lambda: _delete_files(site, folders),
        lambda: cache.remove_if(lambda origin: not ids.isdisjoint(origin.event_ids)),
        lambda: _delete_from_nightly_copy(site, folders, options),
        site.database.empty_log,
    ]
    for step in steps:
        try:
            step()
        except (StoreError, OSError) as error:
            warnings.append(f"a copy of what was deleted may be left on the disk: {error}")
            log.warning("%s", warnings[-1])
    return warnings


def _choose(
    site: Site, session: Session, ids: Sequence[int], options: DeleteOptions
) -> tuple[list[EventRow], list[SegmentRow], dict[int, str]]:
    """Returns the events to delete, the segments that show them, and why each other event is kept."""
    events, segments, kept = [], dict[str, SegmentRow](), {}
    for key in dict.fromkeys(ids):
        if (event := session.get(EventRow, key) if 0 < key <= MAX_ID else None) is None:
            kept[key] = "there is no such event"
        elif event.is_protected or event.is_ongoing:
            kept[key] = "it is protected" if event.is_protected else "it is still going on"
        else:
            found = _segments_of(site, session, event)
            if options.erase_recording and any(is_being_written(site.media.path(file)) for file in found):
                kept[key] = STILL_RECORDING
            else:
                events.append(event)
                segments |= found
    return events, list(segments.values()), kept


def _segments_of(site: Site, session: Session, event: EventRow) -> dict[str, SegmentRow]:
    """By file. One that is too new to be indexed gets a row that is not stored."""
    span = Span(event.start_at - PADDING, event.end_at + PADDING)
    indexed = select(SegmentRow).where(
        SegmentRow.camera_id == event.camera_id,
        SegmentRow.end_at > span.start,
        SegmentRow.start_at < span.end,
    )
    rows = {row.file: row for row in session.exec(indexed)}
    key = camera_key(session.get_one(CameraRow, event.camera_id).name)
    for segment in find_segments(site.media, key, span):
        if (file := site.media.name_of(segment.path)) not in rows:
            rows[file] = SegmentRow(
                camera_id=event.camera_id,
                file=file,
                start_at=from_unix(segment.start_s),
                end_at=from_unix(segment.end_s),
                size_bytes=segment.size_bytes,
                worth=Worth.EVENT,
                kept_since=from_unix(segment.end_s),
            )
    return rows


def _describe_recording(
    session: Session,
    events: Sequence[EventRow],
    segments: Sequence[SegmentRow],
    erasable: Sequence[SegmentRow],
) -> EventRecording:
    def seconds(rows: Sequence[SegmentRow]) -> int:
        return round(sum((row.end_at - row.start_at).total_seconds() for row in rows))

    shown = {
        event.id
        for row in erasable
        for event in live_events_near(session, row.camera_id, row.start_at, row.end_at)
    }
    return EventRecording(
        seconds=seconds(erasable),
        protected_seconds=seconds(segments) - seconds(erasable),
        other_event_ids=sorted(shown - {event.id for event in events}),
    )


def _names(session: Session, events: Sequence[EventRow]) -> list[str]:
    theirs = col(ExampleRow.event_id).in_([event.id for event in events])
    names = select(func.min(ExampleRow.name)).where(theirs).group_by(col(ExampleRow.folded_name))
    return sorted(session.exec(names))


def _erase_segments(site: Site, session: Session, segments: Sequence[SegmentRow]) -> None:
    for segment in segments:
        try:
            delete_file(path := site.media.path(segment.file), num_folders=1)
        except OSError as error:
            raise StoreError(f"cannot erase {path}, so no event was deleted: {error.strerror}") from error
        session.add(segment)  # One that was not indexed yet may hold other events' clips too.
        session.flush()
        drop_segment(session, segment)


def _delete_rows(site: Site, session: Session, events: Sequence[EventRow], options: DeleteOptions) -> None:
    remove_mentions(site, session, events)
    if options.erase_names:
        session.exec(delete(ExampleRow).where(col(ExampleRow.event_id).in_([event.id for event in events])))
    for event in events:
        add_span(session, event.camera_id, SpanState.DELETED, Span(event.start_at, event.end_at))
        remove_event(session, event)
    drop_deleted_words(session)
    tidy_sketches(session)


def _delete_files(site: Site, folders: dict[int, str | None]) -> None:
    """Also deletes the spare pictures and drafts that a kill may have left in an event's folder."""
    with site.database.write() as session:
        for folder in map(site.media.path, filter(None, folders.values())):
            sweep_pictures(folder, keep=())
            remove_dead_drafts(folder)
            (folder / f".{SIDECAR_NAME}.part").unlink(missing_ok=True)  # As format 5 named a draft.
        delete_discards(session, site.media)


def _delete_from_nightly_copy(site: Site, folders: dict[int, str | None], options: DeleteOptions) -> None:
    """Or restoring that copy would bring the events' descriptions back."""
    copy = SqliteFile(site.media.data / BACKUP_FOLDER / DATABASE_NAME)
    if copy.revision() != schema.known_revisions()[-1]:
        return
    with site.database.read() as session:
        store_id = read_note(session, STORE_ID)
    with copy.writing() as connection, Session(connection) as session:
        rows = session.exec(select(EventRow).where(col(EventRow.id).in_(folders))).all()
        # After a restore, an id may have been given out twice.
        events = [event for event in rows if event.folder == folders[event.id]]
        if events and read_note(session, STORE_ID) == store_id:
            _delete_rows(site, session, events, options)
            session.exec(delete(DiscardRow))  # By the time it is restored, those names may be new files.
            session.flush()
