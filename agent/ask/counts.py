"""Answers that count stored tracks: what was seen, how many, whether, first and last."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime

from sqlmodel import Session, col, func, select

from agent.ask import matches
from agent.ask.result import MAX_SHOWN, QueryResult, not_watched
from agent.ask.scope import QueryScope, rescope
from agent.ask.wording import say_count, say_moment
from agent.db.filters import EventFilter, joined_ids, split_ids
from agent.db.stays import once_per_stay
from agent.db.tables import CrossingRow, TrackRow
from agent.language.vocabulary import EVENTS, format_counts
from agent.query.question import Intent
from agent.search.service import load_evidence
from camera.types import Label, family
from common.text import format_duration, format_list

LATEST = " The latest was"


@dataclass(frozen=True, slots=True)
class TrackCounts:
    """The numbers of tracks and events in a scope."""

    tracks: Mapping[Label, int]
    """Objects of every label, even those not asked about. For a line, these count crossings."""
    num_events: int
    count: int
    """The number that the question asks for: of tracks, or of events."""
    cited: list[int]
    """The ids of the latest `MAX_CITED` matching events, oldest first."""
    latest: datetime | None
    """When the latest match began."""


def count_tracks(session: Session, scope: QueryScope) -> TrackCounts:
    event_filter = scope.filter
    once = once_per_stay(session, event_filter, scope.window)
    num_tracks = func.count().filter(*once) if once else func.count()
    by_label = select(TrackRow.label, num_tracks, joined_ids(col(TrackRow.event_id)))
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
    if not scope.counts_events:
        count = sum(n for label, n in tracks.items() if label in wanted)
    latest = matching_events(session, event_filter, matches.MAX_CITED)
    return TrackCounts(tracks, num_events, count, list(latest)[::-1], next(iter(latest.values()), None))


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
    """Answers what was seen, how many, whether, first or last."""
    question, found = scope.question, count_tracks(session, scope)
    if not (scope.coverage.any_analysed or found.tracks):
        return not_watched(scope)
    if not found.num_events:
        return QueryResult(_no_match_text(session, scope), 0, details=list(_caveats(session, scope, found)))
    if question.intent in (Intent.FIRST, Intent.LAST):
        return _first_or_last(session, scope)
    if question.measure == "at_once":
        return _most_at_once(session, scope)
    is_brief = question.intent in (Intent.COUNT, Intent.WHETHER)
    result = QueryResult(
        "",
        found.count,
        details=list(_caveats(session, scope, found)),
        is_brief=is_brief,
        num_events=found.num_events,
    )
    result = result.citing(session, scope, found.cited)
    return replace(result, headline=_match_text(session, scope, found, result))


def describe_counts(scope: QueryScope, found: TrackCounts) -> str:
    """Formats the counts that were asked for, such as "2 people and one car"."""
    tracks = {label: n for label, n in found.tracks.items() if label in (scope.filter.labels or [label])}
    if not scope.counts_events:
        counts = {kind: sum(tracks.get(label, 0) for label in kind.labels) for kind in scope.kinds}
        listed = [say_count(kind, count) for kind, count in counts.items()]
        return format_list(listed) or format_counts(tracks) or "nothing"
    events = say_count(EVENTS, found.num_events)
    return f"{events} with {format_list([kind.many for kind in scope.kinds])}" if scope.kinds else events


def _no_match_text(session: Session, scope: QueryScope) -> str:
    is_yes_or_no = scope.question.intent is Intent.WHETHER
    if nearest := _nearest_miss(session, scope):
        return f"{'No' if is_yes_or_no else 'None'}: {nearest}{scope.hedge}."
    return f"{'No, ' if is_yes_or_no else ''}{scope.nothing}{scope.phrase}{scope.hedge}."


def _nearest_miss(session: Session, scope: QueryScope) -> str | None:
    """Says how close anything came to the length of stay, or to the number at once, that was asked for."""
    question = scope.question
    if question.event_ids or bool(question.dwell_s) == bool(question.min_count):
        return None
    relaxed = replace(scope, question=question.changed(dwell_s=0, min_count=None))
    relaxed = rescope(session, relaxed, scope.spans, set(scope.cameras))
    if question.min_count:
        most = int(matches.load_at_once(session, relaxed.filter).sizes.max(initial=0))
        is_short = 0 < most < question.min_count
        return f"at most {_say_objects(scope, most)} at once{relaxed.phrase}" if is_short else None
    longest_s = float(matches.load_whole_stays(session, relaxed.filter, scope.window).seconds.max(initial=0))
    is_short = 0 < longest_s < question.dwell_s
    return f"the longest stay{relaxed.phrase} was {format_duration(longest_s)}" if is_short else None


def _say_objects(scope: QueryScope, count: int) -> str:
    one, many = ([getattr(kind, form) for kind in scope.kinds] for form in ("one", "many"))
    return f"{count:,} {format_list(one if count == 1 else many, 'or')}".strip()


def _match_text(session: Session, scope: QueryScope, found: TrackCounts, result: QueryResult) -> str:
    question, what = scope.question, describe_counts(scope, found)
    contents = ""
    if scope.counts_events and not scope.kinds:
        tracks = {label: n for label, n in found.tracks.items() if label in (scope.filter.labels or [label])}
        contents = f", with {format_counts(tracks)}" if tracks else ""
    if question.intent is Intent.WHETHER and found.count < question.min_total:
        return f"No, only {what}{scope.phrase}{scope.hedge}."
    verdict = "Yes, " if question.intent is Intent.WHETHER else ""
    is_one_event = len(question.event_ids) == 1 and scope.counts_events
    if not (result.shown and found.latest) or (question.event_ids and not is_one_event):
        return f"{verdict}{what}{scope.phrase}{contents}."
    if found.num_events == 1 or found.count == 1:
        first = min(matching_events(session, scope.filter, 1, latest_first=False).values())
        moment = say_moment(first, scope.context.now, scope.zone)
        if is_one_event:
            where = f"{moment}, at {result.shown[0].camera}"
            return f"{verdict}event {question.event_ids[0]} was {where}{contents}."
        camera = f" at {result.shown[0].camera}" if len(scope.cameras) > 1 else ""
        place = scope.where if question.zones or question.lines else camera
        return f"{verdict}{what}{scope.conditions}{place}, {moment}{contents}."
    if question.intent is Intent.COUNT and not scope.counts_events:
        return f"{what}{scope.phrase}, in {EVENTS.format_count(found.num_events)}."
    return f"{verdict}{what}{scope.phrase}{contents}.{LATEST} {scope.say_moment(found.latest)}."


def _caveats(session: Session, scope: QueryScope, found: TrackCounts) -> Iterator[str]:
    """Yields sentences about how a count could mislead."""
    labels, zones, lines = scope.filter.labels, scope.filter.zones, scope.filter.lines
    if lines and found.count:
        yield "That counts each crossing, whoever made it."
    elif found.count > 1 and not scope.counts_events:
        which = "Anyone who" if labels == {Label.PERSON} else "Anything that"
        yield f"{which} left and came back is counted again."
    similar = {other for label in labels for other in (*family(label), Label.UNKNOWN)}
    similar -= {*labels, *scope.question.except_labels}
    if others := {label: number for label, number in found.tracks.items() if label in similar}:
        yield f"Not counted, but easily confused: {format_counts(others)}."
    anywhere = replace(scope.filter, zones=(), lines=())
    if not found.count and (zones or lines) and matching_events(session, anywhere, 1):
        yield "There were some elsewhere in the picture. A zone or line counts only from when it was drawn."


def _first_or_last(session: Session, scope: QueryScope) -> QueryResult:
    question = scope.question
    found = matching_events(
        session, scope.filter, question.limit, latest_first=question.intent is Intent.LAST
    )
    by_time = sorted(found, key=found.__getitem__)
    nearest = by_time[:MAX_SHOWN] if question.intent is Intent.FIRST else by_time[-MAX_SHOWN:]
    shown = load_evidence(session, {each: found[each] for each in nearest}, "tracked", scope.zone)
    which = shown[0 if question.intent is Intent.FIRST else -1]
    what = format_list([kind.one for kind in scope.kinds or [EVENTS]], "or")
    camera = f", at {which.camera}" if len(scope.cameras) > 1 else ""
    moment = scope.say_moment(which.at)
    headline = f"The {question.intent} {what}{scope.phrase} was {moment}{camera}."
    if len(found) > 1:
        headline += f" Here are the {question.intent} {len(found):,}."
    return QueryResult(headline, len(found), by_time, shown)


def _most_at_once(session: Session, scope: QueryScope) -> QueryResult:
    rows = matches.load_at_once(session, scope.filter)
    most = int(rows.sizes.max(initial=0))
    if not most:
        return QueryResult(_no_match_text(session, scope), 0)
    peaks, amount = rows[rows.sizes == most], _say_objects(scope, most)
    moment = say_moment(
        max(matches.from_micros(peaks.starts[-1]), scope.window.start), scope.context.now, scope.zone
    )
    verdict = ""
    if scope.question.intent is Intent.WHETHER:
        verdict = "Yes: " if most >= scope.question.min_total else "No: "
    cited = peaks.cited()
    again = "The latest time was" if len(cited) > 1 else "That was"
    headline = f"{verdict}at most {amount} at once{scope.phrase}{scope.hedge}. {again} {moment}."
    details = ["That is on one camera. The cameras are not added up."] if len(scope.cameras) > 1 else []
    return QueryResult(headline, most, details=details, is_brief=True).citing(session, scope, cited)
