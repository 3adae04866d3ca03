"""The queries behind the dashboard: pages of events and alerts, timelines, and events by the hour."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta, tzinfo

from sqlalchemy import BigInteger, ColumnElement, type_coerce
from sqlmodel import Session, col, func, select

from agent.alerts.schemas import Alert, AlertState
from agent.alerts.service import read_alerts
from agent.ask.counts import SLOT
from agent.browsing.delete import DeleteOptions, delete_events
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
from agent.db.alert_tables import AlertRow, RuleMatchRow
from agent.db.cameras import camera_names, find_camera
from agent.db.events import event_row, load_contents, newest_events
from agent.db.tables import EPOCH, MICROSECOND, EventRow, SegmentRow, TrackRow
from agent.errors import BadInput, NotFound
from agent.language.time_filter import DAY, local_to_utc
from agent.media.clips import clip_start, find_segments
from agent.schemas import Event
from agent.search.service import as_window
from agent.status import find_coverage
from agent.times import JOIN_TOLERANCE, Span, from_unix, subtract_spans, uncovered
from agent.validation import YEARS, validate_time
from camera.names import camera_key, fold
from camera.types import Label

Conditions = list[ColumnElement[bool]]

RARE_LABEL_TRACKS = 1000

PLAYBACK_CHUNK = timedelta(minutes=1)
"""Recordings are played in pieces of this length, so that one starts quickly even if it must be converted."""
WRITE_DELAY = timedelta(seconds=2)
"""Footage newer than this may not be on the disk yet."""
MIN_PLAYBACK = timedelta(seconds=0.5)
MAX_ROW_LENGTH = timedelta(hours=6)
"""No segment or event lasts this long, and the bound keeps a search off the camera's other days."""
_SEAM_US = JOIN_TOLERANCE // MICROSECOND

Hour = tuple[date, int]

# MERGED
# Which events or alerts are wanted, as conditions of a query.


@dataclass(frozen=True, slots=True)
class ListFilter:
    """A field that is None lets everything through. The times bound an event's start."""

    camera: str | None = None
    label: Label | None = None
    start: datetime | None = None
    end: datetime | None = None
    protected: bool | None = None


# MERGED
# Pages through events and alerts, and is the way in to the rest of this package.


