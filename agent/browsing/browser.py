"""Pages through events and alerts, and deletes events."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime

from sqlalchemy import ColumnElement
from sqlmodel import Session, col, delete, func, select

from agent.alerts.inbox import read_alerts
from agent.alerts.results import Alert, AlertState
from agent.browsing import activity, timeline
from agent.browsing.paging import cursor_after, past
from agent.browsing.results import AlertPage, DayActivity, Deletion, EventPage, Playable, Timeline, Trail
from agent.limits import checked_moment
from agent.results import Event
from agent.site import Site
from agent.spans import Span
from agent.store.activities import load_contents
from agent.store.alert_tables import AlertRow, CaseRow
from agent.store.cameras import find_camera
from agent.store.events import event_row, newest_events
from agent.store.health import add_span
from agent.store.keeping import delete_discards, remove_event
from agent.store.pairing import require_media
from agent.store.tables import EventRow, SpanState, TrackRow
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


class Browser:
    def __init__(self, site: Site) -> None:
        self._site = site

    def events(self, wanted: Wanted, limit: int, cursor: str | None = None) -> EventPage:
        """Newest first."""
        with self._site.database.read() as session:
            conditions = [
                *self._placed(session, wanted, EventRow),
                *_showing(session, wanted),
                *past(cursor, EventRow),
            ]
            found = newest_events(session, self._site.zone, *conditions, limit=limit + 1)
        following = cursor_after(found[limit - 1].start, found[limit - 1].id) if found[limit:] else None
        return EventPage(events=found[:limit], next_cursor=following)

    def alerts(
        self, wanted: Wanted, state: AlertState | None, limit: int, cursor: str | None = None
    ) -> AlertPage:
        with self._site.database.read() as session:
            conditions = [
                *self._placed(session, wanted, AlertRow),
                *_showing(session, wanted),
                *past(cursor, AlertRow),
            ]
            conditions += [col(AlertRow.state) == state] if state else []
            found = read_alerts(session, self._site.zone, conditions, limit + 1)
        following = cursor_after(found[limit - 1].at, found[limit - 1].id) if found[limit:] else None
        return AlertPage(alerts=found[:limit], next_cursor=following)

    def beside(self, event: Event) -> tuple[int | None, int | None]:
        """The ids of the events just before and just after it, on any camera."""
        start, key = col(EventRow.start_at), col(EventRow.id)
        older = select(key).where(*past(cursor_after(event.start, event.id), EventRow))
        newer = select(key).where(start >= event.start, (start > event.start) | (key > event.id))
        with self._site.database.read() as session:
            return (
                session.exec(older.order_by(start.desc(), key.desc()).limit(1)).first(),
                session.exec(newer.order_by(start, key).limit(1)).first(),
            )

    def count_new_alerts(self) -> int:
        with self._site.database.read() as session:
            return session.exec(select(func.count()).where(AlertRow.state == "new")).one()

    def events_by_id(self, ids: Sequence[int]) -> dict[int, Event]:
        """Without any that have gone."""
        with self._site.database.read() as session:
            return {
                each.id: each for each in newest_events(session, self._site.zone, col(EventRow.id).in_(ids))
            }

    def alerts_of(self, event_ids: Sequence[int]) -> dict[int, Alert]:
        """The newest of each event that has any."""
        cases = select(CaseRow.alert_id).where(col(CaseRow.event_id).in_(event_ids))
        theirs = col(AlertRow.event_id).in_(event_ids) | col(AlertRow.id).in_(cases)
        with self._site.database.read() as session:
            found = read_alerts(session, self._site.zone, [theirs], 4 * len(event_ids))
        return {key: alert for alert in reversed(found) for key in alert.event_ids if key in event_ids}

    def latest(self, count: int) -> tuple[list[Event], list[Alert]]:
        """Those that were stored last, whenever they happened."""
        events, alerts = (
            col(table.id).in_(select(table.id).order_by(col(table.id).desc()).limit(count))
            for table in (EventRow, AlertRow)
        )
        with self._site.database.read() as session:
            zone = self._site.zone
            return newest_events(session, zone, events), read_alerts(session, zone, [alerts], count)

    def trails(self, event_id: int) -> list[Trail]:
        """In the order of the event's tracks."""
        with self._site.database.read() as session:
            tracks = load_contents(session, event_row(session, event_id)).tracks
        return [
            Trail(
                label=track.label,
                points=[
                    (round(seen.at_s, 3), seen.box.left, seen.box.top, seen.box.right, seen.box.bottom)
                    for seen in track.path
                ],
            )
            for track in sorted(tracks, key=lambda track: track.start_s)
        ]

    def delete(self, ids: Sequence[int]) -> Deletion:
        """Each leaves a gap, so that no answer takes its time for quiet. A camera's recording stays."""
        deleted, kept = [], {}
        with self._site.database.write() as session:
            require_media(session, self._site.media)
            for key in dict.fromkeys(ids):
                if (event := session.get(EventRow, key)) is None:
                    kept[key] = "there is no such event"
                elif event.is_protected or event.is_ongoing:
                    kept[key] = "it is protected" if event.is_protected else "it is still going on"
                else:
                    _delete(session, event)
                    deleted.append(key)
        with self._site.database.write() as session:
            delete_discards(session, self._site.media)
        return Deletion(deleted=deleted, kept=kept)

    def timeline(self, day: date) -> Timeline:
        return timeline.read_day(self._site, day)

    def playable(self, camera: str, at: datetime) -> Playable:
        """The footage of that moment, or else the next that there is. `NotFound` if there is none."""
        return timeline.find_playable(self._site, camera, checked_moment(at, self._site.zone))

    def activity(self, wanted: Wanted, last_day: date, num_days: int) -> list[DayActivity]:
        with self._site.database.read() as session:
            conditions = [*self._placed(session, wanted, EventRow), *_showing(session, wanted)]
            return activity.by_day_and_hour(
                self._site, session, wanted.camera, conditions, last_day, num_days
            )

    def _placed(self, session: Session, wanted: Wanted, table: type[EventRow | AlertRow]) -> Conditions:
        conditions, zone = [], self._site.zone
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


def _delete(session: Session, event: EventRow) -> None:
    """An alert goes with its visit's last event, unless it is marked wrong and so quiets others."""
    for alert in session.exec(select(AlertRow).where(AlertRow.event_id == event.id)).all():
        others = select(CaseRow.event_id).where(CaseRow.alert_id == alert.id, CaseRow.event_id != event.id)
        alert.event_id = session.exec(others.order_by(col(CaseRow.id)).limit(1)).first()
        if alert.event_id is None and alert.state != "wrong":
            session.exec(delete(AlertRow).where(col(AlertRow.id) == alert.id))
    add_span(session, event.camera_id, SpanState.DELETED, Span(event.start_at, event.end_at))
    remove_event(session, event)
