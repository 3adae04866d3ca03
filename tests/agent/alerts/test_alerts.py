"""From an event to a message. It is Monday 08:00, and the stand-in model is sure of red and doubts green."""

from datetime import time, timedelta

import pytest

from agent.inference.requests import NoWorkerAvailable
from agent.language.rule import Severity, is_within
from agent.notifications.dispatcher import MAX_ATTEMPTS_WITH_IMAGES, describe_next_message
from agent.notifications.outbox import MAX_ATTEMPTS
from camera.config import CameraRegistry
from camera.layout import Area, Layout, Line
from camera.types import Box, EventReport, LineCrossing, Snapshot, ZoneVisit
from tests.agent.alerts.conftest import EDGE, FAR_EDGE, MIDDLE, YARD
from tests.agent.fakes import CAPTION, START, jpeg, make_event
from tests.agent.live import PORCH, T0, at, sql
from tests.support.webhook_server import SECRET, WebhookServer

ANYONE, IN_RED = "tell me if anyone comes", "tell me if someone is wearing red"
NIGHT_S = 16 * 3600


def test_the_first_rules_are_for_a_person_at_night_or_while_away(watch):
    watch.see(0)
    watch.see(NIGHT_S, "cat")
    assert watch.wait() == []
    watch.see(NIGHT_S + 100)
    watch.agent.alerts.update_preferences(mode="away")
    watch.see(NIGHT_S + 8 * 3600)
    assert watch.wait() == ["Porch: person"] * 2
    assert [(each.reasons, each.severity) for each in watch.alerts] == [
        (["A person at night"], "warning"),
        (["A person while away"], "critical"),
    ]


def test_one_message_has_the_picture_the_sentence_and_a_link_and_needs_no_model(watch, site):
    for text in (ANYONE, "tell me if anything moves"):
        watch.rule(text)
    watch.see(0, frames=["red"], final=False)
    assert (watch.wait(1.9), len(watch.wait(0.1))) == ([], 1)
    watch.see(0, frames=["red", "blue"])
    watch.wait()
    [message], [alert] = watch.receiver.messages, watch.alerts
    assert message.body.splitlines() == [
        "A person was moving from left to right.",
        f"Mon 08:00:00. Rule: {ANYONE}",
        "http://127.0.0.1:8420/events/1",
    ]
    assert (message.pictures, len(alert.reasons), site.models.calls) == ([jpeg("red")], 2, [])


@pytest.mark.parametrize("takes_s", [0, 3])
def test_the_description_goes_with_it_only_if_it_is_in_time(watch, site, monkeypatch, takes_s):
    generate = site.models.generate

    def slowly(*given):
        site.now += timedelta(seconds=takes_s)
        return generate(*given)

    monkeypatch.setattr(site.models, "generate", slowly)
    watch.rule(ANYONE)
    watch.see(0)
    describe_next_message(watch.agent._ctx, site.models)
    watch.wait(0)
    [message] = watch.receiver.messages
    assert message.body.startswith(CAPTION) is (takes_s == 0)


def test_zones_lines_dwell_and_cooldown(watch, site):
    zone, line = (
        Area(name="steps", corners=((0, 0), (1, 0), (1, 1))),
        Line(name="kerb", start=(0, 0), end=(1, 1)),
    )
    CameraRegistry(site.data).put(PORCH.model_copy(update={"layout": Layout(zones=(zone,), lines=(line,))}))
    watch.rule("tell me if anyone is on the steps for 5 seconds")
    watch.rule("tell me when a car comes in over the kerb, at most once every 5 minutes")
    for start_s, stay_s in ((0, 4), (100, 6)):
        watch.see(start_s, stays=(ZoneVisit("steps", T0 + start_s, T0 + start_s + stay_s),))
    for start_s, way in ((200, "out"), (300, "in"), (500, "in"), (700, "in")):
        watch.see(start_s, "car", crossings=(LineCrossing("kerb", T0 + start_s + 1, way),))
    assert [each.at for each in watch.alerts] == [at(100), at(300), at(700)]


def test_hours_past_midnight_belong_to_the_day_before():
    hours = (time(23), time(6))
    inside = [is_within(START + timedelta(hours=h), hours, [0]) for h in (-5, 14, 15, 21, 22, 39)]
    assert inside == [False, False, True, True, False, False]


def test_a_visit_is_one_alert_across_neighbours_and_a_lost_track_but_another_visitor_is_not(watch):
    watch.rule(ANYONE)
    watch.see(0, crop="red")
    watch.agent.alerts.set_neighbours("porch", "yard", True)
    watch.see(15, crop="red", camera=YARD, boxes=(EDGE, MIDDLE))
    watch.see(40, crop="red", camera=YARD, boxes=(MIDDLE, FAR_EDGE))
    watch.see(55, crop="blue")
    watch.see(70, crop="blue", boxes=(FAR_EDGE, EDGE))
    watch.see(300, crop="blue", camera=YARD)
    assert [each.event_ids for each in watch.alerts] == [[1, 2, 3], [4], [5], [6]]
    assert len(watch.wait()) == 4


