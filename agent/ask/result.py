"""The scope of a query, its result, and the answer that is made from them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo

from sqlmodel import Session, col, func, select

from agent.db.cameras import camera_names
from agent.db.filters import EventFilter
from agent.db.tables import EventRow, JobRow, JobState
from agent.language.query import Query
from agent.language.time_filter import WEEKDAYS, TimeFilter, TimeParseError, format_span
from agent.language.time_parser import format_hours
from agent.language.vocabulary import EVENTS
from agent.schemas import Answer, Evidence, Figure, GapReason
from agent.search.service import EvidenceStatus, as_window
from agent.status import Coverage, CoverageGap, find_coverage, footage_span
from agent.times import Span, uncovered
from common.text import format_datetime, format_list, format_weekday_time

_DAY_NAMES = {number: f"{name.title()}s" for name, number in WEEKDAYS.items() if name.endswith("day")}

MAX_SHOWN = 10
MAX_GAPS_NAMED = 3
MAX_WEEKDAY_WINDOW = timedelta(days=6)
"""In a longer window a weekday may occur twice, so events are listed with their dates."""
GAP_LABELS: dict[GapReason, str] = {
    "offline": "Camera offline",
    "frozen": "Picture frozen",
    "covered": "Camera covered",
    "down": "Gatepost not running",
    "not_watched": "Not watched",
    "not_analysed": "Not analysed",
    "expired": "Events no longer kept",
    "not_recorded": "Watched but not recorded",
}
_HEADINGS: dict[EvidenceStatus, str] = {"tracked": "Events", "confirmed": "Confirmed", "possible": "Possible"}


@dataclass(frozen=True, slots=True)
class QueryScope:
    """The cameras and the time that a query covers, and how much of that was watched."""

    query: Query
    zone: tzinfo
    cameras: Mapping[int, str]
    filter: EventFilter
    coverage: Coverage
    footage: Span | None
    backlog: int = 0
    """The number of events in it that are not yet described or indexed."""

    @property
    def window(self) -> Span:
        return Span(self.filter.spans[0].start, self.filter.spans[-1].end)

    @property
    def unwatched(self) -> list[CoverageGap]:
        """The gaps in which an event could have been missed."""
        return [gap for gap in self.coverage.gaps if gap.reason != "not_recorded"]

    def __str__(self) -> str:
        """Describes the scope as the end of a sentence, with a leading space: " on Porch from ..."."""
        where, when, spans = self.query.where, self.query.when, self.filter.spans
        text = ""
        if where.lines:
            text += f" crossing {format_list(where.lines, 'or')}"
            if where.direction:
                text += f" {where.direction}wards"
        if where.zones:
            text += f" in {format_list(where.zones, 'or')}"
        if where.cameras:
            text += f" on {format_list(where.cameras)}"
        if len(spans) == 1 or not (when.hours or when.weekdays):
            return f"{text} {format_list([format_span(span, self.zone) for span in spans])}"
        days = (
            f"on {format_list([_DAY_NAMES[day] for day in when.weekdays])}" if when.weekdays else "each day"
        )
        hours = f" from {format_hours(when.hours)}" if when.hours else ""
        return f"{text} {format_span(self.window, self.zone)}, {days}{hours}"


def find_scope(session: Session, query: Query, now: datetime, zone: tzinfo) -> QueryScope | None:
    """Resolves a query's cameras and time. Returns None if there is no footage.

    Raises `TimeParseError` if the time has no footage or the event does not exist.
    """
    all_cameras = camera_names(session)
    cameras = {key: name for key, name in all_cameras.items() if query.where.has(name)}
    footage = footage_span(session, cameras, now)
    if query.event_ids:
        events = session.exec(select(EventRow).where(col(EventRow.id).in_(query.event_ids))).all()
        if not events:
            raise TimeParseError(f"There is no event {query.event_ids[0]}. Retention may have removed it.")
        cameras = {each.camera_id: all_cameras[each.camera_id] for each in events}
        spans = [Span(min(each.start_at for each in events), max(each.end_at for each in events))]
        return QueryScope(query, zone, cameras, _event_filter(query, (), spans), Coverage(True, ()), footage)
    if not cameras or not (spans := _resolve_spans(query.when, footage, now, zone)):
        return None
    window = Span(spans[0].start, spans[-1].end)
    ids = tuple(cameras) if len(cameras) < len(all_cameras) else ()
    coverage = find_coverage(session, cameras, window, now, uncovered(window, spans))
    backlog = _count_backlog(session, cameras, window)
    return QueryScope(query, zone, cameras, _event_filter(query, ids, spans), coverage, footage, backlog)


def _resolve_spans(when: TimeFilter, footage: Span | None, now: datetime, zone: tzinfo) -> list[Span]:
    spans = when.spans(footage, now, zone)
    if not spans and any(each.start for each in when.stretches):
        raise TimeParseError("That time has not begun yet.")
    if not spans and footage:
        raise TimeParseError(f"There is no footage of that time. It runs {format_span(footage, zone)}.")
    return spans


def _event_filter(query: Query, camera_ids: tuple[int, ...], spans: list[Span]) -> EventFilter:
    where = query.where
    return EventFilter(
        camera_ids,
        tuple(spans),
        query.subject.labels,
        where.zones,
        where.lines,
        where.direction,
        query.event_ids,
    )


def _count_backlog(session: Session, cameras: Mapping[int, str], window: Span) -> int:
    in_scope = select(EventRow.id).where(
        EventRow.id == JobRow.event_id,
        col(EventRow.camera_id).in_(cameras),
        EventRow.start_at < window.end,
        EventRow.end_at >= window.start,
    )
    is_unfinished = col(JobRow.state).in_((JobState.PENDING, JobState.FAILED))
    return session.exec(
        select(func.count(col(JobRow.event_id).distinct())).where(is_unfinished, in_scope.exists())
    ).one()


@dataclass(frozen=True, slots=True)
class QueryResult:
    """What a handler found."""

    text: str
    count: int | None = None
    event_ids: Sequence[int] = ()
    shown: Sequence[Evidence] = ()
    num_events: int = 0
    """How many events matched. `shown` may have only the latest."""
    is_brief: bool = False
    """Whether the answer lists only the ids of its events."""
    figures: Sequence[Figure] = ()
    seconds: float | None = None
    notes: Sequence[str] = ()


def build_answer(result: QueryResult, scopes: Sequence[QueryScope]) -> Answer:
    """Makes the answer from a result, adding its events, notes and gaps. A comparison has two scopes."""
    query, zone = scopes[0].query, scopes[0].zone
    spans = sorted({span for scope in scopes for span in scope.filter.spans})
    window = Span(spans[0].start, max(span.end for span in spans))
    gaps = list(dict.fromkeys(gap for scope in scopes for gap in scope.coverage.gaps))
    notes, backlog = [*result.notes, *query.notes], max(scope.backlog for scope in scopes)
    remarks = [" ".join(notes)] if notes else []
    remarks += describe_gaps(gaps, zone)
    if backlog:
        remarks.append(f"Tracked, but not yet described or indexed: {EVENTS.format_count(backlog)}.")
    if query.wants_export and result.shown:
        first = result.shown[0].event_id
        remarks.append(
            f"To keep it: `gatepost protect {first}`, and `gatepost export clip.mp4 --event {first}`."
        )
    return Answer(
        answer="\n".join([result.text, *_event_lines(result, window), *remarks]),
        prose="\n".join([result.text, *remarks]),
        window=as_window(window, zone),
        count=result.count,
        event_ids=list(result.event_ids),
        gaps=[gap.as_gap(zone) for gap in gaps],
        intent=query.intent,
        windows=[as_window(span, zone) for span in spans],
        evidence=list(result.shown),
        figures=list(result.figures),
        seconds=result.seconds,
        backlog=backlog,
        notes=notes,
    )


def describe_gaps(gaps: Sequence[CoverageGap], zone: tzinfo) -> Iterator[str]:
    """Yields one line for each reason for a gap, which names the longest few."""
    for reason, heading in GAP_LABELS.items():
        if with_reason := [gap for gap in gaps if gap.reason == reason]:
            longest = sorted(with_reason, key=lambda gap: gap.span.start - gap.span.end)[:MAX_GAPS_NAMED]
            named = [f"{gap.camera} {format_span(gap.span, zone)}" for gap in with_reason if gap in longest]
            if len(with_reason) > len(named):
                named.append(f"and {len(with_reason) - len(named):,} more")
            yield f"{heading}: {'; '.join(named)}."


def _event_lines(result: QueryResult, window: Span) -> Iterator[str]:
    format_at = format_datetime if window.end - window.start > MAX_WEEKDAY_WINDOW else format_weekday_time
    for status, heading in _HEADINGS.items():
        if not (shown := [each for each in result.shown if each.status == status]):
            continue
        if len(result.shown) < result.num_events:
            heading = f"The latest {len(shown)} {'possible events' if status == 'possible' else 'events'}"
        if result.is_brief:
            yield f"{heading}: {', '.join(f'#{each.event_id}' for each in shown)}."
            continue
        yield f"{heading}:"
        for each in shown:
            yield f"#{each.event_id} {format_at(each.at, seconds=True)}, {each.camera}: {each.description}"
