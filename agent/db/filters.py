"""Selects events in SQL: by the filter of a question or search, and by full-text search."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Connection,
    MetaData,
    Select,
    String,
    Table,
    and_,
    cast,
    column,
    false,
    literal_column,
    null,
    text,
    type_coerce,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement
from sqlmodel import Session, col, delete, func, insert, select

from agent.db.alert_tables import AlertRow, RuleMatchRow
from agent.db.backend import is_postgres
from agent.db.tables import EPOCH, MICROSECOND, CameraRow, CrossingRow, EventRow, TrackRow, ZoneVisitRow
from agent.times import Span
from camera.types import Label

Ids = NDArray[np.int64]
Conditions = list[ColumnElement[bool]]

FEW_TRACKS = 1000
MAX_LISTED_IDS = 500
"""More ids than this are sent as one string, because a statement may have only so many parameters."""

EVENT_TEXT = Table(
    "event_text",
    MetaData(),
    Column("rowid", BigInteger, primary_key=True),
    Column("description", String),
    Column("labels", String),
)
EVENT_ID = EVENT_TEXT.c.rowid

_POSTGRES_CONFIG = "'gatepost_words'"
"""PostgreSQL's text configuration: English stems, and no stop words, since "up" and "out" matter here."""
_POSTGRES_INSERT = text(
    "INSERT INTO event_text (rowid, description, labels, words) "
    f"VALUES (:rowid, :description, :labels, to_tsvector({_POSTGRES_CONFIG}, :words))"
)


