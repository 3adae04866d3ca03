"""A day of each camera, and what there is to play at a moment of it."""

from collections.abc import Iterable
from datetime import date, datetime, timedelta

from sqlalchemy import BigInteger, ColumnElement, type_coerce
from sqlmodel import Session, col, select

from agent.ask.answering.finding import as_window
from agent.ask.times.when import DAY, instant
from agent.browsing.results import Blip, Lane, Playable, Timeline
from agent.clock import from_unix
from agent.coverage import find_coverage
from agent.errors import BadInput, NotFound
from agent.footage.cutting import clip_start, find_segments
from agent.limits import YEARS
from agent.site import Site
from agent.spans import SEAM, Span, without
from agent.store.alert_tables import AlertRow
from agent.store.cameras import camera_names, find_camera
from agent.store.tables import EPOCH, MICROSECOND, EventRow, SegmentRow
from camera.names import camera_key

STEP = timedelta(minutes=1)
"""Recordings are played in pieces of this length, so that one starts quickly even if it must be converted."""
UNSETTLED = timedelta(seconds=2)
"""Footage newer than this may not be on the disk yet."""
LEAST_PLAYED = timedelta(seconds=0.5)
LONGEST_ROW = timedelta(hours=6)
"""No segment or event lasts this long, and the bound keeps a search off the camera's other days."""
_SEAM_US = SEAM // MICROSECOND


def span_of_days(site: Site, first: date, count: int) -> Span:
    if first.year not in YEARS:
        raise BadInput(f"the day {first} is not between the years {YEARS[0]} and {YEARS[-1]}")
    return Span(instant(first, 0 * DAY, site.zone), instant(first, count * DAY, site.zone))


def read_day(site: Site, day: date) -> Timeline:
    """It has the cameras that are set up, and any other that has something that day."""
    window, present = span_of_days(site, day, 1), site.configs()
    with site.database.read() as session:
        lanes = [_lane(site, session, key, name, window) for key, name in camera_names(session).items()]
    return Timeline(
        **as_window(window, site.zone).model_dump(),
        day=day,
        lanes=[lane for lane in lanes if lane.events or lane.footage or camera_key(lane.camera) in present],
    )


def find_playable(site: Site, name: str, at: datetime) -> Playable:
    with site.database.read() as session:
        camera = find_camera(session, name)
        key, after = camera.id if camera else 0, at + LEAST_PLAYED
        later = select(SegmentRow.start_at).where(SegmentRow.camera_id == key, SegmentRow.end_at > after)
        resumes_at = session.exec(later.order_by(col(SegmentRow.end_at)).limit(1)).first()
        imported = select(EventRow).where(
            EventRow.camera_id == key,
            EventRow.start_at > at - LONGEST_ROW,
            EventRow.end_at > after,
            col(EventRow.clip_file).is_not(None),
        )
        event = session.exec(imported.order_by(col(EventRow.start_at)).limit(1)).first()
    # The files come first, since the newest have no rows yet.
    span = _recorded(site, name, at) or (resumes_at and _recorded(site, name, max(at, resumes_at)))
    event_id = None
    if event and event.clip_start_at and event.clip_end_at and not (span and span.start <= event.start_at):
        span, event_id = Span(event.clip_start_at, event.clip_end_at), event.id
    if not span:
        raise NotFound(f"{name} has no footage after {at.astimezone(site.zone):%a %d %b, %H:%M:%S}")
    return Playable(camera=name, **as_window(span, site.zone).model_dump(), event_id=event_id)


def _recorded(site: Site, name: str, at: datetime) -> Span | None:
    key, end = camera_key(name), min(at + STEP, site.clock() - UNSETTLED)
    if end - at < LEAST_PLAYED or not (
        segments := find_segments(site.media, key, Span(at + LEAST_PLAYED, end))
    ):
        return None
    # A video has no holes in it, so its time is the clock's only as far as the first.
    run = _joined(Span(from_unix(each.start_s), from_unix(each.end_s)) for each in segments)[0]
    start = clip_start(site.media, key, max(at, run.start), end)
    return Span(start, min(end, run.end)) if start else None


def _lane(site: Site, session: Session, camera_id: int, name: str, window: Span) -> Lane:
    zone, now = site.zone, site.clock()
    is_alerted = (
        select(AlertRow.id).where(AlertRow.event_id == EventRow.id, AlertRow.state != "wrong").exists()
    )
    rows = session.exec(
        select(EventRow.id, EventRow.start_at, EventRow.end_at, is_alerted)
        .where(
            EventRow.camera_id == camera_id,
            col(EventRow.start_at).between(window.start - LONGEST_ROW, window.end - timedelta.resolution),
            EventRow.end_at >= window.start,
        )
        .order_by(col(EventRow.start_at), col(EventRow.end_at), col(EventRow.id))
    )
    events = [
        Blip(event_id=key, start=start.astimezone(zone), end=end.astimezone(zone), alerted=alerted)
        for key, start, end, alerted in rows
    ]
    so_far = Span(window.start, min(window.end, now))
    holes = find_coverage(session, {camera_id: name}, so_far, now).holes if so_far.start < now else []
    return Lane(
        camera=name,
        footage=[as_window(span, zone) for span in without(window, _footage(session, camera_id, window), [])],
        events=events,
        gaps=[hole.as_gap(zone) for hole in holes],
    )


def _footage(session: Session, camera_id: int, window: Span) -> list[Span]:
    """A day has a segment for each minute, so they are joined as numbers before any is made a time."""
    segments = select(*_as_numbers(SegmentRow.start_at, SegmentRow.end_at)).where(
        SegmentRow.camera_id == camera_id,
        col(SegmentRow.end_at).between(window.start, window.end + STEP),
    )
    clips = select(*_as_numbers(EventRow.clip_start_at, EventRow.clip_end_at)).where(
        EventRow.camera_id == camera_id,
        col(EventRow.start_at).between(window.start - LONGEST_ROW, window.end),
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
