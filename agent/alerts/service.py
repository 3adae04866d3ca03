"""Stores and changes rules, and lists and marks alerts."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta, tzinfo

from sqlalchemy import ColumnElement
from sqlmodel import Session, col, func, select, update

from agent.alerts.create import TrackAppearance, is_confident_person
from agent.alerts.engine import verify_event
from agent.alerts.schemas import Alert, AlertMark, AlertState, RuleTestResult, StoredRule
from agent.context import AppContext
from agent.db.alert_tables import AlertRow, RuleMatchRow, RuleRow, ScheduleRow
from agent.db.cameras import camera_names, require_camera
from agent.db.events import newest_events, older_than
from agent.db.tables import EventRow
from agent.errors import BadInput, NotFound
from agent.inference.requests import InferenceClient, Priority
from agent.language.rule import Rule, RuleProposal, Schedule
from agent.language.rule_parser import parse_rule
from agent.notifications.outbox import change_preferences, read_preferences
from agent.notifications.schemas import Preferences
from agent.query.rule import Severity
from agent.search.service import load_parse_context
from agent.validation import validate_text
from agent.vision.vqa import YesNoScorer
from camera.names import fold
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

MAX_SCHEDULES = 100
MAX_RULES = 200
MAX_TEST_MATCHES, MAX_TEST_VERDICTS = 1000, 5


class RuleService:
    """Parses, stores, changes and tests rules."""

    def __init__(
        self, ctx: AppContext, inference: InferenceClient, on_schedule_added: Callable[[], None]
    ) -> None:
        self._ctx, self._inference, self._on_schedule_added = ctx, inference, on_schedule_added

    def propose(
        self, text: str, severity: Severity | None = None, cooldown_s: float | None = None
    ) -> RuleProposal:
        """Parses a sentence without storing it. `severity` and `cooldown_s` override what it says."""
        with self._ctx.database.read() as session:
            parse_context = load_parse_context(self._ctx, session, self._ctx.clock())
        proposal = parse_rule(validate_text(text, "rule"), parse_context)
        if cooldown_s is not None and proposal.rule is None:
            raise BadInput("that is a schedule, which has no cooldown")
        parsed = proposal.rule or proposal.schedule
        assert parsed
        overrides = {"severity": severity, "cooldown_s": cooldown_s}
        parsed = parsed.model_validate(dict(parsed) | {k: v for k, v in overrides.items() if v is not None})
        field = "rule" if proposal.rule else "schedule"
        return proposal.model_copy(update={field: parsed, "understood": list(parsed.describe())})

    def accept(self, proposal: RuleProposal) -> int:
        """Stores a rule or a schedule, and returns its id. An enabled duplicate is not added again."""
        if proposal.schedule:
            with self._ctx.database.write() as session:
                schedule_id = _add_schedule(session, proposal.text, proposal.schedule, self._ctx.clock())
            self._on_schedule_added()
            return schedule_id
        if proposal.rule is None:
            raise BadInput("a proposal needs a rule or a schedule")
        with self._ctx.database.write() as session:
            rules = _read_rules(session)
            if same := [each for each in rules if each.rule == proposal.rule and each.enabled]:
                return same[0].id
            if len(rules) >= MAX_RULES:
                raise BadInput(f"there may be at most {MAX_RULES} rules")
            session.add(row := RuleRow(text=proposal.text, spec=proposal.rule.model_dump(mode="json")))
            session.flush()
            return row.id

    def all(self) -> list[StoredRule]:
        with self._ctx.database.read() as session:
            return _read_rules(session)

    def enable(self, rule_id: int, on: bool) -> None:
        with self._ctx.database.write() as session:
            _rule_row(session, rule_id).is_enabled = on

    def remove(self, rule_id: int) -> None:
        with self._ctx.database.write() as session:
            session.delete(_rule_row(session, rule_id))

    def test(self, rule: Rule, days: int) -> RuleTestResult:
        """Tests a rule against the `days` days that end with the newest event."""
        matched: list[int] = []
        with self._ctx.database.read() as session:
            newest = session.exec(select(func.max(EventRow.start_at))).one() or self._ctx.clock()
            conditions = [col(EventRow.start_at) >= newest - timedelta(days=days)]
            while len(matched) < MAX_TEST_MATCHES and (
                page := newest_events(session, self._ctx.zone, *conditions, limit=500)
            ):
                matched += [event.id for event in page if rule.matching(event, rule.mode or "home")]
                conditions[1:] = [older_than(session.get_one(EventRow, page[-1].id))]
        scorer, verdicts = YesNoScorer(self._inference, Priority.INTERACTIVE), {}
        for event_id in matched[: MAX_TEST_VERDICTS if rule.condition else 0]:
            try:
                verdicts[event_id] = verify_event(self._ctx, scorer, rule, event_id)
            except (ModelError, OSError, NotFound) as error:
                log.warning("Event %d could not be checked: %s", event_id, error)
                verdicts[event_id] = None
        return RuleTestResult(days=days, event_ids=matched[:MAX_TEST_MATCHES], verdicts=verdicts)


def _read_rules(session: Session) -> list[StoredRule]:
    return [
        StoredRule(id=row.id, text=row.text, enabled=row.is_enabled, rule=Rule.model_validate(row.spec))
        for row in session.exec(select(RuleRow).order_by(col(RuleRow.id)))
    ]


def _rule_row(session: Session, rule_id: int) -> RuleRow:
    if (row := session.get(RuleRow, rule_id)) is None:
        raise NotFound(f"there is no rule {rule_id}")
    return row


def _add_schedule(session: Session, text: str, schedule: Schedule, now: datetime) -> int:
    rows = session.exec(select(ScheduleRow).order_by(col(ScheduleRow.id))).all()
    if same := [row for row in rows if row.is_enabled and Schedule.model_validate(row.spec) == schedule]:
        return same[0].id
    if len(rows) >= MAX_SCHEDULES:
        raise BadInput(f"there may be at most {MAX_SCHEDULES} schedules")
    session.add(row := ScheduleRow(text=text, spec=schedule.model_dump(mode="json"), done_until=now))
    session.flush()
    return row.id


class AlertService:
    """Lists and marks alerts, and holds the notification preferences."""

    def __init__(self, ctx: AppContext) -> None:
        self._ctx = ctx

    def all(self, *, state: AlertState | None = None, limit: int = 50) -> list[Alert]:
        """Returns alerts, newest first."""
        conditions = [col(AlertRow.state) == state] if state else []
        with self._ctx.database.read() as session:
            return read_alerts(session, self._ctx.zone, conditions, limit)

    def mark(self, ids: Sequence[int], state: AlertMark) -> list[Alert]:
        """Sets the state of alerts. Removing a "wrong" mark makes the alerts that it quieted new again."""
        with self._ctx.database.write() as session:
            for alert_id in ids:
                if (alert := session.get(AlertRow, alert_id)) is None:
                    raise NotFound(f"there is no alert {alert_id}")
                alert.state, alert.quieted_by = state, None
                appearance = TrackAppearance.model_validate(alert.look) if alert.look else None
                if state == "wrong" and appearance and not is_confident_person(appearance):
                    alert.has_person = False  # A real person who joins the event still gets a message.
            if state != "wrong":
                quieted = update(AlertRow).where(col(AlertRow.quieted_by).in_(ids))
                session.exec(quieted.values(state="new", quieted_by=None))
            return read_alerts(session, self._ctx.zone, [col(AlertRow.id).in_(ids)], len(ids))

    def preferences(self) -> Preferences:
        with self._ctx.database.read() as session:
            return read_preferences(session)

    def update_preferences(self, **changes: object) -> Preferences:
        with self._ctx.database.write() as session:
            return change_preferences(session, **changes)

    def set_neighbours(self, first: str, second: str, on: bool) -> Preferences:
        """Sets whether one visit can continue from one of these cameras to the other."""
        with self._ctx.database.write() as session:
            pair = [
                (self._ctx.camera_config(name) or require_camera(session, name)).name
                for name in (first, second)
            ]
            if len(folded := set(map(fold, pair))) < 2:
                raise BadInput("a camera cannot be its own neighbour")
            others = [each for each in read_preferences(session).neighbours if set(map(fold, each)) != folded]
            return change_preferences(session, neighbours=[*others, tuple(pair)] if on else others)


def read_alerts(
    session: Session, zone: tzinfo, conditions: Sequence[ColumnElement[bool]], limit: int
) -> list[Alert]:
    """Returns the alerts that meet the conditions, newest first."""
    chosen = select(AlertRow, EventRow.description).outerjoin(EventRow).where(*conditions)
    rows = session.exec(
        chosen.order_by(col(AlertRow.start_at).desc(), col(AlertRow.id).desc()).limit(limit)
    ).all()
    matches = select(RuleMatchRow.alert_id, RuleMatchRow.event_id).where(
        col(RuleMatchRow.alert_id).in_(row.id for row, _ in rows)
    )
    events, names = defaultdict[int | None, set[int]](set), camera_names(session)
    for alert_id, event_id in session.exec(matches):
        events[alert_id].add(event_id)
    return [
        Alert.model_validate(
            row.model_dump(
                include={"id", "kind", "title", "reasons", "severity", "certainty", "state", "quieted_by"}
            )
            | {
                "camera": names.get(row.camera_id or 0),
                "at": row.start_at.astimezone(zone),
                "description": description or "",
                "history": row.is_history,
                "event_ids": sorted(events[row.id] | {row.event_id or 0} - {0}),
            }
        )
        for row, description in rows
    ]
