"""From an event to a message. It is Monday 08:00, and the fake model is sure of red and unsure of green."""

from datetime import UTC, time, timedelta

import pytest

from agent.alerts.matching import is_active
from agent.inference.requests import NoWorkerAvailable
from agent.query.calendar import Calendar
from agent.query.rule import Rule
from camera.config import CameraRegistry
from camera.layout import Area, Layout, Line
from camera.types import Box, EventReport, LineCrossing, Snapshot, ZoneVisit
from tests.agent.alerts.rig import EDGE, FAR_EDGE, MIDDLE, YARD
from tests.agent.fakes import START, jpeg, make_event
from tests.agent.live import PORCH, T0, at

ANYONE, IN_RED = "tell me if anyone comes", "tell me if someone is wearing red"
NIGHT_S = 16 * 3600


def test_the_default_rules_alert_on_a_person_at_night_or_while_away(rig):
    rig.add_event(0)
    rig.add_event(NIGHT_S, "cat")
    assert rig.advance() == []
    rig.add_event(NIGHT_S + 100)
    rig.agent.alerts.update_preferences(mode="away")
    rig.add_event(NIGHT_S + 8 * 3600)
    assert rig.advance() == ["Porch: person"] * 2
    assert [(each.reasons, each.severity) for each in rig.alerts] == [
        (["A person at night"], "warning"),
        (["A person while away"], "critical"),
    ]


def test_a_message_has_an_image_a_description_and_a_link_without_a_model(rig, site):
    for text in (ANYONE, "tell me if anything moves"):
        rig.add_rule(text)
    rig.add_event(0, frames=["red"], final=False)
    assert (rig.advance(1.9), len(rig.advance(0.1))) == ([], 1)
    rig.add_event(0, frames=["red", "blue"])
    rig.advance()
    [message], [alert] = rig.receiver.messages, rig.alerts
    assert message.body.splitlines() == [
        "A person was moving from left to right.",
        f"Mon 08:00:00. Rule: {ANYONE}",
        "http://127.0.0.1:8420/events/1",
    ]
    assert (message.pictures, len(alert.reasons), site.models.calls) == ([jpeg("red")], 2, [])


def test_zones_lines_dwell_and_cooldown(rig, site):
    zone, line = (
        Area(name="steps", corners=((0, 0), (1, 0), (1, 1))),
        Line(name="kerb", start=(0, 0), end=(1, 1)),
    )
    CameraRegistry(site.data).put(PORCH.model_copy(update={"layout": Layout(zones=(zone,), lines=(line,))}))
    rig.add_rule("tell me if anyone is on the steps for 5 seconds")
    rig.add_rule("tell me when a car comes in over the kerb, at most once every 5 minutes")
    for start_s, stay_s in ((0, 4), (100, 6)):
        rig.add_event(start_s, stays=(ZoneVisit("steps", T0 + start_s, T0 + start_s + stay_s),))
    for start_s, way in ((200, "out"), (300, "in"), (500, "in"), (700, "in")):
        rig.add_event(start_s, "car", crossings=(LineCrossing("kerb", T0 + start_s + 1, way),))
    assert [each.at for each in rig.alerts] == [at(100), at(300), at(700)]


def test_hours_past_midnight_belong_to_the_day_before():
    rule = Rule(hours=(time(23), time(6)), weekdays=[0])
    inside = [
        is_active(rule, START + timedelta(hours=h), "home", Calendar(UTC)) for h in (-5, 14, 15, 21, 22, 39)
    ]
    assert inside == [False, False, True, True, False, False]


def test_a_visit_is_one_alert_across_neighbours_and_a_lost_track_but_another_visitor_is_not(rig):
    rig.add_rule(ANYONE)
    rig.add_event(0, crop="red")
    rig.agent.alerts.set_neighbours("porch", "yard", True)
    rig.add_event(15, crop="red", camera=YARD, boxes=(EDGE, MIDDLE))
    rig.add_event(40, crop="red", camera=YARD, boxes=(MIDDLE, FAR_EDGE))
    rig.add_event(55, crop="blue")
    rig.add_event(70, crop="blue", boxes=(FAR_EDGE, EDGE))
    rig.add_event(300, crop="blue", camera=YARD)
    assert [each.event_ids for each in rig.alerts] == [[1, 2, 3], [4], [5], [6]]
    assert len(rig.advance()) == 4


def test_a_condition_needs_two_frames_and_is_verified_while_the_event_is_ongoing(rig):
    rig.add_rule(IN_RED)
    rig.add_event(0, frames=["grey", "grey", "grey", "red"], final=False)
    rig.verify()
    assert rig.advance(600) == []
    rig.add_event(0, frames=["grey", "grey", "grey", "red", "red"], final=False)
    rig.verify()
    assert (rig.advance(), rig.alerts[0].certainty) == (["Porch: a person wearing red"], "confirmed")


@pytest.mark.parametrize(("box", "num_alerts"), [(MIDDLE, 0), (Box(0.2, 0.7, 0.8, 0.9), 1)])
def test_an_upright_box_counts_against_lying(rig, box, num_alerts):
    rig.add_rule("tell me if someone is lying in green")
    rig.add_event(0, frames=["green"], crop="green", boxes=(box, box))
    rig.verify()
    assert len(rig.alerts) == num_alerts


def test_a_condition_that_the_model_rejects_creates_no_alert(rig):
    rig.add_rule(IN_RED)
    rig.add_event(0, frames=["blue"] * 3)
    rig.verify()
    assert (rig.advance(600), rig.alerts) == ([], [])


