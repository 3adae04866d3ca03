"""Answers about lengths of time: how long things stayed, and for how long there were none."""

from dataclasses import replace

import numpy as np
from sqlmodel import Session

from agent.ask import counts
from agent.ask.groups import Group, load_pooled, load_rows
from agent.ask.matches import (
    MatchTable,
    from_micros,
    load_whole_stays,
    seconds_within,
)
from agent.ask.result import QueryResult, not_watched
from agent.ask.scope import QueryScope
from agent.ask.totals import with_figures
from agent.ask.wording import say_moment, say_span
from agent.query.question import Grouping
from agent.schemas import Figure
from agent.times import JOIN_TOLERANCE, Span, intersect_spans, subtract_spans, total_seconds
from common.text import format_count, format_duration, format_list

MAX_STRETCHES_NAMED = 3
_PICKS = {"most": "longest", "least": "shortest", "mean": "average"}


def find_duration(session: Session, scope: QueryScope) -> QueryResult:
    """Finds how long the matching tracks were in view, or in the zone: in all, or as `pick` says."""
    result, rows = counts.answer_from_tracks(session, scope), load_rows(session, scope, scope.filter)
    if not len(rows):
        return result
    # The total is over the stored parts of each stay. With no kind of object, a stay is a whole event.
    is_in_parts = scope.filter.is_about_tracks and not scope.question.pick
    stays = load_whole_stays(session, scope.filter, scope.window) if is_in_parts else rows
    pick, now, zone = scope.question.pick, scope.context.now, scope.zone
    seconds = _measure(scope, rows)
    if pick in ("most", "least"):
        chosen = stays[stays.seconds == seconds][-1:]
        moment = say_moment(from_micros(chosen.starts[0]), now, zone)
        headline = (
            f"The {_PICKS[pick]} stay{_of(scope)}{scope.phrase} was {format_duration(seconds)}, {moment}."
        )
        details = [f"There were {len(stays):,} stays."] if len(stays) > 1 else []
        result = replace(result, headline=headline, details=details, num_events=0)
        result = result.citing(session, scope, chosen.cited())
    else:
        amount = format_duration(seconds)
        if len(stays) > 1:
            amount += f" {'on average' if pick == 'mean' else 'in all'}"
        noun = "stay" if scope.filter.is_about_tracks else "event"
        over = f", over {format_count(len(stays), noun)}{_of(scope)}" if len(stays) > 1 else ""
        amount += f"{over}{scope.phrase}"
        first, last = (say_moment(from_micros(at), now, zone) for at in (rows.starts[0], rows.ends.max()))
        seen = f"Seen {first}." if first == last else f"First seen {first}, and last {last}."
        result = replace(result, headline=f"For {amount}.", details=[seen])
    result = replace(result, seconds=seconds)
    return _by_group(session, scope, result, scope.question.per) if scope.question.per else result


def _of(scope: QueryScope) -> str:
    return f" by {format_list([kind.many for kind in scope.kinds])}" if scope.kinds else ""


def _measure(scope: QueryScope, stays: MatchTable) -> float:
    """Returns the picked length, or else the total. Only the total is cut at the ends of the window."""
    if not len(stays):
        return 0
    match scope.question.pick:
        case "most":
            return float(stays.seconds.max())
        case "least":
            return float(stays.seconds.min())
        case "mean":
            return float(stays.seconds.mean())
    return round(float(seconds_within(scope.spans, stays.starts, stays.ends).sum()), 6)


def _by_group(session: Session, scope: QueryScope, result: QueryResult, per: Grouping) -> QueryResult:
    def to_figure(group: Group) -> Figure:
        seconds = _measure(scope, group.rows) if group.is_watched else None
        return group.as_figure(len(group.rows)).model_copy(update={"seconds": seconds})

    figures = [to_figure(group) for group in load_pooled(session, scope, per)]
    values = [format_duration(each.seconds) if each.seconds else "none" for each in figures]
    return with_figures(result, per, figures, values)


