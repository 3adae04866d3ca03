"""Brings the rows into line with the files. It deletes no footage, and a second run changes nothing."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from pydantic import ValidationError
from sqlalchemy import ColumnElement, true
from sqlmodel import Session, col, select

from agent.errors import StoreError
from agent.footage.index import SEGMENTS_AT_ONCE, add_segments, drop_segment, read_segments, recorded_keys
from agent.jobs.queue import new_job
from agent.limits import storable
from agent.results import Reindexed
from agent.site import Site
from agent.store.activities import picture_rows
from agent.store.cameras import ensure_camera
from agent.store.keeping import delete_discards, remove_event, size_on_disk, store_event
from agent.store.pairing import Pairing, check_pairing, claim_media
from agent.store.recordings import with_content
from agent.store.sidecars import CLIP_NAME, SIDECAR_NAME, Sidecar, write_sidecar
from agent.store.tables import DiscardRow, EventRow, JobKind, RecordingRow, SegmentRow
from camera.recording.disk import forget_mount, mount_fault
from camera.recording.segments import is_being_written, segment_paths

log = logging.getLogger(__name__)

MAX_WARNINGS = 20


def reindex(site: Site, *, forget_missing: bool) -> Reindexed:
    with site.database.write() as session:
        pairing = check_pairing(session, site.media)
        if pairing is Pairing.MISSING and not forget_missing:
            raise StoreError(pairing.explain(site.media))
        delete_discards(session, site.media)
    if forget_missing:
        forget_mount(site.media.data)
    warnings = [fault] if (fault := mount_fault(site.media.data)) else []
    # Events first, so that retention never meets footage whose protection is still to be restored.
    num_restored = sum(_restore_events(site, _sidecars(site), pairing, warnings))
    num_added = sum(_add_segments(site, pairing, warnings))
    num_dropped = sum(_drop_segments(site))
    num_bare = complete_events(site, true())
    with site.database.read() as session:
        claim_media(session, site.media)
    if len(warnings) > MAX_WARNINGS:
        warnings[MAX_WARNINGS:] = [f"and {len(warnings) - MAX_WARNINGS:,} more"]
    return Reindexed(
        segments_added=num_added,
        segments_dropped=num_dropped,
        events_restored=num_restored,
        events_without_files=num_bare,
        warnings=[storable(warning) for warning in warnings],
    )


def restore_newer_events(site: Site) -> None:
    """Takes in the events that a restored backup lacks, or their footage would pass for quiet."""
    with site.database.read() as session:
        known = set(session.exec(select(EventRow.folder)))
        known |= {str(PurePosixPath(file).parent) for file in session.exec(select(DiscardRow.file))}
    unknown = [path for path in _sidecars(site) if site.media.name_of(path.parent) not in known]
    warnings: list[str] = []
    try:
        if num_restored := sum(_restore_events(site, unknown, Pairing.SOUND, warnings)):
            log.warning("Restored %d events that the database lacked. Run `gatepost reindex`.", num_restored)
    except StoreError as error:
        # The disk may be full, which only going on to free some of it can mend.
        warnings.insert(0, str(error))
    for warning in warnings[:MAX_WARNINGS]:
        log.warning("An event could not be restored: %s", warning)


def complete_events(site: Site, chosen: ColumnElement[bool]) -> int:
    """Forgets their files that are gone, and renews their sizes and sidecars. Counts those left with none."""
    with site.database.read() as session:
        ids = session.exec(select(EventRow.id).where(chosen, ~col(EventRow.is_ongoing))).all()
    num_bare = 0
    for first in range(0, len(ids), SEGMENTS_AT_ONCE):
        with site.database.write() as session:
            batch = select(EventRow).where(col(EventRow.id).in_(ids[first : first + SEGMENTS_AT_ONCE]))
            num_bare += sum(not _complete(site, session, event) for event in session.exec(batch).all())
    return num_bare


def _complete(site: Site, session: Session, event: EventRow) -> bool:
    for picture in picture_rows(session, event.id):
        if not site.media.path(picture.file).exists():
            session.delete(picture)
    if event.clip_file and not site.media.path(event.clip_file).exists():
        event.clip_file = event.clip_start_at = event.clip_end_at = None
    if event.folder and site.media.path(event.folder).is_dir():
        write_sidecar(session, site.media, event)
    event.size_bytes = size_on_disk(session, site.media, event)
    return bool(event.clip_file or picture_rows(session, event.id))


def _add_segments(site: Site, pairing: Pairing, warnings: list[str]) -> Iterator[int]:
    for key in recorded_keys(site):
        paths = list(segment_paths(site.media.data, key))
        for first in range(0, len(paths), SEGMENTS_AT_ONCE):
            files = {site.media.name_of(path): path for path in paths[first : first + SEGMENTS_AT_ONCE]}
            with site.database.read() as session:
                known = set(session.exec(select(SegmentRow.file).where(col(SegmentRow.file).in_(files))))
            new = (path for file, path in files.items() if file not in known and not is_being_written(path))
            segments, faults = read_segments(new)
            warnings += faults
            yield add_segments(site, segments, is_recovered=pairing is Pairing.FOREIGN)


def _drop_segments(site: Site) -> Iterator[int]:
    with site.database.read() as session:
        rows = session.exec(select(SegmentRow.id, SegmentRow.file).execution_options(yield_per=1000))
        gone = [segment_id for segment_id, file in rows if not site.media.path(file).exists()]
    for first in range(0, len(gone), SEGMENTS_AT_ONCE):
        with site.database.write() as session:
            batch = select(SegmentRow).where(col(SegmentRow.id).in_(gone[first : first + SEGMENTS_AT_ONCE]))
            for segment in session.exec(batch).all():
                drop_segment(session, segment)
                yield 1


def _sidecars(site: Site) -> list[Path]:
    return sorted(site.media.path("events").glob(f"*/*/{SIDECAR_NAME}"))


def _restore_events(site: Site, paths: list[Path], pairing: Pairing, warnings: list[str]) -> Iterator[bool]:
    for path in paths:
        try:
            with site.database.write() as session:
                yield _restore(site, session, path, was_lost=pairing is Pairing.FOREIGN)
        except (OSError, ValidationError, IndexError) as error:
            warnings.append(f"{path}: {getattr(error, 'strerror', None) or 'it is damaged'}")


def _restore(site: Site, session: Session, path: Path, was_lost: bool) -> bool:
    folder = site.media.name_of(path.parent)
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
        kept_since=site.clock(),
        is_protected=sidecar.protected,
    )
    if sidecar.recording is not None:
        event.recording_id = _recording_for(session, sidecar, camera_id).id
        event.clip_file = f"{folder}/{CLIP_NAME}" if sidecar.clip_start else None
        twin = _twin_of(session, event)
        if twin and twin.folder and not site.media.path(twin.folder).is_dir():
            event.is_protected |= twin.is_protected
            remove_event(session, twin)  # It has since been joined to the next file's, in this folder.
        elif twin:
            twin.is_protected |= sidecar.protected and was_lost
            return False
    shots = (shot for shot in sidecar.contents.shots if PurePosixPath(shot.name).name == shot.name)
    present = tuple(shot for shot in shots if (path.parent / shot.name).is_file())
    store_event(session, site.media, event, replace(sidecar.contents, shots=present))
    if present:
        kinds = [JobKind.EMBED] if sidecar.described_by == "model" else list(JobKind)
        session.add_all(new_job(event.id, kind, site.clock()) for kind in kinds)
    return True


def _recording_for(session: Session, sidecar: Sidecar, camera_id: int) -> RecordingRow:
    """One that has to be made again counts as not analysed, since some of its events may be lost."""
    row = RecordingRow.model_validate({**(sidecar.recording or {}), "id": 0, "camera_id": camera_id})
    for twin in with_content(session, row.sha256):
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
