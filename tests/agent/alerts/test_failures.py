"""One rule that is damaged, that fails or that is slow must not hold up the others."""

import pytest

from agent.alerts import absence, engine, matching
from agent.errors import StoreError
from agent.query.rule import Rule
from agent.schedules.scheduler import _next_run_times
from tests.agent.alerts.test_absence import FOR_TEN_MINUTES, watch
from tests.agent.live import sql

on_sqlite = pytest.mark.only_on("sqlite")


def test_a_rule_that_fails_stores_nothing_and_is_reported(rig, agent, monkeypatch):
    bad, create_alert = agent.rules.add(Rule(severity="critical")).id, engine.create_alert
    agent.rules.add(Rule(labels=["dog"]))

    def create_then_fail(ctx, session, match, *others):
        create_alert(ctx, session, match, *others)
        if match.rule_id == bad:
            raise OverflowError("too late")

    monkeypatch.setattr(engine, "create_alert", create_then_fail)
    rig.add_event(0, "dog")
    assert (rig.advance(), [each.reasons for each in rig.alerts]) == (["Porch: dog"], [["Dog"]])
    assert [each.detail for each in rig.engine.failures.problems()] == ["The error was: too late"]
    rig.advance(600)
    assert list(rig.engine.failures.problems()) == []


@on_sqlite
def test_a_mute_that_fails_mutes_nothing(rig, agent, monkeypatch):
    agent.rules.add(Rule())
    mute = agent.rules.add(Rule(trigger="mute")).id
    monkeypatch.setattr(matching, "is_active", lambda *_: 1 / 0)
    rig.add_event(0)
    assert rig.advance() == ["Porch: person"]
    assert next(rig.engine.failures.problems()).summary.startswith(f"Rule {mute} failed")


@on_sqlite
def test_an_absence_rule_that_fails_does_not_stop_the_next(rig, agent, monkeypatch):
    bad, find_matches = agent.rules.add(FOR_TEN_MINUTES.changed(labels=["cat"])), absence.find_matches
    agent.rules.add(FOR_TEN_MINUTES)
    monkeypatch.setattr(
        absence, "find_matches", lambda s, rule, *a: 1 / 0 if rule == bad.rule else find_matches(s, rule, *a)
    )
    assert watch(rig, 0, 620) == ["Porch: no person seen for 10 min"]
    assert next(rig.engine.failures.problems()).summary.startswith(f"Rule {bad.id} failed")


@on_sqlite
def test_a_damaged_rule_or_schedule_is_skipped_and_can_be_removed(rig, agent, site):
    agent.rules.add(Rule())
    for table in ("rules", "schedules"):
        sql(site, f"""UPDATE {table} SET spec = '{{"labels": 7}}' WHERE id = 1""")
    rig.add_event(0)
    assert (rig.advance(), [*_next_run_times(agent._ctx)]) == (["Porch: person"], [2, 3, 4, 5])
    for kind, service in (("rule", agent.rules), ("schedule", agent.schedules)):
        with pytest.raises(StoreError, match=f"gatepost {kind} remove 1"):
            agent.rules.problems()
        service.remove(1)
    assert agent.rules.problems() == []


@on_sqlite
def test_a_batch_that_ends_early_loses_no_event(rig, agent, monkeypatch):
    agent.rules.add(Rule())
    with monkeypatch.context() as patch:
        patch.setattr(rig.engine, "evaluate_pending", lambda: None)
        for n in range(3):
            rig.add_event(200 * n)
    monkeypatch.setattr(engine, "MAX_BATCH_S", 0)
    rig.engine.evaluate_pending()
    assert len(rig.alerts) == 3
