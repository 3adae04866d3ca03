"""The digest: a summary of the counts, alerts and gaps of a day or a week."""

import json
import logging
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timedelta

from sqlmodel import Session, col, false, func, select

from agent.alerts.schemas import Alert
from agent.alerts.service import read_alerts
from agent.ask.counts import TrackCounts, count_tracks
from agent.ask.gaps import describe_gaps
from agent.ask.scope import QueryScope, find_scope, rescope
from agent.ask.wording import format_span
from agent.context import AppContext
from agent.db.alert_tables import AlertRow, RuleMatchRow
from agent.db.filters import Conditions
from agent.inference.requests import GenerateJson, InferenceClient, Priority
from agent.known_names import load_parse_context
from agent.language.times import read_number, read_period
from agent.language.vocabulary import EVENTS, KIND_OF_LABEL, KIND_OF_WORD, split_words
from agent.notifications.outbox import Notification
from agent.query.calendar import DAY, Period, TimeError
from agent.query.describe import describe_filter
from agent.query.filter import Filter
from agent.query.question import Question
from agent.query.reading import ParseContext
from agent.query.rule import Schedule, Severity
from agent.schedules.jobs import RunResult
from agent.times import Span, total_seconds
from camera.types import Label
from common.text import format_count, format_weekday_time
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

MAX_ALERTS, MAX_IMAGES = 5, 3
MAX_PERIOD = 180 * DAY
"""How far back a period that has no start reaches."""
BASELINE_PERIODS, MIN_BASELINE_PERIODS = 7, 2
MIN_WATCHED_SHARE = 0.9
"""The share of an earlier period that must have been watched for it to count in the baseline."""

_SCHEMA = {
    "type": "object",
    "properties": {"sentence": {"type": "string", "maxLength": 160}},
    "required": ["sentence"],
}
_NEUTRAL_WORDS = re.compile(
    "a|an|and|the|was|were|it|there|with|by|came|come|seen|saw|passed|visited|spotted|recorded|detected|cameras?|"
    "in|all|total|than|usual|normal|as|plus|your|our|day|period|time|activity|overall|had|we|which|is|of"
)
_TREND_SENTENCES = {1: " That was busier than usual.", -1: " That was quieter than usual.", 0: ""}
_MORE, _FEWER = ("busy", "busier", "more"), ("quiet", "quieter", "fewer", "less")


def make_digest(ctx: AppContext, inference: InferenceClient, title: str, schedule: Schedule) -> RunResult:
    now = ctx.clock()
    with ctx.database.read() as session:
        context = load_parse_context(ctx, session, now)
        try:
            question = _question(schedule, context)
        except TimeError as error:
            return RunResult(str(error), has_failed=True)
        try:
            scope = find_scope(session, question, context)
        except TimeError as error:  # Such as a digest of the time away, when the owner was at home.
            return RunResult(f"Nothing was sent. {error}")
        if scope is None:
            return RunResult("There is no camera to report on.")
        found, baseline = _count_selected(session, scope), _baseline(session, scope)
    lines = [f"From {format_span(scope.window, ctx.zone).removeprefix('from ')}."]
    parts = describe_filter(question.changed(periods=(), cameras=(), except_cameras=()), ctx.zone)
    lines += [f"{'. '.join(map(str, parts))}."] if parts else []
    if not (scope.coverage.any_analysed or found.tracks):
        lines.append("Nothing was watched, so I cannot say what happened.")
    elif not found.num_events:
        qualifier = " in what was watched" if scope.unwatched else ""
        lines.append(f"It was quiet{qualifier}: nothing {'matched' if parts else 'moved'}.")
    else:
        lines += filter(None, [_write_opening(inference, found.tracks, baseline)])
        lines.append(f"{EVENTS.format_count(found.num_events)}: {_counts_text(found.tracks, baseline)}.")
    # Alerts are read last, because an event may have been deleted while the model was writing.
    with ctx.database.read() as session:
        alerts, num_alerts = _top_alerts(session, scope)
    if alerts:
        heading = format_count(num_alerts, "alert")
        lines.append(f"{heading}, of which:" if num_alerts > len(alerts) else f"{heading}:")
        lines += map(alert_line, alerts)
    lines += describe_gaps(scope.coverage.gaps, ctx.zone)
    event_ids = [*(each.event_ids[0] for each in alerts if each.event_ids), *reversed(found.cited)]
    body, event_ids = "\n".join(lines), list(dict.fromkeys(event_ids))[:MAX_IMAGES]
    notification = Notification(
        title, body, Severity.INFO, event_ids, is_digest=True, destinations=schedule.destinations
    )
    return RunResult(body, notifications=[notification])


def _question(schedule: Schedule, context: ParseContext) -> Question:
    """Returns the digest's filter over its period. Its `weekdays` only say when it is sent."""
    now = context.now
    spans = read_period(schedule.period, context).spans(Span(now - MAX_PERIOD, now), now, context.calendar)
    if not spans:
        raise TimeError(f"“{schedule.period}” has not begun when the digest is sent.")
    periods = [Period(start=span.start, end=span.end) for span in spans]
    return Question().changed(**dict(schedule.as_filter()) | {"weekdays": (), "periods": periods})


