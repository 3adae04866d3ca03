"""Looks again at the pictures that are stored of events."""

import io
import logging
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

import numpy as np
from PIL import Image
from sqlmodel import Session, col, select

from agent.errors import NotFound
from agent.footage.cutting import privacy_of
from agent.footage.pictures import masked_activity
from agent.looking.judge import Judge
from agent.looking.scene import usual_of
from agent.search.finder import Hit
from agent.search.similar import main_track
from agent.site import Site
from agent.store.events import event_row
from agent.store.tables import CameraRow, EventRow, PictureKind, PictureRow, TrackRow
from camera.activity import Activity, Picture
from camera.labels import Label
from camera.names import fold
from camera.pictures import Rgb, snapshot
from camera.redaction import redact_frame

log = logging.getLogger(__name__)

NEARBY = timedelta(hours=1)
MOST_OTHERS = 11


def check_hit(site: Site, judge: Judge, hit: Hit, question: str, labels: Collection[Label]) -> float | None:
    """The evidence in the pictures that matched. None if they are gone."""
    try:
        with site.database.read() as session:
            event, activity = event_row(session, hit.event_id), masked_activity(site, session, hit.event_id)
            camera, crop = (
                session.get_one(CameraRow, event.camera_id).name,
                _crop(session, hit, activity, labels),
            )
    except (NotFound, OSError) as error:
        log.warning("Event %d cannot be looked at again: %s", hit.event_id, error)
        return None
    at_s = (hit.at - event.start_at).total_seconds()
    frame = min(activity.frames, key=lambda each: abs(each.at_s - at_s), default=None)
    if not (frame or crop):
        return None

    def usual() -> bytes | None:
        rgb = usual_of(frames_near(site, camera, hit.at)) if labels else None
        return None if rgb is None else snapshot(rgb, 0).jpeg

    return judge.weigh_views(question, frame.jpeg if frame else None, [crop.jpeg] if crop else [], usual)


def frames_near(site: Site, camera: str, at: datetime) -> Sequence[Rgb]:
    """From that camera's events, in much the same light."""
    with site.database.read() as session:
        events = (
            select(EventRow.id)
            .join(CameraRow)
            .where(
                CameraRow.folded_name == fold(camera),
                col(EventRow.start_at).between(at - NEARBY, at + NEARBY),
            )
        )
        frames = select(PictureRow.file).where(
            col(PictureRow.event_id).in_(events), PictureRow.kind == PictureKind.FRAME
        )
        files, privacy = (
            session.exec(frames.order_by(col(PictureRow.taken_at))).all(),
            privacy_of(site, session, camera),
        )
    paths = [site.media.path(file) for file in files[:: len(files) // MOST_OTHERS + 1]]
    return [decoded(redact_frame(path.read_bytes(), privacy)) for path in paths if path.is_file()]


def decoded(jpeg: bytes) -> Rgb:
    with Image.open(io.BytesIO(jpeg)) as image:
        return np.asarray(image.convert("RGB"))


def _crop(session: Session, hit: Hit, activity: Activity, labels: Collection[Label]) -> Picture | None:
    if row := hit.crop_id and session.get(PictureRow, hit.crop_id):
        ids = session.exec(
            select(TrackRow.id).where(TrackRow.event_id == hit.event_id).order_by(col(TrackRow.id))
        ).all()
        if (track := activity.tracks[ids.index(row.track_id or 0)]).label in labels or not labels:
            return track.crops[min(row.rank, len(track.crops) - 1)]
    return main.crops[0] if (main := main_track(activity, labels)) else None
