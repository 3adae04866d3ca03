"""Turns a `Filter` into the events that it selects, for questions, rules, digests, search and Review."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import pairwise
from typing import Any

from sqlalchemy import BigInteger, Select, type_coerce
from sqlmodel import Session, col, func, select

from agent.db.cameras import camera_names
from agent.db.filters import EventFilter, is_among
from agent.db.modes import mode_spans
from agent.db.stays import with_split_stays
from agent.db.tables import EPOCH, MICROSECOND, EventRow, FolderFileRow, RecordingRow
from agent.errors import BadInput
from agent.query.calendar import MAX_DAYS, Calendar, TimeError
from agent.query.filter import Filter, Mode
from agent.schemas import START_NOTES
from agent.status import footage_span
from agent.times import Span, subtract_spans, uncovered

MAX_SPANS = 2 * MAX_DAYS + 2
"""Each span makes a statement longer, and a database limits that length."""


@dataclass(frozen=True, slots=True)
class Selection:
    """What a filter selects."""

    filter: EventFilter
    cameras: Mapping[int, str]
    """The selected cameras that have stored data, by id."""
    footage: Span | None
    """All the time in which events were looked for, before the filter's times were applied."""
    spans: tuple[Span, ...]
    """The selected time, with the mode applied. If it is empty, nothing matches."""
    unknown_mode: tuple[Span, ...] = ()
    """The time that was left out only because the mode was not recorded then."""


def select_events(
    session: Session,
    form: Filter,
    now: datetime | None,
    calendar: Calendar,
    *,
    event_ids: Sequence[int] = (),
    window: Span | None = None,
    unknown_mode: Mode | None = None,
) -> Selection:
    """Applies every field that tracks can answer. The caller must apply or refuse `names` and `condition`.

    It looks in `window`, or else at all of `event_ids`, or else at the footage up to `now`. If `now` is None,
    that includes footage dated in the future. `unknown_mode` is the mode to assume where none is recorded.

    Raises `BadInput` for a field that nothing can answer, and `TimeError` for times that cannot be used.
    """
    if refusal := next(form.unsupported(), None):
        raise BadInput(refusal)
    all_cameras = camera_names(session)
    cameras = {key: name for key, name in all_cameras.items() if form.has_camera(name)}
    if window or event_ids:
        footage = window or _span_of_events(session, is_among(col(EventRow.id), event_ids))
    else:
        footage = footage_span(session, cameras, now) if now else _span_of_events(session)
    is_cut_at_now = now is not None and not (window or event_ids)
    if now and is_cut_at_now:
        spans = form.spans(footage, now, calendar)
    else:
        spans = subtract_spans(footage, form.spans(footage, footage.end, calendar), ()) if footage else []
    spans, unknown = _apply_mode(session, spans, form.mode, unknown_mode)
    if len(spans) > MAX_SPANS:
        raise TimeError("That is too many separate stretches of time. Choose a shorter period.")
    needs_spans = window or is_cut_at_now or spans != [footage]
    event_filter = EventFilter(
        camera_ids=tuple(cameras) if len(cameras) < len(all_cameras) else (),
        spans=tuple(spans) if needs_spans else (),
        labels=frozenset(form.selected_labels),
        zones=form.zones,
        lines=form.lines,
        direction=form.direction,
        event_ids=tuple(event_ids),
        except_zones=form.except_zones,
        min_stay_s=form.dwell_s,
        max_stay_s=form.max_dwell_s,
        except_recording_ids=_undated_recordings(session) if form.mode not in (None, unknown_mode) else (),
        matches_nothing=not (cameras and spans),
    )
    if spans:
        event_filter = with_split_stays(session, event_filter, Span(spans[0].start, spans[-1].end))
    return Selection(
        _apply_company(session, form, event_filter), cameras, footage, tuple(spans), tuple(unknown)
    )


def _span_of_events(session: Session, *conditions: Any) -> Span | None:
    # Each is a query of its own, so that it reads only one end of its index.
    start, end = (
        session.exec(select(edge).where(*conditions)).one()
        for edge in (func.min(EventRow.start_at), func.max(EventRow.end_at))
    )
    return Span(start, end + MICROSECOND) if start and end else None


def _apply_mode(
    session: Session, spans: list[Span], mode: Mode | None, assumed: Mode | None
) -> tuple[list[Span], list[Span]]:
    """Returns the parts of the spans that were in the mode, and the parts whose mode is not known."""
    if not (mode and spans):
        return spans, []
    whole = Span(spans[0].start, spans[-1].end)
    left_out, unknown = uncovered(whole, spans), mode_spans(session, None, whole)
    in_mode = mode_spans(session, mode, whole) + (unknown if assumed == mode else [])
    return subtract_spans(whole, in_mode, left_out), subtract_spans(
        whole, [] if assumed else unknown, left_out
    )


