"""What each scheduled job does."""

import json
import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest

from agent.ask.live import LiveVision
from agent.db.cameras import add_span
from agent.db.tables import SpanState
from agent.schedules.digest import agrees_with_counts
from agent.times import Span
from camera.types import Label
from tests.agent.alerts.rig import AlertRig
from tests.agent.ask.week import OUTAGE, seed
from tests.agent.fakes import START, jpeg
from tests.agent.live import DAY_S, at, sql
from tests.agent.retention.rounds import age
from tests.camera.scenes import ColourDetector

DAILY, WEEKLY, REVIEW, RETENTION, BACKUP = range(1, 6)


def test_a_digest_has_the_counts_the_baseline_and_the_gaps(site):
    site, seen = seed(site.data, site.url)
    site.now = OUTAGE.end + timedelta(hours=5, minutes=25)

    def people(days_ago):
        return sum(
            each.label == "person" and 0 < (site.now - each.start) / timedelta(days=1) - days_ago <= 1
            for each in seen
        )

    site.models.tool_calls = [json.dumps({"sentence": f"The cameras saw {people(0) + 1} people."})]
    with site.open() as agent:
        text = agent.schedules.run_now(DAILY).summary
        assert f"{people(0)} people (usually {round(sum(map(people, range(1, 8))) / 7)})" in text
        assert "Camera offline: back-yard from Sat 7 Mar 2026 02:00 to 02:35" in text
        assert "The cameras saw" not in text
        site.models.tool_calls = [json.dumps({"sentence": f"The cameras saw {people(0)} people."})]
        assert "The cameras saw" in agent.schedules.run_now(DAILY).summary


def test_a_quiet_night_is_reported_and_an_unwatched_one_is_not_called_quiet(rig, agent):
    rig.run(0, 60)
    agent.schedules.run_now(DAILY)
    rig.add_rule("tell me about people")
    rig.add_event(100, frames=["red"])
    agent.schedules.run_now(DAILY)
    rig.site.now = at(3 * DAY_S)
    agent.schedules.run_now(DAILY)
    rig.advance()
    quiet, busy, blind = (each for each in rig.receiver.messages if each.title == "Daily digest")
    assert "quiet in what was watched" in quiet.body
    assert ("1 alert:\nMon 08:01 Porch: person" in busy.body, busy.pictures) == (True, [jpeg("red")])
    assert "I cannot say" in blind.body


@pytest.mark.parametrize(
    ("sentence", "is_true"),
    [
        ("It was busier than usual, with 9 people and two cars.", True),
        ("The cameras saw 2 people.", False),
        ("It was quiet.", False),
        ("A dog visited.", False),
        ("Bob came by.", False),
        ("There were 9 suspicious people.", False),
        ("It was a busy day <b>", False),
        ("", False),
    ],
)
def test_the_opening_sentence_must_agree_with_the_counts(sentence, is_true):
    assert agrees_with_counts(sentence, {Label.PERSON: 9, Label.CAR: 2}, {Label.PERSON: 2.0}) is is_true


@pytest.fixture
def run_check(site, receiver):
    """Runs a periodic check every two minutes on images of these colours. Returns the titles sent, by run."""
    showing = {}
    site.live_vision, site.now = LiveVision(lambda: ColourDetector({}), showing.get), START
    with site.open() as agent:
        rig = AlertRig(site, agent, receiver)

        def run(text, *colours):
            key, sent = rig.add_rule(text), {}
            for n, colour in enumerate(colours, 1):
                showing["Porch"] = colour and jpeg(colour)
                rig.run(120 * n - 4, 120 * n)
                agent.schedules.run_if_due(key)
                sent |= {n: titles[-1]} if len(titles := rig.advance(0)) > len(sent) else {}
            return sent

        yield run


def test_a_periodic_check_alerts_on_a_change_of_state(run_check):
    sent = run_check("every 2 minutes: is the porch red?", "red", "red", "blue", "blue", None, "red")
    assert sent == {
        1: "Porch: Is the porch red? Yes",
        3: "Porch: Is the porch red? No",
        6: "Porch: Is the porch red? Yes",
    }


def test_a_state_must_last_as_long_as_was_asked(run_check):
    sent = run_check(
        "tell me if the porch is red for more than 4 minutes", "red", "red", "blue", *["red"] * 4, "blue"
    )
    assert sent == {6: "Porch: Is the porch red? Yes, for 4 min", 8: "Porch: Is the porch red? No"}


def test_a_check_with_no_image_says_so(run_check):
    assert run_check("tell me if the porch is red", *[None] * 7) == {
        5: "Porch: Is the porch red? Cannot tell"
    }


def test_the_review_rechecks_alerts_requeues_jobs_and_flags_unusual_events(rig, agent, site):
    rig.add_rule("tell me if someone is wearing red")
    rig.add_event(-3 * DAY_S, "dog")
    rig.add_event(-2 * DAY_S)
    for start_s, label, colour in (
        (0, "person", "red"),
        (100, "person", "blue"),
        (200, "dog", "grey"),
        (300, "car", "grey"),
    ):
        rig.add_event(start_s, label, frames=[colour] * 3, crop=colour)
    rig.advance(60)
    with agent._database.write() as session:
        add_span(session, 1, SpanState.WATCHED, Span(at(-9 * DAY_S), at(0)))
    sql(site, "UPDATE jobs SET state = 'failed' WHERE event_id = 1")
    sent = len(rig.advance())
    for _ in range(2):
        agent.schedules.run_now(REVIEW)
    assert [(each.certainty, each.title) for each in rig.alerts[1:]] == [
        ("confirmed", "Porch: a person wearing red"),
        ("doubted", "Porch: a person wearing red"),
        ("tracked", "Porch: car at an unusual hour"),
    ]
    assert (agent.backlog().failed, len(rig.advance())) == (0, sent)


def test_the_backup_opens_and_a_failure_keeps_the_last_one(rig, agent, site, monkeypatch):
    rig.add_event(0)
    assert not agent.schedules.run_now(BACKUP).failed
    monkeypatch.setattr("agent.schedules.jobs.SPARE_BYTES", 10**18)
    assert "no room" in agent.schedules.run_now(BACKUP).summary
    with closing(sqlite3.connect(site.data / "backup" / "gatepost.db")) as copy:
        assert copy.execute("SELECT count(*) FROM events").fetchone() == (1,)
    assert [run.failed for run in agent.schedules.all(9)[BACKUP - 1].runs] == [True, False]


def test_retention_keeps_an_alert_that_has_its_event_or_quiets_others(rig, agent, site):
    rig.add_rule("tell me about people")
    for start_s in (0, 200, 400):
        rig.add_event(start_s)
    agent.alerts.mark([2], "wrong")
    sql(site, "UPDATE alerts SET event_id = NULL WHERE id > 1")
    rig.advance()
    rig.run_retention()
    rig.run_retention(31 * DAY_S)
    agent.schedules.run_now(RETENTION)
    assert len(rig.alerts) == 3, "the clock alone ages nothing"
    sql(site, "UPDATE events SET is_protected = true")
    age(rig)
    agent.schedules.run_now(RETENTION)
    assert ([each.id for each in rig.alerts], sql(site, "SELECT count(*) FROM messages")) == (
        [1, 2],
        [(0,)],
    )
