"""The scope of a query, its result, and the answer that is made from them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo

from sqlmodel import Session, col, func, select

from agent.db.cameras import camera_names
from agent.db.filters import EventFilter
from agent.db.tables import EventRow, JobRow, JobState
from agent.language.query import Query
from agent.language.time_filter import WEEKDAYS, TimeFilter, TimeParseError
from agent.language.time_parser import format_hours
from agent.language.vocabulary import EVENTS, day, format_span, listed
from agent.schemas import Answer, Evidence, Figure, GapReason
from agent.search.service import EvidenceStatus, as_window
from agent.status import Coverage, CoverageGap, find_coverage, footage_span
from agent.times import Span, uncovered

_DAY_NAMES = {number: f"{name.title()}s" for name, number in WEEKDAYS.items() if name.endswith("day")}

MAX_SHOWN = 10
MAX_GAPS_NAMED = 3
# In a longer window a weekday may come twice.
MAX_WEEKDAY_WINDOW = timedelta(days=6)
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

# MERGED
# The cameras and the time that a query covers, and how much of that was watched.


@dataclass(frozen=True, slots=True)
class QueryScope:
    query: Query
    zone: tzinfo
    cameras: Mapping[int, str]
    filter: EventFilter
    coverage: Coverage
    footage: Span | None
    backlog: int

    @property
    def window(self) -> Span:
        return Span(self.filter.spans[0].start, self.filter.spans[-1].end)

    @property
    def is_partial(self) -> bool:
        return any(hole.reason != "not_recorded" for hole in self.coverage.gaps)

    def __str__(self) -> str:
        """As it would end a sentence, with a space before it."""
        where, when, spans = self.query.where, self.query.when, self.filter.spans
        way = f" {where.direction}wards" if where.direction else ""
        words = f" crossing {listed(where.lines, 'or')}{way}" if where.lines else ""
        words += f" in {listed(where.zones, 'or')}" if where.zones else ""
        words += f" on {listed(where.cameras)}" if where.cameras else ""
        if len(spans) > 1 and not (when.hours or when.weekdays):
            return f"{words} {listed([format_span(span, self.zone) for span in spans])}"
        words += f" {format_span(self.window, self.zone)}"
        days = f"on {listed([_DAY_NAMES[each] for each in when.weekdays])}" if when.weekdays else "each day"
        return (
            f"{words}, {days}{f' from {format_hours(when.hours)}' if when.hours else ''}"
            if len(spans) > 1
            else words
        )


def find_scope(session: Session, query: Query, now: datetime, zone: tzinfo) -> QueryScope | None:
    """None if there is no footage to ask about. Raises `TimeParseError`."""
    every = camera_names(session)
    cameras = {key: name for key, name in every.items() if query.where.has(name)}
    footage = footage_span(session, cameras, now)
    if query.event_ids:
        events = session.exec(select(EventRow).where(col(EventRow.id).in_(query.event_ids))).all()
        if not events:
            raise TimeParseError(f"There is no event {query.event_ids[0]}. Retention may have removed it.")
        cameras = {each.camera_id: every[each.camera_id] for each in events}
        spans = [Span(min(each.start_at for each in events), max(each.end_at for each in events))]
        return QueryScope(
            query, zone, cameras, _event_filter(query, (), spans), Coverage(True, ()), footage, 0
        )
    if not cameras or not (spans := _resolve_spans(query.when, footage, now, zone)):
        return None
    window, ids = Span(spans[0].start, spans[-1].end), tuple(cameras) * (len(cameras) < len(every))
    coverage = find_coverage(session, cameras, window, now, uncovered(window, spans))
    return QueryScope(
        query,
        zone,
        cameras,
        _event_filter(query, ids, spans),
        coverage,
        footage,
        _count_backlog(session, cameras, window),
    )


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
    is_here = select(EventRow.id).where(
        EventRow.id == JobRow.event_id,
        col(EventRow.camera_id).in_(cameras),
        EventRow.start_at < window.end,
        EventRow.end_at >= window.start,
    )
    owed = col(JobRow.state).in_((JobState.PENDING, JobState.FAILED))
    return session.exec(
        select(func.count(col(JobRow.event_id).distinct())).where(owed, is_here.exists())
    ).one()


# MERGED
# What was found for a query, and the whole answer that is made of it.


@dataclass(frozen=True, slots=True)
class QueryResult:
    text: str
    count: int | None = None
    event_ids: Sequence[int] = ()
    shown: Sequence[Evidence] = ()
    num_events: int = 0
    """Of which `shown` may be only the latest."""
    is_brief: bool = False
    """Whether its events get only their numbers."""
    figures: Sequence[Figure] = ()
    seconds: float | None = None
    notes: Sequence[str] = ()


def build_answer(finding: QueryResult, scopes: Sequence[QueryScope]) -> Answer:
    """A comparison has two scopes."""
    query, zone = scopes[0].query, scopes[0].zone
    spans = sorted({span for scope in scopes for span in scope.filter.spans})
    window = Span(spans[0].start, max(span.end for span in spans))
    holes = list(dict.fromkeys(hole for scope in scopes for hole in scope.coverage.gaps))
    notes, backlog = [*finding.notes, *query.notes], max(scope.backlog for scope in scopes)
    lines = [
        finding.text,
        *_event_lines(finding, window),
        *filter(None, [" ".join(notes)]),
        *describe_gaps(holes, zone),
    ]
    if backlog:
        lines.append(f"Tracked, but not yet described or indexed: {EVENTS.format_count(backlog)}.")
    if query.wants_export and finding.shown:
        first = finding.shown[0].event_id
        lines.append(
            f"To keep it: `gatepost protect {first}`, and `gatepost export clip.mp4 --event {first}`."
        )
    return Answer(
        answer="\n".join(lines),
        window=as_window(window, zone),
        count=finding.count,
        event_ids=list(finding.event_ids),
        gaps=[hole.as_gap(zone) for hole in holes],
        intent=query.intent,
        windows=[as_window(span, zone) for span in spans],
        evidence=list(finding.shown),
        figures=list(finding.figures),
        seconds=finding.seconds,
        backlog=backlog,
        notes=notes,
    )


def describe_gaps(holes: Sequence[CoverageGap], zone: tzinfo) -> Iterator[str]:
    for reason, heading in GAP_LABELS.items():
        if chosen := [hole for hole in holes if hole.reason == reason]:
            longest = sorted(chosen, key=lambda hole: hole.span.start - hole.span.end)[:MAX_GAPS_NAMED]
            named = [f"{hole.camera} {format_span(hole.span, zone)}" for hole in chosen if hole in longest]
            if len(chosen) > len(named):
                named.append(f"and {len(chosen) - len(named):,} more")
            yield f"{heading}: {'; '.join(named)}."


def _event_lines(finding: QueryResult, window: Span) -> Iterator[str]:
    for status, heading in _HEADINGS.items():
        if not (shown := [each for each in finding.shown if each.status == status]):
            continue
        if len(finding.shown) < finding.num_events:
            heading = f"The latest {len(shown)} {'possible ' * (status == 'possible')}events"
        if finding.is_brief:
            yield f"{heading}: {', '.join(f'#{each.event_id}' for each in shown)}."
            continue
        yield f"{heading}:"
        for each in shown:
            date = day(each.at) if window.end - window.start > MAX_WEEKDAY_WINDOW else f"{each.at:%a}"
            yield f"#{each.event_id} {date} {each.at:%H:%M:%S}, {each.camera}: {each.description}"
