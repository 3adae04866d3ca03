"""Periodic checks that are built from fields, and digests with a filter."""

import json
from dataclasses import replace

import pytest

from agent.ask.live import LiveVision
from agent.query.rule import Rule, Schedule
from agent.vision.scene import Scene, SceneObject
from camera.types import Box, Label
from tests.agent.alerts.rig import YARD, AlertRig
from tests.agent.fakes import START, jpeg
from tests.agent.live import at, sql
from tests.camera.scenes import ColourDetector
from tests.support.webhook_server import WebhookServer

pytestmark = pytest.mark.only_on("sqlite")
IS_RED = Schedule(job="check", every_s=120, question="Is it red?", held_s=0)


class CheckRig(AlertRig):
    runs = 0

    def check(self, key, porch, yard="blue"):
        """Runs a check two minutes later, if it is due. Returns the titles that it sent."""
        self.showing.update(Porch=jpeg(porch), Yard=jpeg(yard))
        self.runs, before = self.runs + 1, len(self.receiver.titles)
        self.run(120 * self.runs - 4, 120 * self.runs)
        self.run(120 * self.runs - 4, 120 * self.runs, camera=YARD)
        self.agent.schedules.run_if_due(key)
        return self.advance(0)[before:]


@pytest.fixture
def checks(site, receiver):
    showing = {}
    site.live_vision, site.now = LiveVision(lambda: ColourDetector({}), showing.get), START
    with site.open() as agent:
        rig = CheckRig(site, agent, receiver)
        rig.showing = showing
        yield rig


def test_a_check_with_no_camera_looks_at_each_and_remembers_each(checks):
    key = checks.agent.rules.add(IS_RED).id
    assert checks.check(key, "red") == ["Porch: Is it red? Yes"]
    assert checks.check(key, "red", "red") == ["Yard: Is it red? Yes"]
    checks.agent.rules.replace("schedule", key, IS_RED.changed(severity="info"))
    assert checks.check(key, "blue", "red") == ["Porch: Is it red? No"]


def test_the_state_that_format_5_stored_carries_over(checks, site):
    key = checks.agent.rules.add(IS_RED.changed(cameras=["Porch"])).id
    old = {"answer": True, "since": START.isoformat(), "told": True, "blind_runs": 0}
    sql(site, f"UPDATE schedules SET memory = '{json.dumps(old)}' WHERE id = {key}")
    assert (checks.check(key, "red"), checks.check(key, "blue")) == ([], ["Porch: Is it red? No"])


def test_a_negated_check_alerts_on_a_no(checks):
    key = checks.agent.rules.add(IS_RED.changed(negate_condition=True)).id
    assert checks.check(key, "red") == ["Yard: Is the answer to “Is it red?” no? Yes"]


def test_a_check_counts_its_objects(checks, monkeypatch):
    person, in_view = SceneObject(Box(0, 0, 0.1, 1), Label.PERSON, is_sure=True, is_new=True), []
    monkeypatch.setattr(Scene, "objects", in_view, raising=False)
    form = Schedule(job="check", every_s=120, held_s=0, labels=["person"], min_count=2, cameras=["Porch"])
    key, sent = checks.agent.rules.add(form).id, []
    for n in range(2):
        in_view.append(replace(person, box=Box(n / 2, 0, n / 2 + 0.1, 1)))
        sent.append(checks.check(key, "blue"))
    assert sent == [[], ["Porch: Is the person count at least 2? Yes"]]


def test_a_muted_check_is_listed_once_and_sent_when_the_mute_ends(checks):
    key = checks.agent.rules.add(IS_RED).id
    checks.agent.rules.add(Rule(trigger="mute", cameras=["Porch"], expires=at(300)))
    checks.agent.rules.add(Rule(trigger="mute", labels=["car"]))
    assert [checks.check(key, "red") for _ in range(3)] == [[], [], ["Porch: Is it red? Yes"]]
    assert [each.state for each in checks.alerts] == ["muted", "new"]


def test_a_check_runs_from_its_start_and_a_run_that_was_due_outlives_the_expiry(checks):
    key = checks.agent.rules.add(IS_RED.changed(starts=at(200), expires=at(230))).id
    assert (checks.check(key, "red"), checks.agent.schedules.all()[-1].status) == ([], "waiting")
    assert (checks.check(key, "red"), checks.check(key, "blue")) == (["Porch: Is it red? Yes"], [])
    stored = checks.agent.schedules.all()[-1]
    assert (stored.status, stored.next_run) == ("expired", None)


def test_a_digest_applies_its_filter_and_its_destinations(rig, agent):
    agent.rules.add(Rule())
    for start_s, label, camera in (
        (0, "dog", YARD),
        (200, "cat", None),
        (400, "dog", None),
        (4000, "dog", None),
    ):
        rig.add_event(start_s, label, **({"camera": camera} if camera else {}))
    num_alerts = len(rig.advance())
    with WebhookServer() as chosen:
        key = agent.destinations.add(chosen.url, digests=False).id
        fields = {"except_labels": ["cat"], "except_cameras": ["Yard"], "hours": ["08:00", "09:00"]}
        agent.schedules.run_now(
            agent.rules.add(Schedule(job="digest", weekdays=[4], destinations=[key], **fields)).id
        )
        assert len(rig.advance()) == num_alerts
        [digest] = chosen.messages
    assert "1 event: 1 dog.\n1 alert:\nMon 08:06 Porch: dog" in digest.body
