"""The cameras and the time that a query covers, and how much of that was watched."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, tzinfo

from sqlmodel import Session, col, func, select

from agent.ask.answering.wording import from_to, listed
from agent.ask.query import Query
from agent.ask.times.hours import spelt
from agent.ask.times.names import WEEKDAYS
from agent.ask.times.when import BadTime, When
from agent.coverage import Coverage, all_footage, find_coverage
from agent.spans import Span, uncovered
from agent.store.cameras import camera_names
from agent.store.sieve import Sieve
from agent.store.tables import EventRow, JobRow, JobState

_DAY_NAMES = {number: f"{name.title()}s" for name, number in WEEKDAYS.items() if name.endswith("day")}


@dataclass(frozen=True, slots=True)
class Scope:
    query: Query
    zone: tzinfo
    cameras: Mapping[int, str]
    sieve: Sieve
    coverage: Coverage
    footage: Span | None
    backlog: int

    @property
    def window(self) -> Span:
        return Span(self.sieve.spans[0].start, self.sieve.spans[-1].end)

    @property
    def is_partial(self) -> bool:
        return any(hole.reason != "not_recorded" for hole in self.coverage.holes)

    def __str__(self) -> str:
        """As it would end a sentence, with a space before it."""
        where, when, spans = self.query.where, self.query.when, self.sieve.spans
        way = f" {where.direction}wards" if where.direction else ""
        words = f" crossing {listed(where.lines, 'or')}{way}" if where.lines else ""
        words += f" in {listed(where.zones, 'or')}" if where.zones else ""
        words += f" on {listed(where.cameras)}" if where.cameras else ""
        if len(spans) > 1 and not (when.hours or when.weekdays):
            return f"{words} {listed([from_to(span, self.zone) for span in spans])}"
        words += f" {from_to(self.window, self.zone)}"
        days = f"on {listed([_DAY_NAMES[each] for each in when.weekdays])}" if when.weekdays else "each day"
        return (
            f"{words}, {days}{f' from {spelt(when.hours)}' if when.hours else ''}"
            if len(spans) > 1
            else words
        )


def find_scope(session: Session, query: Query, now: datetime, zone: tzinfo) -> Scope | None:
    """None if there is no footage to ask about. Raises `BadTime`."""
    every = camera_names(session)
    cameras = {key: name for key, name in every.items() if query.where.has(name)}
    footage = all_footage(session, cameras, now)
    if query.event_ids:
        events = session.exec(select(EventRow).where(col(EventRow.id).in_(query.event_ids))).all()
        if not events:
            raise BadTime(f"There is no event {query.event_ids[0]}. Retention may have removed it.")
        cameras = {each.camera_id: every[each.camera_id] for each in events}
        spans = [Span(min(each.start_at for each in events), max(each.end_at for each in events))]
        return Scope(query, zone, cameras, _sieve(query, (), spans), Coverage(True, ()), footage, 0)
    if not cameras or not (spans := _spans(query.when, footage, now, zone)):
        return None
    window, ids = Span(spans[0].start, spans[-1].end), tuple(cameras) * (len(cameras) < len(every))
    coverage = find_coverage(session, cameras, window, now, uncovered(window, spans))
    return Scope(
        query, zone, cameras, _sieve(query, ids, spans), coverage, footage, _backlog(session, cameras, window)
    )


def _spans(when: When, footage: Span | None, now: datetime, zone: tzinfo) -> list[Span]:
    spans = when.spans(footage, now, zone)
    if not spans and any(each.start for each in when.stretches):
        raise BadTime("That time has not begun yet.")
    if not spans and footage:
        raise BadTime(f"There is no footage of that time. It runs {from_to(footage, zone)}.")
    return spans


def _sieve(query: Query, camera_ids: tuple[int, ...], spans: list[Span]) -> Sieve:
    where = query.where
    return Sieve(
        camera_ids,
        tuple(spans),
        query.subject.labels,
        where.zones,
        where.lines,
        where.direction,
        query.event_ids,
    )


def _backlog(session: Session, cameras: Mapping[int, str], window: Span) -> int:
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
