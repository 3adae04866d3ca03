"""Compares a count with another, with the usual one, or with earlier ones.

A verdict is given only like for like: for equally long times, on cameras that were watched in both.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, timedelta
from statistics import fmean

from sqlmodel import Session

from agent.ask.counts import count_tracks, describe_counts
from agent.ask.groups import LONGEST_DAY, count_rows, load_groups, load_rows
from agent.ask.result import QueryResult, not_watched
from agent.ask.scope import MIN_WATCHED_SHARE, QueryScope, rescope
from agent.ask.totals import say_basis, to_figures
from agent.ask.wording import WEEK, WEEKDAY_NAMES, say_mean, say_span
from agent.query.calendar import DAY
from agent.query.question import Grouping
from agent.schemas import Figure
from agent.times import Span, subtract_spans, total_seconds
from common.text import format_count, format_list

MAX_EARLIER, MIN_EARLIER = 8, 2
"""How many earlier weeks, or days, make up what is usual."""
MIN_CHANGE = 0.15
"""A change by a smaller share than this, or one that chance would explain, is "about the same"."""
MIN_DAYS_BY_WEEK = 21


def _count(session: Session, scope: QueryScope) -> int:
    return count_rows(scope, load_rows(session, scope, scope.filter))


def _describe(session: Session, scope: QueryScope) -> str:
    """Such as "12 people", or "at most 3 people at once"."""
    if scope.question.measure != "at_once":
        return describe_counts(scope, count_tracks(session, scope))
    most = _count(session, scope)
    return f"at most {most:,} {scope.singular if most == 1 else scope.plural} at once"


def _figure(scope: QueryScope, label: str, count: int) -> Figure:
    if not (scope.coverage.any_analysed or count):
        return Figure(label=label, count=0, watched="none")
    return Figure(label=label, count=count, watched="part" if scope.unwatched else "all")


def compare(session: Session, first: QueryScope, second: QueryScope) -> QueryResult:
    """Compares the counts of two scopes. The figures have both in full."""
    sides = (first, second)
    figures = [_figure(each, f"{each.plural}{each.phrase}", _count(session, each)) for each in sides]
    seen = [f"{_describe(session, scope)}{scope.phrase}" for scope in sides]
    unseen = [
        f"{scope.where}{scope.when}"
        for scope, each in zip(sides, figures, strict=True)
        if each.watched == "none"
    ]
    details = ["That counts each crossing, whoever made it."] if first.filter.lines else []
    if unseen:
        headline = f"I cannot compare: there is no analysed footage{', or'.join(dict.fromkeys(unseen))}."
        headline += "".join(
            f" I saw {text}." for text, each in zip(seen, figures, strict=True) if each.watched != "none"
        )
    elif (fair := _like_for_like(session, first, second)) is None:
        headline = f"I cannot compare, because too much was not watched. I saw {seen[0]}, and {seen[1]}."
    else:
        headline, caveats = _verdict(session, sides, fair)
        details += caveats
        if [_count(session, each) for each in fair] != [each.count for each in figures]:
            details.append(f"In all there were {seen[0]}, and {seen[1]}.")
    ours, theirs = (count_tracks(session, each).cited for each in sides)
    count = None if figures[0].watched == "none" else figures[0].count
    result = QueryResult(headline, count, details=details, is_brief=True, figures=figures)
    return replace(result.citing(session, first, ours), event_ids=list(dict.fromkeys(ours + theirs)))


def _like_for_like(session: Session, first: QueryScope, second: QueryScope) -> list[QueryScope] | None:
    """Narrows two scopes to what can be compared. Returns None if that is nothing."""
    sides = [first, second]
    if first.cameras == second.cameras and list(first.spans) == list(second.spans):
        return sides  # Whatever was missed was missed on both sides.
    for ours, theirs in ((0, 1), (1, 0)):
        elapsed_s = total_seconds(sides[ours].spans)
        is_shorter = elapsed_s < total_seconds(sides[theirs].spans)
        if is_shorter and _is_running(sides[ours]) and not _is_running(sides[theirs]):
            start = _first_part(sides[theirs].spans, timedelta(seconds=elapsed_s))
            sides[theirs] = rescope(session, sides[theirs], start, set(sides[theirs].cameras))
    if first.cameras != second.cameras:
        return sides if all(each.well_watched() == set(each.cameras) for each in sides) else None
    if not (cameras := sides[0].well_watched() & sides[1].well_watched()):
        return None
    if cameras == set(first.cameras):
        return sides
    return [rescope(session, each, each.spans, cameras) for each in sides]


def _is_running(scope: QueryScope) -> bool:
    """Whether the scope's period, such as this week, has begun and is not over yet."""
    now = scope.context.now
    return any(each.start and (each.end is None or each.end >= now) for each in scope.question.periods)