@pytest.mark.parametrize("engine", ["unsure", "dead", "silent"])
def test_a_model_never_silences_an_alert_by_failing(rig, site, engine):
    rig.add_rule("tell me if someone is wearing green")
    rig.add_event(0, frames=["green"] * 3, crop="green")
    if engine == "dead":
        site.models.fail("choose")
    if engine == "silent":
        assert rig.advance(29) == rig.advance(1) == []
    else:
        rig.verify()
    assert rig.advance() == ["Unconfirmed: Porch: a person wearing green"]
    assert rig.alerts[0].certainty == "unconfirmed"


def test_a_critical_condition_is_sent_even_if_the_visit_has_an_alert(rig):
    rig.add_rule(ANYONE)
    rig.add_rule(f"urgently {IN_RED}")
    rig.add_event(0, frames=["red"] * 3, crop="red")
    rig.verify()
    assert rig.advance() == ["Porch: person", "Porch: a person wearing red"]
    assert [(each.severity, len(each.reasons)) for each in rig.alerts] == [("critical", 2)]


def test_marking_an_alert_wrong_quiets_similar_ones_but_never_a_confident_person(rig):
    rig.add_rule("tell me if anything moves")
    still = {"boxes": (MIDDLE, MIDDLE), "crop": "red", "confidence": 0.4}
    rig.add_event(0, **still)
    rig.agent.alerts.mark([1], "wrong")
    for n, change in enumerate(
        [{}, {"crop": "blue"}, {"boxes": (EDGE, EDGE)}, {"confidence": 0.95}, {"camera": YARD}]
    ):
        rig.add_event(200 * (n + 1), **still | change)
    assert [each.state for each in rig.alerts] == ["wrong", "quieted", "new", "new", "new", "new"]
    assert (rig.alerts[1].quieted_by, len(rig.advance())) == (1, 5)
    rig.agent.alerts.mark([1], "acknowledged")
    rig.add_event(2000, **still)
    assert [rig.alerts[n].state for n in (1, -1)] == ["new", "new"]


def test_a_quieted_event_is_sent_once_it_proves_to_be_a_person(rig):
    rig.add_rule(ANYONE)
    still = {"boxes": (MIDDLE, MIDDLE), "crop": "red"}
    rig.add_event(0, confidence=0.4, **still)
    rig.agent.alerts.mark([1], "wrong")
    rig.add_event(200, confidence=0.4, final=False, **still)
    rig.add_event(200, confidence=0.9, **still)
    assert (rig.alerts[1].state, len(rig.advance())) == ("new", 2)


def test_imported_events_send_nothing_and_can_test_a_rule(rig, agent, video):
    rig.add_rule(ANYONE)
    agent.analyze(video, describe=False)
    assert ([each.history for each in rig.alerts], rig.advance()) == ([True] * 3, [])
    trial = agent.rules.test(agent.rules.propose(IN_RED).rule, 7)
    assert (trial.event_ids, trial.verdicts) == ([3, 2, 1], {3: False, 2: False, 1: False})
    assert agent.rules.test(agent.rules.propose("any dog").rule, 7).event_ids == []


def test_a_condition_on_an_imported_event_waits_for_a_worker(rig, site, agent, video):
    rig.add_rule(IN_RED)
    site.script = [make_event(2, 7, "person", frames=["red"] * 3, crop="red")]
    site.models.fail("choose", NoWorkerAvailable("no worker is running"))
    agent.analyze(video)
    assert rig.alerts == []
    site.models.broken.clear()
    rig.verify()
    assert [each.certainty for each in rig.alerts] == ["confirmed"]


@pytest.mark.parametrize("mark", ["new", "wrong"])
def test_a_person_who_joins_a_cat_s_event_gets_a_message(rig, mark):
    rig.add_rule("tell me if anything moves")
    rig.report(EventReport(PORCH.key, make_event(T0, T0 + 10, "cat"), False))
    rig.engine.evaluate_pending()
    rig.agent.alerts.mark([1], mark)
    for _ in range(2):
        rig.report(EventReport(PORCH.key, make_event(T0, T0 + 20, "cat", "person"), False))
        rig.engine.evaluate_pending()
    assert (rig.advance(60), rig.alerts[0].state) == (["Porch: cat", "Porch: person"], "new")


def test_a_snoozed_alert_starts_no_cooldown(rig, agent):
    rig.add_rule(f"{ANYONE}, at most once every 10 minutes")
    agent.alerts.update_preferences(snoozed_until=at(100))
    rig.add_event(0)
    rig.add_event(200)
    assert len(rig.advance()) == 1


def test_a_stuck_model_does_not_delay_an_alert_until_the_event_ends(rig):
    rig.add_rule(IN_RED)
    rig.add_event(0, final=False)
    assert (rig.advance(61), rig.advance()) == ([], ["Unconfirmed: Porch: a person wearing red"])


def test_a_single_yes_is_verified_on_the_video_around_it(rig, site, monkeypatch):
    rig.record(0)
    rig.add_rule(IN_RED)
    monkeypatch.setattr("agent.alerts.engine.take_snapshot", lambda rgb, at_s: Snapshot(at_s, jpeg("red")))
    rig.add_event(5, frames=["grey", "grey", "red"])
    rig.verify()
    assert rig.alerts[0].certainty == "confirmed"


def test_ask_proposes_and_only_the_next_yes_saves(rig, agent):
    def count():
        return len(agent.rules.all()), len(agent.schedules.all())

    before, answer = count(), agent.ask(ANYONE, conversation="c")
    assert ("What: person" in answer.answer, answer.intent) == (True, "propose")
    agent.ask("yes", conversation="other")
    agent.ask("what happened", conversation="c")
    agent.ask("yes", conversation="c")
    assert count() == before
    for text in (ANYONE, "yes", "yes", "every day at 7 send me what happened overnight", "Yes, please"):
        agent.ask(text, conversation="c")
    assert count() == (before[0] + 1, before[1] + 1)
