"""Divides a question's matches by hour, day, week, month, weekday, camera, zone or label."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta

import numpy as np
from sqlmodel import Session

from agent.ask.matches import (
    MatchTable,
    from_micros,
    load_at_once,
    load_matches,
    load_objects,
    load_stays,
    load_whole_stays,
    seconds_within,
    span_edges,
)
from agent.ask.scope import MIN_WATCHED_SHARE, QueryScope
from agent.ask.wording import WEEK, WEEKDAY_NAMES
from agent.db.filters import EventFilter
from agent.db.tables import MICROSECOND
from agent.language.vocabulary import KIND_OF_LABEL
from agent.query.calendar import DAY, MAX_DAYS, TimeError, passes_midnight
from agent.query.question import Grouping, Intent
from agent.schemas import Figure
from agent.times import Span, intersect_spans, total_seconds
from common.text import format_date

HOUR = timedelta(hours=1)
LONGEST_DAY = timedelta(hours=25)
BY_TIME = ("hour", "day", "weekday", "week", "month")
ALL_WATCHED_SHARE = 0.99
"""A chart does not mark an hour as partly watched for the few seconds in which a camera reconnects."""


@dataclass(frozen=True, slots=True)
class Group:
    """The matches of one period, camera, zone or label, and how much of its time was watched."""

    label: str
    rows: MatchTable
    watched_s: float
    """Summed over the cameras, as are the next two."""
    missed_s: float
    """On cameras that were watched at some other time in the scope."""
    absent_s: float = 0
    """On cameras that were never watched in the scope. These affect all periods alike."""
    is_cut: bool = False
    """Whether the window has only a part of the period, as it has of today."""
    start: datetime | None = None

    @property
    def is_watched(self) -> bool:
        """Whether any of it was watched."""
        return bool(self.watched_s or len(self.rows))

    @property
    def is_whole(self) -> bool:
        """Whether enough of it was watched to compare it with others."""
        enough_s = MIN_WATCHED_SHARE * (self.watched_s + self.missed_s)
        return not self.is_cut and self.watched_s > 0 and self.watched_s >= enough_s

    def as_figure(self, count: int) -> Figure:
        if not self.is_watched:
            return Figure(label=self.label, count=0, watched="none")
        is_all = self.watched_s >= ALL_WATCHED_SHARE * (self.watched_s + self.missed_s + self.absent_s)
        return Figure(label=self.label, count=count, watched="all" if is_all else "part")


def count_rows(scope: QueryScope, rows: MatchTable) -> int:
    """Returns the number that the question asks for, of rows from `load_rows`."""
    return int(rows.sizes.max(initial=0)) if scope.question.measure == "at_once" else len(rows)


def load_rows(
    session: Session, scope: QueryScope, event_filter: EventFilter, *, with_cameras: bool = False
) -> MatchTable:
    """Loads what the question counts: stays, numbers at once, events, or else tracks or crossings."""
    question = scope.question
    if question.intent is Intent.HOW_LONG and event_filter.is_about_tracks:
        if question.pick:
            return load_whole_stays(session, event_filter, scope.window, with_cameras=with_cameras)
        return load_stays(session, event_filter, with_cameras=with_cameras)
    if question.intent is Intent.ABSENT:
        is_in_zones = event_filter.zones and not event_filter.lines
        return (load_stays if is_in_zones else load_matches)(session, event_filter, with_cameras=with_cameras)
    if question.measure == "at_once":
        return load_at_once(session, event_filter, with_cameras=with_cameras)
    if scope.counts_events:
        return load_matches(session, event_filter, with_cameras=with_cameras).first_of_each_event()
    if question.intent is Intent.LAST or (question.intent is Intent.TYPICAL_TIME and question.pick == "last"):
        # Someone who stayed for long was last seen in the last part of the stay.
        return load_matches(session, event_filter, with_cameras=with_cameras)
    return load_objects(session, event_filter, scope.window, with_cameras=with_cameras)


def load_groups(session: Session, scope: QueryScope, per: Grouping) -> list[Group]:
    """Returns each single hour, day, week or month in order, or each camera, zone or label.

    For `weekday` it returns days. `pool` joins them, and joins the same hours of different days.
    """
    if per in BY_TIME:
        return group_by_time(scope, load_rows(session, scope, scope.filter), per)
    if per == "camera":
        rows = load_rows(session, scope, scope.filter, with_cameras=True)
        return [
            _on_cameras(scope, name, rows[rows.camera_ids == key], [key])
            for key, name in scope.cameras.items()
        ]
    if per == "zone":
        return [
            _on_cameras(scope, zone, load_rows(session, scope, replace(scope.filter, zones=(zone,))), keys)
            for zone, keys in scope.zones.items()
        ]
    groups = [
        _on_cameras(scope, kind.many, load_rows(session, scope, narrowed), list(scope.cameras))
        for label, kind in KIND_OF_LABEL.items()
        if label in (scope.filter.labels or [label])
        and (narrowed := replace(scope.filter, labels=frozenset({label})))
    ]
    return [group for group in groups if len(group.rows) or scope.kinds]


def pool(scope: QueryScope, groups: Sequence[Group], per: Grouping) -> dict[str, list[Group]]:
    """Collects the groups that have the same label: the same hour of each day, or the same weekday."""
    pooled = defaultdict[str, list[Group]](list)
    for group in groups:
        pooled[group.label].append(group)
    if per == "weekday":
        return {name: pooled[name] for name in WEEKDAY_NAMES if name in pooled}
    if per == "hour" and scope.window.end - scope.window.start > LONGEST_DAY:
        return dict(sorted(pooled.items()))
    return pooled


def join(groups: Sequence[Group]) -> Group:
    """Joins groups, which must be in time order, under the label of the first."""
    if len(groups) == 1:
        return groups[0]
    return Group(
        groups[0].label,
        MatchTable.joined([group.rows for group in groups]),
        sum(group.watched_s for group in groups),
        sum(group.missed_s for group in groups),
        sum(group.absent_s for group in groups),
        all(group.is_cut for group in groups),
    )


def load_pooled(session: Session, scope: QueryScope, per: Grouping) -> list[Group]:
    """Returns one group for each bar of a chart."""
    return [join(groups) for groups in pool(scope, load_groups(session, scope, per), per).values()]


def _on_cameras(scope: QueryScope, label: str, rows: MatchTable, camera_ids: Sequence[int]) -> Group:
    watched_s = sum(total_seconds(scope.watched[key]) for key in camera_ids)
    return Group(label, rows, watched_s, sum(total_seconds(scope.missed(key)) for key in camera_ids))


def group_by_time(scope: QueryScope, rows: MatchTable, per: Grouping) -> list[Group]:
    periods = dict(_periods(scope, _spans_to_divide(scope, rows), per))
    if not (spans := list(periods)):
        return []
    question = scope.question
    is_timed = question.measure == "at_once" or (question.intent is Intent.HOW_LONG and not question.pick)
    # An hour is not empty just because whoever was there came in the hour before.
    rows, index = rows.split(spans, cut=is_timed or question.intent is Intent.ABSENT)
    bounds, edges = np.searchsorted(index, np.arange(len(spans) + 1)).tolist(), span_edges(spans)
    watched_s, missed_s, absent_s = np.zeros((3, len(spans)))
    for key, watched in scope.watched.items():
        watched_s += seconds_within(watched, *edges)
        (missed_s if watched else absent_s)[:] += seconds_within(scope.missed(key), *edges)
    asked_s = seconds_within(scope.spans, *edges)
    is_cut = asked_s < MIN_WATCHED_SHARE * _whole_seconds(scope, spans, asked_s)
    facts = zip(watched_s.tolist(), missed_s.tolist(), absent_s.tolist(), is_cut.tolist(), strict=True)
    return [
        Group(periods[span], rows[bounds[n] : bounds[n + 1]], *fact, start=span.start)
        for n, (span, fact) in enumerate(zip(spans, facts, strict=True))
    ]


def _whole_seconds(scope: QueryScope, periods: list[Span], asked_s: np.ndarray) -> np.ndarray:
    """Returns how much of each period the question's hours would select, were the window longer."""
    whole_s = asked_s.copy()
    for n in {0, len(periods) - 1}:
        whole_s[n] = total_seconds(scope.question.weekly_spans(periods[n], scope.calendar))
    return whole_s


