"""Opens, updates and closes the events of live cameras."""

import logging
from collections.abc import Collection
from pathlib import PurePosixPath

from sqlmodel import Session, col, delete, select

from agent.clock import from_unix
from agent.describe import sentence_from_tracks
from agent.errors import StoreError
from agent.footage.cutting import clip_start
from agent.jobs.queue import new_job
from agent.live.intake import Update
from agent.site import Site
from agent.store.activities import Contents, Shot, holds, picture_rows, shots_of, write_pictures
from agent.store.alert_tables import ArrivalRow
from agent.store.cameras import ensure_current_camera
from agent.store.keeping import PADDING, files_of, store_event, sweep_pictures
from agent.store.pairing import require_media
from agent.store.tables import EPOCH, EventRow, JobKind, JobRow
from camera.names import camera_key

log = logging.getLogger(__name__)


def store_update(site: Site, camera: str, update: Update) -> None:
    """New files, then the rows, then the files that they no longer name. Safe to repeat."""
    activity = update.report.activity
    start, end = from_unix(activity.start_s), from_unix(activity.end_s)
    shots = _write_pictures(site, camera, update)
    key = camera_key(site.roster.history().current_name(camera))
    playable_from = clip_start(site.media, key, start - PADDING, end + PADDING)
    with site.database.write() as session:
        event = session.exec(select(EventRow).where(EventRow.folder == update.folder)).first()
        event = event or EventRow(
            camera_id=ensure_current_camera(session, site.roster, camera).id,
            folder=update.folder,
            start_at=start,
            end_at=end,
            description="",
            described_by="tracks",
        )
        event.start_at, event.end_at, event.kept_since = start, end, end
        event.clip_start_at, event.clip_end_at = playable_from, playable_from and end + PADDING
        event.description, event.described_by = sentence_from_tracks(activity.tracks), "tracks"
        event.is_ongoing = True
        store_event(session, site.media, event, Contents(EPOCH, activity.tracks, shots))
        session.add(ArrivalRow(event_id=event.id))
        # An event that was given up for abandoned has jobs already, which were for its earlier state.
        session.exec(delete(JobRow).where(col(JobRow.event_id) == event.id))
        if update.report.is_final:
            _close(site, session, event)
    sweep_pictures(site.media.path(update.folder), (shot.name for shot in shots))


def close_abandoned(site: Site, session: Session, open_folders: Collection[str]) -> None:
    """Closes, as they last stood, the events that a crash or a stop left open."""
    ongoing = select(EventRow).where(col(EventRow.is_ongoing).is_(True))
    for event in session.exec(ongoing.order_by(col(EventRow.id))).all():
        if event.folder and event.folder not in open_folders:
            _close(site, session, event)
            session.add(ArrivalRow(event_id=event.id))
            sweep_pictures(site.media.path(event.folder), files_of(session, event))


def _close(site: Site, session: Session, event: EventRow) -> None:
    event.is_ongoing = False
    if picture_rows(session, event.id):
        session.add_all(new_job(event.id, kind, site.clock()) for kind in JobKind)


def _write_pictures(site: Site, camera: str, update: Update) -> tuple[Shot, ...]:
    """An event without pictures is better than none, so a full or missing disk costs only those."""
    activity, folder = update.report.activity, site.media.path(update.folder)
    # A database that is away fails outside the `try`, so the event waits for it with all its pictures.
    with site.database.read() as session:
        try:
            require_media(session, site.media)
            with site.media.filling(PurePosixPath(update.folder)):
                return write_pictures(folder, activity)
        except StoreError as error:
            log.warning("An event on %s lacks pictures: %s", camera, error)
    return _surviving(site, update) or tuple(
        shot for shot, jpeg in shots_of(activity) if holds(folder / shot.name, jpeg)
    )


def _surviving(site: Site, update: Update) -> tuple[Shot, ...]:
    """The whole frames that an earlier update stored."""
    with site.database.read() as session:
        event_id = session.exec(select(EventRow.id).where(EventRow.folder == update.folder)).first()
        return tuple(
            Shot(PurePosixPath(row.file).name, row.taken_at.timestamp(), None, row.rank)
            for row in (picture_rows(session, event_id) if event_id else ())
            if row.track_id is None
        )
