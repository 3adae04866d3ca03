"""Reads the looks of an event's tracks from the store."""

import logging
from collections.abc import Collection

from sqlmodel import Session, col, select

from agent.alerts.visits import Look
from agent.looking.stored import decoded
from agent.store.media import Media
from agent.store.tables import PictureRow, TrackRow
from camera.box import WHOLE_PICTURE, Box
from camera.labels import Label
from camera.tracking.appearance import signature

log = logging.getLogger(__name__)

MOST_TRACKS = 20
_SUBJECT = Box(0.25, 0.12, 0.75, 0.88)
"""Of a crop, whose margins are scene."""


def looks_of(session: Session, media: Media, event_id: int, labels: Collection[Label] = ()) -> list[Look]:
    """The earliest first. Of a crowd, the first and the last few."""
    tracks = select(TrackRow).where(
        TrackRow.event_id == event_id, col(TrackRow.label).in_(labels or list(Label))
    )
    rows = list(session.exec(tracks.order_by(col(TrackRow.start_at), col(TrackRow.id))))
    del rows[MOST_TRACKS // 2 : -MOST_TRACKS // 2]
    return [_look(session, media, row) for row in rows]


def _look(session: Session, media: Media, track: TrackRow) -> Look:
    boxes = [Box(*box) for _, *box in track.path] or [WHOLE_PICTURE]
    crop = session.exec(
        select(PictureRow.file).where(PictureRow.track_id == track.id, PictureRow.rank == 0)
    ).first()
    colours: list[float] = []
    try:
        if crop:
            colours = signature(decoded(media.read(crop)), _SUBJECT).astype(float).round(4).tolist()
    except OSError as error:
        log.debug("A track's colours are unknown: %s", error)
    return Look(
        label=Label(track.label),
        confidence=track.confidence,
        start=track.start_at,
        end=track.end_at,
        first=boxes[0],
        middle=boxes[len(boxes) // 2],
        last=boxes[-1],
        colours=colours,
    )
