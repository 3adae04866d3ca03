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
    with ctx.database.write() as session:
        pairing = check_media(session, ctx.media)
        if pairing is MediaState.MISSING and not forget_missing:
            raise StoreError(pairing.explain(ctx.media))
        delete_pending_files(session, ctx.media)
    if forget_missing:
        forget_mount(ctx.media.data)
    warnings = [fault] if (fault := mount_error(ctx.media.data)) else []
    # Events first, so that retention never meets footage whose protection is still to be restored.
    num_restored = sum(_restore_events(ctx, _sidecars(ctx), pairing, warnings))
    num_added = sum(_add_segments(ctx, pairing, warnings))
    num_dropped = sum(_drop_segments(ctx))
    num_bare = refresh_event_files(ctx, true())
    with ctx.database.read() as session:
        adopt_media(session, ctx.media)
    if len(warnings) > MAX_WARNINGS:
        warnings[MAX_WARNINGS:] = [f"and {len(warnings) - MAX_WARNINGS:,} more"]
    return ReindexResult(
        segments_added=num_added,
        segments_dropped=num_dropped,
        events_restored=num_restored,
        events_without_files=num_bare,
        warnings=[sanitize_text(warning) for warning in warnings],
    )


def restore_newer_events(ctx: AppContext) -> None:
    """Takes in the events that a restored backup lacks, or their footage would pass for quiet."""
    with ctx.database.read() as session:
        known = set(session.exec(select(EventRow.folder)))
        known |= {str(PurePosixPath(file).parent) for file in session.exec(select(PendingDeleteRow.file))}
    unknown = [path for path in _sidecars(ctx) if ctx.media.relative_name(path.parent) not in known]
    warnings: list[str] = []
    try:
        if num_restored := sum(_restore_events(ctx, unknown, MediaState.OK, warnings)):
            log.warning("Restored %d events that the database lacked. Run `gatepost reindex`.", num_restored)
    except StoreError as error:
        # The disk may be full, which only going on to free some of it can mend.
        warnings.insert(0, str(error))
    for warning in warnings[:MAX_WARNINGS]:
        log.warning("An event could not be restored: %s", warning)


def refresh_event_files(ctx: AppContext, chosen: ColumnElement[bool]) -> int:
    """Forgets their files that are gone, and renews their sizes and sidecars. Counts those left with none."""
    with ctx.database.read() as session:
        ids = session.exec(select(EventRow.id).where(chosen, ~col(EventRow.is_ongoing))).all()
    num_bare = 0
    for first in range(0, len(ids), BATCH_SEGMENTS):
        with ctx.database.write() as session:
            batch = select(EventRow).where(col(EventRow.id).in_(ids[first : first + BATCH_SEGMENTS]))
            num_bare += sum(not _complete(ctx, session, event) for event in session.exec(batch).all())
    return num_bare


def _complete(ctx: AppContext, session: Session, event: EventRow) -> bool:
    for picture in image_rows(session, event.id):
        if not ctx.media.path(picture.file).exists():
            session.delete(picture)
    if event.clip_file and not ctx.media.path(event.clip_file).exists():
        event.clip_file = event.clip_start_at = event.clip_end_at = None
    if event.folder and ctx.media.path(event.folder).is_dir():
        write_sidecar(session, ctx.media, event)
    event.size_bytes = size_on_disk(session, ctx.media, event)
    return bool(event.clip_file or image_rows(session, event.id))


def _add_segments(ctx: AppContext, pairing: MediaState, warnings: list[str]) -> Iterator[int]:
    for key in recorded_keys(ctx):
        paths = list(segment_paths(ctx.media.data, key))
        for first in range(0, len(paths), BATCH_SEGMENTS):
            files = {ctx.media.relative_name(path): path for path in paths[first : first + BATCH_SEGMENTS]}
            with ctx.database.read() as session:
                known = set(session.exec(select(SegmentRow.file).where(col(SegmentRow.file).in_(files))))
            new = (path for file, path in files.items() if file not in known and not is_being_written(path))
            segments, faults = read_segments(new)
            warnings += faults
            yield add_segments(ctx, segments, is_recovered=pairing is MediaState.FOREIGN)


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
    ctx: AppContext, paths: list[Path], pairing: MediaState, warnings: list[str]
) -> Iterator[bool]:
    for path in paths:
        try:
            with ctx.database.write() as session:
                yield _restore(ctx, session, path, was_lost=pairing is MediaState.FOREIGN)
        except (OSError, ValidationError, IndexError) as error:
            warnings.append(f"{path}: {getattr(error, 'strerror', None) or 'it is damaged'}")


def _restore(ctx: AppContext, session: Session, path: Path, was_lost: bool) -> bool:
    folder = ctx.media.relative_name(path.parent)
    sidecar = Sidecar.model_validate_json(path.read_bytes())
    if known := session.exec(select(EventRow).where(EventRow.folder == folder)).first():
        # A database restored from a backup has not heard of protection given since.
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
        twin = _twin_of(session, event)
        if twin and twin.folder and not ctx.media.path(twin.folder).is_dir():
            event.is_protected |= twin.is_protected
            remove_event(session, twin)  # It has since been joined to the next file's, in this folder.
        elif twin:
            twin.is_protected |= sidecar.protected and was_lost
            return False
    shots = (shot for shot in sidecar.contents.shots if PurePosixPath(shot.name).name == shot.name)
    present = tuple(shot for shot in shots if (path.parent / shot.name).is_file())
    store_event(session, ctx.media, event, replace(sidecar.contents, shots=present))
    if present:
        kinds = [JobKind.EMBED] if sidecar.described_by == "model" else list(JobKind)
        session.add_all(new_job(event.id, kind, ctx.clock()) for kind in kinds)
    return True


def _recording_for(session: Session, sidecar: Sidecar, camera_id: int) -> RecordingRow:
    """One that has to be made again counts as not analysed, since some of its events may be lost."""
    row = RecordingRow.model_validate({**(sidecar.recording or {}), "id": 0, "camera_id": camera_id})
    for twin in recordings_with_hash(session, row.sha256):
        if twin.media_token == row.media_token or (twin.camera_id, twin.start_at) == (
            camera_id,
            row.start_at,
        ):
            return twin
    row = RecordingRow(**row.model_dump(exclude={"id"}))
    row.analysed_until, row.finished_at = row.start_at, None
    session.add(row)
    session.flush()
    return row


def _twin_of(session: Session, event: EventRow) -> EventRow | None:
    """The same event, stored again by an import that ran before this re-index."""
    twins = select(EventRow).where(
        EventRow.recording_id == event.recording_id,
        EventRow.start_at < event.end_at,
        EventRow.end_at > event.start_at,
    )
    return session.exec(twins).first()