def test_a_worded_condition_takes_two_frames_and_is_checked_as_the_event_unfolds(watch):
    watch.rule(IN_RED)
    watch.see(0, frames=["grey", "grey", "grey", "red"], final=False)
    watch.check()
    assert watch.wait(600) == []
    watch.see(0, frames=["grey", "grey", "grey", "red", "red"], final=False)
    watch.check()
    assert (watch.wait(), watch.alerts[0].certainty) == (["Porch: a person wearing red"], "confirmed")


@pytest.mark.parametrize(("box", "num_alerts"), [(MIDDLE, 0), (Box(0.2, 0.7, 0.8, 0.9), 1)])
def test_a_doubt_about_lying_is_settled_by_standing_up(watch, box, num_alerts):
    watch.rule("tell me if someone is lying in green")
    watch.see(0, frames=["green"], crop="green", boxes=(box, box))
    watch.check()
    assert len(watch.alerts) == num_alerts


def test_a_condition_that_the_model_denies_raises_nothing(watch):
    watch.rule(IN_RED)
    watch.see(0, frames=["blue"] * 3)
    watch.check()
    assert (watch.wait(600), watch.alerts) == ([], [])


@pytest.mark.parametrize("engine", ["unsure", "dead", "silent"])
def test_a_model_never_silences_an_alert_by_failing(watch, site, engine):
    watch.rule("tell me if someone is wearing green")
    watch.see(0, frames=["green"] * 3, crop="green")
    if engine == "dead":
        site.models.fail("choose")
    if engine == "silent":
        assert watch.wait(29) == watch.wait(1) == []
    else:
        watch.check()
    assert watch.wait() == ["Unconfirmed: Porch: a person wearing green"]
    assert watch.alerts[0].certainty == "unconfirmed"


def test_an_emergency_is_told_though_the_visit_has_its_alert(watch):
    watch.rule(ANYONE)
    watch.rule(f"urgently {IN_RED}")
    watch.see(0, frames=["red"] * 3, crop="red")
    watch.check()
    assert watch.wait() == ["Porch: person", "Porch: a person wearing red"]
    assert [(each.severity, len(each.reasons)) for each in watch.alerts] == [("critical", 2)]


def test_marking_one_wrong_quiets_its_like_at_that_spot_but_never_a_confident_person(watch):
    watch.rule("tell me if anything moves")
    still = {"boxes": (MIDDLE, MIDDLE), "crop": "red", "confidence": 0.4}
    watch.see(0, **still)
    watch.agent.alerts.mark([1], "wrong")
    for n, change in enumerate(
        [{}, {"crop": "blue"}, {"boxes": (EDGE, EDGE)}, {"confidence": 0.95}, {"camera": YARD}]
    ):
        watch.see(200 * (n + 1), **still | change)
    assert [each.state for each in watch.alerts] == ["wrong", "quieted", "new", "new", "new", "new"]
    assert (watch.alerts[1].quieted_by, len(watch.wait())) == (1, 5)
    watch.agent.alerts.mark([1], "acknowledged")
    watch.see(2000, **still)
    assert [watch.alerts[n].state for n in (1, -1)] == ["new", "new"]


def test_a_quieted_event_is_told_once_it_proves_to_be_a_person(watch):
    watch.rule(ANYONE)
    still = {"boxes": (MIDDLE, MIDDLE), "crop": "red"}
    watch.see(0, confidence=0.4, **still)
    watch.agent.alerts.mark([1], "wrong")
    watch.see(200, confidence=0.4, final=False, **still)
    watch.see(200, confidence=0.9, **still)
    assert (watch.alerts[1].state, len(watch.wait())) == ("new", 2)


def test_imported_history_is_for_review_and_can_try_a_rule(watch, agent, video):
    watch.rule(ANYONE)
    agent.analyze(video, describe=False)
    assert ([each.history for each in watch.alerts], watch.wait()) == ([True] * 3, [])
    trial = agent.rules.test(agent.rules.propose(IN_RED).rule, 7)
    assert (trial.event_ids, trial.verdicts) == ([3, 2, 1], {3: False, 2: False, 1: False})
    assert agent.rules.test(agent.rules.propose("any dog").rule, 7).event_ids == []


def test_a_worded_rule_on_history_waits_for_a_worker(watch, site, agent, video):
    watch.rule(IN_RED)
    site.script = [make_event(2, 7, "person", frames=["red"] * 3, crop="red")]
    site.models.fail("choose", NoWorkerAvailable("no worker is running"))
    agent.analyze(video)
    assert watch.alerts == []
    site.models.broken.clear()
    watch.check()
    assert [each.certainty for each in watch.alerts] == ["confirmed"]