class BrowsingService:
    def __init__(self, ctx: AppContext) -> None:
        self._ctx = ctx

    def events(self, wanted: ListFilter, limit: int, cursor: str | None = None) -> EventPage:
        """Newest first."""
        with self._ctx.database.read() as session:
            conditions = [
                *conditions_of(session, wanted, EventRow, self._ctx.zone),
                *after_cursor(cursor, EventRow),
            ]
            found = newest_events(session, self._ctx.zone, *conditions, limit=limit + 1)
        following = make_cursor(found[limit - 1].start, found[limit - 1].id) if found[limit:] else None
        return EventPage(events=found[:limit], next_cursor=following)

    def alerts(
        self, wanted: ListFilter, state: AlertState | None, limit: int, cursor: str | None = None
    ) -> AlertPage:
        with self._ctx.database.read() as session:
            conditions = [
                *conditions_of(session, wanted, AlertRow, self._ctx.zone),
                *after_cursor(cursor, AlertRow),
            ]
            conditions += [col(AlertRow.state) == state] if state else []
            found = read_alerts(session, self._ctx.zone, conditions, limit + 1)
        following = make_cursor(found[limit - 1].at, found[limit - 1].id) if found[limit:] else None
        return AlertPage(alerts=found[:limit], next_cursor=following)

    def adjacent_event_ids(self, event: Event) -> tuple[int | None, int | None]:
        """The ids of the events just before and just after it, on any camera."""
        start, key = col(EventRow.start_at), col(EventRow.id)
        older = select(key).where(*after_cursor(make_cursor(event.start, event.id), EventRow))
        newer = select(key).where(start >= event.start, (start > event.start) | (key > event.id))
        with self._ctx.database.read() as session:
            return (
                session.exec(older.order_by(start.desc(), key.desc()).limit(1)).first(),
                session.exec(newer.order_by(start, key).limit(1)).first(),
            )

    def count_new_alerts(self) -> int:
        with self._ctx.database.read() as session:
            return session.exec(select(func.count()).where(AlertRow.state == "new")).one()

    def events_by_id(self, ids: Sequence[int]) -> dict[int, Event]:
        """Without any that have gone."""
        with self._ctx.database.read() as session:
            return {
                each.id: each for each in newest_events(session, self._ctx.zone, col(EventRow.id).in_(ids))
            }

    def alerts_of(self, event_ids: Sequence[int]) -> dict[int, Alert]:
        """The newest of each event that has any."""
        cases = select(RuleMatchRow.alert_id).where(col(RuleMatchRow.event_id).in_(event_ids))
        theirs = col(AlertRow.event_id).in_(event_ids) | col(AlertRow.id).in_(cases)
        with self._ctx.database.read() as session:
            found = read_alerts(session, self._ctx.zone, [theirs], 4 * len(event_ids))
        return {key: alert for alert in reversed(found) for key in alert.event_ids if key in event_ids}

    def latest(self, count: int) -> tuple[list[Event], list[Alert]]:
        """Those that were stored last, whenever they happened."""
        events, alerts = (
            col(table.id).in_(select(table.id).order_by(col(table.id).desc()).limit(count))
            for table in (EventRow, AlertRow)
        )
        with self._ctx.database.read() as session:
            zone = self._ctx.zone
            return newest_events(session, zone, events), read_alerts(session, zone, [alerts], count)

    def track_paths(self, event_id: int) -> list[TrackPath]:
        """In the order of the event's tracks."""
        with self._ctx.database.read() as session:
            tracks = load_contents(session, event_row(session, event_id)).tracks
        return [
            TrackPath(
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
        return delete_events(self._ctx, ids, DeleteOptions(erase_recording, erase_names, dry_run))

    def timeline(self, day: date) -> Timeline:
        return read_day(self._ctx, day)

    def playable(self, camera: str, at: datetime) -> Playable:
        """The footage of that moment, or else the next that there is. `NotFound` if there is none."""
        return find_playable(self._ctx, camera, validate_time(at, self._ctx.zone))

    def activity(self, wanted: ListFilter, last_day: date, num_days: int) -> list[DayActivity]:
        with self._ctx.database.read() as session:
            conditions = conditions_of(session, wanted, EventRow, self._ctx.zone)
            return by_day_and_hour(self._ctx, session, wanted.camera, conditions, last_day, num_days)


def conditions_of(
    session: Session, wanted: ListFilter, table: type[EventRow | AlertRow], zone: tzinfo
) -> Conditions:
    return [*_placed(session, wanted, table, zone), *_showing(session, wanted)]


def _placed(
    session: Session, wanted: ListFilter, table: type[EventRow | AlertRow], zone: tzinfo
) -> Conditions:
    conditions = []
    if wanted.camera is not None:
        camera = find_camera(session, wanted.camera)
        conditions.append(col(table.camera_id) == (camera.id if camera else 0))
    if wanted.start:
        conditions.append(col(table.start_at) >= validate_time(wanted.start, zone))
    if wanted.end:
        conditions.append(col(table.start_at) < validate_time(wanted.end, zone))
    return conditions


def _showing(session: Session, wanted: ListFilter) -> Conditions:
    conditions: Conditions = []
    if wanted.label:
        tracks = select(TrackRow.event_id).where(TrackRow.label == wanted.label)
        # Going through the events in order soon fills a page, unless few of them fit.
        if len(few := session.exec(tracks.limit(RARE_LABEL_TRACKS)).all()) < RARE_LABEL_TRACKS:
            conditions.append(col(EventRow.id).in_(few))
        else:
            conditions.append(tracks.where(TrackRow.event_id == EventRow.id).correlate(EventRow).exists())
    if wanted.protected is not None:
        conditions.append(col(EventRow.is_protected) == wanted.protected)
    return conditions


# MERGED
# Cursors for lists that are newest first. One stays good even if its row is deleted.


def make_cursor(start: datetime, key: int) -> str:
    return f"{(start - EPOCH) // MICROSECOND}_{key}"


def after_cursor(cursor: str | None, table: type[EventRow | AlertRow]) -> list[ColumnElement[bool]]:
    if cursor is None:
        return []
    if not (match := re.fullmatch(r"(-[0-9]{1,16}|[0-9]{1,17})_([0-9]{1,18})", cursor)):
        raise BadInput("that is not a cursor that Gatepost gave")
    start, at = col(table.start_at), EPOCH + int(match[1]) * MICROSECOND
    return [start <= at, (start < at) | (col(table.id) < int(match[2]))]


# MERGED
# A day of each camera, and what there is to play at a moment of it.


def span_of_days(ctx: AppContext, first: date, count: int) -> Span:
    if first.year not in YEARS:
        raise BadInput(f"the day {first} is not between the years {YEARS[0]} and {YEARS[-1]}")
    return Span(local_to_utc(first, 0 * DAY, ctx.zone), local_to_utc(first, count * DAY, ctx.zone))


def read_day(ctx: AppContext, day: date) -> Timeline:
    """It has the cameras that are set up, and any other that has something that day."""
    window, present = span_of_days(ctx, day, 1), ctx.camera_configs()
    with ctx.database.read() as session:
        lanes = [_lane(ctx, session, key, name, window) for key, name in camera_names(session).items()]
    return Timeline(
        **as_window(window, ctx.zone).model_dump(),
        day=day,
        lanes=[lane for lane in lanes if lane.events or lane.footage or camera_key(lane.camera) in present],
    )


def find_playable(ctx: AppContext, name: str, at: datetime) -> Playable:
    with ctx.database.read() as session:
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
    # The files come first, since the newest have no rows yet.
    span = _recorded(ctx, name, at) or (resumes_at and _recorded(ctx, name, max(at, resumes_at)))
    event_id = None
    if event and event.clip_start_at and event.clip_end_at and not (span and span.start <= event.start_at):
        span, event_id = Span(event.clip_start_at, event.clip_end_at), event.id
    if not span:
        raise NotFound(f"{name} has no footage after {at.astimezone(ctx.zone):%a %d %b, %H:%M:%S}")
    return Playable(camera=name, **as_window(span, ctx.zone).model_dump(), event_id=event_id)


def _recorded(ctx: AppContext, name: str, at: datetime) -> Span | None:
    key, end = camera_key(name), min(at + PLAYBACK_CHUNK, ctx.clock() - WRITE_DELAY)
    if end - at < MIN_PLAYBACK or not (
        segments := find_segments(ctx.media, key, Span(at + MIN_PLAYBACK, end))
    ):
        return None
    # A video has no holes in it, so its time is the clock's only as far as the first.
    run = _joined(Span(from_unix(each.start_s), from_unix(each.end_s)) for each in segments)[0]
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
    holes = find_coverage(session, {camera_id: name}, so_far, now).gaps if so_far.start < now else []
    return TimelineLane(
        camera=name,
        footage=[
            as_window(span, zone) for span in subtract_spans(window, _footage(session, camera_id, window), [])
        ],
        events=events,
        gaps=[hole.as_gap(zone) for hole in holes],
    )


def _footage(session: Session, camera_id: int, window: Span) -> list[Span]:
    """A day has a segment for each minute, so they are joined as numbers before any is made a time."""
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
        if runs and start <= runs[-1][1] + _SEAM_US:
            runs[-1][1] = max(runs[-1][1], end)
        else:
            runs.append([start, end])
    return [Span(EPOCH + start * MICROSECOND, EPOCH + end * MICROSECOND) for start, end in runs]


def _as_numbers(start: object, end: object) -> tuple[ColumnElement[int], ColumnElement[int]]:
    return type_coerce(start, BigInteger), type_coerce(end, BigInteger)


def _joined(spans: Iterable[Span]) -> list[Span]:
    """They must be in order."""
    runs: list[Span] = []
    for span in spans:
        if runs and runs[-1].touches(span):
            runs[-1] = runs[-1].joined(span)
        else:
            runs.append(span)
    return runs


# MERGED
# How many events began in each hour of some days.


def by_day_and_hour(
    ctx: AppContext,
    session: Session,
    camera: str | None,
    conditions: Sequence[ColumnElement[bool]],
    last_day: date,
    num_days: int,
) -> list[DayActivity]:
    span_of_days(ctx, last_day, 1)
    days = [last_day - timedelta(days=back) for back in reversed(range(num_days))]
    window, counts = span_of_days(ctx, days[0], num_days), Counter[Hour]()
    slot = type_coerce(col(EventRow.start_at), BigInteger) // (SLOT // MICROSECOND)
    within = (EventRow.start_at >= window.start, EventRow.start_at < window.end)
    for number, count in session.exec(
        select(slot.label("slot"), func.count()).where(*within, *conditions).group_by("slot")
    ):
        counts[_hour(ctx, number)] += count
    seen = {*counts, *_watched(ctx, session, camera, window)}
    return [
        DayActivity(
            day=day,
            hours=[counts[day, hour] for hour in range(24)],
            unwatched=[hour for hour in range(24) if (day, hour) not in seen],
        )
        for day in days
    ]


def _watched(ctx: AppContext, session: Session, camera: str | None, window: Span) -> set[Hour]:
    now, hours = ctx.clock(), set()
    so_far = Span(window.start, min(window.end, now))
    for key, name in camera_names(session).items():
        if so_far.start < now and (camera is None or fold(camera) == fold(name)):
            holes = find_coverage(session, {key: name}, so_far, now).gaps
            for span in uncovered(so_far, (hole.span for hole in holes if hole.reason != "not_recorded")):
                first, last = ((at - EPOCH) // SLOT for at in (span.start, span.end - MICROSECOND))
                hours |= {_hour(ctx, number) for number in range(first, last + 1)}
    return hours


def _hour(ctx: AppContext, slot: int) -> Hour:
    local = (EPOCH + slot * SLOT).astimezone(ctx.zone)
    return local.date(), local.hour
