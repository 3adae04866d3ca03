"""Tries a rule on past events, without saving it."""

import logging
from datetime import datetime, timedelta

from sqlmodel import Session, col, func, select

from agent.alerts.absence import find_absences, report_absence, sighting_window, watched_cameras
from agent.alerts.engine import verify_event
from agent.alerts.matching import TICK, find_matches, select_in
from agent.alerts.schemas import Absence, RuleTestResult
from agent.context import AppContext
from agent.db.tables import EventRow, TrackRow
from agent.errors import NotFound
from agent.inference.requests import InferenceClient, Priority
from agent.query.calendar import DAY, MAX_DAYS
from agent.query.rule import Rule
from agent.status import footage_span
from agent.times import Span
from agent.vision.vqa import YesNoScorer
from common.text import as_sentence
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

MAX_MATCHES, MAX_VERDICTS, MAX_ABSENCES = 1000, 5, 100
_MAX_WINDOW = (MAX_DAYS - 31) * DAY
"""A calendar works out the hours of only so many days at a time."""
_SEARCH_STEP = 45 * DAY
"""Even a rule with the most weekly times has few enough spans in this long for one statement."""


def try_rule(
    ctx: AppContext, inference: InferenceClient, rule: Rule, days: int, now: datetime | None
) -> RuleTestResult:
    """Tries a rule on the `days` days that end with the newest event or footage, up to `now`."""
    rule = rule.changed(starts=None, expires=None, mode=None)
    matched, absences = list[int](), list[Absence]()
    with ctx.database.read() as session:
        if rule.trigger == "absence":
            absences = _absences(ctx, session, rule, days, now or ctx.clock())
        elif rule.trigger != "camera":
            matched = _matching_events(ctx, session, rule, days, now)
    scorer, verdicts, unchecked = YesNoScorer(inference, Priority.INTERACTIVE), {}, {}
    for event_id in matched[: MAX_VERDICTS if rule.condition else 0]:
        try:
            verdicts[event_id] = verify_event(ctx, scorer, rule, event_id)
        except ModelError as error:
            log.warning("Event %d could not be checked: %s", event_id, error)
            unchecked[event_id] = as_sentence(f"The model gave no answer: {error}")
        except (OSError, NotFound) as error:
            log.warning("Event %d could not be checked: %s", event_id, error)
            unchecked[event_id] = "The model was not asked, because the event's pictures are missing."
        verdicts.setdefault(event_id, None)
    return RuleTestResult(
        days=days, event_ids=matched, verdicts=verdicts, unchecked=unchecked, absences=absences
    )


def _matching_events(
    ctx: AppContext, session: Session, rule: Rule, days: int, now: datetime | None
) -> list[int]:
    """Returns the newest matching events."""
    is_past = [col(EventRow.start_at) <= now] if now else []
    edges = select(func.min(EventRow.start_at), func.max(EventRow.start_at), func.max(EventRow.end_at))
    oldest, newest, end = session.exec(edges.where(*is_past)).one()
    if newest is None:
        return []
    first, end = max(oldest, newest - timedelta(days=days)), min(end, now or end) + TICK
    matched: dict[int, None] = {}
    while end > first and len(matched) < MAX_MATCHES:
        window = Span(max(first, end - _SEARCH_STEP), end)
        tracks = select(TrackRow.event_id).where(*select_in(session, rule, window, ctx.calendar).tracks())
        events = select(EventRow.id).where(col(EventRow.id).in_(tracks))
        events = events.order_by(col(EventRow.start_at).desc(), col(EventRow.id).desc())
        matched |= dict.fromkeys(session.exec(events.limit(MAX_MATCHES)))
        end = window.start
    return list(matched)[:MAX_MATCHES]


def _absences(ctx: AppContext, session: Session, rule: Rule, days: int, now: datetime) -> list[Absence]:
    """Returns the alerts that the rule would have made, if it had been saved when the trial's days began."""
    if (footage := footage_span(session, watched_cameras(ctx, session, rule), now)) is None:
        return []
    window = Span(max(footage.start, now - min(timedelta(days=days), _MAX_WINDOW)), now)
    if window.start >= window.end:
        return []
    seen = find_matches(session, rule, sighting_window(rule, window), ctx.calendar)
    found = list(find_absences(rule, window, seen, (), ctx.calendar))[-MAX_ABSENCES:]
    return [report_absence(ctx, session, rule, counted, now).absence for counted in reversed(found)]
