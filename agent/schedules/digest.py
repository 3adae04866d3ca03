"""The digest: a summary of the counts, alerts and gaps of a day or a week."""

import json
import logging
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timedelta

from sqlmodel import Session, col, func, select

from agent.alerts.schemas import Alert
from agent.alerts.service import read_alerts
from agent.ask.counts import count_tracks
from agent.ask.result import QueryScope, describe_gaps, find_scope
from agent.context import AppContext
from agent.db.alert_tables import AlertRow
from agent.inference.requests import InferenceClient, Priority
from agent.language.query import Intent, PlaceFilter, Query
from agent.language.rule import Schedule, Severity
from agent.language.time_filter import NUMBERS, TimeFilter, TimeParseError, TimeRange
from agent.language.time_parser import take_time
from agent.language.vocabulary import EVENTS, KIND_OF_LABEL, KIND_OF_WORD, format_span, split_words
from agent.notifications.outbox import Notification
from agent.schedules.jobs import RunResult
from camera.types import Label
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

MAX_ALERTS, MAX_IMAGES = 5, 3
BASELINE_PERIODS, MIN_BASELINE_PERIODS = 7, 2
MIN_WATCHED_SHARE = 0.9
"""The share of an earlier period that must have been watched for it to say what is usual."""

_SCHEMA = {
    "type": "object",
    "properties": {"sentence": {"type": "string", "maxLength": 160}},
    "required": ["sentence"],
}
_NEUTRAL_WORDS = re.compile(
    "a|an|and|the|was|were|it|there|with|by|came|come|seen|saw|passed|visited|spotted|recorded|detected|cameras?|"
    "in|all|total|than|usual|normal|as|plus|your|our|day|period|time|activity|overall|had|we|which|is|of"
)
_MORE, _FEWER = ("busy", "busier", "more"), ("quiet", "quieter", "fewer", "less")

# MERGED
# What happened in a day or a week: what mattered, the counts against the usual, and the gaps.


def make_digest(ctx: AppContext, inference: InferenceClient, title: str, schedule: Schedule) -> RunResult:
    now = ctx.clock()
    with ctx.database.read() as session:
        try:
            when = take_time(schedule.period, now, ctx.zone).when or TimeFilter()
            scope = find_scope(
                session, Query(Intent.LIST, where=PlaceFilter(schedule.cameras), when=when), now, ctx.zone
            )
        except TimeParseError as error:
            return RunResult(str(error), has_failed=True)
        if scope is None:
            return RunResult("There is no camera to report on.")
        found, usual = count_tracks(session, scope), _baseline(session, scope)
    lines = [f"From {format_span(scope.window, ctx.zone).removeprefix('from ')}."]
    if not (scope.coverage.any_analysed or found.tracks):
        lines.append("Nothing was watched, so I cannot say what happened.")
    elif not found.num_events:
        lines.append(f"It was quiet{' in what was watched' * scope.is_partial}: nothing moved.")
    else:
        lines += filter(None, [_write_opening(inference, found.tracks, usual)])
        lines.append(f"{EVENTS.format_count(found.num_events)}: {_counts_text(found.tracks, usual)}.")
    # Only now, since the model may have taken minutes, in which an event may have been deleted.
    with ctx.database.read() as session:
        alerts, num_alerts = _top_alerts(session, scope)
    if alerts:
        lines.append(
            f"{num_alerts:,} alert{'s' * (num_alerts > 1)}{', of which' * (num_alerts > len(alerts))}:"
        )
        lines += map(alert_line, alerts)
    lines += describe_gaps(scope.coverage.gaps, ctx.zone)
    pictured = [*(each.event_ids[0] for each in alerts if each.event_ids), *reversed(found.cited)]
    body, event_ids = "\n".join(lines), list(dict.fromkeys(pictured))[:MAX_IMAGES]
    return RunResult(body, notification=Notification(title, body, Severity.INFO, event_ids, is_digest=True))


def line_stamp(at: datetime) -> str:
    """How an alert's line begins. Deleting an event finds the line by this."""
    return f"{at:%a %H:%M} "


def alert_line(alert: Alert) -> str:
    return f"{line_stamp(alert.at)}{alert.title}. {alert.description}".strip()


