"""What rules match, what mutes hold back, and who is told. It is Monday 08:00 UTC."""

from dataclasses import replace
from datetime import UTC

import pytest

from agent.query.calendar import Calendar, Location, WeeklyHours
from agent.query.rule import Rule
from camera.config import CameraRegistry
from camera.layout import Area, Layout
from camera.types import EventReport, ZoneVisit
from tests.agent.alerts.rig import YARD
from tests.agent.fakes import make_event
from tests.agent.live import PORCH, T0, at
from tests.support.webhook_server import WebhookServer

pytestmark = pytest.mark.only_on("sqlite")
HOUR_S = 3600
IN_RED = "Is there a person wearing red?"


def report(rig, start_s, *labels, seconds=10, final=True):
    made = make_event(T0 + start_s, T0 + start_s + seconds, *labels)
    tracks = tuple(replace(each, start_s=made.start_s, end_s=made.end_s) for each in made.tracks)
    rig.site.now = at(start_s + seconds)
    rig.report(EventReport(PORCH.key, replace(made, tracks=tracks), final))
    rig.engine.evaluate_pending()


def starts_s(rig):
    return [(each.at - at(0)).total_seconds() for each in rig.alerts]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"except_labels": ["person"]}, [100, 200]),
        ({"labels": ["person", "dog"], "together": True}, [200]),
        ({"labels": ["person"], "min_count": 2}, [300]),
        ({"labels": ["person"], "max_count": 1}, [0, 200]),
        ({"except_cameras": ["Porch"]}, []),
        ({"except_times": [{"hours": ["08:01", "08:04"]}]}, [0, 300]),
        ({"hours": ["08:00", "08:01"], "also_times": [{"hours": ["08:05", "08:06"]}]}, [0, 300]),
        ({"starts": at(50), "expires": at(250)}, [100, 200]),
    ],
)
def test_live_events_and_a_trial_apply_the_filter(rig, agent, fields, expected):
    agent.rules.add(rule := Rule(**fields))
    for n, labels in enumerate([["person"], ["dog"], ["person", "dog"], ["person", "person"]]):
        report(rig, 100 * n, *labels)
    assert starts_s(rig) == expected
    tried = [4, 3, 2, 1] if rule.expires else [each // 100 + 1 for each in reversed(expected)]
    assert agent.rules.test(rule, 3650).event_ids == tried


@pytest.mark.parametrize(
    ("fields", "ending"), [({"max_dwell_s": 15}, {"seconds": 30}), ({"max_count": 1}, {})]
)
def test_a_maximum_is_judged_when_the_event_ends(rig, agent, fields, ending):
    agent.rules.add(Rule(**fields))
    report(rig, 0, "person", final=False)
    report(rig, 0, "person", "person", **ending)
    report(rig, 200, "person", final=False)
    assert rig.alerts == []
    report(rig, 200, "person")
    assert starts_s(rig) == [200]


def test_opening_hours_and_sunset_come_from_the_site_s_calendar(rig, agent):
    london = Calendar(UTC, Location(51.5, 0), (WeeklyHours(hours=["09:00", "12:00"]),))
    calendars = [london]
    object.__setattr__(agent._ctx, "get_calendar", lambda: calendars[-1])
    agent.rules.add(Rule(labels=["cat"], opening="closed"))
    agent.rules.add(Rule(labels=["dog"], hours=["sunset", "sunrise"]))
    for hours, label in ((0, "cat"), (2, "cat"), (9.5, "dog"), (9.9, "dog")):
        report(rig, hours * HOUR_S, label)
    calendars.append(Calendar(UTC))
    report(rig, 26 * HOUR_S, "cat")
    assert starts_s(rig) == [0, 9.9 * HOUR_S, 26 * HOUR_S], "with no opening hours it must not go silent"
    assert "No opening hours are set" in agent.rules.all()[3].warnings[0]


def test_a_negated_condition_alerts_on_a_no(rig, agent):
    agent.rules.add(rule := Rule(condition=IN_RED, negate_condition=True))
    for n, colour in enumerate(["red", "blue", "green"]):
        rig.add_event(200 * n, frames=[colour] * 3, crop=colour)
        rig.verify()
    assert [(each.at, each.title, each.certainty) for each in rig.alerts[:1]] == [
        (at(200), "Porch: person", "confirmed")
    ]
    assert [agent.rules.test(rule, 1).verdicts[key] for key in (1, 2)] == [False, True]


def test_a_match_that_waits_for_the_model_is_not_lost_when_the_rule_expires(rig, agent):
    agent.rules.add(Rule(condition=IN_RED, expires=at(5)))
    rig.add_event(0, frames=["red"] * 3, crop="red")
    rig.verify()
    assert (len(rig.advance()), agent.rules.all()[-1].status) == (1, "expired")


def test_a_trial_tells_a_model_that_failed_from_one_that_is_unsure(rig, agent, site):
    rule = Rule(condition="Is there a person wearing green?")
    rig.add_event(0, frames=["green"] * 3, crop="green")
    unsure = agent.rules.test(rule, 1)
    site.models.fail("choose")
    failed = agent.rules.test(rule, 1)
    assert (unsure.verdicts, unsure.unchecked, failed.verdicts) == ({1: None}, {}, {1: None})
    assert failed.unchecked[1].startswith("The model gave no answer")


def test_a_muted_alert_is_listed_and_not_sent_until_the_mute_expires(rig, agent):
    agent.rules.add(Rule(cooldown_s=600))
    mute = agent.rules.add(Rule(trigger="mute", cameras=["Porch"], expires=at(250)))
    rig.add_event(0)
    rig.add_event(100, camera=YARD)
    report(rig, 230, "person", final=False)
    assert rig.advance() == ["Yard: person"]
    report(rig, 230, "person", seconds=30)
    assert rig.advance()[1:] == ["Porch: person"]
    assert [(each.state, each.muted_by, each.mute_text) for each in rig.alerts] == [
        ("muted", mute.id, "Mute anything on Porch"),
        *[("new", None, None)] * 2,
    ]


def test_a_person_who_comes_with_a_muted_car_is_sent(rig, agent):
    agent.rules.add(Rule())
    agent.rules.add(Rule(trigger="mute", labels=["car"]))
    report(rig, 0, "car", "dog")
    report(rig, 200, "car", final=False)
    assert (rig.advance(), rig.alerts[1].state) == (["Porch: dog"], "muted")
    report(rig, 200, "car", "person")
    assert (rig.advance()[1:], len(rig.alerts)) == (["Porch: person"], 2)


@pytest.mark.parametrize(("severity", "num_sent"), [("warning", 1), ("critical", 0)])
def test_only_a_critical_mute_holds_a_critical_alert(rig, agent, severity, num_sent):
    agent.alerts.update_preferences(mode="away")
    agent.rules.add(Rule())
    mute = agent.rules.add(Rule(trigger="mute", severity=severity))
    rig.add_event(0)
    assert (len(rig.advance()), "Critical alerts" in mute.understood[0]) == (num_sent, bool(num_sent))


def test_someone_who_moves_on_from_a_muted_zone_is_sent(rig, agent, site):
    zones = tuple(Area(name=name, corners=((0, 0), (1, 0), (1, 1))) for name in ("street", "steps"))
    CameraRegistry(site.data).put(PORCH.model_copy(update={"layout": Layout(zones=zones)}))
    agent.rules.add(Rule())
    agent.rules.add(Rule(trigger="mute", zones=["Street"]))
    for start_s, names in ((0, ["street"]), (200, ["street", "steps"])):
        stays = [
            ZoneVisit(name, T0 + start_s + 4 * n, T0 + start_s + 4 * n + 3) for n, name in enumerate(names)
        ]
        rig.add_event(start_s, stays=tuple(stays))
    assert [each.state for each in rig.alerts] == ["muted", "new"]


def test_a_visit_reaches_the_destinations_of_all_its_rules_once(rig, agent):
    with WebhookServer() as wife, WebhookServer() as guard:
        ids = [agent.destinations.add(each.url).id for each in (wife, guard)]
        agent.rules.add(Rule(labels=["person"], destinations=ids[:1]))
        agent.rules.add(Rule(dwell_s=20, destinations=ids))
        report(rig, 0, "person", final=False)
        assert (rig.advance(), len(wife.titles), guard.titles) == ([], 1, [])
        for seconds in (25, 30):
            report(rig, 0, "person", seconds=seconds, final=False)
        assert (rig.advance(), len(wife.titles), len(guard.titles), len(rig.alerts)) == ([], 1, 1, 1)


def test_a_rule_whose_destinations_are_removed_is_sent_to_the_others(rig, agent):
    key = agent.destinations.add("json://127.0.0.1:9/unused", name="Wife").id
    assert agent.rules.add(Rule(destinations=[key])).understood[-1] == "Sent to: Wife"
    agent.destinations.remove(key)
    rig.add_event(0)
    assert rig.advance() == ["Porch: person"]
    assert agent.rules.all()[-1].warnings == [
        "Its destinations have been removed, so it is sent to all the others."
    ]


def test_a_rule_does_not_show_its_destination_s_address(rig, agent):
    assert agent.rules.add(Rule(destinations=[1])).understood[-1] == "Sent to: destination 1 (Webhook)"


def test_a_snooze_holds_retries_and_digests_until_it_ends(rig, agent):
    agent.rules.add(Rule())
    rig.receiver.is_down = True
    rig.add_event(0)
    rig.advance()
    rig.receiver.is_down = False
    agent.alerts.update_preferences(snoozed_until=at(HOUR_S))
    agent.schedules.run_now(1)
    assert (rig.advance(60), rig.advance(HOUR_S)) == ([], ["Porch: person", "Daily digest"])
