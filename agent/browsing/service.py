"""The queries behind the dashboard: pages of events and alerts, timelines, and events by the hour."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import date, datetime, timedelta

from sqlalchemy import BigInteger, ColumnElement, type_coerce
from sqlmodel import Session, col, func, select

from agent.alerts.schemas import Alert, AlertState
from agent.alerts.service import read_alerts
from agent.browsing.delete import DeleteOptions, delete_events
from agent.browsing.listing import Listing, alert_conditions, event_conditions
from agent.browsing.schemas import (
    AlertPage,
    DayActivity,
    Deletion,
    EventPage,
    Playable,
    Timeline,
    TimelineLane,
    TimelineMarker,
    TrackPath,
)
from agent.context import AppContext
from agent.db.alert_tables import AlertRow, ModeChangeRow, RuleMatchRow
from agent.db.cameras import camera_names, find_camera
from agent.db.events import event_row, load_contents, newest_events
from agent.db.tables import EPOCH, MICROSECOND, EventRow, SegmentRow
from agent.errors import BadInput, NotFound
from agent.media.clips import clip_start, find_segments
from agent.query.calendar import DAY, local_to_utc
from agent.query.filter import Filter
from agent.schemas import Event
from agent.search.service import as_window
from agent.status import find_coverage
from agent.times import JOIN_TOLERANCE, SLOT, Span, from_unix, subtract_spans, uncovered
from agent.validation import YEARS, validate_time
from camera.names import camera_key
from common.text import format_datetime

PLAYBACK_CHUNK = timedelta(minutes=1)
"""Recordings are played in pieces of this length, so that one starts quickly even if it must be converted."""
WRITE_DELAY = timedelta(seconds=2)
"""Footage newer than this may not be on the disk yet."""
MIN_PLAYBACK = timedelta(seconds=0.5)
MAX_ROW_LENGTH = timedelta(hours=6)
"""No segment or event lasts this long. The bound keeps a query from scanning other days."""
_JOIN_TOLERANCE_US = JOIN_TOLERANCE // MICROSECOND

Hour = tuple[date, int]


class BrowsingService:
    """The queries behind the dashboard's lists and timeline."""

    def __init__(self, ctx: AppContext) -> None:
        self._ctx = ctx

    def events(self, listing: Listing, limit: int, cursor: str | None = None) -> EventPage:
        """Returns a page of events, newest first."""
        with self._ctx.database.read() as session:
            conditions = event_conditions(self._ctx, session, listing)
            conditions += _after_cursor(cursor, EventRow)
            found = newest_events(session, self._ctx.zone, *conditions, limit=limit + 1)
        next_cursor = (
            _make_cursor(found[limit - 1].start, found[limit - 1].id) if len(found) > limit else None
        )
        return EventPage(events=found[:limit], next_cursor=next_cursor)

    def alerts(
        self, listing: Listing, state: AlertState | None, limit: int, cursor: str | None = None
    ) -> AlertPage:
        """Returns a page of alerts, newest first."""
        with self._ctx.database.read() as session:
            conditions = alert_conditions(self._ctx, session, listing)
            conditions += _after_cursor(cursor, AlertRow)
            if state:
                conditions.append(col(AlertRow.state) == state)
            found = read_alerts(session, self._ctx.zone, conditions, limit + 1)
        next_cursor = _make_cursor(found[limit - 1].at, found[limit - 1].id) if len(found) > limit else None
        return AlertPage(alerts=found[:limit], next_cursor=next_cursor)

    def adjacent_event_ids(self, event: Event) -> tuple[int | None, int | None]:
        """Returns the ids of the events just before and just after this one, on any camera."""
        start, key = col(EventRow.start_at), col(EventRow.id)
        older = select(key).where(start <= event.start, (start < event.start) | (key < event.id))
        newer = select(key).where(start >= event.start, (start > event.start) | (key > event.id))
        with self._ctx.database.read() as session:
            return (
                session.exec(older.order_by(start.desc(), key.desc()).limit(1)).first(),
                session.exec(newer.order_by(start, key).limit(1)).first(),
            )

    def mode_known_since(self) -> datetime | None:
        """Returns when the record of home and away begins, if there is an event from before then."""
        with self._ctx.database.read() as session:
            since = session.exec(select(func.min(ModeChangeRow.changed_at))).one()
            first = session.exec(select(func.min(EventRow.start_at))).one()
        return since.astimezone(self._ctx.zone) if since and first and first < since else None

    def count_new_alerts(self) -> int:
        with self._ctx.database.read() as session:
            return session.exec(select(func.count()).where(AlertRow.state == "new")).one()

    def events_by_id(self, ids: Sequence[int]) -> dict[int, Event]:
        """Returns the events by id, leaving out any that no longer exist."""
        with self._ctx.database.read() as session:
            return {
                each.id: each for each in newest_events(session, self._ctx.zone, col(EventRow.id).in_(ids))
            }

    def alerts_of(self, event_ids: Sequence[int]) -> dict[int, Alert]:
        """Returns the newest alert of each event that has one."""
        matches = select(RuleMatchRow.alert_id).where(col(RuleMatchRow.event_id).in_(event_ids))
        of_events = col(AlertRow.event_id).in_(event_ids) | col(AlertRow.id).in_(matches)
        with self._ctx.database.read() as session:
            found = read_alerts(session, self._ctx.zone, [of_events], 4 * len(event_ids))
        return {key: alert for alert in reversed(found) for key in alert.event_ids if key in event_ids}

    def latest(self, count: int) -> tuple[list[Event], list[Alert]]:
        """Returns the events and alerts that were stored last, whenever they happened."""
        events, alerts = (
            col(table.id).in_(select(table.id).order_by(col(table.id).desc()).limit(count))
            for table in (EventRow, AlertRow)
        )
        with self._ctx.database.read() as session:
            zone = self._ctx.zone
            return newest_events(session, zone, events), read_alerts(session, zone, [alerts], count)

    def track_paths(self, event_id: int) -> list[TrackPath]:
        """Returns the path of each of the event's tracks, in their order."""
        with self._ctx.database.read() as session:
            tracks = load_contents(session, event_row(session, event_id)).tracks
        return [
            TrackPath(
                label=track.label,
                points=[
                    (round(point.at_s, 3), point.box.left, point.box.top, point.box.right, point.box.bottom)
                    for point in track.path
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
        """Deletes events. Their continuous recording and reference images are deleted only if asked."""
        return delete_events(self._ctx, ids, DeleteOptions(erase_recording, erase_names, dry_run))

    def timeline(self, day: date) -> Timeline:
        """Returns a day's timeline for the configured cameras, and others with footage or events then."""
        window, present = _span_of_days(self._ctx, day, 1), self._ctx.camera_configs()
        with self._ctx.database.read() as session:
            lanes = [
                _lane(self._ctx, session, key, name, window) for key, name in camera_names(session).items()
            ]
        return Timeline(
            **as_window(window, self._ctx.zone).model_dump(),
            day=day,
            lanes=[
                lane for lane in lanes if lane.events or lane.footage or camera_key(lane.camera) in present
            ],
        )

    def playable(self, name: str, at: datetime) -> Playable:
        """Returns the footage at that time, or else the next footage. Raises `NotFound` if there is none."""
        at = validate_time(at, self._ctx.zone)
        with self._ctx.database.read() as session:
            camera = find_camera(session, name)
            key, after = camera.id if camera else 0, at + MIN_PLAYBACK
            later = select(SegmentRow.start_at).where(SegmentRow.camera_id == key, SegmentRow.end_at > after)
            resumes_at = session.exec(later.order_by(col(SegmentRow.end_at)).limit(1)).first()
            imported = select(EventRow).where(
                EventRow.camera_id == key,
                EventRow.start_at > at - MAX_ROW_LENGTH,
                EventRow.end_at > after,
                col(EventRow.clip_file).is_not(None),
            )
            event = session.exec(imported.order_by(col(EventRow.start_at)).limit(1)).first()
        # Look at the files first, because the newest have no rows yet.
        span = _recorded_span(self._ctx, name, at) or (
            resumes_at and _recorded_span(self._ctx, name, max(at, resumes_at))
        )
        event_id = None
        if (
            event
            and event.clip_start_at
            and event.clip_end_at
            and not (span and span.start <= event.start_at)
        ):
            span, event_id = Span(event.clip_start_at, event.clip_end_at), event.id
        if not span:
            when = format_datetime(at.astimezone(self._ctx.zone), seconds=True, year=False)
            raise NotFound(f"{name} has no footage after {when}")
        return Playable(camera=name, **as_window(span, self._ctx.zone).model_dump(), event_id=event_id)

    def activity(self, listing: Listing, last_day: date, num_days: int) -> list[DayActivity]:
        """Counts the events that began in each hour of the days up to `last_day`."""
        ctx = self._ctx
        _span_of_days(ctx, last_day, 1)  # Validates the year.
        days = [last_day - timedelta(days=back) for back in reversed(range(num_days))]
        window, counts = _span_of_days(ctx, days[0], num_days), Counter[Hour]()
        slot = type_coerce(col(EventRow.start_at), BigInteger) // (SLOT // MICROSECOND)
        by_slot = select(slot.label("slot"), func.count()).group_by("slot")
        within = (EventRow.start_at >= window.start, EventRow.start_at < window.end)
        with ctx.database.read() as session:
            conditions = event_conditions(ctx, session, listing)
            for number, count in session.exec(by_slot.where(*within, *conditions)):
                counts[_hour(ctx, number)] += count
            watched = {*counts, *_watched_hours(ctx, session, listing.filter, window)}
        return [
            DayActivity(
                day=day,
                hours=[counts[day, hour] for hour in range(24)],
                unwatched=[hour for hour in range(24) if (day, hour) not in watched],
            )
            for day in days
        ]


def _make_cursor(start: datetime, key: int) -> str:
    """Returns the cursor that follows a row. It stays valid even if that row is deleted."""
    return f"{(start - EPOCH) // MICROSECOND}_{key}"


def _after_cursor(cursor: str | None, table: type[EventRow | AlertRow]) -> list[ColumnElement[bool]]:
    """Selects the rows after a cursor, in a list that is newest first."""
    if cursor is None:
        return []
    if not (match := re.fullmatch(r"(-[0-9]{1,16}|[0-9]{1,17})_([0-9]{1,18})", cursor)):
        raise BadInput("that is not a cursor that Gatepost gave")
    start, at = col(table.start_at), EPOCH + int(match[1]) * MICROSECOND
    return [start <= at, (start < at) | (col(table.id) < int(match[2]))]


def _span_of_days(ctx: AppContext, first: date, count: int) -> Span:
    """Returns the span of `count` local days. Raises `BadInput` if the year is out of range."""
    if first.year not in YEARS:
        raise BadInput(f"the day {first} is not between the years {YEARS[0]} and {YEARS[-1]}")
    return Span(local_to_utc(first, 0 * DAY, ctx.zone), local_to_utc(first, count * DAY, ctx.zone))


def _recorded_span(ctx: AppContext, name: str, at: datetime) -> Span | None:
    key, end = camera_key(name), min(at + PLAYBACK_CHUNK, ctx.clock() - WRITE_DELAY)
    if end - at < MIN_PLAYBACK or not (
        segments := find_segments(ctx.media, key, Span(at + MIN_PLAYBACK, end))
    ):
        return None
    # A video cannot show a gap, so it ends at the first one, to keep its times correct.
    run = _merge_spans(Span(from_unix(each.start_s), from_unix(each.end_s)) for each in segments)[0]
    start = clip_start(ctx.media, key, max(at, run.start), end)
    return Span(start, min(end, run.end)) if start else None


def _lane(ctx: AppContext, session: Session, camera_id: int, name: str, window: Span) -> TimelineLane:
    zone, now = ctx.zone, ctx.clock()
    is_alerted = (
        select(AlertRow.id).where(AlertRow.event_id == EventRow.id, AlertRow.state != "wrong").exists()
    )
    rows = session.exec(
        select(EventRow.id, EventRow.start_at, EventRow.end_at, is_alerted)
        .where(
            EventRow.camera_id == camera_id,
            col(EventRow.start_at).between(window.start - MAX_ROW_LENGTH, window.end - timedelta.resolution),
            EventRow.end_at >= window.start,
        )
        .order_by(col(EventRow.start_at), col(EventRow.end_at), col(EventRow.id))
    )
    events = [
        TimelineMarker(event_id=key, start=start.astimezone(zone), end=end.astimezone(zone), alerted=alerted)
        for key, start, end, alerted in rows
    ]
    so_far = Span(window.start, min(window.end, now))
    gaps = find_coverage(session, {camera_id: name}, so_far, now).gaps if so_far.start < now else []
    return TimelineLane(
        camera=name,
        footage=[
            as_window(span, zone)
            for span in subtract_spans(window, _footage_spans(session, camera_id, window), [])
        ],
        events=events,
        gaps=[gap.as_gap(zone) for gap in gaps],
    )


def _footage_spans(session: Session, camera_id: int, window: Span) -> list[Span]:
    """Returns the spans that have footage. They are merged as integers, since a day has 1,440 segments."""
    segments = select(*_as_numbers(SegmentRow.start_at, SegmentRow.end_at)).where(
        SegmentRow.camera_id == camera_id,
        col(SegmentRow.end_at).between(window.start, window.end + PLAYBACK_CHUNK),
    )
    clips = select(*_as_numbers(EventRow.clip_start_at, EventRow.clip_end_at)).where(
        EventRow.camera_id == camera_id,
        col(EventRow.start_at).between(window.start - MAX_ROW_LENGTH, window.end),
        col(EventRow.clip_file).is_not(None),
    )
    rows = (*session.connection().execute(segments).all(), *session.connection().execute(clips))
    runs: list[list[int]] = []
    for start, end in sorted(map(tuple, rows)):
        if runs and start <= runs[-1][1] + _JOIN_TOLERANCE_US:
            runs[-1][1] = max(runs[-1][1], end)
        else:
            runs.append([start, end])
    return [Span(EPOCH + start * MICROSECOND, EPOCH + end * MICROSECOND) for start, end in runs]


def _as_numbers(start: object, end: object) -> tuple[ColumnElement[int], ColumnElement[int]]:
    return type_coerce(start, BigInteger), type_coerce(end, BigInteger)


def _merge_spans(spans: Iterable[Span]) -> list[Span]:
    """Merges the spans that touch. They must be sorted."""
    runs: list[Span] = []
    for span in spans:
        if runs and runs[-1].touches(span):
            runs[-1] = runs[-1].joined(span)
        else:
            runs.append(span)
    return runs


def _watched_hours(ctx: AppContext, session: Session, form: Filter, window: Span) -> set[Hour]:
    now, hours = ctx.clock(), set()
    so_far = Span(window.start, min(window.end, now))
    for key, name in camera_names(session).items():
        if so_far.start < now and form.has_camera(name):
            gaps = find_coverage(session, {key: name}, so_far, now).gaps
            for span in uncovered(so_far, (gap.span for gap in gaps if gap.reason != "not_recorded")):
                first, last = ((at - EPOCH) // SLOT for at in (span.start, span.end - MICROSECOND))
                hours |= {_hour(ctx, number) for number in range(first, last + 1)}
    return hours


def _hour(ctx: AppContext, slot: int) -> Hour:
    local = (EPOCH + slot * SLOT).astimezone(ctx.zone)
    return local.date(), local.hour
