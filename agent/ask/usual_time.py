"""Finds the time of day at which something usually happens."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import date, datetime, time, timedelta

import numpy as np
from sqlmodel import Session

from agent.ask import counts
from agent.ask.groups import group_by_time, load_rows
from agent.ask.matches import MatchTable, from_micros
from agent.ask.result import QueryResult
from agent.ask.scope import QueryScope
from agent.language.vocabulary import EVENTS
from common.text import format_count, format_list, format_time

DAY_S, HOUR_S = 86_400, 3600
EARLY_HOURS_S = 6 * HOUR_S
MIN_DAYS = 3
"""On fewer days than this, a time cannot be called usual."""
MAX_SPREAD_S = 4 * HOUR_S
"""If the middle half of the times is spread over more than this, there is no usual time."""


def find_usual_time(session: Session, scope: QueryScope) -> QueryResult:
    """Finds the median time of day of all the matches, or of each day's first or last."""
    rows, pick = load_rows(session, scope, scope.filter), scope.question.pick
    if not len(rows):
        result = counts.answer_from_tracks(session, scope)
        return QueryResult(result.headline, details=result.details)
    rows, num_days, basis = _choose_rows(scope, rows)
    early_s, median_s, late_s = circular_quartiles([_clock_seconds(at) for at in _local_times(scope, rows)])
    early, usual, late = (_as_time(each) for each in (early_s, median_s, late_s))
    noun = format_list([kind.one for kind in scope.kinds or [EVENTS]], "or")
    what = f"the {pick} {noun} of the day" if pick in ("first", "last") else scope.plural
    days, spread = format_count(num_days, "day"), f"between {format_time(early)} and {format_time(late)}"
    details, is_usual = [f"That rests on {days}.", *basis], late_s - early_s <= MAX_SPREAD_S
    if not is_usual:
        headline = f"There is no usual time for {what}{scope.phrase}. Half of the times were {spread}."
    elif num_days < MIN_DAYS:
        headline = f"About {format_time(usual)} for {what}{scope.phrase}, but that rests on only {days}."
        details = basis
    else:
        headline = f"Usually at about {format_time(usual)}, for {what}{scope.phrase}."
        details += [f"Half of the times were {spread}."] if early != late else []
    result = QueryResult(
        headline, num_days, details=details, is_brief=True, time_of_day=usual if is_usual else None
    )
    return result.citing(session, scope, rows.cited())


def _choose_rows(scope: QueryScope, rows: MatchTable) -> tuple[MatchTable, int, list[str]]:
    """Returns the rows to use, the number of days that they are from, and any caveats.

    A day that was watched only in part could hide its true first or last, so whole days are preferred.
    """
    basis = []
    days = [day for day in group_by_time(scope, rows, "day") if len(day.rows)]
    whole = {key for day in days if day.is_whole for key in day.rows.event_ids.tolist()}
    times = _local_times(scope, rows)
    day_start = timedelta(seconds=quiet_day_start([_clock_seconds(at) for at in times]))
    by_day = defaultdict[date, list[int]](list)
    for index, at in enumerate(times):
        by_day[(at - day_start).date()].append(index)
    pick, event_ids = scope.question.pick, rows.event_ids.tolist()
    chosen = [
        each[:1] if pick == "first" else each[-1:] if pick == "last" else each for each in by_day.values()
    ]
    sure = [kept for each in chosen if (kept := [n for n in each if event_ids[n] in whole])]
    if not sure:
        basis.append("No day was watched in full, so I may have missed some.")
    elif left_out := len(chosen) - len(sure):
        basis.append(f"I left out {format_count(left_out, 'unfinished or partly watched day')}.")
    used = sure or chosen
    return rows[np.array([n for each in used for n in each])], len(used), basis


def quiet_day_start(clock_s: Sequence[float]) -> float:
    """Returns when to begin each day, in seconds after midnight, so that one night is not split in two.

    That is the end of the longest quiet time before 06:00, or midnight if none lasts an hour.
    """
    edges = np.array([0, *sorted(each for each in clock_s if each < EARLY_HOURS_S), EARLY_HOURS_S])
    quiet = np.diff(edges)
    return float(edges[quiet.argmax() + 1] - 1) if quiet.max() >= HOUR_S else 0


def circular_quartiles(clock_s: Sequence[float]) -> tuple[float, float, float]:
    """Returns the quartiles of times of day, going round from the end of their longest pause.

    So the median of 23:50 and 00:10 is midnight. A result past midnight is more than a day.
    """
    ordered = np.sort(clock_s)
    first = ordered[(np.diff(ordered, append=ordered[0] + DAY_S).argmax() + 1) % len(ordered)]
    early, median, late = np.percentile((ordered - first) % DAY_S + first, [25, 50, 75])
    return float(early), float(median), float(late)


def _local_times(scope: QueryScope, rows: MatchTable) -> list[datetime]:
    return [from_micros(at).astimezone(scope.zone) for at in rows.starts.tolist()]


def _clock_seconds(at: datetime) -> float:
    return at.hour * HOUR_S + at.minute * 60 + at.second


def _as_time(clock_s: float) -> time:
    return time(*divmod(int(clock_s % DAY_S) // 60, 60))