def _baseline(session: Session, scope: QueryScope) -> Mapping[Label, float] | None:
    """The mean over the same hours of earlier days, or of earlier weeks."""
    window, totals, periods = scope.window, Counter[Label](), 0
    length = window.end - window.start
    step = timedelta(days=1 if length <= timedelta(hours=25) else 7)
    for back in (n * step for n in range(1, BASELINE_PERIODS + 1)):
        query = replace(scope.query, when=TimeFilter((TimeRange(window.start - back, window.end - back),)))
        earlier = find_scope(session, query, window.end, scope.zone)
        holes = (
            [hole.span for hole in earlier.coverage.gaps if hole.reason != "not_recorded"] if earlier else []
        )
        missed = sum((span.end - span.start for span in holes), timedelta())
        if (
            earlier
            and earlier.coverage.any_analysed
            and missed <= (1 - MIN_WATCHED_SHARE) * length * len(earlier.cameras)
        ):
            totals.update(count_tracks(session, earlier).tracks)
            periods += 1
    return (
        {label: total / periods for label, total in totals.items()}
        if periods >= MIN_BASELINE_PERIODS
        else None
    )


def _counts_text(tracks: Mapping[Label, int], usual: Mapping[Label, float] | None) -> str:
    def figure(label: Label) -> str:
        counted = KIND_OF_LABEL[label].format_count(tracks.get(label, 0))
        return counted if usual is None else f"{counted} (usually {round(usual.get(label, 0)):,})"

    return ", ".join(figure(label) for label in Label if label in tracks or (usual or {}).get(label, 0) >= 1)


def _top_alerts(session: Session, scope: QueryScope) -> tuple[list[Alert], int]:
    """The gravest few, in order of time, and how many there were."""
    conditions = [
        col(AlertRow.start_at).between(scope.window.start, scope.window.end),
        col(AlertRow.state).in_(("new", "acknowledged")),
        col(AlertRow.camera_id).in_(scope.cameras),
    ]
    chosen: list[Alert] = []
    for severity in reversed(Severity):
        chosen += read_alerts(
            session, scope.zone, [*conditions, col(AlertRow.severity) == severity], MAX_ALERTS - len(chosen)
        )
    return sorted(chosen, key=lambda each: each.at), session.exec(
        select(func.count()).where(*conditions)
    ).one()


# MERGED
# A digest's opening sentence, from a capable model, if every claim in it agrees with the figures.


def _write_opening(
    inference: InferenceClient, tracks: Mapping[Label, int], usual: Mapping[Label, float] | None
) -> str | None:
    seen = ", ".join(KIND_OF_LABEL[label].format_count(count) for label, count in tracks.items())
    trend = {1: " That was busier than usual.", -1: " That was quieter than usual.", 0: ""}[
        _trend(tracks, usual)
    ]
    prompt = (
        f'The cameras saw {seen}.{trend} Say that in one short, plain sentence, as JSON: {{"sentence": …}}'
    )
    try:
        reply = inference.fill_in(prompt, _SCHEMA, 80, Priority.SCHEDULED)
        sentence = " ".join(json.loads(reply)["sentence"].split()) if reply else ""
    except (ModelError, ValueError, LookupError, TypeError, AttributeError) as error:
        log.info("A digest goes without the model's sentence: %s", error)
        return None
    return sentence if agrees_with_counts(sentence, tracks, usual) else None


def agrees_with_counts(
    sentence: str, tracks: Mapping[Label, int], usual: Mapping[Label, float] | None
) -> bool:
    """Each word must be a right count, a thing that was seen, the right trend, or one that claims nothing."""
    words, trend = split_words(sentence.replace(",", "")), _trend(tracks, usual)
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.isdecimal() or word in NUMBERS:
            is_true = following in KIND_OF_WORD and (NUMBERS.get(word) or int(word)) == _count(
                following, tracks
            )
        elif word in KIND_OF_WORD:
            is_true = _count(word, tracks) > 0
        elif word in (*_MORE, *_FEWER):
            is_true = following not in KIND_OF_WORD and trend == (1 if word in _MORE else -1)
        else:
            is_true = bool(_NEUTRAL_WORDS.fullmatch(word))
        if not is_true:
            return False
    return bool(words) and bool(re.fullmatch(r"[\w ,.:;]+", sentence))


def _count(word: str, tracks: Mapping[Label, int]) -> int:
    return sum(tracks.get(label, 0) for label in KIND_OF_WORD[word].labels)


def _trend(tracks: Mapping[Label, int], usual: Mapping[Label, float] | None) -> int:
    """Only a difference of two standard deviations is one."""
    now, before = sum(tracks.values()), sum((usual or {}).values())
    return 0 if usual is None or (now - before) ** 2 <= 4 * max(before, 1) else 1 if now > before else -1