def _spans_to_divide(scope: QueryScope, rows: MatchTable) -> Sequence[Span]:
    """Returns the scope's time. Of a very long one, such as from a camera whose clock said 1970, only the
    parts with video."""
    if scope.window.end - scope.window.start <= MAX_DAYS * DAY:
        return scope.spans
    day = DAY // MICROSECOND
    days = [Span(from_micros(n * day), from_micros((n + 1) * day)) for n in np.unique(rows.starts // day)]
    spans = intersect_spans(scope.spans, [*days, *(span for each in scope.watched.values() for span in each)])
    if total_seconds(spans) > 10 * MAX_DAYS * DAY.total_seconds():
        raise TimeError("I can group up to twenty years of video.")
    return spans


def _periods(scope: QueryScope, spans: Sequence[Span], per: Grouping) -> Iterator[tuple[Span, str]]:
    """Yields each hour, day, week or month that the spans touch, with its label."""
    reached = datetime.min.replace(tzinfo=UTC)
    for span in spans:
        while (at := max(reached, span.start)) < span.end:
            period, label = _hour_at(scope, at) if per == "hour" else _days_at(scope, at, per)
            reached = period.end
            yield period, label


def _hour_at(scope: QueryScope, at: datetime) -> tuple[Span, str]:
    local = at.astimezone(scope.zone)
    start = at - timedelta(minutes=local.minute, seconds=local.second, microseconds=local.microsecond)
    return Span(start, start + HOUR), f"{local.hour:02}:00 to {(local.hour + 1) % 24:02}:00"


def _days_at(scope: QueryScope, at: datetime, per: Grouping) -> tuple[Span, str]:
    first = at.astimezone(scope.zone).date()
    if at < day_start(scope, first):
        first -= DAY
    if per == "week":
        first -= first.weekday() * DAY
        after, label = first + WEEK, f"the week of {format_date(first)}"
    elif per == "month":
        first = first.replace(day=1)
        after, label = (first + 31 * DAY).replace(day=1), f"{first:%B %Y}"
    else:
        after, label = first + DAY, WEEKDAY_NAMES[first.weekday()] if per == "weekday" else format_date(first)
    return Span(day_start(scope, first), day_start(scope, after)), label


def day_start(scope: QueryScope, day: date) -> datetime:
    """Returns when a day begins. Hours that pass midnight belong to the day on which they start."""
    hours = scope.question.hours
    if hours and passes_midnight(hours):
        return scope.calendar.moment(day, hours[1], is_end=True)
    return scope.calendar.moment(day, time())