def _first_part(spans: Sequence[Span], length: timedelta) -> list[Span]:
    parts = []
    for span in spans:
        if length > timedelta():
            parts.append(Span(span.start, min(span.end, span.start + length)))
            length -= span.end - span.start
    return parts


def _verdict(
    session: Session, asked: Sequence[QueryScope], fair: Sequence[QueryScope]
) -> tuple[str, list[str]]:
    counts, lengths = [_count(session, each) for each in fair], [total_seconds(each.spans) for each in fair]
    texts = []
    for whole, part in zip(asked, fair, strict=True):
        is_cut = total_seconds(part.spans) < total_seconds(whole.spans)
        phrase = f"{whole.conditions}{whole.where} by the same time{whole.when}" if is_cut else whole.phrase
        texts.append(f"{_describe(session, part)}{phrase}")
    caveats = list(_cameras_left_out(asked[0], fair[0]))
    if min(lengths) < MIN_WATCHED_SHARE * max(lengths) and not asked[0].at_once:
        unit, unit_s = ("a day", 86_400) if min(lengths) >= 86_400 else ("an hour", 3600)
        left, right = (count * unit_s / length for count, length in zip(counts, lengths, strict=True))
        verdict = "More often" if left > right else "Less often" if left < right else "As often"
        caveats.append("The two times are not equally long, so I compared the rates.")
        rates = f"{texts[0]} ({say_mean(left)} {unit}), against {texts[1]} ({say_mean(right)} {unit})"
        return f"{verdict}: {rates}.", caveats
    difference = counts[0] - counts[1]
    verdict = f"{abs(difference):,} {'more' if difference > 0 else 'fewer'}" if difference else "As many"
    return f"{verdict}: {texts[0]}, against {texts[1]}.", caveats


def _cameras_left_out(whole: QueryScope, part: QueryScope) -> Iterator[str]:
    if names := [name for key, name in whole.cameras.items() if key not in part.cameras]:
        yield f"I left out {format_list(names)}, which missed too much of the time."


def compare_with_usual(session: Session, scope: QueryScope) -> QueryResult:
    """Compares a count with its mean over the same hours of earlier weeks, or else of earlier days."""
    found = count_tracks(session, scope)
    count = _count(session, scope) if scope.at_once else found.count
    if not (scope.coverage.any_analysed or found.tracks):
        return not_watched(scope, None)
    seen, result = f"{_describe(session, scope)}{scope.phrase}", QueryResult("", count, is_brief=True)
    result = result.citing(session, scope, found.cited)
    if not (cameras := scope.well_watched()):
        return replace(result, headline=f"I cannot compare, because too much was not watched. I saw {seen}.")
    fair = scope if cameras == set(scope.cameras) else rescope(session, scope, scope.spans, cameras)
    length = scope.window.end - scope.window.start
    step, unit = WEEK * math.ceil((length - (LONGEST_DAY - DAY)) / WEEK or 1), "week"
    earlier = _earlier_scopes(session, fair, max(step, WEEK))
    if len(earlier) < MIN_EARLIER and length <= LONGEST_DAY:
        earlier, unit = _earlier_scopes(session, fair, DAY), "day"
    if len(earlier) < MIN_EARLIER:
        headline = f"I cannot say what is usual yet: too little was watched before. I saw {seen}."
        return replace(result, headline=headline)
    scopes = [*earlier, fair]
    figures = [
        _figure(each, say_span(each.window, scope.context.now, scope.zone), _count(session, each))
        for each in scopes
    ]
    usual, ours = fmean(each.count for each in figures[:-1]), figures[-1].count
    verdict = ("Fewer than usual", "About as usual", "More than usual")[_change(ours, usual, 1) + 1]
    headline = f"{verdict}: {_describe(session, fair)}{scope.phrase}, where {say_mean(usual)} is usual."
    periods = format_count(len(earlier), f"earlier {unit if step <= WEEK else 'period'}")
    details = [f"Usual is the mean for the same hours of {periods}.", *_cameras_left_out(scope, fair)]
    return replace(result, headline=headline, details=details, figures=figures, value=usual)


