"""Proposing, trying, storing and changing rules."""

import logging
from datetime import timedelta

from sqlmodel import Session, col, func, select

from agent.alerts.compiling import compile_sentence
from agent.alerts.conditions import judge_event
from agent.alerts.results import Proposal, StoredRule, Trial
from agent.alerts.rule import Rule, Severity
from agent.ask.known_names import read_setting
from agent.errors import BadInput, NotFound
from agent.jobs.executor import Executor, Priority
from agent.limits import checked_text
from agent.looking.judge import Judge
from agent.schedules.book import add_schedule
from agent.site import Site
from agent.store.alert_tables import RuleRow
from agent.store.events import newest_events, older_than
from agent.store.tables import EventRow
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

MOST_RULES = 200
MOST_TRIED, MOST_JUDGED = 1000, 5


class RuleBook:
    def __init__(self, site: Site, executor: Executor) -> None:
        self._site, self._executor = site, executor

    def propose(
        self, text: str, severity: Severity | None = None, cooldown_s: float | None = None
    ) -> Proposal:
        """It stores nothing. What is given beside the sentence goes before what that says."""
        with self._site.database.read() as session:
            setting = read_setting(self._site, session, self._site.clock())
        proposal = compile_sentence(checked_text(text, "rule"), setting)
        if cooldown_s is not None and proposal.rule is None:
            raise BadInput("that is a schedule, which has no cooldown")
        made, changes = proposal.rule or proposal.schedule, {"severity": severity, "cooldown_s": cooldown_s}
        assert made
        made = made.model_validate(dict(made) | {key: to for key, to in changes.items() if to is not None})
        return proposal.model_copy(
            update={"rule" if proposal.rule else "schedule": made, "understood": [*made.spelt_out()]}
        )

    def accept(self, proposal: Proposal) -> int:
        """Returns the id of the rule or schedule. One that is there already is not added again."""
        with self._site.database.write() as session:
            if proposal.schedule:
                return add_schedule(session, proposal.text, proposal.schedule, self._site.clock())
            if proposal.rule is None:
                raise BadInput("a proposal needs a rule or a schedule")
            if same := [each for each in self._all(session) if each.rule == proposal.rule and each.enabled]:
                return same[0].id
            if session.exec(select(func.count()).select_from(RuleRow)).one() >= MOST_RULES:
                raise BadInput(f"there may be at most {MOST_RULES} rules")
            session.add(row := RuleRow(text=proposal.text, spec=proposal.rule.model_dump(mode="json")))
            session.flush()
            return row.id

    def all(self) -> list[StoredRule]:
        with self._site.database.read() as session:
            return self._all(session)

    def enable(self, rule_id: int, on: bool) -> None:
        with self._site.database.write() as session:
            _row(session, rule_id).is_enabled = on

    def remove(self, rule_id: int) -> None:
        with self._site.database.write() as session:
            session.delete(_row(session, rule_id))

    def try_out(self, rule: Rule, days: int) -> Trial:
        """On the last `days` for which there are events."""
        matched: list[int] = []
        with self._site.database.read() as session:
            newest = session.exec(select(func.max(EventRow.start_at))).one() or self._site.clock()
            conditions = [col(EventRow.start_at) >= newest - timedelta(days=days)]
            while len(matched) < MOST_TRIED and (
                page := newest_events(session, self._site.zone, *conditions, limit=500)
            ):
                matched += [event.id for event in page if rule.matching(event, rule.mode or "home")]
                conditions[1:] = [older_than(session.get_one(EventRow, page[-1].id))]
        judge, verdicts = Judge(self._executor, Priority.PERSON_WAITING), {}
        for event_id in matched[: MOST_JUDGED if rule.condition else 0]:
            try:
                verdicts[event_id] = judge_event(self._site, judge, rule, event_id)
            except (ModelError, OSError, NotFound) as error:
                log.warning("Event %d could not be checked: %s", event_id, error)
                verdicts[event_id] = None
        return Trial(days=days, event_ids=matched[:MOST_TRIED], verdicts=verdicts)

    def _all(self, session: Session) -> list[StoredRule]:
        return [
            StoredRule(id=row.id, text=row.text, enabled=row.is_enabled, rule=Rule.model_validate(row.spec))
            for row in session.exec(select(RuleRow).order_by(col(RuleRow.id)))
        ]


def _row(session: Session, rule_id: int) -> RuleRow:
    if (row := session.get(RuleRow, rule_id)) is None:
        raise NotFound(f"there is no rule {rule_id}")
    return row