def _count_selected(session: Session, scope: QueryScope) -> TrackCounts:
    counts, labels = count_tracks(session, scope), scope.filter.labels
    return replace(counts, tracks={key: n for key, n in counts.tracks.items() if not labels or key in labels})


def line_stamp(at: datetime) -> str:
    """Returns the start of an alert's line. Deleting an event finds its line in stored digests by this."""
    return f"{format_weekday_time(at)} "


def alert_line(alert: Alert) -> str:
    return f"{line_stamp(alert.at)}{alert.title}. {alert.description}".strip()


def _baseline(session: Session, scope: QueryScope) -> Mapping[Label, float] | None:
    """Returns the mean counts over the same hours of earlier days or weeks, if enough were watched."""
    window, totals, periods = scope.window, Counter[Label](), 0
    length = window.end - window.start
    step = timedelta(days=1 if length <= timedelta(hours=25) else 7)
    for back in (n * step for n in range(1, BASELINE_PERIODS + 1)):
        spans = [Span(span.start - back, span.end - back) for span in scope.spans]
        earlier = rescope(session, scope, spans, set(scope.cameras))
        if not earlier.coverage.any_analysed:
            continue
        missed_s = total_seconds([gap.span for gap in earlier.unwatched])
        if missed_s <= (1 - MIN_WATCHED_SHARE) * total_seconds(spans) * len(earlier.cameras):
            totals.update(_count_selected(session, earlier).tracks)
            periods += 1
    if periods < MIN_BASELINE_PERIODS:
        return None
    return {label: total / periods for label, total in totals.items()}


def _counts_text(tracks: Mapping[Label, int], baseline: Mapping[Label, float] | None) -> str:
    def figure(label: Label) -> str:
        counted = KIND_OF_LABEL[label].format_count(tracks.get(label, 0))
        return counted if baseline is None else f"{counted} (usually {round(baseline.get(label, 0)):,})"

    return ", ".join(
        figure(label) for label in Label if label in tracks or (baseline or {}).get(label, 0) >= 1
    )


def _top_alerts(session: Session, scope: QueryScope) -> tuple[list[Alert], int]:
    """Returns the most severe few alerts in time order, and the total number of alerts."""
    conditions: Conditions = [
        col(AlertRow.start_at).between(scope.window.start, scope.window.end),
        col(AlertRow.state).in_(("new", "acknowledged")),
    ]
    question, on_cameras = scope.question, col(AlertRow.camera_id).in_(scope.cameras)
    if question.as_filter().changed(periods=(), cameras=(), except_cameras=()) == Filter():
        is_of_all = col(AlertRow.kind) == "absence" if scope.filter.camera_ids == () else false()
        conditions.append(on_cameras | is_of_all)  # An absence on several cameras has none of its own.
    else:
        events = select(scope.filter.matches().subquery().c.event_id)
        matched = select(RuleMatchRow.alert_id).where(col(RuleMatchRow.event_id).in_(events))
        conditions.append(col(AlertRow.event_id).in_(events) | col(AlertRow.id).in_(matched))
    chosen: list[Alert] = []
    for severity in reversed(Severity):
        chosen += read_alerts(
            session, scope.zone, [*conditions, col(AlertRow.severity) == severity], MAX_ALERTS - len(chosen)
        )
    total = session.exec(select(func.count()).where(*conditions)).one()
    return sorted(chosen, key=lambda each: each.at), total


def _write_opening(
    inference: InferenceClient, tracks: Mapping[Label, int], baseline: Mapping[Label, float] | None
) -> str | None:
    """Has the model write an opening sentence, which is used only if it agrees with the counts."""
    seen = ", ".join(KIND_OF_LABEL[label].format_count(count) for label, count in tracks.items())
    trend = _TREND_SENTENCES[_trend(tracks, baseline)]
    prompt = (
        f'The cameras saw {seen}.{trend} Say that in one short, plain sentence, as JSON: {{"sentence": …}}'
    )
    try:
        reply = inference.submit(GenerateJson(prompt, _SCHEMA, 80, priority=Priority.SCHEDULED))
        sentence = " ".join(json.loads(reply)["sentence"].split()) if reply else ""
    except (ModelError, ValueError, LookupError, TypeError, AttributeError) as error:
        log.info("Sending a digest without the model's sentence: %s", error)
        return None
    return sentence if agrees_with_counts(sentence, tracks, baseline) else None


def agrees_with_counts(
    sentence: str, tracks: Mapping[Label, int], baseline: Mapping[Label, float] | None
) -> bool:
    """Whether each word is a correct count, an object that was seen, the correct trend, or neutral."""
    words, trend = split_words(sentence.replace(",", "")), _trend(tracks, baseline)
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word not in ("a", "an") and (number := read_number([word], 0)):
            is_true = following in KIND_OF_WORD and number[0] == _count(following, tracks)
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


def _trend(tracks: Mapping[Label, int], baseline: Mapping[Label, float] | None) -> int:
    """Returns 1 or -1 if the total is over two standard deviations above or below the baseline, or else 0."""
    now, before = sum(tracks.values()), sum((baseline or {}).values())
    if baseline is None or (now - before) ** 2 <= 4 * max(before, 1):
        return 0
    return 1 if now > before else -1
