"""Answers that are computed from stored tracks: counts, times, comparisons and summaries."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from itertools import takewhile
from typing import Any

from sqlalchemy import BigInteger, type_coerce
from sqlmodel import Session, col, func, select

from agent.ask.result import MAX_SHOWN, QueryResult, QueryScope
from agent.db.filters import EventFilter, joined_ids, split_ids
from agent.db.tables import EPOCH, MICROSECOND, CrossingRow, EventRow, TrackRow, ZoneVisitRow
from agent.language.query import Intent
from agent.language.time_filter import HourRange, TimeFilter, TimeRange, format_local, whole_days
from agent.language.time_parser import format_hours
from agent.language.vocabulary import EVENTS, format_counts
from agent.schemas import Evidence, Figure
from agent.search.service import load_evidence
from agent.times import Span, subtract_spans
from camera.types import Label, family
from common.text import format_count, format_date, format_duration, format_list

MAX_CITED = 1000
HOUR = timedelta(hours=1)
SLOT = timedelta(minutes=15)
"""The hours of every time zone begin on a multiple of this."""
MAX_TIES_NAMED = 3
MAX_DAYS_CHARTED = 62

Bucket = int | date | str
"""An hour of the day, a day, or a camera."""


@dataclass(frozen=True, slots=True)
class TrackCounts:
    """The numbers of tracks and events in a scope."""

    tracks: Mapping[Label, int]
    """Tracks of every label, even those not asked about. For a line, these count crossings."""
    num_events: int
    count: int
    """The number that the question asks for: of tracks, or of events."""
    cited: list[int]
    """The ids of the latest `MAX_CITED` matching events, oldest first."""


def count_tracks(session: Session, scope: QueryScope) -> TrackCounts:
    event_filter = scope.filter
    by_label = select(TrackRow.label, func.count(), joined_ids(col(TrackRow.event_id)))
    by_label = by_label.where(*replace(event_filter, labels=frozenset()).tracks())
    if event_filter.lines:
        by_label = by_label.join(CrossingRow).where(*event_filter.crossings())
    rows = session.exec(by_label.group_by(TrackRow.label).order_by(TrackRow.label)).all()
    tracks = {Label(label): count for label, count, _ in rows}
    wanted = event_filter.labels or tracks
    if event_filter.is_about_tracks:
        num_events = len(split_ids(" ".join(ids for label, _, ids in rows if label in wanted)))
    else:
        num_events = session.exec(select(func.count()).select_from(event_filter.matches().subquery())).one()
    count = num_events
    if (event_filter.labels or event_filter.lines) and not scope.query.counts_events:
        count = sum(n for label, n in tracks.items() if label in wanted)
    cited = list(matching_events(session, event_filter, MAX_CITED))[::-1]
    return TrackCounts(tracks, num_events, count, cited)


def matching_events(
    session: Session, event_filter: EventFilter, limit: int, *, latest_first: bool = True
) -> dict[int, datetime]:
    """Returns the ids of matching events in order, each with the start time of its first match."""
    rows, found = event_filter.matches().subquery(), dict[int, datetime]()
    ordered = select(rows.c.event_id, rows.c.start_at).order_by(
        rows.c.start_at.desc() if latest_first else rows.c.start_at
    )
    # A limit avoids a full sort. It is raised if the events have too many tracks to fit in it.
    for max_rows in (4 * limit, 64 * limit, None):
        fetched = session.exec(ordered.limit(max_rows)).all()
        for event_id, start in fetched:
            if len(found) < limit:
                found.setdefault(event_id, start)
        if len(found) == limit or len(fetched) != max_rows:
            break
    return found


def answer_from_tracks(session: Session, scope: QueryScope) -> QueryResult:
    """Answers what was seen, how many, whether, first, last or how long."""
    query, found = scope.query, count_tracks(session, scope)
    if not (scope.coverage.any_analysed or found.tracks):
        return QueryResult(f"I cannot say: there is no analysed footage{scope}.", 0)
    if not found.num_events:
        return QueryResult(" ".join([_no_match_text(scope), *_caveats(session, scope, found)]), 0)
    if query.intent in (Intent.FIRST, Intent.LAST):
        result = _first_or_last(session, scope)
    else:
        shown = _load_latest(session, scope, found.cited)
        text = " ".join([_match_text(scope, found), *_caveats(session, scope, found)])
        is_brief = query.intent in (Intent.COUNT, Intent.WHETHER) and not query.subject.role
        result = QueryResult(text, found.count, found.cited, shown, found.num_events, is_brief)
    if query.intent is Intent.HOW_LONG:
        result = _with_duration(session, scope, result)
    if query.subject.ignored and query.intent is not Intent.WHETHER:
        result = replace(result, notes=[f'I could not check "{query.subject.ignored}", and left it out.'])
    if not query.subject.role:
        return result
    doubt = f'I cannot tell who is who, so any of these, or none, may be "{query.subject.role}".'
    shown = [each.model_copy(update={"status": "possible"}) for each in result.shown]
    return replace(result, text=f"{result.text} {doubt}", count=None, shown=shown)


def _load_latest(session: Session, scope: QueryScope, event_ids: list[int]) -> list[Evidence]:
    return load_evidence(session, dict.fromkeys(event_ids[-MAX_SHOWN:]), "tracked", scope.zone)


def _describe_counts(scope: QueryScope, found: TrackCounts) -> str:
    """Formats the counts that were asked for, such as "2 people and 1 car"."""
    if kinds := scope.query.subject.kinds:
        counts = {kind: sum(found.tracks.get(label, 0) for label in kind.labels) for kind in kinds}
        return format_list([kind.format_count(count) for kind, count in counts.items()])
    if scope.filter.lines and found.tracks:
        return format_counts(found.tracks)
    return EVENTS.format_count(found.num_events)


def _no_match_text(scope: QueryScope) -> str:
    wanted = format_list([kind.many for kind in scope.query.subject.kinds or [EVENTS]], "or")
    text = f"I saw no {wanted} in the footage analysed{scope}."
    if scope.query.intent is not Intent.WHETHER:
        return text
    return f"{'No, not in what was watched' if scope.unwatched else 'No'}. {text}"


def _match_text(scope: QueryScope, found: TrackCounts) -> str:
    subject = scope.query.subject
    text = f"I saw {_describe_counts(scope, found)}{scope}"
    if subject.kinds or scope.filter.lines:
        text += f", in {EVENTS.format_count(found.num_events)}"
    elif found.tracks:
        text += f", with {format_counts(found.tracks)}"
    text += "."
    if scope.query.intent is not Intent.WHETHER:
        return text
    if subject.ignored:
        return f'I cannot check "{subject.ignored}". {text}'
    if found.count < scope.query.least:
        return f"{'No, not in what was watched' if scope.unwatched else 'No'}. {text}"
    if subject.needs_all and not all(kind.labels & found.tracks.keys() for kind in subject.kinds):
        return f"Only in part. {text}"
    return f"{'Possibly' if subject.role else 'Yes'}. {text}"


def _caveats(session: Session, scope: QueryScope, found: TrackCounts) -> Iterator[str]:
    """Yields sentences about how a count could mislead."""
    labels, zones, lines = scope.filter.labels, scope.filter.zones, scope.filter.lines
    if lines and found.count:
        yield "That counts each crossing, whoever made it."
    elif (found.count if labels else sum(found.tracks.values())) > 1:
        yield "One that left and came back counts again."
    similar = {other for label in labels for other in (*family(label), Label.UNKNOWN)} - labels
    if others := {label: number for label, number in found.tracks.items() if label in similar}:
        yield f"Not counted, but easily confused: {format_counts(others)}."
    anywhere = replace(scope.filter, zones=(), lines=())
    if not found.count and (zones or lines) and matching_events(session, anywhere, 1):
        yield "There were some elsewhere in the picture. A zone or line counts only from when it was drawn."


def _first_or_last(session: Session, scope: QueryScope) -> QueryResult:
    query, limit = scope.query, min(scope.query.how_few, MAX_SHOWN)
    found = matching_events(session, scope.filter, limit, latest_first=query.intent is Intent.LAST)
    by_time = dict(sorted(found.items(), key=lambda pair: pair[1]))
    shown = load_evidence(session, by_time, "tracked", scope.zone)
    what = format_list([kind.one for kind in query.subject.kinds or [EVENTS]], "or")
    when = format_local(next(iter(found.values())), scope.zone)
    text = f"The {query.intent} {what} that I saw{scope} was at {when}."
    return QueryResult(text, len(shown), [each.event_id for each in shown], shown)


def _with_duration(session: Session, scope: QueryScope, result: QueryResult) -> QueryResult:
    """Adds how long the matching tracks were in view, or in the zone."""
    event_filter = scope.filter
    rows: Any = event_filter.matches()
    if event_filter.zones:
        rows = (
            select(ZoneVisitRow.start_at, ZoneVisitRow.end_at)
            .join(TrackRow)
            .where(*event_filter.tracks(), *event_filter.zone_visits())
        )
    elif event_filter.lines:
        rows = select(col(TrackRow.start_at), col(TrackRow.end_at)).where(*event_filter.tracks())
    found = rows.subquery().c
    micros = type_coerce(found.end_at, BigInteger) - type_coerce(found.start_at, BigInteger)
    first, last, total, count = session.exec(
        select(func.min(found.start_at), func.max(found.end_at), func.sum(micros), func.count())
    ).one()
    in_view_s = int(total) / 1e6
    ends = f"first seen at {format_local(first, scope.zone)}, and last at {format_local(last, scope.zone)}"
    if count == 1:
        text = f"For {format_duration(in_view_s)}: {ends}."
    else:
        text = (
            f"For {format_duration(in_view_s)} in all, over {format_count(count, 'appearance')}: {ends}, "
            f"which is {format_duration((last - first).total_seconds())} later."
        )
    return replace(result, text=f"{text} {result.text}", seconds=in_view_s)


def compare(session: Session, first: QueryScope, second: QueryScope) -> QueryResult:
    """Compares the counts of two scopes."""
    sides = [(scope, count_tracks(session, scope)) for scope in (first, second)]
    if unanalysed := [scope for scope, found in sides if not (scope.coverage.any_analysed or found.tracks)]:
        return QueryResult(f"I cannot compare: there is no analysed footage{unanalysed[0]}.")
    (_, left), (_, right) = sides
    difference = left.count - right.count
    verdict = f"{abs(difference):,} {'more' if difference > 0 else 'fewer'}" if difference else "as many"
    counted = ", against ".join(f"{_describe_counts(scope, found)}{scope}" for scope, found in sides)
    text = f"I saw {counted}: {verdict} in the first."
    lengths = [sum((span.end - span.start for span in scope.filter.spans), timedelta()) for scope, _ in sides]
    if min(lengths) < 0.9 * max(lengths):
        text += " The two times are not equally long."
    if first.filter.lines:
        text += " That counts each crossing, whoever made it."
    cited = list(dict.fromkeys(each for _, found in sides for each in found.cited))
    shown = _load_latest(session, first, left.cited)
    figures = [
        Figure(label=f"{_describe_counts(scope, found).partition(' ')[2]}{scope}", count=found.count)
        for scope, found in sides
    ]
    return QueryResult(text, left.count, cited, shown, left.num_events, is_brief=True, figures=figures)


def find_busiest(session: Session, scope: QueryScope) -> QueryResult:
    """Finds the busiest or quietest hour, day or camera."""
    query, counts = scope.query, _count_by(session, scope, scope.query.per)
    if not counts:
        return answer_from_tracks(session, scope)
    watched = set[Bucket]()
    for bucket in takewhile(lambda _: query.per != "hour" or len(watched) < 24, _watched_buckets(scope)):
        watched.add(bucket)
    # An hour in which a camera was down must not count as a quiet one.
    choices = (watched or counts) if query.wants_least else counts
    best = (min if query.wants_least else max)(counts[bucket] for bucket in choices)
    winners = sorted(bucket for bucket in choices if counts[bucket] == best)
    what = format_list([kind.many for kind in query.subject.kinds or [EVENTS]])
    ties = [_bucket_label(bucket) for bucket in winners[1:]]
    text = (
        f"The {'quietest' if query.wants_least else 'busiest'} {query.per} for {what}{scope} "
        f"was {_bucket_label(winners[0])}, with {best:,}."
    )
    if ties:
        others = format_list(ties) if len(ties) <= MAX_TIES_NAMED else f"{len(ties):,} others"
        text += f" As many were seen for {others}."
    cited = list(matching_events(session, _bucket_filter(scope, winners[0]), MAX_CITED))[::-1] if best else []
    shown = _load_latest(session, scope, cited)
    figures = _figures(counts, sorted({*watched, *counts}))
    return QueryResult(text, best, cited, shown, len(cited), is_brief=True, figures=figures)


def summarise(session: Session, scope: QueryScope) -> QueryResult:
    """Lists what was seen, with the count for each camera and the busiest hour."""
    result = answer_from_tracks(session, scope)
    if result.num_events < 2:
        return result
    text = result.text
    cameras = _count_by(session, scope, "camera")
    hours = _count_by(session, scope, "hour")
    if len(cameras) > 1:
        by_camera = [f"{name} {count:,}" for name, count in cameras.most_common()]
        text += f" By camera: {format_list(by_camera)}."
    if len(hours) > 1 and (top := hours.most_common(2))[0][1] > top[1][1]:
        text += f" The busiest hour was {_bucket_label(top[0][0])}, with {top[0][1]:,}."
    return replace(result, text=text, figures=_figures(cameras, [name for name, _ in cameras.most_common()]))


def with_chart(session: Session, scope: QueryScope, result: QueryResult) -> QueryResult:
    """Adds figures by hour (within one day) or by day, if they add up to the result's count."""
    window, per = scope.window, "hour" if scope.window.end - scope.window.start <= 25 * HOUR else "day"
    counts = _count_by(session, scope, per)
    if result.figures or not counts or counts.total() != result.count:
        return result
    moments = (window.start + n * SLOT for n in range(-((window.start - window.end) // SLOT)))
    if window.end - window.start > MAX_DAYS_CHARTED * 24 * HOUR:
        buckets = sorted(counts)
    else:
        buckets = list(dict.fromkeys([*(_bucket_of(at, scope, per) for at in moments), *counts]))
    figures = _figures(counts, buckets)
    return replace(result, figures=figures) if len(figures) <= MAX_DAYS_CHARTED + 1 else result


def _figures(counts: Counter[Bucket], buckets: list[Bucket]) -> list[Figure]:
    return [Figure(label=_bucket_label(bucket), count=counts[bucket]) for bucket in buckets]


def _count_by(session: Session, scope: QueryScope, per: str) -> Counter[Bucket]:
    """Counts matches by hour, day or camera. Each counts once, at its start."""
    rows, counts = scope.filter.matches().subquery(), Counter[Bucket]()
    if per == "camera":
        by_camera = select(EventRow.camera_id, func.count()).join(rows, rows.c.event_id == EventRow.id)
        found = sorted(session.exec(by_camera.group_by(col(EventRow.camera_id))))
        return Counter({scope.cameras[camera_id]: n for camera_id, n in found})
    # SQL groups by UTC hours, or by quarter hours if the zone's offset is ever not whole hours.
    seasons = (scope.window.end - timedelta(days=90 * n) for n in range(4))
    is_on_the_hour = not any((at.astimezone(scope.zone).utcoffset() or HOUR) % HOUR for at in seasons)
    size, first = HOUR if is_on_the_hour else SLOT, scope.window.start
    slot = type_coerce(rows.c.start_at, BigInteger) // (size // MICROSECOND)
    for number, count in sorted(session.exec(select(slot.label("slot"), func.count()).group_by("slot"))):
        counts[_bucket_of(max(EPOCH + number * size, first), scope, per)] += count
    return counts


def _bucket_of(at: datetime, scope: QueryScope, per: str) -> Bucket:
    return at.astimezone(scope.zone).hour if per == "hour" else at.astimezone(scope.zone).date()


def _watched_buckets(scope: QueryScope) -> Iterator[Bucket]:
    """Yields the hours, days or cameras that were watched in full at least once."""
    gaps, per = scope.unwatched, scope.query.per
    if per == "camera":
        yield from set(scope.cameras.values()) - {gap.camera for gap in gaps}
        return
    for span in subtract_spans(scope.window, scope.filter.spans, [gap.span for gap in gaps]):
        step = timedelta(hours=1 if per == "hour" else 12)
        for at in (span.start + n * step for n in range((span.end - span.start) // step + 1)):
            local = at.astimezone(scope.zone)
            start = at - timedelta(minutes=local.minute, seconds=local.second, microseconds=local.microsecond)
            unit = (
                TimeRange(start, start + step) if per == "hour" else whole_days(local.date(), 1, scope.zone)
            )
            if unit.start and unit.end and span.start <= unit.start and unit.end <= span.end:
                yield _bucket_of(at, scope, per)


def _bucket_filter(scope: QueryScope, bucket: Bucket) -> EventFilter:
    """Narrows the scope's filter to one hour of the day, one day or one camera."""
    event_filter, window = scope.filter, scope.window
    if isinstance(bucket, str):
        return replace(
            event_filter, camera_ids=tuple(each for each, name in scope.cameras.items() if name == bucket)
        )
    footage = scope.footage or window
    last = min(window.end, footage.end)
    time_range = TimeRange(max(window.start, footage.start, last - timedelta(days=700)), last)
    when = (
        TimeFilter((time_range,), HourRange.of(bucket, bucket + 1))
        if isinstance(bucket, int)
        else TimeFilter((whole_days(bucket, 1, scope.zone),))
    )
    parts: list[Span] = subtract_spans(
        window, when.spans(None, window.end, scope.zone), subtract_spans(window, [window], event_filter.spans)
    )
    return replace(event_filter, spans=tuple(parts) or event_filter.spans)


def _bucket_label(bucket: Bucket) -> str:
    if isinstance(bucket, int):
        return format_hours(HourRange.of(bucket, bucket + 1))
    return bucket if isinstance(bucket, str) else format_date(bucket)
