"""Answers with a figure for each group: grouped counts, the busiest, averages, and groups with nothing."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from sqlmodel import Session

from agent.ask import counts
from agent.ask.groups import LONGEST_DAY, Group, count_rows, join, load_groups, load_pooled, pool
from agent.ask.matches import MatchTable, from_micros
from agent.ask.result import QueryResult, not_watched
from agent.ask.scope import MIN_WATCHED_SHARE, QueryScope
from agent.ask.wording import list_some, say_mean
from agent.language.vocabulary import EVENTS
from agent.query.calendar import DAY
from agent.query.question import Grouping, Intent
from agent.schemas import Figure
from common.text import format_count, format_datetime, format_list, format_time

MAX_TIES_NAMED = 3
MAX_GROUPS_NAMED = 24
MAX_GROUPS_IN_HEADLINE = MAX_UNWATCHED_NAMED = 7
MAX_DAYS_CHARTED = 62
_UNITS: dict[Grouping, str] = {"weekday": "day", "label": "kind"}
"""What one group of `load_groups` is called, where that is not the name of the grouping."""


def to_figures(scope: QueryScope, groups: Sequence[Group]) -> list[Figure]:
    return [group.as_figure(count_rows(scope, group.rows)) for group in groups]


def with_chart(session: Session, scope: QueryScope, result: QueryResult) -> QueryResult:
    """Adds figures by hour (within one day), by day, by week or by month."""
    if result.figures or not result.count:
        return result
    length = scope.window.end - scope.window.start
    per: Grouping = "hour" if length <= LONGEST_DAY else "day"
    if length > MAX_DAYS_CHARTED * DAY:
        per = "week" if length <= 7 * MAX_DAYS_CHARTED * DAY else "month"
    return replace(result, figures=to_figures(scope, load_pooled(session, scope, per)))


def count_by_group(session: Session, scope: QueryScope, per: Grouping) -> QueryResult:
    """Answers as without groups, and adds the count for each."""
    result, groups = counts.answer_from_tracks(session, scope), load_pooled(session, scope, per)
    figures = to_figures(scope, groups)
    if not any(figure.watched != "none" for figure in figures):
        return replace(result, figures=figures)
    result = replace(result, headline=result.headline.partition(counts.LATEST)[0])
    values = [f"{figure.count:,}" for figure in figures]
    if per in ("day", "week", "month") and groups[-1].is_cut and scope.window.end >= scope.context.now:
        values[-1] += " so far"
    return with_figures(result, per, figures, values)


def with_figures(
    result: QueryResult, per: Grouping, figures: Sequence[Figure], values: Sequence[str]
) -> QueryResult:
    """Adds figures, and lists their values: in the headline if there are few, or else in the details."""
    listed = f"By {group_name(per)}: {list_figures(figures, values)}."
    if len(figures) <= MAX_GROUPS_IN_HEADLINE:
        return replace(result, headline=f"{result.headline} {listed}", figures=figures)
    return replace(result, details=[listed, *result.details], figures=figures)


def list_figures(figures: Sequence[Figure], values: Sequence[str]) -> str:
    """Lists figures with their values. Of a long list, it leaves out those that were not watched."""
    marks, is_short = {"all": "", "part": " (partly watched)"}, len(figures) <= MAX_UNWATCHED_NAMED
    if all(figure.watched != "all" for figure in figures):
        marks["part"] = ""  # The line on gaps says so.
    named = [
        f"{figure.label}: {'not watched' if figure.watched == 'none' else value + marks[figure.watched]}"
        for figure, value in zip(figures, values, strict=True)
        if is_short or figure.watched != "none"
    ]
    more = [f"and {len(named) - MAX_GROUPS_NAMED:,} more"] if len(named) > MAX_GROUPS_NAMED else []
    unwatched = [f"{len(figures) - len(named):,} not watched"] if len(named) < len(figures) else []
    return "; ".join([*named[:MAX_GROUPS_NAMED], *more, *unwatched])


def find_busiest(session: Session, scope: QueryScope) -> QueryResult:
    """Finds the busiest or quietest group. Weekdays are ranked by their means, since some may occur more."""
    per, wants_least = scope.question.per or "hour", scope.question.pick == "least"
    pooled = pool(scope, load_groups(session, scope, per), per)
    groups = {label: join(each) for label, each in pooled.items()}
    if not any(len(group.rows) for group in groups.values()):
        return counts.answer_from_tracks(session, scope)
    is_mean = per == "weekday" and scope.question.measure != "at_once"
    figures = _mean_figures(scope, pooled) if is_mean else to_figures(scope, list(groups.values()))
    values = {each.label: each.value or each.count for each in figures if each.watched != "none"}
    details = []
    if wants_least:
        # An hour in which a camera was down must not count as a quiet one.
        whole = [label for label in values if groups[label].is_whole]
        whole = whole or [label for label in values if any(each.is_whole for each in pooled[label])]
        if not whole:
            details.append(f"No {group_name(per)} was watched in full, so it may only look quiet.")
        values = {label: values[label] for label in whole or values}
    best = (min if wants_least else max)(values.values())
    winner, *ties = (label for label, value in values.items() if value == best)
    noun = scope.singular if say_mean(best) == "1" else scope.plural
    amount = f"{say_mean(best)} {noun}{scope.conditions}{' on average' if is_mean else scope.at_once}"
    headline = (
        f"The {'quietest' if wants_least else 'busiest'} {group_name(per)}{scope.where}{scope.when} "
        f"was {winner}, with {amount}."
    )
    if ties:
        headline += f" It ties with {list_some(ties, MAX_TIES_NAMED)}."
    result = QueryResult(
        headline,
        round(best),
        details=details,
        is_brief=True,
        figures=figures,
        value=best if is_mean else None,
    )
    return result.citing(session, scope, groups[winner].rows.cited())


def find_average(session: Session, scope: QueryScope) -> QueryResult:
    """Finds the mean count for each watched hour, day, week, month, camera, zone or label."""
    per = scope.question.per or "day"
    groups, unit = load_groups(session, scope, per), _UNITS.get(per, per)
    if not (used := usable_groups(groups)):
        return not_watched(scope, None)
    mean = fmean(count_rows(scope, group.rows) for group in used)
    noun = scope.singular if say_mean(mean) == "1" else scope.plural
    peak = "a peak of " if scope.at_once else ""
    headline = f"On average {peak}{say_mean(mean)} {noun}{scope.at_once} per {unit}{scope.phrase}."
    figures = to_figures(scope, groups)
    if per in ("hour", "weekday"):
        figures = _mean_figures(scope, pool(scope, groups, per))
    if per == "weekday":
        headline += f" By weekday: {list_figures(figures, [say_mean(each.value or 0) for each in figures])}."
    result = QueryResult(
        headline,
        round(mean),
        details=say_basis(groups, used, unit),
        is_brief=True,
        figures=figures,
        value=mean,
    )
    rows = MatchTable.joined([group.rows for group in used])
    return result.citing(session, scope, rows.in_order().cited())


def usable_groups(groups: Sequence[Group]) -> list[Group]:
    """Returns the groups that were watched in full, or if there are none, those that were watched in part."""
    watched = [group for group in groups if group.is_watched]
    return (
        [group for group in watched if group.is_whole]
        or [group for group in watched if not group.is_cut]
        or watched
    )


def say_basis(groups: Sequence[Group], used: Sequence[Group], unit: str) -> list[str]:
    """Says which groups a mean rests on, and which were left out."""
    sentences = [f"That rests on {format_count(len(used), f'watched {unit}')}."]
    if not used[0].is_whole:
        sentences = [
            f"That rests on {format_count(len(used), f'partly watched {unit}')}. No {unit} was watched in "
            "full, so the true number may be higher."
        ]
    if left_out := len(groups) - len(used):
        why = f"unfinished, or watched for less than {MIN_WATCHED_SHARE:.0%} of the time"
        sentences.append(
            f"I left out {format_count(left_out, unit)} that {'was' if left_out == 1 else 'were'} "
            f"{why if used[0].is_whole else 'unfinished or not watched'}."
        )
    return sentences


def _mean_figures(scope: QueryScope, pooled: dict[str, list[Group]]) -> list[Figure]:
    figures = []
    for groups in pooled.values():
        if used := usable_groups(groups):
            mean = fmean(count_rows(scope, group.rows) for group in used)
            figure = join(used).as_figure(round(mean))
            is_cut = used[0].is_cut
            figures.append(
                figure.model_copy(update={"value": mean, "watched": "part" if is_cut else figure.watched})
            )
        else:
            figures.append(groups[0].as_figure(0))
    return figures


def find_empty_groups(session: Session, scope: QueryScope, per: Grouping) -> QueryResult:
    """Lists the watched days, hours or cameras in which nothing matched."""
    groups, name = load_pooled(session, scope, per), group_name(per)
    if not any(group.is_watched for group in groups):
        return not_watched(scope, None)
    counted = replace(scope, question=scope.question.changed(intent=Intent.COUNT))
    figures = [
        group.as_figure(max(count_rows(scope, arrivals.rows), min(len(group.rows), 1)))
        for group, arrivals in zip(groups, load_pooled(session, counted, per), strict=True)
    ]
    without = [group for group in groups if group.is_watched and not len(group.rows)]
    empty, unsure = (
        [each for each in without if each.is_whole],
        [each for each in without if not each.is_whole],
    )
    if empty:
        named = [each.label + (" (in what was watched)" if each.missed_s else "") for each in empty]
        headline = (
            f"{format_count(len(empty), name)} with {scope.nothing}{scope.phrase}: "
            f"{list_some(named, MAX_GROUPS_NAMED)}."
        )
    else:
        headline = (
            f"There was no {'fully ' if unsure else ''}watched {name} with {scope.nothing}{scope.phrase}."
        )
    details = []
    if unsure:
        listed = list_some([each.label for each in unsure], MAX_GROUPS_NAMED)
        details.append(f"None seen, but unfinished or only partly watched: {listed}.")
    if unwatched := sum(not group.is_watched for group in groups):
        details.append(f"I cannot say for {format_count(unwatched, name)} with no analysed footage.")
    return QueryResult(headline, len(empty), details=details, figures=figures)


def group_name(per: Grouping) -> str:
    return "kind" if per == "label" else per


def summarise(session: Session, scope: QueryScope) -> QueryResult:
    """Lists what was seen, with the count for each camera and the busiest hour."""
    result = counts.answer_from_tracks(session, scope)
    if len(result.event_ids) < 2:
        return result
    cameras, hours = (
        sorted(to_figures(scope, load_pooled(session, scope, per)), key=lambda each: -each.count)
        for per in ("camera", "hour")
    )
    details = []
    if len(active := [f"{each.label} {each.count:,}" for each in cameras if each.count]) > 1:
        details.append(f"By camera: {format_list(active)}.")
    if len(hours) > 1 and hours[0].count > hours[1].count > 0:
        details.append(f"The busiest hour was {hours[0].label}, with {hours[0].count:,}.")
    return replace(result, details=[*details, *result.details], figures=cameras)


def first_or_last_by_group(session: Session, scope: QueryScope, per: Grouping) -> QueryResult:
    """Finds the first or the last match of each day, or of each other group."""
    groups, intent = load_pooled(session, scope, per), scope.question.intent
    end = slice(1) if intent is Intent.FIRST else slice(-1, None)
    if not (picked := {group.label: group.rows[end] for group in groups if len(group.rows)}):
        return counts.answer_from_tracks(session, scope)
    times = {label: from_micros(row.starts[0]).astimezone(scope.zone) for label, row in picked.items()}
    format_at = format_time if per == "day" else format_datetime
    listed = list_some([f"{label}: {format_at(at)}" for label, at in times.items()], MAX_GROUPS_NAMED)
    what = format_list([kind.one for kind in scope.kinds or [EVENTS]], "or")
    headline = f"The {intent} {what} of each {group_name(per)}{scope.phrase}. {listed}."
    cited = MatchTable.joined(list(picked.values())).in_order().cited()
    return QueryResult(headline, len(cited)).citing(session, scope, cited)
