"""Which events or alerts are wanted, as conditions of a query."""

from dataclasses import dataclass
from datetime import datetime, tzinfo

from sqlalchemy import ColumnElement
from sqlmodel import Session, col, select

from agent.limits import checked_moment
from agent.store.alert_tables import AlertRow
from agent.store.cameras import find_camera
from agent.store.tables import EventRow, TrackRow
from camera.labels import Label

Conditions = list[ColumnElement[bool]]

RARE = 1000


@dataclass(frozen=True, slots=True)
class Wanted:
    """A field that is None lets everything through. The times bound an event's start."""

    camera: str | None = None
    label: Label | None = None
    start: datetime | None = None
    end: datetime | None = None
    protected: bool | None = None


def conditions_of(
    session: Session, wanted: Wanted, table: type[EventRow | AlertRow], zone: tzinfo
) -> Conditions:
    return [*_placed(session, wanted, table, zone), *_showing(session, wanted)]


def _placed(session: Session, wanted: Wanted, table: type[EventRow | AlertRow], zone: tzinfo) -> Conditions:
    conditions = []
    if wanted.camera is not None:
        camera = find_camera(session, wanted.camera)
        conditions.append(col(table.camera_id) == (camera.id if camera else 0))
    if wanted.start:
        conditions.append(col(table.start_at) >= checked_moment(wanted.start, zone))
    if wanted.end:
        conditions.append(col(table.start_at) < checked_moment(wanted.end, zone))
    return conditions


def _showing(session: Session, wanted: Wanted) -> Conditions:
    conditions: Conditions = []
    if wanted.label:
        tracks = select(TrackRow.event_id).where(TrackRow.label == wanted.label)
        # Going through the events in order soon fills a page, unless few of them fit.
        if len(few := session.exec(tracks.limit(RARE)).all()) < RARE:
            conditions.append(col(EventRow.id).in_(few))
        else:
            conditions.append(tracks.where(TrackRow.event_id == EventRow.id).correlate(EventRow).exists())
    if wanted.protected is not None:
        conditions.append(col(EventRow.is_protected) == wanted.protected)
    return conditions
