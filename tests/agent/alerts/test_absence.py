"""Absence rules. It is Monday 08:00 UTC."""

from datetime import UTC, datetime, time, timedelta

import pytest

from agent.alerts.absence import MAX_ANALYSIS_WAIT, AbsenceWatcher, find_absences
from agent.errors import BadInput, StoreError
from agent.query.calendar import Calendar
from agent.query.rule import Rule
from agent.times import Span
from tests.agent.ask.week import CHICAGO
from tests.agent.live import DAY_S, at, sql

on_sqlite = pytest.mark.only_on("sqlite")
PERSON = Rule(trigger="absence", labels=["person"], cameras=["Porch"])
BY_TEN_PAST = PERSON.changed(hours=["08:00", "08:10"])
FOR_TEN_MINUTES = PERSON.changed(absent_s=600)


def watch(rig, since_s=None, until_s=None, **state):
    """Runs the camera and then a new watcher, as after a restart. Returns the titles sent so far."""
    if since_s is not None:
        rig.run(since_s, until_s, **state)
    for _ in range(3):
        AbsenceWatcher(rig.agent._ctx, rig.engine.failures).update()
    return rig.advance(0)


def test_hours_that_end_with_nobody_alert_once_and_the_next_sighting_is_sent(rig, agent):
    agent.rules.add(BY_TEN_PAST)
    rig.add_event(100, "cat")
    assert watch(rig, 0, 598) == []
    assert watch(rig, 598, 620) == watch(rig, 620, 700) == ["Porch: no person seen from 08:00 to 08:10"]
    assert "All of that time was watched" in rig.receiver.messages[0].body
    rig.add_event(700)
    assert watch(rig, 700, 720)[1:] == ["Porch: person seen again"]
    assert [(each.kind, each.at, each.certainty) for each in rig.alerts] == [("absence", at(600), "tracked")]


@on_sqlite
def test_a_visit_within_the_hours_counts_even_if_it_came_before_the_rule(rig, agent):
    rig.add_event(100)
    agent.rules.add(BY_TEN_PAST)
    assert watch(rig, 110, 700) == []


@on_sqlite
@pytest.mark.parametrize("rule", [BY_TEN_PAST, FOR_TEN_MINUTES])
def test_time_before_the_rule_was_saved_or_turned_on_gives_no_alert(rig, agent, rule):
    rig.run(0, 700)
    key = agent.rules.add(rule).id
    assert watch(rig, 700, 800) == []
    agent.rules.enable(key, False)
    rig.site.now = at(DAY_S + 700)
    agent.rules.enable(key, True)
    assert watch(rig, DAY_S + 700, DAY_S + 1200) == []


def test_a_long_absence_counts_from_the_last_sighting_and_alerts_once(rig, agent):
    agent.rules.add(FOR_TEN_MINUTES)
    rig.add_event(290)
    assert watch(rig, 0, 880) == []
    assert watch(rig, 880, 920) == watch(rig, 920, 2400) == ["Porch: no person seen for 10 min"]
    assert "The last was seen on Mon 08:04" in rig.receiver.messages[0].body
    rig.add_event(2400)
    assert watch(rig, 2400, 3100)[1:] == ["Porch: person seen again", "Porch: no person seen for 10 min"]
    assert [each.at for each in rig.alerts] == [at(899), at(3009)]


@on_sqlite
def test_a_camera_that_was_down_is_not_reported_as_nobody(rig, agent):
    agent.rules.add(FOR_TEN_MINUTES)
    down = {"sight": None, "is_online": False, "received_until_s": None}
    blind = "Porch: cannot tell if there was any person for 10 min, because nothing was watched"
    blind += " (Porch was offline)"
    assert watch(rig, 0, 620, **down) == watch(rig, 620, 1220, **down) == [blind]
    assert "Porch was offline for 10 min" in rig.receiver.messages[0].body
    assert watch(rig, 1220, 1900)[1].startswith("Porch: no person seen for 10 min, but 2")
    assert [each.certainty for each in rig.alerts] == ["unconfirmed"] * 2


@on_sqlite
def test_hours_that_ended_while_gatepost_was_stopped_are_reported_with_the_gap(rig, agent):
    agent.rules.add(BY_TEN_PAST)
    watch(rig, 0, 240)
    rig.site.now = at(7200)
    assert watch(rig) == [
        "Porch: no person seen from 08:00 to 08:10, but 6 min of that was not watched "
        "(Gatepost was not running)"
    ]
    assert "Gatepost was not running for 6 min" in rig.receiver.messages[0].body


@on_sqlite
@pytest.mark.parametrize("comes", [True, False])
def test_it_waits_for_analysis_that_lags_but_not_for_ever(rig, agent, comes):
    agent.rules.add(BY_TEN_PAST)
    rig.run(0, 500)
    assert watch(rig, 500, 700, sight=None) == []
    if comes:
        rig.add_event(550)
    assert len(watch(rig, 700, 600 + MAX_ANALYSIS_WAIT.seconds, sight=None)) == (0 if comes else 1)


