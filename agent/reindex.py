"""Rebuilds the database's rows from the media folder."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from pydantic import ValidationError
from sqlalchemy import ColumnElement, true
from sqlmodel import Session, col, select

from agent.context import AppContext
from agent.db.cameras import ensure_camera
from agent.db.events import (
    CLIP_NAME,
    SIDECAR_NAME,
    Sidecar,
    delete_pending_files,
    image_rows,
    remove_event,
    size_on_disk,
    store_event,
    write_sidecar,
)
from agent.db.media_marker import MediaState, adopt_media, check_media
from agent.db.recordings import recordings_with_hash
from agent.db.tables import EventRow, JobKind, PendingDeleteRow, RecordingRow, SegmentRow
from agent.errors import StoreError
from agent.jobs.queue import new_job
from agent.media.segment_index import BATCH_SEGMENTS, add_segments, drop_segment, read_segments, recorded_keys
from agent.schemas import ReindexResult
from agent.validation import sanitize_text
from camera.recording.segments import forget_mount, is_being_written, mount_error, segment_paths

log = logging.getLogger(__name__)

MAX_WARNINGS = 20


def reindex(ctx: AppContext, *, forget_missing: bool) -> ReindexResult:
    """Makes the rows match the files. It deletes no footage, and a second run changes nothing."""
    with ctx.database.write() as session:
        media_state = check_media(session, ctx.media)
        if media_state is MediaState.MISSING and not forget_missing:
            raise StoreError(media_state.explain(ctx.media))
        delete_pending_files(session, ctx.media)
    if forget_missing:
        forget_mount(ctx.media.data)
    warnings = [error] if (error := mount_error(ctx.media.data)) else []
    # Events go first, so that retention never sees footage whose protection is not restored yet.
    num_restored = sum(_restore_events(ctx, _sidecars(ctx), media_state, warnings))
    num_added = sum(_add_segments(ctx, media_state, warnings))
    num_dropped = sum(_drop_segments(ctx))
    num_without_files = refresh_event_files(ctx, true())
    with ctx.database.read() as session:
        adopt_media(session, ctx.media)
    if len(warnings) > MAX_WARNINGS:
        warnings[MAX_WARNINGS:] = [f"and {len(warnings) - MAX_WARNINGS:,} more"]
    return ReindexResult(
        segments_added=num_added,
        segments_dropped=num_dropped,
        events_restored=num_restored,
        events_without_files=num_without_files,
        warnings=[sanitize_text(warning) for warning in warnings],
    )


def restore_newer_events(ctx: AppContext) -> None:
    """Adds the events that a restored backup lacks, or retention would treat their footage as quiet."""
    with ctx.database.read() as session:
        known = set(session.exec(select(EventRow.folder)))
        known |= {str(PurePosixPath(file).parent) for file in session.exec(select(PendingDeleteRow.file))}
    unknown = [path for path in _sidecars(ctx) if ctx.media.relative_name(path.parent) not in known]
    warnings: list[str] = []
    try:
        if num_restored := sum(_restore_events(ctx, unknown, MediaState.OK, warnings)):
            log.warning("Restored %d events that the database lacked. Run `gatepost reindex`.", num_restored)
    except StoreError as error:
        # The disk may be full, so retention must still run to free space.
        warnings.insert(0, str(error))
    for warning in warnings[:MAX_WARNINGS]:
        log.warning("An event could not be restored: %s", warning)


def refresh_event_files(ctx: AppContext, chosen: ColumnElement[bool]) -> int:
    """Drops the chosen events' references to missing files, and rewrites their sizes and sidecars.

    Returns how many of them have no image or clip left.
    """
    with ctx.database.read() as session:
        ids = session.exec(select(EventRow.id).where(chosen, ~col(EventRow.is_ongoing))).all()
    num_without_files = 0
    for first in range(0, len(ids), BATCH_SEGMENTS):
        with ctx.database.write() as session:
            batch = select(EventRow).where(col(EventRow.id).in_(ids[first : first + BATCH_SEGMENTS]))
            num_without_files += sum(
                not _refresh_files(ctx, session, event) for event in session.exec(batch).all()
            )
    return num_without_files


def _refresh_files(ctx: AppContext, session: Session, event: EventRow) -> bool:
    for image in image_rows(session, event.id):
        if not ctx.media.path(image.file).exists():
            session.delete(image)
    if event.clip_file and not ctx.media.path(event.clip_file).exists():
        event.clip_file = event.clip_start_at = event.clip_end_at = None
    if event.folder and ctx.media.path(event.folder).is_dir():
        write_sidecar(session, ctx.media, event)
    event.size_bytes = size_on_disk(session, ctx.media, event)
    return bool(event.clip_file or image_rows(session, event.id))


def _add_segments(ctx: AppContext, media_state: MediaState, warnings: list[str]) -> Iterator[int]:
    for key in recorded_keys(ctx):
        paths = list(segment_paths(ctx.media.data, key))
        for first in range(0, len(paths), BATCH_SEGMENTS):
            files = {ctx.media.relative_name(path): path for path in paths[first : first + BATCH_SEGMENTS]}
            with ctx.database.read() as session:
                known = set(session.exec(select(SegmentRow.file).where(col(SegmentRow.file).in_(files))))
            new = (path for file, path in files.items() if file not in known and not is_being_written(path))
            segments, errors = read_segments(new)
            warnings += errors
            yield add_segments(ctx, segments, is_recovered=media_state is MediaState.FOREIGN)


def _drop_segments(ctx: AppContext) -> Iterator[int]:
    with ctx.database.read() as session:
        rows = session.exec(select(SegmentRow.id, SegmentRow.file).execution_options(yield_per=1000))
        gone = [segment_id for segment_id, file in rows if not ctx.media.path(file).exists()]
    for first in range(0, len(gone), BATCH_SEGMENTS):
        with ctx.database.write() as session:
            batch = select(SegmentRow).where(col(SegmentRow.id).in_(gone[first : first + BATCH_SEGMENTS]))
            for segment in session.exec(batch).all():
                drop_segment(session, segment)
                yield 1


def _sidecars(ctx: AppContext) -> list[Path]:
    return sorted(ctx.media.path("events").glob(f"*/*/{SIDECAR_NAME}"))


def _restore_events(
    ctx: AppContext, paths: list[Path], media_state: MediaState, warnings: list[str]
) -> Iterator[bool]:
    for path in paths:
        try:
            with ctx.database.write() as session:
                yield _restore(ctx, session, path, was_lost=media_state is MediaState.FOREIGN)
        except (OSError, ValidationError, IndexError) as error:
            warnings.append(f"{path}: {getattr(error, 'strerror', None) or 'it is damaged'}")


def _restore(ctx: AppContext, session: Session, path: Path, was_lost: bool) -> bool:
    folder = ctx.media.relative_name(path.parent)
    sidecar = Sidecar.model_validate_json(path.read_bytes())
    if known := session.exec(select(EventRow).where(EventRow.folder == folder)).first():
        # A database that was restored from a backup lacks any protection that was set later.
        known.is_protected |= sidecar.protected
        return False
    camera_id = ensure_camera(session, sidecar.camera).id
    event = EventRow(
        camera_id=camera_id,
        folder=folder,
        start_at=sidecar.start,
        end_at=sidecar.end,
        description=sidecar.description,
        described_by=sidecar.described_by,
        clip_start_at=sidecar.clip_start,
        clip_end_at=sidecar.clip_end,
        clip_masks=sidecar.clip_masks,
        kept_since=ctx.clock(),
        is_protected=sidecar.protected,
    )
    if sidecar.recording is not None:
        event.recording_id = _recording_for(session, sidecar, camera_id).id
        event.clip_file = f"{folder}/{CLIP_NAME}" if sidecar.clip_start else None
        duplicate = _find_duplicate(session, event)
        if duplicate and duplicate.folder and not ctx.media.path(duplicate.folder).is_dir():
            event.is_protected |= duplicate.is_protected
            # It was later merged with the next file's event, which is in this folder.
            remove_event(session, duplicate)
        elif duplicate:
            duplicate.is_protected |= sidecar.protected and was_lost
            return False
    plain_names = (image for image in sidecar.contents.shots if PurePosixPath(image.name).name == image.name)
    present = tuple(image for image in plain_names if (path.parent / image.name).is_file())
    store_event(session, ctx.media, event, replace(sidecar.contents, shots=present))
    if present:
        kinds = [JobKind.EMBED] if sidecar.described_by == "model" else list(JobKind)
        session.add_all(new_job(event.id, kind, ctx.clock()) for kind in kinds)
    return True


def _recording_for(session: Session, sidecar: Sidecar, camera_id: int) -> RecordingRow:
    """Finds or re-creates the event's recording. A new one is not analysed, since some events may be lost."""
    row = RecordingRow.model_validate({**(sidecar.recording or {}), "id": 0, "camera_id": camera_id})
    for stored in recordings_with_hash(session, row.sha256):
        is_same_place = stored.camera_id == camera_id and stored.start_at == row.start_at
        if is_same_place or stored.media_token == row.media_token:
            return stored
    row = RecordingRow(**row.model_dump(exclude={"id"}))
    row.analysed_until, row.finished_at = row.start_at, None
    session.add(row)
    session.flush()
    return row


def _find_duplicate(session: Session, event: EventRow) -> EventRow | None:
    """Finds the same event if an import stored it again before this reindex."""
    duplicates = select(EventRow).where(
        EventRow.recording_id == event.recording_id,
        EventRow.start_at < event.end_at,
        EventRow.end_at > event.start_at,
    )
    return session.exec(duplicates).first()