def _undated_recordings(session: Session) -> tuple[int, ...]:
    """Returns the imported files whose time is a guess, so that their mode is not known.

    A camera that uploads to a watched folder does so as it records, so those guesses are good.
    """
    guessed = select(RecordingRow.id).where(
        col(RecordingRow.start_source).in_(START_NOTES),
        col(RecordingRow.camera_id).not_in(select(FolderFileRow.camera_id)),
    )
    return tuple(session.exec(guessed))


def _apply_company(session: Session, form: Filter, event_filter: EventFilter) -> EventFilter:
    """Applies the fields that are about several tracks at once, by listing the events that satisfy them."""
    if form.together and len(form.kinds) > 1:
        with_each = (replace(event_filter, labels=kind).matching_ids(session) for kind in form.kinds)
        event_filter = _only(
            event_filter, set.intersection(*(set(map(int, ids)) for ids in with_each if ids is not None))
        )
    if form.min_count or form.max_count:
        fewest, most = form.min_count or 1, form.max_count or math.inf
        peaks = find_peaks(session, event_filter)
        event_filter = _only(
            event_filter, (key for key, peak in peaks.items() if fewest <= peak.count <= most)
        )
    return event_filter


def _only(event_filter: EventFilter, event_ids: Iterable[int]) -> EventFilter:
    ids = tuple(sorted(event_ids))
    return replace(event_filter, event_ids=ids) if ids else replace(event_filter, matches_nothing=True)


@dataclass(frozen=True, slots=True)
class Peak:
    """The most matching objects that an event had at once, and when it first had that many."""

    count: int
    at: datetime


def find_peaks(session: Session, event_filter: EventFilter) -> dict[int, Peak]:
    """Returns each matching event's peak within the filter's spans: in view, or in any one of its zones.

    Tracks that only touch are not there at once. Tracks of different events are never added up, because
    events overlap only if they show the same thing twice.
    """
    rows = event_filter.presences().subquery().c
    # Times stay integers, since converting them would take longer than all the rest.
    numbers = select(
        rows.event_id, rows.zone, type_coerce(rows.start_at, BigInteger), type_coerce(rows.end_at, BigInteger)
    )
    groups = defaultdict[tuple[int, str | None], list[tuple[int, int]]](list)
    for event_id, zone, start, end in session.connection().execute(numbers):
        groups[event_id, zone].append((start, end))
    edges = [(at - EPOCH) // MICROSECOND for span in event_filter.spans for at in (span.start, span.end)]
    best: dict[int, tuple[int, int]] = {}
    for (event_id, _), intervals in groups.items():
        count, at = _peak(intervals, edges)
        best[event_id] = max(best.get(event_id, (0, 0)), (count, -at))
    return {key: Peak(count, EPOCH - at * MICROSECOND) for key, (count, at) in best.items()}


def _peak(intervals: Sequence[tuple[int, int]], edges: Sequence[int]) -> tuple[int, int]:
    """Returns the most intervals that overlap, and when. `edges` holds the start and end of each span."""
    most, first_at = 1, _first_in_spans(min(intervals)[0], edges)
    changes = sorted([(start, 1) for start, _ in intervals] + [(end, -1) for _, end in intervals])
    count = 0
    for (at, change), (until, _) in pairwise(changes):
        count += change
        if count > most and (inside_at := _first_in_spans(at, edges)) < until:
            most, first_at = count, inside_at
    return most, int(first_at)


def _first_in_spans(at: int, edges: Sequence[int]) -> float:
    """Returns the first moment from `at` on that is in a span. No edges means that all time is."""
    index = bisect_right(edges, at)
    if index % 2 or not edges:
        return at
    return edges[index] if index < len(edges) else math.inf


@dataclass(frozen=True, slots=True)
class Sighting:
    """The time for which something matched: a crossing, a visit to a zone, a track or a whole event."""

    event_id: int
    camera_id: int
    span: Span


def find_sightings(session: Session, event_filter: EventFilter) -> list[Sighting]:
    """Returns every match, earliest first. Its span may reach outside the filter's spans."""
    is_in_zones = event_filter.zones and not event_filter.lines
    found: Select[Any] = event_filter.presences() if is_in_zones else event_filter.matches()
    rows = found.subquery()
    with_cameras = select(rows.c.event_id, EventRow.camera_id, rows.c.start_at, rows.c.end_at).join_from(
        rows, EventRow, rows.c.event_id == EventRow.id
    )
    ordered = with_cameras.order_by(rows.c.start_at, rows.c.end_at, rows.c.event_id)
    return [Sighting(key, camera, Span(start, end)) for key, camera, start, end in session.exec(ordered)]
