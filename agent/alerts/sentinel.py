"""Applies the rules to the events that have arrived. It never waits for a model."""

from datetime import timedelta

from sqlmodel import Session, col, delete, select
from sqlmodel.sql.expression import SelectOfScalar

from agent.alerts.conditions import settle
from agent.alerts.preferences import read_preferences
from agent.alerts.raising import raise_alert
from agent.alerts.rule import Rule
from agent.site import Site
from agent.store.alert_tables import ArrivalRow, CaseRow, RuleRow
from agent.store.events import newest_events
from agent.store.tables import EventRow

PATIENCE = timedelta(seconds=30)
"""After an event's end, for the model's answer."""
STILL_NEWS = timedelta(minutes=15)
"""A file that a camera uploads this soon is no history."""
AT_ONCE = 50


class Sentinel:
    def __init__(self, site: Site) -> None:
        self._site = site

    def judge_arrivals(self) -> None:
        while self._has(select(ArrivalRow.id)):
            with self._site.database.write() as session:
                ids = session.exec(
                    select(ArrivalRow.event_id).order_by(col(ArrivalRow.id)).limit(AT_ONCE)
                ).all()
                for event_id in dict.fromkeys(ids):
                    self._judge(session, session.get_one(EventRow, event_id))
                session.exec(delete(ArrivalRow).where(col(ArrivalRow.event_id).in_(ids)))

    def end_waiting(self) -> None:
        """A model that is slow, stuck or gone silences nothing."""
        is_late = (CaseRow.state == "checking", col(CaseRow.deadline_at) <= self._site.clock())
        if self._has(select(CaseRow.id).where(*is_late)):
            with self._site.database.write() as session:
                for case in session.exec(select(CaseRow).where(*is_late).order_by(col(CaseRow.id))).all():
                    settle(self._site, session, case, None)

    def _judge(self, session: Session, row: EventRow) -> None:
        site, now = self._site, self._site.clock()
        [event] = newest_events(session, site.zone, col(EventRow.id) == row.id)
        is_history = row.recording_id is not None and not self._is_fresh_upload(event.camera, row)
        mode = "home" if is_history else read_preferences(session).mode
        cases = {
            case.rule_id: case for case in session.exec(select(CaseRow).where(CaseRow.event_id == row.id))
        }
        for rule_id, rule in enabled_rules(session).items():
            if (case := cases.get(rule_id)) is None:
                if not rule.matching(event, mode):
                    continue
                case = CaseRow(
                    event_id=row.id,
                    rule_id=rule_id,
                    start_at=row.start_at,
                    state="checking",
                    is_history=is_history,
                )
                session.add(case)
            if not rule.condition and case.state != "cooled":
                raise_alert(site, session, case, "tracked")
            elif case.state == "checking" and not case.is_history:
                # While it goes on, the checker lifts this each time that it catches up.
                case.deadline_at = (
                    (case.deadline_at or now + 2 * PATIENCE) if row.is_ongoing else now + PATIENCE
                )

    def _is_fresh_upload(self, camera: str, event: EventRow) -> bool:
        config = self._site.config(camera)
        return bool(config and config.is_folder and self._site.clock() - event.end_at < STILL_NEWS)

    def _has(self, query: SelectOfScalar[int]) -> bool:
        with self._site.database.read() as session:
            return session.exec(query.limit(1)).first() is not None


def enabled_rules(session: Session) -> dict[int, Rule]:
    """The gravest first, so that one message does for all."""
    rows = session.exec(select(RuleRow).where(col(RuleRow.is_enabled)).order_by(col(RuleRow.id)))
    rules = [(row.id, Rule.model_validate(row.spec)) for row in rows]
    return dict(sorted(rules, key=lambda pair: -pair[1].severity.rank))
