"""Pages through events and alerts, and is the way in to the rest of this package."""

from collections.abc import Sequence
from datetime import date, datetime

from sqlmodel import col, func, select

from agent.alerts.inbox import read_alerts
from agent.alerts.results import Alert, AlertState
from agent.browsing import activity, timeline
from agent.browsing.deleting import DeleteOptions, delete_events
from agent.browsing.paging import cursor_after, past
from agent.browsing.results import AlertPage, DayActivity, Deletion, EventPage, Playable, Timeline, Trail
from agent.browsing.wanted import Wanted, conditions_of
from agent.limits import checked_moment
from agent.results import Event
from agent.site import Site
from agent.store.activities import load_contents
from agent.store.alert_tables import AlertRow, CaseRow
from agent.store.events import event_row, newest_events
from agent.store.tables import EventRow


class Browser:
    def __init__(self, site: Site) -> None:
        self._site = site

    def events(self, wanted: Wanted, limit: int, cursor: str | None = None) -> EventPage:
        """Newest first."""
        with self._site.database.read() as session:
            conditions = [*conditions_of(session, wanted, EventRow, self._site.zone), *past(cursor, EventRow)]
            found = newest_events(session, self._site.zone, *conditions, limit=limit + 1)
        following = cursor_after(found[limit - 1].start, found[limit - 1].id) if found[limit:] else None
        return EventPage(events=found[:limit], next_cursor=following)

    def alerts(
        self, wanted: Wanted, state: AlertState | None, limit: int, cursor: str | None = None
    ) -> AlertPage:
        with self._site.database.read() as session:
            conditions = [*conditions_of(session, wanted, AlertRow, self._site.zone), *past(cursor, AlertRow)]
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

    def delete(
        self,
        ids: Sequence[int],
        *,
        erase_recording: bool = False,
        erase_names: bool = False,
        dry_run: bool = False,
    ) -> Deletion:
        """Deletes events. Their continuous recording and their pictures in names go only if asked."""
        return delete_events(self._site, ids, DeleteOptions(erase_recording, erase_names, dry_run))

    def timeline(self, day: date) -> Timeline:
        return timeline.read_day(self._site, day)

    def playable(self, camera: str, at: datetime) -> Playable:
        """The footage of that moment, or else the next that there is. `NotFound` if there is none."""
        return timeline.find_playable(self._site, camera, checked_moment(at, self._site.zone))

    def activity(self, wanted: Wanted, last_day: date, num_days: int) -> list[DayActivity]:
        with self._site.database.read() as session:
            conditions = conditions_of(session, wanted, EventRow, self._site.zone)
            return activity.by_day_and_hour(
                self._site, session, wanted.camera, conditions, last_day, num_days
            )