def _earlier_scopes(session: Session, scope: QueryScope, step: timedelta) -> list[QueryScope]:
    """Returns the well-watched scopes at the same wall-clock times of earlier steps, oldest first."""
    found, cameras = [], set(scope.cameras)
    for back in (n * step for n in range(MAX_EARLIER, 0, -1)):
        moved = [
            Span(*((at.astimezone(scope.zone) - back).astimezone(UTC) for at in (span.start, span.end)))
            for span in scope.spans
        ]
        # The night on which the clocks go forward can lack these hours.
        if spans := subtract_spans(Span(moved[0].start, moved[-1].end), moved, ()):
            earlier = rescope(session, scope, spans, cameras)
            found += [earlier] if earlier.well_watched() == cameras else []
    return found


def _change(new: float, old: float, num_periods: int) -> int:
    """Returns 1 if a mean count has risen, -1 if it has fallen, and 0 if it is about the same.

    By chance alone, a count varies by about its square root.
    """
    tolerance = max(MIN_CHANGE * old, 1.5 * math.sqrt(max(old, 1) / num_periods))
    return 0 if abs(new - old) <= tolerance else 1 if new > old else -1


def find_trend(session: Session, scope: QueryScope) -> QueryResult:
    """Compares the later half of the watched days, weeks or months with the earlier half."""
    is_long = scope.window.end - scope.window.start >= MIN_DAYS_BY_WEEK * DAY
    per: Grouping = scope.question.per or ("week" if is_long else "day")
    groups, found = load_groups(session, scope, per), count_tracks(session, scope)
    if not any(group.is_watched for group in groups):
        return not_watched(scope, None)
    count = _count(session, scope) if scope.at_once else found.count
    result = QueryResult("", count, is_brief=True, figures=to_figures(scope, groups))
    result, whole = result.citing(session, scope, found.cited), [group for group in groups if group.is_whole]
    if not (half := len(whole) // 2):
        headline = (
            f"I cannot see a trend: that needs two whole {per}s that were watched, and I have {len(whole)}. "
            f"I saw {_describe(session, scope)}{scope.phrase}."
        )
        return replace(result, headline=headline)
    details = say_basis(groups, whole, per)
    if per == "day" and half >= len(WEEKDAY_NAMES):
        half -= half % len(WEEKDAY_NAMES)  # Each half then has the same weekdays.
    elif per == "day":
        details.append("With less than two weeks, the days of the week may explain a difference.")
    old, new = (
        fmean(count_rows(scope, group.rows) for group in part) for part in (whole[:half], whole[-half:])
    )
    verdict = ("Going down", "About steady", "Going up")[_change(new, old, half) + 1]
    span = per if half == 1 else f"{half} {per}s"
    headline = (
        f"{verdict}: {say_mean(new)} {scope.plural}{scope.at_once} per {per}{scope.conditions}"
        f"{scope.where} in the latest whole {span}, against {say_mean(old)} in the first {span}."
    )
    return replace(result, headline=headline, details=details, value=new)