@dataclass(frozen=True, slots=True)
class EventFilter:
    """Selects events by camera, time and what their tracks did. An empty field matches everything.

    `agent.selection.select_events` makes one from a `Filter`.
    """

    camera_ids: tuple[int, ...] = ()
    spans: tuple[Span, ...] = ()
    """They must be sorted, and must not overlap."""
    labels: frozenset[Label] = frozenset()
    zones: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()
    direction: str | None = None
    event_ids: tuple[int, ...] = ()
    except_zones: tuple[str, ...] = ()
    min_stay_s: float = 0
    """A track's stay is all its time in `zones`, or else in view, even outside `spans`."""
    max_stay_s: float | None = None
    split_track_ids: tuple[int, ...] = ()
    """The tracks that are only part of a stay. `agent.db.stays` has measured those stays."""
    kept_track_ids: tuple[int, ...] = ()
    """Those of them whose whole stay is within the limits."""
    except_recording_ids: tuple[int, ...] = ()
    protected: bool | None = None
    alerts_only: bool = False
    """Whether the event must have caused an alert, or be part of one."""
    matches_nothing: bool = False

    @property
    def is_about_tracks(self) -> bool:
        has_stay = self.min_stay_s > 0 or self.max_stay_s is not None
        return bool(self.labels or self.zones or self.except_zones or self.lines or has_stay)

    def tracks(self) -> Conditions:
        of_events = col(TrackRow.event_id).in_(select(EventRow.id).where(*self._scanned_events()))
        return [*self._track_conditions(), of_events] if self._is_about_events else self._track_conditions()

    def events(self, session: Session) -> Conditions:
        """Returns conditions on `EventRow` that are quick for one page of events in order of time."""
        if not self.is_about_tracks:
            return self._event_conditions()
        # Scanning events in order fills a page quickly, unless few tracks match.
        event_ids = session.exec(select(TrackRow.event_id).where(*self.tracks()).limit(FEW_TRACKS)).all()
        if len(event_ids) < FEW_TRACKS:
            return [is_among(col(EventRow.id), event_ids)]
        own = select(TrackRow.id).where(TrackRow.event_id == EventRow.id, *self._track_conditions())
        return [*self._event_conditions(), own.correlate(EventRow).exists()]

    def _track_conditions(self) -> Conditions:
        conditions = [*_during(TrackRow, self.spans), *self._stay_conditions()]
        if self.labels:
            conditions.append(col(TrackRow.label).in_(sorted(self.labels)))
        if self.zones:
            conditions.append(_of_visits(col(ZoneVisitRow.id), *self.zone_visits()).exists())
        if self.except_zones:
            is_excepted = col(ZoneVisitRow.zone).in_(self.except_zones)
            conditions.append(~_of_visits(col(ZoneVisitRow.id), is_excepted).exists())
        if self.lines:
            crossings = select(CrossingRow.id).where(
                col(CrossingRow.track_id) == TrackRow.id, *self.crossings()
            )
            conditions.append(crossings.correlate(TrackRow).exists())
        return conditions

    def zone_visits(self) -> Conditions:
        return [col(ZoneVisitRow.zone).in_(self.zones), *_during(ZoneVisitRow, self.spans)]

    def crossings(self) -> Conditions:
        at = col(CrossingRow.crossed_at)
        conditions: Conditions = [col(CrossingRow.line).in_(self.lines)]
        if self.direction:
            conditions.append(col(CrossingRow.direction) == self.direction)
        if self.spans:
            conditions.append(is_during(at, self.spans))
        return conditions

    def matches(self) -> Select[Any, Any, Any]:
        """Selects the `event_id`, `start_at` and `end_at` of each matching crossing, track or event."""
        if self.lines:
            at = col(CrossingRow.crossed_at)
            rows: Select[Any, Any, Any] = select(
                TrackRow.event_id, at.label("start_at"), at.label("end_at")
            ).join(CrossingRow)
            return rows.where(*self.tracks(), *self.crossings())
        if self.is_about_tracks:
            return select(TrackRow.event_id, TrackRow.start_at, TrackRow.end_at).where(*self.tracks())
        events: Select[Any, Any, Any] = select(
            col(EventRow.id).label("event_id"), EventRow.start_at, EventRow.end_at
        )
        return events.where(*self._scanned_events())

    def presences(self) -> Select[Any, Any, Any, Any, Any]:
        """Selects `event_id`, `label`, `zone`, `start_at` and `end_at` of each zone visit, or track."""
        table = ZoneVisitRow if self.zones else TrackRow
        zone = col(ZoneVisitRow.zone) if self.zones else null().label("zone")
        rows: Select[Any, Any, Any, Any, Any] = Select(
            col(TrackRow.event_id), col(TrackRow.label), zone, col(table.start_at), col(table.end_at)
        )
        if self.zones:
            rows = rows.join_from(TrackRow, ZoneVisitRow).where(*self.zone_visits())
        return rows.where(*self.tracks())

    def matching_ids(self, session: Session) -> Ids | None:
        """Returns the sorted ids of the matching events, or None if the filter is empty."""
        return None if self == EventFilter() else read_ids(session, self.matches().subquery().c.event_id)

    @property
    def _is_about_events(self) -> bool:
        ids = self.camera_ids or self.event_ids or self.except_recording_ids
        return bool(ids or self.alerts_only or self.matches_nothing) or self.protected is not None

    def stay_us(self) -> ColumnElement[int]:
        """Returns a track's time in the zones, or else in view, in microseconds."""
        if not self.zones:
            return _length(TrackRow)
        in_zones = col(ZoneVisitRow.zone).in_(self.zones)
        return _of_visits(func.sum(_length(ZoneVisitRow)), in_zones).scalar_subquery()

    def _stay_conditions(self) -> Conditions:
        limits: Conditions = []
        if self.min_stay_s:
            limits.append(self.stay_us() >= timedelta(seconds=self.min_stay_s) // MICROSECOND)
        if self.max_stay_s is not None:
            limits.append(self.stay_us() <= timedelta(seconds=self.max_stay_s) // MICROSECOND)
        if not (limits and self.split_track_ids):
            return limits
        key = col(TrackRow.id)
        return [is_among(key, self.kept_track_ids) | and_(*limits, ~is_among(key, self.split_track_ids))]

    def _event_conditions(self) -> Conditions:
        if self.matches_nothing:
            return [false()]
        conditions = _during(EventRow, self.spans)
        if self.alerts_only:
            joined = select(RuleMatchRow.event_id).where(col(RuleMatchRow.alert_id).is_not(None))
            conditions.append(col(EventRow.id).in_(joined.union(select(AlertRow.event_id))))
        if self.except_recording_ids:
            conditions.append(~is_among(func.coalesce(EventRow.recording_id, 0), self.except_recording_ids))
        if self.protected is not None:
            conditions.append(col(EventRow.is_protected) == self.protected)
        if self.event_ids:
            conditions.append(is_among(col(EventRow.id), self.event_ids))
        if self.camera_ids:
            conditions.append(col(EventRow.camera_id).in_(self.camera_ids))
        return conditions

    def _scanned_events(self) -> Conditions:
        """Returns conditions on `EventRow` that are quick for reading every match."""
        if self.event_ids or self.camera_ids:
            return self._event_conditions()
        # Listing every camera lets the covering index, which begins with the camera, answer the query.
        return [*self._event_conditions(), col(EventRow.camera_id).in_(select(CameraRow.id))]


class _IdList(FunctionElement[int]):
    """A subquery of the ids in one parameter, in which they are separated by commas."""

    inherit_cache = True


@compiles(_IdList)
def _compile_id_list(element: _IdList, compiler: SQLCompiler, **options: Any) -> str:
    joined = compiler.process(element.clauses, **options)
    if compiler.dialect.name == "postgresql":
        return f"(SELECT CAST(unnest(string_to_array({joined}, ',')) AS BIGINT))"
    return f"(SELECT value FROM json_each('[' || {joined} || ']'))"


def is_among(column: Any, ids: Sequence[int]) -> ColumnElement[bool]:
    """Tests whether a column is one of any number of ids."""
    if len(ids) <= MAX_LISTED_IDS:
        condition: ColumnElement[bool] = column.in_(ids)
    else:
        condition = column.bool_op("IN")(_IdList(",".join(map(str, ids))))
    return condition


def _of_visits(value: Any, *conditions: ColumnElement[bool]) -> Select[Any]:
    """Selects a value from the zone visits of the enclosing query's track."""
    return select(value).where(col(ZoneVisitRow.track_id) == TrackRow.id, *conditions).correlate(TrackRow)


def _length(table: type[TrackRow | ZoneVisitRow]) -> ColumnElement[int]:
    return type_coerce(table.end_at, BigInteger) - type_coerce(table.start_at, BigInteger)


def read_ids(session: Session, column: ColumnElement[Any], *conditions: ColumnElement[bool]) -> Ids:
    """Returns a column's distinct ids, sorted."""
    return split_ids(session.scalar(select(joined_ids(column)).where(*conditions)) or "")


def joined_ids(column: Any) -> ColumnElement[str]:
    """Aggregates ids into one string, which is ten times quicker to read than rows."""
    return func.aggregate_strings(cast(column, String), " ")


def split_ids(joined: str) -> Ids:
    """Parses the result of `joined_ids` into distinct, sorted ids."""
    ids = np.sort(np.fromstring(joined, np.int64, sep=" "))
    return ids[np.diff(ids, prepend=-1) > 0]


def is_during(moment: Any, spans: Sequence[Span]) -> ColumnElement[bool]:
    """Tests whether a time is in any of the spans, of which there must be at least one."""
    return _overlaps(moment, moment, spans)


def _during(table: type[EventRow | TrackRow | ZoneVisitRow], spans: Sequence[Span]) -> Conditions:
    if not spans:
        return []
    start, end = col(table.start_at), col(table.end_at)
    whole = _overlaps(start, end, [Span(spans[0].start, spans[-1].end)])
    return [whole, _overlaps(start, end, spans)] if len(spans) > 1 else [whole]


def _overlaps(start: Any, end: Any, spans: Sequence[Span]) -> ColumnElement[bool]:
    """Tests for an overlap with any span."""
    if len(spans) > 1:
        return _OverlapsAny(start, end, spans)
    condition: ColumnElement[bool] = (start < spans[0].end) & (end >= spans[0].start)
    return condition


class _OverlapsAny(FunctionElement[bool]):
    """A binary search of the spans, so that many cost little more than one.

    It is written straight as SQL, with whole numbers. As SQLAlchemy objects, a year of nights takes a second.
    """

    inherit_cache = False
    type = Boolean()

    def __init__(self, start: Any, end: Any, spans: Sequence[Span]) -> None:
        super().__init__(start, end)
        self.spans = spans


@compiles(_OverlapsAny)
def _compile_overlaps(element: _OverlapsAny, compiler: SQLCompiler, **options: Any) -> str:
    start, end = (compiler.process(each, **options) for each in element.clauses)

    def search(edges: Sequence[tuple[int, int]]) -> str:
        if len(edges) == 1:
            return f"({start} < {edges[0][1]:d} AND {end} >= {edges[0][0]:d})"
        early, late = edges[: len(edges) // 2], edges[len(edges) // 2 :]
        return f"CASE WHEN {start} < {early[-1][1]:d} THEN {search(early)} ELSE {search(late)} END"

    return search(
        [((each.start - EPOCH) // MICROSECOND, (each.end - EPOCH) // MICROSECOND) for each in element.spans]
    )


def index_event(session: Session, event_id: int, description: str, labels: Iterable[str]) -> None:
    """Adds an event to the full-text index, or replaces its entry."""
    unindex_event(session, event_id)
    add_texts(session.connection(), [(event_id, description, " ".join(sorted(set(labels))))])


def add_texts(connection: Connection, rows: Sequence[Sequence[Any]]) -> None:
    """Indexes rows of an event's id, its description and its labels."""
    values = [dict(zip(EVENT_TEXT.c.keys(), row, strict=True)) for row in rows]
    if is_postgres(connection):
        for each in values:
            each["words"] = _normalize_words(f"{each['description']} {each['labels']}")
    connection.execute(_POSTGRES_INSERT if is_postgres(connection) else insert(EVENT_TEXT), values)


def unindex_event(session: Session, event_id: int) -> None:
    session.exec(delete(EVENT_TEXT).where(EVENT_TEXT.c.rowid == event_id))


def purge_deleted_words(session: Session) -> None:
    """Rewrites SQLite's index, which otherwise only marks the words of a deleted text as deleted."""
    if not is_postgres(session):
        session.connection().exec_driver_sql("INSERT INTO event_text(event_text) VALUES ('optimize')")


def match_any_word(session: Session, words: Sequence[str]) -> Ids:
    """Returns the ids of the events whose description or labels contain any of the words."""
    if is_postgres(session):
        return read_ids(session, EVENT_ID, _postgres_match(words))
    return read_ids(session, EVENT_ID, _sqlite_match(words))


def _sqlite_match(words: Sequence[str]) -> ColumnElement[bool]:
    # Within double quotes, FTS5 reads nothing as an operator.
    quoted = ('"' + word.replace('"', '""') + '"' for word in words)
    return column("event_text").match(" OR ".join(quoted))


def _postgres_match(words: Sequence[str]) -> ColumnElement[bool]:
    # `phraseto_tsquery` reads nothing as an operator.
    queries: list[ColumnElement[Any]] = [
        func.phraseto_tsquery(literal_column(_POSTGRES_CONFIG), _normalize_words(word)) for word in words
    ]
    return column("words").bool_op("@@")(reduce(func.tsquery_or, queries))


def _normalize_words(description: str) -> str:
    """Reduces text to lower-case words without accents.

    Otherwise PostgreSQL would parse "red/blue" as a path, and would fold case by its locale.
    """
    decomposed = unicodedata.normalize("NFKD", description).casefold()
    unaccented = unicodedata.normalize("NFC", re.sub("(?<=[a-z])[\u0300-\u036f]+", "", decomposed))
    return " ".join(re.findall(r"[^\W_]+", unaccented))