@on_sqlite
def test_it_waits_for_an_ongoing_event_that_may_yet_match(rig, agent):
    agent.rules.add(BY_TEN_PAST)
    rig.add_event(595, "unknown", final=False)
    assert watch(rig, 0, 640) == []
    rig.add_event(595, "person")
    assert watch(rig, 640, 1200) == []


@on_sqlite
def test_an_alert_is_stored_with_its_state_or_not_at_all(rig, agent, site, monkeypatch):
    def crash(*_):
        raise StoreError("the disk is full")

    agent.rules.add(BY_TEN_PAST)
    watch(rig, 0, 10)
    with monkeypatch.context() as patched, pytest.raises(StoreError):
        patched.setattr("agent.alerts.absence.enqueue", crash)
        watch(rig, 10, 620)
    assert (len(watch(rig)), sql(site, "SELECT count(*) FROM alerts")) == (1, [(1,)])


@on_sqlite
def test_an_absence_that_outlasts_a_snooze_is_sent_then(rig, agent):
    agent.rules.add(FOR_TEN_MINUTES)
    agent.rules.add(Rule(trigger="mute", severity="critical"))
    agent.alerts.update_preferences(snoozed_until=at(700))
    assert (watch(rig, 0, 620), len(rig.alerts)) == ([], 1)
    assert len(watch(rig, 620, 700)) == len(watch(rig, 700, 800)) == 1


@on_sqlite
def test_the_count_begins_when_the_mode_does(rig, agent, site):
    sql(site, "DELETE FROM mode_changes")
    agent.rules.add(FOR_TEN_MINUTES.changed(mode="away"))
    assert watch(rig, 0, 900) == []
    agent.alerts.update_preferences(mode="away")
    assert (watch(rig, 900, 1490), len(watch(rig, 1490, 1520))) == ([], 1)


@on_sqlite
@pytest.mark.parametrize(("expires_s", "num_alerts"), [(599, 0), (600, 1)])
@pytest.mark.parametrize("rule", [BY_TEN_PAST, FOR_TEN_MINUTES])
def test_a_deadline_before_the_expiry_is_still_judged(rig, agent, rule, expires_s, num_alerts):
    agent.rules.add(rule.changed(expires=at(expires_s)))
    assert (len(watch(rig, 0, 700)), agent.rules.all()[-1].status) == (num_alerts, "expired")


def deadlines(rule, start, days, seen=(), zone=UTC):
    window = Span(start, start + timedelta(days=days))
    return [counted[-1].end for counted in find_absences(rule, window, seen, (), Calendar(zone))]


def test_a_night_outside_the_hours_does_not_count():
    rule = PERSON.changed(absent_s=6 * 3600, hours=["08:00", "22:00"])
    all_day = [Span(at(0), at(12 * 3600))]
    assert deadlines(rule, at(0), 3, all_day) == [at(DAY_S + 4 * 3600)]


def test_days_without_hours_are_judged_one_by_one():
    tuesday = [Span(at(DAY_S), at(DAY_S))]
    found = deadlines(PERSON.changed(weekdays=[0, 1, 2]), at(0), 6, tuesday)
    assert found == [at(16 * 3600), at(2 * DAY_S + 16 * 3600)]


@pytest.mark.parametrize("first", ["2026-03-06", "2026-10-30"])
@pytest.mark.parametrize("end", [time(1, 30), time(2, 30), time(10)])
def test_a_clock_change_neither_skips_nor_doubles_a_deadline(first, end):
    start = datetime.fromisoformat(f"{first}T12:00").replace(tzinfo=CHICAGO).astimezone(UTC)
    found = [
        each.astimezone(CHICAGO)
        for each in deadlines(PERSON.changed(hours=[time(), end]), start, 4, zone=CHICAGO)
    ]
    assert [each.date() for each in found] == [start.date() + timedelta(days=n) for n in range(1, 5)]
    assert {each.time() for each in found} <= {end, time(3)}
    assert deadlines(PERSON.changed(absent_s=3 * DAY_S), start, 4, zone=CHICAGO) == [
        start + timedelta(days=3)
    ]


@on_sqlite
def test_a_trial_shows_when_it_would_have_alerted(rig, agent):
    rig.add_event(1000)
    rig.run(0, 2000)
    assert [each.at for each in agent.rules.test(FOR_TEN_MINUTES, 7).absences] == [at(1609), at(600)]
    assert [each.at for each in agent.rules.test(FOR_TEN_MINUTES, 7, now=at(1500)).absences] == [at(600)]


@on_sqlite
@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (PERSON, "needs a length of time"),
        (PERSON.changed(hours=["10:00", "10:00"]), "hours that end"),
        (FOR_TEN_MINUTES.changed(condition="Is she walking?"), "cannot use condition"),
    ],
)
def test_an_absence_that_cannot_be_judged_is_refused(rig, agent, rule, cause):
    with pytest.raises(BadInput, match=cause):
        agent.rules.add(rule)
