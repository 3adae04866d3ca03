"""Measures the stays that are stored as several tracks, because a long event is split every five minutes."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any

from sqlalchemy import JSON, BigInteger, Select, type_coerce
from sqlalchemy.orm import aliased
from sqlmodel import Session, col, func, select

from agent.db.backend import is_postgres
from agent.db.filters import Conditions, EventFilter, is_among
from agent.db.tables import MICROSECOND, CameraRow, EventRow, TrackRow
from agent.times import JOIN_TOLERANCE, Span
from camera.types import Box, Label, family

MIN_BOX_OVERLAP = 0.5
"""A track continues another only if it begins where the other ended."""
MAX_DETOUR = timedelta(hours=1)
"""How much longer than the stay asked about a track is followed, since it may leave the zone and return."""
_GAP_US = JOIN_TOLERANCE // MICROSECOND


def with_split_stays(session: Session, event_filter: EventFilter, window: Span) -> EventFilter:
    """Applies the filter's limits to each whole stay that touches the window, and not to its parts."""
    shortest_s, longest_s = event_filter.min_stay_s, event_filter.max_stay_s
    if event_filter.matches_nothing or not (shortest_s or longest_s is not None):
        return event_filter
    margin = timedelta(seconds=max(shortest_s, longest_s or 0)) + MAX_DETOUR
    if not (
        stays := find_split_stays(session, event_filter, Span(window.start - margin, window.end + margin))
    ):
        return event_filter
    parts = tuple(key for stay in stays for key in stay)
    are_parts = is_among(col(TrackRow.id), parts)
    lengths_us = dict(session.exec(select(TrackRow.id, event_filter.stay_us()).where(are_parts)).all())
    totals_s = (int(sum(lengths_us[key] or 0 for key in stay)) / 1e6 for stay in stays)
    kept = [
        stay
        for stay, total_s in zip(stays, totals_s, strict=True)
        if shortest_s <= total_s and (longest_s is None or total_s <= longest_s)
    ]
    return replace(
        event_filter, split_track_ids=parts, kept_track_ids=tuple(key for stay in kept for key in stay)
    )


def once_per_stay(session: Session, event_filter: EventFilter, window: Span) -> Conditions:
    """Returns conditions to add to `event_filter.tracks()`, which keep only the first track of each stay.

    They also work without the filter's labels: of a stay's tracks with a similar label, the first is kept.
    """
    if event_filter.lines or not (stays := find_split_stays(session, event_filter, window)):
        return []
    are_parts = is_among(col(TrackRow.id), [key for stay in stays for key in stay])
    of_any_label = replace(event_filter, labels=frozenset()).tracks()
    labels = dict(session.exec(select(TrackRow.id, TrackRow.label).where(are_parts, *of_any_label)).all())
    repeats = [
        key
        for stay in stays
        for is_asked in (True, False)
        for key in [n for n in stay if n in labels and (labels[n] in event_filter.labels) is is_asked][1:]
    ]
    return [~is_among(col(TrackRow.id), repeats)] if repeats else []


def find_split_stays(session: Session, event_filter: EventFilter, window: Span) -> list[list[int]]:
    """Returns the ids of the tracks of each stay that was split, in order of time."""
    following: dict[int, int] = {}
    continuing: set[int] = set()
    for _, earlier, later in sorted(_possible_joins(session, event_filter, window), reverse=True):
        if earlier not in following and later not in continuing:
            following[earlier] = later
            continuing.add(later)
    stays = [[first] for first in following if first not in continuing]
    for stay in stays:
        while stay[-1] in following:
            stay.append(following[stay[-1]])
    return stays


def _possible_joins(
    session: Session, event_filter: EventFilter, window: Span
) -> Iterator[tuple[float, int, int]]:
    """Yields how well the boxes agree, a track that ends with its event, and one that begins the next."""
    if not (splits := _find_splits(session, event_filter, window)):
        return
    labels = {other for label in event_filter.labels for other in family(label)} or set(Label)
    last_point = (
        col(TrackRow.path)[-1] if is_postgres(session) else func.json_extract(TrackRow.path, "$[#-1]")
    )
    is_last = _us(TrackRow.end_at) >= _us(EventRow.end_at) - _GAP_US
    is_first = _us(TrackRow.start_at) <= _us(EventRow.start_at) + _GAP_US
    endings = _read_ends(session, list(splits), labels, last_point, is_last)
    beginnings = _read_ends(session, list(splits.values()), labels, col(TrackRow.path)[0], is_first)
    for before, after in splits.items():
        for earlier, label, box in endings[before]:
            for later, later_label, later_box in beginnings[after]:
                if later_label in family(label) and box.overlap(later_box) >= MIN_BOX_OVERLAP:
                    yield box.iou(later_box), earlier, later


def _find_splits(session: Session, event_filter: EventFilter, window: Span) -> dict[int, int]:
    """Maps an event's id to that of the event which follows it at once, on the same camera."""
    after, end = aliased(EventRow), _us(EventRow.end_at)
    pairs = select(EventRow.id, after.id).where(
        col(EventRow.end_at).between(window.start, window.end),
        after.camera_id == EventRow.camera_id,
        _us(after.start_at).between(end - _GAP_US, end + _GAP_US),
        after.start_at > EventRow.start_at,
    )
    # Naming the cameras lets the covering index, which begins with the camera, answer the query.
    cameras = col(EventRow.camera_id).in_(event_filter.camera_ids or select(CameraRow.id))
    return dict(session.exec(pairs.where(cameras)).all())


def _read_ends(
    session: Session, event_ids: list[int], labels: set[Label], point: Any, is_at_split: Any
) -> dict[int, list[tuple[int, Label, Box]]]:
    """Returns the id, label and box of the tracks at one end of each event."""
    rows: Select[Any, Any, Any, Any] = select(
        TrackRow.event_id, TrackRow.id, TrackRow.label, type_coerce(point, JSON)
    )
    rows = rows.join(EventRow).where(
        is_among(col(EventRow.id), event_ids), col(TrackRow.label).in_(sorted(labels)), is_at_split
    )
    found = defaultdict(list)
    for event_id, key, label, values in session.connection().execute(rows):
        if values:
            found[event_id].append((key, Label(label), Box(*values[1:])))
    return found


def _us(moment: Any) -> Any:
    return type_coerce(moment, BigInteger)