def find_empty_stretches(session: Session, scope: QueryScope, shortest_s: float) -> QueryResult:
    """Finds the watched stretches of time in which nothing matched.

    A moment is empty only if every camera was watched then, of those that were watched at all.
    """
    active = [key for key, spans in scope.watched.items() if spans]
    if not active:
        return not_watched(scope, None)
    any_watched = intersect_spans(scope.spans, [span for key in active for span in scope.watched[key]])
    watched = subtract_spans(
        scope.window, any_watched, [span for key in active for span in scope.missed(key)]
    )
    if not watched:
        return QueryResult(
            f"I cannot say: the cameras were never all watched at once{scope.when}. Ask about one."
        )
    rows = load_rows(session, scope, scope.filter)
    empty = [
        span
        for span in subtract_spans(scope.window, watched, _occupied(rows))
        if span.end - span.start > JOIN_TOLERANCE and _seconds(span) >= shortest_s
    ]
    what = f"{scope.nothing}{scope.phrase}"
    if not empty:
        length = f" of {format_duration(shortest_s)} or more" if shortest_s else ""
        result = QueryResult(
            f"No, there was no time{length} with {what}{scope.hedge}.", 0, seconds=0, is_brief=True
        )
        return result.citing(session, scope, rows.cited())
    headline, seconds = _describe_stretches(scope, empty, what, has_matches=bool(len(rows)))
    details = []
    if len(rows):
        seen = counts.describe_counts(scope, counts.count_tracks(session, scope))
        details.append(f"In the rest of the time I saw {seen}.")
    if scope.unwatched:
        details.append("Time that was not watched is not counted as empty.")
    if scope.filter.zones or scope.filter.lines:
        details.append("A zone or line counts only from when it was drawn.")
    result = QueryResult(headline, len(empty), details=details, seconds=seconds, is_brief=True)
    return result.citing(session, scope, rows.cited())


def _occupied(rows: MatchTable) -> list[Span]:
    """Returns the time in which there was a match. A crossing takes no time, but still ends a stretch."""
    if not len(rows):
        return []
    reach = np.maximum.accumulate(np.maximum(rows.ends, rows.starts + 1))
    is_first = np.concatenate([[True], rows.starts[1:] > reach[:-1]])
    ends = reach[np.roll(is_first, -1)]
    return [Span(from_micros(a), from_micros(b)) for a, b in zip(rows.starts[is_first], ends, strict=True)]


def _describe_stretches(
    scope: QueryScope, empty: list[Span], what: str, *, has_matches: bool
) -> tuple[str, float]:
    def describe(span: Span) -> str:
        return f"{format_duration(_seconds(span))}, {say_span(span, scope.context.now, scope.zone)}"

    pick, total_s = scope.question.pick, total_seconds(empty)
    if pick in ("most", "least"):
        chosen = (max if pick == "most" else min)(empty, key=_seconds)
        return f"The {_PICKS[pick]} time with {what} was {describe(chosen)}.", _seconds(chosen)
    if pick == "mean":
        mean_s, times = total_s / len(empty), format_count(len(empty), "stretch", "stretches")
        return f"The average time with {what} was {format_duration(mean_s)}, over {times}.", mean_s
    if not has_matches:
        return f"Yes, I saw {what}{scope.hedge}.", total_s
    # A plain yes would be the wrong answer to "was it empty all night".
    yes = "For part of the time, yes:"
    if len(empty) == 1:
        return f"{yes} {scope.nothing}{scope.conditions}{scope.where} for {describe(empty[0])}.", total_s
    longest = sorted(empty, key=_seconds, reverse=True)[:MAX_STRETCHES_NAMED]
    return (
        f"{yes} there were {len(empty):,} times with {what}, {format_duration(total_s)} in all. "
        f"The longest: {'; '.join(map(describe, longest))}."
    ), total_s


def _seconds(span: Span) -> float:
    return (span.end - span.start).total_seconds()
