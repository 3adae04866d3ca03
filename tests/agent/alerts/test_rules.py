"""Saving rules and schedules as forms, and changing them."""

import pytest

from agent.alerts.fields import FIELDS, change_form
from agent.errors import BadInput
from agent.query.filter import Filter
from agent.query.reading import Parsed
from agent.query.rule import Rule, Schedule
from camera.config import CameraRegistry
from camera.layout import Area, Layout
from tests.agent.live import PORCH, at

pytestmark = pytest.mark.only_on("sqlite")
DOGS = "tell me about dogs"
CHECK = Schedule(job="check", every_s=120, question="Is the gate open?", cameras=["Porch"])
DIGEST = Schedule(job="digest")


def test_every_field_is_applied_by_some_kind_or_waits_for_a_recogniser():
    unused = {*Rule.model_fields, *Schedule.model_fields} - set().union(*FIELDS.values())
    without_recogniser = ("names", "plates", "sounds", "actions", "periods")
    assert unused == {prefix + name for name in without_recogniser for prefix in ("", "except_")}


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (Rule(names=["mum"]), "cannot use names"),
        (Rule(sounds=["glass"]), "sounds"),
        (Rule(absent_s=60), "sighting rule cannot use absent_s"),
        (Rule(trigger="camera", labels=["dog"]), "camera rule cannot use labels"),
        (Rule(trigger="mute", condition="Is it red?"), "mute cannot use condition"),
        (Rule(cameras=["Attic"]), "no camera is named Attic"),
        (Rule(destinations=[9]), "no destination 9"),
        (Rule(expires=at(-1)), "already passed"),
        (Rule(starts=at(9), expires=at(5)), "before it starts"),
        (DIGEST.changed(starts="9999-12-31T23:59Z"), "not between the years"),
        (Rule(expires="9999-12-31T23:59Z"), "not between the years"),
        (Rule(opening="open"), "No opening hours"),
        (Rule(weekdays=[0], except_times=[{"weekdays": [0]}]), "no time"),
        (CHECK.changed(dwell_s=5), "check cannot use dwell_s"),
        (CHECK.changed(condition=""), "needs a question"),
        (CHECK.changed(min_count=2), "needs a kind of object"),
        (CHECK.changed(every_s=None, hours=["20:00", "22:00"]), "outside its hours"),
        (DIGEST.changed(condition="Is it red?"), "digest cannot use question"),
        (DIGEST.changed(period="whenever"), "could not read the time"),
        (Schedule(job="backup", cameras=["Porch"]), "backup cannot use cameras"),
    ],
)
def test_a_form_that_cannot_work_is_refused_by_name(rig, agent, form, cause):
    with pytest.raises(BadInput, match=cause):
        agent.rules.add(form)
    shown = agent.rules.from_parsed(Parsed("understood", form), "a sentence")
    assert (shown.form, shown.reading.status, len(agent.rules.all())) == (None, "unsupported", 3)


def test_saving_a_rule_again_says_so(agent):
    first, second = (agent.rules.add(Rule(labels=["dog"])) for _ in range(2))
    assert (first.duplicate, second.duplicate, second.id, len(agent.rules.all())) == (
        False,
        True,
        first.id,
        4,
    )


def test_an_edit_keeps_the_id_the_alerts_and_the_cooldown(rig, agent):
    rule = Rule(labels=["dog"], cooldown_s=600)
    key = agent.rules.add(rule).id
    rig.add_event(0, "dog")
    assert agent.rules.replace("rule", key, rule.changed(labels=["dog", "cat"])).id == key
    for start_s in (200, 800):
        rig.add_event(start_s, "cat")
    assert [(each.at, each.reasons) for each in rig.alerts] == [(at(0), ["Dog"]), (at(800), ["Dog or cat"])]
    with pytest.raises(BadInput, match="changed somewhere else"):
        agent.rules.replace("rule", key, rule, before=rule)


def test_a_match_that_waits_for_the_model_follows_an_edit(rig, agent):
    key = agent.rules.add(Rule(condition="Is there a person wearing red?")).id
    rig.add_event(0, frames=["blue"] * 3)
    agent.rules.replace("rule", key, Rule())
    rig.engine.evaluate_pending()
    assert rig.advance() == ["Porch: person"]