@pytest.mark.parametrize("mark", ["new", "wrong"])
def test_a_person_is_not_lost_behind_a_cat(watch, mark):
    watch.rule("tell me if anything moves")
    watch.report(EventReport(PORCH.key, make_event(T0, T0 + 10, "cat"), False))
    watch.sentinel.evaluate_pending()
    watch.agent.alerts.mark([1], mark)
    for _ in range(2):
        watch.report(EventReport(PORCH.key, make_event(T0, T0 + 20, "cat", "person"), False))
        watch.sentinel.evaluate_pending()
    assert (watch.wait(60), watch.alerts[0].state) == (["Porch: cat", "Porch: person"], "new")


def test_a_snoozed_alert_starts_no_cooldown(watch, agent):
    watch.rule(f"{ANYONE}, at most once every 10 minutes")
    agent.alerts.update_preferences(snoozed_until=at(100))
    watch.see(0)
    watch.see(200)
    assert len(watch.wait()) == 1


def test_a_stuck_engine_does_not_hold_an_alert_for_as_long_as_the_event_lasts(watch):
    watch.rule(IN_RED)
    watch.see(0, final=False)
    assert (watch.wait(61), watch.wait()) == ([], ["Unconfirmed: Porch: a person wearing red"])


def test_a_lone_yes_is_tested_on_the_video_around_it(watch, site, monkeypatch):
    watch.record(0)
    watch.rule(IN_RED)
    monkeypatch.setattr("agent.alerts.engine.take_snapshot", lambda rgb, at_s: Snapshot(at_s, jpeg("red")))
    watch.see(5, frames=["grey", "grey", "red"])
    watch.check()
    assert watch.alerts[0].certainty == "confirmed"


@pytest.mark.only_on("sqlite")
def test_a_message_that_cannot_be_marked_as_sent_is_not_sent_again(watch, site, monkeypatch):
    monkeypatch.setattr("agent.notifications.dispatcher.STOP_WAIT_S", 0)
    watch.rule(ANYONE)
    watch.see(0)
    sql(site, "CREATE TRIGGER full BEFORE UPDATE ON messages BEGIN SELECT RAISE(ABORT, 'disk is full'); END")
    assert watch.wait() == watch.wait() == ["Porch: person"]


def test_messages_keep_their_order_after_an_outage(watch):
    watch.rule("tell me if anything moves")
    watch.receiver.is_down = True
    watch.see(0, "cat")
    assert not any(watch.wait(200) for _ in range(12))
    watch.receiver.is_down = False
    watch.see(2400, "dog")
    assert watch.wait() == ["Porch: cat", "Porch: dog"]


def test_routing_quiet_hours_and_snooze(watch, agent, site):
    watch.rule("tell me about dogs")
    watch.rule("urgently tell me about people")
    with WebhookServer() as pager:
        agent.destinations.add(pager.url, Severity.CRITICAL)
        choices = [{}, {"quiet_hours": ["07:00", "09:00"]}, {"snoozed_until": at(3000)}]
        for n, changes in enumerate(choices):
            agent.alerts.update_preferences(**changes)
            watch.see(400 * n, "dog")
            watch.see(400 * n + 200)
        assert watch.wait() == ["Porch: dog", "Porch: person", "Porch: person"]
        assert (pager.titles, len(watch.alerts)) == (["Porch: person"] * 2, 6)


def test_a_receiver_that_is_down_for_a_minute_gets_it_once(watch, agent, caplog):
    watch.rule(ANYONE)
    watch.receiver.is_down = True
    watch.see(0)
    assert not any(watch.wait(2) for _ in range(30))
    [status] = agent.destinations.all()
    assert (status.pending, "503" in status.last_error, watch.receiver.refusals) == (1, True, 6)
    watch.receiver.is_down = False
    assert watch.wait(15) == watch.wait(9999) == ["Porch: person"]
    assert agent.destinations.all()[0].last_error is None and watch.receiver.messages[0].pictures
    assert SECRET not in caplog.text + status.model_dump_json()


def test_retries_are_bounded_and_the_failure_shows(watch, agent):
    watch.rule(ANYONE)
    watch.receiver.is_down = True
    watch.see(0)
    for _ in range(MAX_ATTEMPTS + 3):
        watch.wait(10_000)
    [status] = agent.destinations.all()
    assert (status.pending, status.failed) == (0, 1)
    assert (
        watch.receiver.refusals == 2 * MAX_ATTEMPTS - MAX_ATTEMPTS_WITH_IMAGES
    )  # Late ones go again as text.


def test_ask_proposes_and_only_the_next_yes_saves(watch, agent):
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