def test_a_title_is_the_sentence_only_while_that_is_true(rig, agent):
    rule = agent.rules.propose(DOGS).rule
    key = agent.rules.add(rule, DOGS).id
    assert agent.rules.replace("rule", key, rule.changed(severity="critical", cooldown_s=60)).text == DOGS
    changed = rule.changed(cameras=["porch"], hours=["22:00", "06:00"])
    assert agent.rules.replace("rule", key, changed, DOGS).text == "Dog on Porch, 22:00 to 06:00"
    assert agent.rules.add(Rule(labels=["cat"]), DOGS).text == "Cat"


def test_the_owner_s_own_title_outlasts_a_change_of_severity(agent):
    key = agent.rules.add(rule := Rule(labels=["dog"]), "Zorblax").id
    assert agent.rules.replace("rule", key, rule.changed(severity="info")).text == "Zorblax"
    assert agent.rules.replace("rule", key, Rule(labels=["cat"])).text == "Cat"


def test_a_digest_s_title_follows_its_time(rig, agent):
    key = rig.add_rule("send me a digest every day at 7")
    for each in (1, key):
        agent.schedules.change(each, {"at": "09:30"})
    titles = [each.text for each in agent.schedules.all()]
    assert (titles[0], titles[-1]) == ("Daily digest", "Digest of last 24 hours, at 09:30")


def test_an_edit_can_turn_a_rule_into_a_check_and_back(rig, agent):
    key = agent.rules.add(rule := Rule(labels=["car"], cameras=["Porch"], severity="critical")).id
    rig.add_event(0, "car")
    agent.rules.enable(key, False)
    check = agent.rules.replace("rule", key, change_form(rule, "check", {"held_s": 3600}))
    stored = agent.schedules.all()[-1]
    assert (stored.id, stored.enabled, stored.schedule.severity) == (check.id, False, "critical")
    assert (stored.schedule.as_filter(), len(agent.rules.all())) == (
        Filter(labels=["car"], cameras=["Porch"]),
        3,
    )
    back = agent.rules.replace("schedule", check.id, change_form(check.schedule, "sighting", {}))
    assert (back.rule, len(agent.schedules.all()), len(rig.alerts)) == (rule, 5, 1)
    with pytest.raises(BadInput, match="built in"):
        agent.rules.replace("schedule", 5, rule)


def test_a_rule_whose_camera_or_zone_is_gone_is_not_shown_as_on(rig, agent, site):
    steps = Layout(zones=(Area(name="steps", corners=((0, 0), (1, 0), (1, 1))),))
    CameraRegistry(site.data).put(PORCH.model_copy(update={"layout": steps}))
    forms = [Rule(zones=["steps"]), Rule(cameras=["Yard"]), Rule(cameras=["Yard", "Porch"])]
    keys = [agent.rules.add(form).id for form in forms]
    assert agent.rules.problems() == []
    CameraRegistry(site.data).put(PORCH)
    agent.cameras.remove("Yard")
    assert [(each.status, each.warnings) for each in agent.rules.all()[3:]] == [
        ("broken", ["None of its cameras has a zone named steps."]),
        ("broken", ["The camera Yard has been removed."]),
        ("on", ["The camera Yard has been removed."]),
    ]
    assert [each.summary for each in agent.rules.problems()] == ["2 rules cannot work"]
    for key, form in zip(keys, forms, strict=True):
        assert agent.rules.replace("rule", key, form.changed(severity="info")).not_understood


def test_built_in_schedules_can_be_restored(agent):
    before = {each.text: each.schedule for each in agent.schedules.all()}
    for key in range(1, 6):
        agent.schedules.remove(key)
    assert (agent.schedules.missing(), agent.schedules.restore(), agent.schedules.restore()) == (
        [*before],
        [*before],
        [],
    )
    assert {each.text: each.schedule for each in agent.schedules.all()} == before


def test_quiet_hours_that_would_last_all_day_are_refused(agent):
    with pytest.raises(BadInput, match="different time"):
        agent.alerts.update_preferences(quiet_hours=["00:00", "00:00"])
